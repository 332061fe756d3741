"""Derives the holdings of capacity: what Nodes supply, and what pods change about that.

A Node holds its supply as `capacity`, and also as `unavailable` while it takes no pods. Its pods
are in other partitions, so each of them holds its own correction, from a copy of the Node's record.
A pod on a healthy Node of its own class needs none. Idle time is then a plain sum:

    idle = capacity + overcommitted - allocated - unavailable
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from operator import itemgetter

from queueledger.domain.accounting.facts import (
    CapacityStartFact,
    NodeClassFact,
    NodeFact,
    PodFact,
    ResourceSliceFact,
)
from queueledger.domain.accounting.holdings import Account, CapacityBasis, Holding, Origin
from queueledger.domain.accounting.pod_lifecycle import pod_interval
from queueledger.domain.accounting.records import Record, RecordSelector, Supply, Timeline
from queueledger.domain.accounting.resource_claims import EXTENDED, Claims, uses_claims
from queueledger.domain.accounting.supply import combined, extended_resource_of
from queueledger.domain.instants import CLOCK_SKEW_SECONDS, FOREVER, Instant
from queueledger.domain.quantities import Resources
from queueledger.domain.queues.references import DEVICE_CLASS_PREFIX

CAPACITY_KINDS = (NodeClassFact.kind, ResourceSliceFact.kind, CapacityStartFact.kind)

_Amounts = Mapping[tuple[CapacityBasis, str], Resources]
"""By basis and node class."""
_CONTENDED = (CapacityBasis.CONTENDED, CapacityBasis.CONTENDED_UNAVAILABLE)


def capacity_context(holder: Record) -> Iterator[RecordSelector]:
    cluster = holder.cluster
    if holder.kind == NodeFact.kind and holder.supplies:
        since = holder.supplies[0][0]
        yield RecordSelector(cluster, "", ResourceSliceFact.kind, holder.name, since)
    elif holder.node:
        since = pod_interval(holder)[0] - CLOCK_SKEW_SECONDS
        yield RecordSelector(cluster, "", CapacityStartFact.kind, None, 0)
        yield RecordSelector(cluster, "", NodeClassFact.kind, holder.node, since)
        if uses_claims(holder):
            yield RecordSelector(cluster, "", ResourceSliceFact.kind, holder.node, since)


class Capacity:
    """Derives holdings, given at least the records that `capacity_context` asked for."""

    def __init__(self, claims: Claims) -> None:
        self._claims = claims
        self._since: dict[str, Instant] = {}
        self._records: dict[tuple[str, str, str], list[Record]] = defaultdict(list)
        self._timelines: dict[tuple[str, str, bool], Timeline[Supply]] = {}

    def add(self, record: Record) -> None:
        """One of `CAPACITY_KINDS`, in order of creation."""
        if record.kind == CapacityStartFact.kind:
            self._since[record.cluster] = record.created
        else:
            self._records[record.cluster, record.kind, record.link].append(record)

    def of_node(self, node: Record) -> list[Holding]:
        slices = self._records[node.cluster, ResourceSliceFact.kind, node.name]
        holdings = _Holdings(node, node.name)
        for start, end, supply in _periods(combined([node], slices), 0, FOREVER):
            amounts = {(CapacityBasis.CAPACITY, supply.node_class): supply.resources}
            if supply.is_unavailable:
                amounts[CapacityBasis.UNAVAILABLE, supply.node_class] = supply.resources
            holdings.add(start, end, amounts, supply)
        return holdings.all

    def of_pod(self, pod: Record, allocated: list[Holding]) -> list[Holding]:
        """The corrections for a pod's holdings, which are in order of time."""
        since = self._since.get(pod.cluster)
        if since is None or not (pod.node and allocated):
            return []
        drivers = self._claims.drivers_of(pod) if uses_claims(pod) else {}
        is_placed = _is_placed(pod)
        holdings = _Holdings(pod, pod.node)
        most: Resources = {}
        contended: set[str] = set()
        is_older = False
        # The scheduler may have placed it by a supply that had just been lowered.
        life = allocated[0].start - CLOCK_SKEW_SECONDS, allocated[-1].end
        for first, last, supply in _periods(self._timeline(pod), *life):
            contended.update(supply.contended)
            is_older |= not supply.resources and last > allocated[0].start
            for name, amount in supply.resources.items():
                # Devices may have failed under a pod that is older than the Node's record.
                if amount < most.get(name, 0) or (is_older and "/" in name):
                    contended.add(name)
                most[name] = amount
            for held in allocated:
                start, end = max(first, held.start, since), min(last, held.end)
                if start < end:
                    amounts = _corrections(held, supply if is_placed else None, drivers, contended)
                    holdings.add(start, end, amounts, supply)
        return holdings.all

    def _timeline(self, pod: Record) -> Timeline[Supply]:
        key = pod.cluster, pod.node, uses_claims(pod)
        if key not in self._timelines:
            nodes = self._records[pod.cluster, NodeClassFact.kind, pod.node]
            slices = self._records[pod.cluster, ResourceSliceFact.kind, pod.node]
            self._timelines[key] = combined(nodes, slices if uses_claims(pod) else ())
        return self._timelines[key]


