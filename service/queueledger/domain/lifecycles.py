"""What one event does to the record of its own object.

When a change is seen late, whatever it ends is ended as early as it can have, and whatever it
begins is begun when it was seen. So a gap can undercharge but never overcharge.
"""

from bisect import bisect_right
from functools import lru_cache
from operator import itemgetter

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
from queueledger.domain.records import ARCHIVE, Level, Record, Tenancy, Timeline, V, put
from queueledger.domain.references import NO_QUEUE

CLOCK_SKEW_SECONDS = 60
MAX_LEVELS = 128
MAX_QUEUE_CHANGES = 32
"""Each one splits the holding of every pod in the PodGroup."""
_POD_OVER = ("Succeeded", "Failed")
_RESERVING = ("Inqueue", "Running")


class Sighting(msgspec.Struct, gc=False):
    fact: Fact
    removed: bool
    at: Instant
    since: Instant | None
    vanished: bool = False
    """Whether it was found missing, so that `fact` need not have been its last."""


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
    # Most events repeat a few small requests. A tenant's huge one must not be kept.
    parse = _parse_held if len(quantities) <= 16 else _parse_held.__wrapped__
    return parse(tuple(quantities.items()), field)


@lru_cache(maxsize=1024)
def _parse_held(quantities: tuple[tuple[str, str], ...], field: str) -> Resources:
    resources = parse_resources(dict(quantities), field)
    return {name: amount for name, amount in resources.items() if amount}


def observe(record: Record, sighting: Sighting) -> None:
    """Bring `record` up to date, or raise and leave it as it was."""
    fact, removed, at, since, vanished = msgspec.structs.astuple(sighting)
    level = level_of(fact)
    is_new = record.seen == 0
    record.seen = at = max(at, record.seen, record.created, 1)
    earliest = at if since is None else min(max(since, record.confirmed), at)
    late = since is not None
    if not late:
        record.confirmed = at
    is_back = record.removed is not None and not removed
    if not removed:
        record.until, record.removed = FOREVER, None
    elif record.removed is None:
        record.until, record.removed = at, earliest

    if earliest < at and not is_restless(record):
        may_have_changed_hands = vanished and isinstance(fact, NamespaceFact)
        if may_have_changed_hands or _payer_of(fact) != _payer_of(record.fact):
            _note_unsure(record, earliest, at)

    match fact:
        case PodFact():
            gone = record.over if late and is_back and not record.levels else None
            if late and (is_back or _is_rewound(record.fact, fact)):
                _revive(record, at)
            _observe_pod(record, fact, level, at, earliest, late)
            if gone is not None and record.levels:
                # It was bound without our seeing it, and we know that it was then away.
                del record.levels[1:]
                put(record.levels, gone, Level({}, estimated=True))
                put(record.levels, at, level)
        case PodGroupFact():
            if is_new:
                record.job, record.labels = fact.job or record.name, fact.labels
            _change_queue(record, fact.queue, at)
            _change_level(record, Level({}) if removed else level, at, earliest, late)
        case NamespaceQueueFact():
            _change_level(record, Level({}) if removed else level, at, earliest, late)
        case NamespaceFact():
            _change_payer(record.tenancies, at, Tenancy(fact.tenant, fact.labels))
        case ImportFact():
            record.levels, record.until = [(0, level)], max(at, min(fact.end, FOREVER - 1))
    record.fact = fact


def is_restless(record: Record) -> bool:
    """Whether it is a PodGroup that has changed queue so often that its pods are in none."""
    return len(record.queues) > MAX_QUEUE_CHANGES + 1


def _change_queue(record: Record, queue: str, at: Instant) -> None:
    if not is_restless(record):
        _change_payer(record.queues, at, queue)
        if is_restless(record):
            record.queues[-1] = at, NO_QUEUE


def _change_payer(timeline: Timeline[V], at: Instant, value: V) -> None:
    """The first value stands for all earlier time, so no change may replace it."""
    put(timeline, at if timeline else 0, value)


