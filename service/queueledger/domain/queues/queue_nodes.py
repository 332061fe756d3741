"""Turns Queues, NamespaceQueues and mirrors into the nodes that `queues` shows."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from queueledger.domain.accounting.facts import Condition, Data, NamespaceQueueFact, QueueFact
from queueledger.domain.instants import Instant
from queueledger.domain.queues.limits import Limits
from queueledger.domain.queues.model import CLOSING, ROOT
from queueledger.domain.queues.references import QueueRef

_HIERARCHY = "volcano.sh/hierarchy"
_WEIGHTS = "volcano.sh/hierarchy-weights"


class QueueRecord(Data):
    """The part of a Queue's or NamespaceQueue's record that describes it now."""

    namespace: str
    name: str
    created: Instant
    fact: QueueFact | NamespaceQueueFact


class Kind(StrEnum):
    QUEUE = "Queue"
    NAMESPACE_QUEUE = "NamespaceQueue"
    GROUP = "Group"
    """A level that exists only in `volcano.sh/hierarchy` annotations."""


@dataclass(slots=True)
class QueueNode:
    name: str
    kind: Kind
    parent: str
    limits: Limits = field(default_factory=Limits)
    state: str = ""
    conditions: list[Condition] = field(default_factory=list)
    priority: int = 0
    weight: str = ""
    in_force: bool = True
    """False for a NamespaceQueue that was never granted, so that the scheduler does not know it."""
    created: Instant | None = None
    """A NamespaceQueue's creation time. None once only its mirror is left."""
    mirrors: tuple[str, ...] = ()

    # The tree sets these.
    depth: int = 0
    line: str = ""
    """The nearest cluster Queue. This queue's PodGroups wait in that Queue's line."""

    @property
    def namespace(self) -> str:
        return self.name.partition("/")[0] if self.kind is Kind.NAMESPACE_QUEUE else ""


class _HierarchyLevel(NamedTuple):
    name: str
    parent: str
    weight: str


class QueueCatalog:
    """The live queue objects, by ledger name. A node can come from several of them."""

    def __init__(self) -> None:
        self.owners: dict[str, str] = {}
        """The NamespaceQueue of each mirror."""
        self._records: dict[str, QueueRecord] = {}
        self._sources: dict[str, tuple[str, ...]] = {}
        """A NamespaceQueue's mirrors, or the Queues whose annotations name a Group."""

    def put(self, name: str, record: QueueRecord | None) -> set[str]:
        """Store or remove an object, and return the names of the nodes that it affects."""
        before = self._feeds(name)
        self._records.pop(name, None)
        self.owners.pop(name, None)
        if record:
            self._records[name] = record
            if owner := QueueRef.from_mirror(name, record.fact.annotations):
                self.owners[name] = str(owner)
        after = self._feeds(name)
        for node in before ^ after:
            if sources := set(self._sources.pop(node, ())) ^ {name}:
                self._sources[node] = tuple(sorted(sources))
        return {name, *before, *after}

    def node(self, name: str) -> QueueNode | None:
        record, sources = self._records.get(name), self._sources.get(name, ())
        if record and isinstance(record.fact, QueueFact):
            return None if name in self.owners else self._cluster_queue(record)
        if sources and sources[-1] not in self.owners:
            level = next(each for each in self._levels(sources[-1]) if each.name == name)
            return QueueNode(name, Kind.GROUP, level.parent, weight=level.weight)
        # A mirror keeps the last spec that was granted, which is the one the scheduler enforces.
        if not (enforced := self._records[sources[-1]] if sources else record):
            return None
        node = self._node(name, Kind.NAMESPACE_QUEUE, enforced)
        node.mirrors, node.state = sources, CLOSING
        if record and isinstance(fact := record.fact, NamespaceQueueFact):
            node.state, node.conditions, node.created = fact.state, fact.conditions, record.created
            node.in_force = bool(sources) or fact.granted is not None
        return node

    def _feeds(self, name: str) -> set[str]:
        """The other nodes that this object helps to define."""
        if name in self.owners:
            return {self.owners[name]}
        return {level.name for level in self._levels(name)[:-1]}

    def _cluster_queue(self, record: QueueRecord) -> QueueNode:
        assert isinstance(record.fact, QueueFact)
        node = self._node(record.name, Kind.QUEUE, record)
        node.weight = str(record.fact.weight)
        if levels := self._levels(record.name):
            node.parent, node.weight = levels[-1].parent, levels[-1].weight or node.weight
        return node

    def _node(self, name: str, kind: Kind, record: QueueRecord) -> QueueNode:
        fact = record.fact
        spec = {"capability": fact.capability, "deserved": fact.deserved}
        limits = Limits.of_spec({**spec, "guarantee": {"resource": fact.guarantee}})
        parent = "" if name == ROOT else self.owners.get(fact.parent, fact.parent) or ROOT
        return QueueNode(name, kind, parent, limits, fact.state, priority=fact.priority)

    def _levels(self, name: str) -> list[_HierarchyLevel]:
        """A top-level Queue's hdrf path, such as `root/a/b`. The last level is the Queue itself."""
        fact = record.fact if (record := self._records.get(name)) else None
        if not isinstance(fact, QueueFact) or name == ROOT or fact.parent not in ("", ROOT):
            return []
        path = fact.annotations.get(_HIERARCHY, "").split("/")
        weights = fact.annotations.get(_WEIGHTS, "").split("/")
        segments = zip(
            path, weights if len(weights) == len(path) else [""] * len(path), strict=True
        )
        levels: list[_HierarchyLevel] = []
        prefix = ROOT
        for segment, weight in list(segments)[path[0] in (ROOT, "") :]:
            prefix = f"{prefix}/{segment}"
            # The brackets tell a Group from a NamespaceQueue in a namespace called root.
            levels.append(
                _HierarchyLevel(f"({prefix})", levels[-1].name if levels else ROOT, weight)
            )
        return levels
