"""`queues`, `pending` and `why` for one caller.

Work that grows with the cluster runs in a thread, because admission may share the event loop.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from queueledger.domain.accounting.facts import NamespaceFact, PodFact, ResourceClaimFact
from queueledger.domain.accounting.holdings import TenantScope
from queueledger.domain.accounting.records import decode_record
from queueledger.domain.instants import instant_text
from queueledger.domain.quantities import Resources, largest, parse_resources
from queueledger.domain.quantities import total as sum_of
from queueledger.domain.queues.fair_share import Activity
from queueledger.domain.queues.group_pods import Demand
from queueledger.domain.queues.node_room import ClassRoom, NodeState
from queueledger.domain.queues.pending_order import PodGroupEntry
from queueledger.domain.queues.visibility import TenantFilter
from queueledger.domain.queues.waiting_reasons import (
    Cause,
    WaitingPod,
    closing_causes,
    not_waiting,
    scheduler_message,
)
from queueledger.queue_queries.explanations import Explainer
from queueledger.queue_queries.free_room import free_in_all, free_rows
from queueledger.queue_queries.index_loader import IndexLoader, decode_group, decode_pod
from queueledger.queue_queries.responses import PendingReport, QueuesReport, WaitingRow, WhyReport
from queueledger.queue_queries.scheduler_config import Scheduling
from queueledger.queue_queries.shares import ShareRow, share_rows
from queueledger.queue_queries.views import IndexView
from queueledger.store.live_records import LiveRecords

MAX_PAGE = 10_000
_NO_NODES: Mapping[str, NodeState] = {}


@dataclass(frozen=True)
class QueueQueries:
    loader: IndexLoader
    scheduling: Scheduling
    scopes: Mapping[str, TenantScope] | None = None
    """The namespaces that the caller may see. None allows everything."""
    nodes: Mapping[str, NodeState] = field(default_factory=lambda: _NO_NODES)
    read_pod: Callable[[str, str], Awaitable[WaitingPod | None]] | None = None
    """By namespace and name."""
    read_claimable: Callable[[], Awaitable[list[ClassRoom]]] | None = None

    async def queues(
        self,
        *,
        queue: str = "",
        namespace: str = "",
        search: str = "",
        fullest_in: Collection[str] | None = None,
        offset: int = 0,
        limit: int = MAX_PAGE,
    ) -> QueuesReport:
        """The tree; or the part under `queue`, or the part that `namespace` has or uses."""
        claimable = await self._claimable()
        async with self._view(namespace, search) as (view, _, header):
            free = free_in_all(view.index.nodes, claimable)
            total, rows = await asyncio.to_thread(
                view.queue_rows, queue, offset, offset + limit, free, fullest_in
            )
            most = (
                largest(parse_resources(row.free, "free") for row in rows) if view.tenant else None
            )
            header["free"] = free_rows([*view.index.nodes.by_class(), *claimable], most)
        paging = _paging(total, offset + limit)
        return QueuesReport(
            **header, **paging, hierarchical=self.scheduling.plugins.hierarchical, rows=rows
        )

    async def pending(
        self,
        *,
        queue: str = "",
        namespace: str = "",
        search: str = "",
        offset: int = 0,
        limit: int = MAX_PAGE,
    ) -> PendingReport:
        """The waiting PodGroups; or only those under `queue`, or in `namespace`."""
        async with self._view(namespace, search) as (view, records, header):
            total, tickets = await asyncio.to_thread(view.waiting, queue, offset, offset + limit)
            found = await records.by_uid(ticket.group.uid for ticket in tickets)

            def build_rows() -> list[WaitingRow]:
                groups = {group.uid: group for group in map(decode_group, found)}
                explainer = Explainer(view, int(time.time()))
                return [explainer.row(each.group, groups[each.group.uid]) for each in tickets]

            rows = await asyncio.to_thread(build_rows)
        return PendingReport(**header, **_paging(total, offset + limit), rows=rows)

    async def shares(
        self, activity: Activity, queue: str, namespace: str, page: slice
    ) -> tuple[int, list[ShareRow]]:
        """`activity` must have been read within the caller's scopes."""
        async with self._view(namespace) as (view, _, _):
            now = int(time.time())
            return await asyncio.to_thread(share_rows, view, activity, now, queue, page)

    async def why(self, name: str, namespace: str = "") -> WhyReport:
        """`name` is a PodGroup's, its Job's, or that of one of its pods."""
        async with self._view(namespace) as (view, records, header):
            entry = await asyncio.to_thread(view.find_group, name)
            (group,) = map(decode_group, await records.by_uid([entry.uid]))
            own_pods, demand = view.index.pods_of(entry), view.index.demand(entry)
            claiming = await _claiming(records, entry) if own_pods.has_claims else ([], {})

            def explain() -> tuple[Explainer, WaitingRow, list[Cause]]:
                explainer = Explainer(view, int(time.time()))
                row = explainer.row(entry, group)
                waits = row.waited_seconds is not None
                return explainer, row, explainer.causes(entry, group, *claiming) if waits else []

            explainer, row, causes = await asyncio.to_thread(explain)
            if row.waited_seconds is None:
                return WhyReport(**header, podgroup=row, causes=[not_waiting(group)])
            rooms, needs = view.index.nodes.by_class(), _needs(demand, claiming[1])
            said = explainer.redacted(scheduler_message(group, demand), group)
        pod = None
        # After the index is released, so that a slow API server delays no other query.
        if demand.waiting and self.read_pod:
            pod = await self.read_pod(entry.namespace, own_pods.oldest_waiting)
        if pod:
            pod = pod._replace(message="" if causes else explainer.redacted(pod.message, group))
        causes += list(closing_causes(causes, said, pod))
        if own_pods.has_claims:
            rooms += await self._claimable()
        wanted = (each for each in rooms if each.resource in needs)
        free = free_rows(wanted, needs if view.tenant else None)
        return WhyReport(**header, podgroup=row, causes=causes, free=free)

    async def _claimable(self) -> list[ClassRoom]:
        return await self.read_claimable() if self.read_claimable else []

    async def search(self, text: str) -> tuple[set[str], dict[tuple[str, str], str]]:
        """See `IndexView.matches`."""
        async with self._view("", text) as (view, _, _):
            return await asyncio.to_thread(view.matches)

    @asynccontextmanager
    async def _view(
        self, namespace: str, search: str = ""
    ) -> AsyncIterator[tuple[IndexView, LiveRecords, dict[str, Any]]]:
        """Also yields the fields that every response has."""
        async with self.loader.snapshot(self.scheduling, self.nodes) as (index, records, through):
            tenant = None
            if self.scopes is not None:
                found = await records.linked(NamespaceFact.kind, [(n, "") for n in self.scopes])
                tenant = TenantFilter.of(self.scopes, map(decode_record, found))
            text = None if through is None else instant_text(through)
            header = {"cluster": records.cluster, "complete_through": text}
            yield IndexView(index, tenant, namespace, search.strip().lower()), records, header


async def _claiming(
    records: LiveRecords, group: PodGroupEntry
) -> tuple[list[PodFact], dict[str, ResourceClaimFact]]:
    found = await records.linked(PodFact.kind, [(group.namespace, group.name)])
    pods = await asyncio.to_thread(lambda: [decode_pod(each).fact for each in found])
    names = {(group.namespace, name) for pod in pods for name in pod.claims}
    claims = map(decode_record, await records.linked(ResourceClaimFact.kind, names))
    return pods, await asyncio.to_thread(
        lambda: {r.name: r.fact for r in claims if type(r.fact) is ResourceClaimFact}
    )


def _needs(demand: Demand, claims: Mapping[str, ResourceClaimFact]) -> Resources:
    waiting = (claim.requested for claim in claims.values() if not claim.allocated)
    claimed = sum_of(parse_resources(each, "requested") for each in waiting)
    return largest([demand.needs, demand.to_admit, claimed])


def _paging(total: int, end: int) -> dict[str, Any]:
    return {"total": total, "next_offset": end if end < total else None}
