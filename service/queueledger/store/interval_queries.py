"""Queries on single holdings: their intervals, and how long jobs waited."""

from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import (
    ARRAY,
    JSON,
    BigInteger,
    ColumnElement,
    Select,
    Text,
    and_,
    any_,
    cast,
    exists,
    func,
    literal,
    or_,
    select,
    true,
)
from sqlalchemy.dialects.postgresql import distinct_on

from queueledger.domain.accounting.facts import PodGroupFact
from queueledger.domain.accounting.holdings import SPAN_CLASSES, Basis
from queueledger.domain.instants import Instant
from queueledger.domain.quantities import Resources
from queueledger.store.database import Connection
from queueledger.store.result_size import batches
from queueledger.store.tables import accounts, holdings, records
from queueledger.store.usage_queries import (
    MAX_HOLDINGS,
    UsageQuery,
    check_holdings,
    conditions,
    dimension,
    held_resources,
    overlapping,
)

MAX_INTERVALS = 100_000
MAX_WAITS = 1_000_000
"""The most holdings that the window of a query may contain."""

PLACE = ("cluster", "tenant", "namespace", "queue", "job", "pod", "node_class", "origin")

RECORD_CREATED = cast(
    cast(func.convert_from(records.c.record, "UTF8"), JSON)["created"].as_string(), BigInteger
)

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
        .select_from(overlapping(start, end))
        .where(*conditions(query))
        .order_by(holdings.c.start_at, holdings.c.name, holdings.c.holder)
    )
    async for batch in batches(connection, statement):
        yield [
            Held(tuple(place), max(first, start), min(last, end), _decode(resources))
            for *place, first, last, resources in batch
        ]


class Waits(NamedTuple):
    period: int
    key: tuple[str, ...]
    jobs: int
    mean: int
    median: int
    p95: int
    longest: int


async def waits(connection: Connection, query: UsageQuery) -> AsyncIterator[list[Waits]]:
    """From a PodGroup's creation to its first pod's binding, for those that began in a period."""
    if len(query.boundaries) < 2:
        return
    await check_holdings(connection, query, MAX_WAITS)
    jobs = _job_waits(query).subquery()
    keys = [jobs.c.period, *(jobs.c[f"key{at}"] for at in range(len(query.by)))]
    figures: Sequence[ColumnElement[Any]] = (
        func.count(),
        cast(func.avg(jobs.c.wait), BigInteger),
        *(func.percentile_disc(share).within_group(jobs.c.wait) for share in (0.5, 0.95)),
        func.max(jobs.c.wait),
    )
    statement = select(*keys, *figures).group_by(*keys).order_by(*keys)
    async for batch in batches(connection, statement):
        yield [Waits(row[0] - 1, tuple(row[1:-5]), *row[-5:]) for row in batch]


async def each_wait(connection: Connection, query: UsageQuery) -> Sequence[Sequence[Any]]:
    """The values of `by`, and a list of the waits that `waits` would summarise."""
    jobs = _job_waits(query).subquery()
    keys = [jobs.c[f"key{at}"] for at in range(len(query.by))]
    statement = select(*keys, func.array_agg(jobs.c.wait)).group_by(*keys)
    return (await connection.execute(statement)).all()


async def more_starts_than(connection: Connection, query: UsageQuery, most: int) -> bool:
    """Whether more holdings start in the window. Counting stops there."""
    start, end = query.boundaries
    found = select(literal(1)).select_from(overlapping(start, end))
    found = found.where(holdings.c.start_at >= start, *conditions(query))
    return bool(await connection.scalar(found.offset(most).limit(1)))


def _job_waits(query: UsageQuery) -> Select[*tuple[Any, ...]]:
    start = query.boundaries[0]
    firsts = _first_bindings(query).subquery()
    jobs = (
        select(firsts, RECORD_CREATED.label("created"))
        .join(records, and_(records.c.uid == firsts.c.uid, records.c.cluster == firsts.c.home))
        .cte("jobs")
        .prefix_with("MATERIALIZED")
    )
    began_earlier = exists().where(
        accounts.c.cluster == jobs.c.home,
        accounts.c.namespace == jobs.c.space,
        accounts.c.basis == Basis.ALLOCATED,
        holdings.c.account == accounts.c.id,
        holdings.c.span == any_(literal(list(SPAN_CLASSES), ARRAY(holdings.c.span.type))),
        holdings.c.start_at >= jobs.c.created,
        holdings.c.start_at < start,
        holdings.c.job == jobs.c.job,
    )
    wait = func.greatest(jobs.c.start_at - jobs.c.created, 0).label("wait")
    return select(jobs, wait).where(or_(jobs.c.created >= start, ~began_earlier))


def _first_bindings(query: UsageQuery) -> Select[*tuple[Any, ...]]:
    """For each PodGroup, the first of its pods' holdings that starts in the window."""
    start, end = query.boundaries[0], query.boundaries[-1]
    pod, groups = records.alias("pod"), records.alias("groups")
    group = (
        select(groups.c.uid)
        .where(
            groups.c.namespace == pod.c.namespace,
            groups.c.kind == PodGroupFact.kind,
            groups.c.link == pod.c.link,
            groups.c.until > holdings.c.start_at,
            groups.c.cluster == pod.c.cluster,
        )
        .order_by(groups.c.until)
        .limit(1)
        .correlate(pod, holdings)
        .lateral()
    )
    cuts = literal(list(query.boundaries), ARRAY(BigInteger))
    return (
        select(
            group.c.uid,
            accounts.c.cluster.label("home"),
            accounts.c.namespace.label("space"),
            holdings.c.job,
            holdings.c.start_at,
            func.width_bucket(holdings.c.start_at, cuts).label("period"),
            *(dimension(name).label(f"key{at}") for at, name in enumerate(query.by)),
        )
        .select_from(
            overlapping(start, end)
            .join(pod, and_(pod.c.uid == holdings.c.holder, pod.c.cluster == accounts.c.cluster))
            .join(group, true())
        )
        .where(holdings.c.start_at >= start, *conditions(query))
        .ext(distinct_on(accounts.c.cluster, group.c.uid))
        .order_by(accounts.c.cluster, group.c.uid, holdings.c.start_at, holdings.c.holder)
    )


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
        .select_from(overlapping(*query.boundaries))
        .where(*conditions(query))
        .group_by(*alike)
        .order_by(*alike)
    )
    async for batch in batches(connection, statement):
        yield batch
