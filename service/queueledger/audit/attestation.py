"""The service's signed word on which close is its latest, for the header of an archive.

A log that has lost its last close is still a sound log, so only this can show the loss.
"""

from collections.abc import Mapping

import msgspec

from queueledger.domain.accounting.facts import Data
from queueledger.domain.instants import Instant
from queueledger.signing.keyring import Keyring, Receipt
from queueledger.signing.keys import is_signed_by, public_of
from queueledger.store.partitions import Position


class Attestation(Data):
    key: bytes
    signature: bytes
    latest: Receipt | None = None
    """None if the service has signed no close."""

    def holds_for(self, created: Instant, ends: Mapping[int, Position]) -> bool:
        return is_signed_by(self.key, self.signature, _message(self.latest, created, ends))


def attest(keyring: Keyring, created: Instant, ends: Mapping[int, Position]) -> Attestation | None:
    if keyring.private is None:
        return None
    latest = keyring.receipts[-1] if keyring.receipts else None
    signature = keyring.private.sign(_message(latest, created, ends))
    return Attestation(public_of(keyring.private), signature, latest)


def _message(latest: Receipt | None, created: Instant, ends: Mapping[int, Position]) -> bytes:
    """With the heads, so that an earlier attestation cannot be moved to another archive."""
    heads = [end.head.hex() for end in ends.values()]
    return msgspec.json.encode(["queueledger-export", created, heads, latest])
