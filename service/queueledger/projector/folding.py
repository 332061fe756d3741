"""Driving the fold: load the records that events name, apply the events, and save the changes.

The projector, replay, rebuild, verify and `known-at` all write their ledgers through this module.

The position is committed with the batch's effects, and nothing is kept in memory between
batches. So a crash at any point, or a second projector on the partition, changes no total.
"""

import logging
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import ExitStack

import msgspec

from queueledger.domain.accounting.attribution import Attribution, context_needed
from queueledger.domain.accounting.control_events import ControlEventIndex
from queueledger.domain.accounting.events import (
    Entry,
    Event,
    ListingEvent,
    ObjectEvent,
    read_event,
    subject_of,
)
from queueledger.domain.accounting.fold import Fold, PartitionWatermark
from queueledger.domain.accounting.records import Record, RecordKey
from queueledger.domain.errors import InputError
from queueledger.projector.interface import PartitionStore
from queueledger.store.events import StoredEvent, pages
from queueledger.store.holdings import HoldingChanges
from queueledger.store.partition_tables import PartitionTables
from queueledger.store.partitions import Position
from queueledger.telemetry.metrics import PROJECTED, PROJECTION
from queueledger.telemetry.tracing import continued

logger = logging.getLogger(__name__)

PART_EVENTS = 1000
"""Events decoded at a time. This bounds memory, and how long other tasks must wait."""
BATCH_RECORDS = 4000

Decoded = Event | str
"""An event, or why its payload could not be read."""


def decode_all(entries: Sequence[Entry]) -> list[Decoded]:
    decoded: list[Decoded] = []
    for entry in entries:
        try:
            decoded.append(read_event(entry.payload))
        except InputError as error:
            decoded.append(str(error))
    return decoded


def subjects_of(decoded: Sequence[Decoded]) -> list[str | None]:
    return [subject_of(r.data) if type(r) is ObjectEvent else None for r in decoded]


async def project(
    store: PartitionStore,
    position: Position,
    entries: Sequence[Entry],
    *,
    most_records: int = BATCH_RECORDS,
    fold_type: type[Fold] = Fold,
) -> None:
    """Store and fold the entries that follow `position`, which the caller has locked."""
    entries = [entry for entry in entries if entry.offset >= position.next_offset]
    if not entries:
        return
    began = time.monotonic()
    folding = Folding(store, position.sequence, most_records, fold_type)
    with ExitStack() as span:
        for start in range(0, len(entries), PART_EVENTS):
            part = entries[start : start + PART_EVENTS]
            decoded = decode_all(part)
            if not start:
                causes = (each.traceparent for each in decoded if type(each) is ObjectEvent)
                span.enter_context(
                    continued("project", causes, partition=store.partition, events=len(entries))
                )
            position = await store.append_events(position, part, subjects_of(decoded))
            await folding.add(decoded)
        await folding.save()
        await store.announce(folding.namespaces)
    PROJECTED.add(len(entries))
    PROJECTION.record(time.monotonic() - began)


async def fold_stored(
    store: PartitionTables,
    after: int,
    through: int,
    check: Callable[[list[StoredEvent], list[Decoded]], Awaitable[None]] | None = None,
) -> None:
    """Fold the event table's sequences in (`after`, `through`]. `check` sees each page first."""
    folding = Folding(store, after)
    async for page in pages(store.driver, store.partition, after, through):
        decoded = decode_all([row.entry for row in page])
        if check:
            await check(page, decoded)
        await folding.add(decoded)
    await folding.save()


class Folding:
    """Updates the derived tables with the events after `sequence`, within one transaction.

    Records stay in memory until `save`, so a pod that starts and ends meanwhile is written once.
    """

    def __init__(
        self,
        store: PartitionStore,
        sequence: int,
        most_records: int = BATCH_RECORDS,
        fold_type: type[Fold] = Fold,
    ) -> None:
        self.namespaces: set[tuple[str, str]] = set()
        """Those whose holdings have changed, each with its cluster."""
        self._store, self._sequence = store, sequence
        self._most_records, self._fold_type = most_records, fold_type
        self._index: ControlEventIndex | None = None
        self._stored_watermarks: dict[str, PartitionWatermark] = {}
        self._stored: set[RecordKey] = set()

    async def add(self, decoded: Sequence[Decoded]) -> None:
        index = self._index = self._index or await self._begin()
        await self._load(index.fold, decoded)
        causes = {}
        for number, event in enumerate(decoded, self._sequence + 1):
            if cause := event if isinstance(event, str) else index.apply(number, event):
                causes[number] = cause
        self._sequence += len(decoded)
        if causes:
            found = len(causes), self._store.partition, next(iter(causes.values()))
            logger.warning("quarantined %d in partition %d, first: %s", *found)
        await self._store.save_quarantined(causes)
        if len(index.fold.records) >= self._most_records:
            await self.save()

    async def _begin(self) -> ControlEventIndex:
        stored = self._stored_watermarks = await self._store.load_watermarks()
        self._stored = set()
        copies = {cluster: msgspec.structs.replace(each) for cluster, each in stored.items()}
        return ControlEventIndex(self._fold_type((), copies))

    async def _load(self, fold: Fold, decoded: Sequence[Decoded]) -> None:
        keys = {(each.source, each.data.uid) for each in decoded if type(each) is ObjectEvent}
        for listing in (each for each in decoded if type(each) is ListingEvent):
            keys |= await self._store.keys_missing(listing.source, listing.data)
        for record in await self._store.load_records(keys.difference(fold.records)):
            fold.records[key := record.key] = record
            self._stored.add(key)

    async def save(self) -> None:
        if not self._index:
            return
        store, fold = self._store, self._index.fold
        await store.save_control_events(self._index.landmarks)
        self._index = None
        await store.save_gaps(fold.gaps)
        for cluster, watermark in fold.marks.items():
            if watermark != self._stored_watermarks.get(cluster):
                await store.save_watermark(cluster, watermark)

        changed = fold.changed
        affected = sorted(await dependants_of(store, fold) - changed.keys())
        self._note(await derive_holdings(store, changed.values(), unsaved=changed.values()))
        # Uses of claims and reservations are never loaded, so they may be stored already.
        new = (changed.keys() & fold.records.keys()) - self._stored
        await store.save_records(changed.values(), new)
        # A change of tenant can reach every pod of a large namespace, so these go in parts.
        for start in range(0, len(affected), BATCH_RECORDS):
            holders = await store.load_records(affected[start : start + BATCH_RECORDS])
            await store.save_records(holders := await derive_holdings(store, holders))
            self._note(holders)

    def _note(self, holders: list[Record]) -> None:
        self.namespaces.update((each.cluster, each.namespace) for each in holders)


async def dependants_of(store: PartitionStore, fold: Fold) -> set[RecordKey]:
    """The stored holders whose holdings may have changed without an event of their own."""
    dependants = fold.dependants
    uses = await store.load_selected(dependants.claim_uses())
    return await store.keys_selected(dependants.selections()) | dependants.users(uses)


async def derive_holdings(
    store: PartitionStore, holders: Collection[Record], unsaved: Collection[Record] = ()
) -> list[Record]:
    """Derive and save the holders' holdings; return the holders whose holdings changed."""
    stored = await store.load_selected(context_needed(holders))
    attribution = Attribution({record.key: record for record in (*stored, *unsaved)}.values())
    changes = HoldingChanges()
    changed = [each for each in holders if changes.replace(each, attribution.holdings_of(each))]
    await store.save_holdings(changes)
    return changed
