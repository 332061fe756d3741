"""A question about usage, as conditions and columns on the accounts and the holdings."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import (
    ARRAY,
    BigInteger,
    ColumnElement,
    FromClause,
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
from queueledger.domain.instants import FOREVER, Instant
from queueledger.store.database import Connection
from queueledger.store.expiry import current_expiry, require_detail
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
    SMALL_ROWS,
    expect_large,
    has_more_rows,
    too_many_holdings,
)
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


def is_among(name: str, values: Collection[str]) -> ColumnElement[bool]:
    return among(dimension(name), values)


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
        .where(*conditions(query), *partial_indexes(query))
    )
    return await has_more_rows(connection, found, more_than)


def holdings_of(query: UsageQuery) -> FromClause:
    """Those in the query's window. A statement must apply `conditions` too."""
    find = overlapping if is_narrow(query) else all_overlapping
    return find(query.boundaries[0], query.boundaries[-1])


def is_narrow(query: UsageQuery) -> bool:
    """Whether an index may lead to its holdings, without reading the others in its window."""
    is_limited = query.scopes is not None or query.accounts is not None
    return is_limited or bool(query.filters.keys() & _OWNERS or list(partial_indexes(query)))


def most_holdings(query: UsageQuery) -> int:
    return MAX_PODS if "pod" in query.by else MAX_HOLDINGS


def partial_indexes(query: UsageQuery) -> Iterator[TextClause]:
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
    filters = {name: is_among(name, values) for name, values in query.filters.items()}
    if query.subtrees:
        below = rows_of("below", ("cluster", "queue"), list(query.subtrees), Text())
        filters["queue"] |= tuple_(*accounts.c["cluster", "queue"]).in_(select(below))
    # Capacity is nobody's usage, so only a query that names its bases sees it.
    filters.setdefault("basis", is_among("basis", list(Basis)))
    found = list(filters.values())
    if query.accounts is not None:
        found.append(accounts.c.id == any_(literal(list(query.accounts), ARRAY(Integer))))
    if query.scopes is not None:
        allowed = rows_of("allowed", TenantScope._fields, query.scopes, Text())
        found.append(tuple_(*accounts.c[TenantScope._fields]).in_(select(allowed)))
    return found


async def summing_of(connection: Connection, query: UsageQuery) -> Summing | None:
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
    if summing := await summing_of(connection, query):
        summed = is_summed(summing, account), summed_resources(summing, resources)
        return case(summed, else_=resources)
    return resources
