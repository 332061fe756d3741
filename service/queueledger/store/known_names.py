"""The namespaces, tenants, queues, node classes and resources that the ledger has heard of."""

from sqlalchemy import exists, or_, select

from queueledger.domain.accounting.facts import (
    NamespaceFact,
    NodeFact,
    QueueFact,
    ResourceOfferFact,
)
from queueledger.domain.accounting.records import Record
from queueledger.domain.resource_names import real_names
from queueledger.store.database import Connection
from queueledger.store.queue_parents import namespace_queue_refs
from queueledger.store.record_queries import records_of
from queueledger.store.tables import IS_LIVE, accounts, holdings, records


async def namespace_records(connection: Connection) -> list[Record]:
    """Of the Namespaces that exist or have held something."""
    live = select(records.c.namespace).where(records.c.kind == NamespaceFact.kind, IS_LIVE)
    names = await connection.scalars(live.union(select(accounts.c.namespace)))
    return await records_of(connection, NamespaceFact.kind, namespaces=list(names))


async def is_recorded_namespace(connection: Connection, name: str) -> bool:
    """Deleted ones count, and so do those that only an import names."""
    found = (exists().where(table.c.namespace == name) for table in (accounts, records))
    return bool(await connection.scalar(select(or_(*found))))


async def known_namespaces(connection: Connection) -> set[str]:
    names = {record.name for record in await namespace_records(connection)}
    return names | await _used(connection, "namespace")


async def known_tenants(connection: Connection) -> set[str]:
    namespaces = await namespace_records(connection)
    labelled = {tenancy.tenant for each in namespaces for _, tenancy in each.tenancies}
    return labelled | await _used(connection, "tenant")


async def known_queues(connection: Connection) -> set[str]:
    queues = {record.name for record in await records_of(connection, QueueFact.kind)}
    queues.update(map(str, await namespace_queue_refs(connection)))
    return queues | await _used(connection, "queue")


async def known_node_classes(connection: Connection) -> set[str]:
    facts = (record.fact for record in await records_of(connection, NodeFact.kind, alive=True))
    classes = {fact.node_class for fact in facts if isinstance(fact, NodeFact) and fact.node_class}
    return classes | await _used(connection, "node_class")


async def offered_resources(connection: Connection) -> frozenset[str]:
    """With the built-in ones."""
    offers = await records_of(connection, ResourceOfferFact.kind)
    return real_names(record.name for record in offers)


async def _used(connection: Connection, field: str) -> set[str]:
    """An account outlives its holdings, as when an import is voided."""
    holds = exists().where(holdings.c.account == accounts.c.id)
    return set(await connection.scalars(select(accounts.c[field]).where(holds).distinct())) - {""}
