"""`queues`, `pending` and `why` for one caller.

Work that grows with the cluster runs in a thread: admission may share this event loop.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from sqlalchemy.ext.asyncio import AsyncConnection

from queueledger.domain.accounting.holdings import TenantScope
from queueledger.domain.errors import InputError, NotFoundError
from queueledger.domain.instants import instant_text
from queueledger.domain.queues.headroom import (
    HeadroomTree,
    QueueLoad,
    QueueNode,
    build_tree,
    rolled_up,
)
from queueledger.domain.queues.pending_order import (
    INQUEUE,
    WAITING,
    PodGroupView,
    QueuePosition,
    line_up,
    needs_of,
)
from queueledger.domain.queues.visibility import TenantFilter, part_of, redact
from queueledger.domain.queues.waiting_reasons import causes_of
from queueledger.queue_queries.live_records import Live, decode_group, decode_queue
from queueledger.queue_queries.responses import (
    PendingReport,
    QueueRow,
    QueuesReport,
    WaitingRow,
    WhyReport,
)
from queueledger.queue_queries.scheduler_config import Scheduling
from queueledger.store.completeness import complete_through
from queueledger.store.queue_stats import QueueStats, counted_as, queue_stats

MAX_PAGE = 10_000

Standings = Mapping[str, Mapping[str, QueueStats]]


@dataclass(frozen=True)
class QueueQueries:
    live: Live
    scheduling: Scheduling
    sight: TenantFilter | None
    """None sees everything."""
    through: str | None

    @classmethod
    async def open(
        cls,
        connection: AsyncConnection,
        cluster: str,
        scheduling: Scheduling,
        tenures: Mapping[str, TenantScope] | None = None,
    ) -> Self:
        live = Live(connection, cluster)
        sight = (
            None if tenures is None else TenantFilter.of(tenures, await live.namespaces(tenures))
        )
        through = await complete_through(connection, [cluster])
        return cls(live, scheduling, sight, None if through is None else instant_text(through))

    async def queues(
        self, *, queue: str = "", namespace: str = "", offset: int = 0, limit: int = MAX_PAGE
    ) -> QueuesReport:
        """The tree; or the part under `queue`, or the part that `namespace` has or uses."""
        held = await queue_stats(self.live.connection, self.live.cluster)
        tree, own = await self._tree(held)
        groups = await self.live.groups(namespaces=self.sight.made) if self.sight else []

        def report() -> QueuesReport:
            nodes, loads, used = tree.nodes, None, None
            if self.sight:
                mine = [each for each in map(decode_group, groups) if self._sees(each)]
                own_loads = _tenant_loads(tree, held, self.sight, mine)
                used = own | {name for name in own_loads if not tree.nodes[name].namespace}
                nodes = part_of(tree, used)
                loads = rolled_up(nodes, own_loads, {})
            elif namespace:
                named = (name for name in held.get(namespace, ()) if tree.queue_of(namespace, name))
                local = (name for name, node in nodes.items() if node.namespace == namespace)
                nodes = part_of(tree, [*named, *local])
            shown = _under(nodes, queue)
            rows = [
                QueueRow.of(
                    tree,
                    node,
                    loads[node.name] if loads else None,
                    with_headroom=used is None or node.name in used,
                )
                for node in shown[offset : offset + limit]
            ]
            page = self._page(len(shown), offset + limit)
            return QueuesReport(**page, hierarchical=tree.hierarchical, rows=rows)

        return await asyncio.to_thread(report)

    async def pending(
        self, *, queue: str = "", namespace: str = "", offset: int = 0, limit: int = MAX_PAGE
    ) -> PendingReport:
        """Those who wait; or only those under `queue`, or in `namespace`."""
        tree, own = await self._tree(None)
        mine = None
        if self.sight or namespace:
            namespaces = self.sight.made if self.sight else [namespace]
            found = await self.live.groups(namespaces=namespaces, phases=WAITING)
            mine = await asyncio.to_thread(
                lambda: list(filter(self._sees, map(decode_group, found)))
            )
        places = await self._places(tree, mine)
        if queue:
            # To a tenant, a queue that it has no part in is like one where nobody waits.
            nodes = part_of(tree, {*own, *(each.queue for each in places if each.line)})
            if self.sight is None or queue in nodes:
                under = {node.name for node in _under(nodes if self.sight else tree.nodes, queue)}
                places = [place for place in places if place.queue in under]
            else:
                places = []
        now, page = int(time.time()), places[offset : offset + limit]
        rows = await asyncio.to_thread(lambda: [WaitingRow.of(place, now) for place in page])
        return PendingReport(**self._page(len(places), offset + limit), rows=rows)

    async def why(self, name: str, namespace: str = "") -> WhyReport:
        """`name` is a PodGroup's, or its Job's."""
        group = await self._find(name, namespace)
        tree, _ = await self._tree(await queue_stats(self.live.connection, self.live.cluster))
        if waiting := group.fact.phase in WAITING:
            # While a removal is missing, a namesake of the same second can be in line too.
            place, *_ = await self._places(tree, [group])
        else:
            (alone,) = line_up(tree, [group], self.scheduling.priorities)
            place = QueuePosition(group, alone.queue, alone.priority)
        reader = group.namespace if self.sight else None
        pods = await self.live.pods_of(group)
        claims = await self.live.claims_of(group.namespace, pods)
        causes = [
            # The name of a missing queue is the tenant's own word: changing it would tell.
            cause
            if cause.queue == group.fact.queue and not tree.queue_of(group.namespace, cause.queue)
            else replace(cause, message=redact(cause.message, tree, reader))
            for cause in causes_of(tree, group, pods, claims)
        ]
        row = WaitingRow.of(place, int(time.time()), waiting=waiting)
        return WhyReport(
            cluster=self.live.cluster, complete_through=self.through, podgroup=row, causes=causes
        )

    async def _tree(self, held: Standings | None) -> tuple[HeadroomTree, set[str]]:
        """The whole tree, with its loads if given `held`; and a tenant's own NamespaceQueues."""
        queues = await self.live.queues()
        admitted = await self.live.groups(phases=[INQUEUE]) if held else []

        def build() -> tuple[HeadroomTree, set[str]]:
            records = list(map(decode_queue, queues))
            own = {
                record.ledger_name
                for record in records
                if self.sight and self.sight.owns(record.namespace, record.created)
            }
            facts = {record.ledger_name: record.fact for record in records}
            loads = _loads(held or {}, map(decode_group, admitted))
            return build_tree(facts, loads, hierarchical=self.scheduling.hierarchical), own

        return await asyncio.to_thread(build)

    async def _places(
        self, tree: HeadroomTree, groups: Sequence[PodGroupView] | None
    ) -> list[QueuePosition]:
        """The places of these waiting groups, or of all. Only their own lines are read."""
        queues = None
        if groups is not None:
            nodes = (tree.queue_of(group.namespace, group.fact.queue) for group in groups)
            lines = {node.line for node in nodes if node}
            queues = {name for name, node in tree.nodes.items() if node.line in lines}
            queues |= {mirror for mirror, owner in tree.mirrors.items() if owner in queues}
            queues |= {group.fact.queue for group in groups}
        found = await self.live.groups(queues=queues, phases=WAITING)

        def place() -> list[QueuePosition]:
            places = line_up(tree, map(decode_group, found), self.scheduling.priorities)
            if groups is None:
                return places
            wanted = {_identity(group) for group in groups}
            return [each for each in places if _identity(each.group) in wanted]

        return await asyncio.to_thread(place)

    async def _find(self, name: str, namespace: str) -> PodGroupView:
        namespaces = self.sight.made if self.sight else [namespace] if namespace else None
        found = list(filter(self._sees, await self.live.groups_called(name, namespaces)))
        found = [group for group in found if group.name == name] or found
        if not found:
            where = f"the namespace {namespace}" if namespace else "any namespace that you may see"
            raise NotFoundError(f"there is no PodGroup or Job {name} in {where}")
        if len(names := sorted({f"{group.namespace}/{group.name}" for group in found})) > 1:
            raise InputError(f"{name} is ambiguous; name one, such as {' or '.join(names[:3])}")
        return max(found, key=lambda group: group.created)

    def _sees(self, group: PodGroupView) -> bool:
        return self.sight is None or self.sight.sees(group)

    def _page(self, total: int, end: int) -> dict[str, Any]:
        report = {"cluster": self.live.cluster, "complete_through": self.through}
        return {**report, "total": total, "next_offset": end if end < total else None}


