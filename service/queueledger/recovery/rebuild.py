"""Rebuilding the ledger in a shadow schema, while the live one stays in use."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from aiokafka import TopicPartition
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_random

from queueledger.audit.archive import Archive
from queueledger.audit.chain_check import ProgressCallback, no_progress
from queueledger.audit.shadow_ledger import ShadowLedger, log_ends
from queueledger.domain.accounting.events import Entry
from queueledger.domain.accounting.facts import CloseFact
from queueledger.domain.errors import InputError, IntegrityError
from queueledger.eventlog.partition_reader import entry_of, offsets_of, read_between
from queueledger.eventlog.topic import Topic
from queueledger.opening.format import Opening
from queueledger.opening.stored import save_opening
from queueledger.projector.folding import decode_all, subjects_of
from queueledger.recovery.topic_start import lost_offsets, start_of_topic
from queueledger.snapshots.loading import start_of
from queueledger.store.database import (
    Database,
    Driver,
    commit_without_flush,
    driver_of,
)
from queueledger.store.disk_space import shrink
from queueledger.store.event_blocks import StoredEvent
from queueledger.store.event_repairs import set_feed, set_subjects
from queueledger.store.events import events_at, pages, positions
from queueledger.store.expiry import load_expiry, log_start
from queueledger.store.notifications import announce_all
from queueledger.store.partition_tables import PartitionTables
from queueledger.store.partitions import Feed, Position, erase_checkpoints, feed_of
from queueledger.store.shadow_schema import DERIVED, LOG, ShadowSchema, TablesLockedError
from queueledger.store.subject_events import Selection, count_events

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
    archive_dir: Path | None = None,
    progress: ProgressCallback = no_progress,
) -> Rebuilt:
    """From a topic, an archive, or by default the event table.

    A source replaces the event table too. What the table has beyond the source's end is kept,
    and so is a whole log begun since an archive's end. If the two disagree, `force` lets the
    source win. `archive_dir` has the opening for a topic whose early events have expired.
    """
    async with ShadowSchema.open(live, DERIVED if source is None else (*LOG, *DERIVED)) as shadow:
        ledger = NewLedger(shadow, progress)
        if source is not None:
            await _load(shadow, source, archive_dir, progress)
            await ledger.join_logs(is_archive=isinstance(source, Path), force=force)
        await ledger.catch_up()
        async with shadow.database.session() as driver:
            await shrink(driver, "records")  # Most of its rows have been packed.
        await shadow.analyse()
        await ledger.replace_live()
    return Rebuilt(ledger.folded, ledger.former_schema)


class NewLedger(ShadowLedger):
    """The ledger that will replace the live one."""

    former_schema: str | None = None
    _has_diverged = False
    """The live log disagrees with the loaded one and is dropped, so only the latter is folded."""
    _is_too_old = False
    """The live log ends before the loaded one begins, so the two cannot be compared."""
    _archive_ends: dict[int, Position] | None = None
    """Where the loaded log ends, if the whole of the live log is to be appended to it."""

    async def join_logs(self, *, is_archive: bool, force: bool) -> None:
        """Decide how the live log relates to the one that has been loaded."""
        if is_archive and await _began_later(self.shadow):
            self._archive_ends = await log_ends(self.shadow.database)
            return
        try:
            await self._copy_tail()
        except DifferentLogError:
            if not force:
                raise
            self._has_diverged = True
        else:
            if is_archive:
                # An archive's offsets are out of date if the topic has been restored since.
                await self.shadow.adopt_live_offsets()

    async def fold_new_events(self) -> int:
        if "events" in self.shadow.tables and not self._has_diverged:
            await self._copy_tail()
        return await super().fold_new_events()

    async def on_misfiled(self, driver: Driver, events: list[StoredEvent]) -> None:
        await set_subjects(driver, events)

    async def replace_live(self) -> None:
        async for attempt in AsyncRetrying(
            retry=retry_if_exception_type(TablesLockedError),
            stop=stop_after_delay(_PATIENCE_SECONDS),
            wait=wait_random(0.5, 3),
            reraise=True,
        ):
            with attempt:
                await self.when_level(self.switch)

    async def switch(self, driver: Driver) -> None:
        if self._has_diverged:
            # The collector must list again, since what it had written is gone.
            await erase_checkpoints(driver)
        is_another_log = self._has_diverged or self._is_too_old or bool(self._archive_ends)
        self.former_schema = await self.shadow.switch(driver, keep=is_another_log)
        if self._archive_ends and await feed_of(driver) is Feed.KAFKA:
            # The topic lacks the archive's events, and its offsets no longer match.
            await set_feed(driver, Feed.RESTORING)
        await announce_all(driver)

    async def _copy_tail(self) -> None:
        """Add what only the live event table has. The new chain must pass through the live head."""
        live, new = self.shadow.live, self.shadow.database
        reached = await log_ends(new)
        async with live.writing() as old:
            live_start, start = await log_start(old), await self.start()
        for partition, end in (await log_ends(live)).items():
            if reached[partition].sequence < live_start[partition].sequence:
                raise InputError(
                    "the source ends before the ledger's log begins, since the events in between "
                    "have expired; nothing was changed. Query it with `queueledger audit replay`"
                )
            if not self._archive_ends and end.sequence < start[partition].sequence:
                if await _went_its_own_way(self.shadow, partition, end):
                    raise _different_log(partition, None)
                self._is_too_old |= end.sequence > 0
                continue
            base = self._archive_ends[partition] if self._archive_ends else None
            after = reached[partition].sequence - (base.sequence if base else 0)
            async with live.writing() as reader:
                async for page in pages(reader, partition, after, end.sequence):
                    if base:
                        page = [r._replace(offset=base.next_offset + r.sequence - 1) for r in page]
                    await _append(new, partition, [row.entry for row in page])
            if base:
                continue
            async with new.writing() as driver:
                found = await events_at(driver, partition, [end.sequence])
            if (found[0].chain if found else start[partition].head) != end.head:
                raise _different_log(partition, await self.shadow.first_different_offset(partition))


def _different_log(partition: int, offset: int | None) -> DifferentLogError:
    where = f"partition {partition}" + ("" if offset is None else f", offset {offset}")
    return DifferentLogError(
        f"{where}: the source and the database's event table are different logs from here on; "
        "nothing was changed. If the topic was lost, run `queueledger rebuild --topic`. If the "
        "source is the true log, add --force: the database's own is then set aside"
    )


async def _went_its_own_way(shadow: ShadowSchema, partition: int, end: Position) -> bool:
    """For a live log that ends before the loaded one begins, so that no heads can be compared.

    An event that is newer than all that have expired cannot be one of them.
    """
    async with shadow.database.writing() as new, shadow.live.writing() as old:
        expiry, lasts = await load_expiry(new), []
        with suppress(IntegrityError):  # The source is here to replace that block.
            lasts = await events_at(old, partition, [end.sequence])
    return expiry is not None and any(row.recorded_ms // 1000 > expiry.recorded for row in lasts)


async def _began_later(shadow: ShadowSchema) -> bool:
    """Whether the service has begun a new log since the loaded one ended, as after a loss.

    Not if it has closed a month, whose cut would then be false.
    """
    async with shadow.database.writing() as driver:
        ends = await positions(driver)
        lasts = [row for at in ends for row in await events_at(driver, at, [ends[at].sequence])]
    async with shadow.live.snapshot() as connection:
        driver = await driver_of(connection)
        try:
            firsts = [row for at in ends for row in await events_at(driver, at, [1])]
            has_closed = await count_events(driver, Selection.under(CloseFact.kind), 1)
        except IntegrityError:
            return False  # The archive is here to repair that block.
    if has_closed or not (firsts and lasts):
        return False
    return min(row.recorded_ms for row in firsts) > max(row.recorded_ms for row in lasts)


async def _load(
    shadow: ShadowSchema, source: Topic | Path, archive_dir: Path | None, progress: ProgressCallback
) -> None:
    if isinstance(source, Topic):
        await source.require()
        async with start_of_topic(source, shadow.live, archive_dir) as (opening, offsets):
            await _begin_log(shadow, opening)
            await _load_topic(shadow.database, source, offsets, progress)
            return await _check_reached(shadow.database, opening)
    count = len(await log_ends(shadow.live))
    with Archive.open(source) as archive:
        if (base := archive.header.base) and not archive.opening:
            raise InputError(
                f"{source} begins with the snapshot of {base.month}, so it is not a whole log"
            )
        if len(archive.header.cut) != count:
            raise InputError(
                f"{source} has {len(archive.header.cut)} partitions and this ledger {count}; "
                f"restore it to an empty database with --partitions {len(archive.header.cut)}"
            )
        await _begin_log(shadow, archive.opening)
        return await _load_archive(shadow.database, archive, progress)


async def _begin_log(shadow: ShadowSchema, opening: Opening | None) -> None:
    await shadow.create_partitions(start_of(opening.expiry.cut) if opening else None)
    if opening:
        await save_opening(shadow.database, opening)


async def _check_reached(database: Database, opening: Opening | None) -> None:
    """A topic has no sequences, so this shows that each partition began right after the cut."""
    async with database.writing() as driver:
        start = await log_start(driver)
        for point in opening.expiry.reached if opening else ():
            found = await events_at(driver, point.partition, [point.sequence])
            if (found[0].chain if found else start[point.partition].head).hex() != point.head:
                raise lost_offsets(point.partition)


async def _load_archive(database: Database, archive: Archive, progress: ProgressCallback) -> None:
    """Into an empty event table. Each page is written while the next is being read."""
    reading = archive.pages((), progress)
    page = next(reading, None)
    while page:
        following = asyncio.ensure_future(asyncio.to_thread(next, reading, None))
        try:
            await _append(database, page[0].partition, [row.entry for row in page])
        finally:
            await asyncio.wait([following])
        page = following.result()


async def _load_topic(
    database: Database, topic: Topic, offsets: Sequence[int], progress: ProgressCallback
) -> None:
    parts = [TopicPartition(topic.name, number) for number in range(topic.partitions)]
    spans = [(offsets[part.partition], (await offsets_of(topic, part))[1]) for part in parts]
    done, total = 0, sum(end for _, end in spans)
    async with topic.consumer(max_partition_fetch_bytes=2**19) as consumer:
        for part, (first, end) in zip(parts, spans, strict=True):
            async for records in read_between(consumer, part, first, end):
                await _append(database, part.partition, [entry_of(record) for record in records])
                progress("reading", done + records[-1].offset + 1, total)
            done += end


async def _append(database: Database, partition: int, entries: Sequence[Entry]) -> None:
    """Add to the event table, without folding. The caller is its only writer."""
    async with database.writing() as driver:
        await commit_without_flush(driver)
        position = (await positions(driver))[partition]
        subjects = subjects_of(decode_all(entries))
        await PartitionTables(driver, partition).append_events(position, entries, subjects)
