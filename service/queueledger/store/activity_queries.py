"""The holdings of GPUs, and the records of their activity."""

import sys
from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import replace

import msgspec
from sqlalchemy import ColumnElement, Text, cast, func, select

from queueledger.domain.accounting.facts import GpuActivityFact
from queueledger.domain.accounting.holdings import Basis, Origin
from queueledger.domain.activity.hourly_sums import GpuAccount, GpuHolding
from queueledger.domain.activity.resources import GPU_PATTERN, gpus_among
from queueledger.domain.activity.shards import Shard, name_prefix, name_suffix
from queueledger.domain.instants import Instant
from queueledger.domain.quantities import Resources
from queueledger.store.database import Connection, Driver, driver_of
from queueledger.store.overlaps import all_overlapping
from queueledger.store.result_size import batches, expect
from queueledger.store.tables import accounts, among, holdings, records, resource_sets
from queueledger.store.usage_queries import UsageQuery, conditions, dimension

ACCOUNT_KEY = ("cluster", *GpuAccount._fields)

_FETCH_RECORDS = 32
_IS_ACTIVITY = (records.c.namespace == "", records.c.kind == GpuActivityFact.kind)
_ANY = f"SELECT true FROM records WHERE namespace = '' AND kind = '{GpuActivityFact.kind}' LIMIT 1"
_decode = msgspec.json.Decoder(Resources).decode


async def try_sampling_lock(driver: Driver, cluster: str) -> bool:
    """Whether this session has the lock, which it keeps until it ends."""
    query = "SELECT pg_try_advisory_lock(hashtextextended('gpu activity of ' || $1, 0))"
    return bool(await driver.fetchval(query, cluster))


async def gpu_holdings(
    connection: Connection, cluster: str, start: Instant, end: Instant
) -> list[GpuHolding]:
    """The pods' holdings that have GPUs and overlap [start, end)."""
    resources = cast(resource_sets.c.resources, Text)
    names = map(dimension, (*GpuAccount._fields, "job", "workload", "pod"))
    statement = (
        select(*names, holdings.c.start_at, holdings.c.end_at, resources)
        .select_from(all_overlapping(start, end))
        .where(
            accounts.c.cluster == cluster,
            accounts.c.basis == Basis.ALLOCATED,
            accounts.c.origin != Origin.IMPORTED,
            resources.regexp_match(f'"({GPU_PATTERN})"'),
        )
    )
    found = []
    # Most pods have the same few accounts and resources, so these are shared.
    shared: dict[str, Resources] = {}
    async for batch in batches(connection, statement):
        for *account, job, workload, pod, first, last, text in batch:
            if gpus := shared.get(text) or shared.setdefault(text, gpus_among(_decode(text))):
                own = GpuAccount(*map(sys.intern, account))
                found.append(GpuHolding(own, job, workload, pod, first, last, gpus))
    return found


def _starts_within(start: Instant, end: Instant) -> list[ColumnElement[bool]]:
    link = records.c.link
    return [*_IS_ACTIVITY, link >= name_prefix(start), link < name_prefix(end)]


async def has_activity(connection: Connection) -> bool:
    return bool(await (await driver_of(connection)).fetchval(_ANY))


async def recorded_hours(
    connection: Connection, cluster: str, start: Instant, end: Instant
) -> set[tuple[Instant, Instant]]:
    query = select(records.c.link).where(*_starts_within(start, end), records.c.cluster == cluster)
    return {Shard.named(name)[:2] for name in await connection.scalars(query)}


async def activity_records(
    connection: Connection, start: Instant, end: Instant, shards: Collection[int]
) -> AsyncIterator[Sequence[bytes]]:
    """The encoded records of the hours that start in [start, end), a few at a time."""
    suffixes = [name_suffix(number) for number in shards]
    wanted = [*_starts_within(start, end), among(func.right(records.c.link, 3), suffixes)]
    size = select(func.coalesce(func.sum(func.length(records.c.record)), 0)).where(*wanted)
    await expect(size=await connection.scalar(size) or 0)
    query = select(records.c.record).where(*wanted).execution_options(yield_per=_FETCH_RECORDS)
    async for batch in (await connection.stream_scalars(query)).partitions():
        yield batch


async def selected_accounts(connection: Connection, query: UsageQuery) -> set[tuple[str, ...]]:
    """The `ACCOUNT_KEY` of each account that the query may and does select."""
    filters = {name: values for name, values in query.filters.items() if name in ACCOUNT_KEY}
    found = conditions(replace(query, filters={**filters, "basis": [Basis.ALLOCATED]}))
    statement = select(*accounts.c[ACCOUNT_KEY]).where(*found).distinct()
    return {
        tuple(map(sys.intern, row))
        async for batch in batches(connection, statement)
        for row in batch
    }
