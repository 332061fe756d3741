"""Telling the records that expire from those that stay, and summing the former's holdings."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import IO

from queueledger.audit.chain_check import ProgressCallback
from queueledger.domain.accounting.events import subject_of
from queueledger.domain.accounting.facts import CloseFact, StatementFact
from queueledger.domain.accounting.records import Record, RecordKey, decode_record
from queueledger.domain.errors import QueueledgerError
from queueledger.domain.instants import Instant
from queueledger.opening.format import append_lines
from queueledger.opening.totals import Totals
from queueledger.snapshots.content import WHOLE_KINDS, is_recent, snapshot_since
from queueledger.store.database import Database, Driver
from queueledger.store.events import positions
from queueledger.store.finished_records import all_records
from queueledger.store.partition_tables import PartitionTables

_MOST_BUCKETS = 50_000


class NotYetError(QueueledgerError):
    """The ledger would not be the same without the events up to this close."""


@dataclass
class ExpiredRecords:
    """Compares the live ledger with one that has folded the same events from a snapshot."""

    close: CloseFact
    totals: Totals
    opening: IO[bytes]
    """The totals are added to its end."""
    count: int = 0
    changed: Instant = 0
    """When an event after the cut last changed one of them, as a void does."""

    async def compare(self, live: Driver, new: Database, progress: ProgressCallback) -> None:
        done = 0
        for partition in await positions(live):
            async for batch in all_records(live, partition, 0):
                records = await asyncio.to_thread(list, map(decode_record, batch))
                async with new.writing() as driver:
                    store = PartitionTables(driver, partition)
                    kept = await store.load_records([record.key for record in records])
                await asyncio.to_thread(self._take, records, {each.key: each for each in kept})
                progress("comparing", done := done + len(batch), 0)
        await asyncio.to_thread(self._write)

    def _take(self, records: Sequence[Record], kept: Mapping[RecordKey, Record]) -> None:
        for record in records:
            if (new := kept.get(record.key)) == record:
                continue
            if not (self._is_past(record) and (new is None or self._is_past(new))):
                raise NotYetError(
                    f'"{subject_of(record)}" would not be the same without the earlier events; '
                    "a later one has changed it. The month expires with the next"
                )
            self.count += new is None
            self.changed = max(self.changed, new.seen if new else 0)
            for sign, each in ((1, record), (-1, new)):
                for holding in each.holdings if each else ():
                    self.totals.add(holding, sign)
            if self.totals.size > _MOST_BUCKETS:
                self._write()

    def _is_past(self, record: Record) -> bool:
        """Whether no question about the time from the month's end on needs it."""
        return not (
            record.kind in (*WHOLE_KINDS, StatementFact.kind)
            or is_recent(record, snapshot_since(self.close))
            or any(holding.end >= self.close.end for holding in record.holdings)
        )

    def _write(self) -> None:
        append_lines(self.opening, self.totals.take())
