"""What pods, and the ledger, need to know of Nodes."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import NamedTuple

import msgspec
from cachetools import FIFOCache

from queueledger.collector.gpu_sharing import Sharing, as_charged, sharing_of
from queueledger.collector.metadata import Metadata, Wire, capped, readable
from queueledger.domain.accounting.events import RULES, Observation
from queueledger.domain.accounting.facts import (
    CapacityStartFact,
    NodeCapacity,
    NodeClassFact,
    NodeFact,
    ResourceUnitFact,
    Texts,
)
from queueledger.domain.instants import Instant, instant_of
from queueledger.domain.quantities import Resources, decimal_texts
from queueledger.kube.client import Cluster
from queueledger.kube.resources import NODES

# NVIDIA adds this to the product of a time-sliced card, whose share is charged at the card's rate.
_SHARED_SUFFIX = "-SHARED"


class NodeSpec(Wire):
    unschedulable: bool = False


class NodeCondition(Wire):
    """Without `lastHeartbeatTime`, so that a heartbeat changes no fact."""

    type: str
    status: str
    last_transition_time: datetime | None = None


class NodeStatus(Wire):
    capacity: Texts = {}
    allocatable: Texts = {}
    conditions: tuple[NodeCondition, ...] = ()


class Node(Wire):
    metadata: Metadata
    spec: NodeSpec | None = None
    status: NodeStatus | None = None

    def capacity(self) -> Resources:
        return readable(self.status.capacity if self.status else None, "status.capacity", [])


class NodeInfo(NamedTuple):
    node_class: str = ""
    sharing: Sharing | None = None


_UNKNOWN = NodeInfo()
_MAX_ABSENT = 10_000


def node_class_of(labels: Texts, class_label: str) -> str:
    return labels.get(class_label, "").removesuffix(_SHARED_SUFFIX)


class Nodes:
    def __init__(
        self,
        cluster: Cluster,
        class_label: str,
        on_offer: Callable[[list[str]], None] = lambda _: None,
    ) -> None:
        """`on_offer` is given the resources of each Node that is seen."""
        self._on_offer = on_offer
        self._cluster = cluster
        self._class_label = class_label
        self._known: dict[str, NodeInfo] = {}
        self._absent: FIFOCache[str, None] = FIFOCache(_MAX_ABSENT)
        """Names that no Node had when we asked. A tenant can put any name in `nodeName`."""

    def get(self, name: str) -> NodeInfo:
        return self._known.get(name, _UNKNOWN)

    def remember(self, node: Node) -> NodeInfo:
        labels = node.metadata.labels
        info = self._known[node.metadata.name] = NodeInfo(
            node_class_of(labels, self._class_label),
            sharing_of(labels, node.metadata.annotations, node.capacity()),
        )
        status, parts = node.status or NodeStatus(), info.sharing.per_card if info.sharing else {}
        cards = (card for card, _ in parts.values())
        self._on_offer([*status.capacity, *status.allocatable, *parts, *cards])
        return info

    def forget(self, name: str) -> None:
        self._known.pop(name, None)

    async def look_up(self, names: Iterable[str]) -> None:
        """Fetch the Nodes that the watch has not delivered yet."""
        for name in set(names):
            if not name or name in self._known or name in self._absent:
                continue
            if not (found := await self._cluster.get(NODES, name)):
                self._absent[name] = None
            elif name not in self._known:
                self.remember(msgspec.convert(found, Node))


def capacity_of(node: Node, sharing: Sharing | None, problems: list[str]) -> NodeCapacity:
    status = node.status or NodeStatus()
    allocatable = readable(status.allocatable, "status.allocatable", problems)
    resources, shared = as_charged(sharing, allocatable)
    # No pod requests the resource `pods`, so all of it would look idle.
    resources = {name: amount for name, amount in resources.items() if amount and name != "pods"}
    capacity = NodeCapacity(decimal_texts(capped(resources, problems)), shared)
    capacity.cordoned = bool(node.spec and node.spec.unschedulable)
    for condition in status.conditions:
        if condition.type == "Ready":
            capacity.not_ready = condition.status != "True"
            if changed := condition.last_transition_time:
                capacity.ready_changed_at = max(instant_of(changed), 0)
    return capacity


def copy_uid(uid: str, partition: int) -> str:
    return f"{uid}/{partition}"


def copy_of(seen: Observation, partition: int) -> Observation:
    """A Node or a ResourceSlice, for the pods in one partition."""
    copy = msgspec.structs.replace(seen, uid=copy_uid(seen.uid, partition))
    if isinstance(seen.fact, NodeFact):
        copy.fact = NodeClassFact(seen.fact.node_class, seen.fact.capacity)
    if partition or isinstance(seen.fact, NodeFact):
        copy.problems = []  # Each is quarantined once.
    return copy


def capacity_start(at: Instant, partition: int) -> Observation:
    """It follows the first complete list of Nodes. The fold ignores any later one."""
    uid = copy_uid("capacity", partition)
    return Observation(uid, "capacity", at, CapacityStartFact(), rules=RULES)


def units_of(node: Observation, fact: NodeFact) -> Iterator[Observation]:
    """One record for each resource, so that pricing need not read every Node there has been."""
    for name in fact.byte_resources:
        uid = f"unit-{hashlib.sha256(name.encode()).hexdigest()[:32]}"
        yield msgspec.structs.replace(
            node, uid=uid, name=name, fact=ResourceUnitFact(), removed=False
        )
