"""The namespaces, tenants, queues, node classes and resources that the ledger has heard of."""

from collections.abc import Collection

from sqlalchemy import exists, or_, select

from queueledger.domain.accounting.facts import (
    NamespaceFact,
    NodeFact,
    QueueFact,
    ResourceOfferFact,
)
from queueledger.domain.accounting.holdings import SPAN_CLASSES
from queueledger.domain.accounting.records import Record
from queueledger.domain.accounting.rollups import Tier
from queueledger.domain.instants import Instant
from queueledger.domain.resource_names import real_names
from queueledger.store.database import Connection, driver_of
from queueledger.store.queue_parents import namespace_queue_refs
from queueledger.store.record_queries import records_of
from queueledger.store.rollup_rows import by_resource
from queueledger.store.tables import IS_LIVE, accounts, record_blocks, records

# In the key's order, so that it is one probe of that index, whatever the statistics say.
# Holdings that have expired show only in the rollups.
_USED = f"""
SELECT name FROM (
    SELECT {{field}} AS name, array_agg(id) AS ids FROM accounts WHERE {{field}} <> '' GROUP BY 1
) AS named, LATERAL (
    SELECT FROM unnest(ids) AS id, LATERAL (
        (SELECT FROM holdings WHERE account = id ORDER BY span, start_at LIMIT 1)
        UNION ALL
        SELECT FROM {by_resource()} WHERE account = id AND tier = {Tier.YEAR} AND moment <> 0
    ) AS held LIMIT 1
) AS used
"""
_FIRST_USES = f"""
SELECT queue, min(start_at) FROM accounts, unnest(ARRAY{list(SPAN_CLASSES)}::int2[]) AS class,
LATERAL (
    SELECT start_at FROM holdings WHERE account = accounts.id AND span = class
    ORDER BY start_at LIMIT 1
) AS first
WHERE cluster = $1 AND queue = ANY ($2::text[]) GROUP BY 1
"""


async def namespace_records(connection: Connection) -> list[Record]:
    """Of the Namespaces that exist or have held something."""
    live = select(records.c.namespace).where(records.c.kind == NamespaceFact.kind, IS_LIVE)
    names = await connection.scalars(live.union(select(accounts.c.namespace)))
    return await records_of(connection, NamespaceFact.kind, namespaces=list(names))


async def is_recorded_namespace(connection: Connection, name: str) -> bool:
    """Deleted ones count, and so do those that only an import names."""
    tables = accounts, records, record_blocks
    found = (exists().where(table.c.namespace == name) for table in tables)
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


async def known_node_classes(connection: Connection, wanted: Collection[str]) -> set[str]:
    """Nodes can be many, so they are read only if some of `wanted` has held nothing."""
    if (used := await _used(connection, "node_class")).issuperset(wanted):
        return used
    facts = (record.fact for record in await records_of(connection, NodeFact.kind, alive=True))
    classes = {fact.node_class for fact in facts if isinstance(fact, NodeFact) and fact.node_class}
    return classes | used


async def offered_resources(connection: Connection) -> frozenset[str]:
    """With the built-in ones."""
    offers = await records_of(connection, ResourceOfferFact.kind)
    return real_names(record.name for record in offers)


async def first_uses(connection: Connection, cluster: str, queues: list[str]) -> dict[str, Instant]:
    """For those of the queues that have any holding, when the earliest began."""
    rows = await (await driver_of(connection)).fetch(_FIRST_USES, cluster, queues)
    return {row[0]: row[1] for row in rows}


async def _used(connection: Connection, field: str) -> set[str]:
    """An account outlives its holdings, as when an import is voided."""
    rows = await (await driver_of(connection)).fetch(_USED.format(field=field))
    return {row[0] for row in rows}
