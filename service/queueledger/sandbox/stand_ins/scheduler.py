"""A stand-in for Volcano's scheduler."""

import asyncio
from dataclasses import replace

from queueledger.domain.errors import InputError
from queueledger.domain.quantities import Resources, parse_resources, quantity_texts
from queueledger.domain.scheduling.config import DEFAULT_CONFIG, SchedulerConfig
from queueledger.kube.client import JSON_PATCH, Cluster, Object
from queueledger.kube.informer import Informer
from queueledger.kube.resources import (
    CONFIG_MAPS,
    NODES,
    POD_GROUPS,
    PODS,
    PRIORITY_CLASSES,
    QUEUES,
)
from queueledger.sandbox.initial_objects import SCHEDULER_CONFIG_MAP, VOLCANO_NAMESPACE
from queueledger.sandbox.stand_ins.base import StandIn
from queueledger.sandbox.stand_ins.queues import StandInQueueController
from queueledger.sandbox.stand_ins.scheduling_cycle import Cycle, Pod, pod_of

_PAUSE_S = 0.1
_RECLAIMED = [
    {
        "type": "Ready",
        "status": "False",
        "reason": "Evict",
        "message": "Pod is evicted, because of reclaim",
    },
    {
        "type": "DisruptionTarget",
        "status": "True",
        "reason": "PreemptionByScheduler",
        "message": "volcano: preempting to accommodate a higher priority pod",
    },
]


class StandInScheduler(StandIn):
    """Admits PodGroups, and binds and evicts pods, as the scheduler's ConfigMap says.

    It runs a `StandInQueueController` too. With a `namespace` it sees only the workloads there,
    and so does not write what Queues have allocated.
    """

    def __init__(self, cluster: Cluster, *, namespace: str = "") -> None:
        super().__init__(cluster, namespace=namespace)
        self._queues = self._watch(Informer(cluster, QUEUES), self._changed)
        self._nodes = self._watch(Informer(cluster, NODES), self._changed)
        self._groups = self._watch(
            Informer(cluster, POD_GROUPS, namespace=namespace), self._changed
        )
        self._pods = self._watch(
            Informer(cluster, PODS, namespace=namespace, trim=_trimmed), self._changed
        )
        self._watch(Informer(cluster, CONFIG_MAPS, namespace=VOLCANO_NAMESPACE), self._configure)
        self._classes = self._watch(Informer(cluster, PRIORITY_CLASSES), self._changed)
        self._config = DEFAULT_CONFIG
        self._evicted: set[str] = set()
        self._parts = [StandInQueueController(cluster)]
        self._assumed: dict[str, str] = {}
        """Pod UID to Node, for bindings that the watch has not shown yet."""

    def _changed(self, _: Object) -> None:
        self._soon(self._cycle)

    def _configure(self, config_map: Object) -> None:
        """Like Volcano, keep the last configuration while the new one cannot be read."""
        if config_map["metadata"]["name"] == SCHEDULER_CONFIG_MAP:
            self._config = SchedulerConfig.of_config_map(config_map) or self._config
            self._soon(self._cycle)

    async def _cycle(self) -> None:
        pods: list[Pod] = [obj["pod"] for obj in self._pods.objects.values() if obj["pod"]]
        unbound = {pod.uid for pod in pods if not pod.node}
        self._assumed = {uid: node for uid, node in self._assumed.items() if uid in unbound}
        pods = [
            replace(p, node=self._assumed[p.uid]) if p.uid in self._assumed else p for p in pods
        ]
        self._evicted &= {pod.uid for pod in pods}
        plan = Cycle(
            self._queues.objects.values(),
            self._nodes.objects.values(),
            [replace(pod, deleted=True) if pod.uid in self._evicted else pod for pod in pods],
            self._config,
            list(self._classes.objects.values()),
        ).plan(self._groups.objects.values())
        for group, status in plan.statuses:
            self._groups.remember(
                await self._cluster.replace(POD_GROUPS, group | {"status": status})
            )
        for pod, node in plan.bindings:
            await self._bind(pod, node)
        for pod in plan.evictions:
            await self._evict(pod)
        if not self._namespace:
            for name, allocated in plan.allocated.items():
                await self._report(name, allocated)
        await asyncio.sleep(_PAUSE_S)  # A burst of changes then costs one cycle.

    async def _bind(self, pod: Pod, node: str) -> None:
        namespace, name = pod.key
        binding = {"metadata": {"name": name, "uid": pod.uid}, "target": {"name": node}}
        await self._cluster.request("POST", PODS.path(namespace, name, "binding"), binding)
        self._assumed[pod.uid] = node

    async def _evict(self, pod: Pod) -> None:
        namespace, name = pod.key
        await self._patch_pod(pod.key, {"conditions": _RECLAIMED})
        await self._cluster.delete(PODS, name, namespace, preconditions={"uid": pod.uid})
        self._evicted.add(pod.uid)

    async def _report(self, name: str, allocated: Resources) -> None:
        status = (self._queues.get(name) or {}).get("status")
        if status is not None and parse_resources(status.get("allocated"), name) != allocated:
            patch = [{"op": "add", "path": "/status/allocated", "value": quantity_texts(allocated)}]
            written = await self._cluster.patch(
                QUEUES, name, patch, subresource="status", content_type=JSON_PATCH
            )
            self._queues.remember(written)


def _trimmed(pod: Object) -> Object:
    try:
        parsed = pod_of(pod)
    except InputError:  # The request is larger than any Node, so the workload stays pending.
        parsed = None
    return {"metadata": pod["metadata"], "pod": parsed}
