"""Where a request's chain of parents leads, and whether its namespace may be there."""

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
    name: str, requests: Mapping[str, QueueRequest], around: QuotaContext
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
            f"NamespaceQueue {top} does not exist in namespace {around.namespace}; create it, "
            f"or write cluster/{top} for a cluster Queue",
        )
    if queue == ROOT or queue.startswith(MIRROR_PREFIXES):
        return ConditionCause(
            ConditionReason.INVALID_PARENT,
            f"{top} cannot be a parent; name a Queue that an administrator has opted in",
        )
    if (anchor := around.anchors.get(top)) is None:
        return ConditionCause(
            ConditionReason.PARENT_NOT_FOUND, f"Queue {queue} does not exist; check spec.parent"
        )
    if finding := too_deep(len(chain) - 1, anchor, around):
        return finding
    if not anchor.queue.allows(around.namespace):
        return ConditionCause(
            ConditionReason.NOT_ALLOWED
            if len(chain) == 2
            else ConditionReason.PARENT_NOT_AUTHORIZED,
            f"namespace {around.namespace} is not allowed under Queue {queue}; an administrator "
            f"can add it to that Queue's annotation {ALLOWED_NAMESPACES}",
        )
    return ConditionCause(
        ConditionReason.NAMESPACE_ALLOWED, f"Queue {queue} allows namespace {around.namespace}"
    )


def too_deep(levels: int, anchor: ClusterParent, around: QuotaContext) -> ConditionCause | None:
    """Volcano counts every level below the root, the administrator's included."""
    allowed = around.max_depth - len(anchor.ancestors) - 1
    if levels <= allowed:
        return None
    return ConditionCause(
        ConditionReason.TOO_DEEP,
        f"this makes {levels} levels of NamespaceQueues and Queue {anchor.queue.name} has room "
        f"for {max(allowed, 0)}; choose a parent nearer the top",
    )
