"""The little that only the cluster knows: PriorityClasses and the scheduler's configuration."""

from dataclasses import dataclass, field

from queueledger.domain.queues.pending_order import Priorities
from queueledger.domain.queues.volcano_support import enables_hierarchy
from queueledger.kube.client import Cluster
from queueledger.kube.resources import CONFIG_MAPS, Resource

PRIORITY_CLASSES = Resource("scheduling.k8s.io/v1", "PriorityClass", "priorityclasses")


@dataclass(frozen=True)
class Scheduling:
    priorities: Priorities = field(default_factory=Priorities)
    hierarchical: bool = True


async def read_scheduling(cluster: Cluster, namespace: str, name: str) -> Scheduling:
    """Without the scheduler's ConfigMap, parents' limits are taken to bind."""
    config = await cluster.get(CONFIG_MAPS, name, namespace)
    classes = await cluster.list(PRIORITY_CLASSES)
    return Scheduling(
        Priorities(
            {each["metadata"]["name"]: each["value"] for each in classes},
            next((each["value"] for each in classes if each.get("globalDefault")), 0),
        ),
        config is None or any(map(enables_hierarchy, config.get("data", {}).values())),
    )
