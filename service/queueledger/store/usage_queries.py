"""Measuring usage: between any instants, by any dimensions, exactly.

Dimensions of the account are answered from the rollups, at a cost that does not grow with the
number of holdings. Job, pod and labels read the holdings that overlap the window.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sqlalchemy import (
    ARRAY,
    BigInteger,
    ColumnElement,
    FromClause,
    Grouping,
    Integer,
    Numeric,
    Text,
    and_,
    any_,
    case,
    cast,
    func,
    literal,
    literal_column,
    select,
    true,
    tuple_,
)
from sqlalchemy.types import NullType, TypeEngine

from queueledger.domain.accounting.holdings import POD_LABEL_PREFIX, SPAN_CLASSES, TenantScope
from queueledger.domain.accounting.rollups import ALL_QUEUES, cover, integrate
from queueledger.domain.errors import InputError
from queueledger.domain.instants import Instant
from queueledger.store.database import Connection
from queueledger.store.invented_names import (
    NamespaceKey,
    Summing,
    overfull_namespaces,
    summed_resources,
    summing_for,
)
from queueledger.store.rollup_sums import step_sums
from queueledger.store.tables import ACCOUNT_FIELDS, accounts, among, holdings

LABEL_PREFIX = "label:"
POD_LABEL = "pod-label:"
"""As a label, but where the pod and its Namespace both have it, the pod's value wins."""

MAX_FIGURES = 1_000_000
"""The most groups x resources x periods in one answer."""
MAX_HOLDINGS = 5_000_000
"""The most holdings in a window that is grouped or filtered by job, pod or label."""
MAX_PODS = 250_000
"""The most holdings in a window that is listed pod by pod."""


class TooManyFiguresError(InputError):
    pass


@dataclass(frozen=True)
class UsageQuery:
    """Dimensions are those of `Account`, `workload`, `job`, `pod` and labels."""

    boundaries: Sequence[Instant]
    """Increasing; usage is measured between each pair."""
    by: Sequence[str] = ()
    filters: Mapping[str, Sequence[str]] = field(default_factory=dict)
    scopes: Sequence[TenantScope] | None = None
    """All that the caller may see; None for everything."""
    apart: Mapping[str, Collection[str]] = field(default_factory=dict)
    """Further dimensions of the account to group by, where all but these values count as ""."""
    subtrees: Collection[tuple[str, str]] = ()
    """Further queues that pass the `queue` filter, each in one cluster only: (cluster, queue)."""
    accounts: Sequence[int] | None = None
    """Only the accounts with these ids, each of which has a queue."""
    overfull: Sequence[NamespaceKey] | None = None
    """The namespaces whose invented resources are summed. By default, those that have too many."""

    def selects_queue(self, cluster: str, queue: str) -> bool:
        wanted = self.filters.get("queue")
        return wanted is None or queue in wanted or (cluster, queue) in self.subtrees


Usage = dict[tuple[str, ...], dict[str, list[int]]]
"""By the values of `by` and `apart`, then resource: nano-unit-seconds in each period."""


async def measure(connection: Connection, query: UsageQuery, horizon: Instant) -> Usage:
    """`horizon` is roughly the ledger's watermark. It affects the speed, never the result."""
    if len(query.boundaries) < 2:
        return {}
    if all(name in ACCOUNT_FIELDS for name in (*query.by, *query.filters)):
        return await _from_rollups(connection, query, horizon)
    return await _from_holdings(connection, query)


def dimension(name: str) -> ColumnElement[str]:
    if name in ACCOUNT_FIELDS:
        return accounts.c[name]
    if name.startswith(LABEL_PREFIX):
        return func.coalesce(holdings.c.labels[name.removeprefix(LABEL_PREFIX)].astext, "")
    if name.startswith(POD_LABEL):
        key = name.removeprefix(POD_LABEL)
        own = holdings.c.labels[POD_LABEL_PREFIX + key].astext
        return func.coalesce(own, dimension(LABEL_PREFIX + key))
    if name == "workload":
        return func.coalesce(holdings.c.workload, holdings.c.job)
    return holdings.c[{"job": "job", "pod": "name"}[name]]


