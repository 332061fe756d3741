"""Why a PodGroup waits. A message names only its queue and that queue's ancestors."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from operator import itemgetter

from queueledger.domain.accounting.facts import PodFact, ResourceClaimFact
from queueledger.domain.quantities import Resources, quantity_text, remainder, total
from queueledger.domain.queues.headroom import HeadroomCalculator
from queueledger.domain.queues.load_tree import LoadTree
from queueledger.domain.queues.model import CLOSED, CLOSING
from queueledger.domain.queues.pending_order import INQUEUE, WAITING, PodGroupView, needs_of
from queueledger.domain.queues.queue_nodes import QueueNode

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
    tree: LoadTree,
    group: PodGroupView,
    pods: Sequence[PodFact],
    claims: Mapping[str, ResourceClaimFact],
) -> list[Cause]:
    """At least one cause, the most decisive first. `claims` are those of the group's `pods`."""
    phase = group.fact.phase
    if phase not in (*WAITING, "Unknown"):
        return [Cause(WaitingReason.NOT_WAITING, f"The PodGroup is {phase}, so it is not waiting.")]
    causes: list[Cause] = []
    if node := tree.queue_of(group.namespace, group.fact.queue):
        causes += _queue_problems(tree, node)
        causes += _shortages(tree, node, group, pods, claims)
    else:
        message = f'Queue "{group.fact.queue}" does not exist. Create it, or use another queue.'
        causes.append(Cause(WaitingReason.NOT_FOUND, message, group.fact.queue))
    # A Job gets its pods only once it is admitted, so until then it is normal to have none.
    if len(pods) < group.fact.min_member and (pods or phase == INQUEUE):
        message = (
            f"The gang needs {group.fact.min_member} pods to start and has {len(pods)}. "
            "Create the missing pods, or lower minMember."
        )
        causes.append(Cause(WaitingReason.GANG_INCOMPLETE, message))
    for condition in group.fact.conditions:
        if (condition.type, condition.status) == ("Unschedulable", "True") and condition.message:
            causes.append(
                Cause(WaitingReason.SCHEDULER, f"The scheduler says: {condition.message}")
            )
    message = "No queue limit blocks the PodGroup. It is waiting for its turn or for free nodes."
    return causes or [Cause(WaitingReason.UNEXPLAINED, message)]


def _queue_problems(tree: LoadTree, node: QueueNode) -> Iterator[Cause]:
    if not node.in_force:
        ready = next((each.message for each in node.conditions if each.type == "Ready"), "")
        detail = ready or "queueledger has not reconciled it yet; check that the reconciler runs."
        message = f'Queue "{node.name}" is not ready: {detail}'
        yield Cause(WaitingReason.NOT_READY, message, node.name)
    # Closing cascades, so the highest closed queue is the one to reopen.
    if closed := [each for each in tree.limiting(node) if each.state in (CLOSING, CLOSED)]:
        top = closed[-1]
        message = f"{_subject(top, node)} is {top.state}. Reopen it, or use another queue."
        yield Cause(WaitingReason.CLOSED, message, top.name)
    if tree.hierarchical and not tree.is_leaf(node):
        message = f'Queue "{node.name}" has child queues, so it runs no jobs. Use a leaf queue.'
        yield Cause(WaitingReason.NOT_LEAF, message, node.name)


