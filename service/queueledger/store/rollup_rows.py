"""The rows of the rollups, and adding to them.

A row has the sums of one resource. Nearly every holding has CPU and memory, so those two have
columns in the GPU's row instead of rows of their own. That leaves a third as many rows to write,
index and read.
"""

from collections.abc import Iterable, Mapping

import msgspec

from queueledger.domain.accounting.holdings import Account
from queueledger.domain.accounting.rollups import Steps, Tier
from queueledger.store.database import Driver, array_literal, columns_of
from queueledger.store.holding_sets import ids_of

SHARED_ROW = "nvidia.com/gpu"
"""The `resource` of the row that has CPU and memory, whether or not any GPU is held."""
CPU, MEMORY = "cpu", "memory"
PARTS = ("resource", CPU, MEMORY)
"""Each has two columns, such as `cpu_step` and `cpu_moment`."""

ROWS_OF_SET = f"""LATERAL (
    SELECT parts.* FROM resource_sets, LATERAL (
        SELECT '{SHARED_ROW}' COLLATE "C", coalesce(resources -> '{SHARED_ROW}', '0')::numeric,
            coalesce(resources -> '{CPU}', '0')::numeric,
            coalesce(resources -> '{MEMORY}', '0')::numeric
        UNION ALL
        SELECT key, value::numeric, 0, 0
        FROM jsonb_each(resources - ARRAY['{SHARED_ROW}', '{CPU}', '{MEMORY}'])
    ) AS parts WHERE id = resource_set OFFSET 0
) AS of_set (resource, amount, {CPU}, {MEMORY})"""
"""A FROM item with the amounts of a holding's `resource_set`, divided into such rows."""

_SUMS = [f"{part}_{which}" for part in PARTS for which in ("step", "moment")]
_COLUMNS = ", ".join(_SUMS)
_SUMMED = ", ".join(f"sum({column})" for column in _SUMS)
# In subqueries, or the planner would parse each one too, to learn its length.
_ARRAYS = ", ".join(
    f"(SELECT ${number}::text::{kind}[])"
    for number, kind in enumerate(["int4", "int4", "int8", *["numeric"] * len(_SUMS)], 2)
)

_GIVEN = f"""
SELECT resource COLLATE "C", own, shared, bucket, {_COLUMNS}
FROM unnest($1::text[], {_ARRAYS})
    AS given (resource, own, shared, bucket, {_COLUMNS})
"""
_INSERT = f"INSERT INTO rollups AS old (tier, bucket, account, resource, {_COLUMNS})"
_OR_ADD = "ON CONFLICT (tier, bucket, account, resource) DO UPDATE SET " + ", ".join(
    f"{column} = old.{column} + excluded.{column}" for column in _SUMS
)

# Each tier is summed from the one before, which has far fewer rows than the hours.
_ADD_HOURS = f"""
WITH hourly AS MATERIALIZED ({_GIVEN}),
daily (day, own, shared, resource, {_COLUMNS}) AS MATERIALIZED (
    SELECT bucket - bucket % 86400, own, shared, resource, {_SUMMED} FROM hourly GROUP BY 1, 2, 3, 4
), monthly (month, own, shared, resource, {_COLUMNS}) AS (
    SELECT date_trunc('month', to_timestamp(day)), own, shared, resource, {_SUMMED}
    FROM daily GROUP BY 1, 2, 3, 4
)
{_INSERT}
(SELECT {Tier.HOUR}, bucket, own, resource, {_COLUMNS} FROM hourly ORDER BY bucket, own)
UNION ALL (SELECT {Tier.DAY}, day, own, resource, {_COLUMNS} FROM daily ORDER BY day, own)
UNION ALL (
    SELECT tier, date_part('epoch', bucket)::int8, account, resource, {_SUMMED}
    FROM monthly, LATERAL (VALUES
        ({Tier.MONTH}, month, own),
        ({Tier.YEAR}, date_trunc('year', month), own),
        ({Tier.MONTH_OF_ALL_QUEUES}, month, shared),
        ({Tier.YEAR_OF_ALL_QUEUES}, date_trunc('year', month), shared)
    ) AS tiers (tier, bucket, account)
    GROUP BY 1, 2, 3, 4 ORDER BY 1, 2, 3
)
{_OR_ADD}
"""
_ADD_EDGES = f"""
{_INSERT} SELECT {Tier.HOLDINGS}, bucket, own, resource, {_COLUMNS} FROM ({_GIVEN}) AS edges
{_OR_ADD}
"""

_NONE = (0, 0)
_COMMON = {SHARED_ROW, CPU, MEMORY}


def by_resource(rows: str = "rollups") -> str:
    """A FROM item like `rows`, with a `step` and a `moment` for each `resource`. Many are zero."""
    return f"""(
        SELECT tier, bucket, account, parts.* FROM {rows}, LATERAL (VALUES
            (resource, resource_step, resource_moment),
            ('{CPU}', cpu_step, cpu_moment),
            ('{MEMORY}', memory_step, memory_moment)
        ) AS parts (resource, step, moment)
    ) AS by_resource"""


def with_all_queues(accounts: Iterable[Account]) -> set[Account]:
    """These, and the accounts that sum all queues of their namespaces."""
    return {each for account in accounts for each in (account, _of_all_queues(account))}


async def add_steps(driver: Driver, steps: Steps, ids: Mapping[Account, int] | None = None) -> None:
    """Add hourly sums to every tier. `ids` has those of the accounts, `with_all_queues`."""
    await _add(driver, _ADD_HOURS, steps, ids)


async def add_edge_steps(driver: Driver, steps: Steps) -> None:
    """Add sums for parts of an hour, which stand for holdings that have expired."""
    await _add(driver, _ADD_EDGES, steps)


def _of_all_queues(account: Account) -> Account:
    return msgspec.structs.replace(account, queue="")


async def _add(
    driver: Driver, statement: str, steps: Steps, ids: Mapping[Account, int] | None = None
) -> None:
    if ids is None:
        ids, _, _ = await ids_of(driver, with_all_queues(steps.buckets), (), ())
    rows = []
    for account, buckets in steps.buckets.items():
        own, shared = ids[account], ids[_of_all_queues(account)]
        for bucket, sums in buckets.items():
            get = sums.get
            common = get(SHARED_ROW, _NONE) + get(CPU, _NONE) + get(MEMORY, _NONE)
            if any(common):
                rows.append((SHARED_ROW, own, shared, bucket, *common))
            if not sums.keys() <= _COMMON:
                rows += (
                    (name, own, shared, bucket, *pair, *_NONE, *_NONE)
                    for name, pair in sums.items()
                    if name not in _COMMON and any(pair)
                )
    if rows:
        names, *numbers = columns_of(rows)
        await driver.execute(statement, names, *map(array_literal, numbers))
