"""Waiting lines: the order in which the scheduler tries the PodGroups that wait."""

import math
import sys
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, Self

from sortedcontainers import SortedList

from queueledger.domain.accounting.facts import Data, PodGroupFact
from queueledger.domain.instants import Instant
from queueledger.domain.quantities import Resources
from queueledger.domain.queues.group_pods import Demand, Gang, needs_of, shape_of, shared
from queueledger.domain.queues.limits import tightest
from queueledger.domain.queues.load_tree import LoadTree
from queueledger.domain.queues.node_room import ClusterSize
from queueledger.domain.queues.queue_nodes import QueueNode
from queueledger.domain.queues.queue_order import QueueOrder
from queueledger.domain.queues.scheduler_plugins import go_seconds
from queueledger.domain.queues.shortages import beyond_cluster, ceilings_of, whole_of

INQUEUE = "Inqueue"
NOT_STARTED = ("", "Pending", INQUEUE)


class PodGroupView(Data):
    """The part of a PodGroup's record that describes it now."""

    uid: str
    namespace: str
    name: str
    created: Instant
    fact: PodGroupFact
    seen: Instant = 0

    @property
    def sla_seconds(self) -> float | None:
        """The longest wait allowed."""
        texts = map(self.fact.annotations.get, ("volcano.sh/sla-waiting-time", "sla-waiting-time"))
        return next(filter(None, map(go_seconds, filter(None, texts))), None)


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
    gang: Gang
    sla_seconds: float | None
    completed: Instant
    """When it last changed, if it is Completed. Otherwise 0."""

    @classmethod
    def of(cls, group: PodGroupView) -> Self:
        fact = group.fact
        minimum = shape_of(needs_of(fact.min_resources))
        return cls(
            sys.intern(group.name),
            sys.intern(group.namespace),
            group.uid,
            group.created,
            "" if fact.job == group.name else fact.job,
            sys.intern(fact.queue),
            sys.intern(fact.phase),
            sys.intern(fact.priority_class),
            shared(Gang(fact.min_member, minimum, len(fact.min_task_member) <= 1)),
            group.sla_seconds,
            group.seen if fact.phase == "Completed" else 0,
        )


def is_waiting(group: PodGroupEntry, demand: Demand) -> bool:
    """Volcano ignores waiting pods when it calls a PodGroup Running or Completed."""
    return group.phase in (*NOT_STARTED, "Unknown") or demand.waiting > 0


@dataclass(frozen=True)
class Priorities:
    """The cluster's PriorityClasses."""

    values: Mapping[str, int] = field(default_factory=dict)
    default: int = 0

    def of(self, group: PodGroupEntry) -> int:
        return self.values.get(group.priority_class, self.default)


class Stage(IntEnum):
    HAS_PODS = 0
    LACKS_PODS = 1
    """A Job gets its pods only after it is admitted, and by then others have taken the room."""
    BLOCKED = 2
    """It would not start even if nothing else ran."""


class Ticket(NamedTuple):
    """A waiting PodGroup's sort key."""

    known_queue: str
    """Empty if the scheduler does not know its queue. It is then in no line."""
    stage: Stage
    job_order: tuple[float, ...]
    created: Instant
    namespace: str
    """With a slash, because the scheduler compares `<namespace>/<name>`."""
    group: PodGroupEntry
    demand: Demand


class QueuePosition(NamedTuple):
    queue: str
    priority: int
    line: str = ""
    position: int | None = None
    length: int | None = None


