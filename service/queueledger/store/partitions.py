"""The log as the database keeps it: each partition's position, events and chain."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from queueledger.domain.accounting.events import Entry
from queueledger.domain.accounting.hash_chain import GENESIS, link
from queueledger.domain.errors import FatalError
from queueledger.store.database import Database, Driver


class Feed(StrEnum):
    KAFKA = "kafka"
    DIRECT = "direct"
    RESTORING = "restoring"
    """The topic is being written from the event table, which must stand still meanwhile."""


class PausedError(OSError):
    """To a writer, an outage like any other: it tries again."""


class Position(NamedTuple):
    next_offset: int
    sequence: int
    """How many events the partition has had. Unlike offsets, sequences have no holes."""
    head: bytes


async def prepare_partitions(database: Database, count: int, feed: Feed) -> None:
    """Create the partitions, or make sure that this is how they have always been fed."""
    async with database.writing() as driver:
        await driver.execute("LOCK partitions IN SHARE ROW EXCLUSIVE MODE")
        rows = await driver.fetch("SELECT feed, sequence FROM partitions")
        if len(rows) == count and rows[0]["feed"] == feed:
            return
        if not any(row["sequence"] for row in rows):
            await driver.execute("DELETE FROM partitions")
            await driver.execute(
                "INSERT INTO partitions (partition, feed, next_offset, sequence, head)"
                " SELECT generate_series(0, $1 - 1), $2, 0, 0, $3",
                *(count, feed, GENESIS),
            )
        elif len(rows) != count:
            raise FatalError(
                f"this ledger's log has {len(rows)} partitions, not {count}; "
                f"set QUEUELEDGER_PARTITIONS={len(rows)}"
            )
        elif feed is Feed.DIRECT:
            raise FatalError("this ledger is fed from Kafka; set QUEUELEDGER_KAFKA_BOOTSTRAP")
        else:
            raise FatalError(
                "this ledger holds events that are not in Kafka; "
                "copy them there with `queueledger rebuild --topic`"
            )


async def lock_position(driver: Driver, partition: int, feed: Feed | None = None) -> Position:
    """Whoever holds this lock is the partition's only writer, whatever Kafka's group thinks."""
    [(fed_by, *position)] = await driver.fetch(
        "SELECT feed, next_offset, sequence, head FROM partitions WHERE partition = $1 FOR UPDATE",
        partition,
    )
    if fed_by == Feed.RESTORING and feed is not Feed.RESTORING:
        raise PausedError(
            "the log must be copied to Kafka first; unless that is under way, "
            "run `queueledger rebuild --topic`"
        )
    if fed_by == Feed.KAFKA and feed is Feed.DIRECT:
        raise FatalError("this ledger is fed from Kafka; set QUEUELEDGER_KAFKA_BOOTSTRAP")
    return Position(*position)


async def last_entry(driver: Driver, partition: int) -> Entry | None:
    row = await driver.fetchrow(
        "SELECT log_offset, recorded_ms, payload FROM events"
        " WHERE partition = $1 ORDER BY sequence DESC LIMIT 1",
        partition,
    )
    return None if row is None else Entry(*row)


async def append_events(
    driver: Driver,
    partition: int,
    position: Position,
    entries: Sequence[Entry],
    subjects: Sequence[str | None],
) -> Position:
    """Chain and store every entry, repeats and unreadable ones too: the table is the log's copy."""
    _, sequence, head = position
    rows = []
    for (offset, recorded_ms, payload), subject in zip(entries, subjects, strict=True):
        sequence += 1
        head = link(head, recorded_ms, payload)
        rows.append((sequence, offset, recorded_ms, partition, head, payload, subject))
    columns = ["sequence", "log_offset", "recorded_ms", "partition", "chain", "payload", "subject"]
    await driver.copy_records_to_table("events", records=rows, columns=columns)
    reached = Position(entries[-1].offset + 1, sequence, head)
    await driver.execute(
        "UPDATE partitions SET next_offset = $2, sequence = $3, head = $4 WHERE partition = $1",
        *(partition, *reached),
    )
    return reached
