"""The rows that a snapshot is taken from, and those that begin a ledger from it."""

from collections.abc import AsyncIterator, Sequence

import asyncpg

from queueledger.domain.accounting.facts import GpuActivityFact
from queueledger.domain.activity.shards import name_prefix
from queueledger.domain.instants import FOREVER, Instant
from queueledger.store.database import Driver
from queueledger.store.event_blocks import StoredEvent
from queueledger.store.partitions import Position

REFUSALS = (asyncpg.DataError, asyncpg.IntegrityConstraintViolationError)
"""What rows that no ledger can have held raise."""

_ACTIVITY_RECORDS = 32

GapRow = tuple[str, str, Instant, Instant]
"""A gap's cluster, stored kind, start and end."""


async def activity_within(
    driver: Driver, partition: int, start: Instant, end: Instant = FOREVER
) -> AsyncIterator[list[bytes]]:
    """The encoded records of the GPU activity that starts in [start, end), a few at a time."""
    cursor = await driver.cursor(
        "SELECT record FROM records"
        " WHERE namespace = '' AND kind = $1 AND link >= $2 AND link < $3 AND partition = $4",
        *(GpuActivityFact.kind, name_prefix(start), name_prefix(end), partition),
    )
    while rows := await cursor.fetch(_ACTIVITY_RECORDS):
        yield [row[0] for row in rows]


async def gaps_since(driver: Driver, since: Instant) -> list[GapRow]:
    query = "SELECT cluster, kind, start_at, end_at FROM gaps WHERE end_at > $1 ORDER BY 4, 3, 1, 2"
    return [(row[0], row[1], row[2], row[3]) for row in await driver.fetch(query, since)]


async def add_gaps(driver: Driver, gaps: Sequence[GapRow]) -> None:
    if gaps:
        columns = ["cluster", "kind", "start_at", "end_at"]
        await driver.copy_records_to_table("gaps", records=gaps, columns=columns)


async def quarantined_counts(driver: Driver) -> dict[int, int]:
    """By partition."""
    rows = await driver.fetch("SELECT partition, count(*) FROM quarantine GROUP BY 1")
    return {row[0]: row[1] for row in rows}


async def add_quarantined(driver: Driver, partition: int, count: int) -> None:
    """Under negative sequences, so that they are counted, but no event is listed for them."""
    await driver.execute(
        "INSERT INTO quarantine (partition, sequence, cause)"
        " SELECT $1, -number, '' FROM generate_series(1, $2::int8) AS number",
        *(partition, count),
    )


async def move_partition(driver: Driver, partition: int, position: Position) -> None:
    await driver.execute(
        "UPDATE partitions SET next_offset = $2, sequence = $3, head = $4 WHERE partition = $1",
        *(partition, *position),
    )


async def add_events(driver: Driver, events: Sequence[StoredEvent]) -> None:
    if events:
        columns = ["partition", "sequence", "entry_offset", "recorded_ms", "payload", "chain"]
        await driver.copy_records_to_table("events", records=events, columns=[*columns, "subject"])
