"""Waiting lines: an estimate of the order in which a cluster Queue's PodGroups will start."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from sortedcontainers import SortedList

from queueledger.domain.accounting.facts import Data, PodGroupFact, Quantities
from queueledger.domain.instants import Instant
from queueledger.domain.quantities import Resources, parse_resources
from queueledger.domain.queues.load_tree import LoadTree

INQUEUE = "Inqueue"
WAITING = ("", "Pending", INQUEUE)

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_TERM = re.compile(rf"([0-9]{{1,19}}(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_SECONDS)})")
_DURATION = re.compile(rf"\+?(?:{_TERM.pattern})+")
# A Job's minimum also carries the names that a ResourceQuota uses.
_QUOTA_NAMES = ("count/", "requests.", "limits.")


class PodGroupView(Data):
    """The part of a PodGroup's record that describes it now."""

    uid: str
    namespace: str
    name: str
    created: Instant
    fact: PodGroupFact

    @property
    def sla_seconds(self) -> float | None:
        """The longest wait allowed. Like Volcano, accepts only a positive Go duration."""
        for key in ("volcano.sh/sla-waiting-time", "sla-waiting-time"):
            if _DURATION.fullmatch(text := self.fact.annotations.get(key, "")) and (
                seconds := sum(float(n) * _SECONDS[unit] for n, unit in _TERM.findall(text))
            ):
                return seconds
        return None


def needs_of(minimum: Quantities) -> Resources:
    return {
        name: amount
        for name, amount in parse_resources(minimum, "minResources").items()
        if amount and name != "pods" and not name.startswith(_QUOTA_NAMES)
    }


class PodGroupEntry(NamedTuple):
    """What is kept in memory of each PodGroup. Entries sort by name."""

    name: str
    namespace: str
    uid: str
    created: Instant
    job: str
    queue: str
    phase: str
    priority_class: str
    admitted: Resources | None
    """Its minResources, while it is Inqueue."""

    @classmethod
    def of(cls, group: PodGroupView) -> Self:
        fact = group.fact
        return cls(
            group.name,
            sys.intern(group.namespace),
            group.uid,
            group.created,
            "" if fact.job == group.name else fact.job,
            sys.intern(fact.queue),
            sys.intern(fact.phase),
            sys.intern(fact.priority_class),
            needs_of(fact.min_resources) if fact.phase == INQUEUE else None,
        )


@dataclass(frozen=True)
class Priorities:
    """The cluster's PriorityClasses."""

    values: Mapping[str, int] = field(default_factory=dict)
    default: int = 0

    def of(self, group: PodGroupEntry) -> int:
        return self.values.get(group.priority_class, self.default)


class Ticket(NamedTuple):
    """A PodGroup's sort key: by line, then the queue's priority, its own priority, and age."""

    in_no_line: bool
    """True if the scheduler does not know its queue. `line` is then empty."""
    line: str
    negated_queue_priority: int
    negated_priority: int
    created: Instant
    namespace: str
    group: PodGroupEntry
    queue: str


class QueuePosition(NamedTuple):
    queue: str
    priority: int
    line: str = ""
    position: int | None = None
    length: int | None = None


class WaitingLines:
    """Every waiting PodGroup, kept sorted."""

    def __init__(self, tree: LoadTree) -> None:
        self._tree = tree
        self.priorities = Priorities()
        self._sorted = SortedList()
        self._by_queue: dict[str, dict[str, Ticket]] = {}
        """By the queue that the PodGroup names, then its UID."""

    def __len__(self) -> int:
        return len(self._sorted)

    def __iter__(self) -> Iterator[Ticket]:
        yield from self._sorted

    def page(self, start: int, end: int) -> list[Ticket]:
        return list(self._sorted[start:end])

    def add(self, group: PodGroupEntry) -> None:
        if group.phase in WAITING:
            ticket = self._by_queue.setdefault(group.queue, {})[group.uid] = self.ticket(group)
            self._sorted.add(ticket)

    def remove(self, group: PodGroupEntry) -> None:
        if group.phase in WAITING:
            self._sorted.remove(self._by_queue[group.queue].pop(group.uid))
            if not self._by_queue[group.queue]:
                del self._by_queue[group.queue]

    def requeue(self, queues: Iterable[str]) -> None:
        """Sort these queues' PodGroups again, after the tree or the priorities have changed."""
        for queue in queues:
            for ticket in list(self._by_queue.get(queue, {}).values()):
                if ticket != self.ticket(ticket.group):
                    self.remove(ticket.group)
                    self.add(ticket.group)

    def set_priorities(self, priorities: Priorities) -> None:
        self.priorities = priorities
        self.requeue(list(self._by_queue))

    def ticket(self, group: PodGroupEntry) -> Ticket:
        node = self._tree.queue_of(group.namespace, group.queue)
        line, queue_priority = (node.line, node.priority) if node and node.in_force else ("", 0)
        order = -queue_priority, -self.priorities.of(group), group.created, group.namespace
        return Ticket(not line, line, *order, group, node.name if node else group.queue)

    def position(self, ticket: Ticket) -> QueuePosition:
        queue, priority, line = ticket.queue, -ticket.negated_priority, ticket.line
        if not line or ticket.group.phase not in WAITING:
            return QueuePosition(queue, priority)
        rank = self._sorted.bisect_left
        # No name sorts between `line` and `line` followed by NUL.
        start, end = rank((False, line)), rank((False, f"{line}\0"))
        return QueuePosition(queue, priority, line, rank(ticket) - start + 1, end - start)
