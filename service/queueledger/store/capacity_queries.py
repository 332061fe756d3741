"""Measuring capacity: how much there was, and how much of it was allocated, idle or unavailable."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from queueledger.domain.accounting.facts import CapacityStartFact
from queueledger.domain.accounting.holdings import SPAN_CLASSES, Basis, CapacityBasis, Origin
from queueledger.domain.accounting.rollups import Tier
from queueledger.domain.instants import Instant
from queueledger.store.database import Connection, driver_of
from queueledger.store.expiry import detail_since, require_detail
from queueledger.store.invented_names import load_real_names
from queueledger.store.record_queries import records_of
from queueledger.store.rollup_rows import by_resource
from queueledger.store.usage_figures import TooManyFiguresError, figures
from queueledger.store.usage_queries import UsageQuery

MAX_CAPACITY_FIGURES = 100_000
"""The most clusters x node classes x resources x periods in one answer."""

_SUMMED = (
    Basis.ALLOCATED,
    CapacityBasis.CAPACITY,
    CapacityBasis.UNAVAILABLE,
    CapacityBasis.OVERCOMMITTED,
)

_SUPPLIED = f"""
SELECT ARRAY (
    SELECT DISTINCT resource FROM accounts, LATERAL (
        SELECT resource FROM {by_resource()} WHERE account = accounts.id
            AND tier = {Tier.YEAR_OF_ALL_QUEUES} AND (step <> 0 OR moment <> 0)
        OFFSET 0
    ) AS supplied
    WHERE cluster = $1 AND namespace = '' AND basis = '{CapacityBasis.CAPACITY}'
)
"""

# How far the pods that contend for a Node's resource exceed it together, second by second.
_EXCESS = f"""
WITH steps AS (
    SELECT node_class, basis, job AS node, key AS resource, (labels ->> key)::numeric AS supply,
        at, sum(sign * value::numeric) AS step
    FROM accounts, unnest(ARRAY{list(SPAN_CLASSES)}::int2[]) AS spans (class), LATERAL (
        SELECT job, start_at, end_at,
            (SELECT resources FROM resource_sets WHERE id = resource_set),
            (SELECT labels FROM label_sets WHERE id = label_set)
        FROM holdings WHERE account = accounts.id AND span = class
            AND start_at >= $2 - (1::int8 << 2 * class) AND start_at < $3 AND end_at > $2
        OFFSET 0
    ) AS held, jsonb_each(resources),
    LATERAL (VALUES (greatest(start_at, $2), 1), (least(end_at, $3), -1)) AS edges (at, sign)
    WHERE cluster = $1 AND namespace = ''
        AND basis IN ('{CapacityBasis.CONTENDED}', '{CapacityBasis.CONTENDED_UNAVAILABLE}')
    GROUP BY 1, 2, 3, 4, 5, 6
), levels AS (
    SELECT *, sum(step) OVER earlier - supply AS excess, lead(at) OVER earlier AS until
    FROM steps
    WINDOW earlier AS (PARTITION BY node_class, basis, node, resource, supply ORDER BY at)
)
SELECT node_class, basis, resource, period - 1,
    sum(excess * (least(until, ($4::int8[])[period + 1]) - greatest(at, $4[period])))::text
