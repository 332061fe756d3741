"""Each limit that has too little room for a PodGroup, tested as the scheduler tests it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from fractions import Fraction
from functools import partial
from typing import NamedTuple

from queueledger.domain.quantities import Resources, largest, remainder
from queueledger.domain.queues.group_pods import PODS, Demand
from queueledger.domain.queues.headroom import part_of
from queueledger.domain.queues.load_tree import LoadTree
from queueledger.domain.queues.node_room import ClusterSize, NodeRoom, is_node_resource
from queueledger.domain.queues.queue_nodes import QueueNode
from queueledger.domain.queues.queue_order import QueueOrder
from queueledger.domain.queues.scheduler_plugins import PROPORTION
from queueledger.domain.queues.shares import unguaranteed


class Limit(Enum):
    CAPABILITY = auto()
    GUARANTEES = auto()
    """The cluster less other queues' guarantees."""
    SHARE = auto()
    OVERCOMMIT = auto()
    CLUSTER = auto()
    LARGEST_NODE = auto()
    FRAGMENTS = auto()
    """The Nodes have enough in all, but in pieces too small for the pods."""


@dataclass(frozen=True, slots=True)
class Shortage:
    limit: Limit
    resource: str
    needed: int
    available: int
    size: int = 0
    """Of the limit itself."""
    too_large: tuple[int, int] | None = None
    """If it would remain with nothing else running: what is needed and what there would be."""
    queue: QueueNode | None = None
    """The queue that sets the limit."""
    filled: QueueNode | None = None
    """The queue whose load fills it: that one or, if guarantees keep the rest, one below it."""
    guaranteed: int = 0
    """The part of `size` that is kept for other queues."""
    counts_reserved: bool = False
    """Whether what is reserved for admitted PodGroups fills it too."""


class Ceiling(NamedTuple):
    """One queue's capability, or the cluster, and what that leaves for each queue below it."""

    queue: QueueNode | None
    size: Resources
    levels: list[tuple[QueueNode, Resources]]


def ceilings_of(tree: LoadTree, node: QueueNode, cluster: ClusterSize) -> list[Ceiling]:
    """The queue's own comes first."""
    if not (tree.plugins.sharing and node.in_force):
        return []
    found: list[Ceiling] = []
    for each in reversed(tree.limiting(node)):
        for ceiling in found:
            ceiling.levels.append((each, part_of(tree, each, ceiling.levels[-1][1])))
        if size := {name: most for name, most in each.limits.capability.items() if name != PODS}:
            found.insert(0, Ceiling(each, size, [(each, size)]))
    if not tree.hierarchical:
        pool = unguaranteed(tree, node, cluster.total)
        if kept := {name: most for name, most in pool.items() if most < cluster.total[name]}:
            found.append(Ceiling(None, cluster.total, [(node, kept)]))
    return found


def whole_of(demand: Demand) -> Resources:
    return largest([demand.whole, demand.to_admit])


def beyond_cluster(demand: Demand, cluster: ClusterSize) -> Iterator[Shortage]:
    """What would not fit even on empty Nodes."""
    if not cluster.total:
        return
    pod = largest(dict(shape) for shape, _ in demand.pods)
    for name, amount in sorted(demand.whole.items()):
        if is_node_resource(name):
            if amount > (most := cluster.total.get(name, 0)):
                yield Shortage(Limit.CLUSTER, name, amount, most, most, (amount, most))
            elif pod.get(name, 0) > (most := cluster.largest_node[name]):
                yield Shortage(Limit.LARGEST_NODE, name, pod[name], most, most, (pod[name], most))


