"""Deleting the first records of the topic's partitions."""

from collections.abc import Mapping
from contextlib import aclosing

from aiokafka import TopicPartition
from aiokafka.admin import RecordsToDelete

from queueledger.domain.accounting.events import Entry, Message
from queueledger.eventlog.interface import LogError
from queueledger.eventlog.kafka_writer import producing, send
from queueledger.eventlog.partition_reader import offsets_of, topic_entries
from queueledger.eventlog.topic import Topic, deadline


async def delete_before(
    topic: Topic, offsets: Mapping[int, int], firsts: Mapping[int, Entry]
) -> None:
    """Only if `firsts` are the entries that each partition then begins with."""
    await require_entries(topic, firsts, offsets)
    await _delete(topic, offsets)


class DeletionCheck:
    """A broker that crashes can forget a deletion. While none has, a check is one request."""

    def __init__(self, topic: Topic) -> None:
        self._topic = topic
        self._empty: dict[int, tuple[int, Entry]] = {}
        """By partition, a first offset and an entry with only transactions' markers between."""

    async def delete_again(self, firsts: Mapping[int, Entry]) -> None:
        """Delete what lies before these entries."""
        if not firsts:
            return
        topic, back = self._topic, {}
        async with topic.consumer() as consumer, deadline("reading"):
            parts = [TopicPartition(topic.name, number) for number in firsts]
            starts = await consumer.beginning_offsets(parts)
        for (_, number), start in starts.items():
            first = firsts[number]
            if start < first.offset and self._empty.get(number) != (start, first):
                async with aclosing(topic_entries(topic, number, first.offset)) as earlier:
                    if await anext(earlier, None):
                        back[number] = first
                    else:
                        self._empty[number] = start, first
        if back:
            await delete_before(topic, {at: first.offset for at, first in back.items()}, back)


async def require_entries(
    topic: Topic, wanted: Mapping[int, Entry], offsets: Mapping[int, int] | None = None
) -> None:
    """Each must be in its partition and, with `offsets`, be the first from there on."""
    await topic.require()
    for number, entry in wanted.items():
        start = offsets[number] if offsets else entry.offset
        async with aclosing(topic_entries(topic, number, None, start)) as found:
            if await anext(found, None) != entry:
                raise LogError(
                    f'partition {number} of "{topic.name}" does not hold the event that the '
                    f"database has at offset {entry.offset}, so nothing was deleted from it"
                )


async def skip_first_offsets(topic: Topic) -> None:
    """For a new topic that is not to hold the log from its beginning.

    A projector with an empty database then finds that offsets are lost, and does not take the rest
    for a whole log.
    """
    parts = [TopicPartition(topic.name, number) for number in range(topic.partitions)]
    numbers = [part.partition for part in parts if not (await offsets_of(topic, part))[0]]
    if not numbers:
        return
    async with producing(topic, "restorer") as producer, deadline("writing"):
        await producer.begin_transaction()
        await send(producer, topic.name, [Message(number, b"", b"") for number in numbers])
        await producer.abort_transaction()
    await _delete(topic, dict.fromkeys(numbers, 1))


async def _delete(topic: Topic, before: Mapping[int, int]) -> None:
    async with topic.admin() as admin:
        await admin.delete_records(
            {
                TopicPartition(topic.name, at): RecordsToDelete(offset)
                for at, offset in before.items()
            }
        )
