"""Grants quota to one namespace's NamespaceQueues, oldest first, and works out their conditions.

Grants change one at a time, and only so that the trees stay valid. So the newcomer or the edit
that does not fit is the one refused, and everyone else keeps what they have.
"""

from collections.abc import Mapping
from dataclasses import replace

from queueledger.domain.quantities import common, quantity_text
from queueledger.domain.queues.grant_validation import grant_refusal, unusable
from queueledger.domain.queues.limits import Limits, tightest
from queueledger.domain.queues.model import (
    CLOSED,
    CLOSING,
    LAST_GRANT_STAYS,
    OPEN,
    ConditionCause,
    ConditionReason,
    Decision,
    Grant,
    Grants,
    QueueRequest,
    QueueVerdict,
    QuotaContext,
    SchedulingPolicy,
)
from queueledger.domain.queues.namespace_limits import cap_for, within_cap
from queueledger.domain.queues.parent_resolution import authorization
from queueledger.domain.queues.tree import tree_of


def decide(requests: Mapping[str, QueueRequest], grants: Grants, context: QuotaContext) -> Decision:
    grant_pass = _GrantPass(requests, grants, context)
    grant_pass.withdraw()
    grant_pass.grant()
    grant_pass.apply_caps()
    grant_pass.set_policies()
    return Decision(grant_pass.grants, {name: grant_pass.verdict(name) for name in requests})


