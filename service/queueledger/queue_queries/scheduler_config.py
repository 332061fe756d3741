"""What the ledger does not record: PriorityClasses and the scheduler's configuration."""

import asyncio
from dataclasses import dataclass, field

from cachetools import TTLCache

from queueledger.domain.queues.pending_order import Priorities
from queueledger.domain.queues.scheduler_plugins import SchedulerPlugins
from queueledger.domain.scheduling.config import DEFAULT_CONFIG, SchedulerConfig
from queueledger.kube.client import Cluster
from queueledger.kube.resources import CONFIG_MAPS, Resource

PRIORITY_CLASSES = Resource("scheduling.k8s.io/v1", "PriorityClass", "priorityclasses")
CACHE_SECONDS = 2


@dataclass(frozen=True)
class Scheduling:
    priorities: Priorities = field(default_factory=Priorities)
    plugins: SchedulerPlugins = field(default_factory=SchedulerPlugins)


class SchedulingCache:
    """Lets a burst of queries share one read. The API role may not watch these objects."""

    def __init__(self) -> None:
        self._cached: TTLCache[tuple[str, str], Scheduling] = TTLCache(1, CACHE_SECONDS)
        self._lock = asyncio.Lock()

    async def get(self, cluster: Cluster, config_map: tuple[str, str]) -> Scheduling:
        async with self._lock:
            if (found := self._cached.get(config_map)) is None:
                found = self._cached[config_map] = await _read(cluster, *config_map)
            return found


async def _read(cluster: Cluster, namespace: str, name: str) -> Scheduling:
    """If the scheduler's ConfigMap is missing, assume that it enforces parents' limits."""
    config = await cluster.get(CONFIG_MAPS, name, namespace)
    classes = await cluster.list(PRIORITY_CLASSES)
    return Scheduling(
        Priorities(
            {each["metadata"]["name"]: each["value"] for each in classes},
            next((each["value"] for each in classes if each.get("globalDefault")), 0),
        ),
        SchedulerPlugins.of(SchedulerConfig.of_config_map(config) or DEFAULT_CONFIG)
        if config
        else SchedulerPlugins(),
    )
