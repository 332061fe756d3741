"""One attempt to sign in, from the redirect to the provider until the browser comes back."""

import hashlib
import secrets
from dataclasses import dataclass, field

from queueledger.domain.errors import QueueledgerError


class ProviderError(QueueledgerError):
    """The provider is down, or its answers cannot be used."""


@dataclass(frozen=True)
class Attempt:
    """Only the browser keeps the secret, so any replica can finish the attempt, and an anonymous
    request stores nothing. The values in URLs are its hashes, so they do not reveal it."""

    secret: str = field(default_factory=secrets.token_hex)

    @property
    def state(self) -> str:
        return self._derived("state")

    @property
    def nonce(self) -> str:
        return self._derived("nonce")

    @property
    def code_verifier(self) -> str:
        return self._derived("code_verifier")

    def _derived(self, use: str) -> str:
        return hashlib.sha256(f"{use}:{self.secret}".encode()).hexdigest()
