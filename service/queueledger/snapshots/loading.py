"""Beginning an empty ledger from a snapshot."""

from collections.abc import Sequence

from queueledger.domain.accounting.events import ObjectEvent, read_event, subject_of
from queueledger.domain.accounting.facts import CutPoint
from queueledger.domain.accounting.records import decode_record
from queueledger.domain.batches import batches
from queueledger.snapshots.format import (
    EventLine,
    GapLine,
    Line,
    PartitionLine,
    RecordLine,
    Snapshot,
)
from queueledger.store import snapshot_rows
from queueledger.store.database import Database, commit_without_flush
from queueledger.store.event_blocks import StoredEvent
from queueledger.store.holdings import HoldingChanges
from queueledger.store.partition_tables import PartitionTables
from queueledger.store.partitions import Position

_BATCH_BYTES = 2**22
_BATCH_LINES = 4000


def start_of(cut: Sequence[CutPoint]) -> dict[int, Position]:
    """Where each partition stands, and so where its `Chain` starts, after a close's cut."""
    return {
        at.partition: Position(at.next_offset, at.sequence, bytes.fromhex(at.head)) for at in cut
    }


async def begin_ledger(
    database: Database, snapshot: Snapshot, start: dict[int, Position] | None = None
) -> None:
    """Fill the empty derived tables, so that the events after the close's cut can be folded.

    With `start`, the log is empty too: its partitions move there, and the event table gets the
    snapshot's few earlier events. `start` is the close's cut, but with the offsets of today.
    """
    partition = 0
    for batch in batches(snapshot.lines(), _size, _BATCH_BYTES, _BATCH_LINES):
        async with database.writing() as driver:
            await commit_without_flush(driver)
            by_partition: dict[int, list[Line]] = {}
            for line in batch:
                partition = line.partition if type(line) is PartitionLine else partition
                by_partition.setdefault(partition, []).append(line)
            for number, lines in by_partition.items():
                try:
                    await _save(PartitionTables(driver, number), lines, start)
                except (ValueError, *snapshot_rows.REFUSALS) as error:
                    raise snapshot.error(f"cannot be loaded ({error})") from None


def _size(line: Line) -> int:
    if type(line) is RecordLine:
        return len(line.record)
    return len(line.event) if type(line) is EventLine else 0


async def _save(
    store: PartitionTables, lines: Sequence[Line], start: dict[int, Position] | None
) -> None:
    driver, partition = store.driver, store.partition
    records, events, gaps, changes = [], [], [], HoldingChanges()
    for line in lines:
        match line:
            case PartitionLine():
                for cluster, watermark in line.watermarks.items():
                    await store.save_watermark(cluster, watermark)
                await snapshot_rows.add_quarantined(driver, partition, line.quarantined)
                if start:
                    await snapshot_rows.move_partition(driver, partition, start[partition])
            case RecordLine():
                records.append(record := decode_record(line.record))
                holdings, record.holdings = record.holdings, []
                changes.replace(record, holdings)
            case EventLine():
                events.append(stored_event(partition, line))
            case GapLine():
                gaps.append((line.cluster, line.kind, line.start, line.end))
    await store.save_records(records, {record.key for record in records})
    await store.save_holdings(changes)
    await snapshot_rows.add_gaps(driver, gaps)
    if start:
        await snapshot_rows.add_events(driver, events)


def earlier_events(snapshot: Snapshot) -> list[StoredEvent]:
    events, partition = [], 0
    for line in snapshot.lines():
        if type(line) is PartitionLine:
            partition = line.partition
        elif type(line) is EventLine:
            events.append(stored_event(partition, line))
    return events


def stored_event(partition: int, line: EventLine) -> StoredEvent:
    """A snapshot has no offsets, since they change. Here they are those of a log without holes."""
    event = read_event(payload := line.event.encode())
    subject = subject_of(event.data) if type(event) is ObjectEvent else None
    place = partition, line.sequence, line.sequence - 1
    return StoredEvent(*place, line.recorded_ms, payload, bytes.fromhex(line.chain), subject)
