"""One batch of one partition, in one transaction.

The position is committed with the batch's effects, and nothing is kept in memory between
batches. So a crash at any point, or a second projector on the partition, changes no total.
"""

import logging
import time
from collections.abc import Collection, Sequence

import msgspec

from queueledger.domain.attribution import Attribution, context_needed
from queueledger.domain.errors import InputError
from queueledger.domain.events import (
    Entry,
    Event,
    ListingEvent,
    ObjectEvent,
    read_event,
    subject_of,
)
from queueledger.domain.fold import Fold
from queueledger.domain.landmarks import Surveyor
from queueledger.domain.records import Record
from queueledger.ledger import changes, records
from queueledger.ledger.database import Driver
from queueledger.ledger.events import save_landmarks
from queueledger.ledger.holdings import HoldingChanges
from queueledger.ledger.partitions import Position, append_events
from queueledger.telemetry.metrics import PROJECTED, PROJECTION
from queueledger.telemetry.tracing import continued

logger = logging.getLogger(__name__)

BATCH_EVENTS = 5000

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
    driver: Driver, partition: int, position: Position, entries: Sequence[Entry]
) -> list[Reading]:
    """Store and fold the entries that follow `position`, which the caller has locked."""
    entries = [entry for entry in entries if entry.offset >= position.next_offset]
    if not entries:
        return []
    began = time.monotonic()
    readings = read_all(entries)
    subjects = subjects_of(readings)
    causes = (r.traceparent for r in readings if type(r) is ObjectEvent)
    with continued("project", causes, partition=partition, events=len(entries)):
        await append_events(driver, partition, position, entries, subjects)
        changed = await fold_batch(driver, partition, position.sequence, readings)
        await changes.announce(driver, changed)
    PROJECTED.add(len(entries))
    PROJECTION.record(time.monotonic() - began)
    return readings


async def fold_batch(
    driver: Driver, partition: int, sequence: int, readings: Sequence[Reading]
) -> set[tuple[str, str]]:
    """Update the derived tables with the events after `sequence`; return the namespaces changed."""
    keys = {(r.source, r.data.uid) for r in readings if type(r) is ObjectEvent}
    for reading in readings:
        if type(reading) is ListingEvent:
            keys |= await records.keys_missing(driver, partition, reading.source, reading.data)
    marks = await records.load_marks(driver, partition)
    fold = Fold(
        await records.load_records(driver, keys),
        {cluster: msgspec.structs.replace(mark) for cluster, mark in marks.items()},
    )
    stored = set(fold.records)

    causes, surveyor = {}, Surveyor(fold)
    for number, reading in enumerate(readings, sequence + 1):
        if cause := reading if isinstance(reading, str) else surveyor.apply(number, reading):
            causes[number] = cause
    if causes:
        first = next(iter(causes.values()))
        logger.warning("quarantined %d in partition %d, first: %s", len(causes), partition, first)

    await records.save_quarantined(driver, partition, causes)
    await save_landmarks(driver, partition, surveyor.landmarks)
    await records.save_gaps(driver, fold.gaps)
    for cluster, mark in fold.marks.items():
        if mark != marks.get(cluster):
            await records.save_mark(driver, partition, cluster, mark)

    affected = sorted(await records.keys_selected(driver, fold.affected()) - fold.changed.keys())
    await _derive(driver, fold.changed.values(), unsaved=fold.changed.values())
    new = fold.changed.keys() - stored
    await records.save_records(driver, partition, fold.changed.values(), new)
    # A change of tenant can reach every pod of a large namespace, so these go in parts.
    for start in range(0, len(affected), BATCH_EVENTS):
        holders = await records.load_records(driver, affected[start : start + BATCH_EVENTS])
        await records.save_records(driver, partition, await _derive(driver, holders))
    return {(record.cluster, record.namespace) for record in fold.changed.values()}


async def _derive(
    driver: Driver, holders: Collection[Record], unsaved: Collection[Record] = ()
) -> list[Record]:
    """Derive and save the holders' holdings; return the holders whose holdings changed."""
    stored = await records.load_selected(driver, context_needed(holders))
    attribution = Attribution({record.key: record for record in (*stored, *unsaved)}.values())
    difference = HoldingChanges()
    changed = [h for h in holders if difference.replace(h, attribution.holdings_of(h))]
    await difference.save(driver)
    return changed