class _GrantPass:
    def __init__(
        self, requests: Mapping[str, QueueRequest], grants: Grants, context: QuotaContext
    ) -> None:
        self.grants = dict(grants)
        self._requests = requests
        self._context = context
        self._authorized = {name: authorization(name, requests, context) for name in requests}
        self._refusals: dict[str, ConditionCause] = {}
        self._verdicts: dict[str, QueueVerdict] = {}

    def withdraw(self) -> None:
        """Revoke, children first, the grants of drained queues that no parent allows any more."""
        for name in reversed(self._top_down()):
            chain = tree_of(self.grants).path(name)
            cluster_parent = self._context.cluster_parents.get(chain[-1])
            is_allowed = (
                cluster_parent is not None
                and cluster_parent.queue.allows(self._context.namespace)
                and all(each in self._requests for each in chain[:-1])
                and not self._requests[name].deleting
            )
            if not (
                is_allowed or name in self._context.busy or tree_of(self.grants).children(name)
            ):
                del self.grants[name]

    def grant(self) -> None:
        waiting = sorted(self._requests.values(), key=lambda each: (each.created, each.name))
        # One grant can make room for, or be the parent of, an older request.
        while True:
            self._refusals = {}
            for request in waiting:
                if refusal := self._try(request):
                    self._refusals[request.name] = refusal
            if len(self._refusals) == len(waiting):
                return
            waiting = [request for request in waiting if request.name in self._refusals]

    def _try(self, request: QueueRequest) -> ConditionCause | None:
        authorized = self._authorized[request.name]
        if authorized.reason is not ConditionReason.NAMESPACE_ALLOWED:
            return authorized
        if request.invalid:
            return ConditionCause(ConditionReason.INVALID_RESOURCES, request.invalid)
        held = self.grants.get(request.name)
        limits = self._within_cap(request.name, self._requests)
        wanted = Grant(request.parent, limits, held.policy if held else SchedulingPolicy())
        if request.deleting or wanted == held:
            return None
        if self._context.unsupported:
            return ConditionCause(ConditionReason.UNSUPPORTED, self._context.unsupported)
        parent = self._requests.get(request.parent)
        if parent and parent.deleting and (held is None or held.parent != request.parent):
            return ConditionCause(
                ConditionReason.PARENT_NOT_READY, f"parent {parent.name} is being deleted"
            )
        if refusal := grant_refusal(request.name, wanted, self.grants, self._context):
            return refusal
        self.grants[request.name] = wanted
        return None

    def apply_caps(self) -> None:
        """A lowered cap binds a grant even while an edit of its queue is refused."""
        for name, grant in self.grants.items():
            if (limits := self._within_cap(name, self.grants)) != grant.limits:
                self.grants[name] = replace(grant, limits=limits)

    def _within_cap(self, name: str, queues: Mapping[str, QueueRequest | Grant]) -> Limits:
        path, limits = tree_of(queues).path(name), queues[name].limits
        cluster_parent = self._context.cluster_parents.get(path[-1])
        if cluster_parent is None or not cluster_parent.queue.caps:
            return limits
        cap = cap_for(cluster_parent.queue.caps, self._context.namespace)
        # A cap above the cluster Queue's own capability must not reach a mirror.
        above = tightest(capability for _, capability in cluster_parent.capabilities)
        return within_cap(
            limits, cap.capability | common(cap.capability, above), is_top=len(path) == 2
        )

    def set_policies(self) -> None:
        """A queue inherits what it omits. Its priority is at most the cluster Queue's."""
        for name in self._top_down():
            grant = self.grants[name]
            if (
                cluster_parent := self._context.cluster_parents.get(
                    tree_of(self.grants).path(name)[-1]
                )
            ) is None:
                continue
            bound, policy = cluster_parent.queue.policy, grant.policy
            if (request := self._requests.get(name)) and name not in self._refusals:
                parent = self.grants[grant.parent].policy if grant.parent in self.grants else bound
                policy = SchedulingPolicy(
                    parent.priority if request.priority is None else request.priority,
                    parent.reclaimable if request.reclaimable is None else request.reclaimable,
                    request.dequeue,
                )
            policy = SchedulingPolicy(
                min(policy.priority, bound.priority),
                policy.reclaimable or bound.reclaimable,
                policy.dequeue,
                bound.affinity,
            )
            if policy != grant.policy:
                self.grants[name] = replace(grant, policy=policy)

    def verdict(self, name: str) -> QueueVerdict:
        if name not in self._verdicts:
            self._verdicts[name] = self._judge(self._requests[name])
        return self._verdicts[name]

    def _judge(self, request: QueueRequest) -> QueueVerdict:
        name = request.name
        authorized, refusal = self._authorized[name], self._refusals.get(name)
        state, closure = self._closure(request)
        if authorized.reason is not ConditionReason.NAMESPACE_ALLOWED:
            return QueueVerdict(authorized, authorized, state, False, refusal)
        blocked = self._blocked(request)
        held = self.grants.get(name)
        serving = held is not None and held.parent == request.parent and not (blocked or closure)
        ready = blocked or refusal or closure or self._ready(request)
        if serving and refusal:
            ready = ConditionCause(ready.reason, f"{ready.message}. {LAST_GRANT_STAYS}")
        return QueueVerdict(authorized, ready, state, serving, refusal)

    def _blocked(self, request: QueueRequest) -> ConditionCause | None:
        # The scheduler still runs the workloads of a mirror that exists.
        if self._context.unsupported and request.name not in self.grants:
            return ConditionCause(ConditionReason.UNSUPPORTED, self._context.unsupported)
        if request.parent not in self._requests:
            return unusable(self._context.cluster_parents[request.parent])
        parent = self.verdict(request.parent)
        if parent.serving:
            return None
        return ConditionCause(
            ConditionReason.PARENT_NOT_READY,
            f"parent {request.parent} is not ready ({parent.ready.reason})",
        )

    def _closure(self, request: QueueRequest) -> tuple[str, ConditionCause | None]:
        if not (request.closed or request.deleting):
            return OPEN, None
        below = tree_of(self.grants).subtree(request.name)
        if busy := [name for name in below if name in self._context.busy]:
            message = f"waiting for the workloads of {', '.join(busy)} to finish; none is evicted"
            return CLOSING, ConditionCause(ConditionReason.CLOSING, message)
        if request.deleting:
            left = ", ".join(tree_of(self.grants).children(request.name))
            message = f"deleted once its children are: {left}" if left else "being deleted"
            return CLOSING, ConditionCause(ConditionReason.CLOSING, message)
        return CLOSED, ConditionCause(
            ConditionReason.CLOSED, "closed and drained; set spec.state to Open to use it"
        )

    def _ready(self, request: QueueRequest) -> ConditionCause:
        is_parent = any(grant.parent == request.name for grant in self.grants.values())
        use = (
            "workloads go to its children"
            if is_parent
            else f"workloads can name namespace/{request.name}"
        )
        return ConditionCause(
            ConditionReason.READY, "; ".join([use, *bounded(request, self.grants[request.name])])
        )

    def _top_down(self) -> list[str]:
        return sorted(self.grants, key=lambda name: len(tree_of(self.grants).path(name)))


def bounded(request: QueueRequest, grant: Grant) -> list[str]:
    """Messages about the settings that the cluster Queue overrides."""
    notes = [
        f"capability[{resource}] is {quantity_text(most)}, the cap for this namespace"
        for resource, most in grant.limits.capability.items()
        if most != request.limits.capability.get(resource)
    ]
    if (request.priority or 0) > grant.policy.priority:
        notes.append(
            f"priority is {grant.policy.priority}, the cluster Queue's, not {request.priority}"
        )
    if request.reclaimable is False and grant.policy.reclaimable:
        notes.append("it stays reclaimable because the cluster Queue is")
    return notes
