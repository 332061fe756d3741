"""Measuring usage: between any instants, by any dimensions, exactly.

Dimensions of the account are answered from the rollups, at a cost that does not grow with the
number of holdings. Job, pod and labels read the holdings that overlap the window.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
from cachetools import LRUCache
from sqlalchemy import (
    ARRAY,
    BigInteger,
    ColumnElement,
    FromClause,
    Grouping,
    Integer,
    Text,
    TextClause,
    any_,
    case,
    func,
    literal,
    literal_column,
    select,
    tuple_,
)

from queueledger.domain.accounting.end_reasons import EVICTIONS, IMPORTED, NO_POD, RUNNING
from queueledger.domain.accounting.holdings import (
    END_REASON_LABEL,
    NO_JOB,
    POD_LABEL_PREFIX,
    SPAN_CLASSES,
    UNKNOWN,
    USER_LABEL,
    Basis,
    Origin,
    TenantScope,
)
from queueledger.domain.accounting.rollups import ALL_QUEUES, cover, integrate
from queueledger.domain.errors import InputError
from queueledger.domain.instants import FOREVER, Instant
from queueledger.store.account_groups import AccountGroups, accounts_version, load_groups
from queueledger.store.database import Connection
from queueledger.store.expiry import current_expiry, require_detail, require_sums
from queueledger.store.holding_sums import Usage, holding_sums
from queueledger.store.invented_names import (
    NamespaceKey,
    Summing,
    is_summed,
    overfull_namespaces,
    summed_resources,
    summing_all_but,
    summing_for,
)
from queueledger.store.overlaps import all_overlapping, overlapping
from queueledger.store.result_size import (
    BATCH_ROWS,
    SMALL_ROWS,
    expect,
    expect_large,
    has_more_rows,
    too_many_holdings,
)
from queueledger.store.rollup_sums import step_sums, weighted_sums
from queueledger.store.tables import (
    ACCOUNT_FIELDS,
    HAS_JOB,
    WAS_EVICTED,
    accounts,
    among,
    holdings,
    label_sets,
    resource_sets,
    rows_of,
)

LABEL_PREFIX = "label:"
POD_LABEL = "pod-label:"
"""As a label, but where the pod and its Namespace both have it, the pod's value wins."""

MAX_FIGURES = 1_000_000
"""The most groups x resources x periods in one answer."""
MAX_HOLDINGS = 5_000_000
"""The most holdings in a window that is grouped or filtered by job, pod or label."""
MAX_PODS = 250_000
"""The most holdings in a window that is listed pod by pod."""

_OWNERS = {"tenant", "namespace", "namespace_uid", "queue"}
_recent_groups = LRUCache[object, AccountGroups](50_000, lambda each: len(each.members) + 1000)


class TooManyFiguresError(InputError):
    pass


@dataclass(frozen=True)
class UsageQuery:
    """Dimensions are those of `Account`, and the others that `dimension` knows."""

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
    named_resources: Collection[str] | None = None
    """If given, all other resources are summed, in every namespace."""

    def selects_queue(self, cluster: str, queue: str) -> bool:
        wanted = self.filters.get("queue")
        return wanted is None or queue in wanted or (cluster, queue) in self.subtrees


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


def dimension(name: str) -> ColumnElement[str]:
    if name in ACCOUNT_FIELDS:
        return accounts.c[name]
    if name.startswith(LABEL_PREFIX):
        return func.coalesce(label_sets.c.labels[name.removeprefix(LABEL_PREFIX)].astext, "")
    if name.startswith(POD_LABEL):
        key = name.removeprefix(POD_LABEL)
        own = label_sets.c.labels[POD_LABEL_PREFIX + key].astext
        return func.coalesce(own, dimension(LABEL_PREFIX + key))
    if name == "workload":
        return func.coalesce(holdings.c.workload, holdings.c.job)
    if name == "user":
        return func.coalesce(label_sets.c.labels[USER_LABEL].astext, UNKNOWN)
    if name == "end_reason":
        return _end_reason()
    return holdings.c[{"job": "job", "pod": "name"}[name]]


def _is_label(name: str) -> bool:
    """Whether the dimension follows from a holding's set of labels alone."""
    return name == "user" or name.startswith((LABEL_PREFIX, POD_LABEL))


def _end_reason() -> ColumnElement[str]:
    # A pod that was resized or moved has earlier holdings with an end, although it runs on.
    endless = holdings.alias()
    running = select(endless.c.holder).where(endless.c.end_at == literal_column(str(FOREVER)))
    return case(
        (accounts.c.basis != Basis.ALLOCATED, NO_POD),
        (accounts.c.origin == Origin.IMPORTED, IMPORTED),
        (holdings.c.end_at == FOREVER, RUNNING),
        (
            label_sets.c.labels.has_key(END_REASON_LABEL),
            label_sets.c.labels[END_REASON_LABEL].astext,
        ),
        (holdings.c.holder.in_(running), RUNNING),
        else_=UNKNOWN,
    )


def _account_keys(query: UsageQuery) -> tuple[list[ColumnElement[str]], list[int]]:
    """The columns to group by, each once, and which of them each of a figure's names is.

    A name that is always empty has the place -1.
    """
    plain = list(dict.fromkeys(query.by))
    keys, places = list(map(dimension, plain)), list(map(plain.index, query.by))
    for name, values in query.apart.items():
        places.append(len(keys) if any(values) else -1)
        if any(values):
            keys.append(case((_is_among(name, values), dimension(name)), else_=""))
    return keys, places


def _is_among(name: str, values: Collection[str]) -> ColumnElement[bool]:
    return among(dimension(name), values)


