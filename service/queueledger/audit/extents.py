"""Choosing the part of the log that an archive has: one month, or from one close to another."""

import asyncio

from queueledger.audit.archive import Base, Extent, Scope, ends_of
from queueledger.audit.chain_check import FIRST, ProgressCallback, no_progress
from queueledger.audit.snapshot_proof import can_work_out, may_suffice
from queueledger.billing.statements import closes
from queueledger.domain.accounting.events import ObjectEvent
from queueledger.domain.accounting.facts import CloseFact, NodeClassFact
from queueledger.domain.accounting.records import RecordSelector
from queueledger.domain.accounting.supply import is_archive
from queueledger.domain.errors import InputError, NotFoundError
from queueledger.domain.instants import zone_named
from queueledger.domain.periods import month_window
from queueledger.opening.loading import logged_close
from queueledger.projector.object_replay import event_of
from queueledger.snapshots.format import SnapshotError
from queueledger.snapshots.loading import start_of
from queueledger.snapshots.parts import stored_snapshot
from queueledger.snapshots.reach import Reach
from queueledger.store.database import Connection, Database, Driver, driver_of
from queueledger.store.event_blocks import StoredEvent
from queueledger.store.events import cut_of, events_at, page_after, positions
from queueledger.store.expiry import current_expiry, require_detail
from queueledger.store.partition_tables import PartitionTables
from queueledger.store.partitions import Position
from queueledger.store.subject_events import Selection, selected_events

_ANY_NUMBER = 2**63


async def extent_for(
    database: Database, month: str | None, progress: ProgressCallback = no_progress
) -> Extent | None:
    """What `audit export` writes. None is the whole log."""
    if month is None:
        return None
    async with database.snapshot() as connection:
        oldest = await _oldest(connection)
    return await of_month(database, month, oldest, progress)


async def _oldest(connection: Connection) -> CloseFact | None:
    expiry = await current_expiry(connection)
    return await logged_close(connection, expiry) if expiry else None


async def through_close(connection: Connection, close: CloseFact) -> Extent:
    """From the log's start through this close: all that goes when its month expires."""
    scope, ends, _ = await between(connection, await _oldest(connection), close)
    row = await _event_of(await driver_of(connection), close)
    ends[row.partition] = _after(row)
    return Extent(scope, ends, range(scope.base.number if scope.base else 0, close.number + 1))


async def between(
    connection: Connection, first: CloseFact | None, last: CloseFact | None
) -> Extent:
    """From the cut of `first`, or else the first event, to that of `last`, or else the log's end.

    `first` must have a snapshot.
    """
    driver = await driver_of(connection)
    ends = await _at_cut(driver, last) if last else await positions(driver)
    numbers = range(first.number if first else 0, last.number if last else _ANY_NUMBER)
    return Extent(await _scope(driver, first, is_extract=last is not None), ends, numbers)


async def of_month(
    database: Database,
    month: str,
    oldest: CloseFact | None = None,
    progress: ProgressCallback = no_progress,
) -> Extent:
    """From the latest snapshot that the month's statements follow from, through its close.

    `oldest` is the close at whose cut the log begins, if its earlier events have been removed.
    """
    month_window(month, zone_named("UTC"))
    async with database.snapshot() as connection:
        found = await closes(connection)
        if not (close := next((each for each in found if each.month == month), None)):
            raise NotFoundError(f"{month} has not been closed, so it has no statements to prove")
        if oldest and close.number <= oldest.number:
            await require_detail(connection, close.start, f"proving {month} needs its events")
            raise InputError(f"the events of {month} have expired; its archive has them")
        driver = await driver_of(connection)
        ends, row = await _at_cut(driver, close), await _event_of(driver, close)
    ends[row.partition] = _after(row)
    earlier = [each for each in found if each.number < close.number]
    base = oldest
    for each in reversed(earlier[oldest.number if oldest else 0 :]):
        if may_suffice(each, close, earlier) and await _suffices(database, each, close, progress):
            base = each
            break
    else:
        if oldest and not can_work_out(oldest, close, earlier):
            raise InputError(
                f"{month} cannot be proved alone: it works out a month whose events have expired. "
                "`queueledger audit verify` still checks that its statements are as signed"
            )
    async with database.snapshot() as connection:
        scope = await _scope(await driver_of(connection), base, is_extract=True, month=month)
    return Extent(scope, ends, range(base.number if base else 0, close.number + 1))


