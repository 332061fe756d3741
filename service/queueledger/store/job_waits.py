"""How long jobs waited, from a PodGroup's creation to its first pod's binding.

A pod's PodGroup is known only to their records, which may be packed. So a first pass over the
holdings finds each job's first one here, and a second sums them up in the database.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from sqlalchemy import (
    ARRAY,
    BigInteger,
    ColumnElement,
    Integer,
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
)
from sqlalchemy.dialects.postgresql import array
from sqlalchemy.sql.elements import Grouping

from queueledger.domain.accounting.facts import PodGroupFact
from queueledger.domain.accounting.holdings import SPAN_CLASSES, Basis
from queueledger.domain.accounting.records import RecordKey, Span
from queueledger.domain.instants import DAY, Instant
from queueledger.store.database import Connection, Driver, columns_of, driver_of
from queueledger.store.expiry import detail_since, require_detail
from queueledger.store.packed_records import blocks_with, packed_by_key, read_blocks
from queueledger.store.record_blocks import link_keys
from queueledger.store.result_size import batches
from queueledger.store.tables import accounts, holdings, records
from queueledger.store.usage_queries import (
    UsageQuery,
    check_holdings,
    conditions,
    dimension,
    overlapping,
)

MAX_WAITS = 1_000_000
"""The most holdings that the window of a query may contain."""

_HOLDINGS_AT_ONCE = 5000
_NOT_FIRST = -1

# Records are packed by namespace and time of removal, so this order reads each block about once.
_ORDER = (
    *accounts.c["cluster", "namespace"],
    *holdings.c["end_at", "holder", "start_at", "account"],
)

# OFFSET 0 keeps each lookup a probe of the intended index, whatever the statistics say.
_GROUPS = f"""
SELECT cluster, namespace, link, found.*
FROM unnest($1::text[], $2::text[], $3::text[], $4::int8[])
    AS wanted (cluster, namespace, link, since),
LATERAL (
    SELECT until, uid, (convert_from(record, 'UTF8')::json ->> 'created')::int8 FROM records
    WHERE namespace = wanted.namespace AND kind = '{PodGroupFact.kind}' AND link = wanted.link
        AND until >= wanted.since AND cluster = wanted.cluster
    OFFSET 0
) AS found
"""

type _Name = tuple[str, str, str]
"""A PodGroup's cluster, namespace and name."""


class Waits(NamedTuple):
    period: int
    key: tuple[str, ...]
    jobs: int
    mean: int
    median: int
    p95: int
    longest: int


async def waits(connection: Connection, query: UsageQuery) -> AsyncIterator[list[Waits]]:
    """For the jobs that began in each period."""
    if len(query.boundaries) < 2:
        return
    await check_holdings(connection, query, MAX_WAITS)
    jobs = (await _job_waits(connection, query)).subquery()
    if since := await _all_pods_since(connection):
        oldest = select(func.min(jobs.c.created)).where(jobs.c.created < since)
        if created := await connection.scalar(oldest):
            need = "whether an old job began in this period or before it needs its earlier pods"
            await require_detail(connection, created, need)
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
    """The values of `by`, and a list of the waits that `waits` would summarise.

    It leaves out the jobs for which `waits` would refuse.
    """
    jobs = (await _job_waits(connection, query)).subquery()
    keys = [jobs.c[f"key{at}"] for at in range(len(query.by))]
    statement = select(*keys, func.array_agg(jobs.c.wait)).group_by(*keys)
    if since := await _all_pods_since(connection):
        statement = statement.where(jobs.c.created >= since)
    return (await connection.execute(statement)).all()


async def _all_pods_since(connection: Connection) -> Instant:
    """An older job's first pod may have expired, so a later pod could pass for its first."""
    return max(await detail_since(connection) - DAY, 0)


def _starts(query: UsageQuery, *columns: ColumnElement[Any]) -> Select[*tuple[Any, ...]]:
    """The holdings that start in the window."""
    start, end = query.boundaries[0], query.boundaries[-1]
    found = select(*columns).select_from(overlapping(start, end))
    return found.where(holdings.c.start_at >= start, *conditions(query))


