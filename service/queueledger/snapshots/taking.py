"""Taking a snapshot of the ledger, a batch of records at a time."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from typing import IO

from msgspec import Raw

from queueledger.domain.accounting.events import ObjectEvent, read_event
from queueledger.domain.accounting.facts import CloseFact, GpuActivityFact, SnapshotInfo
from queueledger.domain.accounting.records import (
    RecordKey,
    RecordSelector,
    decode_record,
    encode_record,
)
from queueledger.domain.errors import InputError
from queueledger.domain.instants import DAY, Instant
from queueledger.snapshots.content import (
    ARRIVING_KINDS,
    OMITTED_KINDS,
    QUEUE_KINDS,
    WHOLE_KINDS,
    CarriedEvents,
    earlier_context,
    is_recent,
)
from queueledger.snapshots.format import (
    EventLine,
    GapLine,
    Line,
    PartitionLine,
    RecordLine,
    SnapshotError,
    SnapshotWriter,
)
from queueledger.snapshots.loading import earlier_events, start_of
from queueledger.snapshots.parts import stored_snapshot
from queueledger.store import snapshot_rows
from queueledger.store.database import Connection, Driver, driver_of
from queueledger.store.event_blocks import StoredEvent
from queueledger.store.events import cut_of, positions
from queueledger.store.finished_records import all_records
from queueledger.store.partition_tables import PartitionTables
from queueledger.store.subject_events import Selection, selected_events


async def take_snapshot(
    connection: Connection, since: Instant, file: IO[bytes], previous: CloseFact | None = None
) -> SnapshotInfo:
    """Write it to the empty `file`. `connection` must see the ledger at one moment."""
    writer = SnapshotWriter(file)
    async for lines in snapshot_lines(connection, since, previous):
        await asyncio.to_thread(writer.add, lines)
    return writer.finish(since)


async def snapshot_lines(
    connection: Connection, since: Instant, previous: CloseFact | None = None
) -> AsyncIterator[list[Line]]:
    """In batches. A partition's records come in no particular order."""
    driver = await driver_of(connection)
    carried = await _carried_events(connection, previous)
    quarantined = await snapshot_rows.quarantined_counts(driver)
    for partition, end in (await positions(driver)).items():
        store = PartitionTables(driver, partition)
        marks = dict(sorted((await store.load_watermarks()).items()))
        count = quarantined.get(partition, 0)
        yield [PartitionLine(partition, end.sequence, end.head.hex(), count, marks)]
        yield [
            EventLine(row.sequence, row.recorded_ms, row.chain.hex(), row.payload.decode())
            for row in carried[partition].in_order()
        ]
        async for batch in _records(store, since):
            yield [RecordLine(Raw(each)) for each in batch]
    yield [GapLine(*row) for row in await snapshot_rows.gaps_since(driver, since)]


async def _records(store: PartitionTables, since: Instant) -> AsyncIterator[list[bytes]]:
    def choose(batch: list[bytes]) -> tuple[list[bytes], list[RecordSelector]]:
        kept = [
            (text, record)
            for text, record in zip(batch, map(decode_record, batch), strict=True)
            if record.kind in WHOLE_KINDS or is_recent(record, since)
        ]
        return [text for text, _ in kept], earlier_context([each for _, each in kept], since)

    added: set[RecordKey] = set()
    async for batch in _candidates(store.driver, store.partition, since):
        texts, selectors = await asyncio.to_thread(choose, batch)
        for record in await store.load_selected(selectors):
            if not is_recent(record, since) and record.key not in added:
                added.add(record.key)
                texts.append(encode_record(record))
        yield texts


async def _candidates(driver: Driver, partition: int, since: Instant) -> AsyncIterator[list[bytes]]:
    """GPU activity is never removed, so it is found by its time."""
    omitted = (*OMITTED_KINDS, GpuActivityFact.kind)
    async for batch in all_records(driver, partition, since, WHOLE_KINDS, omitted):
        yield batch
    async for batch in snapshot_rows.activity_within(driver, partition, max(since - DAY, 0)):
        yield batch


async def _carried_events(
    connection: Connection, previous: CloseFact | None
) -> dict[int, CarriedEvents]:
    """By partition. Those of the previous snapshot spare reading the log before its cut."""
    driver, after = await driver_of(connection), None
    carried: dict[int, CarriedEvents] = defaultdict(CarriedEvents)

    def add(rows: Iterable[StoredEvent]) -> None:
        for row in rows:
            with suppress(InputError):  # The fold has quarantined it.
                if type(event := read_event(row.payload)) is ObjectEvent:
                    carried[row.partition].add(row, event)

    ends = await positions(driver)
    if previous and all(at.sequence <= ends[at.partition].sequence for at in previous.cut):
        with suppress(SnapshotError):
            async with stored_snapshot(connection, previous) as snapshot:
                add(await asyncio.to_thread(earlier_events, snapshot))
            after = cut_of(start_of(previous.cut))
    for kind in (*ARRIVING_KINDS, *QUEUE_KINDS):
        async for page in selected_events(driver, Selection.under(kind), after):
            await asyncio.to_thread(add, page)
    return carried
