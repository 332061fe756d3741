"""Why a PodGroup waits. A message names only its queue and that queue's ancestors."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from queueledger.domain.accounting.facts import PodFact, ResourceClaimFact
from queueledger.domain.quantities import Resources, quantity_text, remainder, total
from queueledger.domain.queues.headroom import HeadroomTree, QueueNode
from queueledger.domain.queues.model import CLOSED, CLOSING
from queueledger.domain.queues.pending_order import INQUEUE, WAITING, PodGroupView, needs_of

_ADMITTED = (INQUEUE, "Unknown")


class WaitingReason(StrEnum):
    NOT_WAITING = "NotWaiting"
    NOT_FOUND = "QueueNotFound"
    NOT_READY = "QueueNotReady"
    CLOSED = "QueueClosed"
    NOT_LEAF = "QueueHasChildren"
    GANG_TOO_LARGE = "GangTooLarge"
    QUEUE_FULL = "QueueFull"
    ANCESTOR_FULL = "AncestorFull"
    GANG_INCOMPLETE = "GangIncomplete"
    SCHEDULER = "SchedulerMessage"
    UNEXPLAINED = "NoLimitReached"


@dataclass(frozen=True, slots=True)
class Cause:
    reason: WaitingReason
    message: str
    queue: str | None = None
    resource: str | None = None


def causes_of(
    tree: HeadroomTree,
    group: PodGroupView,
    pods: Sequence[PodFact],
    claims: Mapping[str, ResourceClaimFact],
) -> list[Cause]:
    """The most decisive first, and never none. `pods` are the group's, and `claims` theirs."""
    phase = group.fact.phase
    if phase not in (*WAITING, "Unknown"):
        return [Cause(WaitingReason.NOT_WAITING, f"It is {phase}.")]
    causes: list[Cause] = []
    if node := tree.queue_of(group.namespace, group.fact.queue):
        causes += _queue_faults(tree, node)
        causes += _shortages(node, group, pods, claims)
    else:
        message = f"Its queue {group.fact.queue} does not exist; create it, or name another."
        causes.append(Cause(WaitingReason.NOT_FOUND, message, group.fact.queue))
    # A Job gets its pods only once it is admitted, so until then having none is no fault.
    if len(pods) < group.fact.min_member and (pods or phase == INQUEUE):
        message = f"Its gang needs {group.fact.min_member} pods to start, and has {len(pods)}."
        causes.append(Cause(WaitingReason.GANG_INCOMPLETE, message))
    for condition in group.fact.conditions:
        if (condition.type, condition.status) == ("Unschedulable", "True") and condition.message:
            causes.append(
                Cause(WaitingReason.SCHEDULER, f"The scheduler says: {condition.message}")
            )
    message = "No queue limit holds it back. It waits for its turn, or for nodes with room."
    return causes or [Cause(WaitingReason.UNEXPLAINED, message)]


def _queue_faults(tree: HeadroomTree, node: QueueNode) -> Iterator[Cause]:
    if not node.in_force:
        ready = next((each.message for each in node.conditions if each.type == "Ready"), "")
        message = f"Its queue {node.name} is not ready: {ready or 'no controller has seen it yet'}"
        yield Cause(WaitingReason.NOT_READY, message, node.name)
    # Closing cascades, so the highest closed queue is the one to reopen.
    if closed := [each for each in node.chain() if each.state in (CLOSING, CLOSED)]:
        message = f"{_called(closed[-1], node)} is {closed[-1].state}; reopen it, or use another."
        yield Cause(WaitingReason.CLOSED, message, closed[-1].name)
    if tree.hierarchical and not node.is_leaf:
        message = f"Its queue {node.name} has children; only a queue without any runs work."
        yield Cause(WaitingReason.NOT_LEAF, message, node.name)


def _shortages(
    node: QueueNode,
    group: PodGroupView,
    pods: Sequence[PodFact],
    claims: Mapping[str, ResourceClaimFact],
) -> Iterator[Cause]:
    """For each resource, the queue in its chain that is furthest from having room."""
    size = group.fact.min_member
    gang = needs_of(group.fact.min_resources) or _least_needs(
        [needs_of(pod.requests) for pod in pods], size
    )
    bound = (pod for pod in pods if pod.node and pod.phase in ("Pending", "Running"))
    lacking = remainder(gang, total(needs_of(pod.requests) for pod in bound))
    gang_devices, lacking_devices = _claimed(group, pods, claims)
    gang, lacking = gang | gang_devices, lacking | lacking_devices
    for resource, amount in sorted(lacking.items()):
        # From the top, so that a tie goes to the ancestor that a limit is inherited from.
        chain = [each for each in node.chain() if resource in each.ceiling][::-1]
        if not chain:
            continue
        lowest = min(chain, key=lambda each: each.ceiling[resource])
        if gang[resource] > lowest.ceiling[resource]:
            message = (
                f"{_called(lowest, node)} can never hold its gang, which needs "
                f"{quantity_text(gang[resource])} {resource}: {_limit(lowest, resource)}. "
                "Shrink the gang, or have the limit raised."
            )
            yield Cause(WaitingReason.GANG_TOO_LARGE, message, lowest.name, resource)
            continue
        room = {each.name: _room(each, resource, group) for each in chain}
        fullest = min(chain, key=lambda each: room[each.name])
        if amount > room[fullest.name]:
            message = (
                f"{_called(fullest, node)} has {quantity_text(max(room[fullest.name], 0))} "
                f"{resource} left and the gang needs {quantity_text(amount)}: "
                f"{_limit(fullest, resource)}."
            )
            reason = WaitingReason.QUEUE_FULL if fullest is node else WaitingReason.ANCESTOR_FULL
            yield Cause(reason, message, fullest.name, resource)


def _claimed(
    group: PodGroupView, pods: Sequence[PodFact], claims: Mapping[str, ResourceClaimFact]
) -> tuple[Resources, Resources]:
    """The devices that the gang claims, and those of them that its queue needs room for."""
    gang = sorted(pods, key=lambda pod: (not pod.node, len(pod.claims)))[
        : max(group.fact.min_member, 1)
    ]
    names = {name for pod in gang for name in pod.claims if name != pod.extended_claim}
    own = [claims[name] for name in names & claims.keys()]
    needed = total(needs_of(claim.requested) for claim in own)
    if group.fact.phase not in _ADMITTED:  # Volcano then counts even a claim that is in use.
        return needed, needed
    return needed, total(needs_of(claim.requested) for claim in own if not claim.allocated)


def _least_needs(requests: Sequence[Resources], size: int) -> Resources:
    """Of each resource, the least that `size` of these pods ask for."""
    return {
        name: sum(sorted(request.get(name, 0) for request in requests)[: max(size, 1)])
        for name in total(requests)
    }


def _room(node: QueueNode, resource: str, group: PodGroupView) -> int:
    """Room kept for admitted groups stands only in the way of those not yet admitted."""
    kept = 0 if group.fact.phase in _ADMITTED else node.load.admitted.get(resource, 0)
    return node.ceiling[resource] - node.load.allocated.get(resource, 0) - kept


def _limit(node: QueueNode, resource: str) -> str:
    ceiling = quantity_text(node.ceiling[resource])
    if node.limits.capability.get(resource) == node.ceiling[resource]:
        return f"its capability is {ceiling}"
    return f"other queues' guarantees leave it {ceiling} of what {node.parent} may hold"


def _called(node: QueueNode, own: QueueNode) -> str:
    return f"Its queue {node.name}" if node is own else f"Its queue's ancestor {node.name}"
