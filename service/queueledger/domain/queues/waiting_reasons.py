"""Why a PodGroup waits, and what to do. A cause names only its queue and that queue's ancestors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import takewhile
from typing import NamedTuple

from queueledger.domain.quantities import decimal_text, quantity_text
from queueledger.domain.queues.group_pods import Demand
from queueledger.domain.queues.load_tree import LoadTree
from queueledger.domain.queues.pending_order import INQUEUE, PodGroupView
from queueledger.domain.queues.queue_nodes import QueueNode
from queueledger.domain.queues.shortages import Limit, Shortage

_UNSCHEDULABLE = "Unschedulable", "True"


class WaitingReason(StrEnum):
    NOT_WAITING = "NotWaiting"
    NOT_FOUND = "QueueNotFound"
    NOT_READY = "QueueNotReady"
    CLOSED = "QueueClosed"
    NOT_LEAF = "QueueHasChildren"
    STOPPED = "SchedulerStopped"
    GANG_TOO_LARGE = "GangTooLarge"
    QUEUE_FULL = "QueueFull"
    ANCESTOR_FULL = "AncestorFull"
    GUARANTEED = "GuaranteedToOthers"
    SHARE_USED = "QueueShareUsed"
    OVERCOMMIT = "OvercommitLimit"
    NODES_FULL = "NodesFull"
    GANG_INCOMPLETE = "GangIncomplete"
    NO_NODE = "NoMatchingNode"
    GATED = "SchedulingGated"
    SCHEDULER = "SchedulerMessage"
    UNEXPLAINED = "NoLimitReached"


class HolderKind(StrEnum):
    POD_GROUP = "PodGroup"
    QUEUE = "Queue"
    NAMESPACE = "Namespace"
    GUARANTEES = "Guarantees"
    """Other queues' guarantees, used or not."""
    OTHER = "Other"
    """The rest, including all that the caller may not see."""


@dataclass(frozen=True, slots=True)
class Holder:
    kind: HolderKind
    name: str | None
    amount: str
    job: str | None = None
    """Of a PodGroup, with its namespace. A PodGroup's own name often ends in a UID."""


@dataclass(frozen=True, slots=True)
class Cause:
    reason: WaitingReason
    message: str
    next_step: str
    queue: str | None = None
    resource: str | None = None
    needed: str | None = None
    available: str | None = None
    """Negative if the limit is exceeded already."""
    held_by: list[Holder] = field(default_factory=list)


class WaitingPod(NamedTuple):
    """What only the API server knows of a pod that waits."""

    name: str
    gates: list[str]
    message: str
    unmatched_selector: str
    """Its nodeSelector, if no Node has those labels."""


def not_waiting(group: PodGroupView) -> Cause:
    message = f"The PodGroup is {group.fact.phase}, and none of its pods waits for a node."
    step = f"If a pod does not run, see `kubectl -n {group.namespace} describe pod`."
    return Cause(WaitingReason.NOT_WAITING, message, step)


def queue_problems(tree: LoadTree, group: PodGroupView) -> Iterator[Cause]:
    if (node := tree.queue_of(group.namespace, group.fact.queue)) is None:
        message = f'Queue "{group.fact.queue}" does not exist.'
        step = "Create it, or submit the job to another queue."
        yield Cause(WaitingReason.NOT_FOUND, message, step, group.fact.queue)
        return
    if not node.in_force:
        ready = next((each.message for each in node.conditions if each.type == "Ready"), "")
        detail = ready or "queueledger has not reconciled it yet; check that the reconciler runs."
        message = f'Queue "{node.name}" is not ready: {detail}'
        step = "Correct the NamespaceQueue, or submit the job to another queue."
        yield Cause(WaitingReason.NOT_READY, message, step, node.name)
    # The scheduler looks only at the queue itself. But closing cascades, and so does reopening.
    if closed := list(
        takewhile(tree.is_closed, map(tree.nodes.__getitem__, tree.ancestry(node.name)))
    ):
        top = closed[-1]
        message = f"{_subject(top, node)} is {top.scheduler_state}, so no pod in it is scheduled."
        step = f'Ask an administrator to reopen "{top.name}", or submit the job to another queue.'
        yield Cause(WaitingReason.CLOSED, message, step, top.name)
    if tree.hierarchical and not tree.is_leaf(node):
        message = f'Queue "{node.name}" has child queues, so it runs no jobs.'
        step = "Delete the job, and submit it to a queue that has no children."
        yield Cause(WaitingReason.NOT_LEAF, message, step, node.name)


