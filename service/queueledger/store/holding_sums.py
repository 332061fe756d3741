"""Summing holdings by group, for the questions that the rollups cannot answer.

PostgreSQL adds up the seconds of each set of resources, which are small integers under a small key.
The few sums are multiplied by the resources here.
"""

from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

import msgspec
from sqlalchemy import (
    ARRAY,
    BigInteger,
    ColumnElement,
    Select,
    Subquery,
    Text,
    case,
    cast,
    func,
    literal,
    select,
)
from sqlalchemy.dialects.postgresql import array

from queueledger.domain.accounting.rollups import integrate
from queueledger.domain.instants import Instant
from queueledger.domain.quantities import Resources
from queueledger.store.database import Connection
from queueledger.store.invented_names import Summing, is_summed, summed_resources
from queueledger.store.result_size import batches, too_many_holdings
from queueledger.store.tables import holdings, resource_sets

Usage = list[tuple[str, int, int]]
"""In order: a resource, a period from 0, and the nano-unit-seconds used, which are not zero."""

_decode = msgspec.json.Decoder(Resources).decode
_SET, _SUMS, _TOTAL = -3, -2, -1
_KEPT_AMOUNTS = 10_000


async def holding_sums(
    connection: Connection,
    keyed: Select[*tuple[Any, ...]],
    boundaries: Sequence[Instant],
    most: int,
    summing: Summing | None,
) -> AsyncIterator[Iterable[tuple[tuple[Any, ...], Usage]]]:
    """Each group's key and usage, in order. `keyed` selects the key of each holding that counts.

    Each batch must be read before the next. It refuses to read more than `most` holdings.
    """
    key_of = itemgetter(slice(len(keyed.selected_columns)))
    add, finish = (_add_seconds, _whole) if len(boundaries) == 2 else (_add_steps, _by_period)
    key: tuple[Any, ...] = ()
    sums: dict[str, Any] = {}
    sets: dict[int, Resources] = {}

    def finished(batch: Sequence[Sequence[Any]]) -> Iterator[tuple[tuple[Any, ...], Usage]]:
        nonlocal key, sums
        for found, rows in groupby(batch, key_of):
            if found != key:
                if key:
                    yield key, finish(boundaries, sums)
                key, sums = found, {}
            add(sums, rows, sets)

    async for batch in batches(connection, _statement(keyed, boundaries, most, summing)):
        if batch[0][_TOTAL] > most:
            raise too_many_holdings(most)
        if sum(map(len, sets.values())) > _KEPT_AMOUNTS:
            sets.clear()
        if missing := set(map(itemgetter(_SET), batch)).difference(sets):
            sets |= await _resource_sets(connection, missing, summing)
        yield finished(batch)
    if key:
        yield [(key, finish(boundaries, sums))]


def _statement(
    keyed: Select[*tuple[Any, ...]],
    boundaries: Sequence[Instant],
    most: int,
    summing: Summing | None,
) -> Select[*tuple[Any, ...]]:
    """Rows of the key, a set of resources, its sums, and the count of all holdings."""
    width = len(keyed.selected_columns)
    own: ColumnElement[int] = holdings.c.resource_set
    if summing:
        # A negative id stands for the set with its invented names summed.
        own = case((is_summed(summing, holdings.c.account), -own), else_=own)
    start = func.greatest(holdings.c.start_at, literal(boundaries[0], BigInteger))
    end = func.least(holdings.c.end_at, literal(boundaries[-1], BigInteger))
    held = keyed.add_columns(own.label("own"), start.label("first"), end.label("last"))
    summed = _seconds if len(boundaries) == 2 else _steps
    sums = summed(held.limit(most + 1).subquery(), width, boundaries).subquery()
    *columns, count = sums.c
    return select(*columns, cast(func.sum(count).over(), BigInteger)).order_by(*columns[:width])


def _seconds(held: Subquery, width: int, _: Sequence[Instant]) -> Select[*tuple[Any, ...]]:
    alike = list(held.c)[: width + 1]
    seconds = cast(func.sum(held.c.last - held.c.first), BigInteger)
    return select(*alike, seconds, func.count()).group_by(*alike)


def _steps(held: Subquery, width: int, boundaries: Sequence[Instant]) -> Select[*tuple[Any, ...]]:
    """As in the rollups, so that a holding costs the same however many periods it spans."""
    alike = list(held.c)[: width + 1]
    starts = literal(list(boundaries[:-1]), ARRAY(BigInteger))
    slots = [cast(func.width_bucket(at, starts), BigInteger) for at in (held.c.first, held.c.last)]
    sums = func.count(), *(cast(func.sum(at), BigInteger) for at in (held.c.first, held.c.last))
    return select(*alike, array([*slots, *sums]), func.count()).group_by(*alike, *slots)


def _add_seconds(
    sums: dict[str, int], rows: Iterable[Sequence[Any]], sets: dict[int, Resources]
) -> None:
    for row in rows:
        seconds = row[_SUMS]
        for resource, amount in sets[row[_SET]].items():
            sums[resource] = sums.get(resource, 0) + amount * seconds


def _whole(_: Sequence[Instant], sums: dict[str, int]) -> Usage:
    return [(resource, 0, amount) for resource, amount in sorted(sums.items()) if amount]


def _add_steps(
    sums: dict[str, dict[int, tuple[int, int]]],
    rows: Iterable[Sequence[Any]],
    sets: dict[int, Resources],
) -> None:
    for row in rows:
        first, last, count, starts, ends = row[_SUMS]
        for resource, amount in sets[row[_SET]].items():
            slots = sums.setdefault(resource, {})
            step, moment = slots.get(first, (0, 0))
            slots[first] = step + amount * count, moment + amount * starts
            step, moment = slots.get(last, (0, 0))
            slots[last] = step - amount * count, moment - amount * ends


def _by_period(boundaries: Sequence[Instant], sums: dict[str, dict[int, tuple[int, int]]]) -> Usage:
    return [
        (resource, period, amount)
        for resource in sorted(sums)
        for period, amount in enumerate(integrate(boundaries, sums[resource]))
        if amount
    ]


async def _resource_sets(
    connection: Connection, ids: Collection[int], summing: Summing | None
) -> dict[int, Resources]:
    id = func.unnest(literal(list(ids), ARRAY(BigInteger))).column_valued("wanted")
    resources: ColumnElement[Any] = resource_sets.c.resources
    if summing:
        resources = case((id < 0, summed_resources(summing, resources)), else_=resources)
    found = select(cast(resources, Text)).where(resource_sets.c.id == func.abs(id))
    rows = await connection.execute(
        select(id, found.correlate_except(resource_sets).scalar_subquery())
    )
    return {id: _decode(text or "{}") for id, text in rows}