def _is_placed(pod: Record) -> bool:
    """Whether a scheduler or kubelet found room for it. Anyone can create a pod with a nodeName."""
    assert isinstance(pod.fact, PodFact)
    return pod.scheduled is not None or pod.fact.phase not in ("Pending", "Failed")


def _periods(
    timeline: Timeline[Supply], start: Instant, end: Instant
) -> Iterator[tuple[Instant, Instant, Supply]]:
    """Those that overlap [start, end)."""
    for index in range(max(bisect_right(timeline, start, key=itemgetter(0)) - 1, 0), len(timeline)):
        at, supply = timeline[index]
        if at >= end:
            return
        yield at, timeline[index + 1][0] if index + 1 < len(timeline) else FOREVER, supply


def _corrections(
    held: Holding, supply: Supply | None, drivers: Mapping[str, str], contended: set[str]
) -> _Amounts:
    amounts: dict[tuple[CapacityBasis, str], Counter[str]] = defaultdict(Counter)
    billed = held.account.node_class
    for name, amount in held.resources.items():
        source = _source_of(name, supply.resources, drivers) if supply else None
        if supply is None or source is None:
            if supply and supply.resources and _is_claimed(name, drivers):
                # A scheduler allocated it, so it exists, although not in a slice of this Node.
                amounts[CapacityBasis.CAPACITY, billed][name] += amount
            else:
                amounts[CapacityBasis.OVERCOMMITTED, billed][name] += amount
            continue
        if (source, supply.node_class) != (name, billed):
            # What a pod holds counts under the class and name that it is billed by.
            amounts[CapacityBasis.CAPACITY, billed][name] += amount
            amounts[CapacityBasis.CAPACITY, supply.node_class][source] -= amount
        if supply.is_unavailable:
            amounts[CapacityBasis.UNAVAILABLE, supply.node_class][source] -= amount
        if source in contended or amount > supply.resources[source]:
            amounts[_CONTENDED[supply.is_unavailable], supply.node_class][source] += amount
    return amounts


def _is_claimed(name: str, drivers: Mapping[str, str]) -> bool:
    """A request can be named like a device class, so only the pod's claims tell."""
    if DEVICE_CLASS_PREFIX in name:
        return name.rpartition(DEVICE_CLASS_PREFIX)[2] in drivers
    return EXTENDED in drivers and "/" in name


def _source_of(name: str, supplied: Resources, drivers: Mapping[str, str]) -> str | None:
    """The name under which the Node supplies what a pod holds. Slices name devices by driver."""
    if not _is_claimed(name, drivers) or (name in supplied and DEVICE_CLASS_PREFIX not in name):
        return name if name in supplied else None
    part, _, device_class = name.rpartition(DEVICE_CLASS_PREFIX)
    key = device_class if DEVICE_CLASS_PREFIX in name else EXTENDED
    device = f"{part}{DEVICE_CLASS_PREFIX}{drivers[key]}"
    return next((each for each in (device, extended_resource_of(device)) if each in supplied), None)


class _Holdings:
    """One holder's. A holding that the next one only continues is made longer."""

    def __init__(self, holder: Record, node: str) -> None:
        self.all: list[Holding] = []
        self._holder, self._node = holder, node
        self._last: dict[tuple[CapacityBasis, str], Holding] = {}

    def add(self, start: Instant, end: Instant, amounts: _Amounts, supply: Supply) -> None:
        for (basis, node_class), given in amounts.items():
            if not (resources := {name: amount for name, amount in given.items() if amount}):
                continue
            limits = resources if basis in _CONTENDED else ()
            labels = {name: str(supply.resources[name]) for name in limits}
            last = self._last.get((basis, node_class))
            if last and (last.end, last.resources, last.labels) == (start, resources, labels):
                last.end = end
                continue
            # An account must have one writer, and a namespace has one partition.
            writer = f"capacity/{self._holder.namespace}"
            place = self._holder.cluster, "", "", writer, "", node_class
            account = Account(*place, basis, Origin.OBSERVED)
            holding = Holding(account, start, end, self._node, resources, labels)
            self.all.append(holding)
            self._last[basis, node_class] = holding
