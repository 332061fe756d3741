"""Each cluster's queue tree as last recorded, deleted queues included."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from sqlalchemy import select

from queueledger.domain.accounting.facts import NamespaceQueueFact, QueueFact
from queueledger.domain.accounting.records import Record
from queueledger.domain.queues.references import QueueRef
from queueledger.domain.queues.tree import tree_of_parents
from queueledger.store.database import Connection, driver_of
from queueledger.store.record_queries import namespaces_with, records_of
from queueledger.store.tables import accounts


class ClusterTrees:
    """One tree for each cluster, since two clusters may put one name under different parents."""

    def __init__(self, parents: Mapping[tuple[str, str], str]) -> None:
        """`parents` is by cluster and queue."""
        by_cluster: dict[str, dict[str, str]] = defaultdict(dict)
        for (cluster, queue), parent in parents.items():
            by_cluster[cluster][queue] = parent
        self._trees = {cluster: tree_of_parents(own) for cluster, own in by_cluster.items()}

    def path(self, cluster: str, queue: str) -> list[str]:
        """The queue and its ancestors, nearest first."""
        return self._trees[cluster].path(queue) if cluster in self._trees else [queue]

    def subtrees(self, tops: Collection[str]) -> set[tuple[str, str]]:
        """These queues and their descendants, each with its cluster."""
        return {
            (cluster, queue)
            for cluster, tree in self._trees.items()
            for queue, _ in tree.depth_first(tops)
        }


async def namespace_queue_records(
    connection: Connection, namespaces: Collection[str] | None = None
) -> list[Record]:
    """By default of every namespace."""
    if namespaces is None:
        namespaces = await namespaces_with(await driver_of(connection), NamespaceQueueFact.kind)
    return await records_of(connection, NamespaceQueueFact.kind, namespaces=list(namespaces))


async def namespace_queue_refs(
    connection: Connection, namespaces: Collection[str] | None = None
) -> set[QueueRef]:
    """What `QueueRef.from_user` needs to resolve a shortened mirror name."""
    found = await namespace_queue_records(connection, namespaces)
    return {QueueRef(record.namespace, record.name) for record in found}


async def load_trees(
    connection: Connection, visible: Collection[str] | None = None
) -> ClusterTrees:
    """`visible` limits it to these namespaces, since a PodGroup can name another's queue."""
    if visible is None:
        visible = list(await connection.scalars(select(accounts.c.namespace).distinct()))
    found = await records_of(connection, QueueFact.kind)
    found += await namespace_queue_records(connection, visible)
    return ClusterTrees(
        {
            (each.cluster, str(QueueRef(each.namespace, each.name))): each.fact.effective_parent
            for each in found
            if isinstance(each.fact, QueueFact | NamespaceQueueFact)
        }
    )
