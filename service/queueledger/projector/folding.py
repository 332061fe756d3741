"""Driving the fold: load the records that events name, apply the events, and save the changes.

The projector, replay, rebuild, verify and `known-at` all write their ledgers through this module.

The position is committed with the batch's effects, and nothing is kept in memory between
batches. So a crash at any point, or a second projector on the partition, changes no total.
"""

import logging
import time
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Container,
    Iterable,
    Sequence,
)
from contextlib import ExitStack
from operator import attrgetter, length_hint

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
from queueledger.domain.accounting.holdings import Holding
from queueledger.domain.accounting.records import Record, RecordKey
from queueledger.domain.batches import batches
from queueledger.domain.errors import InputError
from queueledger.domain.instants import FOREVER
from queueledger.projector.interface import PartitionStore
from queueledger.store.event_blocks import StoredEvent
from queueledger.store.events import pages
from queueledger.store.holdings import HoldingChanges
from queueledger.store.partition_tables import PartitionTables
from queueledger.store.partitions import Position
from queueledger.telemetry.metrics import PROJECTED, PROJECTION
from queueledger.telemetry.tracing import continued

logger = logging.getLogger(__name__)

PART_EVENTS = 1000
"""Events decoded at a time. This bounds memory, and how long other tasks must wait."""
PART_BYTES = 2**20
BATCH_RECORDS = 4000
BATCH_BYTES = 8 * 2**20
"""Of the events and records that are in memory at once, and of the holdings in one write."""
WORKER_SCALE = 5
"""For a process that does nothing else. Then most pods start and end between two saves."""
_HOLDING_BYTES, _RESOURCE_BYTES = 300, 100
_namespace_of = attrgetter("cluster", "namespace")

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
    entries: Iterable[Entry],
    *,
    scale: int = 1,
    fold_type: type[Fold] = Fold,
) -> int:
    """Store and fold the entries that follow `position`, which the caller has locked.

    Returns how many those are. `scale` multiplies what may be in memory at once.
    """
    began, before = time.monotonic(), position
    new = (entry for entry in entries if entry.offset >= before.next_offset)
    folding = Folding(store, position.sequence, scale, fold_type)
    with ExitStack() as span:
        for number, part in enumerate(batches(new, _size, scale * PART_BYTES, scale * PART_EVENTS)):
            decoded = decode_all(part)
            if not number:
                causes = (each.traceparent for each in decoded if type(each) is ObjectEvent)
                events = length_hint(entries)
                span.enter_context(
                    continued("project", causes, partition=store.partition, events=events)
                )
            position = await store.append_events(position, part, subjects_of(decoded))
            await folding.add(decoded, sum(map(_size, part)))
        if stored := position.sequence - before.sequence:
            await folding.save()
            await store.announce(folding.namespaces)
            record_batch(stored, began)
    return stored


