"""Moving events from their rows into blocks."""

from collections.abc import AsyncIterator, Sequence
from functools import partial

from queueledger.domain.accounting.hash_chain import link
from queueledger.store.database import Database, Driver, commit_without_flush
from queueledger.store.event_blocks import (
    BLOCK_EVENTS,
    QUICK,
    THOROUGH,
    Block,
    StoredEvent,
    blocks_of,
    fit_one_block,
)
from queueledger.store.events import ROW_COLUMNS, save_blocks
from queueledger.store.expiry import log_start
from queueledger.supervision import in_thread

_STEP_EVENTS = 4096
_STEP_BYTES = 4 * 2**20

_STEP = f"""
SELECT {ROW_COLUMNS} FROM events WHERE partition = $1 AND sequence > $2 AND sequence <= (
    SELECT max(sequence) FROM (
        SELECT sequence, sum(size) OVER (ORDER BY sequence) - size AS before FROM (
            SELECT sequence, length(payload) AS size FROM events
            WHERE partition = $1 AND sequence > $2 AND sequence <= $3
            ORDER BY sequence LIMIT {_STEP_EVENTS}
        ) AS page
    ) AS sized WHERE before < {_STEP_BYTES}
) ORDER BY sequence FOR UPDATE
"""
_WAITING = f"""
SELECT coalesce($3 + 1 - min(sequence), 0), coalesce(sum(size), 0) FROM (
    SELECT sequence, length(payload) AS size FROM events
    WHERE partition = $1 AND sequence > $2 AND sequence <= $3
    ORDER BY sequence LIMIT {BLOCK_EVENTS}
) AS firsts
"""
_CHAIN_AT = """
SELECT at, coalesce(
    (SELECT chain FROM events WHERE partition = $1 AND sequence = at),
    (SELECT chain FROM event_blocks WHERE partition = $1 AND sequence = at)
) FROM unnest($2::int8[]) AS wanted (at)
"""
_DELETE = """
DELETE FROM events USING unnest($2::int8[], $3::int8[]) AS packed (first, last)
WHERE partition = $1 AND sequence BETWEEN first AND last
"""


async def first_row(driver: Driver, partition: int) -> int | None:
    """Of those that can be packed: the few from before the log's start stay as they are."""
    start = (await log_start(driver))[partition]
    query = "SELECT min(sequence) FROM events WHERE partition = $1 AND sequence > $2"
    found: int | None = await driver.fetchval(query, partition, start.sequence)
    return found


async def pack_events(
    database: Database, partition: int, through: int, *, whole: bool
) -> AsyncIterator[int]:
    """Pack the rows up to `through`, a transaction at a time. Yields the sequence reached.

    Unless `whole`, the newest rows stay until they fill a block.
    """
    async with database.writing() as driver:
        start = (await log_start(driver))[partition]
    after = start.sequence
    while after < through:
        async with database.writing() as driver:
            if not whole:
                # Locking a row writes to it, which every round would do again while it waits.
                [waiting] = await driver.fetch(_WAITING, partition, after, through)
                if fit_one_block(*waiting):
                    return
            await commit_without_flush(driver)
            found = await driver.fetch(_STEP, partition, after, through)
            if not (rows := list(map(StoredEvent._make, found))):
                return
            chains = {row.sequence: row.chain for row in rows}
            before = [at - 1 for at in chains if at - 1 not in chains]
            chains |= {row[0]: row[1] for row in await driver.fetch(_CHAIN_AT, partition, before)}
            blocks = await in_thread(partial(_blocks, rows, chains | {start.sequence: start.head}))
            after = rows[-1].sequence
            # The last block is seldom full, so it waits for the rows that follow.
            if blocks and not (whole and after == through) and blocks[-1].sequence == after:
                if len(blocks) > 1 and after < through:
                    after = blocks.pop().first_sequence - 1
                elif after == through:
                    blocks.pop()
            await save_blocks(driver, blocks)
            firsts, lasts = [b.first_sequence for b in blocks], [b.sequence for b in blocks]
            await driver.execute(_DELETE, partition, firsts, lasts)
        yield after


def _blocks(rows: Sequence[StoredEvent], chains: dict[int, bytes]) -> list[Block]:
    """A row that does not match its link stays as it is, for `audit verify` to name."""
    runs: list[list[StoredEvent]] = []
    for row in rows:
        before = chains.get(row.sequence - 1)
        if before is None or link(before, row.recorded_ms, row.payload) != row.chain:
            continue
        if runs and runs[-1][-1].sequence == row.sequence - 1:
            runs[-1].append(row)
        else:
            runs.append([row])
    is_idle = sum(row.subject is None and len(row.payload) < 500 for row in rows) > 0.9 * len(rows)
    level = THOROUGH if is_idle else QUICK
    return [block for run in runs for block in blocks_of(run, chains[run[0].sequence - 1], level)]
