"""Finding jobs by name, whenever they ran, and the pods and PodGroups of one."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from sqlalchemy import ColumnElement, and_, func, select, true, union

from queueledger.domain.accounting.facts import PodGroupFact
from queueledger.domain.accounting.holdings import Basis, TenantScope
from queueledger.domain.accounting.records import Record, RecordKey, decode_record
from queueledger.domain.errors import InputError
from queueledger.domain.instants import Instant
from queueledger.domain.quantities import Resources
from queueledger.store.database import Connection, driver_of
from queueledger.store.packed_records import blocks_linked, packed_by_key, read_blocks
from queueledger.store.record_blocks import BLOCK_RECORDS, UID_LENGTH, job_of
from queueledger.store.result_size import batches, expect
from queueledger.store.tables import (
    HAS_JOB,
    IS_LIVE,
    accounts,
    among,
    holdings,
    records,
    with_details,
)
from queueledger.store.usage_queries import UsageQuery, conditions, dimension, held_resources

MAX_JOB_HOLDINGS = 100_000

_OF_ACCOUNTS = with_details(holdings)
_IS_HOLDER = and_(records.c.uid == holdings.c.holder, records.c.cluster == accounts.c.cluster)


class JobHolding(NamedTuple):
    cluster: str
    tenant: str
    queue: str
    node_class: str
    origin: str
    holder: str
    name: str
    workload: str | None
    start: Instant
    end: Instant
    user: str
    end_reason: str
    resources: Resources
    group: str | None
    """The name of the pod's PodGroup."""


def _query(scopes: Sequence[TenantScope] | None, **filters: Sequence[str]) -> UsageQuery:
    given = {name: values for name, values in filters.items() if values}
    return UsageQuery((), (), {"basis": [Basis.ALLOCATED], **given}, scopes)


def _begins(column: ColumnElement[str], prefix: str) -> ColumnElement[bool]:
    return and_(column >= prefix, column < f"{prefix}\U0010ffff")


async def jobs_beginning(
    connection: Connection,
    prefix: str,
    namespace: str,
    scopes: Sequence[TenantScope] | None,
    limit: int,
) -> list[tuple[str, str]]:
    """The first by name, each with its namespace. An empty `namespace` allows any.

    It is one short index scan for each account, however many holdings there are.
    """
    first = (
        select(holdings.c.job)
        .where(holdings.c.account == accounts.c.id, HAS_JOB, _begins(holdings.c.job, prefix))
        .distinct()
        .order_by(holdings.c.job)
        .limit(limit)
        .lateral()
    )
    statement = (
        select(first.c.job, accounts.c.namespace)
        .join_from(accounts, first, true())
        .where(*conditions(_query(scopes, namespace=[namespace] if namespace else [])))
        .distinct()
        .order_by(first.c.job, accounts.c.namespace)
        .limit(limit)
    )
    return [(job, namespace) for job, namespace in await connection.execute(statement)]


async def job_holdings(
    connection: Connection,
    namespace: str,
    job: str,
    clusters: Sequence[str],
    scopes: Sequence[TenantScope] | None,
) -> list[JobHolding]:
    """What its pods have held, oldest first."""
    query = _query(scopes, namespace=[namespace], cluster=clusters)
    statement = (
        select(
            *accounts.c["cluster", "tenant", "queue", "node_class", "origin"],
            *holdings.c["holder", "name", "workload", "start_at", "end_at"],
            *map(dimension, ("user", "end_reason")),
            await held_resources(connection, query),
            select(records.c.link).where(_IS_HOLDER).scalar_subquery(),
        )
        .select_from(_OF_ACCOUNTS)
        .where(holdings.c.job == job, HAS_JOB, *conditions(query))
        .limit(MAX_JOB_HOLDINGS + 1)
    )
    found = [JobHolding(*row) async for batch in batches(connection, statement) for row in batch]
    if len(found) > MAX_JOB_HOLDINGS:
        raise InputError(
            f"the job has more than {MAX_JOB_HOLDINGS:,} holdings; "
            "see its usage in a window instead"
        )
    links = await _packed_links(
        connection, {(e.cluster, e.holder) for e in found if e.group is None}
    )
    found = [
        each._replace(group=links.get((each.cluster, each.holder), each.group)) for each in found
    ]
    return sorted(found, key=lambda each: (each.start, each.name))


async def _packed_links(connection: Connection, keys: set[RecordKey]) -> dict[RecordKey, str]:
    return {
        outline.key: outline.link
        async for found in packed_by_key(await driver_of(connection), keys)
        for outline, _ in found
    }


async def job_groups(connection: Connection, namespace: str, job: str) -> list[Record]:
    """The job's PodGroups, oldest first. Each controller has its own way of naming them."""
    groups = select(records.c.link).where(
        records.c.namespace == namespace, records.c.kind == PodGroupFact.kind
    )
    # A Volcano Job's is `<job>-<uid>`.
    suffixed = groups.where(
        _begins(records.c.link, f"{job}-"),
        func.length(records.c.link) == len(job) + 1 + UID_LENGTH,
    )
    field = b'"job":' + msgspec.json.encode(job)
    live = groups.where(IS_LIVE, func.pg_catalog.position(records.c.record, field) > 0)
    pods = await connection.execute(
        select(
            accounts.c.cluster,
            holdings.c.holder,
            select(records.c.link).where(_IS_HOLDER).scalar_subquery(),
        )
        .select_from(_OF_ACCOUNTS)
        .where(holdings.c.job == job, HAS_JOB, *conditions(_query(None, namespace=[namespace])))
        .limit(MAX_JOB_HOLDINGS)
    )
    links = {(cluster, holder): link for cluster, holder, link in pods}
    links |= await _packed_links(connection, {key for key, link in links.items() if link is None})
    names = {
        job,
        *filter(None, (*await connection.scalars(union(suffixed, live)), *links.values())),
    }

    named = groups.with_only_columns(records.c.record).where(among(records.c.link, names))
    encoded = list(await connection.scalars(named))
    driver = await driver_of(connection)
    blocks = await blocks_linked(driver, PodGroupFact.kind, [(namespace, name) for name in names])
    await expect(size=sum(map(len, encoded)), rows=len(blocks) * BLOCK_RECORDS)
    async for block in read_blocks(driver, blocks):
        encoded += (
            record
            for each, record in block.records
            if (each.kind, each.namespace) == (PodGroupFact.kind, namespace)
            and (each.name in names or job_of(each.name) == job)
        )
    await expect(size=sum(map(len, encoded)))
    found = (record for record in map(decode_record, encoded) if record.job == job)
    return sorted(found, key=lambda record: (record.created, record.until, record.key))
