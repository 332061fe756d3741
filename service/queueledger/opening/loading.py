"""Beginning an empty ledger from an opening and the snapshot that its log begins with."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import IO, Self

from queueledger.domain.accounting.control_events import ControlEvent
from queueledger.domain.accounting.events import Gap, ObjectEvent, read_event
from queueledger.domain.accounting.facts import CloseFact, ExpiryFact, StatementFact
from queueledger.domain.accounting.records import decode_record
from queueledger.domain.batches import batches
from queueledger.domain.errors import InputError, IntegrityError
from queueledger.domain.instants import FOREVER
from queueledger.opening.format import KeptEventLine, OldGapLine, read_lines
from queueledger.opening.stored import edges_of, stored_opening
from queueledger.opening.totals import add_edges, add_totals
from queueledger.projector.folding import Folding, decode_all
from queueledger.snapshots.format import EventLine, PartitionLine, RecordLine, Snapshot
from queueledger.snapshots.loading import begin_ledger, stored_event
from queueledger.snapshots.parts import stored_snapshot
from queueledger.store import opening_records, snapshot_rows
from queueledger.store.completeness import stored_gap
from queueledger.store.database import Connection, Database, Driver, driver_of
from queueledger.store.event_blocks import StoredEvent
from queueledger.store.opening_rows import gaps_until
from queueledger.store.partition_tables import PartitionTables
from queueledger.store.partitions import Position
from queueledger.store.subject_events import Selection, selected_events

_BATCH_BYTES = 2**22
_BLOCK_BYTES = 2**18


@dataclass(frozen=True)
class Beginning:
    """All that takes the place of the events up to a close's cut."""

    snapshot: Snapshot
    opening: IO[bytes]

    @classmethod
    @asynccontextmanager
    async def of(cls, database: Database) -> AsyncIterator[Self | None]:
        """From the database's log, without its derived tables. None if nothing has expired."""
        async with AsyncExitStack() as files:
            async with database.snapshot() as connection:
                found = None
                if opening := await files.enter_async_context(stored_opening(connection)):
                    close = await logged_close(connection, opening.expiry)
                    snapshot = await files.enter_async_context(stored_snapshot(connection, close))
                    found = cls(snapshot, opening.file)
            yield found

    def kept_events(self) -> Iterator[StoredEvent]:
        """Those from before the cut that stay in the event table."""
        for own in read_lines(self.opening):
            if type(own) is KeptEventLine:
                yield stored_event(own.partition, own.event)
        for partition, line in self._snapshot_lines():
            if type(line) is EventLine:
                yield stored_event(partition, line)

    async def add_kept_events(self, database: Database) -> None:
        for batch in batches(self.kept_events(), _payload_size, _BATCH_BYTES):
            async with database.writing() as driver:
                await snapshot_rows.add_events(driver, batch)

    async def begin_log(self, database: Database, start: Mapping[int, Position]) -> None:
        """For a database that has no events yet either."""
        async with database.writing() as driver:
            for partition, position in start.items():
                await snapshot_rows.move_partition(driver, partition, position)
        await self.add_kept_events(database)
        await self.derive(database)

    async def derive(self, database: Database) -> None:
        """Fill the empty derived tables, so that the events after the cut can be folded."""
        await begin_ledger(database, self.snapshot)
        await self._add_first_states(database)
        await self._add_statements(database)
        gaps = [
            (line.cluster, line.kind, line.start, line.end)
            for line in read_lines(self.opening)
            if type(line) is OldGapLine
        ]
        async with database.writing() as driver:
            await snapshot_rows.add_gaps(driver, gaps)
            await _note_gaps(driver)
        await add_totals(database, read_lines(self.opening))
        edges = await asyncio.to_thread(edges_of, read_lines(self.opening))
        await add_edges(database, read_lines(self.opening), edges)

    def _snapshot_lines(self) -> Iterator[tuple[int, object]]:
        partition = 0
        for line in self.snapshot.lines():
            partition = line.partition if type(line) is PartitionLine else partition
            yield partition, line

    async def _add_first_states(self, database: Database) -> None:
        """The records and watermarks at the cut, from which one object can be replayed alone."""
        for batch in batches(self._snapshot_lines(), _record_size, _BLOCK_BYTES):
            by_partition: dict[int, list[bytes]] = {}
            async with database.writing() as driver:
                for partition, line in batch:
                    if type(line) is RecordLine:
                        by_partition.setdefault(partition, []).append(bytes(line.record))
                    elif type(line) is PartitionLine:
                        marks = enumerate(line.watermarks.items())
                        await PartitionTables(driver, partition).save_control_events(
                            {line.sequence - at: ControlEvent(*mark) for at, mark in marks}
                        )
                for partition, encoded in by_partition.items():
                    await opening_records.save(driver, partition, map(decode_record, encoded))

    async def _add_statements(self, database: Database) -> None:
        """A snapshot leaves their records out."""
        rows = (
            row
            for line in read_lines(self.opening)
            if type(line) is KeptEventLine
            and (row := stored_event(line.partition, line.event)).subject
            and row.subject.startswith(f"{StatementFact.kind}/")
        )
        for row in rows:
            async with database.writing() as driver:
                folding = Folding(PartitionTables(driver, row.partition), row.sequence - 1)
                await folding.add(decode_all([row.entry]))
                await folding.save()


async def _note_gaps(driver: Driver) -> None:
    """The ledger at an earlier cut takes its gaps from control events, so these need some."""
    by_cluster: dict[str, list[Gap]] = {}
    for cluster, kind, start, end in sorted(await gaps_until(driver, FOREVER)):
        by_cluster.setdefault(cluster, []).append(stored_gap(kind, start, end))
    numbered = enumerate(by_cluster.items(), 1)
    await PartitionTables(driver, 0).save_control_events(
        {-number: ControlEvent(cluster, gaps=gaps) for number, (cluster, gaps) in numbered}
    )


def _payload_size(row: StoredEvent) -> int:
    return len(row.payload)


def _record_size(pair: tuple[int, object]) -> int:
    return len(pair[1].record) if type(pair[1]) is RecordLine else 0


async def logged_close(connection: Connection, expiry: ExpiryFact) -> CloseFact:
    """The one at whose cut the log begins. It reads no derived table."""
    named = Selection.of([f"{CloseFact.kind}//{expiry.month}"])
    found = []
    async for page in selected_events(await driver_of(connection), named):
        for row in page:
            with suppress(InputError):
                if type(event := read_event(row.payload)) is ObjectEvent:
                    found.append(event.data.fact)
    for fact in found:
        if isinstance(fact, CloseFact) and fact.id == expiry.close_id:
            return fact
    raise IntegrityError(f"the log lacks the close of {expiry.month}, which it begins with")
