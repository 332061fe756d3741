"""The figures that a queue's status shows: PodGroup counts, allocation and usage. No I/O."""

import asyncio
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from heapq import nsmallest
from typing import NamedTuple

from queueledger.domain.instants import Instant, instant_text
from queueledger.domain.pricing.money import money_text
from queueledger.domain.quantities import Resources, quantity_texts, total
from queueledger.domain.queues.model import PHASES
from queueledger.domain.queues.references import QueueRef
from queueledger.domain.units import Units
from queueledger.kube.cache import ClusterCache
from queueledger.kube.client import Object
from queueledger.kube.informer import Listeners

LEDGER_FIELDS = ("allocated", "usage")
"""Without the ledger, a status keeps these as they are."""
MAX_RESOURCES = 512


class QueueUsage(NamedTuple):
    usage: Resources
    unpriced: Resources
    cost: Fraction

    def plus(self, other: QueueUsage | None) -> QueueUsage:
        if other is None:
            return self
        usage, unpriced = total([self.usage, other.usage]), total([self.unpriced, other.unpriced])
        return QueueUsage(usage, unpriced, self.cost + other.cost)


@dataclass(frozen=True)
class MonthToDate:
    """One namespace's usage by queue, as of the last refresh."""

    start: Instant
    through: Instant
    by_queue: Mapping[str, QueueUsage]
    currency: str | None
    units: Units
    problem: str = ""
    """Why its usage could not be read."""


@dataclass(frozen=True)
class NamespaceFigures:
    """What the ledger says of one namespace. Queues have their ledger names."""

    allocated: Mapping[str, Resources]
    month: MonthToDate

    @property
    def queues(self) -> set[str]:
        return {*self.allocated, *self.month.by_queue}

    def of(self, queues: Iterable[str]) -> Object:
        """The `LEDGER_FIELDS` for the sum of these queues."""
        month, queues = self.month, list(queues)
        held = total(self.allocated.get(queue, {}) for queue in queues)
        used = [month.by_queue[queue] for queue in queues if queue in month.by_queue]
        usage = total(each.usage for each in used)
        status: Object = {"allocated": quantity_texts(_shown(held, usage))}
        if usage:
            status["usage"] = {
                "from": instant_text(month.start),
                "through": instant_text(month.through),
                "hours": {
                    name: month.units.hours_text(name, usage[name])
                    for name in sorted(_shown(usage))
                },
            }
            if unpriced := total(each.unpriced for each in used):
                status["usage"]["unpriced"] = sorted(_shown(unpriced))
            if month.currency and unpriced != usage:
                cost = money_text(sum((each.cost for each in used), Fraction(0)), month.currency)
                status["usage"] |= {"cost": cost, "currency": month.currency}
        return status


@dataclass
class LedgerFigures:
    """The last that was read for each namespace. Writers of status never wait for the ledger."""

    namespaces: dict[str, NamespaceFigures] = field(default_factory=dict)
    listeners: Listeners[Callable[[str], None]] = field(default_factory=Listeners)
    wanted: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once the first pass over the queues' counts, which comes first, has reached its end."""

    def set(self, namespace: str, figures: NamespaceFigures) -> None:
        if self.namespaces.get(namespace) != figures:
            self.namespaces[namespace] = figures
            for listener in self.listeners.all:
                listener(namespace)


class PodGroupCounts:
    """One namespace's, by the ledger's names of their queues."""

    def __init__(self, cache: ClusterCache, namespace: str) -> None:
        known = cache.queue_tree.requests.get(namespace, ())
        self.by_queue: dict[str, dict[str, int]] = {}
        for (queue, phase), count in cache.workloads.counts(namespace).items():
            name = str(QueueRef.from_workload(namespace, queue, known))
            self.by_queue.setdefault(name, dict.fromkeys(PHASES, 0))[phase] += count

    def of(self, queues: Iterable[str]) -> Object:
        sums = dict.fromkeys(PHASES, 0)
        for queue in queues:
            for phase, count in self.by_queue.get(queue, {}).items():
                sums[phase] += count
        return sums


def _shown(amounts: Resources, first: Container[str] = ()) -> Resources:
    """At most `MAX_RESOURCES`, so that a status fits etcd whatever the ledger holds."""
    if len(amounts) <= MAX_RESOURCES:
        return amounts
    names = nsmallest(MAX_RESOURCES, amounts, key=lambda name: (name not in first, name))
    return {name: amounts[name] for name in names}


def ledger_fields(status: Object) -> Object:
    return {name: status[name] for name in LEDGER_FIELDS if name in status}


def differs(shown: object, wanted: object) -> bool:
    """Whether a write is needed. An idle queue is not rewritten just to move `through` on."""
    if shown == wanted:
        return False
    if isinstance(shown, dict) and isinstance(wanted, dict):
        return shown.keys() != wanted.keys() or any(
            not wanted["from"] <= shown[key] <= value
            if key == "through"
            else differs(shown[key], value)
            for key, value in wanted.items()
        )
    if isinstance(shown, list) and isinstance(wanted, list):
        return len(shown) != len(wanted) or any(map(differs, shown, wanted, strict=True))
    return True