FROM levels, generate_series(width_bucket(at, $4), width_bucket(until - 1, $4)) AS period
WHERE excess > 0 GROUP BY 1, 2, 3, 4
"""


class CapacityFigure(NamedTuple):
    """In nano-unit-seconds: capacity + overcommitted = allocated + idle + unavailable."""

    cluster: str
    node_class: str
    resource: str
    period: int
    """From 0."""
    capacity: int
    allocated: int
    """What `usage` gives for the same time, without imported rows, which name no Node."""
    idle: int
    unavailable: int
    """What no pod held of the Nodes that were cordoned or not ready."""
    overcommitted: int
    """What pods held beyond what their Nodes supplied."""


async def capacity_since(
    connection: Connection, clusters: Sequence[str] | None = None
) -> dict[str, Instant]:
    """For each cluster that has recorded its capacity, when that began."""
    # Each partition has a copy. They come oldest first, so the last one stays.
    records = await records_of(connection, CapacityStartFact.kind)
    return {
        record.cluster: record.created
        for record in records
        if not clusters or record.cluster in clusters
    }


async def capacity_figures(
    connection: Connection,
    boundaries: Sequence[Instant],
    horizon: Instant,
    clusters: Sequence[str] | None = None,
) -> list[CapacityFigure]:
    """The figures between each pair of `boundaries`, sorted. Those that are all zero are left out.

    Time before a cluster's `capacity_since` counts for nothing, not even as allocated. `horizon`
    is roughly the ledger's watermark; it affects the speed, never the result.
    """
    found: list[CapacityFigure] = []
    for cluster, since in (await capacity_since(connection, clusters)).items():
        if len(boundaries) < 2 or since >= boundaries[-1]:
            continue
        known = [max(since, boundaries[0]), *(at for at in boundaries[1:] if at > since)]
        skipped = len(boundaries) - len(known)
        sums = await _sums(connection, cluster, known, horizon, MAX_CAPACITY_FIGURES - len(found))
        found += (
            CapacityFigure(cluster, node_class, resource, period + skipped, *_balanced(amounts))
            for (node_class, resource, period), amounts in sums.items()
        )
    return sorted(each for each in found if any(each[4:]))


async def _sums(
    connection: Connection, cluster: str, boundaries: Sequence[Instant], horizon: Instant, most: int
) -> dict[tuple[str, str, int], Counter[str]]:
    """By node class, resource and period, the amount on each basis."""
    sums: dict[tuple[str, str, int], Counter[str]] = defaultdict(Counter)
    origins = Origin.OBSERVED, Origin.ESTIMATED
    filters = {"cluster": [cluster], "basis": _SUMMED, "origin": origins}
    driver = await driver_of(connection)
    # Or the names that tenants invent would count toward the limit, and could stop a close.
    named = {*await load_real_names(connection), *await driver.fetchval(_SUPPLIED, cluster)}
    query = UsageQuery(boundaries, ("node_class", "basis"), filters, named_resources=named)
    async for batch in figures(connection, query, horizon):
        for (node_class, basis), resource, period, amount in batch:
            sums[node_class, resource, period][basis] += amount
        if len(sums) > most:
            raise TooManyFiguresError(
                f"the answer would have more than {MAX_CAPACITY_FIGURES:,} figures; "
                "take a longer step or a shorter window"
            )
    await _require_contention(connection, cluster, boundaries, horizon)
    excess = await driver.fetch(_EXCESS, cluster, boundaries[0], boundaries[-1], list(boundaries))
    for node_class, basis, resource, period, text in excess:
        amounts = sums[node_class, resource, period]
        amounts[CapacityBasis.OVERCOMMITTED] += int(text)
        if basis == CapacityBasis.CONTENDED_UNAVAILABLE:
            amounts[CapacityBasis.UNAVAILABLE] += int(text)
    return sums


async def _require_contention(
    connection: Connection, cluster: str, boundaries: Sequence[Instant], horizon: Instant
) -> None:
    """How far pods exceeded a Node together is no sum, so it expires with them."""
    start, end = boundaries[0], min(boundaries[-1], await detail_since(connection))
    bases = CapacityBasis.CONTENDED, CapacityBasis.CONTENDED_UNAVAILABLE
    query = UsageQuery([start, end], filters={"cluster": [cluster], "basis": bases})
    if start < end and any([batch async for batch in figures(connection, query, horizon)]):
        need = "the capacity of Nodes that pods could overcommit needs single pods"
        await require_detail(connection, start, need)


def _balanced(amounts: Counter[str]) -> tuple[int, int, int, int, int]:
    """Pods can also exceed a Node unforeseen, as when clocks disagree. No figure goes negative."""
    allocated, capacity, unavailable, overcommitted = (amounts[basis] for basis in _SUMMED)
    idle = capacity + overcommitted - allocated - unavailable
    overcommitted += max(-idle, 0) + max(-unavailable, 0)
    return capacity, allocated, max(idle, 0), max(unavailable, 0), overcommitted
