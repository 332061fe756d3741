"""An object's history: each event that the ledger accepted, as what it changed."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, get_args

from queueledger.audit.field_changes import Difference, differences, fields_of
from queueledger.domain.accounting.attribution import Attribution
from queueledger.domain.accounting.events import ObjectEvent, Observation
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
from queueledger.domain.accounting.records import Record
from queueledger.domain.errors import InputError
from queueledger.domain.instants import CLOCK_SKEW_SECONDS, Instant
from queueledger.domain.queues.references import QueueRef
from queueledger.projector.object_replay import Step, observations, steps_for
from queueledger.store.database import Connection, Driver, driver_of
from queueledger.store.events import StoredEvent, events_about, events_under, load_control_events
from queueledger.store.record_queries import records_of

MAX_EVENTS = 200_000
"""The most events that one query about history may read."""

KINDS: tuple[str, ...] = tuple(fact.kind for fact in get_args(Fact))
TENANTS_KINDS = (PodFact.kind, ResourceClaimFact.kind, PodGroupFact.kind, NamespaceQueueFact.kind)
_NAMESPACED = (*TENANTS_KINDS, "Import")
_SPELLINGS = {
    **{spelling: kind for kind in KINDS for spelling in (kind.lower(), f"{kind.lower()}s")},
    **{"po": "Pod", "pg": "PodGroup", "q": "Queue", "nq": "NamespaceQueue", "ns": "Namespace"},
}
_WRITTEN_THROUGH_THE_API = ("Import", "Close", "Statement")


class Subject(NamedTuple):
    kind: str
    namespace: str | None
    name: str | None
    """None for every object of the kind, in the namespace if one is given."""

    @classmethod
    def parse(
        cls, text: str, namespace: str | None = None, known: Iterable[QueueRef] = ()
    ) -> "Subject":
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


class Change(NamedTuple):
    version: Version
    action: str
    fields: list[Difference]
    author: str
    author_source: str


@dataclass
class ObjectHistory:
    """The history of one UID. Other objects may have had the same name."""

    record: Record
    versions: list[Version] = field(default_factory=list)

    def changes(self) -> Iterator[Change]:
        before: dict[str, str] = {}
        previous = None
        for version in self.versions:
            after = fields_of(version.fact)
            fields = differences(before, after)
            if previous is None or fields or version.removed != previous.removed:
                yield Change(version, self._action(previous, version), fields, *_author(version))
            before, previous = after, version

    def _action(self, previous: Version | None, version: Version) -> str:
        if version.removed:
            return "removed" if version.seen else "found missing"
        if previous is None:
            is_new = version.time <= self.record.created + CLOCK_SKEW_SECONDS
            return "created" if is_new else "first seen"
        return "found again" if previous.removed else "changed"


def _author(version: Version) -> tuple[str, str]:
    """Kubernetes does not say who deleted an object: its last writer may be someone else."""
    if version.seen and not version.removed:
        if author := getattr(version.fact, "author", ""):
            return author, "api" if version.fact.kind in _WRITTEN_THROUGH_THE_API else "admission"
        if version.seen.manager:
            return version.seen.manager, "field manager"
    return "unknown", "none"


async def history(
    connection: Connection,
    subject: Subject,
    scopes: Collection[TenantScope] | None = None,
    clusters: Collection[str] = (),
) -> list[tuple[Record, list[Change]]]:
    """Oldest object first. With `scopes`, only the changes made within one of them."""
    driver = await driver_of(connection)
    if subject.name is None:
        rows = await events_under(driver, str(subject), MAX_EVENTS + 1)
    else:
        rows = await events_about(driver, [str(subject)], MAX_EVENTS + 1)
    if len(rows) > MAX_EVENTS:
        raise InputError(
            f"{subject} has more than {MAX_EVENTS:,} events; name one object, "
            "or read them with `queueledger audit export`"
        )
    histories = await histories_of(driver, rows)
    histories = [each for each in histories if not clusters or each.record.cluster in clusters]
    found = await asyncio.to_thread(
        lambda: [(each.record, [*each.changes()]) for each in histories]
    )
    if scopes is None:
        return found
    tenant = await HistoryFilter.of(connection, scopes, {record.namespace for record, _ in found})
    seen = [(r, [c for c in changes if tenant.sees(r, c.version)]) for r, changes in found]
    # Deleting an earlier tenant's object does not reveal it to the present tenant.
    return [(r, changes) for r, changes in seen if not all(c.version.removed for c in changes)]


@dataclass(frozen=True)
class HistoryFilter:
    """What a tenant may see of the namespaces that are now theirs."""

    scopes: frozenset[TenantScope]
    attribution: Attribution

    @classmethod
    async def of(
        cls, connection: Connection, scopes: Iterable[TenantScope], namespaces: Iterable[str]
    ) -> "HistoryFilter":
        found = await records_of(connection, NamespaceFact.kind, namespaces=list(namespaces))
        return cls(frozenset(scopes), Attribution(found))

    def sees_at(self, record: Record, at: Instant) -> bool:
        return self.attribution.scope_of(record, at) in self.scopes

    def sees(self, record: Record, version: Version) -> bool:
        """A change that was seen late must be the tenant's at both ends of its possible time."""
        return self.sees_at(record, version.time) and self.sees_at(record, version.earliest)


async def histories_of(driver: Driver, rows: Iterable[StoredEvent]) -> list[ObjectHistory]:
    """`rows` must hold every event of their subjects."""
    partitions = defaultdict(list)
    for row, event in await asyncio.to_thread(observations, rows):
        partitions[row.partition].append((row, event))
    histories: list[ObjectHistory] = []
    for partition, own in partitions.items():
        steps = await steps_for(
            driver, partition, own, await load_control_events(driver, partition)
        )
        histories += await asyncio.to_thread(_fold_histories, steps)
    return sorted(histories, key=lambda each: (each.record.created, each.versions[0].stored[:2]))


def _fold_histories(steps: Iterable[Step]) -> Iterable[ObjectHistory]:
    fold = Fold((), {})
    histories: dict[tuple[str, str], ObjectHistory] = {}
    for step in steps:
        fold.changed.clear()
        step.apply(fold)
        for record in fold.changed.values():
            if step.stored is None or record.kind != record.fact.kind:
                continue
            seen = step.event.data if type(step.event) is ObjectEvent else None
            since = seen.since if seen else record.removed
            earliest = (
                record.seen if since is None else min(max(since, record.created), record.seen)
            )
            removed = seen is None or seen.removed
            histories.setdefault(record.key, ObjectHistory(record)).versions.append(
                Version(record.seen, step.stored, record.fact, removed, seen, earliest)
            )
    return histories.values()
