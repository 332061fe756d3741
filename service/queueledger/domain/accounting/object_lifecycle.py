"""What one event does to the record of its own object."""

import msgspec

from queueledger.domain.accounting.facts import (
    Fact,
    ImportFact,
    NamespaceFact,
    NamespaceQueueFact,
    NodeClassFact,
    PodFact,
    PodGroupFact,
    ResourceClaimFact,
)
from queueledger.domain.accounting.held_resources import (
    ChangeTime,
    change_labels,
    change_level,
    held,
)
from queueledger.domain.accounting.invented_resources import name_from_start
from queueledger.domain.accounting.pod_lifecycle import check_pod, observe_pod, with_earlier_claims
from queueledger.domain.accounting.records import ARCHIVE, Level, Record, Tenancy, Timeline, put
from queueledger.domain.accounting.resource_claims import observe_claim
from queueledger.domain.accounting.supply import NOTHING, Supplier, observe_supply, supply_of
from queueledger.domain.instants import FOREVER, Instant
from queueledger.domain.queues.references import NO_QUEUE

MAX_LEVELS = 128
MAX_QUEUE_CHANGES = 32
"""Each one splits the holding of every pod in the PodGroup, so further ones are spaced out."""
QUEUE_CHANGE_SECONDS = 600
_RESERVING = ("Inqueue", "Running")


class ObjectUpdate(msgspec.Struct, gc=False):
    fact: Fact
    removed: bool
    at: Instant
    since: Instant | None
    rules: int = 1
    vanished: bool = False
    """Whether a list showed it to be gone, so that `fact` may be out of date."""
    relisted: bool = False
    """Whether it is the object's first event since its kind was listed."""


def _level_of(fact: Fact) -> Level:
    """What an object other than a pod holds while the fact is true. Raises on a bad quantity."""
    match fact:
        case PodGroupFact() if fact.phase in _RESERVING:
            return Level(held(fact.min_resources, "minResources"), fact.queue)
        case NamespaceQueueFact() if fact.granted:
            return Level(held(fact.granted.guarantee, "granted.guarantee"), fact.granted.parent)
        case ResourceClaimFact():
            return Level(held(fact.allocated, "allocated"))
        case ImportFact():
            return Level(held(fact.resources, "resources"))
    return Level({})


def observe(record: Record, update: ObjectUpdate) -> None:
    """Bring `record` up to date, or raise and leave it as it was."""
    fact, removed, at, since, rules, vanished, relisted = msgspec.structs.astuple(update)
    if is_pod := type(fact) is PodFact:
        check_pod(fact)
        name_from_start(record, fact)
    else:
        level = _level_of(fact)
        supply = supply_of(fact) if isinstance(fact, Supplier) and not removed else NOTHING
    is_new = record.seen == 0
    record.seen = at = max(at, record.seen, record.created, 1)
    earliest = at if since is None else min(max(since, record.confirmed), at)
    when = ChangeTime(at, earliest, since is not None, relisted and bool(since) and rules > 1)
    if not when.late:
        record.confirmed = at
    reappeared = record.removed is not None and not removed
    if not removed:
        record.until, record.removed = FOREVER, None
    elif record.removed is None:
        record.until, record.removed = at, earliest

    if is_pod:
        begin = 0
        if is_new and rules > 1 and when.late and record.created < earliest:
            # It was out of scope, or a restore has brought it back. Closed months must not gain it.
            begin = at if when.after_lost_history else earliest
        observe_pod(record, fact, when, rules, reappeared, begin)
        fact = with_earlier_claims(record, fact)
    elif isinstance(fact, PodGroupFact):
        _observe_group(record, fact, Level({}) if removed else level, when, rules, is_new)
    elif isinstance(fact, NamespaceQueueFact):
        change_level(record, Level({}) if removed else level, when)
    elif isinstance(fact, ResourceClaimFact):
        observe_claim(record, fact, when)
    elif isinstance(fact, NamespaceFact):
        if vanished or (record.tenancies and record.tenancies[-1][1].tenant != fact.tenant):
            _note_unsure(record, when)
        _set_from(record.tenancies, at, Tenancy(fact.tenant, fact.labels))
    elif isinstance(fact, Supplier):
        if isinstance(fact, NodeClassFact) and fact.node_class:
            _set_from(record.node_classes, at, fact.node_class)
        observe_supply(record, fact, supply, when, is_recent=is_new and bool(since))
    elif isinstance(fact, ImportFact):
        record.levels = [(0, level)] if fact.voided_by is None else []
        record.until = max(at, min(fact.end, FOREVER - 1))
    record.fact = fact


def is_flapping(record: Record) -> bool:
    """Whether it is a PodGroup that has changed queue more often than `MAX_QUEUE_CHANGES`."""
    return len(record.queues) > MAX_QUEUE_CHANGES + 1


def _observe_group(
    record: Record, fact: PodGroupFact, level: Level, when: ChangeTime, rules: int, is_new: bool
) -> None:
    if is_new:
        record.job, record.labels = fact.job or record.name, fact.labels
    elif rules > 1:
        change_labels(record, fact.labels, when.at)
    record.workload = record.workload or fact.workload
    record.user = record.user or fact.user
    # A move to a queue that does not exist would escape the real one's rate and Budget.
    last = record.queues[-1][1] if record.queues else fact.queue
    queue = last if fact.queue_is_missing else fact.queue
    if queue != last and not is_flapping(record):
        _note_unsure(record, when)
    if rules == 1:
        _change_queue_or_leave_all(record, queue, when.at)
    else:
        _change_queue(record, queue, when.at)
    if level.queue:
        level.queue = queue
    change_level(record, level, when)


def _change_queue(record: Record, queue: str, at: Instant) -> None:
    if len(record.queues) > MAX_QUEUE_CHANGES:
        # The last change may be yet to take effect. This one then takes its place.
        (previous, _), (last, _) = record.queues[-2:]
        at = max(at, (last if last <= at else previous) + QUEUE_CHANGE_SECONDS)
    _set_from(record.queues, at, queue)


def _change_queue_or_leave_all(record: Record, queue: str, at: Instant) -> None:
    """Under rules 1: after one change too many, its pods are in no queue."""
    if not is_flapping(record):
        _set_from(record.queues, at, queue)
        if is_flapping(record):
            record.queues[-1] = at, NO_QUEUE


def _set_from[V](timeline: Timeline[V], at: Instant, value: V) -> None:
    """Set a value from `at` on. The first value of a timeline covers all earlier time too."""
    put(timeline, at if timeline else 0, value)


def _note_unsure(record: Record, when: ChangeTime) -> None:
    start = when.earliest
    if start < when.at:
        while record.unsure and record.unsure[-1][1] >= start:
            start = min(start, record.unsure.pop()[0])
        record.unsure.append((start, when.at))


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
