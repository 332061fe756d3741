"""The rows of a ledger's opening."""

from collections.abc import AsyncIterator, Iterable
from typing import NamedTuple

from queueledger.domain.instants import Instant
from queueledger.store.database import Driver


class OpeningRow(NamedTuple):
    end: Instant
    event: bytes
    edges: list[Instant]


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
