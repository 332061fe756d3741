"""Reads what the ledger does not record of a pod that waits."""

import asyncio
import logging

from queueledger.domain.queues.waiting_reasons import WaitingPod
from queueledger.kube.client import CLUSTER_ERRORS, Cluster
from queueledger.kube.resources import PODS

logger = logging.getLogger(__name__)

_SECONDS = 5


async def read_waiting_pod(cluster: Cluster, namespace: str, name: str) -> WaitingPod | None:
    """None if it is gone, bound or unreadable. The rest of the answer is worth giving anyway."""
    try:
        async with asyncio.timeout(_SECONDS):
            pod = await cluster.get(PODS, name, namespace)
    except CLUSTER_ERRORS as error:
        logger.warning("reading pod %s/%s failed: %r", namespace, name, error)
        return None
    if pod is None or pod["spec"].get("nodeName"):
        return None
    conditions = pod["status"].get("conditions", ())
    return WaitingPod(
        name,
        [gate["name"] for gate in pod["spec"].get("schedulingGates", ())],
        next((each.get("message", "") for each in conditions if each["type"] == "PodScheduled"), ""),
    )
