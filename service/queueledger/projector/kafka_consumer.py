"""Projecting from Kafka. The consumer group shares out partitions; the database holds offsets."""

import asyncio
import time
from collections.abc import Callable, Collection
from contextlib import nullcontext

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition
from aiokafka.errors import NoOffsetForPartitionError, OffsetOutOfRangeError

from queueledger.domain.accounting.events import Entry
from queueledger.domain.errors import FatalError
from queueledger.eventlog.partition_reader import entry_of
from queueledger.eventlog.topic import Topic, deadline
from queueledger.projector.backlog import Backlog
from queueledger.projector.batch import project_batch
from queueledger.projector.folding import PART_EVENTS
from queueledger.projector.workers import Workers
from queueledger.store.database import Database
from queueledger.store.events import last_entry
from queueledger.supervision import together
from queueledger.telemetry.metrics import CONSUMER_LAG, Reading

_POLL_MS = 1000
_SILENCE_SECONDS = 15
_LARGE_EVENTS = 200


async def run_projector(
    topic: Topic,
    database: Database,
    on_working: Callable[[], None] = lambda: None,
    workers: int = 0,
) -> None:
    """Project until something fails. Starting again from the database is always safe."""
    await topic.prepare()
    async with topic.consumer(
        group_id=f"{topic.name}.projector",
        session_timeout_ms=9000,
        heartbeat_interval_ms=1500,
        metadata_max_age_ms=10_000,
        max_partition_fetch_bytes=2**19,
    ) as consumer:
        with Workers.open(database, workers) as pool:
            projector = _Projector(topic, database, pool, consumer)
            with CONSUMER_LAG.showing(lambda: projector.lag):
                await projector.run(on_working)


