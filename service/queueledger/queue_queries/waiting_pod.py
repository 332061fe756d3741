"""Reads what the ledger does not record of a pod that waits."""

import asyncio
import logging

from queueledger.domain.queues.waiting_reasons import WaitingPod
from queueledger.kube.client import CLUSTER_ERRORS, Cluster
from queueledger.kube.resources import NODES, PODS

logger = logging.getLogger(__name__)

_SECONDS = 5


async def read_waiting_pod(cluster: Cluster, namespace: str, name: str) -> WaitingPod | None:
    """None if it is gone, bound or unreadable. The rest of the answer is worth giving anyway."""
    try:
        async with asyncio.timeout(_SECONDS):
            pod = await cluster.get(PODS, name, namespace)
            if pod is None or pod["spec"].get("nodeName"):
                return None
            selector = await _unmatched(cluster, pod["spec"].get("nodeSelector", {}))
    except CLUSTER_ERRORS as error:
        logger.warning("reading pod %s/%s failed: %r", namespace, name, error)
        return None
    said = {each["type"]: each.get("message", "") for each in pod["status"].get("conditions", ())}
    gates = [gate["name"] for gate in pod["spec"].get("schedulingGates", ())]
    return WaitingPod(name, gates, said.get("PodScheduled", ""), selector)


async def _unmatched(cluster: Cluster, labels: dict[str, str]) -> str:
    if selector := ",".join(f"{key}={value}" for key, value in labels.items()):
        params = {"labelSelector": selector, "limit": "1"}
        if (await cluster.request("GET", NODES.path(), params=params))["items"]:
            return ""
    return selector
