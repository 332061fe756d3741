"""Taking a snapshot of the ledger, a batch of records at a time."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import IO

from msgspec import Raw

from queueledger.domain.accounting.events import ObjectEvent, read_event
from queueledger.domain.accounting.facts import SnapshotInfo
from queueledger.domain.accounting.records import (
    RecordKey,
    RecordSelector,
    decode_record,
    encode_record,
)
from queueledger.domain.errors import InputError
from queueledger.domain.instants import Instant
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
    SnapshotWriter,
)
from queueledger.store import snapshot_rows
from queueledger.store.database import Connection, Driver, driver_of
from queueledger.store.events import events_at, positions
from queueledger.store.finished_records import all_records
from queueledger.store.partition_tables import PartitionTables
from queueledger.store.subject_events import Selection, subject_groups


async def take_snapshot(connection: Connection, since: Instant, file: IO[bytes]) -> SnapshotInfo:
    """Write it to the empty `file`. `connection` must see the ledger at one moment."""
    writer = SnapshotWriter(file)
    async for lines in snapshot_lines(connection, since):
        await asyncio.to_thread(writer.add, lines)
    return writer.finish(since)


async def snapshot_lines(connection: Connection, since: Instant) -> AsyncIterator[list[Line]]:
    """In batches. A partition's records come in no particular order."""
    driver = await driver_of(connection)
    carried = await _carried_events(driver)
    quarantined = await snapshot_rows.quarantined_counts(driver)
    for partition, end in (await positions(driver)).items():
        store = PartitionTables(driver, partition)
        marks = dict(sorted((await store.load_watermarks()).items()))
        count = quarantined.get(partition, 0)
        yield [PartitionLine(partition, end.sequence, end.head.hex(), count, marks)]
        yield [
            EventLine(row.sequence, row.recorded_ms, row.chain.hex(), row.payload.decode())
            for row in carried.get(partition, CarriedEvents()).in_order()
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
    batches = all_records(store.driver, store.partition, since, WHOLE_KINDS, OMITTED_KINDS)
    async for batch in batches:
        texts, selectors = await asyncio.to_thread(choose, batch)
        for record in await store.load_selected(selectors):
            if not is_recent(record, since) and record.key not in added:
                added.add(record.key)
                texts.append(encode_record(record))
        yield texts


async def _carried_events(driver: Driver) -> dict[int, CarriedEvents]:
    carried: dict[int, CarriedEvents] = {}
    for kind in (*ARRIVING_KINDS, *QUEUE_KINDS):
        for partition, pages in [g async for g in subject_groups(driver, Selection.under(kind))]:
            own = carried.setdefault(partition, CarriedEvents())
            for page in pages:
                for row in sorted(await events_at(driver, partition, page)):
                    with suppress(InputError):  # The fold has quarantined it.
                        if type(event := read_event(row.payload)) is ObjectEvent:
                            own.add(row, event)
    return carried
