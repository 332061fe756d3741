"""What pods, and the ledger, need to know of Nodes."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import msgspec
from cachetools import FIFOCache

from queueledger.collector.gpu_sharing import Sharing, sharing_of
from queueledger.collector.metadata import Metadata, Wire, readable
from queueledger.domain.accounting.events import Observation
from queueledger.domain.accounting.facts import NodeClassFact, NodeFact, ResourceUnitFact, Texts
from queueledger.domain.quantities import Resources
from queueledger.kube.client import Cluster
from queueledger.kube.resources import NODES

# NVIDIA adds this to the product of a time-sliced card, whose share is charged at the card's rate.
_SHARED_SUFFIX = "-SHARED"


class NodeStatus(Wire):
    capacity: Texts = {}
    allocatable: Texts = {}


class Node(Wire):
    metadata: Metadata
    status: NodeStatus | None = None

    def capacity(self) -> Resources:
        return readable(self.status.capacity if self.status else None, "status.capacity", [])


class NodeInfo(NamedTuple):
    node_class: str = ""
    sharing: Sharing | None = None


_UNKNOWN = NodeInfo()
_MAX_ABSENT = 10_000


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
            labels.get(self._class_label, "").removesuffix(_SHARED_SUFFIX),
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


def class_of(node: Observation, fact: NodeFact, partition: int) -> Observation:
    """A copy of the Node's class for one partition. It outlives the Node, for ended pods."""
    copy = NodeClassFact(fact.node_class)
    return msgspec.structs.replace(node, uid=f"{node.uid}/{partition}", fact=copy, removed=False)


def units_of(node: Observation, fact: NodeFact) -> Iterator[Observation]:
    """One record for each resource, so that pricing need not read every Node there has been."""
    for name in fact.byte_resources:
        uid = f"unit-{hashlib.sha256(name.encode()).hexdigest()[:32]}"
        yield msgspec.structs.replace(
            node, uid=uid, name=name, fact=ResourceUnitFact(), removed=False
        )
