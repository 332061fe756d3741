"""An object's history: each event that the ledger accepted, as what it changed."""

import math
from collections.abc import AsyncIterator, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple, get_args

from queueledger.audit.authors import UNKNOWN, Author, author_of, is_deletion, went_with_namespace
from queueledger.audit.field_changes import Difference, differences, fields_of
from queueledger.domain.accounting.attribution import Attribution
from queueledger.domain.accounting.events import ObjectEvent, Observation, subject_of
from queueledger.domain.accounting.facts import (
    Fact,
    NamespaceFact,
    NamespaceQueueFact,
    PodFact,
    PodGroupFact,
    QueueFact,
    ResourceClaimFact,
)
from queueledger.domain.accounting.fold import Fold
from queueledger.domain.accounting.holdings import TenantScope
from queueledger.domain.accounting.records import Record, RecordKey, decode_record, encode_record
from queueledger.domain.errors import InputError
from queueledger.domain.instants import CLOCK_SKEW_SECONDS, FOREVER, Instant
from queueledger.domain.queues.model import ACTIVE_GROUP_PHASES
from queueledger.domain.queues.redaction import RecordedQueues, namespaces_named, redact
from queueledger.domain.queues.references import QueueRef
from queueledger.projector.object_replay import Step, observations, steps_for
from queueledger.store.database import Connection, Driver, driver_of
from queueledger.store.event_blocks import StoredEvent
from queueledger.store.events import events_at, load_control_events
from queueledger.store.expiry import log_start
from queueledger.store.job_queries import job_groups
from queueledger.store.opening_records import selected_records
from queueledger.store.partitions import Position
from queueledger.store.queue_parents import namespace_queue_refs
from queueledger.store.record_queries import records_of
from queueledger.store.subject_events import Selection, count_events, subject_groups
from queueledger.supervision import in_thread

MAX_EVENTS = 200_000
"""The most events that one query about history may read."""

KINDS: tuple[str, ...] = tuple(fact.kind for fact in get_args(Fact))
TENANTS_KINDS = (PodFact.kind, ResourceClaimFact.kind, PodGroupFact.kind, NamespaceQueueFact.kind)
_NAMESPACED = (*TENANTS_KINDS, "Import")
_SPELLINGS = {
    **{spelling: kind for kind in KINDS for spelling in (kind.lower(), f"{kind.lower()}s")},
    **{"po": "Pod", "pg": "PodGroup", "q": "Queue", "nq": "NamespaceQueue", "ns": "Namespace"},
    **dict.fromkeys(("job", "jobs", "vcjob"), "PodGroup"),
}


class Subject(NamedTuple):
    kind: str
    namespace: str | None
    name: str | None
    """None for every object of the kind, in the namespace if one is given."""

    @classmethod
    def parse(
        cls, text: str, namespace: str | None = None, known: Iterable[QueueRef] = ()
    ) -> Subject:
        """KIND, KIND/NAME, or KIND/NAMESPACE/NAME. A queue's NAME may have any spelling.

        A mirror has a history of its own: `queue/nq.vision.team` is the mirror, and
        `namespacequeue/nq.vision.team` its NamespaceQueue.
        """
        spelling, _, name = text.partition("/")
        if (kind := _SPELLINGS.get(spelling.lower())) is None:
            raise InputError(f"{spelling[:80]!r} is not one of the kinds {', '.join(KINDS)}")
        if kind == QueueFact.kind and "/" in name:
            queue = QueueRef.from_user(name, namespace or "")
            return cls(NamespaceQueueFact.kind if queue.namespace else kind, *queue)
        if kind == NamespaceQueueFact.kind and name:
            queue = QueueRef.from_user(name, namespace or "", known)
            if queue.namespace and queue.name and namespace in (None, queue.namespace):
                return cls(kind, *queue)
        if kind not in _NAMESPACED:
            own = name if kind == NamespaceFact.kind else ""
            return cls(kind, own if name else None, name or None)
        if namespace is None and "/" in name:
            namespace, _, name = name.partition("/")
        elif namespace:
            name = name.removeprefix(f"{namespace}/")
        if name and not namespace:
            raise InputError(f"a {kind} has a namespace: give {spelling}/NAMESPACE/{name[:80]}")
        return cls(kind, namespace or None, name or None)

    def __str__(self) -> str:
        return "/".join(part for part in self if part is not None)


class Version(NamedTuple):
    """The object from one event on."""

    time: Instant
    stored: StoredEvent
    fact: Fact
    removed: bool
    seen: Observation | None
    """None where a list showed that the object was gone."""
    earliest: Instant
    """Before `time` if the change was seen late."""


