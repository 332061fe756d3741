"""Summing the steps in ranges of the rollups. Every query about usage spends its time here."""

from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from itertools import pairwise
from typing import Any, cast

from queueledger.domain.accounting.holdings import SPAN_CLASSES
from queueledger.domain.accounting.rollups import Range, Tier
from queueledger.domain.quantities import Resources
from queueledger.store.account_groups import AccountGroups
from queueledger.store.database import Connection, columns_of, driver_of
from queueledger.store.invented_names import Summing, summed_name, summed_name_sql
from queueledger.store.result_size import BATCH_ROWS, expect
from queueledger.store.rollup_rows import CPU, MEMORY, PARTS, ROWS_OF_SET

FEW_ACCOUNTS = 200
"""Up to this many accounts are looked up by index. With more, scanning by time is faster."""

_SUBTRACTED = 2
"""In a weighted sum, the slot of a range whose moments have the factor -1."""
# The planner cannot see how many rows the ranges hold. It would sort them all, and visit a page
# once for each of its rows.
_PLANNING = """
SET LOCAL enable_sort = {0}; SET LOCAL enable_indexscan = {0};
SET LOCAL plan_cache_mode = force_{1}_plan
"""
_USUAL_PLANNING = _PLANNING.format("DEFAULT", "custom")
_WANTED = "($8::int4[] IS NULL OR account = ANY ($8))"
_BUCKETS = f"""
SELECT account, resource, {", ".join(f"{part}_step, {part}_moment" for part in PARTS)}
FROM rollups WHERE tier = ranges.tier AND bucket >= first AND bucket < last AND {_WANTED}
    -- Before the first boundary only the level matters, and many buckets leave it unchanged.
    AND (slot > 0 OR {" OR ".join(f"{part}_step <> 0" for part in PARTS)})
"""


def _edge(column: str, sign: str, condition: str = "true") -> str:
    """The steps in the part of an hour that a boundary cuts off, as rows of the rollups.

    They are too few to be worth an index probe for each account and span.
    """
    sums = (f"{part} * count, {part} * times" for part in ("amount", CPU, MEMORY))
    return f"""
        SELECT account, resource, {", ".join(sums)} FROM (
            SELECT account, resource_set, {sign}count(*) AS count, {sign}sum({column}) AS times
            FROM holdings
            WHERE {column} >= first AND {column} < last AND {condition}
                AND (account + 0 = ANY ($8)) IS NOT false
            GROUP BY 1, 2
        ) AS alike, {ROWS_OF_SET} WHERE ranges.tier = {Tier.HOLDINGS}
    """


def _sum(column: str) -> str:
    return f"sum(CASE weight WHEN 1 THEN {column} ELSE {column} * weight END)"


def _weighted_sum(part: str) -> str:
    """Multiplying costs more than finding the row, so the usual factors are spared it."""
    level, moment = f"{part}_step * of_step", f"{part}_moment"
    return f"""sum(CASE
        WHEN slot = 0 THEN {level} WHEN slot = {_SUBTRACTED} THEN {level} - {moment}
        ELSE {level} + {moment} * of_moment
    END)::text"""


# The OFFSETs keep this a scan of one range at a time, whatever the statistics say.
_STEPS = f"""
LATERAL (
    SELECT *, (SELECT $6::text::int4[])[account - $7] AS number FROM (
        ({_BUCKETS} OFFSET 0)
        UNION ALL ({_edge("start_at", "+", f"span = ANY (ARRAY{list(SPAN_CLASSES)}::int2[])")})
        UNION ALL ({_edge("end_at", "-")})
    ) AS found OFFSET 0
) AS steps
"""
_NAME = summed_name_sql("$9", "$10")
_SUMS = f"""
SELECT number, name, slot, sum(step)::text, CASE slot WHEN 0 THEN 0 ELSE sum(moment) END::text
FROM (
    SELECT number, slot, {_NAME} AS name,
        {", ".join(f"{_sum(f'{p}_{c}')} AS {p}_{c}" for p in PARTS for c in ("step", "moment"))}
    FROM unnest($1::int4[], $2::int2[], $3::int8[], $4::int8[], $5::int4[])
        AS ranges (slot, tier, first, last, weight), {_STEPS}
    WHERE number >= 0 GROUP BY 1, 2, 3
) AS sums (number, slot, resource), LATERAL (VALUES
    (resource, resource_step, resource_moment),
    ($11::text, cpu_step, cpu_moment),
    ($12::text, memory_step, memory_moment)
) AS parts (name, step, moment)
WHERE step <> 0 OR moment <> 0 AND slot > 0
GROUP BY 1, 2, 3 HAVING sum(step) <> 0 OR sum(moment) <> 0 AND slot > 0 LIMIT $13
"""
_WEIGHTED = f"""
SELECT number, {_NAME}, {", ".join(map(_weighted_sum, PARTS))}
FROM unnest($1::int4[], $2::int2[], $3::int8[], $4::int8[], $5::numeric[], $11::numeric[])
    AS ranges (slot, tier, first, last, of_step, of_moment), {_STEPS}
WHERE number >= 0 GROUP BY 1, 2
"""


