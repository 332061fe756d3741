"""Usage as the integral of a step function.

A holding is a step up at its start and a step down at its end. Knowing only the sum of the steps
and of step x time in each bucket gives the exact usage between any two bucket edges. So a holding
of any length costs two updates, and one that is still running costs nothing more.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple
from zoneinfo import ZoneInfo

from queueledger.domain.accounting.holdings import Account, Holding
from queueledger.domain.instants import DAY, FOREVER, HOUR, Instant, instant_of, month_start

_UTC = ZoneInfo("UTC")


class Tier(IntEnum):
    """The size of a bucket, in UTC. Below an hour, the holdings themselves are read."""

    HOLDINGS = 0
    HOUR = 1
    DAY = 2
    MONTH = 3
    YEAR = 4
    MONTH_OF_ALL_QUEUES = 5
    YEAR_OF_ALL_QUEUES = 6


ALL_QUEUES = {Tier.MONTH: Tier.MONTH_OF_ALL_QUEUES, Tier.YEAR: Tier.YEAR_OF_ALL_QUEUES}
"""The same sums again, under the account that has no queue. Most queries need no more."""


class Steps:
    """Changes to the sums of the steps and of step x time."""

    def __init__(self) -> None:
        self.buckets: dict[Account, dict[Instant, dict[str, tuple[int, int]]]] = defaultdict(dict)
        """The two sums by account, start of the bucket, and resource."""

    def add(self, holding: Holding, sign: int) -> None:
        """To the hours of its start and its end."""
        buckets = self.buckets[holding.account]
        for at, direction in ((holding.start, sign), (holding.end, -sign)):
            if at != FOREVER:
                sums, time = buckets.setdefault(at - at % HOUR, {}), direction * at
                for resource, amount in holding.resources.items():
                    step, moment = sums.get(resource, (0, 0))
                    sums[resource] = step + direction * amount, moment + time * amount

    def add_sums(
        self, account: Account, bucket: Instant, resource: str, step: int, moment: int
    ) -> None:
        sums = self.buckets[account].setdefault(bucket, {})
        steps, moments = sums.get(resource, (0, 0))
        sums[resource] = steps + step, moments + moment


class Range(NamedTuple):
    """Buckets of a tier in [start, end), counted `weight` times toward a slot."""

    slot: int
    tier: Tier
    start: Instant
    end: Instant
    weight: int


_Prefix = list[tuple[Tier, Instant, Instant]]


def cover(boundaries: Sequence[Instant], horizon: Instant) -> list[Range]:
    """Few ranges that sum to the steps before the first boundary (slot 0) and between each pair.

    Few steps lie beyond `horizon`, so ranges there cost next to nothing.
    """
    ranges = []
    before: _Prefix = []
    for slot, boundary in enumerate(boundaries):
        prefix = _prefix(boundary, horizon)
        signed = list(zip((1, -1), _shortened(prefix, before, horizon), strict=True))
        for tier in Tier:
            edges: Counter[Instant] = Counter()
            for sign, parts in signed:
                for start, end in (part[1:] for part in parts if part[0] == tier):
                    edges[start] += sign
                    edges[end] -= sign
            weight = 0
            for start, end in pairwise(sorted(at for at, change in edges.items() if change)):
                if weight := weight + edges[start]:
                    ranges.append(Range(slot, tier, start, end, weight))
        before = prefix
    return ranges


def _shortened(later: _Prefix, earlier: _Prefix, horizon: Instant) -> tuple[_Prefix, _Prefix]:
    """The same difference, without the coarse tiers if the direct way between the ends is shorter.

    Otherwise the day in the middle of a month would be the month less all its other days.
    """

    def length(first: Instant, last: Instant) -> int:
        return abs(min(last, horizon) - min(first, horizon))

    for depth in range(len(earlier) - 1):
        (tier, end_edge, end), (_, start_edge, start) = later[depth], earlier[depth]
        if length(start, end) < length(start_edge, start) + length(end_edge, end):
            return [*later[:depth], (tier, start, end)], earlier[:depth]
    return later, earlier


def _prefix(at: Instant, horizon: Instant) -> _Prefix:
    """All steps before `at`, as one range a tier. A range that runs backward is subtracted."""
    parts = []
    for tier in (Tier.HOLDINGS, Tier.HOUR, Tier.DAY, Tier.MONTH):
        floor, ceiling = _bucket(Tier(tier + 1), at)
        edge = floor if at - floor <= max(min(ceiling, horizon) - at, 0) else ceiling
        parts.append((tier, edge, at))
        at = edge
    return [*parts, (Tier.YEAR, 0, at)]


def _bucket(tier: Tier, at: Instant) -> tuple[Instant, Instant]:
    if tier is Tier.YEAR:
        year = datetime.fromtimestamp(at, UTC).year
        first, last = (instant_of(datetime(y, 1, 1, tzinfo=UTC)) for y in (year, year + 1))
        return first, last
    if tier is Tier.MONTH:
        return month_start(at, _UTC), month_start(at, _UTC, 1)
    size = HOUR if tier is Tier.HOUR else DAY
    return at - at % size, at - at % size + size


def integrate(boundaries: Sequence[Instant], sums: dict[int, tuple[int, int]]) -> list[int]:
    """The usage between each pair of boundaries, from the two sums of each slot that has any."""
    level = sums.get(0, (0, 0))[0]
    usage = []
    for slot, (start, end) in enumerate(pairwise(boundaries), 1):
        step, moment = sums.get(slot, (0, 0))
        usage.append(level * (end - start) + step * end - moment)
        level += step
    return usage
