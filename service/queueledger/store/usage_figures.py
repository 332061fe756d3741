"""Measuring usage: between any instants, by any dimensions, exactly.

Dimensions of the account are answered from the rollups, at a cost that does not grow with the
number of holdings. Job, pod and labels read the holdings that overlap the window.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec
from cachetools import LRUCache
from sqlalchemy import (
    ARRAY,
    ColumnElement,
    Grouping,
    Integer,
    TextClause,
    case,
    literal,
    select,
)

from queueledger.domain.accounting.rollups import ALL_QUEUES, cover, integrate
from queueledger.domain.errors import InputError
from queueledger.domain.instants import Instant
from queueledger.store.account_groups import AccountGroups, accounts_version, load_groups
from queueledger.store.database import Connection
from queueledger.store.expiry import require_sums
from queueledger.store.holding_sums import Usage, holding_sums
from queueledger.store.result_size import (
    BATCH_ROWS,
    SMALL_ROWS,
    expect,
)
from queueledger.store.rollup_sums import step_sums, weighted_sums
from queueledger.store.tables import (
    ACCOUNT_FIELDS,
    holdings,
)
from queueledger.store.usage_queries import (
    LABEL_PREFIX,
    MAX_FIGURES,
    POD_LABEL,
    UsageQuery,
    check_holdings,
    conditions,
    dimension,
    holdings_of,
    is_among,
    is_narrow,
    most_holdings,
    partial_indexes,
    summing_of,
)

_KEPT_ACCOUNTS = 50_000
_GROUPING_SIZE = 1000
"""What a grouping counts for beside its accounts, so that few are kept however small they are."""
_recent_groups = LRUCache[object, AccountGroups](
    _KEPT_ACCOUNTS, lambda groups: len(groups.members) + _GROUPING_SIZE
)


class TooManyFiguresError(InputError):
    pass


Figure = tuple[tuple[str, ...], str, int, int]
"""The values of `by` and `apart`, a resource, a period from 0, and the nano-unit-seconds used."""
Group = tuple[tuple[str, ...], Usage]
"""Figures that have the same names. The next group may have those names too."""


async def figures(
    connection: Connection, query: UsageQuery, horizon: Instant
) -> AsyncIterator[list[Figure]]:
    """The figures that are not zero, sorted, in batches.

    `horizon` is roughly the ledger's watermark. It affects the speed, never the result.
    """
    async for batch in grouped_figures(connection, query, horizon):
        yield [(names, *each) for names, usage in batch for each in usage]


async def grouped_figures(
    connection: Connection, query: UsageQuery, horizon: Instant
) -> AsyncIterator[list[Group]]:
    """As `figures`, for a reader that has work to do for each group."""
    if len(query.boundaries) < 2:
        return
    if all(name in ACCOUNT_FIELDS for name in (*query.by, *query.filters)):
        await require_sums(connection, query.boundaries)
        found = _from_rollups(connection, query, horizon)
    else:
        found = _from_holdings(connection, query)
    async for batch in found:
        yield batch


def _is_label(name: str) -> bool:
    """Whether the dimension follows from a holding's set of labels alone."""
    return name == "user" or name.startswith((LABEL_PREFIX, POD_LABEL))


def _account_keys(query: UsageQuery) -> tuple[list[ColumnElement[str]], list[int]]:
    """The columns to group by, each once, and which of them each of a figure's names is.

    A name that is always empty has the place -1.
    """
    plain = list(dict.fromkeys(query.by))
    keys, places = list(map(dimension, plain)), list(map(plain.index, query.by))
    for name, values in query.apart.items():
        places.append(len(keys) if any(values) else -1)
        if any(values):
            keys.append(case((is_among(name, values), dimension(name)), else_=""))
    return keys, places


def _check_size(count: int) -> None:
    if count > MAX_FIGURES:
        raise TooManyFiguresError(
            f"the answer would have more than {MAX_FIGURES:,} figures; "
            "group by less, add a filter, or take a longer step"
        )


async def _account_groups(connection: Connection, query: UsageQuery) -> AccountGroups:
    """Grouping all accounts takes a fifth of a month's query, and they seldom change."""
    if is_narrow(query):
        return await load_groups(connection, *_account_keys(query), conditions(query))
    asked = query.by, query.filters, *query.apart.items()
    key = await accounts_version(connection), msgspec.json.encode(asked, order="deterministic")
    if (groups := _recent_groups.get(key)) is None:
        groups = await load_groups(connection, *_account_keys(query), conditions(query))
        # A larger one must be loaded again, which tells the caller that the work is large.
        if len(groups.names) <= SMALL_ROWS:
            with suppress(ValueError):  # It has more accounts than are kept.
                _recent_groups[key] = groups
    return groups


