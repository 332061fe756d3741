"""The tree of queues at one moment, with the room that each has left.

The arithmetic is that of Volcano's capacity plugin. A queue's ceiling is its capability, or less
where its parent's ceiling must also cover the siblings' guarantees, idle or not.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum

from queueledger.domain.accounting.facts import Condition, NamespaceQueueFact, QueueFact
from queueledger.domain.quantities import Resources, total
from queueledger.domain.queues.limits import Limits, tightest
from queueledger.domain.queues.model import CLOSING, ROOT
from queueledger.domain.queues.references import DEVICE_CLASS_PREFIX, QueueRef

QueueFacts = Mapping[str, QueueFact | NamespaceQueueFact]
"""By the ledger's name: a Queue's own, or `<namespace>/<name>`."""

_HIERARCHY = "volcano.sh/hierarchy"
_WEIGHTS = "volcano.sh/hierarchy-weights"


class Kind(StrEnum):
    QUEUE = "Queue"
    NAMESPACE_QUEUE = "NamespaceQueue"
    GROUP = "Group"
    """A level that exists only in `volcano.sh/hierarchy` annotations."""


@dataclass(slots=True)
class QueueLoad:
    counts: Counter[str] = field(default_factory=Counter)
    allocated: Resources = field(default_factory=dict)
    admitted: Resources = field(default_factory=dict)
    """The minimums of Inqueue PodGroups, which the scheduler keeps room for."""

    def add(self, other: "QueueLoad") -> None:
        self.counts.update(other.counts)
        self.allocated = total([self.allocated, other.allocated])
        self.admitted = total([self.admitted, other.admitted])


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
    """False for a NamespaceQueue that the scheduler does not know: its limits are only wishes."""

    # The rest is derived from the whole tree.
    depth: int = 0
    is_leaf: bool = True
    line: str = ""
    """The nearest cluster Queue, in whose line its PodGroups wait."""
    above: "QueueNode | None" = field(default=None, repr=False)
    """The parent whose limits bind it."""
    load: QueueLoad = field(default_factory=QueueLoad)
    """With its descendants'."""
    ceiling: Resources = field(default_factory=dict)
    headroom: Resources = field(default_factory=dict)
    """What a new PodGroup could get. A resource that is left out has no limit."""
    limited_by: dict[str, str] = field(default_factory=dict)

    @property
    def namespace(self) -> str:
        return self.name.partition("/")[0] if self.kind is Kind.NAMESPACE_QUEUE else ""

    def chain(self) -> Iterator["QueueNode"]:
        """Itself, then each ancestor whose limits bind it."""
        node: QueueNode | None = self
        while node:
            yield node
            node = node.above


@dataclass(frozen=True, slots=True)
class HeadroomTree:
    nodes: dict[str, QueueNode]
    """Depth first, siblings by name."""
    mirrors: dict[str, str]
    """The NamespaceQueue that each mirror stands for."""
    hierarchical: bool

    def queue_of(self, namespace: str, queue: str) -> QueueNode | None:
        """The queue that a workload names. It cannot name another namespace's."""
        node = self.nodes.get(self.mirrors.get(queue, queue))
        usable = node and node.kind is not Kind.GROUP and node.namespace in ("", namespace)
        return node if usable else None


def build_tree(
    facts: QueueFacts, loads: Mapping[str, QueueLoad], *, hierarchical: bool = True
) -> HeadroomTree:
    """`loads` is what each queue holds by itself. Only with `hierarchical` do parents bind."""
    owners = ((name, QueueRef.from_mirror(name, fact.annotations)) for name, fact in facts.items())
    mirrors = {name: str(owner) for name, owner in owners if owner}
    nodes = {node.name: node for node in _nodes(facts, mirrors)}
    nodes = {node.name: node for node in depth_first(nodes)}
    for name, load in rolled_up(nodes, loads, mirrors).items():
        nodes[name].load = load
    promised = _promised(nodes)
    for node in nodes.values():
        node.line = node.name
        if node.depth and node.in_force:
            parent = nodes[node.parent]
            parent.is_leaf = False
            node.above = parent if hierarchical else None
            if node.kind is Kind.NAMESPACE_QUEUE:
                node.line = parent.line
        if node.in_force:
            _find_room(node, promised)
    return HeadroomTree(nodes, mirrors, hierarchical)


