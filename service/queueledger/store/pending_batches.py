"""The batches that a collector without Kafka writes while a migration has the log locked.

No migration knows their table, so none locks it. It exists only while it is needed. Each batch
names the checkpoint that it follows, and counts only if the log has reached just that one.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import asyncpg

from queueledger.domain.accounting.events import Message
from queueledger.store.database import Driver

_TAKEN_BATCHES, _TAKEN_BYTES = 1000, 4 * 2**20

_CREATE = """
CREATE TABLE IF NOT EXISTS pending_batches (
    cluster text, number int8, size int8 NOT NULL, follows bytea, checkpoint bytea,
    partitions int2 NOT NULL, routes int2[] NOT NULL, payloads bytea[] NOT NULL,
    PRIMARY KEY (cluster, number)
)
"""
# An earlier version's collector, which knows nothing of them, may have moved the log on.
_DROP_OVERTAKEN = """
DELETE FROM pending_batches WHERE cluster = $1 AND $2::bytea IS DISTINCT FROM (
    SELECT follows FROM pending_batches WHERE cluster = $1 ORDER BY number LIMIT 1
)
"""
_LAST = "SELECT number, checkpoint FROM pending_batches WHERE cluster = $1 ORDER BY 1 DESC LIMIT 1"
_ADD = """
INSERT INTO pending_batches SELECT $1, $2, $3, $4, $5, $6, $7, $8 WHERE $2::int8 = 1 OR EXISTS (
    SELECT FROM pending_batches
    WHERE cluster = $1::text AND number = $2 - 1 AND checkpoint IS NOT DISTINCT FROM $4::bytea
) ON CONFLICT DO NOTHING RETURNING true
"""
_TAKE = f"""
WITH taken AS (
    DELETE FROM pending_batches WHERE cluster = $1 AND number = ANY (ARRAY(
        SELECT number FROM (
            SELECT number, sum(size) OVER (ORDER BY number) - size AS earlier FROM pending_batches
            WHERE cluster = $1 ORDER BY number LIMIT {_TAKEN_BATCHES}
        ) AS oldest WHERE earlier < {_TAKEN_BYTES}
    )) RETURNING *
) SELECT follows, checkpoint, partitions, routes, payloads FROM taken ORDER BY number
"""


class PendingBatch(NamedTuple):
    follows: bytes | None
    checkpoint: bytes | None
    partitions: int
    """How many its writer took the log to have. It counts only if that proves right."""
    messages: Sequence[Message]


async def resume_pending(
    driver: Driver, cluster: str, logged: bytes | None
) -> tuple[int, bytes | None]:
    """The number and checkpoint of the last batch, given the checkpoint that the log has."""
    await driver.execute(_CREATE)
    await driver.execute(_DROP_OVERTAKEN, cluster, logged)
    last = await driver.fetchrow(_LAST, cluster)
    return (last[0], last[1]) if last else (0, logged)


async def add_pending(driver: Driver, cluster: str, number: int, batch: PendingBatch) -> bool:
    """False if another collector has used the number, or the batch before it is not there."""
    routes = [message.partition for message in batch.messages]
    payloads = [message.payload for message in batch.messages]
    row = cluster, number, sum(map(len, payloads)), batch.follows, batch.checkpoint
    return bool(await driver.fetchval(_ADD, *row, batch.partitions, routes, payloads))


async def take_pending(driver: Driver, cluster: str) -> list[PendingBatch]:
    """Remove the oldest few. If there are none, and no other cluster has any, the table goes."""
    if not await driver.fetchval("SELECT to_regclass('pending_batches') IS NOT NULL"):
        return []
    if rows := await driver.fetch(_TAKE, cluster):
        return [_batch_of(*row) for row in rows]
    # A backup may be reading it. The next term then tries again.
    with suppress(asyncpg.LockNotAvailableError):
        async with driver.transaction():
            await driver.execute("LOCK pending_batches NOWAIT")
            if not await driver.fetchval("SELECT true FROM pending_batches LIMIT 1"):
                await driver.execute("DROP TABLE pending_batches")
    return []


def _batch_of(
    follows: bytes | None,
    checkpoint: bytes | None,
    partitions: int,
    routes: Sequence[int],
    payloads: Sequence[bytes],
) -> PendingBatch:
    messages = [Message(at, b"", payload) for at, payload in zip(routes, payloads, strict=True)]
    return PendingBatch(follows, checkpoint, partitions, messages)
