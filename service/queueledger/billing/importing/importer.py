"""One import: read and check the whole file, and only then append its new rows to the log."""

import asyncio
import io
import time
from collections.abc import AsyncIterator, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import BinaryIO

from queueledger.billing.importing import publisher
from queueledger.billing.importing.catalog import new_id
from queueledger.billing.importing.cells import Spelling
from queueledger.billing.importing.conflicts import check_conflicts, check_not_final, settle_repeats
from queueledger.billing.importing.csv_reader import Sheet
from queueledger.billing.importing.plausibility import Expectations
from queueledger.billing.importing.problems import MAX_PROBLEMS
from queueledger.billing.importing.publisher import (
    INTERRUPTIONS,
    ImportProgress,
    Publisher,
    UnfinishedError,
    about_import,
    cause_of,
)
from queueledger.billing.importing.rows import Rows
from queueledger.billing.importing.totals import Totals
from queueledger.billing.importing.unpacking import as_csv
from queueledger.billing.pricing import load_prices
from queueledger.domain.accounting.events import Observation, route
from queueledger.domain.accounting.facts import ImportFileFact, NamespaceFact
from queueledger.domain.errors import InputError
from queueledger.domain.instants import FOREVER, Instant
from queueledger.domain.quantities import Resources
from queueledger.domain.units import Units
from queueledger.eventlog.interface import Log
from queueledger.store.completeness import gaps_within, watermarks
from queueledger.store.database import Database, Driver, driver_of
from queueledger.store.expiry import current_expiry
from queueledger.store.import_queries import lock_imports
from queueledger.store.import_staging import Row, Staging
from queueledger.store.queue_parents import namespace_queue_refs
from queueledger.store.record_queries import namespaces_with, records_of
from queueledger.store.units import load_units
from queueledger.supervision import in_thread

_POLL_SECONDS = 0.2
_READ_ROWS = 1000
_SUM_ROWS = 10_000


@dataclass
class RowCounts:
    """`rows` is the sum of the others."""

    rows: int = 0
    new: int = 0
    present: int = 0
    repeated: int = 0
    empty: int = 0
    steps: int = 0
    unfinished: int = 0


@dataclass
class ImportResult:
    counts: RowCounts
    totals: Totals
    """Of the new rows."""
    warnings: list[str]
    byte_resources: list[str]
    ignored_columns: list[str]
    id: str | None = None
    """None if nothing was written."""