class Transition(NamedTuple):
    """One step in the history of one UID. Other objects may have had the same name."""

    record: Record
    first: tuple[int, int]
    """The partition and sequence of the object's first version."""
    previous: Version | None
    version: Version
    is_handover: bool = False
    """Whether it is no change, but the object's state when its namespace got a new tenant."""
    is_carried: bool = False
    """Whether it is no change, but the object's state where the log begins."""

    @property
    def action(self) -> str:
        if self.is_carried:
            return "carried forward"
        if self.is_handover:
            return "handed over"
        if self.version.removed:
            return "removed" if self.version.seen else "found missing"
        if self.previous is None:
            is_new = self.version.time <= self.record.created + CLOCK_SKEW_SECONDS
            return "created" if is_new else "first seen"
        return "found again" if self.previous.removed else "changed"


class Change(NamedTuple):
    transition: Transition
    fields: list[Difference]
    author: Author


def _changes(
    transitions: Iterable[Transition],
    queues: RecordedQueues | None,
    namespaces: Collection[Record] = (),
) -> Iterator[Change]:
    """With `queues`, as a tenant may read them."""

    def shown(fact: Fact, namespace: str) -> dict[str, str]:
        fields = fields_of(fact)
        if queues:
            messages = (path for path in fields if path.endswith(".message"))
            fields |= {path: redact(fields[path], queues, namespace) for path in messages}
        return fields

    for each in transitions:
        previous, version, namespace = each.previous, each.version, each.record.namespace
        before = shown(previous.fact, namespace) if previous else {}
        fields = differences(before, shown(version.fact, namespace))
        if previous is None or fields or version.removed != previous.removed:
            yield Change(each, fields, _author(each, fields, namespaces))


def _author(
    transition: Transition, fields: list[Difference], namespaces: Collection[Record]
) -> Author:
    record, _, previous, version, *_ = transition
    if not (seen := version.seen) or (previous and previous.removed):
        return UNKNOWN
    if is_deletion(seen, fields) and went_with_namespace(record, version.time, seen, namespaces):
        return UNKNOWN
    return author_of(previous.seen if previous else None, seen, fields)


async def history(
    connection: Connection,
    subject: Subject,
    scopes: Collection[TenantScope] | None = None,
    clusters: Collection[str] = (),
) -> AsyncIterator[Iterator[Change]]:
    """In batches, and in order for each object. With `scopes`, only what those may see."""
    driver = await driver_of(connection)
    selection = await _selection(connection, subject)
    if await count_events(driver, selection, MAX_EVENTS + 1) > MAX_EVENTS:
        raise InputError(
            f'"{subject}" has more than {MAX_EVENTS:,} events; name one object, '
            "or read them with `queueledger audit export`"
        )
    # What each object's latest version adds, unless the object changes again.
    unchanged: dict[RecordKey, list[Transition]] = {}
    async for batch in transitions_of(driver, selection):
        wanted = [each for each in batch if not clusters or each.record.cluster in clusters]
        names = list({each.record.namespace for each in wanted})
        namespaces: list[Record] = []
        if subject.kind == NamespaceQueueFact.kind:
            namespaces = await records_of(connection, NamespaceFact.kind, namespaces=names)
        if scopes is not None:
            tenant = await HistoryFilter.of(connection, scopes, names)
            wanted = await in_thread(partial(tenant.visible, wanted, unchanged))
        queues = None if scopes is None else await _queues_named(connection, wanted)
        yield _changes(wanted, queues, namespaces)
    if handovers := list(chain.from_iterable(unchanged.values())):
        yield _changes(handovers, await _queues_named(connection, handovers))


async def _selection(connection: Connection, subject: Subject) -> Selection:
    """A job's name selects its PodGroups too, since users seldom know what those are called."""
    kind, namespace, name = subject
    if name is None:
        return Selection.under(str(subject))
    is_group = kind == PodGroupFact.kind
    groups = await job_groups(connection, namespace, name) if is_group and namespace else ()
    return Selection.of({str(subject), *map(subject_of, groups)})


async def _queues_named(connection: Connection, transitions: list[Transition]) -> RecordedQueues:
    """Deleted ones too, since old messages name them."""
    messages = {
        condition.message
        for each in transitions
        for version in filter(None, (each.previous, each.version))
        if isinstance(version.fact, PodGroupFact | NamespaceQueueFact)
        for condition in version.fact.conditions
    }
    namespaces = namespaces_named(messages).union(each.record.namespace for each in transitions)
    return RecordedQueues(await namespace_queue_refs(connection, namespaces) if messages else ())


