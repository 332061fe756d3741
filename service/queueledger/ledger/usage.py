"""Measuring usage: between any instants, by any dimensions, exactly.

Dimensions of the account are answered from the rollups, at a cost that does not grow with the
number of holdings. Job, pod and labels read the holdings that overlap the window.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import (
    ARRAY,
    BigInteger,
    ColumnElement,
    FromClause,
    Grouping,
    Integer,
    Numeric,
    Select,
    Text,
    and_,
    any_,
    case,
    cast,
    func,
    literal,
    literal_column,
    null,
    select,
    true,
    tuple_,
    union_all,
)
from sqlalchemy.ext.asyncio import AsyncConnection
from sqlalchemy.types import TypeEngine

from queueledger.domain.errors import InputError
from queueledger.domain.holdings import SPAN_CLASSES, Tenure
from queueledger.domain.instants import Instant
from queueledger.domain.steps import Range, Tier, cover, integrate
from queueledger.ledger.tables import ACCOUNT_FIELDS, accounts, holdings, rollups

LABEL_PREFIX = "label:"

MAX_FIGURES = 2_000_000
"""Groups x resources x periods in one answer."""
MAX_HOLDINGS = 5_000_000
"""In a window that is grouped or filtered by job, pod or label."""
MAX_PODS = 250_000
"""Holdings in a window that is listed pod by pod."""

_FEW_ACCOUNTS = 200


@dataclass(frozen=True)
class Question:
    """Dimensions are those of `Account`, and `job`, `pod` and `label:<key>`."""

    boundaries: Sequence[Instant]
    """Increasing; usage is measured between each pair."""
    by: Sequence[str] = ()
    filters: Mapping[str, Sequence[str]] = field(default_factory=dict)
    tenures: Sequence[Tenure] | None = None
    """All that the caller may see; None for everything."""
    apart: Mapping[str, Collection[str]] = field(default_factory=dict)
    """Further dimensions of the account to group by, where all but these values count as ""."""


Usage = dict[tuple[str, ...], dict[str, list[int]]]
"""By the values of `by` and `apart`, then resource: nano-unit-seconds in each period."""


async def measure(connection: AsyncConnection, question: Question, horizon: Instant) -> Usage:
    """`horizon` is about the ledger's present. It only guides the plan."""
    if len(question.boundaries) < 2:
        return {}
    if all(name in ACCOUNT_FIELDS for name in (*question.by, *question.filters)):
        return await _from_rollups(connection, question, horizon)
    return await _from_holdings(connection, question)


def dimension(name: str) -> ColumnElement[str]:
    if name in ACCOUNT_FIELDS:
        return accounts.c[name]
    if name.startswith(LABEL_PREFIX):
        return func.coalesce(holdings.c.labels[name.removeprefix(LABEL_PREFIX)].astext, "")
    return holdings.c[{"job": "job", "pod": "name"}[name]]


def _keys(question: Question) -> list[ColumnElement[str]]:
    return [
        *map(dimension, question.by),
        *(
            case((_is_among(name, values), dimension(name)), else_="")
            for name, values in question.apart.items()
        ),
    ]


def _is_among(name: str, values: Collection[str]) -> ColumnElement[bool]:
    return dimension(name) == any_(literal(list(values), ARRAY(Text)))


def _first(count: int) -> list[ColumnElement[Any]]:
    """Columns by position, since PostgreSQL cannot tell that two bound parameters are equal."""
    return [literal_column(str(number + 1)) for number in range(count)]


def _check_size(figures: int) -> None:
    if figures > MAX_FIGURES:
        raise InputError(
            f"the answer would have more than {MAX_FIGURES:,} figures; "
            "group by less, add a filter, or take a longer step"
        )


async def check_holdings(connection: AsyncConnection, question: Question, most: int) -> None:
    """Refuse before the work is done. Counting stops at the limit."""
    found = (
        select(literal(1))
        .select_from(overlapping(question.boundaries[0], question.boundaries[-1]))
        .where(*conditions(question))
        .offset(most)
        .limit(1)
    )
    if await connection.scalar(found):
        raise InputError(
            f"that would read more than {most:,} holdings; take a shorter window, "
            "or filter by tenant, namespace or queue"
        )


def conditions(question: Question) -> list[ColumnElement[bool]]:
    found = [_is_among(name, values) for name, values in question.filters.items()]
    if question.tenures is not None:
        allowed = rows_of("allowed", Tenure._fields, question.tenures, Text())
        found.append(tuple_(*accounts.c[Tenure._fields]).in_(select(allowed)))
    return found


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


def _amounts(resources: ColumnElement[Any]) -> tuple[FromClause, ColumnElement[Any]]:
    entries = func.jsonb_each(resources).table_valued("key", "value").lateral()
    return entries, cast(entries.c.value, Numeric)


async def _from_rollups(connection: AsyncConnection, question: Question, horizon: Instant) -> Usage:
    # Groups are numbered first, so that the many rows of the rollups are summed by a small key.
    keys = _keys(question)
    query = select(*keys, func.array_agg(accounts.c.id)).where(*conditions(question))
    groups = (await connection.execute(query.group_by(*_first(len(keys))))).all()
    members = [(id, number) for number, group in enumerate(groups) for id in group[-1] or ()]
    if not members:
        return {}
    rows = (await connection.execute(_sums(cover(question.boundaries, horizon), members))).all()
    _check_size(len(rows))
    sums: dict[tuple[int, str], dict[int, tuple[int, int]]] = defaultdict(dict)
    for number, resource, slot, step, moment in rows:
        sums[number, resource][slot] = int(step), int(moment)
    _check_size(len(sums) * (len(question.boundaries) - 1))
    usage: Usage = defaultdict(dict)
    names = [group[:-1] for group in groups]
    for (number, resource), slots in sums.items():
        if any(amounts := integrate(question.boundaries, slots)):
            usage[names[number]][resource] = amounts
    return dict(usage)