async def _job_waits(connection: Connection, query: UsageQuery) -> Select[*tuple[Any, ...]]:
    start = query.boundaries[0]
    created = literal(await _creations(connection, query), ARRAY(BigInteger))
    cuts = literal(list(query.boundaries), ARRAY(BigInteger))
    numbered = _starts(
        query,
        Grouping(created)[cast(func.row_number().over(order_by=_ORDER), Integer)].label("created"),
        accounts.c.cluster.label("home"),
        accounts.c.namespace.label("space"),
        *holdings.c["job", "start_at"],
        func.width_bucket(holdings.c.start_at, cuts).label("period"),
        *(dimension(name).label(f"key{at}") for at, name in enumerate(query.by)),
    ).subquery()
    firsts = select(numbered).where(numbered.c.created != _NOT_FIRST)
    jobs = firsts.cte("jobs").prefix_with("MATERIALIZED")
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


async def _creations(connection: Connection, query: UsageQuery) -> list[Instant]:
    """For each of `_starts` in `_ORDER`: if it is its PodGroup's first, when that was created."""
    driver = await driver_of(connection)
    is_holder = and_(records.c.uid == holdings.c.holder, records.c.cluster == accounts.c.cluster)
    statement = _starts(
        query,
        *accounts.c["cluster", "namespace"],
        *holdings.c["holder", "start_at"],
        select(array([records.c.link, cast(records.c.until, Text)]))
        .where(is_holder)
        .scalar_subquery(),
    ).order_by(*_ORDER)
    created: list[Instant] = []
    # By PodGroup, the start, holder and number of its first holding so far.
    firsts: dict[str, tuple[Instant, str, int]] = {}
    place = None
    result = await connection.stream(statement.execution_options(yield_per=_HOLDINGS_AT_ONCE))
    async for batch in result.partitions():
        for (cluster, namespace, holder, start, _), group in zip(
            batch, await _groups_of(driver, batch), strict=True
        ):
            if place != (cluster, namespace):
                place, firsts = (cluster, namespace), {}
            own = start, holder, len(created)
            created.append(_NOT_FIRST)
            if group and own <= (first := firsts.get(group.uid, own)):
                created[first[2]], created[-1] = _NOT_FIRST, group.created
                firsts[group.uid] = own
    return created


class _Group(NamedTuple):
    until: Instant
    uid: str
    created: Instant


async def _groups_of(driver: Driver, batch: Sequence[Sequence[Any]]) -> list[_Group | None]:
    """For each holding, the first PodGroup of the name that its pod gave to outlast its start."""
    pods: dict[RecordKey, tuple[str, Instant]] = {
        (cluster, holder): (row[0], int(row[1])) for cluster, _, holder, _, row in batch if row
    }
    missing = {(cluster, holder) for cluster, _, holder, _, row in batch if not row}
    async for found in packed_by_key(driver, missing):
        pods.update((pod.key, (pod.link, pod.until)) for pod, _ in found)
    spans: dict[_Name, Span] = {}
    bindings = []
    for cluster, namespace, holder, start, _ in batch:
        link, until = pods.get((cluster, holder), ("", 0))
        bindings.append((name := (cluster, namespace, link), start, until))
        if link:
            first, last = spans.get(name, (start, until))
            spans[name] = min(first, start), max(last, until)
    groups = await _groups_named(driver, spans)
    chosen = []
    for name, start, until in bindings:
        namesakes = groups.get(name, ())
        later = range(bisect_right(namesakes, start, key=itemgetter(0)), len(namesakes))
        # One that was created after the pod had gone is another job's.
        chosen.append(next((namesakes[at] for at in later if namesakes[at].created <= until), None))
    return chosen


async def _groups_named(driver: Driver, spans: dict[_Name, Span]) -> dict[_Name, list[_Group]]:
    """At least those that existed in the span given for their name, in order of removal."""
    groups: dict[_Name, list[_Group]] = defaultdict(list)
    if not spans:
        return groups
    starts = [start for start, _ in spans.values()]
    for row in await driver.fetch(_GROUPS, *columns_of(spans), starts):
        groups[row[:3]].append(_Group(*row[3:]))
    since: dict[int, Instant] = {}
    created_by: dict[int, Instant] = {}
    for (_, namespace, link), (start, end) in spans.items():
        [key] = link_keys(namespace, PodGroupFact.kind, link)
        since[key], created_by[key] = (
            min(start, since.get(key, start)),
            max(end, created_by.get(key, end)),
        )
    async for block in read_blocks(driver, await blocks_with(driver, since, created_by)):
        for each, _ in block.records:
            name = each.cluster, each.namespace, each.name
            if each.kind == PodGroupFact.kind and name in spans:
                groups[name].append(_Group(each.until, each.uid, each.created))
    for namesakes in groups.values():
        namesakes.sort()
    return groups
