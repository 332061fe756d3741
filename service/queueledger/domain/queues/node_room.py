"""How much room the Nodes have left, in all and one by one."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from queueledger.domain.quantities import Resources, largest, remainder, total
from queueledger.domain.queues.group_pods import Shape, Shapes
from queueledger.domain.queues.references import DEVICE_CLASS_PREFIX


class NodeState(NamedTuple):
    allocatable: Resources
    is_schedulable: bool = True
    foreign: Resources = {}
    """What is held by pods that the ledger does not record."""
    node_class: str = ""


class ClassRoom(NamedTuple):
    """One kind of device on the Nodes of one class."""

    node_class: str
    resource: str
    capacity: int
    free: int
    unavailable: int
    """Held by no pod, but on Nodes that take none."""


def is_node_resource(name: str) -> bool:
    """Nodes do not list claimed devices, and Volcano's GPU sharing counts in its own way."""
    return DEVICE_CLASS_PREFIX not in name and not name.startswith("volcano.sh/")


class ClusterSize(NamedTuple):
    """Both are empty while no Node is known."""

    total: Resources = {}
    largest_node: Resources = {}
    """The most of each resource that any Node has."""


class NodeRoom:
    def __init__(self) -> None:
        self.size = ClusterSize()
        self.used: Counter[str] = Counter()
        self.free: Counter[str] = Counter()
        """On the Nodes that take new pods."""
        self.states: Mapping[str, NodeState] = {}
        self._held: dict[str, Counter[str]] = defaultdict(Counter)
        self._used_on: dict[str, Resources] = {}
        self._free_on: dict[str, Resources] = {}
        self._offering: dict[str, set[str]] = defaultdict(set)
        """For each resource, the Nodes that have some left."""
        self._stale: set[str] = set()
        self._by_class: dict[tuple[str, str], ClassRoom] = {}
        self._counted: dict[str, NodeState] = {}
        """The state of each Node as it is in `_by_class`."""

    def by_class(self) -> list[ClassRoom]:
        return sorted(self._by_class.values())

    def free_by_resource(self) -> Resources:
        return {name: self.free[name] for name in self.size.total if is_node_resource(name)}

    def hold(self, pods: Iterable[tuple[str, Shape]], sign: int) -> None:
        """Add, or with a `sign` of -1 remove, pods. It takes effect at the next `update`."""
        for node, shape in pods:
            held = self._held[node]
            for name, amount in shape:
                held[name] += sign * amount
            self._stale.add(node)

    def update(self, nodes: Mapping[str, NodeState]) -> None:
        """A Node that has not changed should be the same object as before."""
        old, self.states = self.states, nodes
        if nodes is not old:
            changed = {name for name, node in nodes.items() if old.get(name) is not node}
            self._stale |= changed | (old.keys() - nodes.keys())
            if old.keys() != nodes.keys() or any(
                old[name].allocatable != nodes[name].allocatable for name in changed
            ):
                sizes = [node.allocatable for node in nodes.values()]
                self.size = ClusterSize(total(sizes), largest(sizes))
        while self._stale:
            self._recount(self._stale.pop())

    def _count_in_class(self, node: NodeState, used: Resources, sign: int) -> None:
        for name, size in node.allocatable.items():
            if size and "/" in name and is_node_resource(name):
                key, left = (node.node_class, name), sign * max(size - used.get(name, 0), 0)
                room = self._by_class.pop(key, ClassRoom(*key, 0, 0, 0))
                if capacity := room.capacity + sign * size:
                    free, unavailable = (left, 0) if node.is_schedulable else (0, left)
                    self._by_class[key] = ClassRoom(
                        *key, capacity, room.free + free, room.unavailable + unavailable
                    )

    def _recount(self, name: str) -> None:
        if counted := self._counted.pop(name, None):
            self._count_in_class(counted, self._used_on[name], -1)
        self.used.subtract(self._used_on.pop(name, {}))
        self.free.subtract(before := self._free_on.pop(name, {}))
        for resource in before:
            self._offering[resource].remove(name)
        if held := +self._held.pop(name, Counter()):
            self._held[name] = held
        if node := self.states.get(name):
            used = self._used_on[name] = total([held, node.foreign])
            self.used.update(used)
            self._counted[name] = node
            self._count_in_class(node, used, 1)
            if node.is_schedulable:
                free = self._free_on[name] = remainder(node.allocatable, used)
                self.free.update(free)
                for resource in free:
                    self._offering[resource].add(name)

    def unplaced(self, pods: Shapes) -> tuple[Resources, int]:
        """The first of these shapes that lacks Nodes, and how many such pods are left over."""
        left: dict[str, Resources] = {}
        for shape, count in reversed(pods):
            request = {name: amount for name, amount in shape if is_node_resource(name)}
            wanted = count
            for node in min((self._offering.get(name, ()) for name in request), key=len):
                free = left.get(node, self._free_on[node])
                if taken := min(wanted, *(free.get(k, 0) // v for k, v in request.items() if v)):
                    left[node] = remainder(free, {k: v * taken for k, v in request.items()})
                    if not (wanted := wanted - taken):
                        break
            if wanted:
                return request, wanted
        return {}, 0
