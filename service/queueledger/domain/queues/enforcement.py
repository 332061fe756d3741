"""Whether the scheduler honours the guarantees and shares under a cluster Queue.

Guarantees are judged only by what administrators control, so no tenant can end its own charge or
another's. A limit that is not honoured stays on its mirror, since removing it could evict pods.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache

from queueledger.domain.quantities import Resources, quantity_text
from queueledger.domain.queues.limits import SHARED, Limits
from queueledger.domain.queues.model import (
    CLOSED,
    ROOT,
    ClusterQueue,
    ConditionCause,
    ConditionReason,
    Grants,
)
from queueledger.domain.queues.references import CLUSTER_PREFIX, DEVICE_CLASS_PREFIX
from queueledger.domain.queues.tree import tree_of
from queueledger.domain.scheduling.ceilings import tree_ceilings
from queueledger.domain.scheduling.config import RECLAIM_LEVEL, SchedulerConfig
from queueledger.domain.scheduling.state import PODS

RUN_PLAN = "`queueledger plan` gives an administrator the steps that fix this"


@dataclass(frozen=True, slots=True)
class Shortfall:
    """A kind of limit that the scheduler does not honour, for one resource or else for all."""

    kind: str
    resource: str
    reason: ConditionReason
    cause: str
    fix: str = RUN_PLAN
    rival: str = ""
    """A Queue that can take the room. It may be another tenant's, so `cause` does not name it."""

    @property
    def cause_for_administrators(self) -> str:
        return f'{self.cause} (see Queue "{self.rival}")' if self.rival else self.cause


@dataclass(frozen=True, slots=True)
class ParentEnforcement:
    """All that the queues under one cluster Queue depend on."""

    shortfalls: tuple[Shortfall, ...] = ()
    unsupported: str = ""
    """Why the scheduler enforces no hierarchy."""
    reclaim_level: int | None = None
    """None if nothing is reclaimed."""
    has_share: bool = False


@dataclass(frozen=True, slots=True)
class Enforced:
    limits: Limits
    """The part of a grant that the scheduler honours."""
    cause: ConditionCause


def overriding_cause(config: SchedulerConfig) -> str:
    """Why reclaim evicts pods that are within their share. Empty if it does not."""
    if not (plugins := config.overriding_plugins):
        return ""
    return (
        f"reclaim can evict pods that are within their share, because {' and '.join(plugins)} "
        "can choose victims without the capacity plugin"
    )


