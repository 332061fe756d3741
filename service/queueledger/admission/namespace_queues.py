"""Checks a change of a NamespaceQueue by the reconciler's rules, so kubectl shows a refusal."""

from collections.abc import Mapping
from dataclasses import replace

from queueledger.admission.reviews import ALLOW, LAG_SECONDS, Answer, Review
from queueledger.domain.queues.converters import cluster_queue_of, request_of
from queueledger.domain.queues.grants import bounded, decide
from queueledger.domain.queues.mirrors import mirror_of
from queueledger.domain.queues.model import (
    ConditionReason,
    QueueRequest,
    QuotaContext,
    is_cluster,
)
from queueledger.domain.queues.references import QueueRef
from queueledger.domain.queues.tree import tree_of
from queueledger.kube.cache import ClusterCache
from queueledger.kube.resources import NAMESPACE_QUEUES, NAMESPACES, QUEUES
from queueledger.kube.workloads import busy_among, queues_in_use

# These can clear without a change to the NamespaceQueue, so they are only warnings.
_PASSING = (ConditionReason.PARENT_NOT_READY, ConditionReason.UNSUPPORTED)
_NEWEST = "~"


class NamespaceQueues:
    def __init__(self, cache: ClusterCache) -> None:
        self._cluster = cache.cluster
        self._tree = cache.queue_tree

    async def check(self, review: Review) -> Answer:
        before = request_of(review.old_object) if review.old_object else None
        if not self._tree.mirroring or (before and before.deleting):
            return ALLOW
        if review.object:
            request = replace(request_of(review.object), created=_NEWEST)
            answer = await self._check_write(review.namespace, before, request)
        else:
            answer = await self._check_delete(review.namespace, before) if before else ALLOW
        return replace(answer, patience=LAG_SECONDS)

    async def _check_write(
        self, namespace: str, before: QueueRequest | None, request: QueueRequest
    ) -> Answer:
        tree_cache, name = self._tree, request.name
        requests = {**tree_cache.requests.get(namespace, {}), name: request}
        grants = tree_cache.grants(namespace)
        if before is None and len(requests) > (most := tree_cache.settings.max_namespace_queues):
            return Answer(
                f"{ConditionReason.TOO_MANY}: namespace {namespace} may have {most} "
                "NamespaceQueues; delete one first"
            )
        moves = name in grants and grants[name].parent != request.parent
        first_child = not is_cluster(request.parent) and not tree_of(grants).children(
            request.parent
        )
        busy = await self._busy(namespace) if moves or first_child else set()
        drained = before and before.closed and busy.isdisjoint(tree_of(grants).subtree(name))
        if moves and before and before.parent != request.parent and not drained:
            return Answer(
                f"{ConditionReason.REQUIRES_DRAIN}: set spec.state to Closed and wait until "
                "status.state is Closed, then change spec.parent"
            )
        parents = [each.parent for each in requests.values()]
        parents += [each.parent for each in grants.values()]
        context = tree_cache.quota_context(namespace, parents, busy)
        decision = decide(requests, grants, context)
        refusal = decision.verdicts[name].refusal
        if refusal is None:
            return Answer(warnings=bounded(request, decision.grants[name]))
        message = f"{refusal.reason}: {refusal.message}"
        same = before and (before.parent, before.limits) == (request.parent, request.limits)
        if refusal.reason in _PASSING or (same and before and before.invalid == request.invalid):
            return Answer(warnings=[message])
        if await self._ancestors_have_changed(namespace, name, requests, context):
            return ALLOW
        return Answer(message)

    async def _ancestors_have_changed(
        self, namespace: str, name: str, requests: Mapping[str, QueueRequest], context: QuotaContext
    ) -> bool:
        """One file often holds a parent and its child, and our watch may not have the parent yet.

        The change is then let in, and the reconciler judges it.
        """
        for parent in tree_of(requests).path(name)[1:]:
            owner, own_name = QueueRef.from_parent(namespace, parent)
            found = await self._cluster.get(NAMESPACE_QUEUES if owner else QUEUES, own_name, owner)
            # A mirror is never a parent, and so is not among the cluster Queues.
            if found is None or mirror_of(found):
                return False
            if not owner:
                known = context.cluster_parents.get(parent)
                return known is None or cluster_queue_of(found) != known.queue
            if request_of(found) != requests.get(parent):
                return True
        return False

    async def _check_delete(self, namespace: str, request: QueueRequest) -> Answer:
        name = request.name
        others = self._tree.requests.get(namespace, {}).values()
        if name not in self._tree.grants(namespace):
            return ALLOW
        if below := [each.name for each in others if each.parent == name and not each.deleting]:
            refusal = f"NamespaceQueue {name} has children; delete {', '.join(below)} first"
        elif name in await self._busy(namespace):
            refusal = (
                f"NamespaceQueue {name} must be closed and drained before it is deleted: set "
                "spec.state to Closed and wait until status.state is Closed"
            )
        else:
            return ALLOW
        # Deleting a namespace deletes its objects in any order. The finalizer then orders them.
        owner = await self._cluster.get(NAMESPACES, namespace)
        return Answer(refusal) if owner and "deletionTimestamp" not in owner["metadata"] else ALLOW

    async def _busy(self, namespace: str) -> set[str]:
        in_use = await queues_in_use(self._cluster, namespace)
        return busy_among(namespace, self._tree.requests.get(namespace, ()), in_use)
