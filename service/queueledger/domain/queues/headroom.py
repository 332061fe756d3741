"""How much more a queue can hold, computed as Volcano's capacity plugin does.

A queue's ceiling is its capability, or less if its parent's ceiling must also cover the siblings'
guarantees, whether or not they are in use.
"""

from typing import NamedTuple

from queueledger.domain.quantities import Resources
from queueledger.domain.queues.limits import tightest
from queueledger.domain.queues.load_tree import LoadTree
from queueledger.domain.queues.queue_nodes import Kind, QueueNode
from queueledger.domain.queues.references import DEVICE_CLASS_PREFIX


class Headroom(NamedTuple):
    """A resource that is left out has no limit."""

    ceiling: Resources
    available: Resources
    """What a new PodGroup could get."""
    limited_by: dict[str, str]
    """For each resource, the queue or ancestor that has the least room."""

    def within(self, free: Resources) -> Resources:
        """What it could get of `free`: of each limited resource, and of each device."""
        return {
            name: min(amount, self.available.get(name, amount))
            for name, amount in free.items()
            if name in self.available or "/" in name
        }


def part_of(tree: LoadTree, node: QueueNode, above: Resources) -> Resources:
    """What its siblings' guarantees leave a queue of its parent's ceiling."""
    of_all = tree.child_guarantees.get(node.parent, {})
    is_group = node.kind is Kind.GROUP
    own = tree.child_guarantees.get(node.name, {}) if is_group else node.limits.guarantee
    part = {
        name: min(most, max(most - of_all.get(name, 0), 0) + own.get(name, 0))
        for name, most in above.items()
    }
    # Volcano does not reserve claimed devices for a sibling's guarantee.
    return part | {name: most for name, most in above.items() if DEVICE_CLASS_PREFIX in name}


class HeadroomCalculator:
    """Visits only the queues asked for and their ancestors. Valid until the tree changes."""

    def __init__(self, tree: LoadTree) -> None:
        self.tree = tree
        self._known: dict[str, Headroom] = {}

    def of(self, node: QueueNode) -> Headroom:
        headroom = Headroom({}, {}, {})
        for each in reversed(self.tree.limiting(node)) if node.in_force else ():
            if each.name not in self._known and each.in_force:
                self._known[each.name] = self._below(headroom, each)
            headroom = self._known.get(each.name, headroom)
        return headroom

    def _below(self, parent: Headroom, node: QueueNode) -> Headroom:
        ceiling = tightest([node.limits.capability, part_of(self.tree, node, parent.ceiling)])
        # The ledger does not count pods, so it cannot tell how many more would fit.
        ceiling.pop("pods", None)
        load = self.tree.loads[node.name]
        available, limited_by = dict(parent.available), dict(parent.limited_by)
        for name, most in ceiling.items():
            room = max(most - load.allocated.get(name, 0) - load.admitted.get(name, 0), 0)
            if name not in available or room < available[name]:
                available[name], limited_by[name] = room, node.name
        return Headroom(ceiling, available, limited_by)
