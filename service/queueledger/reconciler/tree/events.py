"""Kubernetes Events on a NamespaceQueue's transitions. They never hold up a grant."""

import asyncio
import logging
from contextlib import suppress

from queueledger.domain.conditions import condition_of
from queueledger.domain.queues.model import ConditionReason
from queueledger.kube.client import CLUSTER_ERRORS, Cluster, Object
from queueledger.kube.events import event_about
from queueledger.kube.resources import EVENTS, NAMESPACE_QUEUES
from queueledger.reconciler.tree.conditions import LIMITS_ENFORCED

logger = logging.getLogger(__name__)

_BACKLOG = 10_000
_NORMAL = (ConditionReason.READY, ConditionReason.CLOSING, ConditionReason.CLOSED)


class EventRecorder:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._backlog: asyncio.Queue[Object] = asyncio.Queue(_BACKLOG)

    def transitions(self, queue: Object, status: Object, now: str) -> None:
        """Announce how `status` differs from the one that `queue` had."""
        before, ready = queue["status"], condition_of(status, "Ready")
        if ready["reason"] != condition_of(before, "Ready").get("reason"):
            kind = "Normal" if ready["reason"] in _NORMAL else "Warning"
            self._add(queue, kind, ready["reason"], ready["message"], now)
        was, limits = (condition_of(each, LIMITS_ENFORCED) for each in (before, status))
        if limits and limits["reason"] != was.get("reason", ConditionReason.ENFORCED):
            kind = "Normal" if limits["status"] == "True" else "Warning"
            self._add(queue, kind, limits["reason"], limits["message"], now)
        if before.get("state", status["state"]) != status["state"]:
            message = f"{before['state']} -> {status['state']}"
            self._add(queue, "Normal", "LifecycleStateChanged", message, now)

    async def run(self) -> None:
        while True:
            event = await self._backlog.get()
            try:
                await self._cluster.create(EVENTS, event)
            except CLUSTER_ERRORS as error:
                # Routine in a namespace that is being deleted.
                logger.debug("an Event was not recorded: %r", error)

    def _add(self, queue: Object, kind: str, reason: str, message: str, now: str) -> None:
        metadata = queue["metadata"]
        event = {
            "metadata": {
                "generateName": f"{metadata['name'].split('.')[0][:40]}-",
                "namespace": metadata["namespace"],
            },
            **event_about(NAMESPACE_QUEUES, queue, kind, reason, message, now),
        }
        with suppress(asyncio.QueueFull):
            self._backlog.put_nowait(event)
