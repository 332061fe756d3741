"""The fold: one partition's events, applied to the records of their objects.

It reads no clock and no other partition, and every decision rests on state that is stored. So
any batch size or restart gives the same records.
"""

from collections.abc import Iterable
from functools import lru_cache

import msgspec

from queueledger.domain.accounting.attribution import HOLDER_KINDS
from queueledger.domain.accounting.capacity import CAPACITY_KINDS
from queueledger.domain.accounting.dependants import Before, Dependants
from queueledger.domain.accounting.events import (
    Event,
    Gap,
    GapEvent,
    Heartbeat,
    HeartbeatEvent,
    Listing,
    ListingEvent,
    ObjectEvent,
    Observation,
)
from queueledger.domain.accounting.facts import (
    ImportFact,
    NamespaceFact,
    PodFact,
    ResourceClaimFact,
)
from queueledger.domain.accounting.invented_resources import names_more
from queueledger.domain.accounting.object_lifecycle import (
    MAX_QUEUE_CHANGES,
    ObjectUpdate,
    archive,
    is_flapping,
    observe,
)
from queueledger.domain.accounting.records import Record
from queueledger.domain.accounting.resource_claims import claim_uses, reservations, uses_claims
from queueledger.domain.accounting.supply import archive_supply
from queueledger.domain.accounting.validation import check_fact
from queueledger.domain.errors import InputError
from queueledger.domain.instants import CLOCK_SKEW_SECONDS, FOREVER, Instant, instant_of
from queueledger.domain.queues.references import NO_QUEUE


class PartitionWatermark(msgspec.Struct):
    """One cluster's collector epoch and heartbeats in one partition."""

    epoch: int = 0
    first: Instant | None = None
    through: Instant | None = None
    retired: bool = False


