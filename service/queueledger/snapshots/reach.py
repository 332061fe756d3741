"""Whether later events reach back to what a snapshot leaves out.

A ledger that begins with the snapshot folds such an event otherwise than the whole ledger did. The
exporter and the replay both ask here, from the snapshot and the events alone, so they agree.
"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from queueledger.domain.accounting import facts
from queueledger.domain.accounting.attribution import HOLDER_KINDS
from queueledger.domain.accounting.capacity import CAPACITY_KINDS
from queueledger.domain.accounting.events import (
    ListingEvent,
    ObjectEvent,
    Observation,
    read_event,
    subject_of,
)
from queueledger.domain.accounting.records import RecordKey, decode_record
from queueledger.domain.errors import InputError
from queueledger.domain.instants import Instant, instant_of
from queueledger.snapshots.format import RecordLine, Snapshot
from queueledger.store.event_blocks import StoredEvent
from queueledger.store.events import Cut

_USAGE_KINDS = {
    *(*HOLDER_KINDS, *CAPACITY_KINDS),
    *(facts.NamespaceFact.kind, facts.NodeFact.kind, facts.ResourceClaimFact.kind),
}


class Reaching(NamedTuple):
    partition: int
    sequence: int
    subject: str


class Reach:
    """Takes the events after a snapshot's cut, each partition's in order."""

    def __init__(self, since: Instant) -> None:
        self.since = since
        self.unclassed: dict[int, dict[tuple[str, str], Instant]] = defaultdict(dict)
        """By partition, cluster and node: when the first new pod without a class was created."""
        self._first: dict[int, Reaching] = {}
        """By partition."""
        self._old: dict[tuple[RecordKey, str], Reaching] = {}
        """Objects from before `since`, which the snapshot may have, and their PodGroups."""

    def add(self, page: Iterable[StoredEvent]) -> None:
        for row in page:
            with suppress(InputError):  # The fold quarantines it.
                if isinstance(event := read_event(row.payload), ObjectEvent | ListingEvent):
                    self._add(row, event)

    def _add(self, row: StoredEvent, event: ObjectEvent | ListingEvent) -> None:
        seen = event.data
        kind = seen.fact.kind if isinstance(seen, Observation) else seen.kind
        if kind not in _USAGE_KINDS or row.partition in self._first:
            return
        times = instant_of(event.time), seen.since, seen.unverified_since
        is_late = any(at and at < self.since for at in times)
        if not isinstance(seen, Observation):
            if is_late:
                self._note(Reaching(row.partition, row.sequence, f"a list of each {kind}"))
            return
        fact = seen.fact
        if is_late or (isinstance(fact, facts.ImportFact) and fact.end <= self.since):
            self._note(Reaching(row.partition, row.sequence, _title(seen)))
        elif seen.created < self.since:
            group = fact.group if isinstance(fact, facts.PodFact) else ""
            reaching = Reaching(row.partition, row.sequence, _title(seen))
            self._old.setdefault(((event.source, seen.uid), group), reaching)
        elif isinstance(fact, facts.PodFact) and fact.node and not fact.node_class:
            nodes, node = self.unclassed[row.partition], (event.source, fact.node)
            nodes[node] = min(seen.created, nodes.get(node, seen.created))

    def settle(self, snapshot: Snapshot) -> None:
        """Call it after the last event."""
        for line in snapshot.lines() if self._old else ():
            if type(line) is RecordLine:
                record = decode_record(line.record)
                # A pod that waits can yet name another PodGroup, whose record may be left out.
                named = record.fact.group if isinstance(record.fact, facts.PodFact) else ""
                for group in ("", record.group, named):
                    self._old.pop((record.key, group), None)
        for reaching in self._old.values():
            self._note(reaching)
        self._old.clear()

    def first_within(self, cut: Cut) -> Reaching | None:
        within = (each for each in self._first.values() if each.sequence <= cut[each.partition])
        return min(within, default=None)

    def _note(self, reaching: Reaching) -> None:
        known = self._first.get(reaching.partition, reaching)
        self._first[reaching.partition] = min(known, reaching)


def _title(seen: Observation) -> str:
    return subject_of(seen).replace("//", "/", 1)
