"""Which queue lies below which, deleted ones included."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncConnection

from queueledger.domain.accounting.facts import NamespaceQueueFact, QueueFact
from queueledger.domain.queues.tree import upward
from queueledger.store.record_queries import records_of
from queueledger.store.tables import accounts


@dataclass(frozen=True)
class Lineage:
    parents: Mapping[tuple[str, str], str]
    """By cluster and queue: the last parent that it was known to have."""

    def path(self, cluster: str, queue: str) -> list[str]:
        """The queue and its ancestors, nearest first."""
        return upward(queue, lambda name: self.parents.get((cluster, name)))

    def below(self, queues: Collection[str]) -> list[str]:
        """These queues and all of their descendants."""
        tops = set(queues)
        return sorted(tops | {key[1] for key in self.parents if tops.intersection(self.path(*key))})


async def load_lineage(
    connection: AsyncConnection, visible: Collection[str] | None = None
) -> Lineage:
    """`visible` limits it to these namespaces, since a PodGroup can name another's queue."""
    used = select(accounts.c.namespace).distinct()
    namespaces = list(await connection.scalars(used) if visible is None else visible)
    parents = {}
    for record in (
        *await records_of(connection, QueueFact.kind),
        *await records_of(connection, NamespaceQueueFact.kind, namespaces=namespaces),
    ):
        match record.fact:
            case NamespaceQueueFact() as fact:
                parent = fact.granted.parent if fact.granted else fact.parent
                parents[record.cluster, f"{record.namespace}/{record.name}"] = parent
            case QueueFact() as fact:
                parents[record.cluster, record.name] = fact.parent
    return Lineage(parents)
