"""Which of the subtrees that rates name a queue is in, over time.

Closes are replayed with these rules, so they must not change.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import cache, partial
from itertools import groupby

from queueledger.domain.accounting.records import Timeline, put, value_at
from queueledger.domain.instants import DAY, Instant, moment_of
from queueledger.domain.queues.model import ROOT
from queueledger.domain.queues.tree import QueueTree

MAX_EXACT_MOVES = 16
"""In one namespace and UTC month. Each splits a query, so later ones count from midnight UTC."""


class QueuePaths:
    def __init__(self, parents: Mapping[str, Timeline[str]], tops: Collection[str]) -> None:
        """`tops` are the queues that rates name with their subtrees."""
        self._parents = _spaced_out(parents)
        self._tops = tops
        self.timeline = cache(self._timeline)

    @property
    def queues(self) -> Collection[str]:
        """Those that can be in a subtree other than their own."""
        return self._parents.keys()

    def placed(self, queue: str) -> Instant:
        """When one of `queues` got its first parent."""
        return self._parents[queue][0][0]

    def path(self, queue: str, at: Instant) -> tuple[str, ...]:
        """The `tops` among the queue and its ancestors, nearest first."""
        return value_at(self.timeline(queue), at)

    def moves(self, queue: str, start: Instant, end: Instant) -> list[Instant]:
        """The instants within (start, end) at which its `path` changes."""
        return [at for at, _ in self.timeline(queue)[1:] if start < at < end]

    def _timeline(self, queue: str) -> Timeline[tuple[str, ...]]:
        ancestors, waiting = {queue}, [queue]
        while waiting:
            found = {parent for _, parent in self._parents.get(waiting.pop(), ())} - ancestors
            ancestors |= found
            waiting += found
        times = {at for name in ancestors for at, _ in self._parents.get(name, [])[1:]}
        timeline: Timeline[tuple[str, ...]] = []
        for at in sorted({0, *times}):
            path = QueueTree(self._parents, partial(value_at, at=at)).path(queue)
            put(timeline, at, tuple(name for name in path if name in self._tops))
        return timeline


def namespace_of(queue: str) -> str:
    """Empty for a cluster Queue."""
    return queue.rpartition("/")[0]


def _spaced_out(parents: Mapping[str, Timeline[str]]) -> dict[str, Timeline[str]]:
    moves: dict[str, set[Instant]] = defaultdict(set)
    for queue, timeline in parents.items():
        if namespace := namespace_of(queue):
            moves[namespace].update(at for at, _ in timeline[1:])
    deferred = {
        (namespace, at): at + -at % DAY
        for namespace, times in moves.items()
        for _, own in groupby(sorted(times), lambda at: f"{moment_of(at):%Y-%m}")
        for at in list(own)[MAX_EXACT_MOVES:]
    }
    spaced: dict[str, Timeline[str]] = defaultdict(list)
    for queue, timeline in parents.items():
        for at, parent in timeline:
            # Volcano puts a Queue that names no parent under the root.
            put(spaced[queue], deferred.get((namespace_of(queue), at), at), parent or ROOT)
    return dict(spaced)
