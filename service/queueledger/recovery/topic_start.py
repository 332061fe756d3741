"""Finding the opening that a topic goes on from, once its early events have expired.

A broker that crashes soon after an expiry serves the deleted records again, in some partitions or
in all. So a topic may begin well before the only opening that is left.
"""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from aiokafka import TopicPartition

from queueledger.billing.statements import PARTITION
from queueledger.domain.accounting.facts import ExpiryFact
from queueledger.domain.accounting.hash_chain import link
from queueledger.domain.errors import InputError, IntegrityError, QueueledgerError
from queueledger.eventlog.partition_reader import offsets_of, topic_entries
from queueledger.eventlog.topic import Topic
from queueledger.opening.announcements import expiries_among
from queueledger.opening.files import ArchiveFolder, opening_name
from queueledger.opening.format import Opening
from queueledger.opening.stored import stored_opening
from queueledger.store.database import Database


def lost_offsets(partition: int) -> IntegrityError:
    return IntegrityError(
        f"partition {partition}, offset 0: Kafka has lost the first offsets; "
        "rebuild from the event table or an archive"
    )


class TopicStart(NamedTuple):
    opening: Opening | None
    """None if the topic has the whole log."""
    offsets: list[int]
    """Where to read each partition from."""


@asynccontextmanager
async def start_of_topic(
    topic: Topic, live: Database, archive_dir: Path | None
) -> AsyncIterator[TopicStart]:
    """With the earliest opening that fits, from the database or else the archive folder."""
    parts = [TopicPartition(topic.name, number) for number in range(topic.partitions)]
    firsts = [(await offsets_of(topic, part))[0] for part in parts]
    if not any(firsts):
        yield TopicStart(None, firsts)
        return
    async with AsyncExitStack() as files:
        stored = None
        async with live.snapshot() as connection:
            with suppress(IntegrityError):  # The folder's copy can put it right.
                stored = await files.enter_async_context(stored_opening(connection))
        failure: QueueledgerError = lost_offsets(firsts.index(max(firsts)))
        for event, expiry in await _expiries(topic, stored):
            if (offsets := await _offsets_after(topic, expiry, firsts)) is None:
                continue
            try:
                if stored and stored.event == event:
                    opening = stored
                else:
                    folder = _folder(archive_dir, expiry)
                    opening = files.enter_context(folder.opening(event, expiry))
            except QueueledgerError as error:
                failure = error
            else:
                yield TopicStart(opening, offsets)
                return
        raise failure


async def _expiries(topic: Topic, stored: Opening | None) -> list[tuple[bytes, ExpiryFact]]:
    """In order of cut. Of those with one cut, the one that took effect, or else the latest."""
    found: list[tuple[bytes, ExpiryFact]] = []
    async with aclosing(topic_entries(topic, PARTITION)) as entries:
        async for entry in entries:
            found += expiries_among([entry])
    found += [(stored.event, stored.expiry)] if stored else []
    whole = [each for each in reversed(found) if len(each[1].cut) == topic.partitions]
    return sorted(whole, key=lambda each: sum(point.sequence for point in each[1].cut))


async def _offsets_after(topic: Topic, expiry: ExpiryFact, firsts: list[int]) -> list[int] | None:
    """None if the topic does not go on from its cut."""
    offsets = [point.next_offset for point in expiry.cut]
    if offsets[PARTITION] >= firsts[PARTITION] and await _goes_on_at(
        topic, expiry, offsets[PARTITION]
    ):
        is_whole = all(first <= offset for first, offset in zip(firsts, offsets, strict=True))
        return offsets if is_whole else None
    # A topic that has been restored since has other offsets.
    return firsts if await _goes_on_at(topic, expiry, firsts[PARTITION]) else None


async def _goes_on_at(topic: Topic, expiry: ExpiryFact, offset: int) -> bool:
    async with aclosing(topic_entries(topic, PARTITION, start=offset)) as entries:
        entry = await anext(entries, None)
    with suppress(ValueError):
        head = bytes.fromhex(expiry.cut[PARTITION].head)
        return bool(entry and link(head, entry.recorded_ms, entry.payload).hex() == expiry.first)
    return False


def _folder(path: Path | None, expiry: ExpiryFact) -> ArchiveFolder:
    if path is None:
        raise InputError(
            f"the topic's events up to the close of {expiry.month} have expired, and the database "
            f"lacks their totals; give --archive-dir with the file {opening_name(expiry)}"
        )
    return ArchiveFolder(path)
