"""`queues`, `pending` and `why` for one caller.

Work that grows with the cluster runs in a thread, because admission may share the event loop.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

from queueledger.domain.accounting.facts import NamespaceFact, PodFact, ResourceClaimFact
from queueledger.domain.accounting.holdings import TenantScope
from queueledger.domain.accounting.records import decode_record
from queueledger.domain.instants import instant_text
from queueledger.domain.queues.pending_order import PodGroupView
from queueledger.domain.queues.visibility import TenantFilter, redact
from queueledger.domain.queues.waiting_reasons import Cause, causes_of
from queueledger.queue_queries.index_loader import IndexLoader, decode_group
from queueledger.queue_queries.responses import PendingReport, QueuesReport, WaitingRow, WhyReport
from queueledger.queue_queries.scheduler_config import Scheduling
from queueledger.queue_queries.views import IndexView
from queueledger.store.live_records import LiveRecords

MAX_PAGE = 10_000


@dataclass(frozen=True)
class QueueQueries:
    loader: IndexLoader
    scheduling: Scheduling
    scopes: Mapping[str, TenantScope] | None = None
    """The namespaces that the caller may see. None allows everything."""

    async def queues(
        self, *, queue: str = "", namespace: str = "", offset: int = 0, limit: int = MAX_PAGE
    ) -> QueuesReport:
        """The tree; or the part under `queue`, or the part that `namespace` has or uses."""
        async with self._view(namespace) as (view, _, header):
            total, rows = await asyncio.to_thread(view.queue_rows, queue, offset, offset + limit)
        paging = _paging(total, offset + limit)
        return QueuesReport(
            **header, **paging, hierarchical=self.scheduling.hierarchical, rows=rows
        )

    async def pending(
        self, *, queue: str = "", namespace: str = "", offset: int = 0, limit: int = MAX_PAGE
    ) -> PendingReport:
        """The waiting PodGroups; or only those under `queue`, or in `namespace`."""
        async with self._view(namespace) as (view, records, header):
            total, tickets = await asyncio.to_thread(view.waiting, queue, offset, offset + limit)
            found = await records.by_uid(ticket.group.uid for ticket in tickets)

            def build_rows() -> list[WaitingRow]:
                groups = {group.uid: group for group in map(decode_group, found)}
                now, position = int(time.time()), view.index.lines.position
                return [WaitingRow.of(groups[t.group.uid], position(t), now) for t in tickets]

            rows = await asyncio.to_thread(build_rows)
        return PendingReport(**header, **_paging(total, offset + limit), rows=rows)

    async def why(self, name: str, namespace: str = "") -> WhyReport:
        """`name` is a PodGroup's, or its Job's."""
        async with self._view(namespace) as (view, records, header):
            entry = await asyncio.to_thread(view.find_group, name)
            (group,) = map(decode_group, await records.by_uid([entry.uid]))
            causes = await _causes(view, records, group)
            position = view.index.lines.position(view.index.lines.ticket(entry))
        row = WaitingRow.of(group, position, int(time.time()))
        return WhyReport(**header, podgroup=row, causes=causes)

    @asynccontextmanager
    async def _view(
        self, namespace: str
    ) -> AsyncIterator[tuple[IndexView, LiveRecords, dict[str, Any]]]:
        """Also yields the fields that every response has."""
        async with self.loader.snapshot(self.scheduling) as (index, records, through):
            tenant = None
            if self.scopes is not None:
                found = await records.linked(NamespaceFact.kind, [(n, "") for n in self.scopes])
                tenant = TenantFilter.of(self.scopes, map(decode_record, found))
            text = None if through is None else instant_text(through)
            header = {"cluster": records.cluster, "complete_through": text}
            yield IndexView(index, tenant, namespace), records, header


async def _causes(view: IndexView, records: LiveRecords, group: PodGroupView) -> list[Cause]:
    tree, namespace = view.index.tree, group.namespace
    found = await records.linked(PodFact.kind, [(namespace, group.name)])
    pods = await asyncio.to_thread(
        lambda: [r.fact for r in map(decode_record, found) if type(r.fact) is PodFact]
    )
    names = {(namespace, name) for pod in pods for name in pod.claims}
    claim_records = map(decode_record, await records.linked(ResourceClaimFact.kind, names))

    def explain() -> list[Cause]:
        claims = {r.name: r.fact for r in claim_records if type(r.fact) is ResourceClaimFact}
        reader = namespace if view.tenant else None
        return [
            # The tenant wrote a missing queue's name. Redacting it would reveal that it exists.
            cause
            if cause.queue == group.fact.queue and not tree.queue_of(namespace, cause.queue)
            else replace(cause, message=redact(cause.message, tree, reader))
            for cause in causes_of(tree, group, pods, claims)
        ]

    return await asyncio.to_thread(explain)


def _paging(total: int, end: int) -> dict[str, Any]:
    return {"total": total, "next_offset": end if end < total else None}
