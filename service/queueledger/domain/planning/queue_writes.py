"""An order in which Volcano's webhook accepts a set of changes to Queues."""

from collections.abc import Collection, Mapping
from contextlib import suppress

from queueledger.domain.errors import InputError
from queueledger.domain.planning.snapshot import Snapshot
from queueledger.domain.quantities import quantity_text, remainder
from queueledger.domain.queues.converters import Json, cluster_queue_of
from queueledger.domain.queues.limits import SHARED, check_consistent, summed
from queueledger.domain.queues.model import CLOSING, ROOT, ClusterQueue
from queueledger.domain.queues.tree import tree_of


def write_order(snapshot: Snapshot, objects: Mapping[str, Json]) -> tuple[list[str], list[str]]:
    """The names that can be written, in order, and why each of the others cannot."""
    queues, order = dict(snapshot.state.queues), []
    new_first = sorted(objects, key=lambda name: name in queues)
    left = {name: cluster_queue_of(objects[name]) for name in new_first}
    # Volcano's webhook overlooks waiting PodGroups, but one on a parent stops the scheduler.
    used = snapshot.users.keys() | {group.queue for group in snapshot.groups}
    while True:
        refusals = []
        for name, queue in list(left.items()):
            if refusal := _refusal(queue, queues, used, snapshot.max_depth):
                refusals.append(f'Queue "{name}": {refusal}')
            else:
                queues[name] = left.pop(name)
                order.append(name)
        if not left or all(_refusal(q, queues, used, snapshot.max_depth) for q in left.values()):
            return order, refusals


def _refusal(
    queue: ClusterQueue, before: Mapping[str, ClusterQueue], used: Collection[str], max_depth: int
) -> str:
    name, old = queue.name, before.get(queue.name)
    if name == ROOT:
        return "Volcano refuses changes to it; put the limits on a Queue below it"
    if old and old.state == CLOSING:
        return "Volcano refuses changes while it is Closing; reopen it, or let it drain"
    try:
        check_consistent(queue.limits)
    except InputError as error:
        return str(error)
    if queue.invalid or (old and (old.parent, old.limits) == (queue.parent, queue.limits)):
        return queue.invalid
    queues = {**before, name: queue}
    tree = tree_of(queues)
    *path, top = tree.path(name)
    if top != ROOT:
        cause = "form a cycle" if top in queues else f'end at "{top}", which does not exist'
        return f"its parents {cause}; correct spec.parent"
    if old is None or old.parent != queue.parent:
        if queue.parent in used:
            return (
                f'its parent "{queue.parent}" has workloads, and one PodGroup on a Queue with '
                "children stops all scheduling; choose another parent"
            )
        deepest, levels = max(tree.depth_first([name]), key=lambda each: each[1])
        if len(path) + levels > max_depth:
            return (
                f'"{deepest}" would be {len(path) + levels} levels deep, and {max_depth} are '
                "allowed; raise Volcano's --max-queue-depth and QUEUELEDGER_MAX_QUEUE_DEPTH"
            )
    for parent in path[:2]:
        below = summed(queues[child].limits for child in tree.children(parent))
        for kind in SHARED:
            own = queues[parent].limits.of(kind)
            for resource in remainder(below.of(kind), own):
                return (
                    f'the children of "{parent}" would have {kind}[{resource}] '
                    f"{quantity_text(below.of(kind)[resource])} in all, but it has "
                    f"{quantity_text(own.get(resource, 0))}; raise its {kind}, or lower theirs"
                )
    pairs = [(name, each) for each in path[1:]] + [(each, name) for each in tree.subtree(name)[1:]]
    for lower, upper in pairs:
        for resource, amount in queues[lower].limits.capability.items():
            with suppress(KeyError):
                if amount > (most := queues[upper].limits.capability[resource]):
                    return (
                        f'capability[{resource}] of "{lower}" would be {quantity_text(amount)}, '
                        f'above the {quantity_text(most)} of "{upper}"; lower it first'
                    )
    return ""
