"""Turns Queues, NamespaceQueues and mirrors into the nodes that `queues` shows."""

import sys
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple, Self

from msgspec.structs import astuple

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
    conditions: tuple[Condition, ...] = ()
    priority: int = 0
    weight: str = ""
    in_force: bool = True
    """False for a NamespaceQueue that was never granted, so that the scheduler does not know it."""
    created: Instant | None = None
    """A NamespaceQueue's creation time. None once only its mirror is left."""
    mirrors: tuple[str, ...] = ()

    # Of the object that the scheduler reads, which for a NamespaceQueue is its mirror.
    scheduler_state: str = ""
    scheduler_weight: int = 1
    age: tuple[Instant, str] = (0, "")
    """Its creation time and name, which order queues that are otherwise equal."""

    # The tree sets these.
    depth: int = 0
    line: str = ""
    """The nearest cluster Queue. This queue's PodGroups wait in that Queue's line."""

    @property
    def namespace(self) -> str:
        return self.name.partition("/")[0] if self.kind is Kind.NAMESPACE_QUEUE else ""


class QueueDefinition(NamedTuple):
    """What one object contributes to the tree. It takes far less memory than its record."""

    node: QueueNode
    owner: str = ""
    """If it is a mirror, its NamespaceQueue."""
    groups: tuple[QueueNode, ...] = ()

    @classmethod
    def of(cls, record: QueueRecord) -> Self:
        name, fact = str(QueueRef(record.namespace, record.name)), record.fact
        amounts = (tuple(each.items()) for each in (fact.capability, fact.deserved, fact.guarantee))
        parent = "" if name == ROOT else sys.intern(fact.parent or ROOT)
        node = QueueNode(name, Kind.QUEUE, parent, _limits(*amounts), sys.intern(fact.state))
        node.priority, node.scheduler_state = fact.priority, node.state
        node.age = record.created, name
        if isinstance(fact, NamespaceQueueFact):
            node.kind, node.in_force = Kind.NAMESPACE_QUEUE, fact.granted is not None
            node.created = record.created
            node.conditions = tuple(_condition(*astuple(each)) for each in fact.conditions)
            return cls(node)
        if owner := QueueRef.from_mirror(name, fact.annotations):
            return cls(node, str(owner))
        node.weight, node.scheduler_weight = str(fact.weight), max(fact.weight, 1)
        return cls(node, groups=_insert_groups(node, fact.annotations) if parent == ROOT else ())

    @property
    def also_defines(self) -> set[str]:
        return {self.owner} if self.owner else {group.name for group in self.groups}


class QueueCatalog:
    """The live queue objects, by ledger name. A node can come from several of them."""

    def __init__(self) -> None:
        self._definitions: dict[str, QueueDefinition] = {}
        self._sources: dict[str, tuple[str, ...]] = {}
        """A NamespaceQueue's mirrors, or the Queues whose annotations name a Group."""

    def resolve(self, name: str) -> str:
        """A mirror's NamespaceQueue. Any other name is returned as it is."""
        definition = self._definitions.get(name)
        return definition.owner if definition and definition.owner else name

    def put(self, name: str, definition: QueueDefinition | None) -> set[str]:
        """Store or remove an object, and return the names of the nodes that it affects."""
        old = self._definitions.pop(name, None)
        if definition:
            self._definitions[name] = definition
        before, after = (each.also_defines if each else set() for each in (old, definition))
        for node in before ^ after:
            if sources := set(self._sources.pop(node, ())) ^ {name}:
                self._sources[node] = tuple(sorted(sources))
        return {name, *before, *after}

    def node(self, name: str) -> QueueNode | None:
        own, sources = self._definitions.get(name), self._sources.get(name)
        if not sources:
            node = replace(own.node) if own and not own.owner else None
        elif (source := self._definitions[sources[-1]]).owner:
            # A mirror keeps the last spec that was granted, which the scheduler enforces.
            node = replace(source.node, name=name, kind=Kind.NAMESPACE_QUEUE, mirrors=sources)
            node.state = own.node.state if own else CLOSING
            if own:
                node.conditions, node.created = own.node.conditions, own.node.created
        else:
            node = replace(next(group for group in source.groups if group.name == name))
        if node:
            node.parent = self.resolve(node.parent)
        return node


# Most queues have the same conditions, and the same limits as their mirrors. They share one copy.
_condition = lru_cache(maxsize=1024)(Condition)


@lru_cache(maxsize=16384)
def _limits(*amounts: tuple[tuple[str, str], ...]) -> Limits:
    capability, deserved, guarantee = map(dict, amounts)
    spec = {"capability": capability, "deserved": deserved, "guarantee": {"resource": guarantee}}
    return Limits.of_spec(spec)


def _insert_groups(queue: QueueNode, annotations: dict[str, str]) -> tuple[QueueNode, ...]:
    """Put the queue below the levels of its hdrf path, `root/a/b`, which ends with the queue."""
    path = annotations.get(_HIERARCHY, "").split("/")
    weights = annotations.get(_WEIGHTS, "").split("/")
    levels = list(
        zip(path, weights if len(weights) == len(path) else [""] * len(path), strict=True)
    )
    if path[0] in (ROOT, ""):
        del levels[0]
    groups, above = [], ROOT
    for segment, weight in levels[:-1]:
        above = f"{above}/{segment}"
        # The brackets tell a Group from a NamespaceQueue in a namespace called root.
        groups.append(QueueNode(f"({above})", Kind.GROUP, queue.parent, weight=weight))
        queue.parent = groups[-1].name
    if levels:
        queue.weight = levels[-1][1] or queue.weight
    return tuple(groups)
