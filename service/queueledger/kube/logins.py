"""What the client and the API agree on, to talk through the API server's proxy for Services.

That proxy drops the caller's credentials and does not say who it was. So the client stores a Login
with its own UserInfo, which an admission policy checks, and the hash of a secret. The Login's name
and the secret then serve as a bearer token.
"""

import hashlib
import re
import secrets
from dataclasses import dataclass, field
from typing import Any, Self

from queueledger.kube.resources import LOGINS

LIFETIME_SECONDS = 300
POLICY = "queueledger-logins"
ROLE = "queueledger-login"
"""The ClusterRole that lets users log in. Its annotations say where the API is."""

AUTHORIZATION_HEADER = "Queueledger-Authorization"
MASKED_HEADERS = {name: f"Queueledger-{name}" for name in ("Content-Type", "Location")}
"""The proxy rewrites redirects and HTML, so these travel under other names."""

_TOKEN = re.compile(r"queueledger-login\.([0-9a-f]{1,240}-[0-7]{2})\.([\w-]{43})", re.ASCII)


@dataclass(frozen=True)
class LoginToken:
    name: str
    secret: str = field(repr=False)

    @classmethod
    def new(cls, username: str) -> Self:
        """With one of the 64 names that the policy allows this user."""
        name = f"{username.encode().hex()[-240:]}-{secrets.randbelow(64):02o}"
        return cls(name, secrets.token_urlsafe(32))

    @classmethod
    def parse(cls, token: str) -> Self | None:
        return cls(match[1], match[2]) if (match := _TOKEN.fullmatch(token)) else None

    @property
    def text(self) -> str:
        return f"queueledger-login.{self.name}.{self.secret}"

    @property
    def secret_hash(self) -> str:
        return hashlib.sha256(self.secret.encode()).hexdigest()

    def login(self, user: dict[str, Any]) -> dict[str, Any]:
        return {
            "apiVersion": LOGINS.api_version,
            "kind": LOGINS.kind,
            "metadata": {"name": self.name},
            "spec": {"user": user, "secretHash": self.secret_hash},
        }


@dataclass(frozen=True)
class ApiLocation:
    """A Service, or else the URL of an API outside the cluster, which the proxy cannot reach."""

    service: str = ""
    """namespace/scheme:name:port"""
    url: str = ""
    ca: str = ""
    """PEM certificates to trust for `url`, besides the system's."""

    @classmethod
    def of(cls, role: dict[str, Any]) -> Self:
        given = role["metadata"].get("annotations", {})
        return cls(*(given.get(f"queueledger.io/{key}", "") for key in ("service", "url", "ca")))

    def annotations(self) -> dict[str, str]:
        return {f"queueledger.io/{key}": value for key, value in vars(self).items() if value}

    @property
    def namespace(self) -> str:
        return self.service.partition("/")[0]

    @property
    def proxy_name(self) -> str:
        return self.service.partition("/")[2]

    @property
    def proxy_path(self) -> str:
        return f"/api/v1/namespaces/{self.namespace}/services/{self.proxy_name}/proxy"