def scheduler_stopped(queues: Sequence[str]) -> Cause:
    """`queues` are those to blame that the caller may see."""
    where = f'Queue "{queues[0]}"' if queues else "a Queue"
    message = f"The scheduler starts nothing while {where} has both child queues and PodGroups."
    step = "Ask an administrator to delete those PodGroups, or to move them to a leaf queue."
    return Cause(WaitingReason.STOPPED, message, step, queues[0] if queues else None)


def gang_problems(group: PodGroupView, demand: Demand) -> Iterator[Cause]:
    size = group.fact.min_member
    # A Job gets its pods only once it is admitted, so until then it is normal to have none.
    if demand.members < size and (demand.members or group.fact.phase == INQUEUE):
        message = f"The gang needs {size} pods to start and has {demand.members}."
        step = (
            "Create the missing pods, or lower minMember. If a controller should create them, "
            f"`kubectl -n {group.namespace} get events` shows what refuses it."
        )
        yield Cause(WaitingReason.GANG_INCOMPLETE, message, step)


def scheduler_message(group: PodGroupView, demand: Demand) -> str:
    """Volcano leaves the condition in place once the gang has started."""
    said = (c.message for c in group.fact.conditions if (c.type, c.status) == _UNSCHEDULABLE)
    return "" if demand.has_started else next(said, "")


def closing_causes(found: Sequence[Cause], said: str, pod: WaitingPod | None) -> Iterator[Cause]:
    """What follows the causes that the index has `found`. Together there is at least one."""
    # The scheduler mentions a selector only once a Node has room.
    if pod and pod.unmatched_selector:
        message = f'No Node has the labels that pod "{pod.name}" selects: {pod.unmatched_selector}.'
        step = "Correct the nodeSelector, or ask an administrator for such Nodes."
        found = [*found, Cause(WaitingReason.NO_NODE, message, step)]
        yield found[-1]
    if pod and pod.gates:
        message = f'Pod "{pod.name}" has the scheduling gates {", ".join(pod.gates)}.'
        step = "Wait for the controller that set them, or remove them from spec.schedulingGates."
        yield Cause(WaitingReason.GATED, message, step)
    elif said := said or (pod.message if pod else ""):
        step = "Check the pods' node selector, affinity, tolerations, volumes and claims."
        step = "Deal with the causes above first." if found else step
        yield Cause(WaitingReason.SCHEDULER, f"The scheduler says: {said}", step)
    elif not found:
        step = (
            "It should start within seconds. If not, ask an administrator to check the scheduler."
        )
        yield Cause(WaitingReason.UNEXPLAINED, "No limit is in the way.", step)


def shortage_cause(
    shortage: Shortage, own: QueueNode | None, demand: Demand, held_by: list[Holder]
) -> Cause:
    who = "its next pod" if demand.has_started else "the gang"
    reason, message, step = _WORDINGS[shortage.limit](_Words.of(shortage, own, who), shortage)
    return Cause(
        WaitingReason.GANG_TOO_LARGE if shortage.too_large else reason,
        message,
        step,
        shortage.queue.name if shortage.queue else None,
        shortage.resource,
        decimal_text(shortage.needed),
        decimal_text(shortage.available),
        held_by,
    )


class _Words(NamedTuple):
    own: QueueNode | None
    left: str
    needs: str
    size: str
    guaranteed: str
    first_step: str

    @classmethod
    def of(cls, shortage: Shortage, own: QueueNode | None, who: str) -> _Words:
        needed, available = shortage.too_large or (shortage.needed, shortage.available)
        short = f"{_amount(needed - available)} {shortage.resource}"
        return cls(
            own,
            f"{_amount(max(available, 0))} {shortage.resource}",
            f"{who} needs {_amount(needed)}",
            _amount(shortage.size),
            _amount(shortage.size - available if shortage.too_large else shortage.guaranteed),
            f"Ask for {short} less" if shortage.too_large else f"Wait for {short} to be freed",
        )


