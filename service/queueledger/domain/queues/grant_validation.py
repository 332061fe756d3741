"""Whether one new or changed grant keeps a namespace's trees valid."""

from collections.abc import Iterator

from queueledger.domain.quantities import quantity_text
from queueledger.domain.queues.limits import SHARED, Limits, summed
from queueledger.domain.queues.model import (
    OPEN,
    ClusterParent,
    ConditionCause,
    ConditionReason,
    Grant,
    Grants,
    QuotaContext,
    is_cluster,
)
from queueledger.domain.queues.namespace_limits import NAMESPACE_LIMITS, cap_for
from queueledger.domain.queues.parent_resolution import too_deep
from queueledger.domain.queues.references import mirror_name
from queueledger.domain.queues.tree import tree_of


def grant_refusal(
    name: str, wanted: Grant, grants: Grants, context: QuotaContext
) -> ConditionCause | None:
    """Why `wanted` cannot be granted beside `grants`, which stay as they are."""
    held = grants.get(name)
    above = tree_of(grants).path(wanted.parent)
    cluster_parent = context.cluster_parents.get(above[-1])
    if (
        cluster_parent is None
        or name in above
        or not cluster_parent.queue.allows(context.namespace)
    ):
        return ConditionCause(
            ConditionReason.PARENT_NOT_READY,
            f"the spec of parent {wanted.parent} is not in force yet",
        )
    moves = held is None or held.parent != wanted.parent
    if moves and (cause := _misplaced(name, above, cluster_parent, grants, context)):
        return cause
    before = held.limits if held and not moves else Limits()
    if cluster_parent.caps_unreadable:
        return ConditionCause(ConditionReason.PARENT_NOT_READY, cluster_parent.caps_unreadable)
    if is_cluster(wanted.parent):
        for message in _over_cap(wanted, before, cluster_parent, context.namespace):
            return ConditionCause(ConditionReason.CONSTRAINT_VIOLATION, message)
    for message in _excesses(name, wanted, before, cluster_parent, grants):
        return ConditionCause(ConditionReason.CONSTRAINT_VIOLATION, message)
    if cluster_parent.unsealed:
        return ConditionCause(ConditionReason.PARENT_NOT_READY, cluster_parent.unsealed)
    return unusable(cluster_parent)


def unusable(cluster_parent: ClusterParent) -> ConditionCause | None:
    queue = cluster_parent.queue
    if queue.state != OPEN:
        state = queue.state or "not open yet"
        return ConditionCause(ConditionReason.PARENT_NOT_READY, f"Queue {queue.name} is {state}")
    if queue.invalid:
        return ConditionCause(
            ConditionReason.PARENT_NOT_READY, f"Queue {queue.name}: {queue.invalid}"
        )
    return None


def _misplaced(
    name: str,
    above: list[str],
    cluster_parent: ClusterParent,
    grants: Grants,
    context: QuotaContext,
) -> ConditionCause | None:
    parent = above[0]
    moved = tree_of(grants).subtree(name) if name in grants else []
    if busy := [each for each in moved if each in context.busy]:
        return ConditionCause(
            ConditionReason.REQUIRES_DRAIN,
            f"{', '.join(busy)} still has workloads; it moves to {parent} once they have finished",
        )
    if not moved and len(grants) >= context.max_queues:
        return ConditionCause(
            ConditionReason.TOO_MANY,
            f"namespace {context.namespace} has {len(grants)} NamespaceQueues and may have "
            f"{context.max_queues}; delete one first",
        )
    height = max((tree_of(grants).path(each).index(name) for each in moved), default=0)
    if cause := too_deep(len(above) + height, cluster_parent, context):
        return cause
    siblings = tree_of(grants).children(parent)
    needed = [mirror_name(context.namespace, name)]
    if is_cluster(parent):
        if siblings:
            return ConditionCause(
                ConditionReason.DUPLICATE_ATTACHMENT,
                f"{siblings[0]} already attaches this namespace to {parent}; "
                f"set spec.parent to {siblings[0]}",
            )
    elif not siblings and parent in context.busy:
        return ConditionCause(
            ConditionReason.PARENT_IN_USE,
            f"{parent} has workloads, and a queue with children cannot; let them finish first",
        )
    else:
        needed.append(mirror_name(context.namespace, parent, parent=True))
    for mirror in needed:
        if mirror in context.foreign:
            return ConditionCause(
                ConditionReason.MIRROR_CONFLICT,
                f"Queue {mirror} exists and is not a mirror; choose another name, or have an "
                "administrator delete it",
            )
    return None


def _excesses(
    name: str, wanted: Grant, before: Limits, cluster_parent: ClusterParent, grants: Grants
) -> Iterator[str]:
    after = {**grants, name: wanted}
    for each in tree_of(after).subtree(name):
        yield from _over_capability(each, after, cluster_parent)
    siblings = [
        grants[each].limits for each in tree_of(grants).children(wanted.parent) if each != name
    ]
    if is_cluster(wanted.parent):
        pool, taken = cluster_parent.queue.limits, summed([cluster_parent.taken, *siblings])
    else:
        pool, taken = grants[wanted.parent].limits, summed(siblings)
    free = pool.less(taken)
    below = summed(grants[each].limits for each in tree_of(grants).children(name))
    for kind in SHARED:
        for resource, amount in wanted.limits.of(kind).items():
            # Keeping or lowering a grant is allowed even if the administrator has cut the parent.
            left = max(free.of(kind).get(resource, 0), before.of(kind).get(resource, 0))
            if amount > left:
                yield (
                    f"{kind}[{resource}] is {quantity_text(amount)} but {wanted.parent} has "
                    f"{quantity_text(left)} left of its "
                    f"{quantity_text(pool.of(kind).get(resource, 0))}; ask for less, or have the "
                    f"parent's {kind} raised"
                )
        for resource, amount in below.of(kind).items():
            if amount > (own := wanted.limits.of(kind).get(resource, 0)):
                yield (
                    f"{kind}[{resource}] is {quantity_text(own)} but the children of {name} hold "
                    f"{quantity_text(amount)}; lower theirs first"
                )


def _over_cap(
    wanted: Grant, before: Limits, cluster_parent: ClusterParent, namespace: str
) -> Iterator[str]:
    cap = cap_for(cluster_parent.queue.caps, namespace)
    for kind in SHARED:
        for resource, most in cap.of(kind).items():
            amount = wanted.limits.of(kind).get(resource, 0)
            if amount > max(most, before.of(kind).get(resource, 0)):
                yield (
                    f"{kind}[{resource}] is {quantity_text(amount)} but {wanted.parent} caps this "
                    f"namespace at {quantity_text(most)}; ask for less, or have an administrator "
                    f"change the Queue's annotation {NAMESPACE_LIMITS}"
                )


def _over_capability(name: str, grants: Grants, cluster_parent: ClusterParent) -> Iterator[str]:
    local = [(each, grants[each].limits.capability) for each in tree_of(grants).path(name)[1:-1]]
    for resource, amount in grants[name].limits.capability.items():
        for ancestor, capability in (*local, *cluster_parent.capabilities):
            if amount > capability.get(resource, amount):
                yield (
                    f"capability[{resource}] of {name} is {quantity_text(amount)}, above the "
                    f"{quantity_text(capability[resource])} of {ancestor}; a queue's capability "
                    "may not exceed an ancestor's"
                )
