"""What happened to the demo's Nodes. It follows from how the jobs on them ended."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from queueledger.demo.scenario import A100, DAYS, H100, DemoJob, Tenant
from queueledger.domain.accounting.end_reasons import EndReason
from queueledger.domain.instants import DAY, HOUR, Instant

SPARE = "a100-spare"
"""A Node that has been cordoned for the last two days."""

_NOTICE = 600
_REPAIR = 9 * HOUR
_SCALE_DOWN = 2 * HOUR


@dataclass(frozen=True)
class NodeChange:
    """A Node's state from `at` on. Its first change is its creation."""

    name: str
    model: str
    tenant: Tenant
    """The only one whose past jobs ran on it."""
    at: Instant
    cordoned: bool = False
    not_ready: bool = False
    removed: bool = False


def node_history(
    tenants: list[Tenant], jobs: Sequence[DemoJob], now: Instant
) -> Iterator[NodeChange]:
    """Each Node's changes are in order of time."""
    first = now - DAYS * DAY
    for tenant in tenants:
        for model in (A100, H100):
            yield NodeChange(tenant.node(model), model, tenant, first)
    yield (spare := NodeChange(SPARE, A100, tenants[0], first))
    yield replace(spare, at=now - 2 * DAY, cordoned=True)
    for job in jobs:
        if not (job.start and job.end):
            continue
        node = NodeChange(job.node, job.model, job.tenant, job.end)
        if job.autoscaled:
            yield replace(node, at=job.start - _NOTICE)
            yield replace(node, at=min(job.end + _SCALE_DOWN, now), removed=True)
        elif job.ending in (EndReason.NODE_LOST, EndReason.EVICTED):
            if job.ending is EndReason.NODE_LOST:
                yield replace(node, not_ready=True)
            else:
                yield replace(node, at=job.end - _NOTICE, cordoned=True)
            starts = (each.start or 0 for each in jobs if each.node == job.node)
            needed = min((start for start in starts if start >= job.end), default=now)
            yield replace(node, at=min(job.end + _REPAIR, needed))