@dataclass
class Importer:
    database: Database
    log: Log
    cluster: str
    author: str
    behind_seconds: int
    capacity: Resources = field(default_factory=dict)
    """Of all the cluster's Nodes."""
    patience_seconds: float = 60
    progress: ImportProgress = field(default_factory=ImportProgress)

    async def run(
        self,
        file: BinaryIO,
        spelling: Spelling,
        *,
        dry_run: bool = False,
        file_name: str = "",
        allowed_names: Collection[str] = (),
    ) -> ImportResult:
        counts = RowCounts()
        async with self.database.snapshot() as connection:
            units = await load_units(connection)
        async with self.database.session() as driver:
            staging = await Staging.create(driver, self._partition_of)
            async with as_csv(file, spelling) as table:
                latest, ignored = await self._read(*table, units, staging, counts)
            self.progress = ImportProgress("checking")
            distinct = await settle_repeats(staging, spelling.repeats, counts.repeated)
            if not dry_run:
                await lock_imports(driver)
            recording_since = await self._recorded_through(latest)
            async with self.database.snapshot() as connection:
                gaps = await gaps_within(connection, 0, FOREVER, [self.cluster])
                expiry = await current_expiry(connection)
            await check_not_final(staging, expiry)
            await check_conflicts(staging, self.cluster, recording_since, gaps)
            counts.new = await staging.count()
            counts.present, counts.repeated = distinct - counts.new, counts.repeated - distinct
            totals, misspelt, warnings = await self._assess(staging, counts.new, allowed_names)
            if misspelt and not dry_run:
                raise InputError("\n".join(["nothing was imported:", *misspelt]))
            warnings[:0] = (f"the import will be refused: {each}" for each in misspelt)
            result = ImportResult(
                counts, totals, warnings, units.bytes_among(totals.usage), ignored
            )
            if counts.new and not dry_run:
                self.progress = ImportProgress("importing", 0, counts.new)
                result.id = await self._write(staging, driver, totals, file_name)
        return result

    async def _read(
        self, file: BinaryIO, spelling: Spelling, units: Units, staging: Staging, counts: RowCounts
    ) -> tuple[Instant, list[str]]:
        """Stage the rows that hold something. Returns their latest end, and the ignored columns."""
        self.progress.total = file.seek(0, io.SEEK_END)
        sheet = await in_thread(partial(Sheet, file, spelling.encoding, spelling.renamed))
        async with self.database.snapshot() as connection:
            queues = await namespace_queue_refs(connection)
        rows = Rows(sheet, spelling, await staging.spellings(), int(time.time()), units, queues)
        latest, unread = 0, iter(rows)
        while batch := await in_thread(partial(_take, unread)):
            held = [row for row in batch if row.fact.resources and row.fact.start < row.fact.end]
            counts.empty += len(batch) - len(held)
            counts.repeated += len(held)  # Until the different ones have been counted.
            latest = max([latest, *(row.fact.end for row in held)])
            await staging.add(held)
            self.progress.done = file.tell()
        counts.steps, counts.unfinished = rows.steps, rows.unfinished
        counts.rows = counts.empty + counts.repeated + counts.steps + counts.unfinished
        return latest, rows.columns.ignored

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
            await asyncio.sleep(_POLL_SECONDS)

    async def _assess(
        self, staging: Staging, count: int, allowed_names: Collection[str]
    ) -> tuple[Totals, list[str], list[str]]:
        """The new rows' totals, their misspelt names, and the warnings about them."""
        self.progress = ImportProgress("adding up", 0, count)
        async with self.database.snapshot() as connection:
            prices = await load_prices(connection)
            names = await namespaces_with(await driver_of(connection), NamespaceFact.kind)
            namespaces = await records_of(connection, NamespaceFact.kind, namespaces=names)
            expected = await Expectations.load(
                connection, self.cluster, self.capacity, prices, namespaces
            )
        totals = Totals(self.cluster, namespaces, prices, int(time.time()))
        async for groups in staging.alike(_SUM_ROWS):
            await in_thread(partial(totals.add, groups))
            self.progress.done += sum(len(each.spans) for each in groups)
        peaks = await staging.peaks(expected.sized(totals))
        warnings = await in_thread(lambda: list(expected.warnings(totals, peaks)))
        if twins := await staging.count_under_other_ids():
            warnings.append(f"{twins:,} rows have an imported row's name and times, but another id")
        misspelt = await in_thread(partial(expected.misspelt, totals, allowed_names))
        return totals, misspelt[:MAX_PROBLEMS], warnings[:MAX_PROBLEMS]

    async def _write(self, staging: Staging, driver: Driver, totals: Totals, file_name: str) -> str:
        now = int(time.time())
        import_id = new_id(now)
        whole = ImportFileFact(
            self.author, totals.start, totals.end, sorted(totals.costs), file_name
        )
        events = Publisher(self.log, driver, self.cluster, self.patience_seconds, self.progress)
        try:
            await events.publish(
                [about_import(import_id, whole, now)], self._observations(staging, import_id)
            )
        except INTERRUPTIONS as error:
            raise UnfinishedError(
                f"{cause_of(error)} after about {self.progress.done:,} of "
                f"{self.progress.total:,} new rows; import the same file again to finish, and no "
                "row will count twice"
            ) from error
        return import_id

    async def _observations(
        self, staging: Staging, import_id: str
    ) -> AsyncIterator[list[Observation]]:
        async for rows in staging.batches(publisher.BATCH_ROWS):
            now, batch = int(time.time()), []
            for uid, (_, namespace, name, fact) in rows:
                fact.author, fact.import_id = self.author, import_id
                batch.append(Observation(uid, name, now, fact, namespace))
            yield batch

    def _partition_of(self, namespace: str) -> int:
        return route(self.cluster, namespace, self.log.partitions)[0]


def _take(rows: Iterator[Row]) -> list[Row]:
    return list(islice(rows, _READ_ROWS))
