"""Mirrors, the cluster Queues that put NamespaceQueues' grants in force, and a safe write order."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from queueledger.domain.quantities import Resources, common
from queueledger.domain.queues.converters import Json, limits_of, policy_of, policy_spec
from queueledger.domain.queues.limits import SHARED, Limits, grain, summed, tightest
from queueledger.domain.queues.model import (
    ROOT,
    Grant,
    Grants,
    SchedulingPolicy,
    is_cluster,
)
from queueledger.domain.queues.references import (
    CLUSTER_PREFIX,
    PARENT_PREFIX,
    QueueRef,
    mirror_name,
)
from queueledger.domain.queues.tree import tree_of

MANAGED_BY = {"app.kubernetes.io/managed-by": "queueledger"}

_FIELDS = {"parent", "weight", "capability", *SHARED, *policy_spec(SchedulingPolicy()), "affinity"}
# Beyond this Volcano's int64 wraps around.
_MOST_GRAINS = 2**62


@dataclass(frozen=True, slots=True)
class Mirror:
    name: str
    namespace: str
    owner: str
    parent: str
    limits: Limits
    policy: SchedulingPolicy
    stray: bool = False
    """Whether its spec holds something that no grant gives."""

    @property
    def is_leaf(self) -> bool:
        return not self.name.startswith(PARENT_PREFIX)

    def spec(self) -> dict[str, Any]:
        return {
            "parent": self.parent,
            "weight": 1,
            **self.limits.spec(),
            **policy_spec(self.policy),
        }


Mirrors = Mapping[str, Mirror]


@dataclass(frozen=True, slots=True)
class MirrorPlan:
    """Each step, taken in this order, leaves a tree that is valid if the first one was."""

    remove: list[Mirror]
    shrink: list[Mirror]
    grow: list[Mirror]
    """Changed or new."""

    def __bool__(self) -> bool:
        return bool(self.remove or self.shrink or self.grow)


def mirror_of(queue: Json) -> Mirror | None:
    """None for a Queue that is not one of our mirrors."""
    metadata, spec = queue["metadata"], queue.get("spec") or {}
    if not (owner := QueueRef.from_mirror(metadata["name"], metadata.get("annotations", {}))):
        return None
    limits, invalid = limits_of(spec)
    stray = bool(invalid or spec.keys() - _FIELDS or spec.get("weight", 1) != 1)
    parent = spec.get("parent") or ROOT
    return Mirror(metadata["name"], *owner, parent, limits, policy_of(spec), stray)


def mirrors_for(namespace: str, grants: Grants) -> dict[str, Mirror]:
    parents = {grant.parent for grant in grants.values()}
    mirrors = {}
    for owner, grant in grants.items():
        name = mirror_name(namespace, owner, parent=owner in parents)
        parent = (
            grant.parent.removeprefix(CLUSTER_PREFIX)
            if is_cluster(grant.parent)
            else mirror_name(namespace, grant.parent, parent=True)
        )
        kinds = ("capability", *SHARED)
        limits = Limits(*(_countable(grant.limits.of(kind)) for kind in kinds))
        mirrors[name] = Mirror(name, namespace, owner, parent, limits, grant.policy)
    return mirrors


def grants_in(mirrors: Mirrors) -> dict[str, Grant]:
    """The grants that these mirrors put in force."""
    grants = {}
    for mirror in mirrors.values():
        parent = mirrors.get(mirror.parent)
        if parent or not mirror.parent.startswith(PARENT_PREFIX):
            reference = parent.owner if parent else CLUSTER_PREFIX + mirror.parent
            grants[mirror.owner] = Grant(reference, mirror.limits, mirror.policy)
    return {
        name: grant for name, grant in grants.items() if is_cluster(tree_of(grants).path(name)[-1])
    }


def shares_of(grants: Grants) -> dict[str, Limits]:
    """What a namespace holds of each cluster Queue that it is attached to."""
    tops = [grant for grant in grants.values() if is_cluster(grant.parent)]
    return {
        parent.removeprefix(CLUSTER_PREFIX): summed(
            top.limits for top in tops if top.parent == parent
        )
        for parent in {top.parent for top in tops}
    }


def plan(actual: Mirrors, target: Mirrors) -> MirrorPlan:
    """Remove and shrink from the leaves up, then grow and create from the top down.

    A mirror never changes parent: it is removed, with all below it, and made again.
    """
    if actual == target:
        return MirrorPlan([], [], [])
    remove, shrink, kept = [], [], {}
    for name in sorted(actual, key=lambda name: -len(_chain(actual, name))):
        mirror = actual[name]
        chain = _chain(actual, name)
        if any(
            each.name not in target or target[each.name].parent != each.parent for each in chain
        ):
            remove.append(mirror)
            continue
        old, new = mirror.limits, target[name].limits
        ceiling = tightest(each.limits.capability for each in _chain(target, name))
        least = Limits(
            old.capability | common(old.capability, ceiling),
            *(common(old.of(kind), new.of(kind)) for kind in SHARED),
        )
        if least != old:
            mirror = replace(target[name], limits=least)
            shrink.append(mirror)
        kept[name] = mirror
    top_down = sorted(target, key=lambda name: len(_chain(target, name)))
    return MirrorPlan(
        remove, shrink, [target[name] for name in top_down if kept.get(name) != target[name]]
    )


def _chain(mirrors: Mirrors, name: str) -> list[Mirror]:
    return [mirrors[each] for each in tree_of(mirrors).path(name) if each in mirrors]


def _countable(resources: Resources) -> Resources:
    return {name: min(amount, _MOST_GRAINS * grain(name)) for name, amount in resources.items()}
