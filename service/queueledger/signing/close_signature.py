"""The signature in a close's event. docs/reference/formats.md describes it.

It is made over stored bytes, so it covers fields that this module has never heard of. It sits in
two CloudEvents extension attributes, which the fold ignores.
"""

import re
from base64 import b64decode, b64encode
from collections.abc import Collection, Iterable, Iterator, Mapping
from hashlib import sha256

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from queueledger.domain.errors import QueueledgerError
from queueledger.signing.keys import is_signed_by, public_of

_ENDING = re.compile(rb',"signature":"([A-Za-z0-9+/]{86}==)"\}\Z')


class ForgeryError(QueueledgerError):
    """A close or a statement is not what the service signed."""


class Manifest(msgspec.Struct, omit_defaults=True):
    key: bytes
    statements: dict[str, str]
    """By tenant, the `statement_hash`."""
    opening: str | None = None
    """In a close, the `expiry_hash` of the opening that it covers, or "" for none."""


class _Attributes(msgspec.Struct):
    manifest: str | None = None
    signature: str | None = None


class StatementHashes:
    """Takes the events of one close's statements, in any order and with repeats."""

    def __init__(self) -> None:
        self._parts: dict[str, set[bytes]] = {}

    def add(self, tenant: str, payload: bytes) -> bool:
        """Returns whether the event is new."""
        parts, digest = self._parts.setdefault(tenant, set()), sha256(payload).digest()
        is_new = digest not in parts
        parts.add(digest)
        return is_new

    def by_tenant(self) -> dict[str, str]:
        return {tenant: statement_hash(parts) for tenant, parts in self._parts.items()}

    def differences(
        self, manifest: Manifest, tenants: Collection[str] | None = None
    ) -> Iterator[str]:
        found, signed = self.by_tenant(), manifest.statements
        for tenant in sorted(found.keys() | signed.keys() if tenants is None else tenants):
            if found.get(tenant) != signed.get(tenant):
                change = "changed" if tenant in found else "removed"
                change = change if tenant in signed else "added"
                yield f'the statement of "{tenant}" was {change} after the close was signed'


def statement_hash(part_hashes: Iterable[bytes]) -> str:
    return sha256(b"".join(sorted(part_hashes))).hexdigest()


def signed(
    payload: bytes,
    statements: Mapping[str, str],
    private: Ed25519PrivateKey,
    opening: str | None = None,
) -> bytes:
    manifest = msgspec.json.encode(Manifest(public_of(private), dict(statements), opening)).decode()
    message = payload.removesuffix(b"}") + b',"manifest":' + msgspec.json.encode(manifest)
    return message + b',"signature":"' + b64encode(private.sign(message)) + b'"}'


def manifest_of(payload: bytes) -> Manifest | None:
    """None if the close is unsigned. Whether its key deserves trust is for the caller to say."""
    try:
        attributes = msgspec.json.decode(payload, type=_Attributes)
        if attributes == _Attributes():
            return None
        manifest = msgspec.json.decode(attributes.manifest or "", type=Manifest)
    except msgspec.DecodeError, RecursionError:
        raise ForgeryError("its signature is damaged") from None
    ending = _ENDING.search(payload)
    if not (ending and is_signed_by(manifest.key, b64decode(ending[1]), payload[: ending.start()])):
        raise ForgeryError("the close was changed after it was signed")
    return manifest