class Enforcement:
    """`queues` are the administrators', and `size` is what the Nodes offer."""

    def __init__(
        self,
        config: SchedulerConfig,
        queues: Mapping[str, ClusterQueue],
        size: Resources,
        unsupported: str = "",
    ) -> None:
        self._config, self._size, self._unsupported = config, size, unsupported
        self._queues = {name: queue for name, queue in queues.items() if name != ROOT}
        self._tree = tree_of(self._queues)
        self._ceilings = tree_ceilings(queues)
        self._no_reclaim = _why_no_reclaim(config)
        self.of = cache(self._of)
        self._keeps = cache(self._most_kept)
        self._rivals = cache(self._kept_by_children)

    def _of(self, name: str) -> ParentEnforcement:
        if self._unsupported or name == ROOT or name not in self._ceilings:
            return ParentEnforcement(unsupported=self._unsupported)
        return ParentEnforcement(
            tuple(self._shortfalls(self._queues[name])),
            reclaim_level=self._config.reclaim_level if self._config.reclaims else None,
            has_share=bool(self._queues[name].limits.deserved),
        )

    def _shortfalls(self, queue: ClusterQueue) -> Iterator[Shortfall]:
        guarantee, share = ConditionReason.GUARANTEE_UNENFORCED, ConditionReason.SHARE_UNENFORCED
        for resource in queue.limits.guarantee:
            if cause := _ignored(resource):
                yield Shortfall("guarantee", resource, guarantee, cause, "use capability instead")
                continue
            cause, rival = self._why_not_kept(queue, resource)
            if cause:
                yield Shortfall("guarantee", resource, guarantee, cause, rival=rival)
        if queue.limits.deserved and (cause := overriding_cause(self._config)):
            yield Shortfall("deserved", "", share, cause)
        for resource, amount in queue.limits.deserved.items():
            if resource == PODS:
                continue
            if cause := _ignored(resource):
                yield Shortfall("deserved", resource, share, cause, "use capability instead")
            elif 0 < (size := self._size.get(resource, 0)) < amount - _slack(amount):
                cause = (
                    f'Queue "{queue.name}" deserves {quantity_text(amount)} {resource}, but the '
                    f"Nodes have {quantity_text(size)}"
                )
                yield Shortfall("deserved", resource, share, cause, "add Nodes, or lower it")

    def _why_not_kept(self, queue: ClusterQueue, resource: str) -> tuple[str, str]:
        """The cause, and the Queue that is most to blame, if any."""
        # While no Node has the resource, nobody else can hold it either.
        if not (room := self._size.get(resource, 0)):
            return "", ""
        wanted, blamed = queue.limits.guarantee[resource], ""
        if room < wanted:
            return (
                f'Queue "{queue.name}" guarantees {quantity_text(wanted)} {resource}, but the '
                f"Nodes have {quantity_text(room)}"
            ), ""
        *path, _ = self._tree.path(queue.name)
        # Within the Queue, a guarantee is kept free from any one rival, but not from two together.
        rivals = len(queue.allowed) + len(self._tree.children(queue.name)) - 1
        no_reclaim = self._no_reclaim or ("" if queue.policy.reclaimable else "it forbids reclaim")
        if no_reclaim and rivals == 1:
            wanted = max(wanted, self._ceiling(queue.name, resource))
        for name in reversed(path):
            deeper = name != queue.name or bool(queue.allowed)
            kept, most = self._rivals(self._queues[name].parent, resource, deeper)
            others = kept - self._keeps(name, resource, deeper)
            room = min(room - others, self._ceiling(name, resource))
            if others and room < wanted and not blamed:
                blamed = next(each for each in most if each != name)
        is_bounded = resource in self._queues[path[-1]].limits.capability
        if not (self._no_reclaim or is_bounded):
            return f'no capability above Queue "{queue.name}" keeps {resource} free for it', ""
        if room < wanted:
            return (
                f'other queues can take the {resource} that Queue "{queue.name}" guarantees, and '
                f"{self._no_reclaim or 'reclaim cannot take enough back'}"
            ), blamed
        if no_reclaim and (rivals > 1 or "*" in queue.allowed):
            return (
                f'the other namespaces under Queue "{queue.name}" can together take all its '
                f"{resource}, and {no_reclaim}"
            ), ""
        return "", ""

    def _ceiling(self, name: str, resource: str) -> int:
        size = self._size[resource]
        return min(self._ceilings[name].get(resource, size), size)

    def _kept_by_children(self, parent: str, resource: str, deeper: bool) -> tuple[int, list[str]]:
        """What they can keep in all, and the two that can keep most."""
        kept = {name: self._keeps(name, resource, deeper) for name in self._tree.children(parent)}
        return sum(kept.values()), sorted(kept, key=lambda name: -kept[name])[:2]

    def _most_kept(self, name: str, resource: str, deeper: bool) -> int:
        """The most that a Queue's subtree can hold against a sibling, or a `deeper` queue in it."""
        queue, ceiling = self._queues[name], self._ceiling(name, resource)
        if queue.state == CLOSED:
            return 0
        is_grouping = self._tree.children(name) and not queue.allowed
        if self._no_reclaim:
            return min(ceiling, self._rivals(name, resource, deeper)[0]) if is_grouping else ceiling
        # Pods within a share of other resources are not evicted for this one.
        deserved = queue.limits.deserved
        if (deeper and self.is_spared(name, resource)) or (deserved and resource not in deserved):
            return ceiling
        exempt = sum(
            self._ceiling(each, resource)
            for each in self._tree.subtree(name)
            if not self._queues[each].policy.reclaimable
            and (self._queues[each].allowed or not self._tree.children(each))
        )
        return min(ceiling, max(deserved.get(resource, 0), exempt))

    def is_spared(self, name: str, resource: str) -> bool:
        """Whether the Queue's parent shields it from reclaim by the parent's deeper descendants.

        With ancestorReclaimLevel, Volcano then asks whether that parent is over its share too.
        """
        parent = self._queues.get(self._queues[name].parent)
        if parent is None or resource not in parent.limits.deserved:
            return False
        return any(
            depth + 1 + bool(self._queues[each].allowed) <= self._config.reclaim_level
            for each, depth in self._tree.depth_first([name])
            if not self._tree.children(each)
        )


