"""Where a cluster's scheduler does not do what its queues say."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from queueledger.domain.planning.queue_sizing import shared_resources, sized_parent
from queueledger.domain.planning.snapshot import Snapshot
from queueledger.domain.quantities import common, quantity_text, remainder
from queueledger.domain.queues.enforcement import RUN_PLAN, Enforcement, overriding_cause
from queueledger.domain.queues.model import CLOSED, ROOT
from queueledger.domain.queues.opt_in import in_use_warning
from queueledger.domain.scheduling.config import RECLAIM_LEVEL
from queueledger.domain.scheduling.queue_policy import halt_cause

_MOST_NAMED = 5


@dataclass(frozen=True)
class Problem:
    cause: str
    fix: str = "run `queueledger plan`, and apply its steps"
    is_fault: bool = True
    """False if nothing that was promised is broken."""


def diagnose(snapshot: Snapshot) -> Iterator[Problem]:
    config = snapshot.state.config
    yield from _opted_in_while_used(snapshot)
    if not config.plugin("capacity"):
        return
    if config.hierarchical and (halt := halt_cause(snapshot.state)):
        cause, _, fix = halt.partition("; ")
        yield Problem(f"the scheduler starts nothing, because {cause}", fix)
        return
    yield from _lost_weights(snapshot)
    if cause := overriding_cause(config):
        yield Problem(cause)
    if config.hierarchical:
        yield from _unenforced(snapshot)
        yield from unprotected(snapshot)
        yield from _missized(snapshot)


def named(names: Collection[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(f'"{name}"' for name in sorted(names)[:_MOST_NAMED]) + more


def _opted_in_while_used(snapshot: Snapshot) -> Iterator[Problem]:
    for name, queue in snapshot.cluster_queues.items():
        if queue.allowed and name in snapshot.users and not snapshot.tree.children(name):
            cause, *remedies = in_use_warning(name, snapshot.users[name])
            yield Problem(cause.removesuffix("."), " ".join(remedies))


def _share_owners(snapshot: Snapshot, name: str) -> list[int]:
    """The levels above a queue at which there is a share. The whole cluster is nobody's share."""
    queues, size = snapshot.state.queues, snapshot.state.size
    whole = {resource: size[resource] for resource in shared_resources(size)}
    path = snapshot.tree.path(name)[:-1] if snapshot.state.config.hierarchical else [name]
    return [
        level
        for level, queue in enumerate(queues[each] for each in path)
        if queue.limits.deserved
        and (
            not (level and whole)
            or queue.allowed
            or snapshot.tree.parent(queue.name) != ROOT
            or remainder(whole, queue.limits.deserved)
        )
    ]


def _lost_weights(snapshot: Snapshot) -> Iterator[Problem]:
    leaves = {
        name: queue.weight
        for name, queue in snapshot.cluster_queues.items()
        if queue.state != CLOSED and not snapshot.tree.children(name)
    }
    without = [name for name in leaves if not _share_owners(snapshot, name)]
    least = min(leaves.values(), default=1)
    if weighted := [name for name in without if leaves[name] > least]:
        yield Problem(
            f"the capacity plugin ignores the weight of Queue {named(weighted)}, which has no "
            "deserved share, so another Queue can take the whole cluster"
        )
    elif len(busy := [name for name in without if name in snapshot.users]) > 1:
        yield Problem(
            f"the Queues {named(busy)} have no deserved share, so the oldest is served first",
            is_fault=False,
        )


def _unenforced(snapshot: Snapshot) -> Iterator[Problem]:
    state, spared = snapshot.state, []
    enforcement = Enforcement(state.config, snapshot.cluster_queues, state.size)
    for name, queue in snapshot.cluster_queues.items():
        # The limits of other parents are only the sums of their children's.
        if snapshot.tree.children(name) and not queue.allowed:
            continue
        for each in enforcement.of(name).shortfalls:
            if each.resource:
                why = each.cause_for_administrators
                cause = f'{each.kind}[{each.resource}] of "{name}" is not honoured: {why}'
                yield Problem(cause) if each.fix == RUN_PLAN else Problem(cause, each.fix)
        if state.config.reclaims and any(
            enforcement.is_spared(name, resource) for resource in shared_resources(state.size)
        ):
            spared += [name] if queue.parent == sized_parent(snapshot) else []
    if spared:
        yield Problem(
            f"what Queue {named(spared)} borrows cannot be reclaimed by deeper queues",
            is_fault=False,
        )


def unprotected(snapshot: Snapshot) -> Iterator[Problem]:
    """Reclaim looks for a share only in a pod's queue and its nearest ancestors."""
    config = snapshot.state.config
    exposed = [
        snapshot.shown(name)
        for name, queue in snapshot.state.queues.items()
        if config.reclaims
        and queue.policy.reclaimable
        and not snapshot.tree.children(name)
        and min(_share_owners(snapshot, name), default=0) > config.reclaim_level
    ]
    if not exposed:
        return
    cause = f"reclaim can evict the pods of {named(exposed)} while a parent is within its share"
    if config.reclaim_level:
        yield Problem(cause, "set spec.deserved on each of these queues, or on its parent")
    elif snapshot.has_reclaim_level:
        yield Problem(f"{cause}, because the capacity plugin has no {RECLAIM_LEVEL}")
    else:
        yield Problem(cause, "set spec.deserved on each of them, or upgrade to Volcano 1.15")


def _missized(snapshot: Snapshot) -> Iterator[Problem]:
    if not (parent := sized_parent(snapshot)):
        return
    capability, size = snapshot.state.queues[parent].limits.capability, snapshot.state.size
    for resource in common(capability, size):
        if capability[resource] != size[resource] and resource in shared_resources(size):
            yield Problem(
                f'Queue "{parent}" allows {quantity_text(capability[resource])} {resource} to all '
                f"its children, but the Nodes have {quantity_text(size[resource])}",
                is_fault=False,
            )
