"""Each queue's parent over time, so that moving a queue does not move its past usage.

A queue's record has only its last parent, so the earlier ones are read from its events.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from operator import itemgetter

from queueledger.domain.accounting.events import ObjectEvent, read_event
from queueledger.domain.accounting.facts import NamespaceQueueFact, QueueFact
from queueledger.domain.accounting.records import Timeline, put, value_at
from queueledger.domain.instants import Instant, instant_of
from queueledger.domain.pricing.budgets import Window
from queueledger.domain.queues.references import QueueRef
from queueledger.domain.queues.tree import QueueTree
from queueledger.store.database import Connection, Driver, driver_of
from queueledger.store.events import Cut, cut_of, events_at, positions
from queueledger.store.subject_events import Selection, selected_events

MAX_PERIODS = 32
"""Separate periods below one ancestor in one window. A further one lasts to the window's end, so
moving a queue often cannot lower what a Budget counts."""

Periods = tuple[Window, ...]


class Ancestry:
    """One cluster's queue tree over time. Kept between snapshots, it reads each event once."""

    def __init__(self, cluster: str) -> None:
        self._cluster = cluster
        self._forget()

    def _forget(self) -> None:
        self._read: dict[int, tuple[int, bytes]] = {}
        self._versions: dict[str, tuple[int, int]] = {}
        self._parents: dict[str, Timeline[str]] = {}
        self._placed: set[str] = set()
        """The queues that have had a parent in force, and not merely requested one."""

    async def follow(self, connection: Connection) -> None:
        driver = await driver_of(connection)
        ends = await positions(driver)
        if not await self._is_same_log(driver, through := cut_of(ends)):
            self._forget()
        after = {partition: sequence for partition, (sequence, _) in self._read.items()}
        try:
            for kind in (QueueFact.kind, NamespaceQueueFact.kind):
                async for page in selected_events(driver, Selection.under(kind), after, through):
                    for row in page:
                        self._note(row.payload)
        except BaseException:
            self._forget()
            raise
        self._read = {at: (end.sequence, end.head) for at, end in ends.items() if end.sequence}

    async def _is_same_log(self, driver: Driver, cut: Cut) -> bool:
        """False after a restore, after a rebuild from another source, or at an earlier cut."""
        for partition, (sequence, head) in self._read.items():
            if sequence > cut.get(partition, 0):
                return False
            if [row.chain for row in await events_at(driver, partition, [sequence])] != [head]:
                return False
        return True

    def _note(self, payload: bytes) -> None:
        with suppress(ValueError):  # The fold has quarantined it.
            if type(event := read_event(payload)) is ObjectEvent:
                self._note_event(event)

    def _note_event(self, event: ObjectEvent) -> None:
        seen, at = event.data, instant_of(event.time)
        queue = str(QueueRef(seen.namespace, seen.name))
        version = seen.listing, int(seen.resource_version)
        if event.source != self._cluster or version <= self._versions.get(queue, (-1, -1)):
            return
        self._versions[queue] = version
        match seen.fact:
            case NamespaceQueueFact(granted=None) as fact:
                if queue not in self._placed:
                    self._parents[queue] = [(0, fact.effective_parent)]
            case QueueFact() | NamespaceQueueFact() as fact if not seen.removed:
                if queue not in self._placed:
                    self._placed.add(queue)
                    self._parents[queue] = []
                put(self._parents[queue], at, fact.effective_parent)

    @property
    def queues(self) -> Collection[str]:
        """Every queue that there has been."""
        return self._parents.keys()

    def parents_in_force(self) -> dict[str, Timeline[str]]:
        """A copy, without the parents that were merely requested."""
        return {queue: list(self._parents[queue]) for queue in self._placed}

    def periods_below(self, queue: str, window: Window) -> dict[str, Periods]:
        """The queue and each ancestor, with the parts of the window in which it was one."""
        found: dict[str, list[Window]] = defaultdict(list)
        for path, (start, end) in self._paths(queue, window):
            for periods in (found[above] for above in path):
                if periods and periods[-1].end >= start:
                    periods[-1] = Window(periods[-1].start, max(periods[-1].end, end))
                else:
                    periods.append(Window(start, end if len(periods) < MAX_PERIODS else window.end))
        return {above: tuple(periods) for above, periods in found.items()}

    def _paths(self, queue: str, window: Window) -> Iterator[tuple[list[str], Window]]:
        """The queue's path to the top in each part of the window, in order of time."""
        start = window.start
        while start < window.end:
            path = QueueTree(self._parents, partial(_parent_at, start)).path(queue)
            end = window.end
            for parents in (self._parents.get(name, []) for name in path):
                following = bisect_right(parents, start, key=itemgetter(0))
                if following < len(parents):
                    end = min(end, parents[following][0])
            yield path, Window(start, end)
            start = end


_idle: dict[str, Ancestry] = {}


async def load_parents(connection: Connection, cluster: str) -> dict[str, Timeline[str]]:
    """Each queue's parents over time. It goes on from the last call, unless that is under way."""
    ancestry = _idle.pop(cluster, None) or Ancestry(cluster)
    await ancestry.follow(connection)
    _idle[cluster] = ancestry
    return ancestry.parents_in_force()


def _parent_at(at: Instant, parents: Timeline[str]) -> str:
    return value_at(parents, at)
