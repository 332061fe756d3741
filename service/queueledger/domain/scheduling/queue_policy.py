"""What the capacity and proportion plugins decide: the order of queues, limits and victims."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from queueledger.domain.quantities import Resources, common, largest, remainder
from queueledger.domain.queues.model import OPEN, ROOT
from queueledger.domain.queues.tree import tree_of
from queueledger.domain.scheduling.ceilings import by_weight, flat_ceilings, tree_ceilings
from queueledger.domain.scheduling.state import PODS, ClusterState, Pod


def halt_cause(state: ClusterState) -> str:
    """Why a scheduler with the hierarchy on would schedule nothing at all, and the remedy."""
    queues = {name: queue for name, queue in state.queues.items() if name != ROOT}
    tree = tree_of(queues)
    for name in queues:
        if tree.path(name)[-1] != ROOT:
            return f'the parents of Queue "{name}" do not lead to root; correct its spec.parent'
    for group in state.groups:
        if tree.children(group.queue):
            return (
                f'PodGroup "{"/".join(group.key)}" is on Queue "{group.queue}", which has '
                "children; delete it, or move the children"
            )
    return ""


class QueuePolicy:
    """For each queue that has a PodGroup, `requested` is what it has `held` and waits for."""

    def __init__(
        self, state: ClusterState, held: Mapping[str, Resources], requested: Mapping[str, Resources]
    ) -> None:
        self._queues, config = state.queues, state.config
        self._level = config.reclaim_level
        self._weighted = bool(config.plugin("proportion")) and not config.plugin("capacity")
        self._has_plugin = self._weighted or bool(config.plugin("capacity"))
        self.halted = config.hierarchical and bool(halt_cause(state))
        self.allocated: defaultdict[str, Counter[str]] = defaultdict(Counter)
        """With descendants, where the hierarchy is on."""
        self._tree = tree_of(state.queues if config.hierarchical else {})
        self._paths: dict[str, list[str]] = {}
        self.ceilings = (
            tree_ceilings(state.queues)
            if config.hierarchical
            else flat_ceilings(state.queues, state.size)
            if self._has_plugin
            else {}
        )
        self.deserved = (
            self._weighted_shares(state.size, requested)
            if self._weighted
            else {
                name: largest([queue.limits.deserved, queue.limits.guarantee])
                for name, queue in state.queues.items()
            }
        )
        for name, resources in held.items():
            self.charge(name, resources)
        self._parent_shares = {n: self._share(n) for n in state.queues if self._tree.children(n)}

    def _weighted_shares(
        self, size: Resources, requested: Mapping[str, Resources]
    ) -> dict[str, Resources]:
        shares: dict[str, Resources] = {name: {} for name in requested}
        for resource in {resource for each in requested.values() for resource in each}:
            most = {
                name: min(each.get(resource, 0), self.ceilings[name].get(resource, 0))
                for name, each in requested.items()
            }
            least = {
                name: min(self._queues[name].limits.guarantee.get(resource, 0), most[name])
                for name in requested
            }
            weights = {name: self._queues[name].weight for name in requested}
            for name, share in by_weight(size.get(resource, 0), weights, least, most).items():
                shares[name][resource] = int(share)
        return shares

    def path(self, queue: str) -> list[str]:
        """The queue and the ancestors that count, nearest first and without the root."""
        if queue not in self._paths:
            self._paths[queue] = [queue, *(n for n in self._tree.path(queue)[1:] if n != ROOT)]
        return self._paths[queue]

    def charge(self, queue: str, request: Resources, sign: int = 1) -> None:
        for name in self.path(queue):
            for resource, amount in request.items():
                self.allocated[name][resource] += sign * amount

    def share(self, queue: str) -> float:
        """Within a cycle Volcano updates only a leaf's, so one branch can take all that is free."""
        return self._parent_shares[queue] if queue in self._parent_shares else self._share(queue)

    def _share(self, queue: str) -> float:
        deserved = remainder(self.deserved.get(queue, {}), {})
        if not deserved.keys() - {PODS}:
            return 0 if self._weighted else 1
        return max(self.allocated[queue][name] / amount for name, amount in deserved.items())

    def precedes(self, first: str, second: str) -> bool:
        return self._rank(first, second) < self._rank(second, first)

    def _rank(self, name: str, other: str) -> tuple[object, ...]:
        queue = self._queues[name]
        if not self._has_plugin:
            return queue.created, name
        # Shares are compared where the two paths part.
        branch = next((n for n in reversed(self.path(name)) if n not in self.path(other)), name)
        has_no_share = not (self._weighted or self.deserved[branch])
        return -queue.policy.priority, self.share(branch), has_no_share, queue.created, name

    def is_open(self, queue: str) -> bool:
        return not self._has_plugin or (self._queues[queue].state == OPEN and not self.halted)

    def full_queue(
        self, queue: str, request: Resources, held: Mapping[str, Counter[str]] | None = None
    ) -> str:
        """The nearest queue whose ceiling has no room for `request` beside `held`."""
        held = self.allocated if held is None else held
        for name in self.path(queue):
            if _exceeds(held[name], request, self.ceilings.get(name, {})):
                return name
        return ""

    def may_allocate(self, queue: str, request: Resources) -> bool:
        if self._weighted and _exceeds(self.allocated[queue], request, self.deserved[queue]):
            return False
        return self.is_open(queue) and not self.full_queue(queue, request)

    def may_reclaim(self, queue: str, request: Resources) -> bool:
        if self._weighted or not self._has_plugin:
            return self.may_allocate(queue, request)
        if not self.is_open(queue) or self.full_queue(queue, request) == queue:
            return False
        # To be within the share in one resource is enough.
        return any(
            amount and self.allocated[name][resource] + amount <= self.deserved[name][resource]
            for name in self.path(queue)[: self._level + 1]
            for resource, amount in request.items()
            if resource != PODS and resource in self.deserved[name]
        )

    def victims(
        self, queue: str, request: Resources, candidates: Iterable[tuple[Pod, str]]
    ) -> list[Pod]:
        """Those of the pods, each with its queue, that a pod of `queue` may evict."""
        left: dict[str, Counter[str]] = {}
        found = []
        for pod, own in candidates:
            theirs = self.path(queue)[1 : self._level + 1]
            ancestors = self.path(own)[1 : self._level + 1]
            # Volcano skips a common ancestor only if it is equally far above both queues.
            judged = [own, *(n for at, n in enumerate(ancestors) if theirs[at : at + 1] != [n])]
            for name in judged:
                left.setdefault(name, self.allocated[name].copy())
            if self._weighted:
                is_victim = bool(remainder(left[own], self.deserved[own]))
            else:
                is_rival = bool(
                    set(theirs).isdisjoint(ancestors)
                    or self._has_share(own, pod.request)
                    or self._has_share(queue, request)
                )
                is_victim = (
                    is_rival
                    and any(n != PODS and each for n, each in common(request, pod.request).items())
                    and not remainder(
                        self._queues[own].limits.guarantee, remainder(left[own], pod.request)
                    )
                    and all(self._is_borrowing(name, left[name], pod.request) for name in judged)
                )
            if is_victim:
                found.append(pod)
                for name in judged:
                    left[name].subtract(pod.request)
        return found

    def _has_share(self, queue: str, request: Resources) -> bool:
        return any(common(request, self.deserved.get(queue, {})).values())

    def _is_borrowing(self, queue: str, held: Counter[str], request: Resources) -> bool:
        return not self._has_share(queue, request) or any(
            resource != PODS and request.get(resource) and held[resource] > amount
            for resource, amount in self.deserved[queue].items()
        )


def _exceeds(held: Counter[str], request: Resources, limit: Resources) -> bool:
    return any(
        amount and resource != PODS and held[resource] + amount > limit[resource]
        for resource, amount in request.items()
        if resource in limit
    )
