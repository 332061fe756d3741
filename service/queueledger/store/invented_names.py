"""Reading a ledger in which an earlier version recorded invented resource names without limit.

What was recorded stays as it is. Queries sum those names as `(other)`, as the collector does now.
That changes no cost, since only a rate for `"*"` can apply to them.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import (
    ARRAY,
    ColumnElement,
    Integer,
    Numeric,
    Text,
    any_,
    case,
    cast,
    func,
    literal,
    literal_column,
    select,
    true,
    type_coerce,
)
from sqlalchemy.dialects.postgresql import JSONB

from queueledger.domain.accounting.facts import BudgetFact, RateCardFact, ResourceOfferFact
from queueledger.domain.accounting.holdings import Origin
from queueledger.domain.accounting.rollups import Tier
from queueledger.domain.resource_names import OTHER, named_by, other_for, real_names
from queueledger.domain.units import BYTE_PREFIXES
from queueledger.store.database import Connection, columns_of, driver_of
from queueledger.store.record_queries import records_of
from queueledger.store.rollup_rows import SHARED_ROW
from queueledger.store.units import load_units

MAX_YEARLY_SUMS = 256
"""One account's yearly sums of invented resources. With more, its namespace is overfull."""

NamespaceKey = tuple[str, str]
"""A namespace's cluster and name."""

# Each probe stops at the limit, so this costs little however many names there are.
_OVERFULL = f"""
SELECT DISTINCT cluster, namespace FROM accounts, LATERAL (
    SELECT FROM rollups WHERE account = accounts.id AND tier = {Tier.YEAR_OF_ALL_QUEUES}
        AND (resource_step <> 0 OR resource_moment <> 0)
        AND NOT (SELECT $1::text::jsonb) ? resource
    OFFSET {MAX_YEARLY_SUMS} LIMIT 1
) AS excess
WHERE queue = '' AND namespace <> '' AND origin <> '{Origin.IMPORTED}'
    AND ($2::text[] IS NULL OR namespace = ANY ($2)) AND ($3::text[] IS NULL OR tenant = ANY ($3))
ORDER BY 1, 2
"""
# For all namespaces, one pass over the index is quicker than a probe for each account.
_ANY_LARGE = f"""
SELECT FROM rollups WHERE tier = {Tier.YEAR_OF_ALL_QUEUES} AND resource <> '{SHARED_ROW}'
GROUP BY account HAVING count(*) > {MAX_YEARLY_SUMS}
"""
_ACCOUNTS = f"""
SELECT id FROM accounts JOIN unnest($1::text[], $2::text[]) AS wanted (cluster, namespace)
    USING (cluster, namespace)
WHERE origin <> '{Origin.IMPORTED}'
"""


class Summing(NamedTuple):
    """Whose invented names a query sums."""

    accounts: list[int] | None
    """None is all of them."""
    real: Collection[str]

    @property
    def real_object(self) -> str:
        return _as_object(self.real)


def summed_name(summing: Summing | None, resource: str) -> str:
    """The name under which a built-in resource counts, which is the same in every account."""
    return other_for(resource) if summing and resource not in summing.real else resource


async def load_offered_names(connection: Connection) -> set[str]:
    """Those that a Node or a device driver ever offered, in any cluster."""
    names = {record.name for record in await records_of(connection, ResourceOfferFact.kind)}
    # Version 0.1 recorded no offers but these.
    names.update(name for name in (await load_units(connection)).names if not name.endswith("*"))
    return names


async def load_real_names(connection: Connection) -> frozenset[str]:
    """Those that were ever offered, or named by a rate or a Budget, in any cluster."""
    names = await load_offered_names(connection)
    for kind in (RateCardFact, BudgetFact):
        for record in await records_of(connection, kind.kind):
            if isinstance(record.fact, RateCardFact | BudgetFact):
                names |= named_by(record.fact.spec)
    return real_names(names)


async def overfull_namespaces(
    connection: Connection,
    namespaces: Collection[str] | None = None,
    tenants: Collection[str] | None = None,
) -> list[NamespaceKey]:
    """Among these namespaces and tenants, if any are given."""
    driver = await driver_of(connection)
    among = [None if names is None else list(names) for names in (namespaces, tenants)]
    if namespaces is None and tenants is None and not await driver.fetch(_ANY_LARGE):
        return []
    if not await driver.fetch(_OVERFULL, "{}", *among):
        return []
    rows = await driver.fetch(_OVERFULL, _as_object(await load_real_names(connection)), *among)
    return [(row[0], row[1]) for row in rows]


async def summing_for(
    connection: Connection, namespaces: Collection[NamespaceKey]
) -> Summing | None:
    if not namespaces:
        return None
    rows = await (await driver_of(connection)).fetch(_ACCOUNTS, *columns_of(namespaces))
    return Summing([row[0] for row in rows], await load_real_names(connection))


def summing_all_but(names: Collection[str]) -> Summing:
    return Summing(None, names)


def summed_name_sql(accounts: str, real: str) -> str:
    """The name under which `resource` of `account` counts, given a `Summing`'s parameters."""
    in_bytes = (f"WHEN starts_with(resource, '{p}') THEN '{p}{OTHER}'" for p in BYTE_PREFIXES)
    return f"""CASE
        WHEN {real}::text IS NULL OR account <> ALL ({accounts}::int4[])
            OR (SELECT {real}::text::jsonb) ? resource
        THEN resource {" ".join(in_bytes)} ELSE '{OTHER}' END"""


def is_summed(summing: Summing, account: ColumnElement[int]) -> ColumnElement[bool]:
    if summing.accounts is None:
        return true()
    return account == any_(literal(summing.accounts, ARRAY(Integer)))


def summed_resources(summing: Summing, resources: ColumnElement[Any]) -> ColumnElement[Any]:
    """A set of resources, with the invented ones summed."""
    entries = func.jsonb_each(resources).table_valued("key", "value")
    real = select(cast(literal(summing.real_object, Text), JSONB)).scalar_subquery()
    name = case(
        (real.op("?", is_comparison=True)(entries.c.key), entries.c.key),
        *((func.starts_with(entries.c.key, p), p + OTHER) for p in BYTE_PREFIXES),
        else_=OTHER,
    )
    sums = (
        select(name.label("name"), func.sum(cast(entries.c.value, Numeric)).label("amount"))
        .group_by(literal_column("1"))
        .correlate_except(entries)
        .subquery()
    )
    summed = select(func.jsonb_object_agg(sums.c.name, sums.c.amount)).scalar_subquery()
    return type_coerce(summed, JSONB)


def _as_object(names: Collection[str]) -> str:
    """JSON with a key for each name, which PostgreSQL finds by binary search."""
    return msgspec.json.encode(dict.fromkeys(names, 0)).decode()