async def _suffices(
    database: Database, base: CloseFact, close: CloseFact, progress: ProgressCallback
) -> bool:
    """Whether its snapshot is whole, and no event up to `close` needs what that leaves out."""
    assert base.snapshot is not None
    start, cut = cut_of(start_of(base.cut)), cut_of(start_of(close.cut))
    reach, done, total = Reach(base.snapshot.since), 0, sum(cut.values()) - sum(start.values())
    for partition, after in start.items():
        while after < cut[partition] and not reach.first_within(cut):
            async with database.snapshot() as connection:
                driver = await driver_of(connection)
                page = await page_after(driver, partition, after, cut[partition])
            await asyncio.to_thread(reach.add, page)
            after = page[-1].sequence if page else cut[partition]
            progress("choosing a snapshot", done := done + len(page), total)
    try:
        async with database.snapshot() as connection, stored_snapshot(connection, base) as snapshot:
            await asyncio.to_thread(reach.settle, snapshot)
            driver = await driver_of(connection)
            return not reach.first_within(cut) and not await _needs_old_node(driver, reach)
    except SnapshotError:
        return False


async def _needs_old_node(driver: Driver, reach: Reach) -> bool:
    """Whether a new pod takes its class from a Node that was removed before the snapshot's time."""
    for partition, nodes in reach.unclassed.items():
        selectors = [
            RecordSelector(cluster, "", NodeClassFact.kind, name, 0) for cluster, name in nodes
        ]
        found = await PartitionTables(driver, partition).load_selected(selectors)
        latest = {
            (node.cluster, node.name): node
            for node in sorted(found, key=lambda node: (node.created, node.until))
            if not is_archive(node) and node.created <= nodes[node.cluster, node.name]
        }
        if any(node.node_classes and node.until < reach.since for node in latest.values()):
            return True
    return False


async def _scope(
    driver: Driver, base: CloseFact | None, *, is_extract: bool, month: str = ""
) -> Scope:
    ends = await positions(driver)
    if base is None:
        return Scope(ends_of(dict.fromkeys(ends, FIRST)), None, month, is_extract)
    return Scope(ends_of(await _at_cut(driver, base)), Base.of(base), month, is_extract)


async def _at_cut(driver: Driver, close: CloseFact) -> dict[int, Position]:
    """With today's offsets, which differ from the close's once the topic has been restored."""
    found, ends = start_of(close.cut), await positions(driver)
    if found.keys() != ends.keys() or any(found[at].sequence > ends[at].sequence for at in ends):
        raise InputError(f"the ledger has not reached the cut of {close.month}; try again later")
    for partition, at in found.items():
        following = await events_at(driver, partition, [at.sequence + 1])
        offset = following[0].offset if following else ends[partition].next_offset
        found[partition] = at._replace(next_offset=offset)
    return found


async def _event_of(driver: Driver, close: CloseFact) -> StoredEvent:
    named = Selection.of([f"{CloseFact.kind}//{close.month}"])
    for row in [row async for page in selected_events(driver, named) for row in page]:
        if type(event := event_of(row)) is ObjectEvent and event.data.fact == close:
            return row
    raise InputError(f"the log lacks the close of {close.month}; run `queueledger audit verify`")


def _after(row: StoredEvent) -> Position:
    return Position(row.offset + 1, row.sequence, row.chain)
