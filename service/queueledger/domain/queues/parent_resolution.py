"""Follows a NamespaceQueue's parents to a cluster Queue, which must allow its namespace."""

from collections.abc import Mapping

from queueledger.domain.queues.model import (
    ALLOWED_NAMESPACES,
    ROOT,
    ClusterParent,
    ConditionCause,
    ConditionReason,
    QueueRequest,
    QuotaContext,
    is_cluster,
)
from queueledger.domain.queues.references import (
    CLUSTER_PREFIX,
    MIRROR_PREFIXES,
)
from queueledger.domain.queues.tree import tree_of


def authorization(
    name: str, requests: Mapping[str, QueueRequest], context: QuotaContext
) -> ConditionCause:
    chain = tree_of(requests).path(name)
    top = chain[-1]
    queue = top.removeprefix(CLUSTER_PREFIX)
    if top in requests:
        cycle = " -> ".join([*chain, requests[top].parent])
        return ConditionCause(ConditionReason.CYCLE, f"{cycle} is a cycle; change one spec.parent")
    if not is_cluster(top):
        return ConditionCause(
            ConditionReason.PARENT_NOT_FOUND,
            f"NamespaceQueue {top} does not exist in namespace {context.namespace}; create it, "
            f"or write cluster/{top} for a cluster Queue",
        )
    if queue == ROOT or queue.startswith(MIRROR_PREFIXES):
        return ConditionCause(
            ConditionReason.INVALID_PARENT,
            f"{top} cannot be a parent; name a Queue that an administrator has opted in",
        )
    if (cluster_parent := context.cluster_parents.get(top)) is None:
        return ConditionCause(
            ConditionReason.PARENT_NOT_FOUND, f"Queue {queue} does not exist; check spec.parent"
        )
    if cause := too_deep(len(chain) - 1, cluster_parent, context):
        return cause
    if not cluster_parent.queue.allows(context.namespace):
        return ConditionCause(
            ConditionReason.NOT_ALLOWED
            if len(chain) == 2
            else ConditionReason.PARENT_NOT_AUTHORIZED,
            f"namespace {context.namespace} is not allowed under Queue {queue}; an administrator "
            f"can add it to that Queue's annotation {ALLOWED_NAMESPACES}",
        )
    return ConditionCause(
        ConditionReason.NAMESPACE_ALLOWED, f"Queue {queue} allows namespace {context.namespace}"
    )


def too_deep(
    levels: int, cluster_parent: ClusterParent, context: QuotaContext
) -> ConditionCause | None:
    """Volcano counts every level below the root, the administrator's included."""
    allowed = context.max_depth - len(cluster_parent.ancestors) - 1
    if levels <= allowed:
        return None
    return ConditionCause(
        ConditionReason.TOO_DEEP,
        f"this makes {levels} levels of NamespaceQueues and Queue {cluster_parent.queue.name} "
        f"has room for {max(allowed, 0)}; choose a parent nearer the top",
    )
