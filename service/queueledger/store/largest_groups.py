"""Which of very many jobs or pods can be among the largest, so that only those need pricing."""

from collections.abc import Mapping
from typing import NamedTuple

from sqlalchemy import ColumnElement, Float, cast, func, literal, select, type_coerce
from sqlalchemy.dialects.postgresql import JSONB

from queueledger.store.database import Connection
from queueledger.store.tables import holdings, resource_sets
from queueledger.store.usage_queries import (
    UsageQuery,
    conditions,
    dimension,
    held_resources,
    holdings_of,
    most_holdings,
)

_MAX_CANDIDATES = 5000
_MAX_RESOURCES = 50
_FLOAT_ERROR = 1e-6


class Range(NamedTuple):
    """The least and the most that one nano-unit-second of a resource adds to a group's size."""

    low: float
    high: float


class Candidates(NamedTuple):
    names: list[str]
    """Values of the query's last dimension."""
    groups: int
    """How many there are in all."""


async def candidates(
    connection: Connection, query: UsageQuery, count: int, ranges: Mapping[str, Range], margin: int
) -> Candidates | None:
    """Every group that may come within `margin` of the `count` largest, in a query of one period.

    None if that narrows nothing down, or if the query is too large to answer.
    """
    if not 0 < len(ranges) <= _MAX_RESOURCES:
        return None
    (start, end), most = query.boundaries, most_holdings(query)
    keys = [dimension(name).label(f"key{at}") for at, name in enumerate(query.by)]
    seconds = func.least(holdings.c.end_at, end) - func.greatest(holdings.c.start_at, start)
    kinds = holdings.c["account", "resource_set"]
    each = (
        select(*keys, *kinds, seconds.label("seconds"))
        .select_from(holdings_of(query))
        .where(*conditions(query))
        .limit(most + 1)
        .subquery()
    )
    # A job's pods hold the same resources, so their seconds are summed before any is read.
    *alike, _ = each.c
    held = (
        select(
            *alike,
            cast(func.sum(each.c.seconds), Float).label("seconds"),
            func.count().label("holdings"),
        )
        .group_by(*alike)
        .cte()
    )
    resources = type_coerce(await held_resources(connection, query, held.c.account), JSONB)
    used = {
        name: func.coalesce(func.sum(cast(resources[name], Float) * held.c.seconds), 0)
        for name in ranges
    }

    def size(bound: str) -> ColumnElement[float]:
        terms = (used[name] * literal(getattr(ranges[name], bound), Float) for name in ranges)
        return sum(terms, literal(0.0, Float)).label(bound)

    names = [held.c[key.name] for key in keys]
    groups = (
        select(names[-1].label("name"), size("low"), size("high"))
        .join_from(held, resource_sets, resource_sets.c.id == held.c.resource_set)
        .where(resource_sets.c.resources != {})
        .group_by(*names)
        .cte()
    )
    floor = select(groups.c.low).order_by(groups.c.low.desc()).offset(count - 1).limit(1)
    totals = select(func.count()).select_from(groups), select(func.sum(held.c.holdings))
    statement = (
        select(
            groups.c.name,
            *(total.correlate(None).scalar_subquery() for total in totals),
        )
        .where(
            groups.c.high * (1 + _FLOAT_ERROR) + margin >= floor.correlate(None).scalar_subquery()
        )
        .limit(_MAX_CANDIDATES + 1)
    )
    rows = (await connection.execute(statement)).all()
    if not 0 < len(rows) <= _MAX_CANDIDATES:
        return None
    _, group_count, holding_count = rows[0]
    if group_count == len(rows) or holding_count > most:
        return None
    return Candidates(sorted({row[0] for row in rows}), group_count)
