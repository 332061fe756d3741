"""First-come grants for one namespace, and what to tell each of its NamespaceQueues.

Grants change one at a time, and only so that the trees stay valid. So the newcomer or the edit
that does not fit is the one refused, and everyone else keeps what they have.
"""

from collections.abc import Mapping
from dataclasses import replace

from queueledger.domain.queues.grant_validation import misfit, unusable
from queueledger.domain.queues.model import (
    CLOSED,
    CLOSING,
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
from queueledger.domain.queues.parent_resolution import authorization
from queueledger.domain.queues.tree import tree_of


def decide(requests: Mapping[str, QueueRequest], grants: Grants, around: QuotaContext) -> Decision:
    deciding = _Deciding(requests, grants, around)
    deciding.withdraw()
    deciding.grant()
    deciding.set_terms()
    return Decision(deciding.grants, {name: deciding.verdict(name) for name in requests})


class _Deciding:
    def __init__(
        self, requests: Mapping[str, QueueRequest], grants: Grants, around: QuotaContext
    ) -> None:
        self.grants = dict(grants)
        self._requests = requests
        self._around = around
        self._authorized = {name: authorization(name, requests, around) for name in requests}
        self._refusals: dict[str, ConditionCause] = {}
        self._verdicts: dict[str, QueueVerdict] = {}

    def withdraw(self) -> None:
        """Take back, from the leaves up, the drained grants that have lost their ground."""
        for name in reversed(self._top_down()):
            chain = tree_of(self.grants).path(name)
            anchor = self._around.anchors.get(chain[-1])
            stands = (
                anchor is not None
                and anchor.queue.allows(self._around.namespace)
                and all(each in self._requests for each in chain[:-1])
                and not self._requests[name].deleting
            )
            if not (stands or name in self._around.busy or tree_of(self.grants).children(name)):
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
        wanted = Grant(request.parent, request.limits, held.terms if held else SchedulingPolicy())
        if request.deleting or wanted == held:
            return None
        if self._around.unsupported:
            return ConditionCause(ConditionReason.UNSUPPORTED, self._around.unsupported)
        parent = self._requests.get(request.parent)
        if parent and parent.deleting and (held is None or held.parent != request.parent):
            return ConditionCause(
                ConditionReason.PARENT_NOT_READY, f"parent {parent.name} is being deleted"
            )
        if refusal := misfit(request.name, wanted, self.grants, self._around):
            return refusal
        self.grants[request.name] = wanted
        return None

    def set_terms(self) -> None:
        """Inherit what is not asked for, and never rank above the administrator's Queue."""
        for name in self._top_down():
            grant = self.grants[name]
            if (anchor := self._around.anchors.get(tree_of(self.grants).path(name)[-1])) is None:
                continue
            bound, terms = anchor.queue.terms, grant.terms
            if (request := self._requests.get(name)) and name not in self._refusals:
                parent = self.grants[grant.parent].terms if grant.parent in self.grants else bound
                terms = SchedulingPolicy(
                    parent.priority if request.priority is None else request.priority,
                    parent.reclaimable if request.reclaimable is None else request.reclaimable,
                    request.dequeue,
                )
            terms = SchedulingPolicy(
                min(terms.priority, bound.priority),
                terms.reclaimable or bound.reclaimable,
                terms.dequeue,
                bound.affinity,
            )
            if terms != grant.terms:
                self.grants[name] = replace(grant, terms=terms)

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
            ready = ConditionCause(
                ready.reason, f"{ready.message}. Its last granted spec stays in force"
            )
        return QueueVerdict(authorized, ready, state, serving, refusal)

    def _blocked(self, request: QueueRequest) -> ConditionCause | None:
        if self._around.unsupported:
            return ConditionCause(ConditionReason.UNSUPPORTED, self._around.unsupported)
        if request.parent not in self._requests:
            return unusable(self._around.anchors[request.parent])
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
        if busy := [name for name in below if name in self._around.busy]:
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
    """What was asked for but held back by the administrator's Queue."""
    notes = []
    if (request.priority or 0) > grant.terms.priority:
        notes.append(
            f"priority is {grant.terms.priority}, the cluster Queue's, not {request.priority}"
        )
    if request.reclaimable is False and grant.terms.reclaimable:
        notes.append("it stays reclaimable because the cluster Queue is")
    return notes
