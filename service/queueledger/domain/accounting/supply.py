"""What a Node or a ResourceSlice supplies over time, and how a change that is seen late is applied.

Idle capacity can be billed, so a late change leaves as little of it as it can: what it takes away
goes as early as it can have, and what it adds comes when it was seen.
"""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import groupby, zip_longest
from operator import itemgetter

from msgspec.structs import replace

from queueledger.domain.accounting.facts import NodeClassFact, NodeFact, ResourceSliceFact
from queueledger.domain.accounting.held_resources import ChangeTime, held
from queueledger.domain.accounting.records import Record, Supply, Timeline, put
from queueledger.domain.instants import Instant
from queueledger.domain.quantities import common, total
from queueledger.domain.queues.references import DEVICE_CLASS_PREFIX

MAX_SUPPLY_CHANGES = 64
"""In one record. Earlier ones move to an archive, which only the pods of that time need."""

NOTHING = Supply()
Supplier = NodeFact | NodeClassFact | ResourceSliceFact

_time = itemgetter(0)


def supply_of(fact: Supplier) -> Supply:
    """Raises on a bad quantity."""
    if isinstance(fact, ResourceSliceFact):
        devices = held(fact.devices, "devices")
        return Supply(devices, contended=fact.shared, pool=fact.pool, generation=fact.generation)
    if not (capacity := fact.capacity):
        return NOTHING
    resources = held(capacity.allocatable, "allocatable")
    is_down = capacity.cordoned or capacity.not_ready
    return Supply(resources, fact.node_class, is_down, capacity.shared)


def observe_supply(
    record: Record, fact: Supplier, supply: Supply, when: ChangeTime, *, is_recent: bool
) -> None:
    """`is_recent`: the object is new to a ledger that was recording already."""
    timeline = record.supplies
    if not supply.resources:
        if not timeline:
            return
        supply = NOTHING
    elif not isinstance(fact, ResourceSliceFact):
        supply = _with_class(timeline, supply)
    at = when.at
    if when.late and timeline and _recovered_at(record, fact) > when.earliest:
        _lower(timeline, when.earliest, replace(timeline[-1][1], is_unavailable=True))
    if when.late and is_recent:
        _begin_unseen(
            record, supply, max(record.created, when.earliest), _ready_changed_at(fact), at
        )
    elif when.late and timeline and timeline[-1][1] != supply:
        if _only_readiness_differs(record, fact) and _ready_changed_at(fact) >= when.earliest:
            at = record.confirmed = min(_ready_changed_at(fact), at)
        else:
            _lower(timeline, when.earliest, supply)
    put(timeline, at, supply)


def _begin_unseen(
    record: Record, supply: Supply, start: Instant, ready_changed: Instant, seen: Instant
) -> None:
    """An object that was created in a gap counts from then, but only as available once ready."""
    unseen = replace(supply, contended=sorted(supply.resources))  # It may have had more.
    put(record.supplies, start, replace(unseen, is_unavailable=True) if ready_changed else unseen)
    if ready_changed:
        put(record.supplies, min(max(ready_changed, start), seen), unseen)


def _with_class(timeline: Timeline[Supply], supply: Supply) -> Supply:
    """As for pods: a Node's first class covers its past, and a removed label changes nothing."""
    last = next((each.node_class for _, each in reversed(timeline) if each.node_class), "")
    if supply.node_class and not last:
        timeline[:] = [
            (at, replace(each, node_class=supply.node_class) if each.resources else each)
            for at, each in timeline
        ]
    return replace(supply, node_class=supply.node_class or last)


def _ready_changed_at(fact: Supplier) -> Instant:
    capacity = None if isinstance(fact, ResourceSliceFact) else fact.capacity
    return capacity.ready_changed_at if capacity else 0


def _recovered_at(record: Record, fact: Supplier) -> Instant:
    """When a Node became ready again, if its failure was never seen. Otherwise 0."""
    before = record.fact
    if isinstance(fact, ResourceSliceFact) or not isinstance(before, NodeFact | NodeClassFact):
        return 0
    old, new = before.capacity, fact.capacity
    if not (old and new) or old.not_ready or old.ready_changed_at == new.ready_changed_at:
        return 0
    return 0 if new.not_ready else new.ready_changed_at


