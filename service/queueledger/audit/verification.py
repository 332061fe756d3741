"""Checking the live system: the event table's chain, Kafka's copy, and the ledger itself."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from typing import NamedTuple

import msgspec

from queueledger.audit.chain_check import (
    Chain,
    PageCallback,
    ProgressCallback,
    TrustedHead,
    check_partitions,
    heads_of,
    no_progress,
    place,
)
from queueledger.audit.opening_check import OpeningCallback, check_opening
from queueledger.audit.shadow_ledger import ShadowLedger
from queueledger.billing.statements import closes
from queueledger.domain.accounting.events import Entry
from queueledger.domain.errors import IntegrityError, QueueledgerError
from queueledger.eventlog.partition_reader import topic_entries
from queueledger.eventlog.topic import Topic
from queueledger.opening.announcements import announced_cut
from queueledger.snapshots.format import SnapshotError
from queueledger.store import opening_records
from queueledger.store.database import Database, Driver, driver_of
from queueledger.store.digest import DIGESTED
from queueledger.store.event_blocks import StoredEvent
from queueledger.store.event_repairs import event_beyond_end
from queueledger.store.events import events_at, pages, positions
from queueledger.store.expiry import log_start
from queueledger.store.partitions import Position
from queueledger.store.record_blocks import UnreadableRowError
from queueledger.store.shadow_schema import (
    DERIVED,
    SCHEMA,
    DifferentRow,
    ShadowSchema,
    first_different_row,
)


class VerifyResult(NamedTuple):
    ends: dict[int, Position]
    problems: list[str]
    """The first in each partition or, if the log is intact, in each table."""


async def verify_live(
    database: Database,
    topic: Topic | None,
    heads: Sequence[TrustedHead] = (),
    *,
    ledger: bool = True,
    progress: ProgressCallback = no_progress,
    on_page: PageCallback | None = None,
    on_opening: OpeningCallback | None = None,
) -> VerifyResult:
    problems = []
    async with database.snapshot() as connection:
        driver = await driver_of(connection)
        ends = await positions(driver)
        check_partitions(heads, len(ends))
        starts, expired = await log_start(driver), await announced_cut(connection)
        if extra := await event_beyond_end(driver):
            problems.append(f"{place(*extra)}: the event lies beyond the log's end; it was added")
        # A close whose record is damaged shows when the ledger is compared.
        with suppress(msgspec.DecodeError, ValueError):
            for close in await closes(connection):
                heads = [*heads, *heads_of(close.cut, f"the close of {close.month}")]
    if topic:
        await topic.require()
    done, total = 0, sum(ends[at].sequence - starts[at].sequence for at in ends)
    try:
        await check_opening(database, on_opening)
    except (IntegrityError, SnapshotError) as error:
        return VerifyResult(ends, [str(error)])
    async with database.session() as driver:
        for partition, end in ends.items():
            try:
                chain, optional = (
                    Chain(partition, heads, starts[partition]),
                    expired.get(partition, 0),
                )
                async for count in check_log(driver, topic, chain, end, on_page, optional):
                    progress("checking the log", done := done + count, total)
            except IntegrityError as error:
                problems.append(str(error))
        if problems and await log_start(driver) != starts:
            raise QueueledgerError("a month expired while the log was being checked; check again")
    if ledger and not problems:
        problems = await _check_ledger(database, progress)
    return VerifyResult(ends, problems)


async def check_log(
    driver: Driver,
    topic: Topic | None,
    chain: Chain,
    end: Position,
    on_page: PageCallback | None = None,
    expired: int = 0,
) -> AsyncIterator[int]:
    """Check one partition; yields the number of events in each part that has passed.

    Events up to `expired` are not looked for in the topic, which they leave first.
    """
    first = await events_at(driver, chain.partition, [expired + 1]) if expired else []
    start = first[0].offset if first else 0
    async with aclosing(topic_entries(topic, chain.partition, end.next_offset, start)) as entries:
        async for page in pages(driver, chain.partition, chain.sequence, end.sequence):
            for row in page:
                chain.take(row)
                is_due = topic and row.sequence > expired
                if is_due and (entry := await anext(entries, None)) != row.entry:
                    raise _differs(row, entry)
            if on_page:
                on_page(page)
            yield len(page)
    chain.finish(end)


def _differs(row: StoredEvent, entry: Entry | None) -> IntegrityError:
    offset = min(row.offset, entry.offset) if entry else row.offset
    cause = "Kafka and the event table hold different events"
    if entry is None or entry.offset > row.offset:
        cause = "the event table has this event, but Kafka does not"
    elif entry.offset < row.offset:
        cause = "Kafka has this event, but the event table does not"
    return IntegrityError(f"{place(row.partition, offset, row.sequence)}: {cause}")


async def _check_ledger(database: Database, progress: ProgressCallback) -> list[str]:
    """Fold the log again into a shadow schema, and compare the two ledgers in one snapshot."""
    async with ShadowSchema.open(database, DERIVED) as shadow, AsyncExitStack() as stack:
        ledger = ShadowLedger(shadow, progress)
        await ledger.catch_up()
        await shadow.analyse()
        live = await driver_of(await ledger.level_snapshot(stack))
        problems = []
        if event := ledger.misfiled:
            problems.append(
                f"{place(event.partition, event.offset, event.sequence)}: "
                "the event is filed under the wrong object, so history misses it"
            )
        if await opening_records.differs_from(live, SCHEMA):
            problems.append("the table opening_records differs from the snapshot that it is from")
        for number, table in enumerate(DIGESTED):
            progress("comparing", number, len(DIGESTED))
            try:
                if row := await first_different_row(live, table):
                    problems.append(_describe(table, row))
            except UnreadableRowError as error:
                return [*problems, str(error)]
        return problems


def _describe(table: str, row: DifferentRow) -> str:
    where = f"{place(*row.last_event)}: " if row.last_event else ""
    cause = "has a row that does not follow" if row.is_live else "lacks a row that follows"
    return f"{where}the table {table} {cause} from the log: {row.text[:400]}"
