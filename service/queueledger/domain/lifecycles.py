"""What one event does to the record of its own object.

When a change is seen late, whatever it ends is ended as early as it can have, and whatever it
begins is begun when it was seen. So a gap can undercharge but never overcharge.
"""

from typing import NamedTuple

import msgspec

from queueledger.domain.facts import (
    Fact,
    ImportFact,
    NamespaceFact,
    NamespaceQueueFact,
    PodFact,
    PodGroupFact,
)
from queueledger.domain.instants import FOREVER, Instant
from queueledger.domain.quantities import Resources, common, parse_resources
from queueledger.domain.records import ARCHIVE, Level, Record, Tenancy, put

CLOCK_SKEW_SECONDS = 60
MAX_LEVELS = 128
_POD_OVER = ("Succeeded", "Failed")
_RESERVING = ("Inqueue", "Running")


class Sighting(NamedTuple):
    fact: Fact
    removed: bool
    at: Instant
    since: Instant | None


def level_of(fact: Fact) -> Level:
    """What the object holds while the fact is true. Raises on a bad quantity."""
    match fact:
        case PodFact():
            return Level(_held(fact.requests, "requests"))
        case PodGroupFact() if fact.phase in _RESERVING:
            return Level(_held(fact.min_resources, "minResources"), fact.queue)
        case NamespaceQueueFact() if fact.granted:
            return Level(_held(fact.granted.guarantee, "granted.guarantee"), fact.granted.parent)
        case ImportFact():
            return Level(_held(fact.resources, "resources"))
    return Level({})


def _held(quantities: dict[str, str], field: str) -> Resources:
    resources = parse_resources(quantities, field)
    return resources if all(resources.values()) else {k: v for k, v in resources.items() if v}


def observe(record: Record, sighting: Sighting) -> None:
    """Bring `record` up to date, or raise and leave it as it was."""
    fact, removed, at, since = sighting
    level = level_of(fact)
    is_new = record.seen == 0
    record.seen = at = max(at, record.seen, record.created, 1)
    earliest = at if since is None else min(max(since, record.confirmed), at)
    late = since is not None
    if not late:
        record.confirmed = at
    if not removed:
        record.until, record.removed = FOREVER, None
    elif record.removed is None:
        record.until, record.removed = at, earliest

    match fact:
        case PodFact():
            _observe_pod(record, fact, level, at, earliest, late)
        case PodGroupFact():
            if is_new:
                record.job, record.labels = fact.job or record.name, fact.labels
            put(record.queues, at, fact.queue)
            _change_level(record, Level({}) if removed else level, at, earliest, late)
        case NamespaceQueueFact():
            _change_level(record, Level({}) if removed else level, at, earliest, late)
        case NamespaceFact():
            put(record.tenancies, at, Tenancy(fact.tenant, fact.labels))
        case ImportFact():
            record.levels, record.until = [(0, level)], max(at, min(fact.end, FOREVER - 1))
    record.fact = fact


def _change_level(record: Record, level: Level, at: Instant, earliest: Instant, late: bool) -> None:
    before = record.levels[-1][1] if record.levels else Level({})
    if before.resources == level.resources and (before.queue == level.queue or not level.resources):
        return
    if late and (kept := common(before.resources, level.resources)) != before.resources:
        put(record.levels, earliest, Level(kept, before.queue, estimated=True))
        if not level.resources:
            return
        level.estimated = earliest >= at
    put(record.levels, at, level)


def _observe_pod(
    record: Record, fact: PodFact, level: Level, at: Instant, earliest: Instant, late: bool
) -> None:
    was_bound = bool(record.levels)
    record.group = record.group or fact.group
    if fact.node:
        record.node_class = record.node_class or fact.node_class
        if not was_bound:
            record.levels, record.labels = [(0, level)], fact.labels
        elif record.over is None:
            _change_level(record, level, at, earliest, late)
        if fact.scheduled_at is not None:
            # A kubelet that restarts may stamp the condition again.
            record.scheduled = min(fact.scheduled_at, at, record.scheduled or FOREVER)

    if (requested := _deletion_requested(record, fact, at)) is not None:
        earliest = min(max(earliest, requested), at)
        if record.deadline is None:
            record.deadline = fact.deletion_at

    if fact.phase in _POD_OVER or record.removed is not None:
        if record.over is None:
            record.over, record.over_is_estimated = earliest, late
        if record.finished is None and fact.finished_at is not None:
            record.finished = min(fact.finished_at, at)
    elif record.over_is_estimated:
        # It was missing from a list, yet here it is again.
        record.over, record.over_is_estimated = None, False


def _deletion_requested(record: Record, fact: PodFact, at: Instant) -> Instant | None:
    """When the pod's deletion was asked for, if its deadline can be believed.

    A huge grace period overflows `deletionTimestamp` to any time that the tenant likes, while the
    pod runs on. An honest deadline less the grace period lies within the pod's life.
    """
    if fact.deletion_at is None:
        return None
    requested = fact.deletion_at - fact.grace_seconds
    honest = record.created - CLOCK_SKEW_SECONDS <= requested <= at + CLOCK_SKEW_SECONDS
    return requested if honest and fact.grace_seconds >= 0 else None


def pod_interval(record: Record) -> tuple[Instant, Instant, bool]:
    """When a bound pod's holding starts and ends, and whether that end is an estimate."""
    # Binding always sets PodScheduled, so a pod without it was created with its node.
    start = record.created if record.scheduled is None else record.scheduled
    if record.finished is not None:
        return start, record.finished, False
    deadline = FOREVER if record.deadline is None else record.deadline
    if record.over is not None and record.over < deadline:
        return start, record.over, record.over_is_estimated
    return start, deadline, False


def archive(record: Record) -> Record | None:
    """Move a flapping PodGroup's past to a record of its own, so each change stays cheap."""
    if len(record.levels) <= MAX_LEVELS or not isinstance(record.fact, PodGroupFact):
        return None
    # Two levels stay, since a change within the same second can undo the last one.
    past, record.levels = record.levels[:-2], record.levels[-2:]
    cut, first = record.levels[0]
    record.archives += 1
    return msgspec.structs.replace(
        record,
        uid=f"{record.uid}#{record.archives}",
        kind=ARCHIVE,
        levels=[*past, (cut, Level({}, estimated=first.estimated))],
        until=record.seen,
        queues=[],
        holdings=[],
    )
