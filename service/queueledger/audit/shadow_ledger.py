"""Folding the log again into a shadow schema, while the live ledger stays in use."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

from queueledger.audit.chain_check import Chain, ProgressCallback
from queueledger.opening.loading import Beginning
from queueledger.projector.folding import Decoded, fold_stored, subjects_of
from queueledger.store.database import Connection, Database, Driver, commit_without_flush, driver_of
from queueledger.store.event_blocks import StoredEvent
from queueledger.store.events import positions
from queueledger.store.expiry import log_start
from queueledger.store.finished_records import pack_behind
from queueledger.store.partition_tables import PartitionTables
from queueledger.store.partitions import Position
from queueledger.store.shadow_schema import ShadowSchema
from queueledger.supervision import together

_BATCH_EVENTS = 50_000
_PARTITIONS_AT_ONCE = 3
_CLOSE_ENOUGH = 5000
"""Events that may be left to fold while writers wait."""


async def log_ends(database: Database) -> dict[int, Position]:
    async with database.writing() as driver:
        return await positions(driver)


class ShadowLedger:
    """Follows the event table, and checks the hash chain on the way."""

    def __init__(self, shadow: ShadowSchema, progress: ProgressCallback) -> None:
        self.shadow, self.progress = shadow, progress
        self.misfiled: StoredEvent | None = None
        """The first event that is stored under another subject than its own."""
        self._chains: dict[int, Chain] = {}
        self._expired = 0
        self._slots = asyncio.Semaphore(_PARTITIONS_AT_ONCE)

    @property
    def folded(self) -> int:
        return sum(chain.sequence for chain in self._chains.values()) - self._expired

    async def catch_up(self) -> None:
        while await self.fold_new_events() > _CLOSE_ENOUGH:
            pass

    async def when_level(self, action: Callable[[Driver], Awaitable[None]]) -> None:
        """Call `action` with writers paused, once both ledgers have folded the same events."""
        await self.catch_up()
        async with self.shadow.writers_paused() as driver:
            await self.fold_new_events()
            await action(driver)

    async def level_snapshot(self, stack: AsyncExitStack) -> Connection:
        """Of the live ledger, when it had folded the same events as this one."""
        snapshots: list[Connection] = []

        async def take_snapshot(_: Driver) -> None:
            snapshots.append(await stack.enter_async_context(self.shadow.live.snapshot()))
            # A transaction's first query fixes what it sees.
            await positions(await driver_of(snapshots[0]))

        await self.when_level(take_snapshot)
        return snapshots[0]

    async def start(self) -> dict[int, Position]:
        """Where its log begins."""
        async with self.shadow.database.writing() as driver:
            return await log_start(driver)

    async def begin(self) -> None:
        """Derive what takes the place of the expired events."""
        async with Beginning.of(self.shadow.database) as beginning:
            if beginning:
                await self.begin_with(beginning)

    async def begin_with(self, beginning: Beginning) -> None:
        self.progress("loading the snapshot", 0, 0)
        if "events" in self.shadow.tables:
            await beginning.add_kept_events(self.shadow.database)
        await beginning.derive(self.shadow.database)

    async def fold_new_events(self) -> int:
        """Returns how many there were."""
        if not self._chains:
            await self.begin()
            self._chains = {at: Chain(at, start=own) for at, own in (await self.start()).items()}
            self._expired = self.folded
        before, ends = self.folded, await log_ends(self.shadow.database)
        total = sum(end.sequence for end in ends.values()) - self._expired

        async def fold(chain: Chain, end: Position) -> None:
            while chain.sequence < end.sequence:
                async with self._slots:
                    await self._fold_batch(chain, end.sequence)
                self.progress("folding", self.folded, total)
            chain.finish(end)

        await together(*(fold(self._chains[at], ends[at]) for at in ends))
        return self.folded - before

    async def on_misfiled(self, driver: Driver, events: list[StoredEvent]) -> None:
        """`events` carry the subjects that they should have."""
        self.misfiled = self.misfiled or events[0]

    async def _fold_batch(self, chain: Chain, through: int) -> None:
        async def check(page: list[StoredEvent], decoded: list[Decoded]) -> None:
            for row in page:
                chain.take(row)
            pairs = zip(page, subjects_of(decoded), strict=True)
            if wrong := [
                row._replace(subject=expected) for row, expected in pairs if row.subject != expected
            ]:
                await self.on_misfiled(driver, wrong)

        after = chain.sequence
        async with self.shadow.database.writing() as driver:
            await commit_without_flush(driver)
            store = PartitionTables(driver, chain.partition)
            await fold_stored(store, after, min(through, after + _BATCH_EVENTS), check)
            await pack_behind(driver, chain.partition)
        if chain.sequence == after:
            raise chain.error(f"the log ends here, but it should have {through} events")
