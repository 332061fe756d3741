"""What the index keeps of a PodGroup's pods, and what the group needs in order to go on."""

import sys
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple, Self, cast

import msgspec

from queueledger.domain.accounting.facts import Data, PodFact, Quantities
from queueledger.domain.instants import FOREVER, Instant
from queueledger.domain.quantities import NANO, Resources, parse_resources, remainder, total

PODS = "pods"
"""The resource of which each pod takes one."""
# A Job's minimum also carries the names that a ResourceQuota uses.
_QUOTA_NAMES = ("count/", "requests.", "limits.")
_ENDED = ("Succeeded", "Failed")

Shape = tuple[tuple[str, int], ...]
"""Resources in a form that can be hashed, so that equal ones are kept once."""
Shapes = tuple[tuple[Shape, int], ...]
"""Pods, as the number of each shape."""


class PodView(Data):
    """The part of a pod's record that describes it now."""

    uid: str
    namespace: str
    name: str
    created: Instant
    fact: PodFact
    group: str = ""
    until: Instant = FOREVER

    @property
    def shape(self) -> Shape:
        return _pod_shape(tuple(self.fact.requests.items()))

    @property
    def on_node(self) -> tuple[str, Shape] | None:
        """Its node and shape while it takes room there, which it does even while it terminates."""
        if self.fact.node and self.fact.phase not in _ENDED and self.until >= FOREVER:
            return shared((sys.intern(self.fact.node), self.shape))
        return None


_first_seen = lru_cache(maxsize=16384)(lambda value: value)


def shared[T](value: T) -> T:
    """An equal value that is in memory already, if there is one."""
    return cast(T, _first_seen(value))


def shape_of(resources: Resources) -> Shape:
    return shared(tuple(sorted(resources.items())))


def needs_of(minimum: Quantities) -> Resources:
    return {
        name: amount
        for name, amount in parse_resources(minimum, "minResources").items()
        if amount and name != PODS and not name.startswith(_QUOTA_NAMES)
    }


@lru_cache(maxsize=4096)
def _pod_shape(requests: tuple[tuple[str, str], ...]) -> Shape:
    return shape_of(needs_of(dict(requests)) | {PODS: NANO})


def sum_of(pods: Iterable[tuple[Shape, int]]) -> Resources:
    return total({name: amount * count for name, amount in shape} for shape, count in pods)


class GroupPods(msgspec.Struct, frozen=True, gc=False):
    names: str = "/"
    """Each followed by a slash. One string takes a fraction of the memory of many."""
    on_nodes: tuple[tuple[str, Shape], ...] = ()
    bound: Shapes = ()
    succeeded: int = 0
    waiting: Shapes = ()
    """The smallest first."""
    waiting_since: Instant = FOREVER
    oldest_waiting: str = ""
    has_claims: bool = False

    def has(self, pod: str) -> bool:
        return f"/{pod}/" in self.names

    def plus(self, pods: list[PodView]) -> Self:
        bound, waiting = Counter(dict(self.bound)), Counter(dict(self.waiting))
        succeeded, oldest = self.succeeded, (self.waiting_since, self.oldest_waiting)
        for pod in pods:
            fact = pod.fact
            succeeded += fact.phase == "Succeeded"
            if fact.deletion_at is None and fact.phase not in (*_ENDED, "Unknown"):
                (bound if fact.node else waiting)[pod.shape] += 1
                if not fact.node:
                    oldest = min(oldest, (pod.created, pod.name))
        return type(self)(
            self.names + "".join(f"{pod.name}/" for pod in pods),
            (*self.on_nodes, *filter(None, (pod.on_node for pod in pods))),
            shared(tuple(sorted(bound.items()))),
            succeeded,
            shared(tuple(sorted(waiting.items(), key=_size))),
            *oldest,
            self.has_claims or any(pod.fact.claims for pod in pods),
        )


NO_PODS = GroupPods()


def _size(pods: tuple[Shape, int]) -> tuple[int, Shape]:
    """Devices are scarcer than cores and memory."""
    shape = pods[0]
    return sum(amount for name, amount in shape if "/" in name), shape


class Gang(NamedTuple):
    """From a PodGroup's spec."""

    size: int
    minimum: Shape
    is_uniform: bool
    """Whether it has one kind of pod, so that `minimum` tells their size before they exist."""


class Demand(NamedTuple):
    """What a PodGroup holds, and what it needs next: the rest of its gang, or else one more pod."""

    held: Resources
    needs: Resources
    pods: Shapes
    """Those that make up `needs`, if they are known."""
    whole: Resources
    """What must fit at once, even if nothing else runs."""
    to_admit: Resources
    """What it must find room for to leave Pending."""
    reserved: Resources
    """What the scheduler sets aside for it beyond `held`."""
    elastic: Resources
    """What it holds beyond its minimum. Admission of other PodGroups counts this as free."""
    requested: Resources
    """By all its waiting pods."""
    has_started: bool
    members: int
    """The pods that count towards the gang."""
    waiting: int


@lru_cache(maxsize=8192)
def demand_of(gang: Gang, phase: str, bound: Shapes, succeeded: int, waiting: Shapes) -> Demand:
    held, minimum = sum_of(bound), dict(gang.minimum)
    running, unbound = (sum(count for _, count in pods) for pods in (bound, waiting))
    missing = max(gang.size, 1) - running - succeeded
    lacking = remainder(minimum, held)
    pods = _first(waiting, max(missing, 1))
    needs = sum_of(pods)
    if unbound < missing and lacking:
        needs, pods = lacking, ()
        if gang.is_uniform and gang.size > 0:
            each = {name: amount // gang.size for name, amount in minimum.items()}
            pods = ((shape_of(each | {PODS: NANO}), missing),)
    reserves = phase == "Inqueue" or (phase == "Running" and running >= max(gang.size, 1))
    return Demand(
        held=held,
        needs=needs,
        pods=pods,
        whole=total([held, needs]) if missing > 0 else needs,
        to_admit=minimum if phase in ("", "Pending") else {},
        reserved=lacking if reserves else {},
        elastic=remainder(held, minimum | {PODS: held.get(PODS, 0)}),
        requested=sum_of(waiting),
        has_started=missing <= 0,
        members=running + succeeded + unbound,
        waiting=unbound,
    )


def _first(pods: Shapes, wanted: int) -> Shapes:
    taken = []
    for shape, count in pods:
        if wanted > 0:
            taken.append((shape, min(count, wanted)))
        wanted -= count
    return tuple(taken)
