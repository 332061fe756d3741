"""What one event does to the record of a pod, and when the pod's holding starts and ends."""

import msgspec

from queueledger.domain.accounting.end_reasons import observe_end_reason
from queueledger.domain.accounting.facts import Fact, PodFact
from queueledger.domain.accounting.held_resources import (
    ChangeTime,
    change_labels,
    change_level,
    held,
)
from queueledger.domain.accounting.records import Level, Record, put
from queueledger.domain.instants import CLOCK_SKEW_SECONDS, FOREVER, Instant
from queueledger.domain.quantities import NANO, Resources, common, parse_resources

CLAIM_PREFIX = "claim:"
"""A pod's level has an entry for each of its ResourceClaims, which attribution turns into devices.

So a claim is held exactly when the pod's other resources are, in gaps too.
"""

# Volcano counts this grant against the queue, and of every other share the request.
_COUNTED_AS_GRANTED = "volcano.sh/vgpu-memory"
_TERMINAL_PHASES = ("Succeeded", "Failed")


def check_pod(fact: PodFact) -> None:
    """Raise on a bad quantity, before anything is changed."""
    held(fact.requests, "requests")
    if fact.shares:
        held(fact.shares, "shares")


def observe_pod(
    record: Record, fact: PodFact, when: ChangeTime, rules: int, reappeared: bool, begin: Instant
) -> None:
    """`reappeared`: it had been removed. Nothing before `begin` is charged."""
    gone = record.over if when.late and reappeared and not record.levels else None
    is_rewound = when.late and (reappeared or _is_rewound(record.fact, fact))
    if is_rewound or (when.after_lost_history and _is_deleted_again(record, fact, when)):
        _revive(record, when, rules)
    was_bound = bool(record.levels)
    if was_bound and rules > 1 and fact.group and not record.group:
        record.group_named = when.at
    # Volcano follows the annotation until it binds the pod, so it is final only then.
    record.group = (record.group or fact.group) if was_bound else (fact.group or record.group)
    if fact.node and rules > 1 and not record.workload:
        _fix_at_binding(record, fact)
    level = Level(_resources(record, fact, fact))
    if was_bound and record.over is None:
        if when.after_lost_history and _is_bound_again(record.fact, fact):
            change_level(record, Level({}), when)
        change_level(record, level if fact.node else Level({}), when)
        if rules > 1 and fact.labels:
            change_labels(record, fact.labels, when.at)
    if fact.node:
        if rules > 2:
            record.node = record.node or record.unclassed_node or fact.node
        if not (record.node_class or record.unclassed_node):
            record.node_class = fact.node_class
        if not was_bound:
            _bind(record, fact, level, when, rules, begin)
        if fact.scheduled_at is not None:
            # A kubelet stamps the condition on a pod that lacks it, and again when it restarts.
            start = pod_interval(record)[0] if was_bound else FOREVER
            record.scheduled = min(fact.scheduled_at, when.at, start)
    record.user = record.user or fact.user
    observe_end_reason(record, fact, was_over=record.over is not None)
    _observe_end(record, fact, when, rules, was_bound)
    if gone is not None and record.levels:
        # It was bound unseen and was then removed, so it is not charged for its absence.
        del record.levels[1:]
        put(record.levels, gone, Level({}, estimated=True))
        put(record.levels, when.at, level)


def with_earlier_claims(record: Record, fact: PodFact) -> PodFact:
    """The fact to store. A restore of etcd can take a generated claim out of a pod's status.

    The pod has held that claim's devices until then, and attribution finds them by this list.
    """
    before = record.fact
    if not (record.levels and type(before) is PodFact and before.claims):
        return fact
    claims = sorted({*before.claims, *fact.claims})
    extended = fact.extended_claim or before.extended_claim
    return msgspec.structs.replace(fact, claims=claims, extended_claim=extended)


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


def bound_at(record: Record) -> Instant:
    """Its start, or its creation if its own times say that it started earlier."""
    return max(record.scheduled or 0, record.created)


def _fix_at_binding(record: Record, fact: PodFact) -> None:
    """Store the values that a tenant could edit after binding, so that edits change nothing."""
    record.job = fact.controller
    record.workload = fact.workload or f"{fact.kind}/{record.name}"
    if fact.shares:
        record.shares = fact.shares
        requests = held(fact.requests, "requests")
        shares = parse_resources(fact.shares, "shares").items()
        offsets = {name: requests.get(name, 0) - amount for name, amount in shares}
        offsets.pop(_COUNTED_AS_GRANTED, None)
        record.quota_offset = {name: offset for name, offset in offsets.items() if offset}


def _resources(record: Record, sized: Fact, fact: PodFact) -> Resources:
    """The requests of `sized`, with the pod's shares and claims, which cannot be resized."""
    requests = sized.requests if isinstance(sized, PodFact) else {}
    resources = held(requests | record.shares if record.shares else requests, "requests")
    if fact.claims:
        return resources | {CLAIM_PREFIX + name: NANO for name in fact.claims}
    return resources


