"""Writing the log to Kafka.

Each write is a transaction. A collector's transactional id is its cluster's, so beginning a term
fences the one before, and a checkpoint commits together with the events that it covers.
"""

import asyncio
import hashlib
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

import msgspec
from aiokafka import AIOKafkaProducer, TopicPartition

from queueledger.domain.accounting.events import Message
from queueledger.eventlog.interface import MAX_EVENT_BYTES, LogError, by_partition
from queueledger.eventlog.partition_reader import offsets_of, read_between
from queueledger.eventlog.topic import DEADLINE_SECONDS, Topic, close_quietly, deadline


class _SavedCheckpoint(msgspec.Struct):
    """A checkpoint, and the last event before it: proof that the topic is still the same one."""

    checkpoint: bytes
    partition: int
    offset: int
    digest: bytes


@dataclass(frozen=True)
class KafkaLog:
    topic: Topic

    @property
    def partitions(self) -> int:
        return self.topic.partitions

    @asynccontextmanager
    async def term(self, cluster: str) -> AsyncIterator[_KafkaTerm]:
        async with producing(self.topic, f"collector.{cluster}") as producer:
            await self._complete_hanging(producer)
            # Read after fencing, so that the earlier term can add nothing more.
            saved = await self._read_checkpoint(cluster.encode())
            reached = {saved.partition: saved.offset} if saved else {}
            checkpoint = saved.checkpoint if saved else None
            yield _KafkaTerm(self.topic, producer, cluster.encode(), checkpoint, reached)

    async def append(self, messages: Sequence[Message]) -> dict[int, int]:
        async with producing(self.topic, f"append.{uuid.uuid4()}") as producer, deadline("writing"):
            await producer.begin_transaction()
            last_offsets = await send(producer, self.topic.name, messages)
            await producer.commit_transaction()
        return last_offsets

    async def _complete_hanging(self, producer: AIOKafkaProducer) -> None:
        """Commit an empty transaction on every partition.

        A broker that is shutting down can record a commit as complete without writing its markers.
        Readers then wait for ever, unless the same producer id ends another transaction there.
        """
        events = (TopicPartition(self.topic.name, number) for number in range(self.partitions))
        async with deadline("writing"):
            await producer.begin_transaction()
            for partition in (TopicPartition(self.topic.checkpoints, 0), *events):
                producer._txn_manager.maybe_add_partition_to_txn(partition)
            await producer.commit_transaction()

    async def _read_checkpoint(self, key: bytes) -> _SavedCheckpoint | None:
        saved = await self._last_saved(key)
        if saved is None or saved.partition >= self.partitions:
            return None
        partition = TopicPartition(self.topic.name, saved.partition)
        first, end = await offsets_of(self.topic, partition)
        if first <= saved.offset < end:
            async with self.topic.consumer() as consumer:
                async for [record] in read_between(
                    consumer, partition, saved.offset, saved.offset + 1
                ):
                    if hashlib.sha256(record.value or b"").digest() == saved.digest:
                        return saved
        return None

    async def _last_saved(self, key: bytes) -> _SavedCheckpoint | None:
        """Search backward from the end, in ever larger ranges."""
        partition = TopicPartition(self.topic.checkpoints, 0)
        first, end = await offsets_of(self.topic, partition)
        length = 64
        async with self.topic.consumer() as consumer:
            while end > first:
                start = max(end - length, first)
                values = [
                    record.value
                    async for records in read_between(consumer, partition, start, end)
                    for record in records
                    if record.key == key
                ]
                if values:
                    return (
                        msgspec.json.decode(values[-1], type=_SavedCheckpoint)
                        if values[-1]
                        else None
                    )
                end, length = start, min(length * 8, 100_000)
        return None


@dataclass
class _KafkaTerm:
    topic: Topic
    producer: AIOKafkaProducer
    key: bytes
    checkpoint: bytes | None
    _reached: dict[int, int]
    """The last offset that is known to be taken, by partition."""
    _last: tuple[int, int, bytes] | None = None

    async def publish(self, messages: Sequence[Message], checkpoint: bytes | None) -> None:
        async with deadline("writing"):
            await self.producer.begin_transaction()
            last_offsets = await send(self.producer, self.topic.name, messages)
            self._advance(messages, last_offsets)
            if messages:
                partition, _, payload = messages[-1]
                self._last = partition, last_offsets[partition], hashlib.sha256(payload).digest()
            if checkpoint is not None:
                # With no event to tie it to, the old checkpoint is erased and none is saved.
                saved = self._last and msgspec.json.encode(
                    _SavedCheckpoint(checkpoint, *self._last)
                )
                await self.producer.send_and_wait(self.topic.checkpoints, saved, self.key, 0)
            await self.producer.commit_transaction()

    def _advance(self, messages: Sequence[Message], last_offsets: dict[int, int]) -> None:
        """A broker lets a producer carry on in a re-created topic, as if nothing had been lost."""
        for partition, sent in by_partition(messages).items():
            if last_offsets[partition] - len(sent) < self._reached.get(partition, -1):
                raise LogError(f'the topic "{self.topic.name}" was re-created or truncated')
        self._reached |= last_offsets


@asynccontextmanager
async def producing(
    topic: Topic, purpose: str, *, prepare: bool = True
) -> AsyncIterator[AIOKafkaProducer]:
    """A transactional producer. After any error it is broken for good and must be left."""
    if prepare:
        await topic.prepare(to_write=True)
    producer = AIOKafkaProducer(
        **topic.client_options(),
        transactional_id=f"{topic.name}.{purpose}",
        # A dead writer's open transaction holds up every reader until it times out.
        transaction_timeout_ms=DEADLINE_SECONDS * 1000,
        compression_type="zstd",
        max_batch_size=2**19,
        max_request_size=2 * MAX_EVENT_BYTES,
        retry_backoff_ms=20,
    )
    try:
        async with deadline("connecting"):
            await producer.start()
        yield producer
    finally:
        await close_quietly(producer.stop)
        # If the broker is gone, `stop` times out half way and the sender would retry for ever.
        if (sending := producer._sender.sender_task) and not sending.done():
            producer._message_accumulator.fail_all(LogError("the producer was closed"))
            await close_quietly(producer._sender.close)
            await close_quietly(producer.client.close)


async def send(
    producer: AIOKafkaProducer,
    topic: str,
    messages: Sequence[Message],
    recorded_ms: dict[int, Sequence[int]] | None = None,
) -> dict[int, int]:
    """Send within the open transaction, and return the last offset in each partition.

    Every acknowledgement is awaited here, because a commit succeeds even if a send has failed.
    `recorded_ms` gives each partition's timestamps, for events that were first recorded elsewhere.
    """

    async def send_partition(partition: int, pending: list[Message]) -> int:
        times = recorded_ms[partition] if recorded_ms else [None] * len(pending)
        batch = producer.create_batch()
        for (_, key, payload), at in zip(pending, times, strict=True):
            while batch.append(key=key, value=payload, timestamp=at) is None:
                await (await producer.send_batch(batch, topic, partition=partition))
                batch = producer.create_batch()
        written = await (await producer.send_batch(batch, topic, partition=partition))
        return int(written.offset + batch.record_count() - 1)

    grouped = by_partition(messages)
    offsets = await asyncio.gather(*(send_partition(*item) for item in grouped.items()))
    return dict(zip(grouped, offsets, strict=True))
