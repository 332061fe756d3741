"""Checking the live system: the event table's chain, Kafka's copy, and the ledger itself."""

from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from typing import NamedTuple

import asyncpg
import msgspec
from aiokafka import TopicPartition
from sqlalchemy.ext.asyncio import AsyncConnection

from queueledger.audit.chain_check import (
    Chain,
    IntegrityError,
    ProgressCallback,
    TrustedHead,
    anchors_of,
    check_partitions,
    no_progress,
    place,
)
from queueledger.billing.statements import closes
from queueledger.domain.accounting.events import Entry
from queueledger.eventlog.partition_reader import entry_of, offsets_of, read_between
from queueledger.eventlog.topic import Topic
from queueledger.recovery.rebuild import Follower
from queueledger.store.database import LONG_SECONDS, Database, Driver, driver_of
from queueledger.store.digest import DIGESTED, rows_query, unreadable_row
from queueledger.store.events import StoredEvent, pages, positions
from queueledger.store.partitions import Position
from queueledger.store.shadow_schema import DERIVED, SCHEMA, ShadowSchema

_STRAY = """
SELECT events.partition, log_offset, events.sequence
FROM events LEFT JOIN partitions USING (partition)
WHERE events.sequence NOT BETWEEN 1 AND coalesce(partitions.sequence, 0) LIMIT 1
"""


class VerifyResult(NamedTuple):
    ends: dict[int, Position]
    flaws: list[str]
    """The first of each partition or, if the log is sound, of each table."""


async def verify_live(
    database: Database,
    topic: Topic | None,
    anchors: Sequence[TrustedHead] = (),
    *,
    ledger: bool = True,
    progress: ProgressCallback = no_progress,
) -> VerifyResult:
    flaws = []
    async with database.snapshot() as connection:
        driver = await driver_of(connection)
        ends = await positions(driver)
        check_partitions(anchors, len(ends))
        if stray := await driver.fetchrow(_STRAY, timeout=LONG_SECONDS):
            flaws.append(f"{place(*stray)}: the event lies beyond the log's end; it was added")
        # A close whose record is damaged shows when the ledger is compared.
        with suppress(msgspec.DecodeError, ValueError):
            for close in await closes(connection):
                anchors = [*anchors, *anchors_of(close.cut, f"the close of {close.month}")]
    if topic:
        await topic.require()
    done, total = 0, sum(end.sequence for end in ends.values())
    driver = await database.connect()
    try:
        for partition, end in ends.items():
            try:
                async for count in check_log(driver, topic, Chain(partition, anchors), end):
                    progress("checking the log", done := done + count, total)
            except IntegrityError as flaw:
                flaws.append(str(flaw))
    finally:
        await driver.close()
    if ledger and not flaws:
        flaws = await _check_ledger(database, progress)
    return VerifyResult(ends, flaws)


async def check_log(
    driver: Driver, topic: Topic | None, chain: Chain, end: Position
) -> AsyncIterator[int]:
    """Check one partition; yields the number of events in each part that has passed."""
    async with aclosing(topic_entries(topic, chain.partition, end.next_offset)) as entries:
        async for page in pages(driver, chain.partition, 0, end.sequence):
            for row in page:
                chain.take(row)
                if topic and (entry := await anext(entries, None)) != row.entry:
                    raise _differs(row, entry)
            yield len(page)
    chain.finish(end)


async def topic_entries(
    topic: Topic | None, number: int, before: int | None = None
) -> AsyncGenerator[Entry, None]:
    """All that one partition holds now, or those before an offset."""
    if topic:
        partition = TopicPartition(topic.name, number)
        first, end = await offsets_of(topic, partition)
        async with topic.consumer() as consumer:
            last = end if before is None else min(end, before)
            async for records in read_between(consumer, partition, first, last):
                for record in records:
                    yield entry_of(record)


def _differs(row: StoredEvent, entry: Entry | None) -> IntegrityError:
    offset = min(row.offset, entry.offset) if entry else row.offset
    cause = "Kafka and the event table hold different events"
    if entry is None or entry.offset > row.offset:
        cause = "the event table has this event, but Kafka does not"
    elif entry.offset < row.offset:
        cause = "Kafka has this event, but the event table does not"
    return IntegrityError(f"{place(row.partition, offset, row.sequence)}: {cause}")


async def _check_ledger(database: Database, progress: ProgressCallback) -> list[str]:
    """Fold the log again beside the ledger, and compare the two in one snapshot."""
    async with ShadowSchema.open(database, DERIVED) as beside, AsyncExitStack() as stack:
        snapshots: list[AsyncConnection] = []

        async def take_snapshot(_: Driver) -> None:
            snapshots.append(await stack.enter_async_context(database.snapshot()))
            await snapshots[0].exec_driver_sql("SELECT FROM partitions")

        follower = await Follower.of(beside, progress)
        await follower.catch_up()
        await beside.analyse()
        await follower.level(take_snapshot)
        flaws, driver = [], await driver_of(snapshots[0])
        if where := follower.folder.mislabelled:
            flaws.append(
                f"{where}: the event is filed under the wrong object, so history misses it"
            )
        for number, table in enumerate(DIGESTED):
            progress("comparing", number, len(DIGESTED))
            try:
                if flaw := await _compare(driver, table):
                    flaws.append(flaw)
            except asyncpg.DataError as error:
                return [*flaws, unreadable_row(table, error)]
        return flaws


async def _compare(driver: Driver, table: str) -> str | None:
    row = await driver.fetchrow(
        f"SELECT holder, line, sum(side) FROM (SELECT *, 1 AS side FROM ({rows_query(table)}) AS a"
        f" UNION ALL SELECT *, -1 FROM ({rows_query(table, SCHEMA)}) AS b) AS either"
        " GROUP BY holder, line HAVING sum(side) <> 0 ORDER BY 3 DESC, 2 LIMIT 1",
        timeout=LONG_SECONDS,
    )
    if row is None:
        return None
    holder, line, side = row
    cause = "has a row that does not follow" if side > 0 else "lacks a row that follows"
    return f"{await _origin(driver, holder)}the table {table} {cause} from the log: {line[:400]}"


async def _origin(driver: Driver, holder: str | None) -> str:
    """The last event of the object that a row is about."""
    row = await driver.fetchrow(
        f"SELECT events.partition, log_offset, sequence FROM {SCHEMA}.records JOIN events"
        " ON subject = kind || '/' || namespace || '/'"
        " || (convert_from(record, 'UTF8')::jsonb->>'name')"
        " WHERE uid = $1 ORDER BY sequence DESC LIMIT 1",
        holder,
    )
    return f"{place(*row)}: " if row else ""
