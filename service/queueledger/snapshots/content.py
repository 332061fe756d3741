"""Which records and events a snapshot has."""

from collections.abc import Iterable, Iterator

from queueledger.domain.accounting import facts
from queueledger.domain.accounting.attribution import context_needed
from queueledger.domain.accounting.events import ObjectEvent
from queueledger.domain.accounting.records import CLAIM_USE, RESERVATION, Record, RecordSelector
from queueledger.domain.instants import CLOCK_SKEW_SECONDS, DAY, FOREVER, Instant
from queueledger.store.event_blocks import StoredEvent

WHOLE_KINDS = (
    facts.NamespaceFact.kind,
    facts.QueueFact.kind,
    facts.NamespaceQueueFact.kind,
    facts.RateCardFact.kind,
    facts.BudgetFact.kind,
    facts.AdjustmentFact.kind,
    facts.CloseFact.kind,
    facts.ImportFileFact.kind,
    facts.ImportVoidFact.kind,
    facts.ResourceUnitFact.kind,
    facts.ResourceOfferFact.kind,
    facts.CapacityStartFact.kind,
)
"""A close reads their records, however long ago the objects were removed."""
OMITTED_KINDS = (facts.StatementFact.kind, facts.SnapshotFact.kind)
ARRIVING_KINDS = (facts.RateCardFact.kind, facts.ImportFileFact.kind, facts.ImportVoidFact.kind)
"""A correction names those whose first event came after a close's cut."""
QUEUE_KINDS = (facts.QueueFact.kind, facts.NamespaceQueueFact.kind)
"""Their earlier parents are read from their events."""


def snapshot_since(close: facts.CloseFact) -> Instant:
    """A day early, since the next month may be closed in another time zone."""
    return max(close.end - DAY, 0)


def is_recent(record: Record, since: Instant) -> bool:
    """Whether it is kept for its own sake, and not only as another record's context."""
    if isinstance(record.fact, facts.ImportFact | facts.GpuActivityFact):
        return record.fact.end > since
    return record.until >= since and record.kind not in OMITTED_KINDS


def earlier_context(records: list[Record], since: Instant) -> list[RecordSelector]:
    """Selects what their holdings may be derived from again, where that can be older."""
    needed = [*context_needed(records), *_context_once_bound(records)]
    return [each for each in needed if each.since < since and each.kind not in WHOLE_KINDS]


def _context_once_bound(records: Iterable[Record]) -> Iterator[RecordSelector]:
    """A pod that is waiting for a node has no holdings yet."""
    for pod in records:
        if isinstance(pod.fact, facts.PodFact) and pod.until == FOREVER and not pod.levels:
            place = pod.cluster, pod.namespace
            if pod.group:
                yield RecordSelector(*place, facts.PodGroupFact.kind, pod.group, pod.created)
            for claim in pod.fact.claims:
                for kind in (RESERVATION, CLAIM_USE):
                    yield RecordSelector(*place, kind, claim, pod.created - CLOCK_SKEW_SECONDS)


class CarriedEvents:
    """Takes one partition's events, each object's in order, and keeps those that still matter."""

    def __init__(self) -> None:
        self._kept: dict[int, StoredEvent] = {}
        self._arrived: set[tuple[str, str]] = set()
        self._latest: dict[tuple[str, str, str], tuple[tuple[int, int], object, StoredEvent]] = {}
        """By queue: its version, what that says of its parent, and its event."""

    def add(self, row: StoredEvent, event: ObjectEvent) -> None:
        seen = event.data
        if not isinstance(fact := seen.fact, facts.QueueFact | facts.NamespaceQueueFact):
            if fact.kind in ARRIVING_KINDS and (event.source, seen.uid) not in self._arrived:
                self._arrived.add((event.source, seen.uid))
                self._kept[row.sequence] = row
            return
        try:
            version = seen.listing, int(seen.resource_version)
        except ValueError:
            return  # The fold has quarantined it.
        is_requested = isinstance(fact, facts.NamespaceQueueFact) and fact.granted is None
        placing = fact.effective_parent, is_requested, seen.removed
        before = self._latest.get(queue := (event.source, seen.namespace, seen.name))
        if before is None or version > before[0]:
            self._latest[queue] = version, placing, row
            if before is None or placing != before[1]:
                self._kept[row.sequence] = row

    def in_order(self) -> list[StoredEvent]:
        """With each queue's latest event, by whose version a repeated one is ignored."""
        latest = {row.sequence: row for _, _, row in self._latest.values()}
        return sorted((self._kept | latest).values())
