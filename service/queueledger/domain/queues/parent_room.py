"""What a namespace can still get of each cluster Queue that it may use as a parent."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from queueledger.domain.quantities import Resources, common
from queueledger.domain.queues.grant_validation import unusable
from queueledger.domain.queues.limits import SHARED, Limits, tightest
from queueledger.domain.queues.model import ClusterParent
from queueledger.domain.queues.namespace_limits import cap_for


class ParentRoom(NamedTuple):
    queue: str
    not_ready: str
    """Why it takes no new NamespaceQueue now."""
    capability: Resources
    held: Limits
    left: Limits
    """Beyond `held`, for each resource that the Queue shares out."""


def rooms_in(
    parents: Mapping[str, ClusterParent], namespace: str, held: Mapping[str, Limits]
) -> Iterator[ParentRoom]:
    """`parents` and `held` are the namespace's, by cluster Queue."""
    for name, parent in sorted(parents.items()):
        if not parent.queue.allows(namespace):
            continue
        cap, own = cap_for(parent.queue.caps, namespace), held.get(name, Limits())
        capability = tightest([cap.capability, *(each for _, each in parent.capabilities)])
        free = parent.queue.limits.less(parent.taken)
        left: dict[str, Resources] = {}
        most: Resources = capability
        for kind in SHARED:
            most = _left_of(parent.queue.limits.of(kind), free.of(kind), cap.of(kind), most)
            left[kind] = {r: max(n - own.of(kind).get(r, 0), 0) for r, n in most.items()}
        cause = unusable(parent)
        not_ready = parent.unsealed or (cause.message if cause else parent.caps_unreadable)
        yield ParentRoom(name, not_ready, capability, own, Limits(**left))


def _left_of(pool: Resources, free: Resources, *ceilings: Resources) -> Resources:
    left = {resource: free.get(resource, 0) for resource in pool}
    return left | common(left, tightest(ceilings))