def _keys(query: UsageQuery) -> list[ColumnElement[str]]:
    return [
        *map(dimension, query.by),
        *(
            case((_is_among(name, values), dimension(name)), else_="")
            for name, values in query.apart.items()
        ),
    ]


def _is_among(name: str, values: Collection[str]) -> ColumnElement[bool]:
    return among(dimension(name), values)


def _first(count: int) -> list[ColumnElement[Any]]:
    """Columns by position, since PostgreSQL cannot tell that two bound parameters are equal."""
    return [literal_column(str(number + 1)) for number in range(count)]


def _check_size(figures: int) -> None:
    if figures > MAX_FIGURES:
        raise TooManyFiguresError(
            f"the answer would have more than {MAX_FIGURES:,} figures; "
            "group by less, add a filter, or take a longer step"
        )


async def check_holdings(connection: Connection, query: UsageQuery, most: int) -> None:
    """Refuse a query that would read more than `most` holdings. Counting stops there."""
    found = (
        select(literal(1))
        .select_from(overlapping(query.boundaries[0], query.boundaries[-1]))
        .where(*conditions(query))
        .offset(most)
        .limit(1)
    )
    if await connection.scalar(found):
        raise InputError(
            f"that would read more than {most:,} holdings; take a shorter window, "
            "or filter by tenant, namespace or queue"
        )


def conditions(query: UsageQuery) -> list[ColumnElement[bool]]:
    filters = {name: _is_among(name, values) for name, values in query.filters.items()}
    if query.subtrees:
        below = rows_of("below", ("cluster", "queue"), list(query.subtrees), Text())
        filters["queue"] |= tuple_(*accounts.c["cluster", "queue"]).in_(select(below))
    found = list(filters.values())
    if query.accounts is not None:
        found.append(accounts.c.id == any_(literal(list(query.accounts), ARRAY(Integer))))
    if query.scopes is not None:
        allowed = rows_of("allowed", TenantScope._fields, query.scopes, Text())
        found.append(tuple_(*accounts.c[TenantScope._fields]).in_(select(allowed)))
    return found


async def _summing(connection: Connection, query: UsageQuery) -> Summing | None:
    overfull = query.overfull
    if overfull is None:
        tenants = {scope.tenant for scope in query.scopes or ()} or query.filters.get("tenant")
        overfull = await overfull_namespaces(connection, query.filters.get("namespace"), tenants)
    return await summing_for(connection, overfull)


async def held_resources(connection: Connection, query: UsageQuery) -> ColumnElement[Any]:
    """The column of holdings' resources, as an answer shows them."""
    if summing := await _summing(connection, query):
        return summed_resources(summing, holdings.c.account, holdings.c.resources)
    return holdings.c.resources


def rows_of(
    name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]], kind: TypeEngine[Any]
) -> FromClause:
    """Rows as a table, sent as one array a column so that there is no limit on their number."""
    arrays = (literal([row[at] for row in rows], ARRAY(kind)) for at in range(len(columns)))
    return func.unnest(*arrays).table_valued(*columns).render_derived(name)


def overlapping(start: Instant, end: Instant) -> FromClause:
    """The holdings that overlap [start, end), joined to their accounts."""
    reach = [(span, max(start - 4**span, 0)) for span in SPAN_CLASSES]
    spans = rows_of("spans", ("span", "earliest"), reach, BigInteger())
    return spans.join(
        holdings,
        and_(
            holdings.c.span == spans.c.span,
            holdings.c.start_at >= spans.c.earliest,
            holdings.c.start_at < end,
            holdings.c.end_at > start,
        ),
    ).join(accounts, accounts.c.id == holdings.c.account)