def _identity(group: PodGroupView) -> tuple[str, str, int]:
    return group.namespace, group.name, group.created


def _loads(held: Standings, admitted: Iterable[PodGroupView]) -> dict[str, QueueLoad]:
    parts = [
        (namespace, queue, QueueLoad(standing.counts, standing.allocated))
        for namespace, queues in held.items()
        for queue, standing in queues.items()
    ]
    parts += (
        (group.namespace, group.fact.queue, QueueLoad(admitted=needs_of(group.fact.min_resources)))
        for group in admitted
    )
    loads: dict[str, QueueLoad] = defaultdict(QueueLoad)
    for namespace, queue, load in parts:
        # Up to Volcano 1.13 a PodGroup can say `other/queue`, which names no queue at all.
        if queue.rpartition("/")[0] in ("", namespace):
            loads[queue].add(load)
    return loads


def _tenant_loads(
    tree: HeadroomTree, held: Standings, sight: TenantFilter, groups: Iterable[PodGroupView]
) -> dict[str, QueueLoad]:
    """Counted from the groups that it may see. What runs in its namespaces is charged to it."""
    loads: dict[str, QueueLoad] = defaultdict(QueueLoad)
    for namespace in sight.made:
        for queue, standing in held.get(namespace, {}).items():
            if standing.allocated and (node := tree.queue_of(namespace, queue)):
                loads[node.name].add(QueueLoad(allocated=standing.allocated))
    for group in groups:
        if node := tree.queue_of(group.namespace, group.fact.queue):
            loads[node.name].counts[counted_as(group.fact.phase)] += 1
            if group.fact.phase == INQUEUE:
                loads[node.name].add(QueueLoad(admitted=needs_of(group.fact.min_resources)))
    return loads


def _under(nodes: Mapping[str, QueueNode], top: str) -> list[QueueNode]:
    """`top` and its descendants; with no `top`, all. `nodes` are depth first."""
    if not top:
        return list(nodes.values())
    if top not in nodes:
        raise NotFoundError(f"there is no queue {top} that you may see")
    under = {top: nodes[top]}
    for name, node in nodes.items():
        if node.parent in under:
            under[name] = node
    return list(under.values())
