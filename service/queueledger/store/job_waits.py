"""How long jobs waited, from a PodGroup's creation to its first pod's binding.

A pod's PodGroup is known only to their records, which may be packed. So a pass over the holdings
finds each job's first one here, and the database sums up those.
"""

from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from sqlalchemy import (
    ARRAY,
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
)
from sqlalchemy.dialects import postgresql

from queueledger.domain.accounting.facts import PodGroupFact
from queueledger.domain.accounting.holdings import SPAN_CLASSES, Basis
from queueledger.domain.accounting.records import RecordKey, Span
from queueledger.domain.instants import DAY, Instant
from queueledger.store.database import Connection, Driver, columns_of, driver_of
from queueledger.store.expiry import detail_since, require_detail
from queueledger.store.packed_records import blocks_with, packed_by_key, read_blocks
from queueledger.store.record_blocks import link_keys
from queueledger.store.result_size import batches
from queueledger.store.tables import accounts, holdings, records, with_details
from queueledger.store.usage_queries import (
    UsageQuery,
    check_holdings,
    conditions,
    dimension,
    holdings_of,
)

MAX_WAITS = 1_000_000
"""The most holdings that the window of a query may contain."""

_HOLDINGS_AT_ONCE = 5000
_KEY = "account", "span", "start_at", "holder_hash"

# Records are packed by namespace and time of removal, so this order reads each block about once.
_ORDER = *accounts.c["cluster", "namespace"], holdings.c.end_at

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
type _First = tuple[int, int, Instant, int, Instant]
"""A holding's `_KEY`, and when its PodGroup was created."""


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


async def _job_waits(connection: Connection, query: UsageQuery) -> Select[*tuple[Any, ...]]:
    start = query.boundaries[0]
    names, numbers = (*_KEY, "created"), await _firsts(connection, query)
    columns = (literal(numbers[at :: len(names)], ARRAY(BigInteger)) for at in range(len(names)))
    firsts = func.unnest(*columns).table_valued(*names).render_derived("firsts")
    held = firsts.join(holdings, and_(*(holdings.c[name] == firsts.c[name] for name in _KEY)))
    cuts = literal(list(query.boundaries), ARRAY(BigInteger))
    found = select(
        firsts.c.created,
        accounts.c.cluster.label("home"),
        accounts.c.namespace.label("space"),
        *holdings.c["job", "start_at"],
        func.width_bucket(holdings.c.start_at, cuts).label("period"),
        *(dimension(name).label(f"key{at}") for at, name in enumerate(query.by)),
    ).select_from(with_details(held))
    jobs = found.cte("jobs").prefix_with("MATERIALIZED")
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


async def _firsts(connection: Connection, query: UsageQuery) -> Sequence[int]:
    """Each PodGroup's first holding in the window, as one `_First` after another."""
    driver = await driver_of(connection)
    is_holder = and_(records.c.uid == holdings.c.holder, records.c.cluster == accounts.c.cluster)
    pod = select(postgresql.array([records.c.link, cast(records.c.until, Text)])).where(is_holder)
    statement = (
        select(*accounts.c["cluster", "namespace"], holdings.c.holder, pod.scalar_subquery())
        .add_columns(*holdings.c[_KEY])
        .select_from(holdings_of(query))
        .where(holdings.c.start_at >= query.boundaries[0], *conditions(query))
        .order_by(*_ORDER)
    )
    numbers, place = array("q"), None
    # By PodGroup, for one namespace at a time: each takes ten times the memory here.
    firsts: dict[str, tuple[Instant, str, _First]] = {}

    def pack() -> None:
        while firsts:
            numbers.extend(firsts.popitem()[1][-1])

    result = await connection.stream(statement.execution_options(yield_per=_HOLDINGS_AT_ONCE))
    async for batch in result.partitions():
        held = [_Held._make(row) for row in batch]
        for each, group in zip(held, await _groups_of(driver, held), strict=True):
            if place != each[:2]:
                place = each[:2]
                pack()
            if group:
                found = each.account, each.span, each.start, each.holder_hash, group.created
                own = each.start, each.holder, found
                firsts[group.uid] = min(own, firsts.get(group.uid, own))
    pack()
    return numbers


class _Held(NamedTuple):
    cluster: str
    namespace: str
    holder: str
    pod: list[str] | None
    """Its record's `link` and `until`, unless that is packed."""
    account: int
    span: int
    start: Instant
    holder_hash: int


class _Group(NamedTuple):
    until: Instant
    uid: str
    created: Instant


async def _groups_of(driver: Driver, batch: Sequence[_Held]) -> list[_Group | None]:
    """For each holding, the first PodGroup of the name that its pod gave to outlast its start."""
    pods: dict[RecordKey, tuple[str, Instant]] = {
        (each.cluster, each.holder): (each.pod[0], int(each.pod[1])) for each in batch if each.pod
    }
    missing = {(each.cluster, each.holder) for each in batch if not each.pod}
    async for found in packed_by_key(driver, missing):
        pods.update((pod.key, (pod.link, pod.until)) for pod, _ in found)
    spans: dict[_Name, Span] = {}
    bindings = []
    for cluster, namespace, holder, _, _, _, start, _ in batch:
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
