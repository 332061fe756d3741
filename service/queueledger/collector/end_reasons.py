"""Reads why a pod ended from what Volcano, the kubelet and Kubernetes' controllers leave on it."""

from queueledger.collector.pod_schema import PodCondition, PodStatus
from queueledger.domain.accounting.end_reasons import EndReason
from queueledger.domain.accounting.facts import PodFact

# Volcano's `DisruptionTarget` is the same for every action. Only its `Ready` condition names the
# action, as in "Pod is evicted, because of reclaim".
_BY_VOLCANO_ACTION = {
    "preempt": EndReason.PREEMPTED,
    "gangpreempt": EndReason.PREEMPTED,
    "reclaim": EndReason.RECLAIMED,
    "gangreclaim": EndReason.RECLAIMED,
}
_BY_STATUS_REASON = {
    "Evicted": EndReason.EVICTED,
    "Preempting": EndReason.PREEMPTED,
    "NodeLost": EndReason.NODE_LOST,
    # The kubelet's words for a pod that it stops, or rejects, because its node is shutting down.
    "Terminated": EndReason.NODE_LOST,
    "NodeShutdown": EndReason.NODE_LOST,
}
_BY_DISRUPTION_TARGET = {
    "PreemptionByScheduler": EndReason.PREEMPTED,
    # The garbage collector sets this only on a pod whose Node has been deleted.
    "DeletionByPodGC": EndReason.NODE_LOST,
}
_BY_PHASE = {"Succeeded": EndReason.COMPLETED, "Failed": EndReason.FAILED}


def disruption_of(status: PodStatus) -> str:
    """The reason for which something other than its owner is ending the pod, if anything is."""
    unready = _condition(status, "Ready", "False")
    if unready and unready.reason == "Evict":
        return _BY_VOLCANO_ACTION.get(unready.message.rpartition(" ")[2], EndReason.EVICTED)
    if reason := _BY_STATUS_REASON.get(status.reason):
        return reason
    if not (target := _condition(status, "DisruptionTarget", "True")):
        return ""
    # The taint may be an administrator's. But a kubelet always says why a pod is not ready, and
    # the node controller, which marks the pods of a node that is down, does not.
    if target.reason == "DeletionByTaintManager" and unready and not unready.reason:
        return EndReason.NODE_LOST
    return _BY_DISRUPTION_TARGET.get(target.reason, EndReason.EVICTED)


def end_reason_of(fact: PodFact) -> str:
    """Empty while the pod runs on."""
    if fact.deletion_at is not None and not _finished_before_deletion(fact, fact.deletion_at):
        # Its phase then only tells how its containers took the signal to stop.
        return fact.disruption or EndReason.DELETED
    if fact.phase == "Failed" and fact.disruption:
        return fact.disruption
    return _BY_PHASE.get(fact.phase, "")


def _finished_before_deletion(fact: PodFact, deadline: int) -> bool:
    return fact.finished_at is not None and fact.finished_at < deadline - fact.grace_seconds


def _condition(status: PodStatus, kind: str, value: str) -> PodCondition | None:
    return next((c for c in status.conditions if c.type == kind and c.status == value), None)
