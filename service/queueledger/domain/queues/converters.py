"""Between Kubernetes objects and the tree's model. Reading never raises for what a user wrote."""

from collections.abc import Mapping
from typing import Any

from queueledger.domain.errors import InputError
from queueledger.domain.queues.limits import Limits, check_consistent
from queueledger.domain.queues.model import (
    ALLOWED_NAMESPACES,
    CLOSED,
    ROOT,
    ClusterQueue,
    Grant,
    QueueRequest,
    SchedulingPolicy,
)
from queueledger.domain.queues.namespace_limits import NAMESPACE_LIMITS, parse_caps
from queueledger.domain.queues.references import CLUSTER_PREFIX, DEFAULT_QUEUE

Json = Mapping[str, Any]


def request_of(namespace_queue: Json) -> QueueRequest:
    metadata, spec = namespace_queue["metadata"], namespace_queue.get("spec") or {}
    limits, invalid = limits_of(spec)
    try:
        check_consistent(limits)
    except InputError as error:
        invalid = str(error)
    return QueueRequest(
        name=metadata["name"],
        parent=spec.get("parent") or CLUSTER_PREFIX + DEFAULT_QUEUE,
        limits=limits,
        priority=spec.get("priority"),
        reclaimable=spec.get("reclaimable"),
        dequeue=spec.get("dequeueStrategy") or "traverse",
        closed=spec.get("state") == CLOSED,
        deleting="deletionTimestamp" in metadata,
        created=metadata.get("creationTimestamp") or "",
        invalid=invalid,
    )


def cluster_queue_of(queue: Json) -> ClusterQueue:
    metadata, spec = queue["metadata"], queue.get("spec") or {}
    annotated = metadata.get("annotations", {}).get(ALLOWED_NAMESPACES, "")
    # Volcano itself puts `*` in the field of `default`, which is no administrator's choice.
    listed = [] if metadata["name"] == DEFAULT_QUEUE else spec.get("allowedNamespaces") or []
    limits, invalid = limits_of(spec)
    caps, invalid_caps = {}, ""
    try:
        caps = parse_caps(metadata.get("annotations", {}).get(NAMESPACE_LIMITS, ""))
    except InputError as error:
        invalid_caps = str(error)
    return ClusterQueue(
        name=metadata["name"],
        parent=spec.get("parent") or ROOT,
        limits=limits,
        policy=policy_of(spec),
        allowed=frozenset([*annotated.replace(",", " ").split(), *listed]),
        caps=caps,
        invalid_caps=invalid_caps,
        state=queue.get("status", {}).get("state", ""),
        invalid=invalid,
        weight=spec.get("weight") or 1,
        created=metadata.get("creationTimestamp") or "",
    )


def limits_of(spec: Json) -> tuple[Limits, str]:
    """A spec's limits, or none and why they cannot be read."""
    try:
        return Limits.of_spec(spec), ""
    except InputError as error:
        return Limits(), str(error)


def policy_of(spec: Json) -> SchedulingPolicy:
    return SchedulingPolicy(
        spec.get("priority", 0),
        spec.get("reclaimable", True),
        spec.get("dequeueStrategy", "traverse"),
        spec.get("affinity") or None,
    )


def policy_spec(policy: SchedulingPolicy) -> dict[str, Any]:
    spec = {
        "priority": policy.priority,
        "reclaimable": policy.reclaimable,
        "dequeueStrategy": policy.dequeue,
    }
    return {**spec, "affinity": policy.affinity} if policy.affinity else spec


def grant_of(recorded: Json) -> Grant:
    return Grant(recorded["parent"], Limits.of_texts(recorded), policy_of(recorded))


def grant_record(grant: Grant) -> dict[str, Any]:
    return {"parent": grant.parent, **grant.limits.texts(), **policy_spec(grant.policy)}
