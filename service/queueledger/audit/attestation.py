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

    def holds_for(
        self, created: Instant, ends: Mapping[int, Position], scope: Data | None = None
    ) -> bool:
        return is_signed_by(self.key, self.signature, _message(self.latest, created, ends, scope))


def attest(
    keyring: Keyring,
    created: Instant,
    ends: Mapping[int, Position],
    scope: Data | None = None,
    numbers: range | None = None,
) -> Attestation | None:
    """For a part of the log, `scope` says which, and `numbers` are those of its closes."""
    if keyring.private is None:
        return None
    receipts = [each for each in keyring.receipts if numbers is None or each.number in numbers]
    latest = receipts[-1] if receipts else None
    signature = keyring.private.sign(_message(latest, created, ends, scope))
    return Attestation(public_of(keyring.private), signature, latest)


def _message(
    latest: Receipt | None, created: Instant, ends: Mapping[int, Position], scope: Data | None
) -> bytes:
    """With the heads, so that an earlier attestation cannot be moved to another archive."""
    heads = [end.head.hex() for end in ends.values()]
    rest = [scope] if scope else []
    return msgspec.json.encode(["queueledger-export", created, heads, latest, *rest])
