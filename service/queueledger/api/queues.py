"""The queue tree, the waiting lines, and why a PodGroup waits."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query
from pydantic import AfterValidator

from queueledger.api.backend import Backend, WithBackend, WithCaller
from queueledger.api.known_names import require_known
from queueledger.api.outages import asking_kubernetes
from queueledger.api.pod_ends import last_run, stopped_in_groups
from queueledger.api.usage_parameters import Name
from queueledger.domain.accounting.holdings import TenantScope
from queueledger.domain.errors import NotFoundError
from queueledger.queue_queries.free_room import claimable_devices
from queueledger.queue_queries.queries import MAX_PAGE, QueueQueries
from queueledger.queue_queries.responses import PendingReport, QueuesReport, WhyReport
from queueledger.queue_queries.waiting_pod import read_waiting_pod

router = APIRouter(tags=["queues"])

PRINTABLE = r"^[^\x00-\x1f]*$"
Namespace = Annotated[str, Query(max_length=63, pattern=PRINTABLE), AfterValidator(str.lower)]
Search = Annotated[
    str,
    Query(
        max_length=400,
        pattern=PRINTABLE,
        description="A part of the name of a queue, namespace or job, in any case.",
    ),
]
Queue = Annotated[
    str,
    Query(
        max_length=317,
        pattern=PRINTABLE,
        description="Only this queue and those below it. Any spelling of its name.",
    ),
]
Offset = Annotated[int, Query(ge=0)]
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE)]


async def queries_for(backend: Backend, scopes: Mapping[str, TenantScope] | None) -> QueueQueries:
    config_map = backend.settings.scheduler_config_key
    async with asking_kubernetes():
        scheduling = await backend.scheduling.get(backend.cluster, config_map)
    nodes = await backend.nodes.states() if backend.nodes else {}
    read_pod = partial(read_waiting_pod, backend.cluster)
    read_claimable = partial(claimable_devices, backend.database, backend.settings.cluster_name)
    return QueueQueries(backend.queue_index, scheduling, scopes, nodes, read_pod, read_claimable)


async def _queries(
    backend: WithBackend, caller: WithCaller, namespace: Namespace = ""
) -> QueueQueries:
    named = [namespace] if namespace else []
    if (scopes := await backend.access.visible(caller, named)) is None:
        await require_known(backend, named)
    return await queries_for(backend, scopes)


WithQueries = Annotated[QueueQueries, Depends(_queries)]


@router.get("/queues")
async def queues(
    queries: WithQueries,
    queue: Queue = "",
    namespace: Namespace = "",
    search: Search = "",
    sort: Annotated[
        Literal["tree", "fullness"], Query(description="`fullness` is allocated / capability.")
    ] = "tree",
    resource: Annotated[
        tuple[Name, ...], Query(max_length=100, description="What to sort by. Default: any.")
    ] = (),
    offset: Offset = 0,
    limit: Limit = MAX_PAGE,
) -> QueuesReport:
    """The tree. A tenant gets its own queues, those it uses, and their ancestors' limits."""
    return await queries.queues(
        queue=queue,
        namespace=namespace,
        search=search,
        fullest_in=resource if sort == "fullness" else None,
        offset=offset,
        limit=limit,
    )


@router.get("/pending")
async def pending(
    queries: WithQueries,
    queue: Queue = "",
    namespace: Namespace = "",
    search: Search = "",
    offset: Offset = 0,
    limit: Limit = 1000,
) -> PendingReport:
    """In the scheduler's order. A tenant gets its own PodGroups, at their true positions."""
    return await queries.pending(
        queue=queue, namespace=namespace, search=search, offset=offset, limit=limit
    )


@router.get("/why")
async def why(
    backend: WithBackend,
    queries: WithQueries,
    podgroup: Annotated[
        str,
        Query(
            min_length=1,
            max_length=253,
            pattern=PRINTABLE,
            description="Or its Job, or one of its pods.",
        ),
    ],
    namespace: Namespace = "",
) -> WhyReport:
    """Why a PodGroup waits. `namespace` is needed only if the name is ambiguous."""
    try:
        report = await queries.why(podgroup, namespace)
    except NotFoundError:
        # A pod that is evicted disappears, and a bare pod takes its PodGroup with it.
        run = await last_run(backend, queries.scopes, namespace, podgroup) if namespace else None
        if run and run.ended:
            raise NotFoundError(f'the pod "{podgroup}" is not waiting: {run.summary}') from None
        raise
    namespace, group = report.podgroup.namespace, (report.cluster, report.podgroup.name)
    stopped = await stopped_in_groups(backend, queries.scopes, namespace, [group])
    return report.model_copy(update={"stopped": stopped})