async def _from_rollups(
    connection: Connection, query: UsageQuery, horizon: Instant
) -> AsyncIterator[list[Group]]:
    groups = await _account_groups(connection, query)
    if not groups.members:
        return
    names, periods = groups.names, len(query.boundaries) - 1
    await expect(rows=len(names) * periods)
    if periods > 1 and len(names) * periods * 10 > MAX_FIGURES:
        # The window as a whole is quick to measure, and tells how large the answer would be.
        whole = replace(query, boundaries=[query.boundaries[0], query.boundaries[-1]])
        found = figures(connection, whole, horizon)
        _check_size(sum([len(batch) async for batch in found]) * periods)
    ranges = cover(query.boundaries, horizon)
    by_queue = "queue" in (*query.by, *query.filters) or any(query.apart.get("queue", ()))
    if not by_queue and query.accounts is None:
        ranges = [each._replace(tier=ALL_QUEUES.get(each.tier, each.tier)) for each in ranges]
    summing = await summing_of(connection, query)
    count = 0
    if periods == 1:
        # PostgreSQL can then do what `integrate` does, and reads each bucket once.
        start, end = query.boundaries
        factors = (end - start, 0), (end, -1)
        async for batch in weighted_sums(connection, ranges, factors, groups, summing):
            used = [
                (names[number], usage)
                for number, own in batch
                if (usage := [(name, 0, own[name]) for name in sorted(own) if own[name]])
            ]
            _check_size(count := count + sum([len(usage) for _, usage in used]))
            yield used
        return
    sums = step_sums(connection, ranges, groups, MAX_FIGURES + 1, summing)
    ready: list[Group] = []
    async for series in _series(sums):
        for (number, resource), slots in series.items():
            _check_size(count := count + periods)
            amounts = enumerate(integrate(query.boundaries, slots))
            if usage := [(resource, period, amount) for period, amount in amounts if amount]:
                ready.append((names[number], usage))
            if len(ready) * periods >= BATCH_ROWS:
                yield ready
                ready = []
    yield ready


async def _series(
    sums: AsyncIterator[Sequence[Sequence[Any]]],
) -> AsyncIterator[dict[tuple[int, str], dict[int, tuple[int, int]]]]:
    """The sums of each slot, by group and resource. No series is split between two batches."""
    series: dict[tuple[int, str], dict[int, tuple[int, int]]] = defaultdict(dict)
    rows = 0
    async for batch in sums:
        _check_size(rows := rows + len(batch))
        for number, resource, slot, step, moment in batch:
            series[number, resource][slot] = int(step), int(moment)
        unfinished = series.popitem()
        yield series
        series = defaultdict(dict, [unfinished])
    yield series


async def _from_holdings(connection: Connection, query: UsageQuery) -> AsyncIterator[list[Group]]:
    most, periods = most_holdings(query), len(query.boundaries) - 1
    # The sums count the holdings as they go.
    await check_holdings(connection, query, most, count=False)
    of_accounts = replace(
        query,
        by=[name for name in query.by if name in ACCOUNT_FIELDS],
        filters={name: each for name, each in query.filters.items() if name in ACCOUNT_FIELDS},
    )
    groups = await _account_groups(connection, of_accounts)
    if not groups.members:
        return
    keys, places = _numbered_keys(query.by, groups)
    wanted: list[ColumnElement[bool] | TextClause]
    if is_narrow(query):
        wanted = [*conditions(query), *partial_indexes(query)]
    else:  # The number of an account's group shows that it is wanted, which spares a join.
        others = query.filters.keys() - of_accounts.filters.keys()
        wanted = [keys[-1] >= 0, *(is_among(name, query.filters[name]) for name in sorted(others))]
    keyed = (
        select(*(key.label(f"key{at}") for at, key in enumerate(keys)))
        .select_from(holdings_of(query))
        .where(*wanted)
    )
    is_by_labels = all(_is_label(name) for name in query.by if name not in ACCOUNT_FIELDS)
    labels = [at for _, at in places] if is_by_labels else []
    summing = await summing_of(connection, query)
    ready: list[Group] = []
    size = yielded = 0
    async for batch in holding_sums(connection, keyed, labels, query.boundaries, most, summing):
        for key, usage in batch:
            group = groups.names[key[-1]]
            for place, at in places:
                group = (*group[:place], key[at], *group[place:])
            size += len(usage) if periods == 1 else len({each[0] for each in usage}) * periods
            if usage:
                ready.append((group, usage))
            if size - yielded >= BATCH_ROWS:
                _check_size(yielded := size)
                yield ready
                ready = []
    _check_size(size)
    yield ready


def _numbered_keys(
    by: Sequence[str], groups: AccountGroups
) -> tuple[list[ColumnElement[Any]], list[tuple[int, int]]]:
    """Keys that sort as `by` does, with numbers in place of the accounts' dimensions.

    The last is the number of the account's group, or -1. The second list has each other dimension's
    place in `by`, and its place among the keys.
    """
    names, below, numbers = groups.names, groups.below, groups.numbers

    def of_account(values: list[int]) -> ColumnElement[int]:
        return Grouping(literal(values, ARRAY(Integer)))[holdings.c.account - below]

    keys: list[ColumnElement[Any]] = []
    places: list[tuple[int, int]] = []
    for place, name in enumerate(by):
        if name in ACCOUNT_FIELDS:
            continue
        if place and by[place - 1] in ACCOUNT_FIELDS:
            firsts: dict[tuple[str, ...], int] = {}
            width = place - len(places)
            ranks = [firsts.setdefault(each[:width], at) for at, each in enumerate(names)]
            keys.append(of_account([ranks[number] for number in numbers]))
        places.append((place, len(keys)))
        # Labels come out of JSON in the database's collation; Python's order is "C".
        keys.append(dimension(name).collate("C"))
    return [*keys, of_account(numbers)], places
