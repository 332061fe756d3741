"""Each queue's recent usage against its share, and how long its jobs waited."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Self

from queueledger.domain.quantities import Resources, largest, total
from queueledger.domain.queues.group_pods import PODS
from queueledger.domain.queues.limits import grain
from queueledger.domain.queues.load_tree import LoadTree
from queueledger.domain.queues.scheduler_plugins import PROPORTION

Place = tuple[str, str]
"""A workload's namespace, and the queue that it names."""


class ShareSource(StrEnum):
    DESERVED = "deserved"
    """The queue's own `deserved`, raised to its guarantee as the scheduler does."""
    CHILDREN = "children"
    """It sets neither, so it has the sum of its children's shares."""
    WEIGHT = "weight"
    """It sets neither, and the scheduler divides by weight: its part of what all queues used."""


class Standing(StrEnum):
    OVER = "over"
    AT = "at"
    UNDER = "under"


@dataclass(frozen=True)
class WaitSummary:
    """In seconds since each PodGroup was created. The percentiles are by nearest rank."""

    jobs: int
    mean: int
    median: int
    p95: int
    longest: int

    @classmethod
    def of(cls, waits: Iterable[int]) -> Self | None:
        if not (ordered := sorted(waits)):
            return None
        count = len(ordered)
        median, p95 = (ordered[math.ceil(count * percent / 100) - 1] for percent in (50, 95))
        return cls(count, (sum(ordered) + count // 2) // count, median, p95, ordered[-1])


@dataclass
class QueueShare:
    """All figures include the queue's descendants."""

    used: Counter[str] = field(default_factory=Counter)
    deserved: Resources = field(default_factory=dict)
    source: ShareSource | None = None
    started: list[int] = field(default_factory=list)
    """How long each job that started recently had waited."""
    waiting: list[int] = field(default_factory=list)

    def dominant(self) -> tuple[str, float] | None:
        """The resource of which it used the largest part of its share, and that part."""
        parts = [(name, self.used[name] / amount) for name, amount in sorted(self.deserved.items())]
        return max(parts, key=lambda part: part[1], default=None)


@dataclass(frozen=True)
class Activity:
    used: Mapping[Place, Resources]
    started: Mapping[Place, Sequence[int]]
    heirs: Mapping[Place, str]
    """For a queue that was deleted, its nearest ancestor that still exists."""


def standing_of(ratio: float) -> Standing:
    """To the nearest percent, which is how the ratio is shown."""
    percent = round(ratio * 100)
    return Standing.AT if percent == 100 else Standing.OVER if percent > 100 else Standing.UNDER


def queue_shares(
    tree: LoadTree,
    names: Collection[str],
    activity: Activity,
    waiting: Mapping[Place, Sequence[int]],
    *,
    whole: bool = True,
) -> dict[str, QueueShare]:
    """`names` has each queue after its parent.

    Unless `whole`, the figures are one tenant's, so no share may be derived from other tenants'.
    """
    shares = {name: QueueShare() for name in names}

    def counting(place: Place) -> list[str]:
        node = tree.queue_of(*place)
        # Or a tenant could wipe its usage off a parent by deleting the child.
        name = node.name if node else activity.heirs.get(place, "")
        return tree.ancestry(name) if name in shares else []

    own: dict[str, Counter[str]] = defaultdict(Counter)
    for place, used in activity.used.items():
        for depth, name in enumerate(counting(place)):
            shares[name].used.update(used)
            if not depth:
                own[name].update(used)
    for place, waits in activity.started.items():
        for name in counting(place):
            shares[name].started += waits
    for place, waits in waiting.items():
        for name in counting(place):
            shares[name].waiting += waits

    by_weight = {}
    if whole and tree.plugins.sharing == PROPORTION:
        wanting = {node.name for place in waiting if (node := tree.queue_of(*place))}
        by_weight = _divide_by_weight(tree, own, wanting)
    for name, share in reversed(shares.items()):
        share.used = Counter(_rounded(share.used))
        node = tree.nodes[name]
        if not node.in_force:
            continue
        deserved = largest([node.limits.deserved, node.limits.guarantee])
        deserved.pop(PODS, None)  # The ledger records no usage of it.
        if deserved:
            share.deserved, share.source = deserved, ShareSource.DESERVED
        elif whole or node.namespace:
            children = (shares[c.name] for c in tree.children_in_force(name) if c.name in shares)
            below = total(child.deserved for child in children)
            if below or by_weight.get(name):
                share.deserved = total([below, by_weight.get(name, {})])
                share.source = ShareSource.CHILDREN if below else ShareSource.WEIGHT
    return shares


def _divide_by_weight(
    tree: LoadTree, own: Mapping[str, Mapping[str, int]], wanting: set[str]
) -> dict[str, Resources]:
    """Divide each resource's usage among the queues that used it, or that have jobs waiting."""
    users: dict[str, set[str]] = defaultdict(set)
    for name, used in own.items():
        for resource in used:
            users[resource].add(name)
    parts: dict[str, Resources] = defaultdict(dict)
    for resource, names in users.items():
        used_by_all = sum(own[name][resource] for name in names)
        weights = {name: tree.nodes[name].scheduler_weight for name in names | wanting}
        all_weights = sum(weights.values())
        for name, weight in weights.items():
            parts[name][resource] = used_by_all * weight // all_weights
    return {name: _rounded(part) for name, part in parts.items()}


def _rounded(amounts: Mapping[str, int]) -> Resources:
    """To the unit in which Volcano counts each resource."""
    units = {name: grain(name) for name in amounts}
    nearest = {name: (amounts[name] + unit // 2) // unit * unit for name, unit in units.items()}
    return {name: amount for name, amount in sorted(nearest.items()) if amount}
