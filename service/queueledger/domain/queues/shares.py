"""How much of its deserved resources a queue holds. The scheduler serves the lowest share first."""

from collections.abc import Mapping
from typing import NamedTuple

from queueledger.domain.quantities import NANO, Resources, largest, total
from queueledger.domain.queues.group_pods import PODS
from queueledger.domain.queues.load_tree import LoadTree, QueueLoad
from queueledger.domain.queues.node_room import is_node_resource
from queueledger.domain.queues.queue_nodes import QueueNode
from queueledger.domain.queues.references import DEVICE_CLASS_PREFIX

Share = tuple[float, bool]
"""The share, and whether the queue deserves nothing, which puts it last among equals."""


def capacity_share(node: QueueNode, load: QueueLoad) -> Share:
    """Under the capacity plugin, a queue that deserves nothing counts as exactly at its share."""
    deserved = largest([node.limits.deserved, node.limits.guarantee])
    deserved = {name: each for name, each in deserved.items() if DEVICE_CLASS_PREFIX not in name}
    return (share_of(load, deserved), False) if deserved.keys() - {PODS} else (1.0, True)


def share_of(load: QueueLoad, deserved: Resources) -> float:
    held = _held(load)
    return max((held.get(name, 0) / each for name, each in deserved.items() if each), default=0.0)


def _held(load: QueueLoad) -> Resources:
    return load.allocated | {PODS: load.pods * NANO}


def unguaranteed(tree: LoadTree, node: QueueNode, cluster: Resources) -> Resources:
    """Without the hierarchy, a queue may have the cluster less all other queues' guarantees."""
    return {
        name: max(most - tree.guaranteed.get(name, 0), 0) + node.limits.guarantee.get(name, 0)
        for name, most in cluster.items()
        if is_node_resource(name)
    }


class _Claim(NamedTuple):
    weight: int
    least: Resources
    most: Resources


class ProportionShares:
    """The proportion plugin divides the cluster by weight among the queues that have PodGroups."""

    def __init__(self, tree: LoadTree, cluster: Resources) -> None:
        self._tree, self._cluster = tree, cluster
        self._loads = tree.own_loads()
        self._claims = {name: self._claim(tree.nodes[name]) for name in self._loads}
        self.deserved = self._divide(self._claims)

    def uncapped(self, node: QueueNode, more: Resources) -> Resources:
        """What a queue would deserve with `more` requested, and no limit but its weight."""
        claim = self._claim(node)._replace(most=total([self._request(node), more]))
        return self._divide(self._claims | {node.name: claim})[node.name]

    def _request(self, node: QueueNode) -> Resources:
        load = self._loads.get(node.name, QueueLoad())
        return total([_held(load), load.requested])

    def _claim(self, node: QueueNode) -> _Claim:
        pool, capability = unguaranteed(self._tree, node, self._cluster), node.limits.capability
        most = {
            name: min(amount, pool.get(name, 0), capability.get(name, amount))
            for name, amount in self._request(node).items()
        }
        return _Claim(node.scheduler_weight, node.limits.guarantee, most)

    def _divide(self, claims: Mapping[str, _Claim]) -> dict[str, Resources]:
        deserved: dict[str, Resources] = {name: {} for name in claims}
        for resource, whole in self._cluster.items():
            left, unmet = whole, dict(claims)
            # Each round shares out what the satisfied queues left over.
            while unmet and left > 0:
                offered, weights = left, sum(claim.weight for claim in unmet.values())
                before = len(unmet)
                for name, claim in list(unmet.items()):
                    had, most = deserved[name].get(resource, 0), claim.most.get(resource, 0)
                    amount = min(had + offered * claim.weight // weights, most)
                    amount = deserved[name][resource] = max(amount, claim.least.get(resource, 0))
                    left -= amount - had
                    if amount >= most:
                        del unmet[name]
                if len(unmet) == before:
                    break
        return deserved
