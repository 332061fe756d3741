"""Reading a fixed range of offsets from one partition."""

from collections.abc import AsyncGenerator, AsyncIterator

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition

from queueledger.domain.accounting.events import Entry
from queueledger.eventlog.topic import Topic, deadline


def entry_of(record: ConsumerRecord) -> Entry:
    return Entry(record.offset, record.timestamp, record.value or b"")


async def offsets_of(topic: Topic, partition: TopicPartition) -> tuple[int, int]:
    """Its first offset and its end, which counts transactions that are still open."""
    async with topic.consumer(isolation_level="read_uncommitted") as consumer, deadline("reading"):
        first = await consumer.beginning_offsets([partition])
        end = await consumer.end_offsets([partition])
    return first[partition], end[partition]


async def read_between(
    consumer: AIOKafkaConsumer, partition: TopicPartition, start: int, end: int
) -> AsyncIterator[list[ConsumerRecord]]:
    """The committed records in [start, end), in batches."""
    consumer.assign([partition])
    consumer.seek(partition, start)
    position = start
    while position < end:
        records: list[ConsumerRecord] = []
        async with deadline("reading"):
            # Transaction markers take up offsets, so only the position tells where we are.
            while not records and position < end:
                records = (await consumer.getmany(timeout_ms=50)).get(partition, [])
                position = await consumer.position(partition)
        if wanted := [record for record in records if record.offset < end]:
            yield wanted


async def topic_entries(
    topic: Topic | None, number: int, before: int | None = None, start: int = 0
) -> AsyncGenerator[Entry]:
    """All that one partition holds now, or those in a range of offsets."""
    if topic:
        partition = TopicPartition(topic.name, number)
        first, end = await offsets_of(topic, partition)
        async with topic.consumer() as consumer:
            last = end if before is None else min(end, before)
            async for records in read_between(consumer, partition, max(first, start), last):
                for record in records:
                    yield entry_of(record)
