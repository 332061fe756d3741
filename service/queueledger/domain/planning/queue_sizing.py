"""The Queues that a cluster should have: one parent as large as its Nodes, and weights as shares.

Each Queue that takes workloads gets a parent of its own, which holds its share. The team's
NamespaceQueues can then stand beside the Queue and use the same share. Directly under the common
parent it could not be reclaimed from: ancestorReclaimLevel would ask whether that parent is over
its share, which it never is.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

from queueledger.domain.errors import InputError
from queueledger.domain.planning.snapshot import CLUSTER_PARENT, PLANNED, SHARE_PARENT, Snapshot
from queueledger.domain.quantities import NANO, Resources, common, largest, quantity_texts
from queueledger.domain.queues.converters import Json, cluster_queue_of, policy_spec
from queueledger.domain.queues.limits import SHARED, Limits, summed, widest
from queueledger.domain.queues.model import CLOSED, CLOSING, ROOT, ClusterQueue
from queueledger.domain.queues.references import DEFAULT_QUEUE
from queueledger.domain.queues.tree import tree_of
from queueledger.domain.scheduling.ceilings import by_weight
from queueledger.domain.scheduling.state import PODS

DEFAULT_PARENT = "all-queues"
QUEUE_TYPE = {"apiVersion": "scheduling.volcano.sh/v1beta1", "kind": "Queue"}

_ACCELERATOR = re.compile(
    r".+/(?!.*(memory|cores?)).*(gpu|mig-|[nt]pu|ascend|neuron|gaudi|mlu)", re.I
)


def shared_resources(size: Resources) -> list[str]:
    """Accelerators, or else cpu.

    A queue may reclaim while it is within its share of any one resource. With shares of both GPUs
    and cpu, two queues that have borrowed GPUs would evict each other's pods without end.
    """
    offered = [name for name in sorted(size) if size[name]]
    return [*filter(_ACCELERATOR.match, offered)] or [name for name in offered if name == "cpu"]


def sized_parent(snapshot: Snapshot) -> str:
    """The Queue that already stands for the whole cluster, if there is one."""
    tops, size = snapshot.tree.children(ROOT), snapshot.state.size
    for name in sorted(tops, key=lambda name: snapshot.planned_as(name) != CLUSTER_PARENT):
        queue = snapshot.state.queues[name]
        is_whole = any(queue.limits.capability.get(n) == size[n] for n in shared_resources(size))
        if snapshot.planned_as(name) == CLUSTER_PARENT or (
            snapshot.tree.children(name) and not queue.allowed and (is_whole or len(tops) == 1)
        ):
            return name
    return ""


def sized_queues(snapshot: Snapshot, parent: str, resources: Sequence[str]) -> dict[str, Json]:
    """The Queues to create or change, as they should be."""
    return _Sizing(snapshot, parent, resources).objects()


class _Sizing:
    def __init__(self, snapshot: Snapshot, top: str, resources: Sequence[str]) -> None:
        self._snapshot, self._top = snapshot, top
        self._size = {name: amount - amount % NANO for name, amount in snapshot.state.size.items()}
        self._queues = dict(snapshot.cluster_queues)
        self._made: dict[str, str] = {}
        self._gather()
        self._tree = tree_of(self._queues)
        members = self._tree.subtree(top)
        for name in reversed(members):
            self._cover_children(name)
        for resource in resources:
            self._divide(top, resource, self._size[resource])
        for name in reversed(members):
            self._cover_children(name)
        self._divide_pods(resources)
        limits = self._queues[top].limits
        bounded = {n: self._size[n] for n in (*resources, *limits.guarantee) if self._size.get(n)}
        # Volcano refuses a parent that is smaller than its children's shares.
        capability = largest([bounded, common(limits.deserved, bounded)])
        capability |= {n: a for n, a in limits.deserved.items() if a > limits.capability.get(n, a)}
        self._set(top, capability=limits.capability | capability)
        for name in members[1:]:
            own = self._queues[name].limits.capability
            self._set(name, capability=own | common(own, capability))

    def _gather(self) -> None:
        snapshot, top = self._snapshot, self._top
        if top not in self._queues:
            self._queues[top], self._made[top] = ClusterQueue(top), CLUSTER_PARENT
        elif self._queues[top].parent != ROOT or self._queues[top].allowed or top in snapshot.users:
            raise InputError(
                f'Queue "{top}" is in use, opted in or not under root, so it cannot stand for the '
                "whole cluster; give another name in --parent"
            )
        for name, queue in snapshot.cluster_queues.items():
            if name == top or queue.state in (CLOSING, CLOSED):
                continue
            parent = top if queue.parent == ROOT else queue.parent
            if snapshot.has_reclaim_level and self._needs_share_parent(name, parent):
                own = f"{name}-share"
                while own in self._queues and not self._is_spare(own):
                    own += "-2"
                # Its NamespaceQueues must not escape the limits that the team had.
                limits = Limits(queue.limits.capability)
                self._queues[own] = ClusterQueue(own, parent, limits, queue.policy)
                self._made[own], parent = SHARE_PARENT, own
            if name not in self._made:
                self._queues[name] = replace(queue, parent=parent)

    def _needs_share_parent(self, name: str, parent: str) -> bool:
        snapshot = self._snapshot

        def takes_work(name: str) -> bool:
            is_parent = snapshot.tree.children(name) or snapshot.planned_as(name)
            is_opted_in = snapshot.state.queues[name].allowed and name not in snapshot.users
            return not (is_parent or is_opted_in)

        if parent not in self._queues or not takes_work(name):
            return False
        if parent == self._top:
            return True
        # Leaves at one depth can reclaim from each other as they are.
        is_pool = self._queues[parent].allowed or self._is_share_parent(parent)
        return not (is_pool or all(map(takes_work, snapshot.tree.children(parent))))

    def _is_spare(self, name: str) -> bool:
        """Whether an earlier plan made it, and it was never used or has been left."""
        snapshot = self._snapshot
        return snapshot.planned_as(name) == SHARE_PARENT and not snapshot.tree.children(name)

    def _set(self, name: str, **limits: Resources) -> None:
        queue = self._queues[name]
        self._queues[name] = replace(queue, limits=replace(queue.limits, **limits))

    def _cover_children(self, name: str) -> None:
        below = summed(self._queues[child].limits for child in self._tree.children(name))
        covering = widest(self._queues[name].limits, below)
        self._set(name, deserved=covering.deserved, guarantee=covering.guarantee)

    def _weight(self, name: str) -> int:
        """The proportion plugin ignores parents, so only the Queues that take workloads count."""
        queue, snapshot = self._queues[name], self._snapshot
        if children := self._tree.children(name):
            return sum(map(self._weight, children))
        is_unused = (name == DEFAULT_QUEUE or snapshot.planned_as(name)) and not (
            name in snapshot.users or queue.allowed
        )
        return 0 if is_unused or queue.state in (CLOSING, CLOSED) else queue.weight

    def _divide(self, name: str, resource: str, amount: int) -> None:
        deserved = self._queues[name].limits.deserved
        amount = max(amount, deserved.get(resource, 0))
        if amount:
            self._set(name, deserved=deserved | {resource: amount})
        if self._is_share_parent(name) or self._queues[name].allowed:
            return
        limits = {child: self._queues[child].limits for child in self._tree.children(name)}
        least = {child: each.deserved.get(resource, 0) for child, each in limits.items()}
        most = {child: each.capability.get(resource, amount) for child, each in limits.items()}
        # Under the capacity plugin, a share that is written down is the one in force.
        if self._snapshot.state.config.plugin("capacity"):
            most |= {child: share for child, share in least.items() if share}
        weights = {child: self._weight(child) for child in limits}
        unweighted = sum(least[child] for child in limits if not weights[child])
        shares = _whole(by_weight(max(amount - unweighted, 0), weights, least, most))
        for child in limits:
            self._divide(child, resource, shares.get(child, 0))

    def _is_share_parent(self, name: str) -> bool:
        return (self._made.get(name) or self._snapshot.planned_as(name)) == SHARE_PARENT

    def _divide_pods(self, resources: Sequence[str]) -> None:
        """Reclaim takes any pod that asks for nothing in its queue's share. All ask for `pods`."""
        for name in reversed(self._tree.subtree(self._top)):
            self._cover_children(name)
            deserved = self._queues[name].limits.deserved
            part = max(Fraction(deserved.get(each, 0), self._size[each]) for each in resources)
            is_grouping = self._tree.children(name) and not self._is_share_parent(name)
            if part and PODS not in deserved and not is_grouping:
                pods = max(int(part * self._size.get(PODS, 0)) // NANO, 1) * NANO
                self._set(name, deserved=deserved | {PODS: pods})

    def objects(self) -> dict[str, Json]:
        objects = {}
        for name in self._tree.subtree(self._top):
            queue, present = self._queues[name], self._snapshot.queue_objects.get(name)
            if present is None:
                metadata = {"name": name, "annotations": {PLANNED: self._made[name]}}
                spec = {"weight": 1, **policy_spec(queue.policy)}
                present = {**QUEUE_TYPE, "metadata": metadata, "spec": spec}
            elif queue == self._snapshot.cluster_queues[name]:
                continue
            objects[name] = with_limits(present, queue.limits, parent=queue.parent)
        return objects


def with_limits(queue: Json, limits: Limits, **fields: Any) -> Json:
    """The amounts that do not change stay as they were written."""
    spec, present = dict(queue.get("spec") or {}) | fields, cluster_queue_of(queue).limits
    for kind in ("capability", *SHARED):
        old, new = present.of(kind), limits.of(kind)
        if old != new:
            written = (spec.get(kind) or {}).get("resource", spec.get(kind)) or {}
            texts = quantity_texts(new) | {n: written[n] for n in new if old.get(n) == new[n]}
            spec[kind] = {"resource": texts} if kind == "guarantee" else texts
            if not texts:
                del spec[kind]
    return {**queue, "spec": spec}


def _whole(shares: Mapping[str, Fraction]) -> dict[str, int]:
    """Whole units with the same sum. The largest remainders are rounded up."""
    whole = {name: share // NANO * NANO for name, share in shares.items()}
    spare = int(sum(shares.values()) - sum(whole.values())) // NANO
    for name in sorted(whole, key=lambda name: (whole[name] - shares[name], name))[:spare]:
        whole[name] += NANO
    return whole
