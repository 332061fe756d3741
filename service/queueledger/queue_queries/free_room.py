"""What is free on the Nodes now, by node class: the devices that a new pod could really get."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence

from queueledger.domain.accounting.facts import ResourceSliceFact
from queueledger.domain.quantities import Resources, decimal_text
from queueledger.domain.queues.node_room import ClassRoom, NodeRoom
from queueledger.domain.queues.references import DEVICE_CLASS_PREFIX
from queueledger.queue_queries.responses import FreeRow
from queueledger.store.capacity_queries import capacity_figures
from queueledger.store.database import Database
from queueledger.store.record_queries import any_alive


async def claimable_devices(database: Database, cluster: str) -> list[ClassRoom]:
    """Those in ResourceSlices. No Node lists them, so they come from the ledger."""
    async with database.snapshot() as connection:
        if not await any_alive(connection, cluster, ResourceSliceFact.kind):
            return []
        now = int(time.time())
        figures = await capacity_figures(connection, [now, now + 1], now, [cluster])
    return [
        ClassRoom(each.node_class, each.resource, each.capacity, each.idle, each.unavailable)
        for each in figures
        if DEVICE_CLASS_PREFIX in each.resource and each.capacity > 0
    ]


def free_in_all(nodes: NodeRoom, claimable: Sequence[ClassRoom]) -> Resources:
    """A resource that is left out is not known."""
    free = Counter(nodes.free_by_resource())
    for each in claimable:
        free[each.resource] += each.free
    return free


def free_rows(rooms: Iterable[ClassRoom], most: Resources | None) -> list[FreeRow]:
    """For a tenant, `most` is what it could use. It learns nothing else of the cluster's size."""
    if most is None:
        return [
            FreeRow(
                node_class=each.node_class,
                resource=each.resource,
                free=decimal_text(each.free),
                capacity=decimal_text(each.capacity),
                unavailable=decimal_text(each.unavailable),
            )
            for each in sorted(rooms)
        ]
    return [
        FreeRow(node_class=node_class, resource=name, free=decimal_text(min(free, most[name])))
        for node_class, name, _, free, _ in sorted(rooms)
        if name in most
    ]