def _only_readiness_differs(record: Record, fact: Supplier) -> bool:
    before = record.fact
    if isinstance(fact, ResourceSliceFact) or not isinstance(before, NodeFact | NodeClassFact):
        return False
    old, new = before.capacity, fact.capacity
    return (
        old is not None
        and new is not None
        and record.removed is None
        and bool(record.supplies[-1][1].resources)
        and before.node_class == fact.node_class
        and replace(old, not_ready=new.not_ready, ready_changed_at=new.ready_changed_at) == new
    )


def _lower(timeline: Timeline[Supply], earliest: Instant, new: Supply) -> None:
    """Cap the timeline from `earliest` on at `new`."""
    index = bisect_right(timeline, earliest, key=_time)
    since = [(max(at, earliest), each) for at, each in timeline[max(index - 1, 0) :]]
    del timeline[index:]
    for at, old in since:
        # Pods may have been placed by the larger amount.
        changed = {name for name, _ in old.resources.items() ^ new.resources.items()}
        lowered = replace(
            old,
            resources=common(old.resources, new.resources),
            is_unavailable=old.is_unavailable or new.is_unavailable,
            contended=sorted(changed.union(old.contended)),
        )
        put(timeline, at, lowered if lowered.resources else NOTHING)


def first_difference(old: Timeline[Supply], new: Timeline[Supply]) -> Instant | None:
    for pair in zip_longest(old, new):
        if pair[0] != pair[1]:
            return min(each[0] for each in pair if each)
    return None


def archive_supply(record: Record) -> Record | None:
    """Move a flapping Node's past to a record of its own, under the same kind and name."""
    if len(record.supplies) <= MAX_SUPPLY_CHANGES:
        return None
    # Two stay, since a change within the same second can undo the last one.
    past, record.supplies = record.supplies[:-2], record.supplies[-2:]
    record.archives += 1
    return replace(
        record,
        uid=f"{record.uid}#{record.archives}",
        supplies=[*past, (record.supplies[0][0], NOTHING)],
        until=record.seen,
        node_classes=[],
        holdings=[],
    )


def is_archive(record: Record) -> bool:
    return "#" in record.uid


def extended_resource_of(device_class: str) -> str:
    """By convention, `deviceclass/gpu.nvidia.com` and `nvidia.com/gpu` are the same devices."""
    if not device_class.startswith(DEVICE_CLASS_PREFIX):
        return ""
    kind, _, domain = device_class.removeprefix(DEVICE_CLASS_PREFIX).partition(".")
    return f"{domain}/{kind}"


def combined(nodes: Iterable[Record], slices: Iterable[Record]) -> Timeline[Supply]:
    """What the Nodes of one name, oldest first, supplied together with their slices' devices."""
    sources = [*nodes, *slices]
    changes = [(at, i, each) for i, source in enumerate(sources) for at, each in source.supplies]
    changes.sort(key=_time)
    current: dict[int, Supply] = {}
    timeline: Timeline[Supply] = [(0, NOTHING)]
    for at, group in groupby(changes, _time):
        for _, index, supply in group:
            current[index] = supply
            if not supply.resources:
                del current[index]
        node = max((index for index, each in current.items() if not each.pool), default=None)
        pools = [each for each in current.values() if each.pool]
        put(timeline, at, NOTHING if node is None else _with_devices(current[node], pools))
    return timeline


def _with_devices(node: Supply, slices: list[Supply]) -> Supply:
    """Only a pool's newest generation counts, and a device that the Node lists counts once."""
    if not slices:
        return node
    newest = {each.pool: each.generation for each in sorted(slices, key=lambda s: s.generation)}
    devices = total(each.resources for each in slices if each.generation == newest[each.pool])
    contended = {name for each in (node, *slices) for name in each.contended}
    for name in list(devices):
        if (twin := extended_resource_of(name)) in node.resources:
            del devices[name]
            contended.add(twin)  # Its driver and the kubelet can each give it out.
    return replace(node, resources=node.resources | devices, contended=sorted(contended))