class Fold:
    """Takes the stored records that the events name, and those that their listings leave out."""

    def __init__(
        self, records: Iterable[Record], watermarks: dict[str, PartitionWatermark]
    ) -> None:
        self.records = {record.key: record for record in records}
        """More may be added between events."""
        self.marks = watermarks
        """Each cluster's watermark."""
        self.changed: dict[tuple[str, str], Record] = {}
        self.gaps: list[tuple[str, Gap]] = []
        self.dependants = Dependants()

    def apply(self, event: Event) -> str | None:
        """Apply an event, and return what was wrong with it, if anything."""
        try:
            if self._is_deposed(event):
                return None
            at = instant_of(event.time)
            match event:
                case ObjectEvent():
                    return self._observe(event.source, event.data, at)
                case ListingEvent():
                    self._end_missing(event.source, event.data, at)
                case HeartbeatEvent():
                    self._advance(event.source, event.data)
                case GapEvent():
                    self._note_gap(event.source, event.data)
                case _:
                    return event.data.cause
        except InputError as error:
            return str(error)
        return None

    def _watermark(self, cluster: str) -> PartitionWatermark:
        return self.marks.get(cluster) or self.marks.setdefault(cluster, PartitionWatermark())

    def _is_deposed(self, event: Event) -> bool:
        """Whether the event is from a collector that a later leader has fenced."""
        if not event.epoch:
            return False
        epoch, mark = _epoch(event.epoch), self._watermark(event.source)
        if epoch > mark.epoch:
            mark.epoch = epoch
        return epoch < mark.epoch

    def _observe(self, cluster: str, seen: Observation, at: Instant) -> str | None:
        version = _number(seen.resource_version, "resourceVersion")
        record = self.records.get((cluster, seen.uid))
        if record is None:
            kind = seen.fact.kind
            record = Record(
                cluster,
                seen.uid,
                kind,
                seen.namespace,
                seen.name,
                seen.created,
                seen.fact,
                seen.rules,
            )
        elif _is_repeated(seen, version, record):
            return None
        elif (record.kind, record.namespace) != (seen.fact.kind, seen.namespace):
            raise InputError(f"the UID {seen.uid} belongs to another object")
        is_late = seen.since is not None or seen.unverified_since
        since = self._since(cluster, seen) if is_late else None
        may_leave_all_queues = seen.rules == 1 and record.queues and not is_flapping(record)
        update = ObjectUpdate(seen.fact, seen.removed, at, since, seen.rules)
        update.relisted = seen.listing > record.listing
        try:
            self._change(record, update)
        except InputError as error:
            raise InputError(f"{_title(record)}: {error}") from None
        record.listing, record.version = seen.listing, version
        problems = seen.problems
        if may_leave_all_queues and is_flapping(record):
            cause = f"its queue changed more than {MAX_QUEUE_CHANGES} times"
            problems = [f"{cause}, so its pods are charged under {NO_QUEUE} from now", *problems]
        return f"{_title(record)}: {'; '.join(problems)}" if problems else None

    def _since(self, cluster: str, seen: Observation) -> Instant | None:
        """The earliest time at which a change that was seen late can have happened."""
        since, watermark = seen.since, self.marks.get(cluster, PartitionWatermark())
        if seen.unverified_since and not watermark.retired:
            return seen.unverified_since
        if since == 0 or (since and seen.rules > 1 and not watermark.retired):
            # A collector that has lost its checkpoint, or began from an older copy of it, does not
            # know the watermark.
            return max(since, watermark.through or 0)
        return since

    def _end_missing(self, cluster: str, listing: Listing, at: Instant) -> None:
        alive = set(listing.alive)
        since = max(listing.since or 0, self._watermark(cluster).through or 0)
        rules = listing.rules
        if listing.since is not None and not listing.after and since:
            start, end = since, at
            if rules > 1:
                # The last collector's clock may have been ahead. A list's number is no less than
                # the time, in milliseconds, at which any earlier list began, finished or not.
                latest = min(max(since + 1, listing.listing // 1000), at + CLOCK_SKEW_SECONDS)
                start, end = min(since, at - 1), max(at, latest)
            if start < end:
                self._note_gap(cluster, Gap(listing.kind, start, end))
        missing = [
            record
            for record in self.records.values()
            if (record.cluster, record.kind, record.until) == (cluster, listing.kind, FOREVER)
            and record.listing < listing.listing
            and record.uid not in alive
            and listing.after < record.uid
            and (listing.through is None or record.uid <= listing.through)
        ]
        if missing and (earlier := listing.unverified_since) and earlier < since:
            self._note_gap(cluster, Gap(listing.kind, earlier, since))
            since = earlier
        for record in missing:
            self._change(record, ObjectUpdate(record.fact, True, at, since, rules, vanished=True))
            record.listing, record.version = listing.listing, -1

    def _note_gap(self, cluster: str, gap: Gap) -> None:
        if gap.kind in (*HOLDER_KINDS, *CAPACITY_KINDS, NamespaceFact.kind, ResourceClaimFact.kind):
            self.gaps.append((cluster, gap))

    def _advance(self, cluster: str, heartbeat: Heartbeat) -> None:
        watermark = self._watermark(cluster)
        if watermark.through is None or heartbeat.through >= watermark.through:
            watermark.through, watermark.retired = heartbeat.through, heartbeat.retired
        if watermark.first is None:
            watermark.first = heartbeat.through

    def _change(self, record: Record, update: ObjectUpdate) -> None:
        fact = update.fact
        if type(fact) is ImportFact or (
            type(fact) is PodFact and not (fact.claims or uses_claims(record))
        ):  # Nothing depends on these.
            observe(record, update)
        elif type(fact) in (PodFact, ResourceClaimFact):
            self._change_with_claims(record, update)
        else:
            check_fact(fact)
            before = Before.of(record)
            observe(record, update)
            self.dependants.changed(record, before)
            if past := archive(record) or archive_supply(record):
                self.records[past.key] = self.changed[past.key] = past
        key = record.cluster, record.uid
        self.records[key] = self.changed[key] = record

    def _change_with_claims(self, record: Record, update: ObjectUpdate) -> None:
        """Uses and reservations follow from their pod's or claim's record, so none is loaded."""
        derive = claim_uses if record.kind == PodFact.kind else reservations
        before = derive(record)
        observe(record, update)
        ended = {
            uid: msgspec.structs.replace(each, until=record.seen) for uid, each in before.items()
        }
        for uid, each in (ended | derive(record)).items():
            if each != before.get(uid):
                self.changed[each.key] = each
                self.dependants.claim_changed(each, before.get(uid))


def _is_repeated(seen: Observation, version: int, record: Record) -> bool:
    new, old = (seen.listing, version), (record.listing, record.version)
    return new < old or (new == old and not names_more(record.fact, seen.fact))


def _number(text: str, field: str) -> int:
    if not (text.isascii() and text.isdecimal()):
        raise InputError(f"{field} {text!r} is not a number")
    return int(text)


@lru_cache(maxsize=64)
def _epoch(text: str) -> int:
    return _number(text, "epoch")


def _title(record: Record) -> str:
    return f"{record.kind} {record.namespace}/{record.name}".replace(" /", " ")