def enforced(name: str, grants: Grants, parent: ParentEnforcement) -> Enforced:
    """For one of a namespace's grants. `parent` is about the cluster Queue above it."""
    limits = grants[name].limits
    if parent.unsupported:
        message = (
            f"{parent.unsupported}. Workloads are still accepted, but the queue's share and "
            "guarantee are not granted, and the guarantee is not charged"
        )
        return Enforced(
            Limits(limits.capability), ConditionCause(ConditionReason.UNSUPPORTED, message)
        )
    kept: dict[str, Resources] = {kind: limits.of(kind) for kind in SHARED}
    causes = []
    for each in parent.shortfalls:
        left = {n: a for n, a in kept[each.kind].items() if each.resource not in ("", n)}
        # A queue without a share of its own relies on its ancestors'.
        if left != kept[each.kind] or not each.resource:
            kept[each.kind] = left
            what = f"{each.kind}[{each.resource}]" if each.resource else each.kind
            result = "neither granted nor charged" if each.kind == "guarantee" else "not granted"
            message = f"{what} is {result}: {each.cause}; {each.fix}"
            causes.append(ConditionCause(each.reason, message))
    if cause := _unprotected(name, grants, parent):
        causes.append(cause)
    if not causes:
        return Enforced(limits, ConditionCause(ConditionReason.ENFORCED, "Volcano honours them"))
    cause = ConditionCause(causes[0].reason, ". ".join(each.message for each in causes))
    return Enforced(replace(limits, deserved=kept["deserved"], guarantee=kept["guarantee"]), cause)


def _unprotected(name: str, grants: Grants, parent: ParentEnforcement) -> ConditionCause | None:
    """Reclaim looks for a share only in the queue and its nearest ancestors."""
    if parent.reclaim_level is None or not grants[name].policy.reclaimable:
        return None
    tree = tree_of(grants)
    path = tree.path(name)
    shares = [*(bool(grants[each].limits.deserved) for each in path[:-1]), parent.has_share]
    if any(shares[: parent.reclaim_level + 1]) or not any(shares) or tree.children(name):
        return None
    owner = path[shares.index(True)].removeprefix(CLUSTER_PREFIX)
    nearest = " or ".join(map(_quoted, path[: parent.reclaim_level + 1]))
    fix = "" if parent.reclaim_level else f", or have an administrator set {RECLAIM_LEVEL}"
    return ConditionCause(
        ConditionReason.SHARE_UNENFORCED,
        f'its pods can be evicted although "{owner}" is within its share; set spec.deserved on '
        f"{nearest}{fix}",
    )


def _why_no_reclaim(config: SchedulerConfig) -> str:
    """Why a job cannot count on taking room back from borrowers."""
    if not config.reclaims:
        return "the scheduler has no reclaim action"
    if gates := config.enqueue_gates:
        return f"{' and '.join(gates)} would keep the job Pending, so that it reclaims nothing"
    if not config.starving_plugins:
        return "no plugin lets a job reclaim, since neither gang nor priority has enableJobStarving"
    deciding = [tier for tier in config.victim_tiers if "capacity" in tier]
    if not deciding:
        return "the capacity plugin takes no part in reclaim"
    return "the gang plugin forbids reclaiming whole jobs" if "gang" in deciding[0] else ""


def _ignored(resource: str) -> str:
    is_ignored = resource == PODS or DEVICE_CLASS_PREFIX in resource
    return f"Volcano neither reserves nor reclaims {resource}" if is_ignored else ""


def _slack(amount: int) -> int:
    """A share is a proportion, so it stays meaningful while a few Nodes are down."""
    return amount // 4


def _quoted(name: str) -> str:
    return f'"{name}"'
