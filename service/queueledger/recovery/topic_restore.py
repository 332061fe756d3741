"""Writing the topic from the database: after its loss, or to move an embedded ledger to Kafka.

The event table is always a superset of what is deleted. Events that only the topic has, which a
running collector wrote after the loss, are first projected. So stopping at any point loses
nothing, and running it again goes on from whatever it finds.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from aiokafka import TopicPartition

from queueledger.audit.chain_check import FIRST, Chain, ProgressCallback, no_progress
from queueledger.audit.verification import check_log
from queueledger.billing.statements import PARTITION
from queueledger.domain.accounting.events import Entry, Message, ObjectEvent, route
from queueledger.domain.errors import FatalError, InputError
from queueledger.eventlog import topic_replacement
from queueledger.eventlog.interface import LogError
from queueledger.eventlog.kafka_writer import producing, send
from queueledger.eventlog.partition_reader import offsets_of, topic_entries
from queueledger.eventlog.topic import Topic, deadline
from queueledger.eventlog.truncation import skip_first_offsets
from queueledger.opening.announcements import announced_cut, expiries_among
from queueledger.projector.folding import decode_all, project
from queueledger.projector.object_replay import event_of
from queueledger.store.completeness import watermarks
from queueledger.store.database import Database, Driver
from queueledger.store.event_blocks import StoredEvent
from queueledger.store.event_repairs import entries_not_stored, set_feed, set_offsets
from queueledger.store.events import PAGE_BYTES, PAGE_EVENTS, Cut, events_at, pages, positions
from queueledger.store.expiry import load_expiry, log_start
from queueledger.store.partition_tables import PartitionTables
from queueledger.store.partitions import Feed, Position, feed_of
from queueledger.store.rebuild_lock import sole_use

_ROUNDS = 10
_LOCK_SECONDS = 30
"""Long enough for an expiry to give way. Nothing is recorded until the topic is back."""
_CLOCK_SKEW_MS = 300_000


class Restored(NamedTuple):
    written: int
    rescued: int
    """Events that only the topic had."""
    was_whole: bool = False


class _TopicState(NamedTuple):
    """How one partition of the topic compares with the event table."""

    matched: int
    """How many events both have in common at their start."""
    is_prefix: bool
    """Whether the topic or the table ends after those."""
    is_complete: bool
    has_moved: bool
    """Whether any of those has another offset in the topic than in the table."""


async def restore_topic(
    database: Database,
    topic: Topic,
    cluster: str,
    *,
    force: bool = False,
    progress: ProgressCallback = no_progress,
) -> Restored:
    async with sole_use(database, _LOCK_SECONDS) as driver:
        restorer = _Restorer(database, driver, replace(topic, is_restorer=True), progress)
        return await restorer.run(cluster, force)


@dataclass
class _Restorer:
    database: Database
    driver: Driver
    topic: Topic
    progress: ProgressCallback
    written: int = 0
    rescued: int = 0
    starts: dict[int, Position] = field(default_factory=dict)
    """Where the event table begins."""
    announced: Cut = field(default_factory=dict)
    expired_ms: int = -2
    """An entry that was recorded by then, and that the table lacks, has expired."""

    async def run(self, cluster: str, force: bool) -> Restored:
        self.starts = await log_start(self.driver)
        if expiry := await load_expiry(self.driver):
            self.expired_ms = expiry.recorded * 1000 + 999
        async with self.database.snapshot() as connection:
            self.announced = await announced_cut(connection)
        await self._check_table()
        shape = await topic_replacement.shape_of(self.topic)
        states = await self._compare_all(shape, renumber=False)
        feed = await feed_of(self.driver)
        in_step = states and all(each.is_complete and not each.has_moved for each in states)
        if in_step and feed == Feed.KAFKA and not shape.has_marker:
            return Restored(0, 0, was_whole=True)
        for extra in range(self.topic.partitions, shape.partitions):
            if (await offsets_of(self.topic, TopicPartition(self.topic.name, extra)))[1]:
                raise InputError(
                    f'the topic "{self.topic.name}" has records in partition {extra}, which this '
                    "ledger does not have; it cannot be this ledger's topic"
                )
        if not (states and all(each.is_prefix for each in states)):
            await self._check_no_hole(shape)
            if not force:
                await self._check_same_ledger(shape)

        await topic_replacement.create_marker(self.topic)
        await self._set_feed(Feed.RESTORING)
        async with self.database.snapshot() as connection:
            known = await watermarks(connection)
        await topic_replacement.fence(self.topic, {cluster, *known})
        # More than one round, since a writer that was just starting may slip past the marker.
        for _ in range(_ROUNDS):
            if await self._round():
                await self._set_feed(Feed.KAFKA)
                await topic_replacement.delete(self.topic, self.topic.marker)
                return Restored(self.written, self.rescued)
        raise LogError(
            f'something keeps creating or writing to the topic "{self.topic.name}"; '
            "stop every queueledger that uses it, and run this again"
        )

    async def _round(self) -> bool:
        """Take the next step of the restore. Returns True if the topic already equals the table."""
        shape = await topic_replacement.shape_of(self.topic)
        states = await self._compare_all(shape, renumber=True)
        if states and all(each.is_complete for each in states):
            return True
        matched = [each.matched for each in states]
        if not (states and all(each.is_prefix for each in states)):
            if shape.partitions:
                await topic_replacement.freeze(self.topic)
                await self._rescue(shape)
                await topic_replacement.delete(self.topic, self.topic.name)
            # A broker may have made it again with its own defaults; the next round deletes that.
            with suppress(FatalError):
                await self.topic.prepare()
            return False
        await self._write(matched)
        return False

    async def _set_feed(self, feed: Feed) -> None:
        async with self.database.writing() as driver:
            await set_feed(driver, feed)

    async def _check_table(self) -> None:
        """The topic may be the only other copy, so only an intact table may replace it."""
        ends = await positions(self.driver)
        if len(ends) != self.topic.partitions:
            raise InputError(
                f"this ledger's log has {len(ends)} partitions; set --partitions to that"
            )
        done, total = 0, sum(ends[at].sequence - self.starts[at].sequence for at in ends)
        for partition, end in ends.items():
            chain = Chain(partition, start=self.starts[partition])
            async for count in check_log(self.driver, None, chain, end):
                self.progress("checking the event table", done := done + count, total)

    async def _check_no_hole(self, shape: topic_replacement.TopicShape) -> None:
        """Refuse a table that ends before the topic begins: joining them would skip events."""
        ends = await positions(self.driver)
        async for batch in self._unknown(shape, PARTITION):
            for _, expiry in expiries_among(batch):
                if any(at.sequence > ends.get(at.partition, FIRST).sequence for at in expiry.cut):
                    raise InputError(
                        f"the database is older than the close of {expiry.month}, up to which the "
                        "topic's events have expired; nothing was changed. "
                        "Run `queueledger rebuild --from kafka`"
                    )

    async def _check_same_ledger(self, shape: topic_replacement.TopicShape) -> None:
        """Refuse another ledger's topic. Events written since a loss are readable and recent."""
        for partition, end in (await positions(self.driver)).items():
            last = await events_at(self.driver, partition, [end.sequence])
            oldest = last[0].recorded_ms - _CLOCK_SKEW_MS if last else 0
            async with aclosing(self._unknown(shape, partition)) as batches:
                first = (await anext(batches, []))[:1]
            if first and (first[0].recorded_ms < oldest or isinstance(decode_all(first)[0], str)):
                raise InputError(
                    f'partition {partition}, offset {first[0].offset} of "{self.topic.name}" is '
                    "not in the database, and does not look like an event written since a loss; "
                    "nothing was changed. Is this the ledger's own topic? If the database is at "
                    "fault, use `queueledger rebuild --from kafka`. To merge the two, add --force"
                )

    async def _compare_all(
        self, shape: topic_replacement.TopicShape, *, renumber: bool
    ) -> list[_TopicState]:
        """Empty if the topic's settings or partition count rule it out as the log."""
        ends = await positions(self.driver) if shape.is_usable else {}
        return [await self._compare(at, end.sequence, renumber) for at, end in ends.items()]

    async def _compare(self, partition: int, count: int, renumber: bool) -> _TopicState:
        matched, has_moved = self.starts[partition].sequence, False
        first, _ = await offsets_of(self.topic, TopicPartition(self.topic.name, partition))
        if first and not (matched := await self._first_in_topic(partition)):
            return _TopicState(0, False, False, False)
        async with aclosing(topic_entries(self.topic, partition)) as entries:
            async for page in pages(self.driver, partition, matched, count):
                moved = {}
                for row in page:
                    entry = await anext(entries, None)
                    if entry is None or entry[1:] != row.entry[1:]:
                        return _TopicState(matched, entry is None, False, has_moved)
                    matched += 1
                    if entry.offset != row.offset:
                        moved[row.sequence] = entry.offset
                has_moved |= bool(moved)
                if moved and renumber:
                    await set_offsets(self.driver, partition, moved)
                self.progress(f"comparing partition {partition}", matched, count)
        return _TopicState(matched, True, True, has_moved)

    async def _first_in_topic(self, partition: int) -> int:
        """After which event a shortened partition goes on, or 0 if no expiry has shortened it.

        An expiry deletes from the topic first, and the database may be a backup from before one.
        """
        start, announced = self.starts[partition].sequence, self.announced.get(partition, 0)
        async with aclosing(topic_entries(self.topic, partition)) as entries:
            entry = await anext(entries, None)
        found = await events_at(self.driver, partition, [announced + 1])
        return announced if entry and [entry] == [row.entry for row in found] else start

    async def _unknown(
        self, shape: topic_replacement.TopicShape, partition: int
    ) -> AsyncGenerator[list[Entry]]:
        """The entries of a partition that the event table lacks."""
        if partition >= shape.partitions:
            return
        async with aclosing(topic_entries(self.topic, partition)) as entries:
            while batch := await _next_batch(entries):
                batch = [entry for entry in batch if entry.recorded_ms > self.expired_ms]
                if batch and (unknown := await entries_not_stored(self.driver, partition, batch)):
                    yield unknown

    async def _rescue(self, shape: topic_replacement.TopicShape) -> None:
        for partition in range(self.topic.partitions):
            async for batch in self._unknown(shape, partition):
                async with self.database.writing() as driver:
                    store = PartitionTables(driver, partition)
                    position = await store.lock(Feed.RESTORING)
                    numbered = enumerate(batch, position.next_offset)
                    entries = [entry._replace(offset=offset) for offset, entry in numbered]
                    await project(store, position, entries)
                self.rescued += len(batch)

    async def _write(self, matched: Sequence[int]) -> None:
        ends = await positions(self.driver)
        total = sum(end.sequence for end in ends.values())
        self.written, done = 0, sum(matched)
        if any(start.sequence for start in self.starts.values()):
            await skip_first_offsets(self.topic)
        async with producing(self.topic, "restorer") as producer:
            for partition, end in ends.items():
                async for page in pages(self.driver, partition, matched[partition], end.sequence):
                    messages = [Message(partition, self._key(row), row.payload) for row in page]
                    times: Sequence[int] = [row.recorded_ms for row in page]
                    async with deadline("writing"):
                        await producer.begin_transaction()
                        await send(producer, self.topic.name, messages, {partition: times})
                        await producer.commit_transaction()
                    self.written += len(page)
                    self.progress("writing", done + self.written, total)

    def _key(self, row: StoredEvent) -> bytes:
        event = event_of(row)
        if type(event) is ObjectEvent:
            return route(event.source, event.data.namespace, self.topic.partitions)[1]
        return event.source.encode() if event else b""


async def _next_batch(entries: AsyncIterator[Entry]) -> list[Entry]:
    batch, size = [], 0
    async for entry in entries:
        batch.append(entry)
        size += len(entry.payload)
        if len(batch) == PAGE_EVENTS or size > PAGE_BYTES:
            break
    return batch