def _shortages(
    tree: LoadTree,
    node: QueueNode,
    group: PodGroupView,
    pods: Sequence[PodFact],
    claims: Mapping[str, ResourceClaimFact],
) -> Iterator[Cause]:
    """For each resource that the gang cannot get, the queue or ancestor with the least room."""
    size = group.fact.min_member
    gang = needs_of(group.fact.min_resources) or _least_needs(
        [needs_of(pod.requests) for pod in pods], size
    )
    bound = (pod for pod in pods if pod.node and pod.phase in ("Pending", "Running"))
    lacking = remainder(gang, total(needs_of(pod.requests) for pod in bound))
    gang_devices, lacking_devices, new_devices = _claimed(group, pods, claims)
    gang, lacking = gang | gang_devices, lacking | lacking_devices
    headroom = HeadroomCalculator(tree)
    # From the top, so that a tie goes to the ancestor that a limit is inherited from.
    ceilings = [(each, headroom.of(each).ceiling) for each in reversed(tree.limiting(node))]
    for resource, amount in sorted(lacking.items()):
        limits = [(each, ceiling[resource]) for each, ceiling in ceilings if resource in ceiling]
        if not limits:
            continue
        lowest, most = min(limits, key=itemgetter(1))
        if gang[resource] > most:
            message = (
                f"{_subject(lowest, node)} can hold at most {quantity_text(most)} {resource} "
                f"and the gang needs {quantity_text(gang[resource])}. "
                f"{_explain_ceiling(headroom, lowest, resource)} "
                "Make the gang smaller, or ask for a higher limit."
            )
            yield Cause(WaitingReason.GANG_TOO_LARGE, message, lowest.name, resource)
            continue
        rooms = [(each, most - _used(tree, each, resource, group)) for each, most in limits]
        own = new_devices.get(resource, 0) if resource in gang_devices else amount
        needs = [(each, room, own if each is node else amount) for each, room in rooms]
        fullest, room, needed = min(needs, key=lambda each: each[1] - each[2])
        if needed > max(room, 0):
            message = (
                f"{_subject(fullest, node)} has {quantity_text(max(room, 0))} {resource} left "
                f"and the gang needs {quantity_text(needed)}. "
                f"{_explain_ceiling(headroom, fullest, resource)} "
                "Wait for other jobs to finish, or ask for a higher limit."
            )
            reason = WaitingReason.QUEUE_FULL if fullest is node else WaitingReason.ANCESTOR_FULL
            yield Cause(reason, message, fullest.name, resource)


def _claimed(
    group: PodGroupView, pods: Sequence[PodFact], claims: Mapping[str, ResourceClaimFact]
) -> tuple[Resources, Resources, Resources]:
    """The gang's claimed devices: all, those that ancestors need room for, and its own queue.

    Volcano 1.15 sees that a claim is already counted only in the queue itself, after admission.
    """
    gang = sorted(pods, key=lambda pod: (not pod.node, len(pod.claims)))[
        : max(group.fact.min_member, 1)
    ]

    def claims_of(members: Iterable[PodFact]) -> list[ResourceClaimFact]:
        names = {name for pod in members for name in pod.claims if name != pod.extended_claim}
        return [claims[name] for name in names & claims.keys()]

    def devices(wanted: Iterable[ResourceClaimFact]) -> Resources:
        return total(needs_of(claim.requested) for claim in wanted)

    whole = devices(claims_of(gang))
    if group.fact.phase not in _ADMITTED:
        return whole, whole, whole
    unbound = claims_of(pod for pod in gang if not pod.node)
    return whole, devices(unbound), devices(claim for claim in unbound if not claim.allocated)


def _least_needs(requests: Sequence[Resources], size: int) -> Resources:
    """Of each resource, the least that `size` of these pods ask for."""
    return {
        name: sum(sorted(request.get(name, 0) for request in requests)[: max(size, 1)])
        for name in total(requests)
    }


def _used(tree: LoadTree, node: QueueNode, resource: str, group: PodGroupView) -> int:
    """Room reserved for admitted PodGroups blocks only those that are not yet admitted."""
    load = tree.loads[node.name]
    reserved = 0 if group.fact.phase in _ADMITTED else load.admitted.get(resource, 0)
    return load.allocated.get(resource, 0) + reserved


def _explain_ceiling(headroom: HeadroomCalculator, node: QueueNode, resource: str) -> str:
    ceiling = headroom.of(node).ceiling[resource]
    if node.limits.capability.get(resource) == ceiling:
        return f"Its capability is {quantity_text(ceiling)}."
    allowed = headroom.of(headroom.tree.nodes[node.parent]).ceiling[resource]
    return (
        f'Queue "{node.parent}" allows {quantity_text(allowed)}; '
        f"other queues' guarantees leave {quantity_text(ceiling)}."
    )


def _subject(node: QueueNode, own: QueueNode) -> str:
    return f'Queue "{node.name}"' if node is own else f'Ancestor queue "{node.name}"'