def _payer_of(fact: Fact) -> str:
    """What it says of who pays for its dependants, or at which rate."""
    if isinstance(fact, NamespaceFact):
        return fact.tenant
    return fact.queue if isinstance(fact, PodGroupFact) else ""


def _note_unsure(record: Record, start: Instant, end: Instant) -> None:
    while record.unsure and record.unsure[-1][1] >= start:
        start = min(start, record.unsure.pop()[0])
    record.unsure.append((start, end))


def _change_level(record: Record, level: Level, at: Instant, earliest: Instant, late: bool) -> None:
    before = record.levels[-1][1] if record.levels else Level({})
    if before.resources == level.resources and (before.queue == level.queue or not level.resources):
        return
    if late and _lower(record.levels, earliest, level):
        if record.levels[-1][1].resources == level.resources:
            return
        level.estimated = earliest >= at
    put(record.levels, at, level)


def _lower(levels: Timeline[Level], earliest: Instant, level: Level) -> bool:
    """Keep nothing from `earliest` on that `level` lacks, and say whether that took anything.

    Earlier changes that were seen in the same gap may all have been over by then.
    """
    index = bisect_right(levels, earliest, key=itemgetter(0))
    since = [(max(at, earliest), held) for at, held in levels[max(index - 1, 0) :]]
    lowered = []
    for at, held in since:
        kept = common(held.resources, level.resources) if held.queue == level.queue else {}
        lowered.append((at, held if kept == held.resources else Level(kept, held.queue, True)))
    if lowered == since:
        return False
    del levels[index:]
    for at, held in lowered:
        put(levels, at, held)
    return True


def _is_rewound(before: Fact, fact: PodFact) -> bool:
    """Only a restore of etcd takes back a pod's end or its deletion."""
    return isinstance(before, PodFact) and (
        (before.phase in _POD_OVER and fact.phase != before.phase)
        or (before.deletion_at is not None and fact.deletion_at is None)
    )


def _revive(record: Record, at: Instant) -> None:
    """Let a pod that had ended hold resources again, but not for the time between."""
    _, end, estimated = pod_interval(record)
    if record.levels and end < at:
        record.levels = [each for each in record.levels if each[0] < end]
        put(record.levels, end, Level({}, estimated=estimated))
    record.deadline = record.finished = record.over = None
    record.over_is_estimated = False


def _observe_pod(
    record: Record, fact: PodFact, level: Level, at: Instant, earliest: Instant, late: bool
) -> None:
    was_bound = bool(record.levels)
    # Volcano follows the annotation until it binds the pod, so only then is it settled.
    record.group = (record.group or fact.group) if was_bound else (fact.group or record.group)
    if was_bound and record.over is None:
        _change_level(record, level if fact.node else Level({}), at, earliest, late)
    if fact.node:
        record.node_class = record.node_class or fact.node_class
        if not was_bound:
            # One that was resized since we last saw it may have been bound at either size.
            first = level_of(record.fact) if late else level
            record.levels = [(0, Level(common(first.resources, level.resources)))]
            record.labels = fact.labels
            put(record.levels, at, level)
        if fact.scheduled_at is not None:
            # A kubelet stamps the condition on a pod that lacks it, and again when it restarts.
            start = pod_interval(record)[0] if was_bound else FOREVER
            record.scheduled = min(fact.scheduled_at, at, start)

    requested = _deletion_requested(record, fact, at)
    if record.deadline is None and fact.deletion_at is not None:
        # Shortening a huge grace period gives an honest-looking deadline that is long past.
        record.deadline = FOREVER if requested is None else fact.deletion_at
    if requested is not None and fact.phase not in _POD_OVER:
        earliest = min(max(earliest, requested), at)

    if fact.phase in _POD_OVER or record.removed is not None:
        if record.over is None:
            record.over, record.over_is_estimated = earliest, late
        if record.finished is None and fact.finished_at is not None:
            record.finished = min(fact.finished_at, at)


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
        unsure=[],
        holdings=[],
    )
