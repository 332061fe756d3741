"""The queue tree with each queue's load. A change updates only the queues that it affects."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from queueledger.domain.quantities import Resources
from queueledger.domain.queues.model import CLOSED, CLOSING, ROOT
from queueledger.domain.queues.queue_nodes import Kind, QueueCatalog, QueueDefinition, QueueNode
from queueledger.domain.queues.scheduler_plugins import SchedulerPlugins
from queueledger.domain.queues.tree import QueueTree


@dataclass(slots=True)
class QueueLoad:
    counts: dict[str, int] = field(default_factory=dict)
    """PodGroups by phase."""
    allocated: Resources = field(default_factory=dict)
    admitted: Resources = field(default_factory=dict)
    """What admitted PodGroups lack of their minResources. The scheduler reserves it."""
    elastic: Resources = field(default_factory=dict)
    """What PodGroups hold beyond their minResources."""
    requested: Resources = field(default_factory=dict)
    """By pods that wait."""
    pods: int = 0
    """Those that are bound."""

    def add(self, other: QueueLoad, sign: int = 1) -> None:
        self.counts = _sum(self.counts, other.counts, sign)
        self.allocated = _sum(self.allocated, other.allocated, sign)
        self.admitted = _sum(self.admitted, other.admitted, sign)
        self.elastic = _sum(self.elastic, other.elastic, sign)
        self.requested = _sum(self.requested, other.requested, sign)
        self.pods += sign * other.pods


class LoadTree(QueueTree[QueueNode]):
    def __init__(self) -> None:
        self.nodes: dict[str, QueueNode] = {}
        super().__init__(self.nodes, lambda node: node.parent)
        self.plugins = SchedulerPlugins()
        self.total = QueueLoad()
        self.guaranteed: Resources = {}
        """The sum of all queues' guarantees."""
        self.loads: dict[str, QueueLoad] = defaultdict(QueueLoad)
        """Each queue's load, including its descendants'."""
        self.child_guarantees: dict[str, Resources] = defaultdict(dict)
        """The sum of each queue's children's guarantees. A Group passes its children's up."""
        self._catalog = QueueCatalog()
        self._in_force = QueueTree(self.nodes, lambda n: n.parent if n.depth and n.in_force else "")
        self._own_loads: dict[str, QueueLoad] = {}
        """By the name that workloads use, which may be a mirror's or a missing queue's."""
        self._by_parent: dict[str, set[str]] = {}
        self._by_namespace: dict[str, set[str]] = {}
        self._children_in_force: Counter[str] = Counter()
        self._cycle_tops: set[str] = set()
        self._depths: dict[str, int] | None = None
        self._changed: set[str] = set()

    @property
    def hierarchical(self) -> bool:
        """Whether the scheduler enforces parents' limits."""
        return self.plugins.hierarchical

    def take_changed(self) -> set[str]:
        """The queues that have changed since the last call, in any way, and their ancestors."""
        changed, self._changed = self._changed, set()
        return changed

    def children_in_force(self, name: str) -> list[QueueNode]:
        """Those whose load counts towards this queue's, in no order."""
        children = map(self.nodes.__getitem__, self._by_parent.get(name, ()))
        return [child for child in children if child.depth and child.in_force]

    def ancestry(self, name: str) -> list[str]:
        """The queue, then each ancestor that its load counts towards."""
        return self._in_force.path(name)

    def load_of(self, node: QueueNode) -> QueueLoad:
        """What the scheduler counts against the queue."""
        if self.hierarchical:
            return self.loads[node.name]
        load = QueueLoad()
        for own in filter(None, map(self._own_loads.get, (node.name, *node.mirrors))):
            load.add(own)
        return load

    def own_loads(self) -> dict[str, QueueLoad]:
        """Without the hierarchy, the load of each queue that has one."""
        nodes = filter(None, map(self.find, self._own_loads))
        return {node.name: self.load_of(node) for node in nodes if node.in_force}

    def is_closed(self, node: QueueNode) -> bool:
        """To the scheduler. A closed NamespaceQueue's mirror stays Open, so that it can drain."""
        return bool(self.plugins.sharing) and node.scheduler_state in (CLOSING, CLOSED)

    def misused_parents(self) -> list[str]:
        """The Queues that have both children and PodGroups, which stops the scheduler."""
        both = self._children_in_force.keys() & self._own_loads.keys() if self.hierarchical else ()
        return sorted(
            name
            for name in both
            if self._children_in_force[name] and self._own_loads[name].counts and "/" not in name
        )

    def children(self, name: str) -> list[str]:
        return sorted(self._by_parent.get(name, ()))

    def depths(self) -> dict[str, int]:
        """The whole tree's `display_order`, cached until a queue is added, moved or removed."""
        if self._depths is None:
            self._depths = display_order(self)
        return self._depths

    def in_namespace(self, namespace: str) -> list[QueueNode]:
        return [self.nodes[name] for name in self._by_namespace.get(namespace, ())]

    def is_leaf(self, node: QueueNode) -> bool:
        return not self._children_in_force[node.name]

    def limiting(self, node: QueueNode) -> list[QueueNode]:
        """The queue, then each ancestor whose limits apply to it."""
        names = self.ancestry(node.name) if self.hierarchical else [node.name]
        return [self.nodes[name] for name in names]

    def find(self, name: str) -> QueueNode | None:
        """By its own name or its mirror's."""
        return self.nodes.get(self._catalog.resolve(name))

    def has_queues(self, namespace: str) -> bool:
        return namespace in self._by_namespace

    def owner_of(self, mirror: str) -> str | None:
        node = self.find(mirror)
        return node.name if node and node.namespace else None

    def queue_of(self, namespace: str, queue: str) -> QueueNode | None:
        """The queue that a workload names. A workload cannot use another namespace's queue."""
        node = self.find(queue)
        usable = node and node.kind is not Kind.GROUP and node.namespace in ("", namespace)
        return node if usable else None

    def add_load(self, namespace: str, queue: str, load: QueueLoad, sign: int = 1) -> None:
        """Add to, or with a `sign` of -1 subtract from, a queue and its ancestors."""
        # Up to Volcano 1.13 a PodGroup can say `other/queue`, which names no queue at all.
        if queue.rpartition("/")[0] not in ("", namespace):
            return
        own = self._own_loads.setdefault(queue, QueueLoad())
        own.add(load, sign)
        if own == QueueLoad():
            del self._own_loads[queue]
        if node := self.find(queue):
            self._add_along_path(node, load, sign)

    def update(self, changes: Mapping[str, QueueDefinition | None]) -> tuple[set[str], set[str]]:
        """Apply changed and removed objects.

        Returns the names that may now mean another queue, and the queues whose limits may differ.
        """
        affected, requeue = set(), set()
        for name, definition in changes.items():
            before = self._catalog.resolve(name)
            affected |= self._catalog.put(name, definition)
            if before != self._catalog.resolve(name):
                # A queue whose parent is a mirror is shown below the mirror's NamespaceQueue.
                affected.update(self.children(before))
                requeue.add(name)
        fresh = {name: self._catalog.node(name) for name in affected}
        tops = [name for name in fresh if _link(self.nodes.get(name)) != _link(fresh[name])]
        # Any move can make or break a cycle, so the queues in cycles are placed again too.
        moved = {name for name, _ in self.depth_first([*tops, *self._cycle_tops] if tops else [])}

        # A guarantee takes from its queue's siblings, and a first child changes its parent.
        limited = set(affected)
        for name, node in fresh.items():
            old = self.nodes.get(name)
            if name in moved or (old and node and old.limits.guarantee != node.limits.guarantee):
                limited.update(self._scheduler_parent(each) for each in (old, node) if each)

        self._count(moved | affected, -1)
        for name, node in fresh.items():
            if node and (old := self.nodes.get(name)):
                node.depth, node.line = old.depth, old.line
            self._replace(name, node)
        if moved:
            self._depths = None
        self._cycle_tops -= moved
        self._place(moved & self.nodes.keys())
        self._count(moved | affected, 1)
        requeue = requeue.union(moved, *(self.nodes[n].mirrors for n in moved if n in self.nodes))
        everywhere = () if self.hierarchical else self.nodes
        return requeue, {name for name, _ in self.depth_first(limited)}.union(everywhere)

    def _scheduler_parent(self, node: QueueNode) -> str:
        """Levels that exist only in annotations are all directly below the root."""
        return ROOT if node.parent.startswith("(") else node.parent or node.name

    def _replace(self, name: str, node: QueueNode | None) -> None:
        if old := self.nodes.pop(name, None):
            for index, key in ((self._by_parent, old.parent), (self._by_namespace, old.namespace)):
                index[key].remove(name)
                if not index[key]:
                    del index[key]
        if node:
            self.nodes[name] = node
            self._by_parent.setdefault(node.parent, set()).add(name)
            self._by_namespace.setdefault(node.namespace, set()).add(name)
        else:
            for sums in (self.loads, self.child_guarantees, self._children_in_force):
                sums.pop(name, None)

    def _place(self, names: set[str]) -> None:
        """Set the depth and line of whole subtrees. A cycle is cut at its first name."""
        tops = [name for name in names if self.parent(name) not in names]
        for name, below_top in self.depth_first([*tops, *sorted(names)]):
            node = self.nodes[name]
            parent = self.nodes.get(node.parent)
            if not below_top and node.parent in names:
                self._cycle_tops.add(name)
                parent = None
            node.depth = parent.depth + 1 if parent else 0
            node.line = parent.line if parent and node.namespace and node.in_force else name

    def _count(self, names: Iterable[str], sign: int) -> None:
        """Add or subtract what these queues themselves contribute to the sums."""
        for node in filter(None, map(self.nodes.get, names)):
            for name in (node.name, *node.mirrors):
                if load := self._own_loads.get(name):
                    self._add_along_path(node, load, sign)
            self._changed.update(path := self.ancestry(node.name))
            if node.in_force:
                self.guaranteed = _sum(self.guaranteed, node.limits.guarantee, sign)
            if ancestors := path[1:]:
                self._children_in_force[node.parent] += sign
            for name in ancestors:
                sums = self.child_guarantees
                sums[name] = _sum(sums[name], node.limits.guarantee, sign)
                if self.nodes[name].kind is not Kind.GROUP:
                    break

    def _add_along_path(self, node: QueueNode, load: QueueLoad, sign: int) -> None:
        if node.in_force:
            self.total.add(load, sign)
        for name in self.ancestry(node.name):
            self.loads[name].add(load, sign)
            self._changed.add(name)


def display_order(tree: QueueTree[QueueNode]) -> dict[str, int]:
    """Each queue's depth, depth first: the root's tree, then orphans, then cycles."""
    names = sorted(tree.queues)
    tops = [name for name in names if tree.parent(name) not in tree.queues]
    return dict(tree.depth_first([*sorted(tops, key=lambda name: name != ROOT), *names]))


def _link(node: QueueNode | None) -> object:
    return node and (node.parent, node.in_force)


def _sum(first: dict[str, int], second: dict[str, int], sign: int) -> dict[str, int]:
    """Leaves out zeros, so that subtracting what was added leaves no trace."""
    if not second:
        return first
    result = dict(first)
    for name, amount in second.items():
        if value := result.get(name, 0) + sign * amount:
            result[name] = value
        else:
            result.pop(name, None)
    return result
