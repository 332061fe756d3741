"""What a holder holds over time, and how a change that is seen late is applied.

Whatever a late change ends is ended as early as it can have, and whatever it begins is begun when
it was seen. So a gap can undercharge but never overcharge.
"""

from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from operator import itemgetter

import msgspec

from queueledger.domain.accounting.holdings import Origin
from queueledger.domain.accounting.records import Level, Record, Timeline, put
from queueledger.domain.instants import Instant
from queueledger.domain.quantities import Resources, common, parse_resources

MAX_LABEL_CHANGES = 8
"""Each one splits a holding."""

Stretch = tuple[Instant, Instant, Level, Origin]


class ChangeTime(msgspec.Struct, gc=False):
    """When a change happened, as far as is known."""

    at: Instant
    """When it was seen."""
    earliest: Instant
    late: bool
    after_lost_history: bool
    """Whether there may have been states in between that will never be seen."""


def held(quantities: dict[str, str], field: str) -> Resources:
    # Most events repeat a few small requests. A tenant's huge one must not be kept.
    parse = _parse_held if len(quantities) <= 16 else _parse_held.__wrapped__
    return parse(tuple(quantities.items()), field)


@lru_cache(maxsize=1024)
def _parse_held(quantities: tuple[tuple[str, str], ...], field: str) -> Resources:
    resources = parse_resources(dict(quantities), field)
    return {name: amount for name, amount in resources.items() if amount}


def change_level(record: Record, level: Level, when: ChangeTime) -> None:
    before = record.levels[-1][1] if record.levels else Level({})
    if before.resources == level.resources and (before.queue == level.queue or not level.resources):
        return
    if when.late and _lower(record.levels, when.earliest, level):
        if record.levels[-1][1].resources == level.resources:
            return
        level.estimated = when.earliest >= when.at
    put(record.levels, when.at, level)


def _lower(levels: Timeline[Level], earliest: Instant, level: Level) -> bool:
    """Cap the levels from `earliest` on at `level`, and return whether any was lowered.

    Earlier changes that were seen in the same gap may all have been over by then.
    """
    index = bisect_right(levels, earliest, key=itemgetter(0))
    since = [(max(at, earliest), each) for at, each in levels[max(index - 1, 0) :]]
    lowered = []
    for at, each in since:
        kept = common(each.resources, level.resources) if each.queue == level.queue else {}
        lowered.append((at, each if kept == each.resources else Level(kept, each.queue, True)))
    if lowered == since:
        return False
    del levels[index:]
    for at, each in lowered:
        put(levels, at, each)
    return True


def change_labels(record: Record, labels: dict[str, str], at: Instant) -> None:
    """A new label or value counts from now on. A removed label keeps its last value."""
    before = record.relabels[-1][1] if record.relabels else record.labels
    if not labels.items() <= before.items() and len(record.relabels) <= MAX_LABEL_CHANGES:
        record.relabels = record.relabels or [(0, before)]
        put(record.relabels, at, before | labels)


def stretches_of(
    levels: Timeline[Level], start: Instant, end: Instant, end_is_estimated: bool
) -> Iterator[Stretch]:
    """The parts of [start, end) in which something was held."""
    for index, (at, level) in enumerate(levels, 1):
        until, estimated = end, end_is_estimated
        if index < len(levels) and levels[index][0] < end:
            until, estimated = levels[index][0], levels[index][1].estimated
        if level.resources and max(at, start) < until:
            yield max(at, start), until, level, Origin.ESTIMATED if estimated else Origin.OBSERVED
