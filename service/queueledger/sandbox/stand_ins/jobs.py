"""A stand-in for Volcano's job controller. Its PodGroups and pods are named as v1.15 names them."""

from collections.abc import Iterator

from queueledger.domain.quantities import parse_resources, quantity_texts, total
from queueledger.domain.scheduling.state import GROUP_NAME
from queueledger.kube.client import Cluster, Object
from queueledger.kube.informer import Informer, ObjectKey, key_of
from queueledger.kube.resources import JOBS, POD_GROUPS, PODS
from queueledger.sandbox.stand_ins.base import StandIn

JOB_NAME = "volcano.sh/job-name"
RESTART_ON_EVICTION = [{"event": "PodEvicted", "action": "RestartJob"}]

_ENDED = ("Succeeded", "Failed")


class StandInJobController(StandIn):
    """As in Volcano, no pod is made without an admitted PodGroup, and a lost pod is replaced.

    A Job loses its PodGroup when it ends or restarts.
    """

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._jobs = self._watch(Informer(cluster, JOBS), self._changed)
        self._pods = self._watch(Informer(cluster, PODS), self._changed)
        self._watch(Informer(cluster, POD_GROUPS, metadata_only=True), self._changed)
        self._started: set[ObjectKey] = set()

    def _changed(self, obj: Object) -> None:
        metadata = obj["metadata"]
        for owner in metadata.get("ownerReferences", [metadata]):
            self._soon(self._sync, (metadata["namespace"], owner["name"]))

    async def _sync(self, key: ObjectKey) -> None:
        job = self._jobs.objects.get(key)
        if job is None or _phase_of(job) in ("Completed", "Failed"):
            self._started.discard(key)
            return
        wanted = list(pods_of(job))
        cached = [self._pods.objects.get(key_of(pod)) for pod in wanted]
        phases = {pod and pod["status"]["phase"] for pod in cached}
        if None in phases:
            await self._add_missing(job, wanted)
        elif phases.issubset(_ENDED):
            await self._cluster.delete(POD_GROUPS, _group_name(job), key[0])
            await self._report(job, "Failed" if "Failed" in phases else "Completed")
        elif "Running" in phases and _phase_of(job) != "Running":
            await self._report(job, "Running")

    async def _add_missing(self, job: Object, wanted: list[Object]) -> None:
        """It asks the server, since the watches of different kinds are not in step."""
        namespace, name = key = key_of(job)
        group = await self._cluster.get(POD_GROUPS, _group_name(job), namespace)
        pods = await self._cluster.list(PODS, namespace, labelSelector=f"{JOB_NAME}={name}")
        if len(pods) >= len(wanted) or await self._cluster.get(JOBS, name, namespace) is None:
            return
        if group is None:
            await self._cluster.create(POD_GROUPS, pod_group_of(job))
        elif key in self._started and job["spec"].get("policies") == RESTART_ON_EVICTION:
            for pod in pods:
                await self._delete(PODS, pod, gracePeriodSeconds=0)
            await self._delete(POD_GROUPS, group)
            self._started.remove(key)
        elif group.get("status", {}).get("phase", "Pending") != "Pending":
            present = set(map(key_of, pods))
            for pod in wanted:
                if key_of(pod) not in present:
                    await self._cluster.create(PODS, pod)
            self._started.add(key)

    async def _report(self, job: Object, phase: str) -> None:
        changed = job | {"status": {"state": {"phase": phase}}}
        self._jobs.remember(await self._cluster.replace(JOBS, changed, "status"))


def pod_group_of(job: Object) -> Object:
    pods, spec = list(pods_of(job)), job["spec"]
    least = spec.get("minAvailable", len(pods))
    requests = total(
        parse_resources(container.get("resources", {}).get("requests"), "requests")
        for pod in pods[:least]
        for container in pod["spec"]["containers"]
    )
    inherited = {key: job["metadata"].get(key, {}) for key in ("labels", "annotations")}
    return {
        "metadata": {**_owned_by(job), "name": _group_name(job), **inherited},
        "spec": {
            "minMember": least,
            "minResources": quantity_texts(requests),
            **{key: spec[key] for key in ("queue", "priorityClassName") if key in spec},
        },
    }


def pods_of(job: Object) -> Iterator[Object]:
    name, spec = job["metadata"]["name"], job["spec"]
    inherited = {key: spec[key] for key in ("schedulerName", "priorityClassName") if key in spec}
    for task in spec["tasks"]:
        template = task["template"]
        own = template.get("metadata", {})
        # The real controller recognises a Job's pods by these.
        marks = {GROUP_NAME: _group_name(job), JOB_NAME: name}
        marks |= {"volcano.sh/task-spec": task["name"], "volcano.sh/job-version": "0"}
        for index in range(task.get("replicas", 0)):
            metadata = {
                **_owned_by(job),
                "name": f"{name}-{task['name']}-{index}",
                "labels": own.get("labels", {}) | {JOB_NAME: name},
                "annotations": own.get("annotations", {}) | marks,
            }
            yield {
                "metadata": metadata,
                "spec": {"schedulerName": "volcano"} | inherited | template["spec"],
            }


def _phase_of(job: Object) -> str:
    return str(job.get("status", {}).get("state", {}).get("phase", ""))


def _group_name(job: Object) -> str:
    return f"{job['metadata']['name']}-{job['metadata']['uid']}"


def _owned_by(job: Object) -> Object:
    metadata = job["metadata"]
    owner = {"apiVersion": JOBS.api_version, "kind": JOBS.kind, "controller": True}
    owner |= {key: metadata[key] for key in ("name", "uid")}
    return {"namespace": metadata["namespace"], "ownerReferences": [owner]}
