"""A stand-in for the kubelet, which updates pods' status but runs no containers."""

import time
from datetime import datetime

from queueledger.domain.instants import Instant, instant_of, instant_text
from queueledger.kube.client import Cluster, Object
from queueledger.kube.informer import Informer, ObjectKey, key_of
from queueledger.kube.resources import PODS
from queueledger.sandbox.stand_ins.base import StandIn
from queueledger.sandbox.stand_ins.garbage_collector import StandInGarbageCollector
from queueledger.sandbox.stand_ins.pod_collector import StandInPodCollector

RUN_SECONDS = "sandbox.queueledger.io/run-seconds"
"""A pod's annotation: how long it runs. Without it the pod runs until it is deleted."""
EXIT_CODE = "sandbox.queueledger.io/exit-code"
"""A pod's annotation: how it ends. The default is 0, which is success."""

_TERMINATED_BY_SIGTERM = 143


class StandInKubelet(StandIn):
    """Runs, finishes and removes the pods of every Node, and runs both garbage collectors."""

    def __init__(self, cluster: Cluster, *, namespace: str = "") -> None:
        super().__init__(cluster, namespace=namespace)
        bound = Informer(cluster, PODS, namespace=namespace, field_selector="spec.nodeName!=")
        self._pods = self._watch(bound, lambda pod: self._soon(self._advance, key_of(pod)))
        self._parts = [
            StandInGarbageCollector(cluster, namespace=namespace),
            StandInPodCollector(cluster, namespace=namespace),
        ]

    async def _advance(self, key: ObjectKey) -> None:
        if (pod := self._pods.objects.get(key)) is None:
            return
        metadata, phase, now = pod["metadata"], pod["status"]["phase"], time.time()
        annotations = metadata.get("annotations", {})
        if "deletionTimestamp" in metadata:
            if phase == "Running":
                await self._report(pod, ended_status(pod, int(now), _TERMINATED_BY_SIGTERM))
            elif metadata.get("deletionGracePeriodSeconds"):
                await self._delete(PODS, pod, gracePeriodSeconds=0)
        elif phase == "Pending":
            await self._report(pod, running_status(pod, int(now)))
        elif phase == "Running" and RUN_SECONDS in annotations:
            started = instant_of(datetime.fromisoformat(_start_time(pod)))
            end = started + int(annotations[RUN_SECONDS])
            if end > now:
                self._later(end - now, self._advance, key)
            else:
                await self._report(pod, ended_status(pod, end, int(annotations.get(EXIT_CODE, 0))))

    async def _report(self, pod: Object, status: Object) -> None:
        body = {**pod, "status": pod["status"] | status}
        self._pods.remember(await self._cluster.replace(PODS, body, "status"))


def _start_time(pod: Object) -> str:
    return str(pod["status"].get("startTime") or pod["metadata"]["creationTimestamp"])


def running_status(pod: Object, now: Instant) -> Object:
    at = instant_text(now)
    conditions = {
        kind: {"type": kind, "status": "True", "lastTransitionTime": at}
        for kind in ("PodScheduled", "Initialized", "ContainersReady", "Ready")
    }
    # A binding has already set PodScheduled, at its own time.
    conditions |= {
        c["type"]: c for c in pod["status"].get("conditions", []) if c["status"] == "True"
    }
    return {
        "phase": "Running",
        "startTime": at,
        "conditions": list(conditions.values()),
        "containerStatuses": _containers(pod, {"running": {"startedAt": at}}),
    }


def ended_status(pod: Object, end: Instant, exit_code: int) -> Object:
    at = instant_text(end)
    terminated = {
        "startedAt": _start_time(pod),
        "finishedAt": at,
        "exitCode": exit_code,
        "reason": "Error" if exit_code else "Completed",
    }
    # As a real kubelet's does, this overwrites Volcano's note of why it evicted the pod.
    reason = "PodFailed" if exit_code else "PodCompleted"
    unready = {"status": "False", "lastTransitionTime": at, "reason": reason, "message": ""}
    return {
        "phase": "Failed" if exit_code else "Succeeded",
        "conditions": [
            condition | unready if condition["type"].endswith("Ready") else condition
            for condition in pod["status"].get("conditions", [])
        ],
        "containerStatuses": _containers(pod, {"terminated": terminated}),
    }


def _containers(pod: Object, state: Object) -> list[Object]:
    running = "running" in state
    common = {"imageID": "", "restartCount": 0, "ready": running, "started": running}
    return [
        {"name": container["name"], "image": container["image"], "state": state, **common}
        for container in pod["spec"]["containers"]
    ]
