"""The devices that a waiting PodGroup's pods claim, as Volcano counts them against queues."""

from collections.abc import Iterable, Mapping, Sequence

from queueledger.domain.accounting.facts import PodFact, ResourceClaimFact
from queueledger.domain.quantities import Resources, total
from queueledger.domain.queues.group_pods import Demand, needs_of
from queueledger.domain.queues.pending_order import PodGroupView


def with_claims(
    demand: Demand,
    group: PodGroupView,
    pods: Sequence[PodFact],
    claims: Mapping[str, ResourceClaimFact],
) -> tuple[Demand, Resources]:
    """The demand with its claimed devices, and what it then needs in its own queue.

    Volcano 1.15 sees that a claim is already counted only in the queue itself, after admission.
    """
    live = [pod for pod in pods if pod.phase in ("Pending", "Running")]
    live = [pod for pod in live if not (demand.has_started and pod.node)]
    size = 1 if demand.has_started else max(group.fact.min_member, 1)
    gang = sorted(live, key=lambda pod: (not pod.node, len(pod.claims)))[:size]

    def claims_of(members: Iterable[PodFact]) -> list[ResourceClaimFact]:
        names = {name for pod in members for name in pod.claims if name != pod.extended_claim}
        return [claims[name] for name in names & claims.keys()]

    def devices(wanted: Iterable[ResourceClaimFact]) -> Resources:
        return total(needs_of(claim.requested) for claim in wanted)

    whole = devices(claims_of(gang))
    demand = demand._replace(whole=demand.whole | whole)
    if group.fact.phase in ("", "Pending"):
        needs = demand.needs | whole
        return demand._replace(needs=needs, to_admit=demand.to_admit | whole), needs
    unbound = claims_of(pod for pod in gang if not pod.node)
    new = devices(claim for claim in unbound if not claim.allocated)
    return demand._replace(needs=demand.needs | devices(unbound)), demand.needs | new
