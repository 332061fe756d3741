"""Checksums that tell whether the usage in a month has changed, by as little as a second.

As in the rollups, a holding is a step up at its start and a step down at its end. Each step counts
as its amounts times the hashes of its account and resources, modulo a prime. The usage in a window
is given by the level before it and the steps within it, so two sums for each bucket are enough.
They follow from the holdings alone, however the events were batched.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from hashlib import blake2b

import msgspec

from queueledger.domain.accounting.holdings import Account, CapacityBasis, Holding
from queueledger.domain.instants import DAY, FOREVER, HOUR, Instant, month_start, zone_named

PRIME = 2**127 - 1

_UTC = zone_named("UTC")
_QUARTER_HOUR = HOUR // 4
_CONTENDED = (CapacityBasis.CONTENDED, CapacityBasis.CONTENDED_UNAVAILABLE)
_encode = msgspec.json.Encoder(order="deterministic").encode


def checksum_changes(
    added: Sequence[Holding], removed: Sequence[Holding]
) -> dict[Instant, tuple[int, int]]:
    """By bucket, what this adds to the sum of the steps, and to that of step x the time's hash."""
    steps: dict[Instant, int] = defaultdict(int)
    # By account and by the identity of the amounts, which most holdings share with others.
    known: dict[tuple[Account, int], int] = {}
    for sign, holdings in ((1, added), (-1, removed)):
        for holding in holdings:
            if (step := known.get(key := (holding.account, id(holding.resources)))) is None:
                step = known[key] = _step(holding)
            if holding.account.basis in _CONTENDED:
                # These are measured Node by Node, against what the Node has.
                step *= _hash((holding.job, holding.labels))
            steps[holding.start] += sign * step
            steps[holding.end] -= sign * step
    steps.pop(FOREVER, None)
    sums: dict[Instant, tuple[int, int]] = {}
    for at, step in steps.items():
        if step:
            level, timed = sums.get(bucket := bucket_of(at), (0, 0))
            sums[bucket] = level + step, timed + step * _hash(at)
    return {bucket: (level % PRIME, timed % PRIME) for bucket, (level, timed) in sums.items()}


def _step(holding: Holding) -> int:
    step = 0
    for resource, amount in holding.resources.items():
        step += _cached_hash(resource) * amount
    return step * _cached_hash(holding.account) % PRIME


def bucket_of(at: Instant) -> Instant:
    """A quarter of an hour wherever a month begins in some time zone; else the rest of a month."""
    first, last = _middle_of_month(at - at % DAY)
    return first if first <= at < last else at - at % _QUARTER_HOUR


@lru_cache(maxsize=4096)
def _middle_of_month(day: Instant) -> tuple[Instant, Instant]:
    return month_start(day, _UTC) + 12 * HOUR, month_start(day, _UTC, 1) - 14 * HOUR


def _hash(value: object) -> int:
    return int.from_bytes(blake2b(_encode(value), digest_size=16).digest())


_cached_hash = lru_cache(maxsize=4096)(_hash)