def depth_first(nodes: Mapping[str, QueueNode]) -> list[QueueNode]:
    """Order the nodes and set their depths. A missing parent or a cycle starts a new tree."""
    children = defaultdict(list)
    names = sorted(nodes)
    for name in reversed(names):
        children[nodes[name].parent].append(name)
    placed: dict[str, QueueNode] = {}
    tops = [name for name in names if nodes[name].parent not in nodes]
    for top in (*sorted(tops, key=lambda name: name != ROOT), *names):
        stack = [(top, 0)]
        while stack:
            name, depth = stack.pop()
            if name not in placed:
                placed[name] = nodes[name]
                nodes[name].depth = depth
                stack += ((child, depth + 1) for child in children[name])
    return list(placed.values())


def rolled_up(
    nodes: Mapping[str, QueueNode], loads: Mapping[str, QueueLoad], mirrors: Mapping[str, str]
) -> dict[str, QueueLoad]:
    """Each node's load with its descendants'. `nodes` are depth first."""
    sums = {name: QueueLoad() for name in nodes}
    for name, load in loads.items():
        if (name := mirrors.get(name, name)) in sums:
            sums[name].add(load)
    for node in reversed(list(nodes.values())):
        if node.depth and node.in_force:
            sums[node.parent].add(sums[node.name])
    return sums


def _nodes(facts: QueueFacts, mirrors: Mapping[str, str]) -> Iterator[QueueNode]:
    mirrored = {owner: facts[mirror] for mirror, owner in mirrors.items()}
    for name, fact in facts.items():
        if isinstance(fact, NamespaceQueueFact):
            # A mirror keeps the last spec that fitted, and that is what the scheduler obeys.
            node = _node(name, Kind.NAMESPACE_QUEUE, mirrored.get(name, fact), mirrors)
            node.state, node.conditions = fact.state, fact.conditions
            node.in_force = name in mirrored or fact.granted is not None
            yield node
        elif name not in mirrors:
            node = _node(name, Kind.QUEUE, fact, mirrors)
            node.weight = str(fact.weight)
            if node.parent == ROOT:
                yield from _groups_above(node, fact.annotations)
            yield node
    for name in mirrored.keys() - facts.keys():  # Gone, and its mirror not yet.
        node = _node(name, Kind.NAMESPACE_QUEUE, mirrored[name], mirrors)
        yield replace(node, state=CLOSING)


def _node(
    name: str, kind: Kind, fact: QueueFact | NamespaceQueueFact, mirrors: Mapping[str, str]
) -> QueueNode:
    spec = {"capability": fact.capability, "deserved": fact.deserved}
    limits = Limits.of_spec({**spec, "guarantee": {"resource": fact.guarantee}})
    parent = "" if name == ROOT else mirrors.get(fact.parent, fact.parent) or ROOT
    return QueueNode(name, kind, parent, limits, fact.state, priority=fact.priority)


def _groups_above(queue: QueueNode, annotations: Mapping[str, str]) -> Iterable[QueueNode]:
    """The levels of an hdrf path, `root/a/b`, whose last segment is the queue itself."""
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
        # The brackets keep it apart from a NamespaceQueue in a namespace called root.
        groups.append(QueueNode(f"({above})", Kind.GROUP, queue.parent, weight=weight))
        queue.parent = groups[-1].name
    if levels:
        queue.weight = levels[-1][1] or queue.weight
    return groups


def _promised(nodes: Mapping[str, QueueNode]) -> dict[str, Resources]:
    """By parent, the sum of its children's guarantees. A group passes its children's on."""
    promised: dict[str, Resources] = defaultdict(dict)
    for node in reversed(list(nodes.values())):
        if node.kind is Kind.GROUP:
            node.limits = Limits(guarantee=promised[node.name])
        if node.depth and node.in_force:
            promised[node.parent] = total([promised[node.parent], node.limits.guarantee])
    return promised


def _find_room(node: QueueNode, promised: Mapping[str, Resources]) -> None:
    share: Resources = {}
    if parent := node.above:
        taken, own = promised[parent.name], node.limits.guarantee
        share = {
            name: min(most, max(most - taken.get(name, 0), 0) + own.get(name, 0))
            for name, most in parent.ceiling.items()
        }
        # Volcano keeps no claimed devices free for a sibling's guarantee.
        share |= {k: most for k, most in parent.ceiling.items() if DEVICE_CLASS_PREFIX in k}
        node.headroom, node.limited_by = dict(parent.headroom), dict(parent.limited_by)
    node.ceiling = tightest([node.limits.capability, share])
    # The ledger does not count pods, so it cannot tell how many more would fit.
    node.ceiling.pop("pods", None)
    for name, most in node.ceiling.items():
        room = max(most - node.load.allocated.get(name, 0) - node.load.admitted.get(name, 0), 0)
        if name not in node.headroom or room < node.headroom[name]:
            node.headroom[name], node.limited_by[name] = room, node.name
