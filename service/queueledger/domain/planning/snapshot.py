"""A cluster as `plan` and `doctor` read it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from queueledger.domain.queues.converters import Json, cluster_queue_of
from queueledger.domain.queues.mirrors import Mirror, mirror_of
from queueledger.domain.queues.model import ROOT, ClusterQueue
from queueledger.domain.queues.tree import HasParent, QueueTree, tree_of
from queueledger.domain.scheduling.config import DEFAULT_CONFIG, SchedulerConfig
from queueledger.domain.scheduling.state import ClusterState, Group, Node, Pod

PLANNED = "queueledger.io/planned"
"""The annotation of the parents that `plan` makes, and so may resize. Its values follow."""
CLUSTER_PARENT, SHARE_PARENT = "cluster", "share"


@dataclass(frozen=True)
class Snapshot:
    config_map: Json
    queue_objects: Mapping[str, Json]
    nodes: Sequence[Node] = ()
    groups: Sequence[Group] = ()
    pods: Sequence[Pod] = ()
    namespace_queues: Sequence[Json] = ()
    users: Mapping[str, set[str]] = field(default_factory=dict)
    """By Queue, the namespaces whose PodGroups, Jobs or CronJobs name it."""
    version: tuple[int, ...] = ()
    """Volcano's, if the scheduler's image tells."""
    prices_reserved: bool = False
    max_depth: int = 5
    max_queues: int = 100

    @property
    def has_reclaim_level(self) -> bool:
        return not self.version or self.version >= (1, 15)

    @cached_property
    def state(self) -> ClusterState:
        config = SchedulerConfig.of_config_map(self.config_map) or DEFAULT_CONFIG
        config = replace(config, has_reclaim_level=self.has_reclaim_level)
        queues = {
            name: cluster_queue_of(each)
            for name, each in self.queue_objects.items()
            if name != ROOT
        }
        return ClusterState(config, queues, self.nodes, self.groups, self.pods)

    @cached_property
    def tree(self) -> QueueTree[HasParent]:
        return tree_of(self.state.queues)

    @cached_property
    def mirrors(self) -> dict[str, Mirror]:
        return {
            each.name: each for each in filter(None, map(mirror_of, self.queue_objects.values()))
        }

    @cached_property
    def cluster_queues(self) -> dict[str, ClusterQueue]:
        """The administrators' Queues, without the root."""
        return {name: each for name, each in self.state.queues.items() if name not in self.mirrors}

    def planned_as(self, queue: str) -> str:
        annotations = self.queue_objects.get(queue, {}).get("metadata", {}).get("annotations", {})
        return str(annotations.get(PLANNED, ""))

    def shown(self, queue: str) -> str:
        """A mirror goes by the name of its NamespaceQueue."""
        mirror = self.mirrors.get(queue)
        return f"{mirror.namespace}/{mirror.owner}" if mirror else queue

    def with_queues(self, objects: Mapping[str, Json]) -> Snapshot:
        return replace(self, queue_objects={**self.queue_objects, **objects})
