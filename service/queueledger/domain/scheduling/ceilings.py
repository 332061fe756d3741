"""The most that the scheduler lets each queue hold, and what weights entitle it to."""

from collections.abc import Mapping
from fractions import Fraction

from queueledger.domain.quantities import Resources, total
from queueledger.domain.queues.limits import tightest
from queueledger.domain.queues.model import ROOT, ClusterQueue
from queueledger.domain.queues.tree import tree_of


def flat_ceilings(queues: Mapping[str, ClusterQueue], size: Resources) -> dict[str, Resources]:
    """Without the hierarchy, every queue's guarantee comes out of the cluster, parents' too."""
    return _among(list(queues.values()), size)


def tree_ceilings(queues: Mapping[str, ClusterQueue]) -> dict[str, Resources]:
    """For the queues below the root. The root is unlimited, whatever the cluster's size."""
    tree = tree_of({name: queue for name, queue in queues.items() if name != ROOT})
    ceilings: dict[str, Resources] = {ROOT: {}}
    for name in tree.subtree(ROOT):
        ceilings |= _among([queues[child] for child in tree.children(name)], ceilings[name])
    return ceilings


def _among(siblings: list[ClusterQueue], pool: Resources) -> dict[str, Resources]:
    guaranteed = total(queue.limits.guarantee for queue in siblings)
    free = {name: max(amount - guaranteed.get(name, 0), 0) for name, amount in pool.items()}
    ceilings = {}
    for queue in siblings:
        own = {name: amount + queue.limits.guarantee.get(name, 0) for name, amount in free.items()}
        ceilings[queue.name] = tightest([own, queue.limits.capability])
    return ceilings


def by_weight(
    amount: int, weights: Mapping[str, int], least: Mapping[str, int], most: Mapping[str, int]
) -> dict[str, Fraction]:
    """Divide `amount`. What one queue cannot take goes to the others, as under proportion."""
    shares: dict[str, Fraction] = {}
    open_ = {name: weight for name, weight in weights.items() if weight}
    while open_:
        each = Fraction(max(amount - sum(shares.values()), 0), sum(open_.values()))
        offers = {name: each * weight for name, weight in open_.items()}
        short = {name: least[name] for name in open_ if offers[name] < least.get(name, 0)}
        full = {name: most[name] for name in open_ if offers[name] > most.get(name, amount)}
        # Settle the larger correction first, since it can make the other unnecessary.
        missing = sum(short[name] - offers[name] for name in short)
        spare = sum(offers[name] - full[name] for name in full)
        settled = (short if missing > spare else full) or offers
        shares |= {name: Fraction(share) for name, share in settled.items()}
        open_ = {name: weight for name, weight in open_.items() if name not in settled}
    return shares
