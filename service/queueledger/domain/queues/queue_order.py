"""The order in which the scheduler visits the queues that have waiting PodGroups.

It compares two queues by priority, then by share, then by age. Under the hierarchy, the shares are
those of the two ancestors where the queues' paths part, but the ages are still the queues' own.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

from queueledger.domain.instants import Instant
from queueledger.domain.quantities import Resources
from queueledger.domain.queues.load_tree import LoadTree
from queueledger.domain.queues.queue_nodes import Kind, QueueNode
from queueledger.domain.queues.scheduler_plugins import CAPACITY, PROPORTION
from queueledger.domain.queues.shares import ProportionShares, Share, capacity_share, share_of

Turn = tuple[int, int, float, bool, Instant, str, int, str]
"""The PodGroups of one stage in one queue, as a sort key: stage, negated priority, share, age, a
tie-break, and last the queue. It is a plain tuple because a query may make thousands."""


class QueueOrder:
    """Remembers each subtree's order until something in that subtree changes."""

    def __init__(
        self, tree: LoadTree, counts: Mapping[str, Sequence[int]], within: set[str] | None = None
    ) -> None:
        """`counts` has each queue's waiting PodGroups by stage. Only those `within` are read."""
        self._tree, self._counts, self._within = tree, counts, within
        self._cluster: Resources = {}
        self._among_siblings: dict[str, list[Turn]] = {}
        self._starts: dict[str, tuple[dict[tuple[int, str], int], int]] = {}
        self._proportion: ProportionShares | None = None

    def forget(self, names: set[str] | None, cluster: Resources) -> None:
        """After these queues changed; None for all. `names` must include their ancestors."""
        if names is None or (not self._tree.hierarchical and (names or cluster != self._cluster)):
            self._among_siblings, self._starts, self._proportion = {}, {}, None
        for name in names or ():
            self._among_siblings.pop(name, None)
            self._starts.pop(name, None)
        self._cluster = cluster

    @property
    def proportion(self) -> ProportionShares:
        self._proportion = self._proportion or ProportionShares(self._tree, self._cluster)
        return self._proportion

    def across(self, lines: set[str]) -> list[Turn]:
        """An order that has at least the turns of these lines."""
        if len(lines) == 1:
            return self._below(*lines)
        tops = {self._tree.ancestry(line)[-1] for line in lines}
        return self._merged(tops) if len(tops) != 1 else self._below(*tops)

    def ranks(self, queues: set[str]) -> dict[str, int]:
        """The order of a few queues, whatever the stages of their PodGroups."""
        within = set().union(*map(self._tree.ancestry, queues))
        order = QueueOrder(self._tree, dict.fromkeys(queues, (1,)), within)
        order._cluster, order._proportion = self._cluster, self._proportion
        return {turn[-1]: rank for rank, turn in enumerate(order.across(queues))}

    def starts(self, line: str) -> tuple[dict[tuple[int, str], int], int]:
        """How many of the line's PodGroups are ahead of each stage and queue, and how many wait."""
        if line not in self._starts:
            starts, ahead, nodes = {}, 0, self._tree.nodes
            for turn in self._below(line):
                stage, queue = turn[0], turn[-1]
                if nodes[queue].line == line:
                    starts[stage, queue] = ahead
                    ahead += self._counts[queue][stage]
            self._starts[line] = starts, ahead
        return self._starts[line]

    def _below(self, name: str) -> list[Turn]:
        node = self._tree.nodes[name]
        own: list[Turn] = []
        if counts := self._counts.get(name):
            key = -node.priority, *self._share(node), *node.age, 0, name
            own = [(stage, *key) for stage, count in enumerate(counts) if count]
        return self._merged(self._children(name), own)

    def _merged(self, names: Iterable[str], own: Iterable[Turn] = ()) -> list[Turn]:
        known, names = self._among_siblings, list(names)
        # Deepest first, so that a deep tree needs no deep recursion.
        missing = [name for name in names if name not in known]
        for name in missing:
            missing.extend(child for child in self._children(name) if child not in known)
        for name in reversed(missing):
            known[name] = self._as_sibling(name, self._below(name))
        return sorted(chain(own, *map(known.__getitem__, names)))

    def _as_sibling(self, name: str, turns: list[Turn]) -> list[Turn]:
        """Give a subtree's turns its top's share, and keep their order among themselves."""
        if not turns or not self._tree.hierarchical:
            return turns
        share, nodes = self._share(self._tree.nodes[name]), self._tree.nodes
        youngest: dict[tuple[int, int], tuple[Instant, str]] = {}
        result: list[Turn] = []
        for at, turn in enumerate(turns):
            rank, queue = turn[:2], turn[-1]
            # A turn cannot pass one that is ahead of it here, so it inherits that one's age.
            age = youngest[rank] = max(youngest.get(rank, (0, "")), nodes[queue].age)
            result.append((*rank, *share, *age, at, queue))
        return result

    def _children(self, name: str) -> Iterator[str]:
        """The scheduler does not know the levels that exist only in annotations."""
        parents = [name]
        for parent in parents:
            for child in self._tree.children_in_force(parent):
                if child.kind is Kind.GROUP:
                    parents.append(child.name)
                elif self._within is None or child.name in self._within:
                    yield child.name

    def _share(self, node: QueueNode) -> Share:
        tree = self._tree
        if tree.plugins.sharing == CAPACITY:
            return capacity_share(node, tree.load_of(node))
        if tree.plugins.sharing == PROPORTION:
            return share_of(tree.load_of(node), self.proportion.deserved.get(node.name, {})), False
        return 0.0, False
