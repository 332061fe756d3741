"""The queue tree, the waiting lines, and why a PodGroup waits."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Depends, Query

from queueledger.api.backend import WithBackend, WithCaller
from queueledger.queue_queries.queries import MAX_PAGE, QueueQueries
from queueledger.queue_queries.responses import PendingReport, QueuesReport, WhyReport
from queueledger.queue_queries.scheduler_config import read_scheduling

router = APIRouter(tags=["queues"])

_PRINTABLE = r"^[^\x00-\x1f]*$"
Namespace = Annotated[str, Query(max_length=63, pattern=_PRINTABLE)]
Queue = Annotated[
    str, Query(max_length=317, pattern=_PRINTABLE, description="Only this queue and those below.")
]
Offset = Annotated[int, Query(ge=0)]
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE)]


async def _outlook(
    backend: WithBackend, caller: WithCaller, namespace: Namespace = ""
) -> AsyncIterator[QueueQueries]:
    """Kubernetes is asked first, so that nobody holds a connection while waiting to be refused."""
    tenures = await backend.access.visible(caller, [namespace] if namespace else ())
    scheduling = await read_scheduling(backend.cluster, *backend.settings.scheduler_config_key)
    async with backend.database.snapshot() as ledger:
        yield await QueueQueries.open(ledger, backend.settings.cluster_name, scheduling, tenures)


WithOutlook = Annotated[QueueQueries, Depends(_outlook, scope="function")]


@router.get("/queues")
async def queues(
    outlook: WithOutlook,
    queue: Queue = "",
    namespace: Namespace = "",
    offset: Offset = 0,
    limit: Limit = MAX_PAGE,
) -> QueuesReport:
    """The tree. A tenant gets its own queues, those it uses, and their ancestors' limits."""
    return await outlook.queues(queue=queue, namespace=namespace, offset=offset, limit=limit)


@router.get("/pending")
async def pending(
    outlook: WithOutlook,
    queue: Queue = "",
    namespace: Namespace = "",
    offset: Offset = 0,
    limit: Limit = 1000,
) -> PendingReport:
    """One line for each cluster Queue. A tenant gets its own PodGroups, at their true positions."""
    return await outlook.pending(queue=queue, namespace=namespace, offset=offset, limit=limit)


@router.get("/why")
async def why(
    outlook: WithOutlook,
    podgroup: Annotated[
        str, Query(min_length=1, max_length=253, pattern=_PRINTABLE, description="Or its Job.")
    ],
    namespace: Namespace = "",
) -> WhyReport:
    """Why a PodGroup waits. `namespace` is needed only if the name is ambiguous."""
    return await outlook.why(podgroup, namespace)
