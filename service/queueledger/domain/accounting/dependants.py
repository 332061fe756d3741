"""Whose holdings an event may have changed, other than those of its own object."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Self

from queueledger.domain.accounting.attribution import HOLDER_KINDS
from queueledger.domain.accounting.facts import (
    CapacityStartFact,
    NamespaceFact,
    NamespaceQueueFact,
    NodeClassFact,
    NodeFact,
    PodFact,
    PodGroupFact,
    ResourceSliceFact,
)
from queueledger.domain.accounting.records import (
    CLAIM_USE,
    Level,
    Record,
    RecordKey,
    RecordSelector,
    Supply,
    Timeline,
)
from queueledger.domain.accounting.resource_claims import ANY_POD, pod_of
from queueledger.domain.accounting.supply import first_difference
from queueledger.domain.instants import CLOCK_SKEW_SECONDS, FOREVER, Instant

_SelectorKey = tuple[str, str, str, str | None]


class Before(NamedTuple):
    """The fields of a record that other records depend on, as they were before an event."""

    is_new: bool
    workload: str
    until: Instant
    latest_values: object
    levels: Timeline[Level]
    supplies: Timeline[Supply]

    @classmethod
    def of(cls, record: Record) -> Self:
        return cls(
            record.seen == 0,
            record.workload,
            record.until,
            _latest_values(record),
            record.levels[-1:],
            record.supplies.copy(),
        )


def _latest_values(record: Record) -> object:
    timelines = record.queues, record.tenancies, record.relabels, record.node_classes
    return [timeline[-1:] for timeline in timelines]


class Dependants:
    def __init__(self) -> None:
        self._since: dict[_SelectorKey, Instant] = {}
        self._bound_from: dict[_SelectorKey, Instant] = {}
        self._reserved_for: dict[_SelectorKey, set[str]] = defaultdict(set)

    def selections(self) -> list[RecordSelector]:
        """Select the holders to derive again."""
        return [RecordSelector(*key, at) for key, at in self._since.items() if key[2] != CLAIM_USE]

    def claim_uses(self) -> list[RecordSelector]:
        """Select the ClaimUse records to pass to `users`."""
        return [RecordSelector(*key, at) for key, at in self._since.items() if key[2] == CLAIM_USE]

    def users(self, uses: Sequence[Record]) -> set[RecordKey]:
        """The pods to derive again. Those bound before a changed pod are not affected by it."""
        bound_from = dict(self._bound_from)
        for use in uses:
            if not self._reserved_for[key := _key_of(use)].isdisjoint((pod_of(use), ANY_POD)):
                bound_from[key] = min(use.created, bound_from.get(key, FOREVER))
        return {
            (use.cluster, pod_of(use))
            for use in uses
            if use.created >= bound_from.get(_key_of(use), FOREVER)
        }

    def claim_changed(self, record: Record, before: Record | None) -> None:
        """Note a change to a ClaimUse or Reservation record."""
        key, first = _key_of(record), min(record.created, (before or record).created)
        if record.kind == CLAIM_USE:
            self._add(key, first)
            self._bound_from[key] = min(first, self._bound_from.get(key, FOREVER))
        else:
            self._add(key, (record.until if before else first) - CLOCK_SKEW_SECONDS)
            self._reserved_for[key].add(pod_of(record))

    def changed(self, record: Record, before: Before) -> None:
        """Note a change to a record of any kind but Pod and ResourceClaim."""
        since = _changed_since(record, before)
        cluster, namespace = record.cluster, record.namespace
        if record.kind == NamespaceQueueFact.kind:
            for parent in {level.queue for _, level in (*before.levels, *record.levels[-1:])}:
                if parent.startswith(f"{namespace}/"):
                    self._add((cluster, namespace, record.kind, parent.partition("/")[2]), 0)
        elif since is None:
            return
        elif record.kind == PodGroupFact.kind:
            self._add((cluster, namespace, PodFact.kind, record.name), since)
        elif record.kind == NodeClassFact.kind:
            self._add((cluster, "", PodFact.kind, record.name), since)
        elif record.kind == ResourceSliceFact.kind:
            for kind in (PodFact.kind, NodeFact.kind):
                self._add((cluster, "", kind, record.link), since)
        elif record.kind == CapacityStartFact.kind:
            self._add((cluster, "", PodFact.kind, None), since)
        elif record.kind == NamespaceFact.kind:
            for kind in HOLDER_KINDS:
                self._add((cluster, namespace, kind, None), since)

    def _add(self, key: _SelectorKey, since: Instant) -> None:
        self._since[key] = min(since, self._since.get(key, FOREVER))


def _key_of(record: Record) -> _SelectorKey:
    return record.cluster, record.namespace, CLAIM_USE, record.name


def _changed_since(record: Record, before: Before) -> Instant | None:
    """From when on its dependants may differ; None if they cannot."""
    always = record.created - CLOCK_SKEW_SECONDS
    times = [always] if before.is_new or before.workload != record.workload else []
    if before.until != record.until:
        times.append(min(before.until, record.until))
    if before.latest_values != _latest_values(record):
        times.append(always if len(record.node_classes) == 1 else record.seen)
    if times and record.unsure and record.unsure[-1][1] == record.seen:
        times.append(record.unsure[-1][0])
    if (at := first_difference(before.supplies, record.supplies)) is not None:
        times.append(at)
    return min(times, default=None)