def _sums(ranges: list[Range], members: list[tuple[int, int]]) -> Select[*tuple[Any, ...]]:
    """By group, resource and slot: the sum of the steps, and of step x time."""
    # A few accounts are best read one by one, and many by time.
    few = [id for id, _ in members] if len(members) <= _FEW_ACCOUNTS else None
    edges = [part for part in ranges if part.tier is Tier.HOLDINGS]
    buckets = [part for part in ranges if part.tier is not Tier.HOLDINGS]
    steps = union_all(
        _bucket_steps([part for part in buckets if part.slot], few, with_moments=True),
        _bucket_steps([part for part in buckets if not part.slot], few, with_moments=False),
        *_edge_steps(edges, few),
    ).subquery()
    groups = rows_of("groups", ("account", "number"), members, Integer())
    place = groups.c.number, steps.c.resource, steps.c.slot, steps.c.weight
    sums = (
        select(*place, *(func.sum(steps.c[name]).label(name) for name in ("step", "moment")))
        .join_from(steps, groups, groups.c.account == steps.c.account)
        .group_by(*place)
        .subquery()
    )
    weighted = (func.sum(sums.c[name] * sums.c.weight) for name in ("step", "moment"))
    return (
        select(
            *(sums.c.number, sums.c.resource, sums.c.slot),
            *(cast(func.coalesce(total, 0), Text) for total in weighted),
        )
        .group_by(*_first(3))
        .limit(MAX_FIGURES + 1)
    )


def _per_range(ranges: FromClause, sums: Select[Any, *tuple[Any, ...]]) -> Select[*tuple[Any, ...]]:
    """Run `sums` once for each range. The OFFSET stops the planner from merging them."""
    part = sums.correlate(ranges).offset(literal_column("0")).lateral()
    return select(ranges.c.slot, ranges.c.weight, part).join_from(ranges, part, true())


def _among(account: ColumnElement[int], few: Sequence[int] | None) -> ColumnElement[bool]:
    return true() if few is None else account == any_(literal(few, ARRAY(accounts.c.id.type)))


def _bucket_steps(
    parts: list[Range], few: Sequence[int] | None, *, with_moments: bool
) -> Select[*tuple[Any, ...]]:
    """Before the first boundary only the level matters, and many buckets leave it unchanged."""
    ranges = rows_of("ranges", Range._fields, parts, BigInteger())
    moment = rollups.c.moment if with_moments else cast(null(), Numeric).label("moment")
    sums = select(rollups.c.account, rollups.c.resource, rollups.c.step, moment).where(
        true() if with_moments else rollups.c.step != literal_column("0"),
        rollups.c.tier == ranges.c.tier,
        rollups.c.bucket >= ranges.c.start,
        rollups.c.bucket < ranges.c.end,
        _among(rollups.c.account, few),
    )
    return _per_range(ranges, sums)


def _edge_steps(parts: list[Range], few: Sequence[int] | None) -> list[Select[*tuple[Any, ...]]]:
    """The steps in the parts of an hour that a boundary cuts off."""
    selects = []
    for at, sign in ((holdings.c.start_at, 1), (holdings.c.end_at, -1)) if parts else ():
        ranges = rows_of("ranges", Range._fields, parts, BigInteger())
        entries, amount = _amounts(holdings.c.resources)
        sums = (
            select(
                holdings.c.account,
                entries.c.key.collate("C").label("resource"),
                (amount * sign).label("step"),
                (amount * (at * sign)).label("moment"),
            )
            .join_from(holdings, entries, true())
            .where(at >= ranges.c.start, at < ranges.c.end, _among(holdings.c.account, few))
        )
        if sign > 0:
            classes = literal(list(SPAN_CLASSES), ARRAY(holdings.c.span.type))
            sums = sums.where(holdings.c.span == any_(classes))
        selects.append(_per_range(ranges, sums))
    return selects


async def _from_holdings(connection: AsyncConnection, question: Question) -> Usage:
    await check_holdings(connection, question, MAX_PODS if "pod" in question.by else MAX_HOLDINGS)
    count = len(question.boundaries) - 1
    cuts = literal(list(question.boundaries), ARRAY(BigInteger))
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
    entries, amount = _amounts(holdings.c.resources)
    keys = [*_keys(question), entries.c.key, periods.c.number]
    query = (
        select(*keys, cast(func.sum(amount * seconds), Text))
        .select_from(
            overlapping(question.boundaries[0], question.boundaries[-1])
            .join(periods, true())
            .join(entries, true())
        )
        .where(*conditions(question))
        .group_by(*_first(len(keys)))
        .limit(MAX_FIGURES + 1)
    )
    usage: Usage = defaultdict(dict)
    figures = 0
    for *key, resource, number, amount_seconds in await connection.execute(query):
        group = usage[tuple(key)]
        if resource not in group:
            _check_size(figures := figures + count)
            group[resource] = [0] * count
        group[resource][number - 1] = int(amount_seconds)
    return dict(usage)
