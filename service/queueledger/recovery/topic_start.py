"""Finding the opening that a topic goes on from, once its early events have expired."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from pathlib import Path

from aiokafka import TopicPartition

from queueledger.billing.close_publisher import PARTITION
from queueledger.domain.accounting.events import Entry
from queueledger.domain.accounting.facts import ExpiryFact
from queueledger.domain.accounting.hash_chain import link
from queueledger.domain.errors import InputError, IntegrityError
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


@asynccontextmanager
async def opening_of_topic(
    topic: Topic, live: Database, archive_dir: Path | None
) -> AsyncIterator[Opening | None]:
    """From the database or else the archive folder. None if the topic has the whole log."""
    parts = (TopicPartition(topic.name, number) for number in range(topic.partitions))
    shortened = [part.partition for part in parts if (await offsets_of(topic, part))[0]]
    if not shortened:
        yield None
        return
    async with AsyncExitStack() as files:
        async with aclosing(topic_entries(topic, PARTITION)) as entries:
            if (first := await anext(entries, None)) is None:
                raise lost_offsets(shortened[0])
            found = None
            async with live.snapshot() as connection:
                with suppress(IntegrityError):  # The folder's copy can put it right.
                    found = await files.enter_async_context(stored_opening(connection))
            if not (found and _begins_with(found.expiry, first)):
                if (latest := await _latest_expiry(entries, first)) is None:
                    raise lost_offsets(shortened[0])
                found = files.enter_context(_folder(archive_dir, latest[1]).opening(*latest))
        yield found


def _begins_with(expiry: ExpiryFact, first: Entry) -> bool:
    head = bytes.fromhex(expiry.cut[PARTITION].head)
    return link(head, first.recorded_ms, first.payload).hex() == expiry.first


async def _latest_expiry(
    entries: AsyncIterator[Entry], first: Entry
) -> tuple[bytes, ExpiryFact] | None:
    latest = None
    async for entry in entries:
        for found in expiries_among([entry]):
            with suppress(ValueError, IndexError):
                latest = found if _begins_with(found[1], first) else latest
    return latest


def _folder(path: Path | None, expiry: ExpiryFact) -> ArchiveFolder:
    if path is None:
        raise InputError(
            f"the topic's events up to the close of {expiry.month} have expired, and the database "
            f"lacks their totals; give --archive-dir with the file {opening_name(expiry)}"
        )
    return ArchiveFolder(path)
