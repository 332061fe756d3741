"""Building a ledger in two steps: copy a log into an event table, then fold that table."""

import asyncio
from collections.abc import Iterable, Sequence

from queueledger.audit.archive import Archive
from queueledger.audit.chain_check import Chain, ProgressCallback, place
from queueledger.domain.accounting.events import Entry
from queueledger.projector.batches import Folding, read_all, subjects_of
from queueledger.store.database import Database, Driver
from queueledger.store.events import Cut, StoredEvent, pages, positions
from queueledger.store.partitions import append_events
from queueledger.supervision import together

_BATCH_EVENTS = 50_000
_PARTITIONS_AT_ONCE = 3
# Nothing rests on these commits until a later one, which flushes them too.
_HURRY = "SET LOCAL synchronous_commit = off"


async def store(database: Database, partition: int, entries: Sequence[Entry]) -> None:
    """Add to the event table, without folding. The caller is its only writer."""
    async with database.writing() as driver:
        await driver.execute(_HURRY)
        position = (await positions(driver))[partition]
        await append_events(driver, partition, position, entries, subjects_of(read_all(entries)))


async def store_archive(database: Database, archive: Archive, progress: ProgressCallback) -> None:
    """Into an empty event table. Each page is written while the next is being read."""
    reading = archive.pages((), progress)
    page = next(reading, None)
    while page:
        following = asyncio.ensure_future(asyncio.to_thread(next, reading, None))
        try:
            await store(database, page[0].partition, [row.entry for row in page])
        finally:
            await asyncio.wait([following])
        page = following.result()


class Refolder:
    """Folds a database's event table into its derived tables, checking the chain on the way."""

    def __init__(
        self, database: Database, partitions: Iterable[int], progress: ProgressCallback
    ) -> None:
        self.chains = {partition: Chain(partition) for partition in partitions}
        self.mislabelled: str | None = None
        """The first event that is not filed under its subject, unless `relabel` is set."""
        self.relabel = False
        self._database = database
        self._progress = progress
        self._turns = asyncio.Semaphore(_PARTITIONS_AT_ONCE)

    @property
    def done(self) -> int:
        return sum(chain.sequence for chain in self.chains.values())

    async def fold_to(self, cut: Cut) -> None:
        total = sum(cut.values())
        await together(*(self._fold(chain, cut[at], total) for at, chain in self.chains.items()))

    async def _fold(self, chain: Chain, through: int, total: int) -> None:
        while chain.sequence < through:
            async with self._turns:
                await self._fold_batch(chain, through)
            self._progress("folding", self.done, total)

    async def _fold_batch(self, chain: Chain, through: int) -> None:
        partition, after = chain.partition, chain.sequence
        async with self._database.writing() as driver:
            await driver.execute(_HURRY)
            folding = Folding(driver, partition, after)
            async for page in pages(driver, partition, after, min(through, after + _BATCH_EVENTS)):
                for row in page:
                    chain.take(row)
                readings = read_all([row.entry for row in page])
                await self._check_subjects(driver, page, subjects_of(readings))
                await folding.add(readings)
            if chain.sequence == after:
                raise chain.flaw(f"the log ends here, but it should have {through} events")
            await folding.save()

    async def _check_subjects(
        self, driver: Driver, page: Sequence[StoredEvent], subjects: Sequence[str | None]
    ) -> None:
        wrong = [(row, due) for row, due in zip(page, subjects, strict=True) if row.subject != due]
        if wrong and self.relabel:
            await driver.executemany(
                "UPDATE events SET subject = $3 WHERE partition = $1 AND sequence = $2",
                [(row.partition, row.sequence, due) for row, due in wrong],
            )
        elif wrong and not self.mislabelled:
            row = wrong[0][0]
            self.mislabelled = place(row.partition, row.offset, row.sequence)