def _accounts(groups: AccountGroups, summing: Summing | None) -> tuple[object, ...]:
    """The parameters $6 to $10."""
    few = list(groups.members) if len(groups.members) <= FEW_ACCOUNTS else None
    summed = (summing.accounts, summing.real_object) if summing else (None, None)
    return groups.numbers_text, groups.below, few, *summed


async def weighted_sums(
    connection: Connection,
    ranges: Sequence[Range],
    factors: Sequence[tuple[int, int]],
    groups: AccountGroups,
    summing: Summing | None,
) -> AsyncIterator[list[tuple[int, Resources]]]:
    """Each group, with its resources' sums of the steps and of step x time, by each slot's factors.

    They come in batches, in order. A sum can be zero.
    """
    if not (merged := _merged(ranges, factors)):
        return
    *where, of_moment = columns_of(merged)
    arguments = *where, *_accounts(groups, summing), of_moment
    cpu, memory = summed_name(summing, CPU), summed_name(summing, MEMORY)
    found: list[tuple[int, Resources]] = []
    sums: Resources = {}
    last = -1
    rows, by_time = len(groups.names), len(groups.members) > FEW_ACCOUNTS
    async for batch in _batches(connection, _WEIGHTED, arguments, rows, by_time):
        for number, name, amount, of_cpu, of_memory in batch:
            if number != last:
                found.append((last := number, sums := {}))
            sums[cpu] = sums.get(cpu, 0) + int(of_cpu)
            sums[memory] = sums.get(memory, 0) + int(of_memory)
            sums[name] = sums.get(name, 0) + int(amount)
        # The last group may go on in the next batch.
        if len(batch) == BATCH_ROWS:
            yield found[:-1]
            del found[:-1]
    yield found


def _merged(ranges: Sequence[Range], factors: Sequence[tuple[int, int]]) -> list[tuple[int, ...]]:
    """Ranges that do not overlap, with their factors, so that no bucket is read twice.

    Each begins with a slot, which is 0 if its moments do not count.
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
            slot = {0: 0, -1: _SUBTRACTED}.get(of_moment, 1)
            merged.append((slot, tier, start, end, of_step, of_moment))
    return merged


async def step_sums(
    connection: Connection,
    ranges: Sequence[Range],
    groups: AccountGroups,
    limit: int,
    summing: Summing | None,
) -> AsyncIterator[Sequence[Sequence[Any]]]:
    """Group, resource and slot, with the sum of the steps and of step x time, both as text.

    They come in batches, in order of group and resource.
    """
    names = summed_name(summing, CPU), summed_name(summing, MEMORY)
    arguments = *columns_of(ranges), *_accounts(groups, summing), *names, limit
    async for batch in _batches(connection, _SUMS, arguments):
        yield batch


async def _batches(
    connection: Connection,
    query: str,
    arguments: Sequence[object],
    likely_rows: int = BATCH_ROWS,
    by_time: bool = False,
) -> AsyncIterator[Sequence[Sequence[Any]]]:
    driver = await driver_of(connection)
    is_short = likely_rows < BATCH_ROWS // 4
    # A scan by time has the same plan for any ranges, and planning is a tenth of a short sum.
    await driver.execute(_PLANNING.format("off", "generic" if is_short and by_time else "custom"))
    ordered = f"SELECT * FROM ({query}) AS sums ORDER BY 1, 2"
    if is_short:  # A cursor costs more for each row.
        whole = await driver.fetch(f"{ordered} LIMIT {BATCH_ROWS}", *arguments)
        if len(whole) < BATCH_ROWS:
            await driver.execute(_USUAL_PLANNING)
            yield cast(Sequence[Sequence[Any]], whole)
            return
    # Unlike a cursor that is fetched from, this one is closed at its end.
    rows = aiter(driver.cursor(ordered, *arguments, prefetch=BATCH_ROWS))
    first = await anext(rows, None)
    await driver.execute(_USUAL_PLANNING)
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
