"""The past: an object's changes, and the state of the queues at an instant."""

from collections.abc import Collection
from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import BaseModel, ConfigDict, Field

from queueledger.api.backend import WithBackend, WithCaller
from queueledger.api.known_at import log_read, snapshot_known_at
from queueledger.api.usage_parameters import Name, Names
from queueledger.audit.history import TENANTS_KINDS, Change, Subject, history
from queueledger.audit.state_at import LIMITS, JobKey, JobState, QueueState, state_at
from queueledger.domain.accounting.records import Record
from queueledger.domain.errors import NotFoundError
from queueledger.domain.instants import instant_text, zone_named
from queueledger.domain.periods import parse_instant
from queueledger.domain.quantities import decimal_texts
from queueledger.domain.queues.references import MIRROR_PREFIXES, QueueRef
from queueledger.kube.resources import NAMESPACE_USAGES
from queueledger.store.completeness import complete_through, gap_fields, gaps_within
from queueledger.store.queue_parents import namespace_queue_refs

router = APIRouter(tags=["history"])


class _ClusterFilter(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    cluster: Names = []


class HistoryParameters(_ClusterFilter):
    object: Name
    """KIND/NAME, KIND/NAMESPACE/NAME, or a kind alone for all of its objects."""
    namespace: Name | None = None
    limit: int = Field(1000, ge=1, le=200_000)
    """The most changes to show. The latest are kept."""


class StateParameters(_ClusterFilter):
    at: Name | None = None
    """An ISO 8601 date or time. The default, and the latest possible, is the watermark."""
    known_at: Name | None = Field(None, alias="known-at")
    """Answer from only what had been recorded by this time."""
    tz: Name | None = None
    """The IANA zone of times without an offset. Default: the service's."""
    namespace: Names = []


@router.get("/history")
async def read_history(
    backend: WithBackend, caller: WithCaller, wanted: Annotated[HistoryParameters, Query()]
) -> dict[str, Any]:
    """Each object of that name with its changes, oldest first."""
    known: Collection[QueueRef] = ()
    if wanted.object.partition("/")[2].startswith(MIRROR_PREFIXES):
        log_read(caller, f"the owner of {wanted.object}")
        namespaces = await backend.access.visible(caller)
        async with backend.database.snapshot() as ledger:
            known = await namespace_queue_refs(ledger, namespaces)
    subject = Subject.parse(wanted.object, wanted.namespace, known)
    log_read(caller, f"the history of {subject}")
    visible = None
    if subject.kind in TENANTS_KINDS and subject.namespace:
        visible = await backend.access.visible(caller, [subject.namespace])
    else:
        await backend.access.require(caller, "get", NAMESPACE_USAGES.plural)
    scopes = None if visible is None else visible.values()
    async with backend.database.snapshot() as ledger:
        found = await history(ledger, subject, scopes, wanted.cluster)
    if not found and subject.name:
        raise NotFoundError(
            f"the ledger has no history of {wanted.object}; check its kind and namespace"
        )
    return _history_page(found, wanted.limit)


def _history_page(found: list[tuple[Record, list[Change]]], limit: int) -> dict[str, Any]:
    order = sorted(_place(change) for _, changes in found for change in changes)
    kept = set(order[-limit:])
    objects = [
        {
            **{name: getattr(record, name) for name in ("cluster", "kind", "namespace", "name")},
            "uid": record.uid,
            "created": instant_text(record.created),
            "changes": shown,
        }
        for record, changes in found
        if (shown := [_change(change) for change in changes if _place(change) in kept])
    ]
    return {"objects": objects, "omitted": sum(place not in kept for place in order)}


def _place(change: Change) -> tuple[int, ...]:
    return change.version.time, *change.version.stored[:2]


def _change(change: Change) -> dict[str, Any]:
    version, stored = change.version, change.version.stored
    return {
        "time": instant_text(version.time),
        "earliest": instant_text(version.earliest) if version.earliest < version.time else None,
        "recorded": instant_text(stored.recorded_ms // 1000),
        "action": change.action,
        "author": change.author,
        "author_source": change.author_source,
        "partition": stored.partition,
        "offset": stored.offset,
        "fields": [field._asdict() for field in change.fields],
    }


@router.get("/state")
async def read_state(
    backend: WithBackend, caller: WithCaller, wanted: Annotated[StateParameters, Query()]
) -> dict[str, Any]:
    """Queues, limits, allocation and running jobs at an instant."""
    zone = zone_named(wanted.tz or backend.settings.timezone)
    instant = None if wanted.at is None else parse_instant(wanted.at, zone)
    log_read(
        caller, f"the state at {'the watermark' if instant is None else instant_text(instant)}"
    )
    visible = await backend.access.visible(caller, wanted.namespace)
    clusters = wanted.cluster if visible is None else [backend.settings.cluster_name]
    async with snapshot_known_at(backend, caller, wanted.known_at, zone) as (ledger, knowledge):
        through = await complete_through(ledger, clusters)
        if through is None:
            raise NotFoundError("the ledger was not complete through any time yet")
        at = through if instant is None else min(instant, through)
        state = await state_at(ledger, at, wanted.cluster, wanted.namespace, visible)
        gaps = await gaps_within(ledger, at, at + 1, clusters)
    return {
        "at": instant_text(at),
        "complete_through": instant_text(through),
        **knowledge,
        **gap_fields(gaps),
        "queues": [_queue(*key, queue) for key, queue in state.queues.items()],
        "jobs": [_job(key, job) for key, job in state.jobs.items()],
    }


def _queue(cluster: str, name: str, queue: QueueState) -> dict[str, Any]:
    fact = queue.fact
    return {
        "cluster": cluster,
        "name": name,
        "parent": queue.parent or None,
        "state": (fact and fact.state) or None,
        **{limit: queue.limits.get(limit) for limit in LIMITS},
        "allocated": decimal_texts(queue.allocated),
        "jobs": queue.jobs,
    }


def _job(key: JobKey, job: JobState) -> dict[str, Any]:
    return {
        **key._asdict(),
        "since": instant_text(job.since),
        "pods": job.pods,
        "allocated": decimal_texts(job.allocated),
        "estimated": job.estimated,
    }