def _bind(
    record: Record, fact: PodFact, level: Level, when: ChangeTime, rules: int, begin: Instant
) -> None:
    # One that was resized since we last saw it may have been bound at either size.
    first = _resources(record, record.fact, fact) if when.late else level.resources
    record.levels = [(begin, Level(common(first, level.resources)))]
    put(record.levels, when.at, level)
    record.labels = fact.labels
    if rules > 1 and fact.scheduled_at and fact.scheduled_at > when.at:
        record.stamped = min(fact.scheduled_at, when.at + CLOCK_SKEW_SECONDS)
    if rules > 1 and not fact.node_class:
        record.unclassed_node = fact.node


def _observe_end(
    record: Record, fact: PodFact, when: ChangeTime, rules: int, was_bound: bool
) -> None:
    earliest = when.earliest
    requested = _deletion_requested(record, fact, when.at)
    if record.deadline is None and fact.deletion_at is not None:
        # Shortening a huge grace period gives a plausible deadline that is long past.
        record.deadline = FOREVER if requested is None else fact.deletion_at
    stopping = earliest if requested is None else min(max(earliest, requested), when.at)
    if when.after_lost_history and _outlived_deadline(record, fact, stopping, when.at):
        # It may have stopped before its deadline, and be here only by a restore of etcd.
        change_level(record, Level({}), msgspec.structs.replace(when, earliest=stopping))
    if fact.phase not in _TERMINAL_PHASES:
        if record.removed is None:
            return
        earliest = stopping
    if record.over is None:
        record.over, record.over_is_estimated = earliest, when.late
    if record.finished is None and fact.finished_at is not None:
        finished = min(fact.finished_at, when.at)
        if rules == 1:
            record.finished = finished
        elif _erases_time(record, finished, was_bound):
            record.over_is_estimated = True
        else:
            # A node that reboots reports the time of the reboot.
            record.finished = min(finished, record.deadline or FOREVER)


def _outlived_deadline(record: Record, fact: PodFact, since: Instant, at: Instant) -> bool:
    """Whether its deadline passed between these times, and it had not finished by then."""
    deadline = record.deadline or FOREVER
    has_ended = fact.phase in _TERMINAL_PHASES and (fact.finished_at or 0) <= deadline
    return since < deadline <= at and not has_ended


def _erases_time(record: Record, finished: Instant, was_bound: bool) -> bool:
    """Whether the node's clock puts the end before time in which we saw the pod hold resources."""
    start, seen_until, _ = pod_interval(record)
    # A start before its creation is by the node's clock too, so the length may still be right.
    behind = bound_at(record) - start
    return finished < start or (was_bound and finished + behind < seen_until - CLOCK_SKEW_SECONDS)


def _is_rewound(before: Fact, fact: PodFact) -> bool:
    """Whether a pod's end or deletion was undone, which only a restore of etcd does."""
    return isinstance(before, PodFact) and (
        (before.phase in _TERMINAL_PHASES and fact.phase != before.phase)
        or (before.deletion_at is not None and fact.deletion_at is None)
    )


def _is_deleted_again(record: Record, fact: PodFact, when: ChangeTime) -> bool:
    """Whether a restore of etcd undid a deletion, and another was asked for with its own deadline.

    Shortening a grace period keeps the time of the request.
    """
    before = record.fact
    if not isinstance(before, PodFact) or before.deletion_at is None:
        return False
    first, second = (_deletion_requested(record, each, when.at) for each in (before, fact))
    return first != second and (first is not None or (second or 0) >= when.earliest)


def _is_bound_again(before: Fact, fact: PodFact) -> bool:
    """Whether a restore of etcd may have undone a binding, which the scheduler then repeated."""
    first = before.scheduled_at if isinstance(before, PodFact) else None
    return first is not None and first < (fact.scheduled_at or 0)


def _revive(record: Record, when: ChangeTime, rules: int) -> None:
    """Let a pod that had ended hold resources again, but not for the time between."""
    _, end, estimated = pod_interval(record)
    if record.levels and end < when.at:
        if rules > 1 and record.over is None and when.earliest < end:
            # Only its deadline ended it, and the restore may have undone that beforehand.
            end, estimated = when.earliest, True
        record.levels = [each for each in record.levels if each[0] < end]
        put(record.levels, end, Level({}, estimated=estimated))
    record.deadline = record.finished = record.over = None
    record.over_is_estimated = False
    record.disruption = record.end_reason = ""


def _deletion_requested(record: Record, fact: PodFact, at: Instant) -> Instant | None:
    """When the pod's deletion was asked for, if its deadline can be believed.

    A huge grace period overflows `deletionTimestamp` to any time that the tenant likes, while the
    pod runs on. A true deadline less the grace period lies within the pod's life.
    """
    if fact.deletion_at is None:
        return None
    requested = fact.deletion_at - fact.grace_seconds
    is_plausible = record.created - CLOCK_SKEW_SECONDS <= requested <= at + CLOCK_SKEW_SECONDS
    return requested if is_plausible and fact.grace_seconds >= 0 else None