_Wording = tuple[WaitingReason, str, str]


def _capability(words: _Words, shortage: Shortage) -> _Wording:
    queue = shortage.queue
    assert queue is not None
    room = f"allows at most {words.left}" if shortage.too_large else f"has {words.left} left"
    message = f"{_subject(queue, words.own)} {room} and {words.needs}. "
    message += f"Its capability is {words.size}"
    if words.guaranteed != "0":
        message += f", of which other queues' guarantees keep {words.guaranteed}"
    higher = _amount(shortage.size + shortage.needed - shortage.available)
    ask = "" if queue.namespace else "ask an administrator to "
    step = f'{words.first_step}, or {ask}raise the capability of "{queue.name}" to {higher}.'
    reason = WaitingReason.QUEUE_FULL if queue is words.own else WaitingReason.ANCESTOR_FULL
    return reason, f"{message}.", step


def _guarantees(words: _Words, _: Shortage) -> _Wording:
    message = (
        f"Other queues' guarantees keep {words.guaranteed} of the cluster's "
        f"{words.size}. That leaves this queue {words.left} and {words.needs}."
    )
    step = f"{words.first_step}, or ask an administrator to lower those guarantees."
    return WaitingReason.GUARANTEED, message, step


def _share(words: _Words, _: Shortage) -> _Wording:
    message = (
        f"By its weight the queue's share of the cluster is {words.size} while other queues are "
        f"busy. It has {words.left} of that left and {words.needs}."
    )
    step = "Wait for jobs to finish, or ask an administrator to raise the queue's weight."
    return WaitingReason.SHARE_USED, message, step


def _overcommit(words: _Words, _: Shortage) -> _Wording:
    message = (
        f"The overcommit plugin lets running and admitted jobs have {words.size} in all. "
        f"It has {words.left} left and {words.needs}."
    )
    step = f"{words.first_step}, or ask an administrator to raise overcommit-factor."
    return WaitingReason.OVERCOMMIT, message, step


def _cluster(words: _Words, shortage: Shortage) -> _Wording:
    which = "in all" if shortage.too_large else "free"
    message = f"The Nodes have {words.left} {which} and {words.needs}."
    step = f"{words.first_step}, or ask an administrator for more Nodes."
    return WaitingReason.NODES_FULL, message, step


def _largest_node(words: _Words, shortage: Shortage) -> _Wording:
    message = f"The largest Node has {words.left} and one pod needs {_amount(shortage.needed)}."
    step = "Use smaller pods, or ask an administrator for larger Nodes."
    return WaitingReason.NODES_FULL, message, step


def _fragments(words: _Words, _: Shortage) -> _Wording:
    message = (
        f"The free room is spread over too many Nodes. Pods of {words.size} each can use "
        f"{words.left} of it and {words.needs}."
    )
    return WaitingReason.NODES_FULL, message, "Wait for jobs to finish, or use smaller pods."


_WORDINGS: dict[Limit, Callable[[_Words, Shortage], _Wording]] = {
    Limit.CAPABILITY: _capability,
    Limit.GUARANTEES: _guarantees,
    Limit.SHARE: _share,
    Limit.OVERCOMMIT: _overcommit,
    Limit.CLUSTER: _cluster,
    Limit.LARGEST_NODE: _largest_node,
    Limit.FRAGMENTS: _fragments,
}


def _amount(amount: int) -> str:
    """A share or a factor can give a fraction, which `quantity_text` would write in nano-units."""
    if amount % 10**9 and amount > 10**9:
        return decimal_text(amount - amount % 10**7)
    return quantity_text(amount)


def _subject(node: QueueNode, own: QueueNode | None) -> str:
    return f'Queue "{node.name}"' if node is own else f'Ancestor queue "{node.name}"'
