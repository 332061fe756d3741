"""The log without Kafka: batches go straight into the projector, whose event table is the log."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Self

from queueledger.domain.accounting.events import Entry, Message
from queueledger.eventlog.interface import LogError, Term, by_partition
from queueledger.projector.folding import project
from queueledger.store.database import DATABASE_ERRORS, Database, Driver
from queueledger.store.migration import outdated_revision
from queueledger.store.partition_tables import PartitionTables
from queueledger.store.partitions import (
    Feed,
    begin_term,
    read_checkpoint,
    save_checkpoint,
)
from queueledger.store.pending_batches import (
    PendingBatch,
    add_pending,
    resume_pending,
    take_pending,
)
from queueledger.supervision import wait_at_most

_PREPARE_SECONDS, _POLL_SECONDS = 5, 0.5
_OVERTAKEN = "another collector has taken over, or the database has lost commits"


@dataclass(frozen=True)
class DirectLog:
    database: Database
    partitions: int
    prepared: asyncio.Event | None = None
    """Set once the schema and the partitions have been checked. Nothing is projected before."""

    @asynccontextmanager
    async def term(self, cluster: str) -> AsyncIterator[Term]:
        deadline = time.monotonic() + _PREPARE_SECONDS
        while self.prepared and not self.prepared.is_set():
            if await self.schema_to_migrate(cluster):
                yield await _PendingTerm.begin(self, cluster, self.prepared)
                return
            if time.monotonic() > deadline:
                raise LogError("the database is not ready")
            await wait_at_most(self.prepared, _POLL_SECONDS)
        yield await _DirectTerm.begin(self, cluster)

    async def schema_to_migrate(self, cluster: str) -> str | None:
        """The earlier schema in which this cluster is recorded without Kafka. None in an outage."""
        with suppress(LogError):
            async with _writing(self.database) as driver:
                revision = await outdated_revision(driver)
                return revision if revision and await read_checkpoint(driver, cluster) else None
        return None

    async def append(self, messages: Sequence[Message]) -> dict[int, int]:
        async with _writing(self.database) as driver:
            return await _project(driver, messages)


@dataclass
class _DirectTerm:
    database: Database
    cluster: str
    number: int
    checkpoint: bytes | None

    @classmethod
    async def begin(cls, log: DirectLog, cluster: str) -> Self:
        async with _writing(log.database) as driver:
            term = cls(log.database, cluster, *await begin_term(driver, cluster))
        while await term._project_pending(log.partitions):
            pass
        return term

    async def publish(self, messages: Sequence[Message], checkpoint: bytes | None) -> None:
        new = checkpoint or self.checkpoint
        async with _writing(self.database) as driver:
            await self._write(driver, messages, new)
        self.checkpoint = new

    async def _project_pending(self, partitions: int) -> bool:
        """Returns whether more may be waiting."""
        new, messages = self.checkpoint, list[Message]()
        async with _writing(self.database) as driver:
            for batch in (taken := await take_pending(driver, self.cluster)):
                if (batch.follows, batch.partitions) == (new, partitions):
                    new = batch.checkpoint
                    messages += batch.messages
            if taken:
                await self._write(driver, messages, new)
        self.checkpoint = new
        return bool(taken)

    async def _write(self, driver: Driver, messages: Sequence[Message], new: bytes | None) -> None:
        if not await save_checkpoint(driver, self.cluster, self.number, self.checkpoint, new):
            raise LogError(_OVERTAKEN)
        await _project(driver, messages)


@dataclass
class _PendingTerm:
    """Keeps batches beside the log until the migration is over, so that a crash loses none."""

    log: DirectLog
    cluster: str
    prepared: asyncio.Event
    logged: bytes | None
    """The log's checkpoint. An earlier version can move it on until the migration has its locks."""
    batches: int
    checkpoint: bytes | None
    _direct: _DirectTerm | None = None

    @classmethod
    async def begin(cls, log: DirectLog, cluster: str, prepared: asyncio.Event) -> Self:
        async with _writing(log.database) as driver:
            logged = await read_checkpoint(driver, cluster)
            last = await resume_pending(driver, cluster, logged)
        return cls(log, cluster, prepared, logged, *last)

    async def publish(self, messages: Sequence[Message], checkpoint: bytes | None) -> None:
        batch = PendingBatch(
            self.checkpoint, checkpoint or self.checkpoint, self.log.partitions, messages
        )
        if self.prepared.is_set():
            self._direct = self._direct or await _DirectTerm.begin(self.log, self.cluster)
            if self._direct.checkpoint != self.checkpoint:
                raise LogError(_OVERTAKEN)
            await self._direct.publish(messages, checkpoint)
        else:
            async with _writing(self.log.database) as driver:
                has_moved = await read_checkpoint(driver, self.cluster) != self.logged
                if has_moved or not await add_pending(
                    driver, self.cluster, self.batches + 1, batch
                ):
                    raise LogError(_OVERTAKEN)
            self.batches += 1
        self.checkpoint = batch.checkpoint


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
