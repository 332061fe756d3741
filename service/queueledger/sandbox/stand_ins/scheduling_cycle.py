"""One cycle of the stand-in scheduler, without I/O: first come, first fit, whole gangs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from queueledger.domain.errors import InputError
from queueledger.domain.quantities import (
    NANO,
    Resources,
    largest,
    parse_resources,
    remainder,
    total,
)
from queueledger.kube.client import Object
from queueledger.kube.informer import ObjectKey, key_of
from queueledger.kube.workloads import queue_of
from queueledger.sandbox.stand_ins.queues import state_of

GROUP_NAME = "scheduling.k8s.io/group-name"
"""A pod's annotation: its PodGroup."""

_FINISHED = ("Succeeded", "Failed")


@dataclass(frozen=True, slots=True)
class Pod:
    key: ObjectKey
    uid: str
    group: str
    request: Resources
    node: str
    selector: Mapping[str, str]
    phase: str
    deleted: bool

    @classmethod
    def of(cls, pod: Object) -> "Pod":
        metadata, spec = pod["metadata"], pod["spec"]
        requests = (
            parse_resources(container.get("resources", {}).get("requests"), "requests")
            for container in spec["containers"]
        )
        return cls(
            key_of(pod),
            metadata["uid"],
            metadata.get("annotations", {}).get(GROUP_NAME, ""),
            total([*requests, {"pods": NANO}]),
            spec.get("nodeName", ""),
            spec.get("nodeSelector", {}),
            pod["status"]["phase"],
            "deletionTimestamp" in metadata,
        )

    @property
    def holds(self) -> bool:
        return bool(self.node) and self.phase not in _FINISHED


@dataclass
class Plan:
    bindings: list[tuple[Pod, str]] = field(default_factory=list)
    statuses: list[tuple[Object, Object]] = field(default_factory=list)
    """Each PodGroup whose status must change, with the new status."""
    allocated: dict[str, Resources] = field(default_factory=dict)
    """What each Queue and its descendants hold."""


class Cycle:
    def __init__(
        self, queues: Iterable[Object], nodes: Iterable[Object], pods: Iterable[Pod]
    ) -> None:
        self._queues = {queue["metadata"]["name"]: queue for queue in queues}
        self._nodes = {node["metadata"]["name"]: node for node in nodes}
        self._members: defaultdict[ObjectKey, list[Pod]] = defaultdict(list)
        self._on_node: defaultdict[str, Resources] = defaultdict(dict)
        self._charged: defaultdict[str, Resources] = defaultdict(dict)
        for pod in pods:
            self._members[pod.key[0], pod.group].append(pod)
            if pod.holds:
                self._on_node[pod.node] = total([self._on_node[pod.node], pod.request])

    def plan(self, groups: Iterable[Object]) -> Plan:
        plan = Plan(allocated={name: {} for name in self._queues})
        groups = sorted(groups, key=lambda g: (g["metadata"]["creationTimestamp"], key_of(g)))
        # Count the admitted PodGroups before admitting new ones.
        for group in groups:
            held = self._held(group)
            for name in self._ancestry(group):
                plan.allocated[name] = total([plan.allocated[name], held])
            self._charge(group, largest([held, _reserved(group)]))
        for group in groups:
            status = group.get("status", {})
            phase = status.get("phase") or "Pending"
            if phase == "Pending" and self._is_open(group) and self._fits(group, _minimum(group)):
                self._charge(group, _minimum(group))
                phase = "Inqueue"
            elif phase != "Pending":
                plan.bindings += self._place(group)
                phase = self._progress(group)
            counts = Counter(pod.phase for pod in self._members[key_of(group)])
            wanted = status | {"phase": phase}
            wanted |= {kind.lower(): counts[kind] for kind in ("Running", *_FINISHED)}
            if wanted != status:
                plan.statuses.append((group, wanted))
        return plan

    def _ancestry(self, group: Object) -> list[str]:
        """The group's queue and its ancestors, as far as they exist."""
        names: list[str] = []
        name = queue_of(group)
        while name in self._queues and name not in names:
            names.append(name)
            name = self._queues[name].get("spec", {}).get("parent") or "root"
        return names

    def _is_open(self, group: Object) -> bool:
        return state_of(self._queues.get(queue_of(group), {})) == "Open"

    def _held(self, group: Object) -> Resources:
        return total(pod.request for pod in self._members[key_of(group)] if pod.holds)

    def _charge(self, group: Object, more: Resources) -> None:
        for name in self._ancestry(group):
            self._charged[name] = total([self._charged[name], more])

    def _fits(self, group: Object, more: Resources) -> bool:
        for name in self._ancestry(group):
            limits = parse_resources(self._queues[name].get("spec", {}).get("capability"), name)
            for resource, amount in more.items():
                # To Volcano a cpu or memory capability of 0 means no limit.
                if resource not in limits or (
                    resource in ("cpu", "memory") and not limits[resource]
                ):
                    continue
                if amount and self._charged[name].get(resource, 0) + amount > limits[resource]:
                    return False
        return True

    def _place(self, group: Object) -> list[tuple[Pod, str]]:
        """Choose Nodes for the waiting pods that fit, but only if that completes the gang."""
        members = self._members[key_of(group)]
        waiting = [pod for pod in members if not pod.node and not pod.deleted]
        if not waiting or not self._is_open(group):
            return []
        held, on_node = self._held(group), self._on_node.copy()
        charged = largest([held, _reserved(group)])
        placed = []
        for pod in waiting:
            if self._fits(group, remainder(total([held, pod.request]), charged)) and (
                node := self._node_for(pod, on_node)
            ):
                held, on_node[node] = (
                    total([held, pod.request]),
                    total([on_node[node], pod.request]),
                )
                placed.append((pod, node))
        if len(placed) + sum(bool(pod.node) for pod in members) < _gang_size(group):
            return []
        self._on_node = on_node
        self._charge(group, remainder(held, charged))
        return placed

    def _node_for(self, pod: Pod, on_node: Mapping[str, Resources]) -> str | None:
        for name, node in self._nodes.items():
            if pod.selector.items() <= node["metadata"].get("labels", {}).items():
                room = parse_resources(node["status"].get("allocatable"), name)
                if not remainder(total([on_node[name], pod.request]), room):
                    return str(name)
        return None

    def _progress(self, group: Object) -> str:
        bound = [pod for pod in self._members[key_of(group)] if pod.node]
        if len(bound) < _gang_size(group):
            # A Completed PodGroup stays Completed after its pods are deleted.
            return "Completed" if group["status"]["phase"] == "Completed" else "Inqueue"
        return "Running" if any(pod.holds for pod in bound) else "Completed"


def is_readable(group: Object) -> bool:
    """False for a group with a negative or absurd minimum, which is left alone."""
    try:
        _minimum(group)
    except InputError:
        return False
    return True


def _gang_size(group: Object) -> int:
    return int(group.get("spec", {}).get("minMember") or 1)


def _minimum(group: Object) -> Resources:
    return parse_resources(group.get("spec", {}).get("minResources"), "minResources")


def _reserved(group: Object) -> Resources:
    admitted = group.get("status", {}).get("phase") in ("Inqueue", "Running")
    return _minimum(group) if admitted else {}
