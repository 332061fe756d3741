"""Folding some objects again, from their own events and the partition's control events."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import msgspec

from queueledger.domain.accounting.control_events import ControlEvent
from queueledger.domain.accounting.events import Event, ObjectEvent, read_event
from queueledger.domain.accounting.fold import Fold
from queueledger.domain.accounting.records import decode_record, encode_record
from queueledger.domain.errors import InputError
from queueledger.store.database import Driver
from queueledger.store.event_blocks import StoredEvent
from queueledger.store.events import events_at


class Step(NamedTuple):
    sequence: int
    control: ControlEvent | None
    stored: StoredEvent | None
    event: Event | None
    """None for a control event that only moves its cluster's watermark."""

    def apply(self, fold: Fold) -> str | None:
        if self.control and self.control.mark:
            fold.marks[self.control.cluster] = msgspec.structs.replace(self.control.mark)
        return None if self.event is None else fold.apply(self.event)


def fold_steps(steps: Iterable[Step], start: Fold | None = None) -> Fold:
    """From nothing, or from a copy of the records of `start`."""
    fold = Fold((), {})
    if start:
        copies = (decode_record(encode_record(record)) for record in start.records.values())
        fold = Fold(copies, start.marks)
    for step in steps:
        step.apply(fold)
    return fold


def observations(rows: Iterable[StoredEvent]) -> list[tuple[StoredEvent, ObjectEvent]]:
    return [
        (row, event)
        for row in rows
        if row.subject is not None and type(event := event_of(row)) is ObjectEvent
    ]


def event_of(row: StoredEvent) -> Event | None:
    try:
        return read_event(row.payload)
    except InputError:
        return None


async def steps_for(
    driver: Driver,
    partition: int,
    own: list[tuple[StoredEvent, ObjectEvent]],
    control_events: Mapping[int, ControlEvent],
    earlier: Collection[tuple[str, str]] = (),
) -> list[Step]:
    """The steps that take these objects through the same states as the whole log did.

    `earlier` has the keys of further objects, whose own events came before these.
    """
    keys = {(event.source, event.data.uid) for _, event in own}.union(earlier)
    endings = [
        sequence
        for sequence, control in control_events.items()
        if any((control.cluster, uid) in keys for uid in control.ended)
    ]
    listings = await events_at(driver, partition, endings) if endings else []
    read: dict[int, tuple[StoredEvent, Event | None]] = {
        **{row.sequence: (row, event_of(row)) for row in listings},
        **{row.sequence: (row, event) for row, event in own},
    }
    return [
        Step(sequence, control_events.get(sequence), *read.get(sequence, (None, None)))
        for sequence in sorted(read.keys() | control_events.keys())
    ]
