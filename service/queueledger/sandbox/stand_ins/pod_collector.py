"""A stand-in for Kubernetes' pod garbage collector, which removes the pods of deleted Nodes."""

from queueledger.kube.client import Cluster, Object
from queueledger.kube.informer import Informer, key_of
from queueledger.kube.resources import NODES, PODS
from queueledger.sandbox.stand_ins.base import StandIn

QUARANTINE_SECONDS = 40
"""As in Kubernetes, a Node that is back within this time keeps its pods."""

_ORPHANED = {
    "type": "DisruptionTarget",
    "status": "True",
    "reason": "DeletionByPodGC",
    "message": "PodGC: node no longer exists",
}


class StandInPodCollector(StandIn):
    """Unlike the real one, it leaves alone the pods of a Node that it has never seen."""

    def __init__(self, cluster: Cluster, *, namespace: str = "") -> None:
        super().__init__(cluster, namespace=namespace)
        self._nodes = self._watch(Informer(cluster, NODES), self._changed)

    def _changed(self, node: Object) -> None:
        if self._nodes.get(name := node["metadata"]["name"]) is None:
            self._later(QUARANTINE_SECONDS, self._collect, name)

    async def _collect(self, node: str) -> None:
        if self._nodes.get(node):
            return
        bound = f"spec.nodeName={node}"
        for pod in await self._cluster.list(PODS, self._namespace, fieldSelector=bound):
            if pod["status"]["phase"] not in ("Succeeded", "Failed"):
                await self._patch_pod(key_of(pod), {"phase": "Failed", "conditions": [_ORPHANED]})
            await self._delete(PODS, pod, gracePeriodSeconds=0)
