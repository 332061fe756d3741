"""One cycle of the stand-in scheduler: from Kubernetes objects to the writes that it makes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from queueledger.domain.errors import InputError
from queueledger.domain.quantities import NANO, Resources, parse_resources, remainder, total
from queueledger.domain.queues.converters import cluster_queue_of
from queueledger.domain.scheduling import cycle
from queueledger.domain.scheduling.config import SchedulerConfig
from queueledger.domain.scheduling.state import (
    PODS,
    ClusterState,
    Group,
    Node,
    Pod,
    priorities_of,
)
from queueledger.kube.client import Object
from queueledger.kube.informer import key_of
from queueledger.sandbox.initial_objects import SCHEDULER_CONFIG

__all__ = ["Cycle", "Plan", "Pod", "pod_of"]

_SANDBOX_CONFIG = SchedulerConfig.of_text(SCHEDULER_CONFIG)


def pod_of(pod: Object) -> Pod:
    requests = (
        parse_resources(container.get("resources", {}).get("requests"), "requests")
        for container in pod["spec"]["containers"]
    )
    return Pod.of(pod, total([*requests, {PODS: NANO}]))


@dataclass
class Plan:
    bindings: list[tuple[Pod, str]]
    evictions: list[Pod]
    statuses: list[tuple[Object, Object]]
    """Each PodGroup whose status must change, with the new status."""
    allocated: dict[str, Resources]
    """What each Queue and its descendants hold."""


@dataclass
class Cycle:
    queues: Iterable[Object]
    nodes: Iterable[Object]
    pods: Sequence[Pod]
    config: SchedulerConfig | None = None
    """By default, the sandbox's."""
    priority_classes: Sequence[Object] = ()

    def plan(self, groups: Iterable[Object]) -> Plan:
        objects = {key_of(group): group for group in groups}
        priorities, readable = priorities_of(self.priority_classes), []
        for group in objects.values():
            with suppress(InputError):  # A group with a negative or absurd minimum is left alone.
                readable.append(Group.of(group, priorities))
        config = self.config or _SANDBOX_CONFIG
        assert config
        queues = {each.name: each for each in map(cluster_queue_of, self.queues)}
        nodes = [Node.of(node) for node in self.nodes]
        session = cycle.Cycle(ClusterState(config, queues, nodes, readable, self.pods))
        allocated = {name: remainder(session.policy.allocated[name], {}) for name in queues}
        allocated["root"] = total(job.held for job in session.jobs.values())
        session.run()
        statuses = []
        for key, job in session.jobs.items():
            status, counts = objects[key].get("status", {}), Counter(pod.phase for pod in job.pods)
            wanted = status | {"phase": job.phase}
            wanted |= {kind.lower(): counts[kind] for kind in ("Running", "Succeeded", "Failed")}
            if wanted != status:
                statuses.append((objects[key], wanted))
        return Plan(session.bindings, [pod for pod, _ in session.evictions], statuses, allocated)
