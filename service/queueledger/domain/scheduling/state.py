"""What the scheduler sees of a cluster: Queues, Nodes, PodGroups and pods."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from queueledger.domain.errors import InputError
from queueledger.domain.quantities import Resources, parse_resources, total
from queueledger.domain.queues.converters import Json
from queueledger.domain.queues.model import ClusterQueue
from queueledger.domain.queues.references import DEFAULT_QUEUE
from queueledger.domain.scheduling.config import SchedulerConfig

GROUP_NAME = "scheduling.k8s.io/group-name"
"""A pod's annotation: its PodGroup."""
PODS = "pods"
"""Every pod requests one. Nodes limit it, but queues do not."""

Key = tuple[str, str]

_PREEMPTABLE = "volcano.sh/preemptable"
_FINISHED = ("Succeeded", "Failed")
_CRITICAL = ("system-cluster-critical", "system-node-critical")


def allocatable_of(node: Json) -> Resources:
    try:
        return parse_resources(node.get("status", {}).get("allocatable"), "status.allocatable")
    except InputError:  # An absurd amount on one Node must not hide the others.
        return {}


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    allocatable: Resources
    labels: Mapping[str, str] = field(default_factory=dict)
    schedulable: bool = True

    @classmethod
    def of(cls, node: Json) -> Self:
        metadata = node["metadata"]
        return cls(
            metadata["name"],
            allocatable_of(node),
            metadata.get("labels") or {},
            not node.get("spec", {}).get("unschedulable"),
        )


@dataclass(frozen=True, slots=True)
class Pod:
    key: Key
    uid: str
    group: str
    request: Resources
    node: str
    selector: Mapping[str, str]
    phase: str
    deleted: bool
    preemptable: bool = True
    critical: bool = False
    """Whether the conformance plugin protects it."""

    @classmethod
    def of(cls, pod: Json, request: Resources) -> Self:
        metadata, spec = pod["metadata"], pod["spec"]
        annotations = metadata.get("annotations") or {}
        preemptable = {**(metadata.get("labels") or {}), **annotations}.get(_PREEMPTABLE, "true")
        return cls(
            (metadata["namespace"], metadata["name"]),
            metadata["uid"],
            annotations.get(GROUP_NAME, ""),
            request,
            spec.get("nodeName", ""),
            spec.get("nodeSelector") or {},
            pod["status"]["phase"],
            "deletionTimestamp" in metadata,
            preemptable.lower() in ("true", "t", "1"),
            spec.get("priorityClassName") in _CRITICAL or metadata["namespace"] == "kube-system",
        )

    @property
    def finished(self) -> bool:
        return self.phase in _FINISHED

    @property
    def holds(self) -> bool:
        """Whether it takes room on a Node. Once it is deleted, its queue no longer counts that."""
        return bool(self.node) and not self.finished

    @property
    def waits(self) -> bool:
        return not (self.node or self.deleted or self.finished)


@dataclass(frozen=True, slots=True)
class Group:
    key: Key
    queue: str
    min_member: int = 1
    min_resources: Resources = field(default_factory=dict)
    phase: str = "Pending"
    created: str = ""
    priority: int = 0
    job: str = ""
    """The name of its controller, or else its own."""

    @classmethod
    def of(cls, group: Json, priorities: Mapping[str, int]) -> Self:
        metadata, spec = group["metadata"], group.get("spec") or {}
        owners = (each for each in metadata.get("ownerReferences", ()) if each.get("controller"))
        return cls(
            (metadata["namespace"], metadata["name"]),
            spec.get("queue") or DEFAULT_QUEUE,
            spec.get("minMember", 0),
            parse_resources(spec.get("minResources"), "spec.minResources"),
            group.get("status", {}).get("phase") or "Pending",
            metadata["creationTimestamp"],
            priorities.get(spec.get("priorityClassName", ""), priorities.get("", 0)),
            next(owners, metadata)["name"],
        )


def priorities_of(classes: Sequence[Json]) -> dict[str, int]:
    """By the name of the PriorityClass. The default is under the empty name."""
    default = {"": next((each["value"] for each in classes if each.get("globalDefault")), 0)}
    return {each["metadata"]["name"]: each["value"] for each in classes} | default


@dataclass(frozen=True)
class ClusterState:
    config: SchedulerConfig
    queues: Mapping[str, ClusterQueue]
    """Mirrors too."""
    nodes: Sequence[Node] = ()
    groups: Sequence[Group] = ()
    pods: Sequence[Pod] = ()

    @cached_property
    def size(self) -> Resources:
        return total(node.allocatable for node in self.nodes)
