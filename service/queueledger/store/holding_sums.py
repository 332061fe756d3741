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
from queueledger.store.tables import holdings, label_sets, resource_sets

Usage = list[tuple[str, int, int]]
"""In order: a resource, a period from 0, and the nano-unit-seconds used, which are not zero."""

_decode = msgspec.json.Decoder(Resources).decode
_SET, _SUMS, _TOTAL = -3, -2, -1
_KEPT_AMOUNTS = 10_000


async def holding_sums(
    connection: Connection,
    keyed: Select[*tuple[Any, ...]],
    labels: Sequence[int],
    boundaries: Sequence[Instant],
    most: int,
    summing: Summing | None,
) -> AsyncIterator[Iterable[tuple[tuple[Any, ...], Usage]]]:
    """Each group's key and usage, in order. `keyed` selects the key of each holding that counts.

    `labels` are the places of the keys that follow from the set of labels alone.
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

    statement = _statement(keyed, labels, boundaries, most, summing)
    async for batch in batches(connection, statement):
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
    labels: Sequence[int],
    boundaries: Sequence[Instant],
    most: int,
    summing: Summing | None,
) -> Select[*tuple[Any, ...]]:
    """Rows of the key, a set of resources, its sums, and the count of all holdings."""
    keys = list(keyed.selected_columns)
    own: ColumnElement[int] = holdings.c.resource_set
    if summing:
        # A negative id stands for the set with its invented names summed.
        own = case((is_summed(summing, holdings.c.account), -own), else_=own)
    start = func.greatest(holdings.c.start_at, literal(boundaries[0], BigInteger))
    end = func.least(holdings.c.end_at, literal(boundaries[-1], BigInteger))
    # Holdings are summed by their set first, so that a label is not looked up for each of them.
    ids = (holdings.c.label_set if at in labels else key for at, key in enumerate(keys))
    chosen = (each.label(f"column{at}") for at, each in enumerate((*ids, own, start, end)))
    held = keyed.with_only_columns(*chosen).limit(most + 1).subquery()
    *alike, first, last = _columns_of(held)
    amounts = [last - first]
    if len(boundaries) > 2:
        # As in the rollups, so that a holding costs the same however many periods it spans.
        starts = literal(list(boundaries[:-1]), ARRAY(BigInteger))
        alike += (cast(func.width_bucket(at, starts), BigInteger) for at in (first, last))
        amounts = [first, last]
    sums = select(*alike, *map(_sum, amounts), func.count()).group_by(*alike).subquery()
    if labels:
        columns = [keys[at] if at in labels else each for at, each in enumerate(_columns_of(sums))]
        alike, amounts = columns[: len(alike)], columns[len(alike) :]
        labelled = sums.outerjoin(label_sets, label_sets.c.id == sums.c[labels[0]])
        again = select(*alike, *map(_sum, amounts)).select_from(labelled)
        sums = again.group_by(*alike).subquery()
    columns = _columns_of(sums)
    keys, (own, *figures, count) = columns[: len(keys)], columns[len(keys) :]
    figure = array([*figures, count]) if len(boundaries) > 2 else figures[0]
    return select(*keys, own, figure, cast(func.sum(count).over(), BigInteger)).order_by(*keys)


def _columns_of(rows: Subquery) -> list[ColumnElement[Any]]:
    return list(rows.c)


def _sum(column: ColumnElement[int]) -> ColumnElement[int]:
    return cast(func.sum(column), BigInteger)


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
        first, last, starts, ends, count = row[_SUMS]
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
