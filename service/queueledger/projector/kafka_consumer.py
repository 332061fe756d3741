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
from queueledger.projector.folding import PART_EVENTS, project
from queueledger.store.database import Database
from queueledger.store.events import last_entry
from queueledger.store.partition_tables import PartitionTables
from queueledger.supervision import together
from queueledger.telemetry.metrics import CONSUMER_LAG, Reading

_POLL_MS = 1000
_SILENCE_SECONDS = 15
_ROUND_BYTES = 8 * 2**20
_ENTRY_BYTES = 200
_LARGE_EVENTS = 200


async def run_projector(
    topic: Topic, database: Database, on_working: Callable[[], None] = lambda: None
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
        projector = _Projector(topic, database, consumer)
        with CONSUMER_LAG.showing(lambda: projector.lag):
            await projector.run(on_working)


class _Projector(ConsumerRebalanceListener):  # type: ignore[misc]  # aiokafka has no types
    def __init__(self, topic: Topic, database: Database, consumer: AIOKafkaConsumer) -> None:
        self._topic = topic
        self._database = database
        self._consumer = consumer
        self._read_from: dict[TopicPartition, int] = {}
        """For each partition whose position is set, the offset after the last one consumed."""
        self._expected: dict[TopicPartition, Entry] = {}
        """The last stored event, which is read again to prove that the topic is the same."""
        self._assignments = 0
        self._large = asyncio.Semaphore(2)
        """Two large batches keep both us and the database busy. More would only take memory."""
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
        sought = 0
        heard_at = time.monotonic()
        while True:
            if sought != self._assignments or time.monotonic() - heard_at > _SILENCE_SECONDS:
                sought = self._assignments
                await self._seek(sought)
                on_working()
                heard_at = time.monotonic()
            try:
                wait_ms = _POLL_MS if self._assignments else 20
                batches = await self._poll(wait_ms)
            except OffsetOutOfRangeError, NoOffsetForPartitionError:
                batches, sought = {}, -1
            # Heartbeats never stop, so silence may hide an outage. And while we were paused, the
            # topic may have been replaced by one that is as long.
            if time.monotonic() - heard_at > _SILENCE_SECONDS:
                sought = -1
            elif batches:
                heard_at = time.monotonic()
            if sought == self._assignments:
                # Start the longest batch first, so that it does not finish long after the rest.
                order = sorted(batches, key=lambda at: -len(batches[at]))
                await together(*(self._project_batch(at, batches[at]) for at in order))
                self._measure_lag()
            del batches  # Otherwise two rounds would be in memory at once.

    async def _poll(self, wait_ms: int) -> dict[TopicPartition, list[Entry]]:
        """All that has arrived, up to a size limit: a larger batch costs less for each event."""
        batches: dict[TopicPartition, list[Entry]] = {}
        size = 0
        while size < _ROUND_BYTES and (
            found := await self._consumer.getmany(timeout_ms=wait_ms, max_records=PART_EVENTS)
        ):
            wait_ms = 0
            for partition, records in found.items():
                batches.setdefault(partition, []).extend(map(entry_of, records))
                size += sum(record.serialized_value_size + _ENTRY_BYTES for record in records)
            await asyncio.sleep(0)
        return batches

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

    async def _project_batch(self, partition: TopicPartition, entries: list[Entry]) -> None:
        if (expected := self._expected.pop(partition, None)) and entries.pop(0) != expected:
            raise _replaced(partition, expected)
        if not entries:
            return
        slot = self._large if len(entries) > _LARGE_EVENTS else nullcontext()
        async with slot, self._database.writing() as driver:
            store = PartitionTables(driver, partition.partition)
            position = await store.lock()
            if position.next_offset < self._read_from[partition]:
                # The database has been restored to an earlier state since the last seek.
                self._assignments += 1
                return
            await project(store, position, entries)
        self._read_from[partition] = entries[-1].offset + 1


def _name(partition: TopicPartition) -> str:
    return f"partition {partition.partition} of {partition.topic}"


def _replaced(partition: TopicPartition, last: Entry) -> FatalError:
    return FatalError(
        f"{_name(partition)} does not hold the event that was projected from offset "
        f"{last.offset}: the topic was re-created or truncated. "
        "Restore it from the database with `queueledger rebuild --topic`"
    )
