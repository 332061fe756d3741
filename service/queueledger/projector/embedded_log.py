"""The log without Kafka: batches go straight into the projector, whose event table is the log."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from queueledger.domain.accounting.events import Entry, Message
from queueledger.eventlog.interface import LogError, by_partition
from queueledger.projector.folding import project
from queueledger.store.database import DATABASE_ERRORS, Database, Driver
from queueledger.store.partition_tables import PartitionTables
from queueledger.store.partitions import Feed, begin_term, read_checkpoint, save_checkpoint
from queueledger.supervision import wait_at_most

_PREPARE_SECONDS = 5


@dataclass(frozen=True)
class DirectLog:
    database: Database
    partitions: int
    prepared: asyncio.Event | None = None
    """Set once the schema and the partitions have been checked. No term begins before that."""

    @asynccontextmanager
    async def term(self, cluster: str) -> AsyncIterator[_DirectTerm]:
        if self.prepared:
            await wait_at_most(self.prepared, _PREPARE_SECONDS)
            if not self.prepared.is_set():
                raise LogError("the database is not ready")
        async with _writing(self.database) as driver:
            number, checkpoint = await begin_term(driver, cluster)
        yield _DirectTerm(self.database, cluster, number, checkpoint)

    async def last_checkpoint(self, cluster: str) -> bytes | None:
        """Read without a term, which cannot begin during a migration."""
        async with _writing(self.database) as driver:
            return await read_checkpoint(driver, cluster)

    async def append(self, messages: Sequence[Message]) -> dict[int, int]:
        async with _writing(self.database) as driver:
            return await _project(driver, messages)


@dataclass
class _DirectTerm:
    database: Database
    cluster: str
    number: int
    checkpoint: bytes | None

    async def publish(self, messages: Sequence[Message], checkpoint: bytes | None) -> None:
        new = checkpoint or self.checkpoint
        async with _writing(self.database) as driver:
            if not await save_checkpoint(driver, self.cluster, self.number, self.checkpoint, new):
                raise LogError("another collector has taken over, or the database has lost commits")
            await _project(driver, messages)
        self.checkpoint = new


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
