"""What holds the room that a PodGroup lacks, as far as the caller may see."""

import heapq
from collections.abc import Iterator
from itertools import islice, pairwise

from queueledger.domain.quantities import decimal_text
from queueledger.domain.queues.pending_order import PodGroupEntry
from queueledger.domain.queues.queue_nodes import QueueNode
from queueledger.domain.queues.shortages import Limit, Shortage
from queueledger.domain.queues.waiting_reasons import Holder, HolderKind
from queueledger.queue_queries.views import IndexView

MAX_NAMED = 5
_MAX_GROUPS_READ = 5000

_Part = tuple[int, HolderKind, str, str | None]
"""An amount, and its holder's kind, name and job."""


def holders_of(view: IndexView, group: PodGroupEntry, shortage: Shortage) -> list[Holder]:
    """The largest first: the jobs in the PodGroup's queue, and the queues beside its path."""
    index, resource = view.index, shortage.resource
    parts: list[_Part] = []
    if shortage.limit is Limit.LARGEST_NODE:
        return []
    if node := index.tree.queue_of(group.namespace, group.queue):
        found = _parts(view, group, node, shortage)
        held = (part for part in found if part[0] > 0)
        parts = heapq.nsmallest(MAX_NAMED, held, lambda part: (-part[0], *part[1:3]))
    if shortage.limit in (Limit.CLUSTER, Limit.FRAGMENTS):
        whole = index.nodes.used[resource]
    else:
        whole = shortage.size - shortage.guaranteed - shortage.available
    holders = [Holder(kind, name, decimal_text(amount), job) for amount, kind, name, job in parts]
    rest = whole - sum(amount for amount, *_ in parts)
    unnamed = (HolderKind.OTHER, rest), (HolderKind.GUARANTEES, shortage.guaranteed)
    return holders + [Holder(kind, None, decimal_text(n)) for kind, n in unnamed if n > 0]


def _parts(
    view: IndexView, group: PodGroupEntry, node: QueueNode, shortage: Shortage
) -> Iterator[_Part]:
    index, tree, resource = view.index, view.index.tree, shortage.resource
    names = {node.name, *node.mirrors}
    neighbours = (each for each in index.groups_in(group.namespace) if each.queue in names)
    for each in islice(filter(view.sees, neighbours), _MAX_GROUPS_READ):
        demand = index.demand(each)
        reserved = demand.reserved.get(resource, 0) if shortage.counts_reserved else 0
        amount = demand.held.get(resource, 0) + reserved
        name, job = (f"{each.namespace}/{own}" for own in (each.name, each.job or each.name))
        yield amount, HolderKind.POD_GROUP, name, job
    if not (view.tenant or node.namespace):
        for namespace, queues in index.stats.items():
            if namespace != group.namespace and (stats := queues.get(node.name)):
                yield stats.allocated.get(resource, 0), HolderKind.NAMESPACE, namespace, None

    path = tree.ancestry(node.name)
    if shortage.filled:
        path = path[: path.index(shortage.filled.name) + 1]
    visible = view.tenant.own_queues(tree) if view.tenant else None
    for own, parent in pairwise(path):
        for sibling in tree.children_in_force(parent):
            if sibling.name != own and (visible is None or sibling.name in visible):
                load = tree.loads[sibling.name]
                reserved = load.admitted.get(resource, 0) if shortage.counts_reserved else 0
                amount = load.allocated.get(resource, 0) + reserved
                yield amount, HolderKind.QUEUE, sibling.name, None
