"""Summing the steps in ranges of the rollups. Every query about usage spends its time here."""

from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, cast

from queueledger.domain.accounting.holdings import SPAN_CLASSES
from queueledger.domain.accounting.rollups import Range, Tier
from queueledger.store.database import Connection, columns_of, driver_of
from queueledger.store.invented_names import Summing, summed_name_sql
from queueledger.store.result_size import BATCH_ROWS, expect

FEW_ACCOUNTS = 200
"""Up to this many accounts are looked up by index. With more, scanning by time is faster."""

_NUMBER = "($6::int4[])[account - $7]"
_WANTED = "($8::int4[] IS NULL OR account = ANY ($8))"
_ANY_SPAN = f"span = ANY (ARRAY{list(SPAN_CLASSES)}::int2[])"
_BUCKETS = f"""
FROM rollups WHERE tier = ranges.tier AND bucket >= first AND bucket < last AND {_WANTED}
"""


def _edge(column: str, sign: str, condition: str = "true") -> str:
    """The steps in the part of an hour that a boundary cuts off.

    They are too few to be worth an index probe for each account and span.
    """
    return f"""
        SELECT account, key COLLATE "C", {sign}value::numeric, {sign}value::numeric * {column}
        FROM holdings, jsonb_each((SELECT resources FROM resource_sets WHERE id = resource_set))
        WHERE ranges.tier = {Tier.HOLDINGS} AND {column} >= first AND {column} < last
            AND {condition} AND {_NUMBER} >= 0
    """


def _sum(column: str) -> str:
    return f"sum(CASE weight WHEN 1 THEN {column} ELSE {column} * weight END)"


# Before the first boundary only the level matters, and many buckets leave it unchanged. Each
# OFFSET keeps its part a scan of one range, whatever the statistics say.
_STEPS = f"""
LATERAL (
    (SELECT account, resource, step, moment {_BUCKETS} AND slot > 0 OFFSET 0)
    UNION ALL (SELECT account, resource, step, NULL {_BUCKETS} AND slot = 0 AND step <> 0 OFFSET 0)
    UNION ALL ({_edge("start_at", "+", _ANY_SPAN)} OFFSET 0)
    UNION ALL ({_edge("end_at", "-")} OFFSET 0)
) AS steps
WHERE {_NUMBER} >= 0
"""
_SUMS = f"""
SELECT {_NUMBER}, {summed_name_sql("$10", "$11")}, slot,
    {_sum("step")}::text, coalesce({_sum("moment")}, 0)::text
FROM unnest($1::int4[], $2::int2[], $3::int8[], $4::int8[], $5::int4[])
    AS ranges (slot, tier, first, last, weight), {_STEPS}
GROUP BY 1, 2, 3 HAVING {_sum("step")} <> 0 OR {_sum("moment")} <> 0 LIMIT $9
"""
_WEIGHTED_SUM = "sum(step * of_step + coalesce(moment * of_moment, 0))"
_WEIGHTED = f"""
SELECT {_NUMBER}, {summed_name_sql("$10", "$11")}, {_WEIGHTED_SUM}::text
FROM unnest($1::int4[], $2::int2[], $3::int8[], $4::int8[], $5::numeric[], $9::numeric[])
    AS ranges (slot, tier, first, last, of_step, of_moment), {_STEPS}
GROUP BY 1, 2 HAVING {_WEIGHTED_SUM} <> 0 LIMIT $12
"""


def _accounts(groups: Mapping[int, int]) -> tuple[list[int], int, list[int] | None]:
    """The parameters of `_NUMBER` and `_WANTED`."""
    below = min(groups) - 1
    numbers = [groups.get(account, -1) for account in range(below + 1, max(groups) + 1)]
    return numbers, below, list(groups) if len(groups) <= FEW_ACCOUNTS else None


async def weighted_sums(
    connection: Connection,
    ranges: Sequence[Range],
    factors: Sequence[tuple[int, int]],
    groups: Mapping[int, int],
    summing: Summing | None,
    limit: int | None = None,
) -> AsyncIterator[list[tuple[int, str, int]]]:
    """Group and resource, with the sum of its steps and of step x time, by each slot's factors.

    They come in batches, in order, without those that are zero.
    """
    if not (merged := _merged(ranges, factors)):
        return
    *where, of_step, of_moment = columns_of(merged)
    arguments = *where, of_step, *_accounts(groups), of_moment, *(summing or (None, None)), limit
    async for batch in _batches(connection, _WEIGHTED, arguments):
        yield [(number, name, int(text)) for number, name, text in batch]


def _merged(ranges: Sequence[Range], factors: Sequence[tuple[int, int]]) -> list[tuple[int, ...]]:
    """Ranges that do not overlap, with their factors, so that no bucket is read twice.

    Each begins with a slot of 0 if its moments do not count.
    """
    changes: dict[tuple[Tier, int], list[int]] = defaultdict(lambda: [0, 0])
    for slot, tier, start, end, weight in ranges:
        for at, sign in (start, weight), (end, -weight):
            changes[tier, at][0] += sign * factors[slot][0]
            changes[tier, at][1] += sign * factors[slot][1]
    merged: list[tuple[int, ...]] = []
    of_step = of_moment = 0
    for (tier, start), (_, end) in pairwise(sorted(changes)):
        of_step += changes[tier, start][0]
        of_moment += changes[tier, start][1]
        if of_step or of_moment:
            merged.append((1 if of_moment else 0, tier, start, end, of_step, of_moment))
    return merged


async def step_sums(
    connection: Connection,
    ranges: Sequence[Range],
    groups: Mapping[int, int],
    limit: int,
    summing: Summing | None,
) -> AsyncIterator[Sequence[Sequence[Any]]]:
    """Group, resource and slot, with the sum of the steps and of step x time, both as text.

    They come in batches, in order of group and resource. `groups` gives each wanted account the
    number of its group.
    """
    arguments = *columns_of(ranges), *_accounts(groups), limit, *(summing or (None, None))
    async for batch in _batches(connection, _SUMS, arguments):
        yield batch


async def _batches(
    connection: Connection, query: str, arguments: Sequence[object]
) -> AsyncIterator[Sequence[Sequence[Any]]]:
    driver = await driver_of(connection)
    # The planner cannot see how many rows the ranges hold, and would sort them all.
    await driver.execute("SET LOCAL enable_sort = off")
    ordered = f"SELECT * FROM ({query}) AS sums ORDER BY 1, 2"
    # Unlike a cursor that is fetched from, this one is closed at its end.
    rows = aiter(driver.cursor(ordered, *arguments, prefetch=BATCH_ROWS))
    first = await anext(rows, None)
    await driver.execute("SET LOCAL enable_sort = DEFAULT")
    if first is None:
        return
    batch, count = [first], 0
    async for row in rows:
        if len(batch) == BATCH_ROWS:
            await expect(rows=(count := count + BATCH_ROWS))
            yield cast(Sequence[Sequence[Any]], batch)
            batch = []
        batch.append(row)
    yield cast(Sequence[Sequence[Any]], batch)
