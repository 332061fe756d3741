"""A process's connection to the cluster, with its health: the parts "watches" and "permissions"."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from queueledger.kube.cache import ClusterCache
from queueledger.kube.client import Cluster
from queueledger.settings import Settings
from queueledger.supervision import Supervisor
from queueledger.telemetry.metrics import WORKING


@asynccontextmanager
async def open_cluster(settings: Settings, supervisor: Supervisor) -> AsyncIterator[ClusterCache]:
    def readings() -> list[tuple[int, dict[str, str]]]:
        return [(int(works), {"part": name}) for name, works in supervisor.working().items()]

    async with AsyncExitStack() as held:
        cluster = await held.enter_async_context(Cluster.chosen_by(settings))
        supervisor.checks["permissions"] = cluster.is_permitted
        held.enter_context(supervisor.part("watches")).working()
        held.enter_context(WORKING.showing(readings))
        yield await held.enter_async_context(ClusterCache.open(cluster, settings))
