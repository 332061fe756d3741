"""The snapshot of a close: what it has, and that a ledger which begins with it bills the same."""

import io
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from queueledger.billing import close_publisher
from queueledger.billing.close_computation import Terms, compute_closing
from queueledger.domain.accounting.facts import CutPoint
from queueledger.domain.accounting.records import decode_record
from queueledger.projector.folding import project
from queueledger.snapshots import parts
from queueledger.snapshots.format import (
    EventLine,
    PartitionLine,
    RecordLine,
    Snapshot,
    SnapshotError,
    SnapshotWriter,
)
from queueledger.snapshots.loading import begin_ledger, start_of
from queueledger.snapshots.parts import stored_snapshot
from queueledger.store.events import pages
from queueledger.store.migration import migrate
from queueledger.store.partition_tables import PartitionTables
from queueledger.store.partitions import Feed, prepare_partitions
from tests.audit.months import april, march
from tests.audit.support import new_database
from tests.support.story import PARTITIONS


async def test_a_ledger_that_begins_with_a_snapshot_closes_the_next_month_the_same(
    ledger, postgres, monkeypatch
):
    monkeypatch.setattr(parts, "PART_BYTES", 500)
    books = await march(ledger)
    await april(books, terms=Terms(final_through="2026-03"))
    (first, _), (second, statements) = (await books.stored()).values()

    async with (
        new_database(postgres) as database,
        ledger.database.snapshot() as connection,
        stored_snapshot(connection, first) as snapshot,
    ):
        lines = list(snapshot.lines())
        await migrate(database)
        await prepare_partitions(database, PARTITIONS, Feed.DIRECT)
        await begin_ledger(database, snapshot, start_of(first.cut))
        for start, end in zip(first.cut, second.cut, strict=True):
            async with ledger.database.writing() as source, database.writing() as driver:
                store = PartitionTables(driver, end.partition)
                async for page in pages(source, end.partition, start.sequence, end.sequence):
                    await project(store, await store.lock(), [row.entry for row in page])
        async with database.snapshot() as begun:
            again = await compute_closing(begun, "2026-04", "UTC", terms=Terms.of(second))

    assert again.statements == statements
    taken = "id", "closed", "author", "snapshot", "fingerprints", "adjustments"
    given = {name: getattr(second, name) for name in taken}
    assert replace(again.close, **given) == second
    assert (second.quarantined, len(second.gaps)) == (1, 1)
    records = [decode_record(line.record) for line in lines if type(line) is RecordLine]
    names = {(record.kind, record.name) for record in records}
    assert names >= {("PodGroup", "gone"), ("PodGroup", "awaited"), ("Reservation", "devices")}
    assert not {"brief", "old-row", "old-node"} & {name for _, name in names}
    assert [r.fact.end for r in records if r.kind == "GpuActivity"] == [first.end]
    # The card, and of the queue that moved once its first, its move and its latest event.
    assert sum(type(line) is EventLine for line in lines) == 4


async def test_a_close_stands_if_its_snapshot_fails(ledger, monkeypatch, caplog):
    async def fail(*_):
        raise OSError("no space left on device")

    monkeypatch.setattr(close_publisher, "take_snapshot", fail)
    [(close, statements)] = (await (await march(ledger)).stored()).values()
    assert statements
    assert "the close of 2026-03 has no snapshot" in caplog.text
    with pytest.raises(SnapshotError, match="2026-03 does not exist: its close made none"):
        Snapshot(close, io.BytesIO())


@pytest.mark.parametrize(("events", "quarantined"), [(5, 6), (2**60, 2**50)])
def test_an_impossible_number_of_quarantined_events_is_refused(events, quarantined):
    """Loading makes a row for each, and a forged archive can claim any cut."""
    writer = SnapshotWriter(file := io.BytesIO())
    writer.add([PartitionLine(0, events, "00", quarantined, {})])
    cut = [CutPoint(0, events, events, "00")]
    close = SimpleNamespace(month="2026-03", cut=cut, snapshot=writer.finish(0))
    with pytest.raises(SnapshotError, match=f"counts {quarantined:,} quarantined events"):
        next(Snapshot(close, file).lines())
