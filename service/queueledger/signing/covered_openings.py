"""The openings that trusted closes cover. They stay trusted if their own key is revoked."""

from collections.abc import Collection
from dataclasses import dataclass, field
from hashlib import sha256

from queueledger.signing.keys import key_id


def expiry_hash(event: bytes) -> str:
    """How a close's manifest and the keyring name an opening: by its signed `Expiry` event."""
    return sha256(event).hexdigest()


@dataclass
class CoveredOpenings:
    hashes: set[str] = field(default_factory=set)
    through: int = 0
    """A close of version 0.4 or 0.5 names none, and covers any whose event is within its cut."""

    def add_close(self, named: str | None, sequence: int) -> None:
        """`named` is from its manifest, and `sequence` its cut in the partition of the closes."""
        if named is None:
            self.through = max(self.through, sequence)
        else:
            self.hashes.add(named)

    def problem(
        self, event: bytes, key: bytes, sequence: int | None, trusted: Collection[bytes]
    ) -> str | None:
        """For the opening whose event is at `sequence`, and is signed with `key`."""
        if (
            key in trusted
            or expiry_hash(event) in self.hashes
            or 0 < (sequence or 0) <= self.through
        ):
            return None
        return (
            f"the totals of the expired months are signed with the key {key_id(key)}, which is not "
            "among the trusted keys, and no later close covers them"
        )
