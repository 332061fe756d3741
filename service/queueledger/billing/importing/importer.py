"""One import: read and check the whole file, and only then append its new rows to the log."""

import asyncio
import io
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import BinaryIO

from queueledger.billing.importing.cells import Spelling
from queueledger.billing.importing.conflicts import check_conflicts
from queueledger.billing.importing.csv_reader import Sheet
from queueledger.billing.importing.rows import Rows
from queueledger.domain.accounting.events import Message, Observation, route, write_event
from queueledger.domain.errors import QueueledgerError
from queueledger.domain.instants import FOREVER, Instant, moment_of
from queueledger.domain.quantities import parse_quantity
from queueledger.domain.units import Units
from queueledger.eventlog.interface import Log, LogError
from queueledger.store.completeness import gaps_within, watermarks
from queueledger.store.database import DATABASE_ERRORS, Database
from queueledger.store.import_staging import Row, Staging
from queueledger.store.queue_parents import namespace_queue_refs
from queueledger.store.units import load_units

BATCH_ROWS = 1000
_POLL_SECONDS = 0.05


class UnfinishedError(QueueledgerError):
    """The file is good, but the service could not take it now. Sending it again is safe."""


@dataclass
class ImportProgress:
    stage: str = "reading"
    done: int = 0
    total: int = 0


@dataclass
class ImportResult:
    """`rows` is the sum of the four counts after it. The rest describes the new rows."""

    rows: int = 0
    new: int = 0
    present: int = 0
    repeated: int = 0
    empty: int = 0
    start: Instant | None = None
    end: Instant | None = None
    usage: Counter[str] = field(default_factory=Counter)
    byte_resources: list[str] = field(default_factory=list)
    ignored_columns: list[str] = field(default_factory=list)


@dataclass
class Importer:
    database: Database
    log: Log
    cluster: str
    author: str
    behind_seconds: int
    patience_seconds: float = 60
    progress: ImportProgress = field(default_factory=ImportProgress)

    async def run(
        self, file: BinaryIO, spelling: Spelling, *, dry_run: bool = False
    ) -> ImportResult:
        outcome = ImportResult()
        async with self.database.snapshot() as connection:
            units = await load_units(connection)
        async with Staging.open(self.database) as staging:
            latest = await self._read(file, spelling, units, staging, outcome)
            self.progress = ImportProgress("checking")
            distinct = await staging.drop_repeats()
            if not dry_run:
                await staging.lock(self.cluster)
            recording_since = await self._recorded_through(latest)
            async with self.database.snapshot() as connection:
                gaps = await gaps_within(connection, 0, FOREVER, [self.cluster])
            await check_conflicts(staging, self.cluster, recording_since, gaps)
            outcome.new = await staging.count()
            outcome.present = distinct - outcome.new
            outcome.repeated = outcome.rows - outcome.empty - distinct
            self.progress = ImportProgress("adding up" if dry_run else "importing", 0, outcome.new)
            try:
                await self._write(staging, outcome, dry_run)
            except (LogError, *DATABASE_ERRORS) as error:
                if dry_run:
                    raise
                raise self._unfinished("the log or the ledger became unavailable") from error
        outcome.byte_resources = units.bytes_among(outcome.usage)
        return outcome

    async def _read(
        self,
        file: BinaryIO,
        spelling: Spelling,
        units: Units,
        staging: Staging,
        outcome: ImportResult,
    ) -> Instant:
        """Stage the rows that hold something; return the latest end. Threads keep the loop free."""
        self.progress.total = file.seek(0, io.SEEK_END)
        file.seek(0)
        sheet = await asyncio.to_thread(Sheet, file, spelling.encoding)
        async with self.database.snapshot() as connection:
            queues = await namespace_queue_refs(connection)
        rows = Rows(sheet, spelling, await staging.spellings(), int(time.time()), units, queues)
        outcome.ignored_columns = rows.columns.ignored
        latest, unread = 0, iter(rows)
        while batch := await asyncio.to_thread(_take, unread):
            held = [row for row in batch if row.fact.resources and row.fact.start < row.fact.end]
            outcome.rows += len(batch)
            outcome.empty += len(batch) - len(held)
            latest = max([latest, *(row.fact.end for row in held)])
            await staging.add(held)
            self.progress.done = file.tell()
        return latest

    async def _recorded_through(self, latest: Instant) -> Instant:
        """Wait for all that the collector knows of the rows' time; return when recording began."""
        needed = max(latest, time.time() - self.behind_seconds)
        deadline = time.monotonic() + self.patience_seconds
        while True:
            async with self.database.snapshot() as connection:
                watermark = (await watermarks(connection)).get(self.cluster)
            if (
                watermark
                and watermark.first
                and watermark.through
                and (watermark.retired or watermark.through >= needed)
            ):
                return watermark.first
            if time.monotonic() > deadline:
                raise UnfinishedError(
                    "nothing was imported: the ledger is behind, so the rows cannot be compared "
                    "with what was recorded; are the collector and the projector running?"
                )
            await asyncio.sleep(4 * _POLL_SECONDS)

    async def _write(self, staging: Staging, outcome: ImportResult, dry_run: bool) -> None:
        offsets: dict[int, int] = {}
        async for rows in staging.batches(BATCH_ROWS):
            _add_up(outcome, rows)
            if not dry_run:
                earlier = offsets
                offsets = earlier | await self.log.append(self._messages(rows))
                # One batch ahead at most, so that the collector's events never queue behind many.
                await self._projected(staging, earlier)
            self.progress.done += len(rows)
        await self._projected(staging, offsets)

    def _messages(self, rows: list[Row]) -> list[Message]:
        now = int(time.time())
        moment, messages = moment_of(now), []
        for row in rows:
            row.fact.author, uid = self.author, row.uid
            seen = Observation(uid, row.name, now, row.fact, row.namespace)
            payload = write_event(seen, id=uid, cluster=self.cluster, time=moment)
            partition, key = route(self.cluster, row.namespace, self.log.partitions)
            messages.append(Message(partition, key, payload))
        return messages

    async def _projected(self, staging: Staging, offsets: dict[int, int]) -> None:
        deadline = time.monotonic() + self.patience_seconds
        while True:
            reached = await staging.next_offsets()
            if all(reached[partition] > offset for partition, offset in offsets.items()):
                return
            if time.monotonic() > deadline:
                raise self._unfinished("the projector has stopped")
            await asyncio.sleep(_POLL_SECONDS / 5)

    def _unfinished(self, cause: str) -> UnfinishedError:
        return UnfinishedError(
            f"{cause} after about {self.progress.done:,} of {self.progress.total:,} new rows; "
            "import the same file again to finish, and no row will count twice"
        )


def _take(rows: Iterator[Row]) -> list[Row]:
    return list(islice(rows, BATCH_ROWS))


def _add_up(outcome: ImportResult, rows: list[Row]) -> None:
    facts = [row.fact for row in rows]
    outcome.start = min(outcome.start or FOREVER, *(fact.start for fact in facts))
    outcome.end = max(outcome.end or 0, *(fact.end for fact in facts))
    for fact in facts:
        for resource, amount in fact.resources.items():
            outcome.usage[resource] += parse_quantity(amount) * (fact.end - fact.start)
