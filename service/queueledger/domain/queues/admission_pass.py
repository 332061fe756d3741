"""Corrects the waiting order for PodGroups that compete to be admitted in the next cycle.

The scheduler admits PodGroups before it binds any pod, and each reserves its minResources. So a Job
that has no pods yet can keep out a PodGroup that has, if there is room to admit only one of them.
"""

from queueledger.domain.queues.load_tree import LoadTree, QueueLoad
from queueledger.domain.queues.pending_order import Stage, Ticket
from queueledger.domain.queues.queue_order import QueueOrder
from queueledger.domain.queues.shortages import ShortageFinder

MAX_WAITING = 200
"""The pass visits every waiting PodGroup after each change. Its effect lasts only one cycle."""


def corrected_order(
    tree: LoadTree, finder: ShortageFinder, order: QueueOrder, tickets: list[Ticket]
) -> list[Ticket] | None:
    """None if the first of `tickets` that fits is the one that starts."""
    placeable = [each for each in tickets if _is_placeable(tree, finder, each)]
    fitting = [each for each in placeable if _is_admissible(tree, finder, each)]
    if len(fitting) < 2:
        return None
    refused = _refused(tree, finder, order, tickets)
    first = next((each for each in fitting if each.group.uid not in refused), fitting[0])
    if first is fitting[0]:
        return None
    others = [each for each in tickets if each is not first]
    others.insert(others.index(fitting[0]), first)
    return others


def _is_placeable(tree: LoadTree, finder: ShortageFinder, ticket: Ticket) -> bool:
    demand = ticket.demand
    if ticket.stage is Stage.BLOCKED or 0 < demand.members < ticket.group.gang.size:
        return False
    return not any(finder.find(tree.nodes[ticket.known_queue], demand._replace(to_admit={})))


def _is_admissible(tree: LoadTree, finder: ShortageFinder, ticket: Ticket) -> bool:
    node, demand = tree.nodes[ticket.known_queue], ticket.demand
    minimum = demand._replace(needs={}, pods=(), whole={})
    return not (tree.is_closed(node) or any(finder.find(node, minimum)))


def _refused(
    tree: LoadTree, finder: ShortageFinder, order: QueueOrder, tickets: list[Ticket]
) -> set[str]:
    """The UIDs of those that stay Pending."""
    pending = [each for each in tickets if each.known_queue and each.demand.to_admit]
    ranks = order.ranks({each.known_queue for each in pending})
    pending.sort(key=lambda each: (ranks[each.known_queue], each[2:]))
    refused, reserved = set(), []
    for ticket in pending:
        if _is_admissible(tree, finder, ticket):
            group = ticket.group
            reserved.append(
                (group.namespace, group.queue, QueueLoad(admitted=ticket.demand.to_admit))
            )
            tree.add_load(*reserved[-1])
        else:
            refused.add(ticket.group.uid)
    for each in reserved:
        tree.add_load(*each, sign=-1)
    return refused