class ShortageFinder:
    """Valid until the index changes."""

    def __init__(self, tree: LoadTree, nodes: NodeRoom, order: QueueOrder) -> None:
        self._tree, self._nodes, self._order = tree, nodes, order
        self._ceilings: dict[str, list[Ceiling]] = {}
        self._on_nodes: dict[object, list[Shortage]] = {}

    def find(
        self, node: QueueNode | None, demand: Demand, own_needs: Resources | None = None
    ) -> Iterator[Shortage]:
        """`own_needs` replaces `demand.needs` in the PodGroup's own queue."""
        if node:
            yield from self._in_queues(node, demand, own_needs)
        if not self._nodes.size.total:
            return
        yield from self._overcommitted(demand)
        if (
            key := (demand.pods, *demand.needs.items(), *demand.whole.items())
        ) not in self._on_nodes:
            self._on_nodes[key] = self._in_nodes(demand)
        yield from self._on_nodes[key]
        if node and node.in_force and self._tree.plugins.sharing == PROPORTION:
            yield from self._in_share(node, demand)

    def _in_queues(
        self, node: QueueNode, demand: Demand, own_needs: Resources | None
    ) -> Iterator[Shortage]:
        tree, whole = self._tree, whole_of(demand)
        if node.name not in self._ceilings:
            self._ceilings[node.name] = ceilings_of(tree, node, self._nodes.size)
        to_admit = demand.to_admit if tree.plugins.queues_admit else {}

        def tests(level: QueueNode, name: str, most: int) -> Iterator[tuple[int, int]]:
            """What is needed and what is left, first to bind the pods and then to be admitted."""
            load = tree.load_of(level)
            left = most - load.allocated.get(name, 0)
            needs = own_needs if own_needs is not None and level is node else demand.needs
            yield needs.get(name, 0), left
            reserved = load.admitted.get(name, 0) - load.elastic.get(name, 0)
            yield to_admit.get(name, 0), left - reserved

        for queue, size, levels in self._ceilings[node.name]:
            limit, lowest = Limit.CAPABILITY if queue else Limit.GUARANTEES, levels[-1][1]
            for name in sorted(whole.keys() & lowest.keys()):
                sizes = whole[name], lowest[name]
                too_large = sizes if whole[name] > lowest[name] else None
                found = partial(
                    Shortage, limit, name, size=size[name], too_large=too_large, queue=queue
                )
                failed = (
                    found(
                        needed,
                        left,
                        filled=level,
                        guaranteed=size[name] - ceiling[name],
                        counts_reserved=bool(is_admission),
                    )
                    for level, ceiling in levels
                    for is_admission, (needed, left) in enumerate(tests(level, name, ceiling[name]))
                    if needed > max(left, 0)
                )
                if worst := max(
                    failed, key=lambda each: each.needed - each.available, default=None
                ):
                    yield worst
                elif too_large:
                    yield found(*sizes, filled=node, guaranteed=size[name] - lowest[name])

    def _overcommitted(self, demand: Demand) -> Iterator[Shortage]:
        if (factor := self._tree.plugins.overcommit_factor) is None:
            return
        for name, amount in sorted(demand.to_admit.items()):
            size = int(self._nodes.size.total.get(name, 0) * Fraction(str(factor)))
            left = size - self._nodes.used[name] - self._tree.total.admitted.get(name, 0)
            if is_node_resource(name) and amount > left:
                yield Shortage(Limit.OVERCOMMIT, name, amount, left, size, counts_reserved=True)

    def _in_nodes(self, demand: Demand) -> list[Shortage]:
        nodes = self._nodes
        found = [
            replace(each, needed=demand.needs[each.resource], available=nodes.free[each.resource])
            if each.limit is Limit.CLUSTER and each.resource in demand.needs
            else each
            for each in beyond_cluster(demand, nodes.size)
        ]
        named = {each.resource for each in found if each.limit is Limit.CLUSTER}
        found += (
            Shortage(Limit.CLUSTER, name, amount, nodes.free[name], nodes.size.total[name])
            for name, amount in sorted(demand.needs.items())
            if is_node_resource(name) and name not in named and amount > nodes.free[name]
        )
        if found:
            return found
        request, left_over = nodes.unplaced(demand.pods)
        if not left_over:
            return []
        name = max(request, key=lambda each: request[each] / max(nodes.free[each], 1))
        needed = demand.needs[name] if name in demand.needs else request[name] * left_over
        usable = needed - request[name] * left_over
        return [Shortage(Limit.FRAGMENTS, name, needed, usable, request[name])]

    def _in_share(self, node: QueueNode, demand: Demand) -> Iterator[Shortage]:
        # A Job asks for its share only once its pods exist.
        share = self._order.proportion.uncapped(node, remainder(demand.needs, demand.requested))
        held, cluster = self._tree.load_of(node).allocated, self._nodes.size.total
        for name, amount in sorted(demand.needs.items()):
            left = share.get(name, 0) - held.get(name, 0)
            counted = name != PODS and is_node_resource(name) and amount <= cluster.get(name, 0)
            if counted and amount > left:
                yield Shortage(
                    Limit.SHARE, name, amount, left, share[name], queue=node, filled=node
                )