class WaitingLines:
    """Every waiting PodGroup, kept sorted within its queue. Call `settle` after changes."""

    def __init__(self, tree: LoadTree) -> None:
        self._tree = tree
        self.priorities = Priorities()
        self._cluster = ClusterSize()
        self._sorted = SortedList()
        self._by_queue: dict[str, dict[str, Ticket]] = {}
        """By the queue that the PodGroup names, then its UID."""
        self._counts: dict[str, list[int]] = {}
        self._ceilings: dict[str, Resources | None] = {}
        """What the tickets of each queue were made with. None if the queue runs nothing."""
        self._changed: set[str] = set()
        self.order = QueueOrder(tree, self._counts)
        self.corrected: list[Ticket] | None = None
        """All tickets, in an order that replaces the usual one until the next `settle`."""

    def __len__(self) -> int:
        return len(self._sorted)

    def ticket(self, group: PodGroupEntry) -> Ticket | None:
        return self._by_queue.get(group.queue, {}).get(group.uid)

    def add(self, group: PodGroupEntry, demand: Demand) -> None:
        if is_waiting(group, demand):
            ticket = self._new_ticket(group, demand)
            self._by_queue.setdefault(group.queue, {})[group.uid] = ticket
            self._sorted.add(ticket)
            self._count(ticket, 1)

    def remove(self, group: PodGroupEntry) -> None:
        if ticket := self._by_queue.get(group.queue, {}).pop(group.uid, None):
            self._sorted.remove(ticket)
            self._count(ticket, -1)
            if not self._by_queue[group.queue]:
                del self._by_queue[group.queue]

    def requeue(self, named: Iterable[str], limited: Iterable[str]) -> None:
        """After the tree has changed what `named` refer to, and perhaps the limits of `limited`."""
        stale = set(named)
        for name in self._ceilings.keys() & limited:
            node = self._tree.nodes.get(name)
            if node is None or self._ceilings[name] != self._ceiling(node):
                del self._ceilings[name]
                stale.update((name, *(node.mirrors if node else ())))
        self._renew([each for name in stale for each in self._by_queue.get(name, {}).values()])

    def reconfigure(self, priorities: Priorities) -> None:
        """After the PriorityClasses or the scheduler's plugins have changed."""
        self.priorities = priorities
        self._ceilings.clear()
        self._renew(list(self._sorted))
        self.order.forget(None, self._cluster.total)

    def resize(self, cluster: ClusterSize) -> None:
        old, self._cluster = self._cluster, cluster
        if cluster == old:
            return
        self.requeue((), () if self._tree.hierarchical else self._tree.nodes)
        demands = {id(ticket.demand): ticket.demand for ticket in self._sorted}
        affected = {
            key
            for key, demand in demands.items()
            if demand.held
            or any(beyond_cluster(demand, old)) != any(beyond_cluster(demand, cluster))
        }
        self._renew([ticket for ticket in self._sorted if id(ticket.demand) in affected])

    def settle(self) -> None:
        changed = self._tree.take_changed().union(*map(self._tree.ancestry, self._changed))
        self._changed.clear()
        self.corrected = None
        self.order.forget(changed, self._cluster.total)

    def page(
        self, start: int, end: int, queues: Collection[str] | None
    ) -> tuple[int, list[Ticket]]:
        """The number of PodGroups that wait in `queues`, or anywhere, and one page of them."""
        if self.corrected:
            rows = [
                t for t in self.corrected if queues is None or self.queue_name(t.group) in queues
            ]
            return len(rows), rows[start:end]
        known = [name for name in self._counts if name and (queues is None or name in queues)]
        turns = self.order.across({self._tree.nodes[name].line for name in known})
        runs = [(turn[-1], turn[0]) for turn in turns if queues is None or turn[-1] in queues]
        found: list[Ticket] = []
        passed = 0
        for queue, stage in runs:
            count = self._counts[queue][stage]
            if passed < end and passed + count > start:
                first = self._sorted.bisect_left((queue, stage))
                skip, take = max(start - passed, 0), min(end - passed, count)
                found += self._sorted[first + skip : first + take]
            passed += count
        unknown = self._sorted[: sum(self._counts.get("", ()))]
        if queues is not None:
            unknown = [each for each in unknown if self.queue_name(each.group) in queues]
        found += unknown[max(start - passed, 0) : max(end - passed, 0)]
        return passed + len(unknown), found

    def in_order(self, tickets: list[Ticket]) -> list[Ticket]:
        if self.corrected:
            return sorted(tickets, key=self.corrected.index)
        lines = {self._tree.nodes[each.known_queue].line for each in tickets if each.known_queue}
        turns = {(turn[-1], turn[0]): at for at, turn in enumerate(self.order.across(lines))}
        return sorted(tickets, key=lambda each: (turns.get(each[:2], len(turns)), each))

    def queue_name(self, group: PodGroupEntry) -> str:
        node = self._tree.queue_of(group.namespace, group.queue)
        return node.name if node else group.queue

    def position(self, group: PodGroupEntry) -> QueuePosition:
        ticket, priority = self.ticket(group), self.priorities.of(group)
        if not (ticket and (queue := ticket.known_queue)):
            return QueuePosition(self.queue_name(group), priority)
        line, rank = self._tree.nodes[queue].line, self._sorted.bisect_left
        starts, length = self.order.starts(line)
        ahead = starts[ticket.stage, queue] + rank(ticket) - rank(ticket[:2])
        if self.corrected:
            before = self.corrected[: self.corrected.index(ticket)]
            ahead = sum((each.stage, each.known_queue) in starts for each in before)
        return QueuePosition(queue, priority, line, ahead + 1, length)

    def _renew(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            if ticket != self._new_ticket(ticket.group, ticket.demand):
                self.remove(ticket.group)
                self.add(ticket.group, ticket.demand)

    def _count(self, ticket: Ticket, sign: int) -> None:
        counts = self._counts.setdefault(ticket.known_queue, [0] * len(Stage))
        counts[ticket.stage] += sign
        if not any(counts):
            del self._counts[ticket.known_queue]
        self._changed.add(ticket.known_queue)

    def _new_ticket(self, group: PodGroupEntry, demand: Demand) -> Ticket:
        node = self._tree.queue_of(group.namespace, group.queue)
        queue, stage = "", Stage.BLOCKED
        if node and node.in_force:
            queue, stage = node.name, self._stage(node, group, demand)
        order = shared(tuple(self._job_key(each, group, demand) for each in self._job_order))
        namespace = sys.intern(f"{group.namespace}/")
        return Ticket(queue, stage, order, group.created, namespace, group, demand)

    @property
    def _job_order(self) -> tuple[str, ...]:
        return self._tree.plugins.job_order

    def _job_key(self, plugin: str, group: PodGroupEntry, demand: Demand) -> float:
        if plugin == "priority":
            return -self.priorities.of(group)
        if plugin == "gang":
            return demand.has_started
        if plugin == "drf":
            whole = self._cluster.total
            return max((v / whole[k] for k, v in demand.held.items() if whole.get(k)), default=0)
        return group.created + (group.sla_seconds or self._tree.plugins.sla_seconds or math.inf)

    def _stage(self, node: QueueNode, group: PodGroupEntry, demand: Demand) -> Stage:
        if node.name not in self._ceilings:
            self._ceilings[node.name] = self._ceiling(node)
        ceiling = self._ceilings[node.name]
        if (
            ceiling is None
            or any(amount > ceiling.get(name, amount) for name, amount in whole_of(demand).items())
            or any(beyond_cluster(demand, self._cluster))
        ):
            return Stage.BLOCKED
        complete = demand.waiting and demand.members >= group.gang.size
        return Stage.HAS_PODS if complete else Stage.LACKS_PODS

    def _ceiling(self, node: QueueNode) -> Resources | None:
        tree = self._tree
        if tree.is_closed(node) or (tree.hierarchical and not tree.is_leaf(node)):
            return None
        return tightest(each.levels[-1][1] for each in ceilings_of(tree, node, self._cluster))
