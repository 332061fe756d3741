"""The rows of a ledger's opening, and the rollups that its totals go to."""

from collections.abc import AsyncIterator, Iterable, Sequence
from typing import NamedTuple

from queueledger.domain.accounting.holdings import Account
from queueledger.domain.accounting.rollups import Tier
from queueledger.domain.instants import Instant
from queueledger.store.database import Driver, columns_of
from queueledger.store.holding_sets import ids_of

_ADD_EDGES = f"""
INSERT INTO rollups AS old (tier, bucket, account, resource, step, moment)
SELECT {Tier.HOLDINGS}, bucket, account, resource, sum(step), sum(moment)
FROM unnest($1::int4[], $2::int8[], $3::text[], $4::numeric[], $5::numeric[])
    AS sums (account, bucket, resource, step, moment)
GROUP BY bucket, account, resource
ON CONFLICT (tier, bucket, account, resource)
DO UPDATE SET step = old.step + excluded.step, moment = old.moment + excluded.moment
"""


class OpeningRow(NamedTuple):
    end: Instant
    event: bytes
    edges: list[Instant]


class Sum(NamedTuple):
    account: Account
    at: Instant
    resource: str
    step: int
    moment: int


async def load_row(driver: Driver) -> OpeningRow | None:
    row = await driver.fetchrow("SELECT end_at, expiry, edges FROM opening")
    return OpeningRow(*row) if row else None


async def load_parts(driver: Driver) -> AsyncIterator[bytes]:
    """`driver` must be in a snapshot."""
    async for (part,) in driver.cursor(
        "SELECT part FROM opening_parts ORDER BY number", prefetch=8
    ):
        yield part


async def save(driver: Driver, row: OpeningRow, parts: Iterable[bytes]) -> None:
    await driver.execute("INSERT INTO opening (end_at, expiry, edges) VALUES ($1, $2, $3)", *row)
    await driver.copy_records_to_table("opening_parts", records=enumerate(parts))


async def gaps_until(driver: Driver, end: Instant) -> set[tuple[str, str, Instant, Instant]]:
    query = "SELECT cluster, kind, start_at, end_at FROM gaps WHERE end_at <= $1"
    return {(row[0], row[1], row[2], row[3]) for row in await driver.fetch(query, end)}


async def add_edge_sums(driver: Driver, sums: Sequence[Sum]) -> None:
    ids, _, _ = await ids_of(driver, {each.account for each in sums}, set(), set())
    await driver.execute(_ADD_EDGES, *columns_of((ids[own], *rest) for own, *rest in sums))
