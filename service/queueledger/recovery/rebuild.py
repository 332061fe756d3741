"""Rebuilding the ledger beside the live one, which goes on being written and read meanwhile."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

from aiokafka import TopicPartition
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_random

from queueledger.audit.archive import Archive
from queueledger.audit.chain_check import IntegrityError, ProgressCallback, no_progress
from queueledger.domain.accounting.facts import CloseFact
from queueledger.domain.accounting.hash_chain import GENESIS
from queueledger.domain.errors import InputError
from queueledger.eventlog.partition_reader import entry_of, offsets_of, read_between
from queueledger.eventlog.topic import Topic
from queueledger.recovery.refold import Refolder, store, store_archive
from queueledger.store.database import LONG_SECONDS, Database, Driver, driver_of
from queueledger.store.events import cut_of, events_at, events_under, pages, positions
from queueledger.store.notifications import announce
from queueledger.store.partitions import Feed, Position
from queueledger.store.shadow_schema import DERIVED, LOG, SCHEMA, ShadowSchema, TablesLockedError

_CLOSE_ENOUGH = 5000
"""Events that may be left to fold while writers wait."""
_PATIENCE_SECONDS = 600


class Rebuilt(NamedTuple):
    events: int
    former_schema: str | None
    """Where the former tables remain, if theirs was another log."""


class DifferentLogError(IntegrityError):
    """The source lacks events that the live ledger has."""


async def rebuild(
    live: Database,
    source: Topic | Path | None = None,
    *,
    force: bool = False,
    progress: ProgressCallback = no_progress,
) -> Rebuilt:
    """From a topic, an archive, or by default the event table.

    A source replaces the event table too. What the table has beyond the source's end is kept,
    and so is a whole log begun since an archive's end. If the two disagree, `force` lets the
    source win.
    """
    async with ShadowSchema.open(live, DERIVED if source is None else (*LOG, *DERIVED)) as beside:
        follower = await Follower.of(beside, progress)
        follower.folder.relabel = True
        former: str | None = None
        if source is not None:
            await _load(beside, source, progress)
            await _meet(beside, follower, isinstance(source, Path), force)

        async def switch(driver: Driver) -> None:
            nonlocal former
            if follower.is_adrift:
                # The collector must list again, since what it had written is gone.
                await driver.execute("UPDATE checkpoints SET term = term + 1, checkpoint = NULL")
            former = await beside.switch(driver, keep=follower.is_adrift or bool(follower.graft))
            if follower.graft:
                # The topic lacks the archive's events, and its offsets mean nothing any more.
                await driver.execute(
                    "UPDATE partitions SET feed = $1 WHERE feed = $2",
                    Feed.RESTORING,
                    Feed.KAFKA,
                )
            namespaces = await driver.fetch("SELECT DISTINCT cluster, namespace FROM accounts")
            await announce(driver, [(row[0], row[1]) for row in namespaces])

        await follower.catch_up()
        await beside.analyse()
        async for attempt in AsyncRetrying(
            retry=retry_if_exception_type(TablesLockedError),
            stop=stop_after_delay(_PATIENCE_SECONDS),
            wait=wait_random(0.5, 3),
            reraise=True,
        ):
            with attempt:
                await follower.level(switch)
    return Rebuilt(follower.folder.done, former)


class Follower:
    """Keeps the ledger that is being built in step with the live one."""

    def __init__(self, beside: ShadowSchema, folder: Refolder) -> None:
        self.folder = folder
        self.is_adrift = False
        """Set to stop following, and fold only the events that were loaded."""
        self.graft: dict[int, Position] = {}
        """Where the loaded log ends, if the whole of the live one is to follow it."""
        self._beside = beside

    @classmethod
    async def of(cls, beside: ShadowSchema, progress: ProgressCallback) -> "Follower":
        return cls(beside, Refolder(beside.database, await _positions(beside.live), progress))

    async def catch_up(self) -> None:
        while await self._step() > _CLOSE_ENOUGH:
            pass

    async def level(self, then: Callable[[Driver], Awaitable[None]]) -> None:
        """Call `then` at a moment when both ledgers have folded the same events."""
        await self.catch_up()
        async with self._beside.writers_paused() as driver:
            await self._step()
            await then(driver)

    async def _step(self) -> int:
        before = self.folder.done
        if "events" in self._beside.tables and not self.is_adrift:
            await self.copy_tail()
        ends = await _positions(self._beside.database)
        await self.folder.fold_to(cut_of(ends))
        for partition, end in ends.items():
            self.folder.chains[partition].finish(end)
        return self.folder.done - before

    async def copy_tail(self) -> None:
        """Add what only the live event table has. The new chain must pass through the live head."""
        live, new = self._beside.live, self._beside.database
        reached = await _positions(new)
        for partition, end in (await _positions(live)).items():
            stock = self.graft.get(partition, Position(0, 0, GENESIS))
            after = reached[partition].sequence - stock.sequence
            async with live.writing() as reader:
                async for page in pages(reader, partition, after, end.sequence):
                    if self.graft:
                        page = [r._replace(offset=stock.next_offset + r.sequence - 1) for r in page]
                    await store(new, partition, [row.entry for row in page])
            if self.graft:
                continue
            async with new.writing() as driver:
                found = await events_at(driver, partition, [end.sequence])
            if (found[0].chain if found else GENESIS) != end.head:
                raise DifferentLogError(await self._first_difference(partition))

    async def _first_difference(self, partition: int) -> str:
        async with self._beside.database.writing() as driver:
            offset = await driver.fetchval(
                "SELECT new.log_offset FROM events AS new"
                f" LEFT JOIN {self._beside.live_schema}.events AS old USING (partition, sequence)"
                " WHERE partition = $1"
                " AND new.chain IS DISTINCT FROM old.chain ORDER BY sequence LIMIT 1",
                partition,
                timeout=LONG_SECONDS,
            )
        where = f"partition {partition}" + ("" if offset is None else f", offset {offset}")
        return (
            f"{where}: the source and the database's event table are different logs from here on; "
            "nothing was changed. If the topic was lost, run `queueledger rebuild --topic`. If the "
            "source is the true log, add --force: the database's own is then set aside"
        )


async def _meet(beside: ShadowSchema, follower: Follower, is_archive: bool, force: bool) -> None:
    """Decide how the live log relates to the one that has been loaded."""
    if is_archive and await _began_later(beside):
        follower.graft = await _positions(beside.database)
        return
    try:
        await follower.copy_tail()
    except DifferentLogError:
        if not force:
            raise
        follower.is_adrift = True
    else:
        if is_archive:
            await _keep_offsets(beside)


async def _began_later(beside: ShadowSchema) -> bool:
    """Whether the service has begun a new log since the loaded one ended, as after a loss.

    Not if it has closed a month, whose cut would then be false.
    """
    async with beside.database.writing() as driver:
        ends = await positions(driver)
        lasts = [row for at in ends for row in await events_at(driver, at, [ends[at].sequence])]
    async with beside.live.writing() as driver:
        firsts = [row for at in ends for row in await events_at(driver, at, [1])]
        if not (firsts and lasts) or await events_under(driver, CloseFact.kind, 1):
            return False
    return min(row.recorded_ms for row in firsts) > max(row.recorded_ms for row in lasts)


async def _positions(database: Database) -> dict[int, Position]:
    async with database.writing() as driver:
        return await positions(driver)


async def _load(beside: ShadowSchema, source: Topic | Path, progress: ProgressCallback) -> None:
    async with beside.database.writing() as driver:
        await driver.execute(
            "INSERT INTO partitions (partition, feed, next_offset, sequence, head)"
            f" SELECT partition, feed, 0, 0, $1 FROM {beside.live_schema}.partitions",
            GENESIS,
        )
        count = len(await positions(driver))
    if isinstance(source, Topic):
        return await _load_topic(beside.database, source, progress)
    with Archive.open(source) as archive:
        if len(archive.header.cut) != count:
            raise InputError(
                f"{source} has {len(archive.header.cut)} partitions and this ledger {count}; "
                f"restore it to an empty database with --partitions {len(archive.header.cut)}"
            )
        return await store_archive(beside.database, archive, progress)


async def _load_topic(database: Database, topic: Topic, progress: ProgressCallback) -> None:
    await topic.require()
    parts = [TopicPartition(topic.name, number) for number in range(topic.partitions)]
    spans = [await offsets_of(topic, part) for part in parts]
    done, total = 0, sum(end for _, end in spans)
    async with topic.consumer(max_partition_fetch_bytes=2**19) as consumer:
        for part, (first, end) in zip(parts, spans, strict=True):
            if first:
                raise IntegrityError(
                    f"partition {part.partition}, offset 0: Kafka has lost the first {first} "
                    "offsets; rebuild from the event table or an archive"
                )
            async for records in read_between(consumer, part, 0, end):
                await store(database, part.partition, [entry_of(record) for record in records])
                progress("reading", done + records[-1].offset + 1, total)
            done += end


async def _keep_offsets(beside: ShadowSchema) -> None:
    """An archive's offsets are out of date if the topic has been restored since."""
    live = beside.live_schema
    async with beside.database.engine.begin() as connection:
        driver = await driver_of(connection)
        await driver.execute(
            f"UPDATE {SCHEMA}.events AS new SET log_offset = old.log_offset FROM {live}.events old"
            " WHERE (new.partition, new.sequence) = (old.partition, old.sequence)"
            " AND new.log_offset <> old.log_offset;"
            f"UPDATE {SCHEMA}.partitions AS new SET next_offset = log_offset + 1"
            f" FROM {SCHEMA}.events"
            " WHERE (events.partition, events.sequence) = (new.partition, new.sequence)",
            timeout=LONG_SECONDS,
        )
