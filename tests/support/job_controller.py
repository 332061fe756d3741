"""A stand-in for Volcano's job controller, with the policy that restarts a Job for a lost pod."""

from queueledger.kube.informer import Informer, key_of
from queueledger.kube.resources import JOBS, POD_GROUPS, PODS
from queueledger.sandbox.stand_ins import GROUP_NAME
from queueledger.sandbox.stand_ins.base import StandIn
from tests.support.objects import owned_by
from tests.support.queues import group_of

JOB_NAME = "volcano.sh/job-name"
RESTART_ON_EVICTION = [{"event": "PodEvicted", "action": "RestartJob"}]


class StandInJobController(StandIn):
    """As in Volcano, a restart deletes the PodGroup, and no pod is made without an admitted one."""

    def __init__(self, cluster):
        super().__init__(cluster)
        self._jobs = self._watch(Informer(cluster, JOBS), self._changed)
        for kind in (POD_GROUPS, PODS):
            self._watch(Informer(cluster, kind), self._changed)
        self._started = set()

    def _changed(self, obj):
        metadata = obj["metadata"]
        for owner in metadata.get("ownerReferences", [metadata]):
            self._soon(self._sync, (key_of(obj)[0], owner["name"]))

    async def _sync(self, key):
        if (job := self._jobs.objects.get(key)) is None:
            return
        namespace, name = key
        (task,) = job["spec"]["tasks"]
        uid, wanted = job["metadata"]["uid"], group_of(job)
        group = await self._cluster.get(POD_GROUPS, wanted["metadata"]["name"], namespace)
        pods = await self._cluster.list(PODS, namespace, labelSelector=f"{JOB_NAME}={name}")
        if uid in self._started:
            if len(pods) < task["replicas"] and job["spec"].get("policies") == RESTART_ON_EVICTION:
                for each in pods:
                    await self._delete(PODS, each, gracePeriodSeconds=0)
                await self._delete(POD_GROUPS, group)
                self._started.remove(uid)
        elif group is None:
            wanted["spec"]["minMember"] = task["replicas"]
            await self._cluster.create(POD_GROUPS, wanted)
        elif group.get("status", {}).get("phase", "Pending") != "Pending":
            for index in range(len(pods), task["replicas"]):
                metadata = {
                    "namespace": namespace,
                    "name": f"{name}-{task['name']}-{index}",
                    "labels": {JOB_NAME: name},
                    "annotations": {GROUP_NAME: group["metadata"]["name"]},
                    **owned_by(job),
                }
                await self._cluster.create(PODS, {**task["template"], "metadata": metadata})
            self._started.add(uid)