async def _from_rollups(connection: Connection, query: UsageQuery, horizon: Instant) -> Usage:
    # Groups are numbered first, so that the many rows of the rollups are summed by a small key.
    keys = _keys(query)
    statement = select(*keys, func.array_agg(accounts.c.id, type_=NullType())).where(
        *conditions(query)
    )
    groups = (await connection.execute(statement.group_by(*_first(len(keys))))).all()
    members: dict[Any, int] = {
        id: number for number, group in enumerate(groups) for id in group[-1] or ()
    }
    if not members:
        return {}
    periods = len(query.boundaries) - 1
    if periods > 1 and len(groups) * periods * 10 > MAX_FIGURES:
        # The window as a whole is quick to measure, and tells how large the answer would be.
        whole = replace(query, boundaries=[query.boundaries[0], query.boundaries[-1]])
        found = await _from_rollups(connection, whole, horizon)
        _check_size(sum(map(len, found.values())) * periods)
    ranges = cover(query.boundaries, horizon)
    by_queue = "queue" in (*query.by, *query.filters) or any(query.apart.get("queue", ()))
    if not by_queue and query.accounts is None:
        ranges = [each._replace(tier=ALL_QUEUES.get(each.tier, each.tier)) for each in ranges]
    rows = await step_sums(
        connection, ranges, members, MAX_FIGURES + 1, await _summing(connection, query)
    )
    _check_size(len(rows))
    sums: dict[tuple[int, str], dict[int, tuple[int, int]]] = defaultdict(dict)
    for number, resource, slot, step, moment in rows:
        sums[number, resource][slot] = int(step), int(moment)
    _check_size(len(sums) * periods)
    usage: Usage = defaultdict(dict)
    names = [group[:-1] for group in groups]
    for (number, resource), slots in sums.items():
        if any(amounts := integrate(query.boundaries, slots)):
            usage[names[number]][resource] = amounts
    return dict(usage)


async def _from_holdings(connection: Connection, query: UsageQuery) -> Usage:
    await check_holdings(connection, query, MAX_PODS if "pod" in query.by else MAX_HOLDINGS)
    count = len(query.boundaries) - 1
    cuts = literal(list(query.boundaries), ARRAY(BigInteger))
    periods = (
        func.generate_series(
            func.greatest(func.width_bucket(holdings.c.start_at, cuts), 1),
            func.least(func.width_bucket(holdings.c.end_at - 1, cuts), count),
        )
        .table_valued("number")
        .render_derived("periods")
        .lateral()
    )
    edges = Grouping(cast(cuts, ARRAY(BigInteger)))
    seconds = func.least(holdings.c.end_at, edges[periods.c.number + 1]) - func.greatest(
        holdings.c.start_at, edges[periods.c.number]
    )
    # Most pods request the same resources, so their seconds are summed before any resource is read.
    keys = [key.label(f"key{at}") for at, key in enumerate([*_keys(query), periods.c.number])]
    resources = (await held_resources(connection, query)).label("resources")
    alike = (
        select(*keys, resources, func.sum(seconds).label("seconds"))
        .select_from(overlapping(query.boundaries[0], query.boundaries[-1]).join(periods, true()))
        .where(*conditions(query))
        .group_by(*_first(len(keys) + 1))
        .subquery()
    )
    entries = func.jsonb_each(alike.c.resources).table_valued("key", "value").lateral()
    total = func.sum(cast(entries.c.value, Numeric) * alike.c.seconds)
    statement = (
        select(*(alike.c[key.name] for key in keys), entries.c.key, cast(total, Text))
        .join_from(alike, entries, true())
        .group_by(*_first(len(keys) + 1))
        .limit(MAX_FIGURES + 1)
    )
    usage: Usage = defaultdict(dict)
    figures = 0
    for *key, number, resource, amount_seconds in await connection.execute(statement):
        group = usage[tuple(key)]
        if resource not in group:
            _check_size(figures := figures + count)
            group[resource] = [0] * count
        group[resource][number - 1] = int(amount_seconds)
    return dict(usage)
