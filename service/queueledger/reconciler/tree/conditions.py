"""A NamespaceQueue's state, conditions and grant, as written to its status."""

from dataclasses import replace

from queueledger.domain.conditions import next_condition
from queueledger.domain.quantities import quantity_texts
from queueledger.domain.queues.enforcement import Enforced
from queueledger.domain.queues.model import ConditionCause, ConditionReason, Grant, QueueVerdict
from queueledger.kube.client import Object

LIMITS_ENFORCED = "LimitsEnforced"

_AUTHORIZED = {
    ConditionReason.NAMESPACE_ALLOWED: "True",
    ConditionReason.NOT_ALLOWED: "False",
    ConditionReason.PARENT_NOT_AUTHORIZED: "False",
}


def with_mirror(verdict: QueueVerdict, cause: ConditionCause | None) -> QueueVerdict:
    """A granted queue is Ready only once its mirror is."""
    if cause is None or verdict.ready.reason is not ConditionReason.READY:
        return verdict
    return replace(verdict, ready=cause)


def status_of(
    queue: Object,
    verdict: QueueVerdict,
    grant: Grant | None,
    enforced: Enforced | None,
    mirror: str | None,
    now: str,
) -> Object:
    def condition(kind: str, holds: str, cause: ConditionCause) -> Object:
        return next_condition(queue, kind, holds, cause.reason.value, cause.message, now)

    authorized, ready = verdict.authorized, verdict.ready
    is_enforced = enforced is None or enforced.cause.reason is ConditionReason.ENFORCED
    if not is_enforced and ready.reason is ConditionReason.READY:
        ready = replace(ready, message=f"{ready.message}; but see the condition {LIMITS_ENFORCED}")
    status: Object = {
        "state": verdict.state,
        "conditions": [
            condition("Authorized", _AUTHORIZED.get(authorized.reason, "Unknown"), authorized),
            condition("Ready", str(ready.reason is ConditionReason.READY), ready),
        ],
    }
    if mirror:
        status["mirror"] = mirror
    if grant and enforced:
        status["conditions"].append(condition(LIMITS_ENFORCED, str(is_enforced), enforced.cause))
        status["granted"] = {
            "parent": grant.parent,
            **enforced.limits.texts(),
            "guarantee": quantity_texts(enforced.limits.guarantee),
            "priority": grant.policy.priority,
            "reclaimable": grant.policy.reclaimable,
        }
    return status
