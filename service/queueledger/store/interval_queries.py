"""Queries on single holdings: their intervals, and the jobs that they belong to."""

from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import (
    Text,
    cast,
    func,
    literal,
    select,
)

from queueledger.domain.instants import Instant
from queueledger.domain.quantities import Resources
from queueledger.store.database import Connection
from queueledger.store.result_size import batches, has_more_rows
from queueledger.store.tables import accounts, holdings
from queueledger.store.usage_queries import (
    MAX_HOLDINGS,
    UsageQuery,
    check_holdings,
    conditions,
    dimension,
    held_resources,
    holdings_of,
)

MAX_INTERVALS = 100_000
"""The most holdings that the window of a query may contain."""

PLACE = ("cluster", "tenant", "namespace", "queue", "job", "pod", "node_class", "origin")

_decode = msgspec.json.Decoder(Resources).decode


class Held(NamedTuple):
    place: tuple[str, ...]
    """The values of `PLACE`."""
    start: Instant
    end: Instant
    resources: Resources


async def held(connection: Connection, query: UsageQuery) -> AsyncIterator[list[Held]]:
    """The holdings in the query's window, cut to it, in order of start, in batches."""
    if len(query.boundaries) < 2:
        return
    await check_holdings(connection, query, MAX_INTERVALS)
    start, end = query.boundaries[0], query.boundaries[-1]
    times = holdings.c.start_at, holdings.c.end_at
    statement = (
        select(*map(dimension, PLACE), *times, cast(await held_resources(connection, query), Text))
        .select_from(holdings_of(query))
        .where(*conditions(query))
        .order_by(holdings.c.start_at, holdings.c.name, holdings.c.holder)
    )
    async for batch in batches(connection, statement):
        yield [
            Held(tuple(place), max(first, start), min(last, end), _decode(resources))
            for *place, first, last, resources in batch
        ]


async def more_starts_than(connection: Connection, query: UsageQuery, most: int) -> bool:
    """Whether more holdings start in the window. Counting stops there."""
    found = select(literal(1)).select_from(holdings_of(query))
    found = found.where(holdings.c.start_at >= query.boundaries[0], *conditions(query))
    return await has_more_rows(connection, found, most)


async def held_by_job(connection: Connection, query: UsageQuery) -> AsyncIterator[Sequence[Any]]:
    """The window's holdings, with those of one job that hold the same resources counted together.

    Each row has cluster, tenant, namespace, queue, job, resources, origin, count and first start.
    They come in batches, in that order.
    """
    await check_holdings(connection, query, MAX_HOLDINGS)
    place = accounts.c["cluster", "tenant", "namespace", "queue"]
    resources = (await held_resources(connection, query)).label("held")
    alike = [*place, holdings.c.job, resources, accounts.c.origin]
    statement = (
        select(*alike, func.count(), func.min(holdings.c.start_at))
        .select_from(holdings_of(query))
        .where(*conditions(query))
        .group_by(*alike)
        .order_by(*alike)
    )
    async for batch in batches(connection, statement):
        yield batch
