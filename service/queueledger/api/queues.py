"""The queue tree, the waiting lines, and why a PodGroup waits."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, Query

from queueledger.api.backend import WithBackend, WithCaller
from queueledger.queue_queries.queries import MAX_PAGE, QueueQueries
from queueledger.queue_queries.responses import PendingReport, QueuesReport, WhyReport
from queueledger.queue_queries.waiting_pod import read_waiting_pod

router = APIRouter(tags=["queues"])

_PRINTABLE = r"^[^\x00-\x1f]*$"
Namespace = Annotated[str, Query(max_length=63, pattern=_PRINTABLE)]
Queue = Annotated[
    str,
    Query(
        max_length=317,
        pattern=_PRINTABLE,
        description="Only this queue and those below it. Any spelling of its name.",
    ),
]
Offset = Annotated[int, Query(ge=0)]
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE)]


async def _queries(
    backend: WithBackend, caller: WithCaller, namespace: Namespace = ""
) -> QueueQueries:
    scopes = await backend.access.visible(caller, [namespace] if namespace else ())
    settings = backend.settings
    scheduling = await backend.scheduling.get(backend.cluster, settings.scheduler_config_key)
    nodes = await backend.nodes.states() if backend.nodes else {}
    read_pod = partial(read_waiting_pod, backend.cluster)
    return QueueQueries(backend.queue_index, scheduling, scopes, nodes, read_pod)


WithQueries = Annotated[QueueQueries, Depends(_queries)]


@router.get("/queues")
async def queues(
    queries: WithQueries,
    queue: Queue = "",
    namespace: Namespace = "",
    offset: Offset = 0,
    limit: Limit = MAX_PAGE,
) -> QueuesReport:
    """The tree. A tenant gets its own queues, those it uses, and their ancestors' limits."""
    return await queries.queues(queue=queue, namespace=namespace, offset=offset, limit=limit)


@router.get("/pending")
async def pending(
    queries: WithQueries,
    queue: Queue = "",
    namespace: Namespace = "",
    offset: Offset = 0,
    limit: Limit = 1000,
) -> PendingReport:
    """In the scheduler's order. A tenant gets its own PodGroups, at their true positions."""
    return await queries.pending(queue=queue, namespace=namespace, offset=offset, limit=limit)


@router.get("/why")
async def why(
    queries: WithQueries,
    podgroup: Annotated[
        str,
        Query(
            min_length=1,
            max_length=253,
            pattern=_PRINTABLE,
            description="Or its Job, or one of its pods.",
        ),
    ],
    namespace: Namespace = "",
) -> WhyReport:
    """Why a PodGroup waits. `namespace` is needed only if the name is ambiguous."""
    return await queries.why(podgroup, namespace)
