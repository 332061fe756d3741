"""The log without Kafka: batches go straight into the projector, whose event table is the log."""

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from queueledger.domain.accounting.events import Entry, Message
from queueledger.eventlog.interface import LogError, by_partition
from queueledger.projector.batches import project
from queueledger.store.database import DATABASE_ERRORS, Database, Driver
from queueledger.store.partitions import Feed, lock_position


@dataclass(frozen=True)
class DirectLog:
    database: Database
    partitions: int

    @asynccontextmanager
    async def term(self, cluster: str) -> AsyncIterator["_DirectTerm"]:
        async with _writing(self.database) as driver:
            [(number, checkpoint)] = await driver.fetch(
                "INSERT INTO checkpoints (cluster, term) VALUES ($1, 1) ON CONFLICT (cluster)"
                " DO UPDATE SET term = checkpoints.term + 1 RETURNING term, checkpoint",
                cluster,
            )
        yield _DirectTerm(self.database, cluster, number, checkpoint)

    async def append(self, messages: Sequence[Message]) -> dict[int, int]:
        async with _writing(self.database) as driver:
            return await _project(driver, messages)


@dataclass(frozen=True)
class _DirectTerm:
    database: Database
    cluster: str
    number: int
    checkpoint: bytes | None

    async def publish(self, messages: Sequence[Message], checkpoint: bytes | None) -> None:
        async with _writing(self.database) as driver:
            if not await driver.fetchval(
                "UPDATE checkpoints SET checkpoint = coalesce($3, checkpoint)"
                " WHERE cluster = $1 AND term = $2 RETURNING true",
                *(self.cluster, self.number, checkpoint),
            ):
                raise LogError("another collector has taken over")
            await _project(driver, messages)


@asynccontextmanager
async def _writing(database: Database) -> AsyncIterator[Driver]:
    try:
        async with database.writing() as driver:
            yield driver
    except DATABASE_ERRORS as error:
        raise LogError(f"the database is unavailable: {error!r}") from error


async def _project(driver: Driver, messages: Sequence[Message]) -> dict[int, int]:
    last_offsets = {}
    for partition, batch in by_partition(messages).items():
        position = await lock_position(driver, partition, Feed.DIRECT)
        now_ms = time.time_ns() // 10**6
        entries = [
            Entry(offset, now_ms, message.payload)
            for offset, message in enumerate(batch, position.next_offset)
        ]
        await project(driver, partition, position, entries)
        last_offsets[partition] = entries[-1].offset
    return last_offsets