def record_batch(events: int, began: float) -> None:
    PROJECTED.add(events)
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
        for part in batches(page, _size, BATCH_BYTES // 2):
            decoded = decode_all([row.entry for row in part])
            if check:
                await check(part, decoded)
            await folding.add(decoded, sum(map(_size, part)))
    await folding.save()


def _size(event: Entry | StoredEvent) -> int:
    return len(event.payload)


class Folding:
    """Updates the derived tables with the events after `sequence`, within one transaction.

    Records stay in memory until `save`, so a pod that starts and ends meanwhile is written once.
    """

    def __init__(
        self,
        store: PartitionStore,
        sequence: int,
        scale: int = 1,
        fold_type: type[Fold] = Fold,
    ) -> None:
        self.namespaces: set[tuple[str, str]] = set()
        """Those whose holdings have changed, each with its cluster."""
        self._store, self._sequence = store, sequence
        self._scale, self._fold_type = scale, fold_type
        self._index: ControlEventIndex | None = None
        self._stored_watermarks: dict[str, PartitionWatermark] = {}
        self._stored: set[RecordKey] = set()
        self._bytes = 0

    async def add(self, decoded: Sequence[Decoded], size: int = 0) -> None:
        """`size` is that of their payloads."""
        index = self._index = self._index or await self._begin()
        ended: list[str] = []
        if await self._load(index.fold, decoded):
            if len(decoded) > 1:
                half = len(decoded) // 2
                await self.save()
                await self.add(decoded[:half], size // 2)
                await self.add(decoded[half:], size // 2)
                return
            assert type(decoded[0]) is ListingEvent  # No other event names several records.
            await self.save()
            index = self._index = await self._begin()
            ended = await self._end_missing(decoded[0])
        causes = {}
        for number, event in enumerate(decoded, self._sequence + 1):
            if cause := event if isinstance(event, str) else index.apply(number, event):
                causes[number] = cause
        self._sequence += len(decoded)
        self._bytes += size
        if ended:
            index.landmarks[self._sequence].ended = sorted(ended)
        if causes:
            found = len(causes), self._store.partition, next(iter(causes.values()))
            logger.warning("quarantined %d in partition %d, first: %s", *found)
        await self._store.save_quarantined(causes)
        scale = self._scale
        if len(index.fold.records) >= scale * BATCH_RECORDS or self._bytes >= scale * BATCH_BYTES:
            await self.save()

    async def _begin(self) -> ControlEventIndex:
        stored = self._stored_watermarks = await self._store.load_watermarks()
        self._stored, self._bytes = set(), 0
        copies = {cluster: msgspec.structs.replace(each) for cluster, each in stored.items()}
        return ControlEventIndex(self._fold_type((), copies))

    async def _load(self, fold: Fold, decoded: Sequence[Decoded]) -> bool:
        """Load the records that the events name. Returns whether some did not fit."""
        keys = {(each.source, each.data.uid) for each in decoded if type(each) is ObjectEvent}
        for listing in (each for each in decoded if type(each) is ListingEvent):
            keys |= await self._store.keys_missing(listing.source, listing.data)
        wanted = keys.difference(fold.records)
        records, size, rest = await self._store.load_within(wanted, BATCH_BYTES)
        for record in records:
            fold.records[key := record.key] = record
            self._stored.add(key)
        self._bytes += size
        return bool(rest)

    async def _end_missing(self, event: ListingEvent) -> list[str]:
        """Apply a listing to the records that it leaves out, a few at a time. Returns their UIDs.

        Its effects on the watermarks and gaps are left to the fold that applies it afterward.
        """
        ended: list[str] = []
        keys = await self._store.keys_missing(event.source, event.data)
        async for records in _load_in_parts(self._store, keys):
            fold = self._fold_type(records, await self._store.load_watermarks())
            fold.apply(event)
            ended += (record.uid for record in records if record.until != FOREVER)
            await self._save_changes(fold, ())
        return ended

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
        # Uses of claims and reservations are never loaded, so they may be stored already.
        await self._save_changes(fold, (fold.changed.keys() & fold.records.keys()) - self._stored)

    async def _save_changes(self, fold: Fold, new: Container[RecordKey]) -> None:
        store, changed = self._store, fold.changed
        affected = await dependants_of(store, fold) - changed.keys()
        async for holders, derived in _derive(store, changed.values(), unsaved=changed.values()):
            await store.save_records(holders, new)
            self.namespaces.update(map(_namespace_of, derived))
        # A change of tenant or queue can reach very many pods, or very large ones.
        async for holders in _load_in_parts(store, affected):
            self.namespaces.update(map(_namespace_of, await derive_holdings(store, holders)))


async def _load_in_parts(
    store: PartitionStore, keys: Collection[RecordKey]
) -> AsyncIterator[list[Record]]:
    for rest in batches(sorted(keys), lambda _: 1, BATCH_RECORDS):
        while rest:
            records, _, rest = await store.load_within(rest, BATCH_BYTES)
            yield records


async def dependants_of(store: PartitionStore, fold: Fold) -> set[RecordKey]:
    """The stored holders whose holdings may have changed without an event of their own."""
    dependants = fold.dependants
    uses = await store.load_selected(dependants.claim_uses())
    return await store.keys_selected(dependants.selections()) | dependants.users(uses)


async def derive_holdings(store: PartitionStore, holders: Collection[Record]) -> list[Record]:
    """Derive the stored holders' holdings again. Saves and returns the holders that changed."""
    found = []
    async for _, changed in _derive(store, holders):
        await store.save_records(changed)
        found += changed
    return found


async def _derive(
    store: PartitionStore, holders: Collection[Record], unsaved: Collection[Record] = ()
) -> AsyncIterator[tuple[list[Record], list[Record]]]:
    """Derive and save holdings in batches. Yields each batch's holders, and those that changed."""
    stored = await store.load_selected(context_needed(holders))
    attribution = Attribution({record.key: record for record in (*stored, *unsaved)}.values())
    derived = ((holder, attribution.holdings_of(holder)) for holder in holders)
    for batch in batches(derived, lambda each: _written_size(each[1]), BATCH_BYTES):
        changes = HoldingChanges()
        changed = [holder for holder, holdings in batch if changes.replace(holder, holdings)]
        await store.save_holdings(changes)
        yield [holder for holder, _ in batch], changed


def _written_size(holdings: Sequence[Holding]) -> int:
    """Roughly. In memory, a holder's holdings share their resources, but each row has its own."""
    return sum(
        _HOLDING_BYTES + _RESOURCE_BYTES * len(each.resources) + sum(map(len, each.resources))
        for each in holdings
    )