@dataclass(frozen=True)
class HistoryFilter:
    """What a tenant may see of the namespaces that are now theirs."""

    scopes: frozenset[TenantScope]
    attribution: Attribution

    @classmethod
    async def of(
        cls, connection: Connection, scopes: Iterable[TenantScope], namespaces: Iterable[str]
    ) -> HistoryFilter:
        found = await records_of(connection, NamespaceFact.kind, namespaces=list(namespaces))
        return cls(frozenset(scopes), Attribution(found))

    def visible(
        self, transitions: list[Transition], unchanged: dict[RecordKey, list[Transition]]
    ) -> list[Transition]:
        """The tenant's own changes, after the state in which it began to pay for an object."""
        found = []
        for each in transitions:
            version = each.version
            for handover in unchanged.pop(each.record.key, ()):
                at = handover.version.time
                if at < version.time and (at <= version.earliest or _is_charged(version)):
                    found.append(handover)
            if self.sees(each.record, version):
                found.append(each)
            if _is_charged(version) and (handovers := self._handovers(each)):
                unchanged[each.record.key] = handovers
        return found

    def _handovers(self, transition: Transition) -> list[Transition]:
        record, version = transition.record, transition.version
        later = (at for at in self.attribution.handovers(record) if at > version.earliest)
        return [
            Transition(
                record,
                transition.first,
                None,
                version._replace(time=at, earliest=at, seen=None),
                is_handover=True,
            )
            for at in sorted({max(at, version.time) for at in later})
            if self.sees_at(record, at)
        ]

    def sees_at(self, record: Record, at: Instant) -> bool:
        return self.attribution.scope_of(record, at) in self.scopes

    def sees(self, record: Record, version: Version) -> bool:
        """A change that was seen late must be the tenant's at both ends of its possible time."""
        return self.sees_at(record, version.time) and self.sees_at(record, version.earliest)


def _is_charged(version: Version) -> bool:
    """Whether whoever has the namespace pays for the object in this state."""
    match version.fact:
        case _ if version.removed:
            return False
        case PodFact(node=node, phase=phase):
            return bool(node) and phase not in ("Succeeded", "Failed")
        case PodGroupFact(phase=phase):
            return phase in ACTIVE_GROUP_PHASES
        case ResourceClaimFact(allocated=allocated):
            return bool(allocated)
    return True


async def transitions_of(driver: Driver, selection: Selection) -> AsyncIterator[list[Transition]]:
    """In batches, and in order for each object."""
    starts, loaded, begun = await log_start(driver), None, set[RecordKey]()
    async for partition, pages in subject_groups(driver, selection):
        if partition != loaded:
            loaded, controls = partition, await load_control_events(driver, partition)
        replay, after = _Replay(partition, start := starts[partition]), 0.0
        for page in pages:
            rows = await events_at(driver, partition, page)
            if page is pages[0]:
                subjects = Selection.of({row.subject for row in rows if row.subject})
                async for home, records in selected_records(driver, subjects):
                    if home == partition:
                        yield replay.begin(records)
                begun |= replay.keys
            later = [row for row in rows if row.sequence > start.sequence]
            own = await in_thread(partial(observations, later))
            through = math.inf if page is pages[-1] else page[-1]
            between = {at: each for at, each in controls.items() if after < at <= through}
            steps = await steps_for(driver, partition, own, between, replay.keys)
            replay.keys.update((event.source, event.data.uid) for _, event in own)
            yield await in_thread(partial(replay.apply, steps))
            after = through
    # The objects without an event since the log's start, which a listing may still have ended.
    async for partition, records in selected_records(driver, selection):
        if partition != loaded:
            loaded, controls = partition, await load_control_events(driver, partition)
        replay = _Replay(partition, starts[partition])
        yield replay.begin(record for record in records if record.key not in begun)
        yield replay.apply(await steps_for(driver, partition, [], controls, replay.keys))


class _Replay:
    def __init__(self, partition: int, start: Position) -> None:
        self.keys: set[RecordKey] = set()
        self._start = partition, start.sequence, start.next_offset - 1
        self._fold = Fold((), {})
        self._latest: dict[RecordKey, tuple[tuple[int, int], Version]] = {}

    def begin(self, records: Iterable[Record]) -> list[Transition]:
        """With the records at the log's start. A whole log has none."""
        found = []
        for record in (each for each in records if each.kind == each.fact.kind):
            stored, at = StoredEvent(*self._start, record.seen * 1000, b"", b""), record.seen
            version = Version(at, stored, record.fact, record.until != FOREVER, None, at)
            self.keys.add(record.key)
            self._fold.records[record.key] = decode_record(encode_record(record))
            self._latest[record.key] = stored[:2], version
            found.append(Transition(record, stored[:2], None, version, is_carried=True))
        return found

    def apply(self, steps: Iterable[Step]) -> list[Transition]:
        found = []
        for step in steps:
            self._fold.changed.clear()
            step.apply(self._fold)
            for record in self._fold.changed.values():
                if step.stored is None or record.kind != record.fact.kind:
                    continue
                seen = step.event.data if type(step.event) is ObjectEvent else None
                version = _version(record, step.stored, seen)
                first, previous = self._latest.get(record.key, (step.stored[:2], None))
                self._latest[record.key] = first, version
                found.append(Transition(record, first, previous, version))
        return found


def _version(record: Record, stored: StoredEvent, seen: Observation | None) -> Version:
    since = (seen.unverified_since or seen.since) if seen else record.removed
    earliest = record.seen if since is None else min(max(since, record.created), record.seen)
    return Version(record.seen, stored, record.fact, seen is None or seen.removed, seen, earliest)
