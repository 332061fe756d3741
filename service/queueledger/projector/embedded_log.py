"""The log without Kafka: batches go straight into the projector, whose event table is the log."""

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from queueledger.domain.accounting.events import Entry, Message
from queueledger.eventlog.interface import LogError, by_partition
from queueledger.projector.folding import project
from queueledger.store.database import DATABASE_ERRORS, Database, Driver
from queueledger.store.partition_tables import PartitionTables
from queueledger.store.partitions import Feed, begin_term, save_checkpoint


@dataclass(frozen=True)
class DirectLog:
    database: Database
    partitions: int

    @asynccontextmanager
    async def term(self, cluster: str) -> AsyncIterator["_DirectTerm"]:
        async with _writing(self.database) as driver:
            number, checkpoint = await begin_term(driver, cluster)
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
            if not await save_checkpoint(driver, self.cluster, self.number, checkpoint):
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
        store = PartitionTables(driver, partition)
        position = await store.lock(Feed.DIRECT)
        now_ms = time.time_ns() // 10**6
        entries = [
            Entry(offset, now_ms, message.payload)
            for offset, message in enumerate(batch, position.next_offset)
        ]
        await project(store, position, entries)
        last_offsets[partition] = entries[-1].offset
    return last_offsets
