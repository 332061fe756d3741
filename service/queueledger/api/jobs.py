"""One job: its runs, how long each waited, and its pods and how they ended."""

from collections import Counter
from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import BaseModel, ConfigDict, Field

from queueledger.api.backend import WithBackend, WithCaller
from queueledger.api.known_at import log_read
from queueledger.api.usage_parameters import Name, Names
from queueledger.audit.job_report import JobPod, JobRun, job_report
from queueledger.domain.accounting.end_reasons import EVICTIONS
from queueledger.domain.accounting.holdings import UNKNOWN
from queueledger.domain.errors import NotFoundError
from queueledger.domain.expiry_notes import expiry_fields, unless_expired
from queueledger.domain.instants import FOREVER, Instant, instant_text
from queueledger.domain.quantities import decimal_texts
from queueledger.store.completeness import complete_through
from queueledger.store.expiry import current_expiry

router = APIRouter(tags=["jobs"])

_LATEST = 100


class JobParameters(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    namespace: Name = Field(min_length=1)
    job: Name = Field(min_length=1)
    """As `usage --by job` names it."""
    cluster: Names = []
    offset: int = Field(0, ge=0)
    """Skip this many pods."""
    limit: int = Field(1000, ge=1, le=10_000)
    """The most pods to list."""


@router.get("/job")
async def read_job(
    backend: WithBackend, caller: WithCaller, wanted: Annotated[JobParameters, Query()]
) -> dict[str, Any]:
    """A job's latest 100 PodGroups and evictions, and its pods that were bound, latest first."""
    namespace, name = wanted.namespace, wanted.job
    log_read(caller, f"the job {namespace}/{name}")
    visible = await backend.access.visible(caller, [namespace])
    clusters = wanted.cluster if visible is None else [backend.settings.cluster_name]
    async with backend.database.snapshot() as ledger:
        report = await job_report(ledger, namespace, name, wanted.cluster, visible)
        through = await complete_through(ledger, clusters)
        expired = expiry_fields(await current_expiry(ledger))
    held, pods, runs = report.holdings, report.pods[::-1], report.runs[::-1]
    if not (pods or runs):
        raise NotFoundError(
            f'the ledger has no job "{name}" in the namespace "{namespace}"'
            + unless_expired(expired)
        )
    evicted = [pod for pod in pods if pod.latest.end_reason in EVICTIONS]
    evicted.sort(key=lambda pod: pod.latest.end, reverse=True)
    return {
        "namespace": namespace,
        "job": name,
        "complete_through": _time(through),
        **expired,
        "clusters": sorted({each.cluster for each in held} | {run.record.cluster for run in runs}),
        "tenants": sorted({each.tenant for each in held}),
        "queues": sorted({each.queue for each in held} or {run.fact.queue for run in runs}),
        "workloads": sorted({each.workload for each in held if each.workload}),
        "users": sorted({each.user for each in held} - {UNKNOWN}),
        "started": _time(held[0].start if held else None),
        "ended": _time(max((each.end for each in held), default=None)),
        "running_pods": sum(pod.latest.end == FOREVER for pod in pods),
        "podgroup_count": len(runs),
        "podgroups": list(map(_podgroup, runs[:_LATEST])),
        "eviction_counts": Counter(pod.latest.end_reason for pod in evicted),
        "evictions": list(map(_pod, evicted[:_LATEST])),
        "pod_count": len(pods),
        "pods": list(map(_pod, pods[wanted.offset :][: wanted.limit])),
    }


def _time(instant: Instant | None) -> str | None:
    return None if instant is None or instant == FOREVER else instant_text(instant)


def _podgroup(run: JobRun) -> dict[str, Any]:
    record, fact, started = run
    return {
        "cluster": record.cluster,
        "name": record.name,
        "queue": fact.queue,
        "phase": fact.phase or "Pending",
        "created": _time(record.created),
        "started": _time(started),
        "removed": _time(record.removed),
        "waited_seconds": None if started is None else max(started - record.created, 0),
    }


def _pod(pod: JobPod) -> dict[str, Any]:
    start, latest = pod
    return {
        "cluster": latest.cluster,
        "name": latest.name,
        "node_class": latest.node_class,
        "from": _time(start),
        "to": _time(latest.end),
        "seconds": None if latest.end == FOREVER else latest.end - start,
        "end_reason": latest.end_reason,
        "held": decimal_texts(latest.resources),
        "origin": latest.origin,
    }