def _check_size(count: int) -> None:
    if count > MAX_FIGURES:
        raise TooManyFiguresError(
            f"the answer would have more than {MAX_FIGURES:,} figures; "
            "group by less, add a filter, or take a longer step"
        )


async def first_start(connection: Connection) -> Instant | None:
    """When the earliest holding began. Asked by span class, it is a few probes of an index."""
    if expiry := await current_expiry(connection):
        return expiry.first_start
    spans = rows_of("spans", ("span",), [(span,) for span in SPAN_CLASSES], BigInteger())
    first = select(func.min(holdings.c.start_at)).where(holdings.c.span == spans.c.span)
    found: Instant | None = await connection.scalar(
        select(func.min(first.scalar_subquery())).select_from(spans)
    )
    return found


async def has_holdings(connection: Connection, query: UsageQuery, more_than: int = 0) -> bool:
    found = (
        select(literal(1))
        # `all_overlapping` would locate every holding before it returned the first.
        .select_from(overlapping(query.boundaries[0], query.boundaries[-1]))
        .where(*conditions(query), *_partial_indexes(query))
    )
    return await has_more_rows(connection, found, more_than)


def holdings_of(query: UsageQuery) -> FromClause:
    """Those in the query's window. A statement must apply `conditions` too."""
    find = overlapping if _is_narrow(query) else all_overlapping
    return find(query.boundaries[0], query.boundaries[-1])


def _is_narrow(query: UsageQuery) -> bool:
    """Whether an index may lead to its holdings, without reading the others in its window."""
    is_limited = query.scopes is not None or query.accounts is not None
    return is_limited or bool(query.filters.keys() & _OWNERS or list(_partial_indexes(query)))


def most_holdings(query: UsageQuery) -> int:
    return MAX_PODS if "pod" in query.by else MAX_HOLDINGS


def _partial_indexes(query: UsageQuery) -> Iterator[TextClause]:
    """Lets a query for some jobs, or for lost work, read those holdings alone."""
    if NO_JOB not in query.filters.get("job", [NO_JOB]):
        yield HAS_JOB
    if set(query.filters.get("end_reason", [RUNNING])) <= set(EVICTIONS):
        yield WAS_EVICTED


async def check_holdings(
    connection: Connection, query: UsageQuery, most: int, *, count: bool = True
) -> None:
    """Refuse a query that would read more than `most` holdings. Counting stops there."""
    await require_detail(connection, query.boundaries[0])
    # Each holding may count in every period.
    few = min(most, SMALL_ROWS, MAX_FIGURES // (len(query.boundaries) - 1))
    if not await has_holdings(connection, query, few):
        return
    await expect_large()
    if count and await has_holdings(connection, query, most):
        raise too_many_holdings(most)


def conditions(query: UsageQuery) -> list[ColumnElement[bool]]:
    filters = {name: _is_among(name, values) for name, values in query.filters.items()}
    if query.subtrees:
        below = rows_of("below", ("cluster", "queue"), list(query.subtrees), Text())
        filters["queue"] |= tuple_(*accounts.c["cluster", "queue"]).in_(select(below))
    # Capacity is nobody's usage, so only a query that names its bases sees it.
    filters.setdefault("basis", _is_among("basis", list(Basis)))
    found = list(filters.values())
    if query.accounts is not None:
        found.append(accounts.c.id == any_(literal(list(query.accounts), ARRAY(Integer))))
    if query.scopes is not None:
        allowed = rows_of("allowed", TenantScope._fields, query.scopes, Text())
        found.append(tuple_(*accounts.c[TenantScope._fields]).in_(select(allowed)))
    return found


async def _summing(connection: Connection, query: UsageQuery) -> Summing | None:
    if query.named_resources is not None:
        return summing_all_but(query.named_resources)
    overfull = query.overfull
    if overfull is None:
        tenants = {scope.tenant for scope in query.scopes or ()} or query.filters.get("tenant")
        overfull = await overfull_namespaces(connection, query.filters.get("namespace"), tenants)
    return await summing_for(connection, overfull)


async def held_resources(
    connection: Connection, query: UsageQuery, account: ColumnElement[int] = holdings.c.account
) -> ColumnElement[Any]:
    """The column of holdings' resources, as an answer shows them."""
    resources = resource_sets.c.resources
    if summing := await _summing(connection, query):
        summed = is_summed(summing, account), summed_resources(summing, resources)
        return case(summed, else_=resources)
    return resources


async def _account_groups(connection: Connection, query: UsageQuery) -> AccountGroups:
    """Grouping all accounts takes a fifth of a month's query, and they seldom change."""
    if _is_narrow(query):
        return await load_groups(connection, *_account_keys(query), conditions(query))
    asked = query.by, query.filters, *query.apart.items()
    key = await accounts_version(connection), msgspec.json.encode(asked, order="deterministic")
    if (groups := _recent_groups.get(key)) is None:
        groups = await load_groups(connection, *_account_keys(query), conditions(query))
        if len(groups.names) <= SMALL_ROWS and len(groups.members) < 40_000:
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
    summing = await _summing(connection, query)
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
    if _is_narrow(query):
        wanted = [*conditions(query), *_partial_indexes(query)]
    else:  # The number of an account's group shows that it is wanted, which spares a join.
        others = query.filters.keys() - of_accounts.filters.keys()
        wanted = [keys[-1] >= 0, *(_is_among(name, query.filters[name]) for name in sorted(others))]
    keyed = (
        select(*(key.label(f"key{at}") for at, key in enumerate(keys)))
        .select_from(holdings_of(query))
        .where(*wanted)
    )
    is_by_labels = all(_is_label(name) for name in query.by if name not in ACCOUNT_FIELDS)
    labels = [at for _, at in places] if is_by_labels else []
    summing = await _summing(connection, query)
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
