"""One batch of one partition, in one transaction.

The position is committed with the batch's effects, and nothing is kept in memory between
batches. So a crash at any point, or a second projector on the partition, changes no total.
"""

import logging
import time
from collections.abc import Collection, Sequence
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
from queueledger.store import notifications, records
from queueledger.store.database import Driver
from queueledger.store.events import save_control_events
from queueledger.store.holdings import HoldingChanges
from queueledger.store.partitions import Position, append_events
from queueledger.telemetry.metrics import PROJECTED, PROJECTION
from queueledger.telemetry.tracing import continued

logger = logging.getLogger(__name__)

PART_EVENTS = 1000
"""So many are decoded at a time, which bounds memory and how long other work must wait."""
BATCH_RECORDS = 4000

Reading = Event | str
"""An event, or why its payload could not be read."""


def read_all(entries: Sequence[Entry]) -> list[Reading]:
    readings: list[Reading] = []
    for entry in entries:
        try:
            readings.append(read_event(entry.payload))
        except InputError as error:
            readings.append(str(error))
    return readings


def subjects_of(readings: Sequence[Reading]) -> list[str | None]:
    return [subject_of(r.data) if type(r) is ObjectEvent else None for r in readings]


async def project(
    driver: Driver,
    partition: int,
    position: Position,
    entries: Sequence[Entry],
    most_records: int = BATCH_RECORDS,
) -> None:
    """Store and fold the entries that follow `position`, which the caller has locked."""
    entries = [entry for entry in entries if entry.offset >= position.next_offset]
    if not entries:
        return
    began = time.monotonic()
    folding = Folding(driver, partition, position.sequence, most_records)
    with ExitStack() as span:
        for start in range(0, len(entries), PART_EVENTS):
            part = entries[start : start + PART_EVENTS]
            readings = read_all(part)
            if not start:
                causes = (r.traceparent for r in readings if type(r) is ObjectEvent)
                span.enter_context(
                    continued("project", causes, partition=partition, events=len(entries))
                )
            position = await append_events(driver, partition, position, part, subjects_of(readings))
            await folding.add(readings)
        await folding.save()
        await notifications.announce(driver, folding.namespaces)
    PROJECTED.add(len(entries))
    PROJECTION.record(time.monotonic() - began)


class Folding:
    """Updates the derived tables with the events after `sequence`, within one transaction.

    Records stay in memory until `save`, so a pod that starts and ends meanwhile is written once.
    """

    def __init__(
        self, driver: Driver, partition: int, sequence: int, most_records: int = BATCH_RECORDS
    ) -> None:
        self.namespaces: set[tuple[str, str]] = set()
        """Those that have changed, each with its cluster."""
        self._driver, self._partition, self._sequence = driver, partition, sequence
        self._most_records = most_records
        self._surveyor: ControlEventIndex | None = None
        self._stored_marks: dict[str, PartitionWatermark] = {}
        self._stored: set[RecordKey] = set()

    async def add(self, readings: Sequence[Reading]) -> None:
        surveyor = self._surveyor = self._surveyor or await self._begin()
        await self._load(surveyor.fold, readings)
        causes = {}
        for number, reading in enumerate(readings, self._sequence + 1):
            if cause := reading if isinstance(reading, str) else surveyor.apply(number, reading):
                causes[number] = cause
        self._sequence += len(readings)
        if causes:
            found = len(causes), self._partition, next(iter(causes.values()))
            logger.warning("quarantined %d in partition %d, first: %s", *found)
        await records.save_quarantined(self._driver, self._partition, causes)
        if len(surveyor.fold.records) >= self._most_records:
            await self.save()

    async def _begin(self) -> ControlEventIndex:
        marks = self._stored_marks = await records.load_marks(self._driver, self._partition)
        self._stored = set()
        return ControlEventIndex(
            Fold((), {name: msgspec.structs.replace(m) for name, m in marks.items()})
        )

    async def _load(self, fold: Fold, readings: Sequence[Reading]) -> None:
        driver = self._driver
        keys = {(r.source, r.data.uid) for r in readings if type(r) is ObjectEvent}
        for listing in (r for r in readings if type(r) is ListingEvent):
            keys |= await records.keys_missing(
                driver, self._partition, listing.source, listing.data
            )
        for record in await records.load_records(driver, keys.difference(fold.records)):
            fold.records[key := record.key] = record
            self._stored.add(key)

    async def save(self) -> None:
        if not self._surveyor:
            return
        driver, partition, fold = self._driver, self._partition, self._surveyor.fold
        await save_control_events(driver, partition, self._surveyor.landmarks)
        self._surveyor = None
        await records.save_gaps(driver, fold.gaps)
        for cluster, mark in fold.marks.items():
            if mark != self._stored_marks.get(cluster):
                await records.save_mark(driver, partition, cluster, mark)

        changed = fold.changed
        affected = sorted(await dependants_of(driver, partition, fold) - changed.keys())
        await _derive(driver, partition, changed.values(), unsaved=changed.values())
        # Uses of claims and reservations are never loaded, so they may be stored already.
        new = (changed.keys() & fold.records.keys()) - self._stored
        await records.save_records(driver, partition, changed.values(), new)
        # A change of tenant can reach every pod of a large namespace, so these go in parts.
        for start in range(0, len(affected), BATCH_RECORDS):
            holders = await records.load_records(driver, affected[start : start + BATCH_RECORDS])
            await records.save_records(driver, partition, await _derive(driver, partition, holders))
        self.namespaces.update((record.cluster, record.namespace) for record in changed.values())


async def dependants_of(driver: Driver, partition: int, fold: Fold) -> set[RecordKey]:
    """The stored holders whose holdings may have changed without an event of their own."""
    dependants = fold.dependants
    uses = await records.load_selected(driver, partition, dependants.claim_uses())
    selected = await records.keys_selected(driver, partition, dependants.selections())
    return selected | dependants.users(uses)


async def _derive(
    driver: Driver, partition: int, holders: Collection[Record], unsaved: Collection[Record] = ()
) -> list[Record]:
    """Derive and save the holders' holdings; return the holders whose holdings changed."""
    stored = await records.load_selected(driver, partition, context_needed(holders))
    attribution = Attribution({record.key: record for record in (*stored, *unsaved)}.values())
    difference = HoldingChanges()
    changed = [h for h in holders if difference.replace(h, attribution.holdings_of(h))]
    await difference.save(driver)
    return changed