class _Projector(ConsumerRebalanceListener):  # type: ignore[misc]  # aiokafka has no types
    def __init__(
        self, topic: Topic, database: Database, workers: Workers, consumer: AIOKafkaConsumer
    ) -> None:
        self._topic = topic
        self._database = database
        self._workers = workers
        self._consumer = consumer
        self._backlog = Backlog()
        self._read_from: dict[TopicPartition, int] = {}
        """For each partition whose position is set, the offset after the last one projected."""
        self._expected: dict[TopicPartition, Entry] = {}
        """The last stored event, which is read again to prove that the topic is the same."""
        self._assignments = 0
        self._sought = 0
        """The assignment for which the positions were set. Nothing is projected under another."""
        self._large = asyncio.Semaphore(max(workers.count, 2))
        """Two large batches keep one process and the database busy. More would only take memory."""
        self._favoured = asyncio.Lock()
        """Only one partition may keep its turn, so the others never wait for long."""
        self.lag: list[Reading] = []

    def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        self._assignments += 1

    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        # aiokafka swallows what a listener raises, so the work is left to the main loop.
        self._assignments += 1
        self._consumer.pause(*assigned)
        for partition in assigned:
            self._consumer.seek(partition, 0)

    async def run(self, on_working: Callable[[], None]) -> None:
        self._consumer.subscribe([self._topic.name], listener=self)
        partitions = (TopicPartition(self._topic.name, n) for n in range(self._topic.partitions))
        await together(self._read(on_working), *map(self._project, partitions))

    async def _read(self, on_working: Callable[[], None]) -> None:
        heard_at = time.monotonic()
        while True:
            if self._sought != self._assignments or time.monotonic() - heard_at > _SILENCE_SECONDS:
                if self._sought == self._assignments:
                    await self._backlog.drain()  # It was read before the silence.
                await self._backlog.discard()
                self._sought = self._assignments
                await self._seek(self._sought)
                on_working()
                heard_at = time.monotonic()
            try:
                wait_ms = _POLL_MS if self._assignments else 20
                found = await self._consumer.getmany(timeout_ms=wait_ms, max_records=PART_EVENTS)
            except OffsetOutOfRangeError, NoOffsetForPartitionError:
                found, self._sought = {}, -1
            # Heartbeats never stop, so silence may hide an outage. And while we were paused, the
            # topic may have been replaced by one that is as long.
            if time.monotonic() - heard_at > _SILENCE_SECONDS:
                found = {}
            elif found:
                heard_at = time.monotonic()
            if self._sought == self._assignments:
                for partition, records in found.items():
                    self._add(partition, list(map(entry_of, records)))
            self._measure_lag()
            await self._backlog.wait_for_room()

    def _add(self, partition: TopicPartition, entries: list[Entry]) -> None:
        expected = self._expected.pop(partition, None) if entries else None
        if expected and entries.pop(0) != expected:
            raise _replaced(partition, expected)
        self._backlog.add(partition.partition, entries)

    def _measure_lag(self) -> None:
        """A last offset that is only the transaction's marker does not count."""
        assigned = self._consumer.assignment()
        self.lag = [
            (max(end - offset - 1, 0), {"partition": str(at.partition)})
            for at, offset in self._read_from.items()
            if at in assigned and (end := self._consumer.last_stable_offset(at)) is not None
        ]

    async def _seek(self, assignment: int) -> None:
        """Seek to the database's position in each assigned partition."""
        self._read_from, self._expected = {}, {}
        if (
            len(self._consumer.partitions_for_topic(self._topic.name) or ())
            != self._topic.partitions
        ):
            # It was deleted, and our own request for it may have made the broker create another.
            await self._topic.prepare()
        partitions = list(self._consumer.assignment())
        if not partitions:
            return
        async with deadline("reading offsets"):
            firsts = await self._consumer.beginning_offsets(partitions)
            ends = await self._consumer.end_offsets(partitions)
        async with self._database.writing() as driver:
            lasts = {at: await last_entry(driver, at.partition) for at in partitions}
        if assignment != self._assignments:
            return
        for partition, last in lasts.items():
            start = self._read_from[partition] = last.offset + 1 if last else 0
            if firsts[partition] > start:
                raise FatalError(
                    f"{_name(partition)} has lost offsets {start} to {firsts[partition] - 1} "
                    "before they were projected. If they have expired, run "
                    "`queueledger rebuild --from kafka`; else restore the topic or the database "
                    "from a backup"
                )
            if last and firsts[partition] <= last.offset:
                if ends[partition] <= last.offset and await self._is_short(partition, last):
                    raise _replaced(partition, last)
                self._expected[partition], start = last, last.offset
            self._consumer.seek(partition, start)
        self._consumer.resume(*partitions)

    async def _is_short(self, partition: TopicPartition, last: Entry) -> bool:
        """Ask again: the partition's former projector may have stored more since we asked."""
        async with deadline("reading offsets"):
            return bool((await self._consumer.end_offsets([partition]))[partition] <= last.offset)

    async def _project(self, partition: TopicPartition) -> None:
        while True:
            waiting = await self._backlog.wait_for_entries(partition.partition)
            async with self._large if waiting > _LARGE_EVENTS else nullcontext():
                await self._project_waiting(partition)
                if waiting > _LARGE_EVENTS and not self._favoured.locked():
                    await self._project_while_longest(partition)

    async def _project_while_longest(self, partition: TopicPartition) -> None:
        """Or the busiest partition would be left to finish alone, on one core."""
        async with self._favoured:
            while self._backlog.longest() == partition.partition:
                await self._project_waiting(partition)

    async def _project_waiting(self, partition: TopicPartition) -> None:
        with self._backlog.batch(partition.partition) as entries:
            if not entries or self._sought != self._assignments:
                return
            place = partition.partition, self._read_from[partition]
            if await project_batch(self._database, self._workers, *place, entries):
                self._read_from[partition] = entries.next_offset
            else:
                # The database has been restored to an earlier state since the last seek.
                self._assignments += 1
        self._measure_lag()


def _name(partition: TopicPartition) -> str:
    return f"partition {partition.partition} of {partition.topic}"


def _replaced(partition: TopicPartition, last: Entry) -> FatalError:
    return FatalError(
        f"{_name(partition)} does not hold the event that was projected from offset "
        f"{last.offset}: the topic was re-created or truncated. "
        "Restore it from the database with `queueledger rebuild --topic`"
    )
