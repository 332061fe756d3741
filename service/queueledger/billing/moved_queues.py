"""The usage of queues that entered or left a priced subtree, split where they did.

Each namespace's are measured apart, so that its moves add no periods to everyone's query.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from queueledger.domain.instants import Instant
from queueledger.domain.pricing.queue_paths import QueuePaths, namespace_of
from queueledger.store.database import Connection
from queueledger.store.usage_figures import figures
from queueledger.store.usage_queries import UsageQuery

SplitFigures = dict[tuple[tuple[str, ...], str, int], list[tuple[Instant, Instant, int]]]
"""By a figure's names, resource and period: the start, end and amount of each part."""


class MovedQueues:
    def __init__(
        self,
        connection: Connection,
        query: UsageQuery,
        horizon: Instant,
        paths: Mapping[str, QueuePaths],
    ) -> None:
        """`query` must keep apart each cluster, and each queue of `paths`."""
        self._connection = connection
        self._query = query
        self._horizon = horizon
        self._paths = paths
        self._measured: dict[tuple[str, str], SplitFigures] = {}

    async def figures(self, cluster: str, queue: str) -> SplitFigures | None:
        """Figures that include this queue's, or None if it has not moved."""
        place = cluster, namespace_of(queue)
        if queue not in (moves := self._moves.get(place, {})):
            return None
        if place not in self._measured:
            self._measured[place] = await self._measure(cluster, moves)
        return self._measured[place]

    @cached_property
    def _moves(self) -> dict[tuple[str, str], dict[str, list[Instant]]]:
        """By cluster and namespace, then queue."""
        start, end = self._query.boundaries[0], self._query.boundaries[-1]
        found: dict[tuple[str, str], dict[str, list[Instant]]] = defaultdict(dict)
        for cluster, paths in self._paths.items():
            for queue in paths.queues:
                if moves := paths.moves(queue, start, end):
                    found[cluster, namespace_of(queue)][queue] = moves
        return found

    async def _measure(self, cluster: str, moves: Mapping[str, list[Instant]]) -> SplitFigures:
        query = self._query
        cuts = sorted(set(query.boundaries).union(*moves.values()))
        filters = {**query.filters, "cluster": [cluster], "queue": list(moves)}
        own = replace(query, boundaries=cuts, filters=filters, subtrees=())
        split: SplitFigures = defaultdict(list)
        async for batch in figures(self._connection, own, self._horizon):
            for names, resource, index, amount in batch:
                period = bisect_right(query.boundaries, cuts[index]) - 1
                split[names, resource, period].append((cuts[index], cuts[index + 1], amount))
        return split
