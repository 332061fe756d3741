"""What the service keeps outside the database and the log: its keys, and a receipt for each close.

A signature shows that a close is unchanged. Only the receipts show that one has been removed, or
has lost its signature.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any, Self

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from queueledger.domain.accounting.facts import CloseFact, Short
from queueledger.domain.errors import InputError
from queueledger.signing import keys

FILES = "public.pem", "private.pem", "closes.json", "expiries.json"
"""In the order of writing, so that a crash during a rotation loses no public key."""
PUBLIC, PRIVATE, RECEIPTS, EXPIRIES = FILES
_KEPT_EXPIRIES = 100


class Receipt(msgspec.Struct, frozen=True):
    number: int
    month: Short
    sha256: str
    """Of the close's event, with its signature."""

    @classmethod
    def of(cls, close: CloseFact, payload: bytes) -> Self:
        return cls(close.number, close.month, sha256(payload).hexdigest())


@dataclass(frozen=True)
class Keyring:
    private: Ed25519PrivateKey | None = None
    public: tuple[bytes, ...] = ()
    """The keys whose signatures count, oldest first."""
    receipts: tuple[Receipt, ...] = ()
    """In order of number."""
    expiries: tuple[str, ...] = ()
    """The `expiry_hash` of each of the latest attempts to expire a month."""

    @classmethod
    def from_files(cls, files: Mapping[str, bytes], place: str) -> Self:
        private, public = None, []
        if PUBLIC in files:
            public = keys.parse_public(files[PUBLIC], f"{PUBLIC} in {place}")
        if PRIVATE in files:
            private = keys.parse_private(files[PRIVATE], f"{PRIVATE} in {place}")
            public.append(keys.public_of(private))

        def listed[T](name: str, kind: type[T]) -> T:
            try:
                return msgspec.json.decode(files.get(name, b"[]"), type=kind)
            except msgspec.DecodeError as error:
                raise InputError(f"{name} in {place} is damaged: {error}") from None

        receipts = listed(RECEIPTS, tuple[Receipt, ...])
        return cls(
            private, tuple(dict.fromkeys(public)), receipts, listed(EXPIRIES, tuple[str, ...])
        )

    def files(self) -> dict[str, bytes]:
        assert self.private, "a keyring gets a key before it is saved"
        return {
            PUBLIC: keys.public_pem(self.public),
            PRIVATE: keys.private_pem(self.private),
            RECEIPTS: msgspec.json.encode(self.receipts),
            EXPIRIES: msgspec.json.encode(self.expiries),
        }

    @property
    def current(self) -> bytes | None:
        """The public half of the key that signs."""
        return keys.public_of(self.private) if self.private else None

    def rotated(self) -> Self:
        private = Ed25519PrivateKey.generate()
        return replace(self, private=private, public=(*self.public, keys.public_of(private)))

    def with_receipts(self, receipts: Iterable[Receipt]) -> Self:
        by_number = {each.number: each for each in (*self.receipts, *receipts)}
        return replace(self, receipts=tuple(by_number[number] for number in sorted(by_number)))

    def with_expiry(self, expiry_hash: str) -> Self:
        return replace(self, expiries=(*self.expiries, expiry_hash)[-_KEPT_EXPIRIES:])

    def document(self) -> dict[str, Any]:
        """The public keys, as the API lists them."""
        listed = [
            {
                "id": keys.key_id(key),
                "state": "current" if key == self.current else "retired",
                "pem": keys.public_pem([key]).decode(),
            }
            for key in self.public
        ]
        return {"keys": listed}
