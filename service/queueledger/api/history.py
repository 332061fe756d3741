"""The past: an object's changes, and the state of the queues at an instant."""

import time
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from itertools import groupby, starmap
from operator import itemgetter
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, ConfigDict, Field

from queueledger.api.backend import WithBackend, WithCaller, WithExitStack
from queueledger.api.known_at import log_read, snapshot_known_at
from queueledger.api.known_names import require_known
from queueledger.api.pod_ends import stopped_in_groups
from queueledger.api.streaming import JsonObject
from queueledger.api.usage_parameters import Name, Names
from queueledger.audit.history import TENANTS_KINDS, Change, Subject, history
from queueledger.audit.state_at import LIMITS, JobKey, JobState, QueueState, RunningJobs, state_at
from queueledger.billing.spool import Spool
from queueledger.domain.accounting.facts import PodFact, PodGroupFact
from queueledger.domain.accounting.pod_runs import run_of
from queueledger.domain.errors import InputError, NotFoundError
from queueledger.domain.expiry_notes import expiry_fields, unless_expired
from queueledger.domain.instants import CLOCK_SKEW_SECONDS, instant_text, zone_named
from queueledger.domain.periods import parse_instant
from queueledger.domain.quantities import decimal_texts
from queueledger.domain.queues.references import MIRROR_PREFIXES, QueueRef
from queueledger.kube.resources import NAMESPACE_USAGES
from queueledger.store.completeness import complete_through, gap_fields, gaps_within
from queueledger.store.expiry import current_expiry
from queueledger.store.queue_parents import namespace_queue_refs
from queueledger.store.recording_start import recording_since
from queueledger.supervision import in_thread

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
    """An ISO 8601 date or time. The default, and the latest that is answered, is the watermark.
    One in the future is refused."""
    known_at: Name | None = Field(None, alias="known-at")
    """Answer from only what had been recorded by this time."""
    tz: Name | None = None
    """The IANA zone of times without an offset. Default: the service's."""
    namespace: Names = []


@router.get("/history", response_model=dict[str, Any])
async def read_history(
    backend: WithBackend,
    caller: WithCaller,
    stack: WithExitStack,
    wanted: Annotated[HistoryParameters, Query()],
) -> Response:
    """Each object of that name with its changes, oldest first.

    A bound pod has its `run`. For a job or a PodGroup, `stopped` has the runs that `why` lists.
    """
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
    if visible is None:
        await require_known(
            backend, [subject.namespace] if subject.namespace else [], wanted.cluster
        )
    scopes = None if visible is None else visible.values()
    listing = _Listing(stack.enter_context(Spool()), for_tenant=scopes is not None)
    async with backend.database.snapshot() as ledger:
        async for changes in history(ledger, subject, scopes, wanted.cluster):
            await in_thread(partial(listing.add, changes))
        more: dict[str, object] = {**expiry_fields(await current_expiry(ledger))}
    if not listing.shown and subject.name:
        raise NotFoundError(
            f'the ledger has no history of "{wanted.object}"; check its kind and namespace'
            + unless_expired(more)
        )
    if subject.kind == PodGroupFact.kind and subject.namespace and subject.name:
        more["stopped"] = await stopped_in_groups(
            backend, visible, subject.namespace, listing.groups
        )
    return (await in_thread(partial(listing.page, wanted.limit, more))).response()


class _Listing:
    """Changes in any order, to be listed by object."""

    def __init__(self, spool: Spool[tuple[Any, ...]], *, for_tenant: bool) -> None:
        self.shown: set[tuple[int, int, str]] = set()
        self.groups: set[tuple[str, str]] = set()
        """The cluster and name of each PodGroup that is shown."""
        self._spool = spool
        self._for_tenant = for_tenant
        self._now = int(time.time())

    def add(self, changes: Iterable[Change]) -> None:
        self._spool.extend(map(self._row, changes))

    def _row(self, change: Change) -> tuple[Any, ...]:
        record, first, _, version, *_ = change.transition
        key = *first, record.uid
        # Deleting an earlier tenant's object does not reveal it to the present tenant.
        if not (self._for_tenant and version.removed):
            self.shown.add(key)
            if record.kind == PodGroupFact.kind:
                self.groups.add((record.cluster, record.name))
        owner = record.created, key, record.cluster, record.kind, record.namespace, record.name
        place = version.time, *version.stored[:2]
        run = run_of(record, self._now) if record.kind == PodFact.kind else None
        return owner, version.stored.sequence, place, _change(change), run and vars(run)

    def page(self, limit: int, more: Mapping[str, object]) -> JsonObject:
        """Oldest object first, with the latest `limit` changes of all objects together."""
        places = sorted(row[2] for row in self._rows())
        earliest = places[-limit:][0] if places else ()
        kept = self._spool.sorted(row for row in self._rows() if row[2] >= earliest)
        objects = (_object(*group) for group in groupby(kept, itemgetter(0)))
        return JsonObject({"objects": objects, "omitted": bisect_left(places, earliest)}, more)

    def _rows(self) -> Iterator[tuple[Any, ...]]:
        return (row for row in self._spool if row[0][1] in self.shown)


def _object(owner: tuple[Any, ...], rows: Iterable[tuple[Any, ...]]) -> JsonObject:
    created, (_, _, uid), *names = owner
    latest: dict[str, object] = {}

    def changes() -> Iterator[object]:
        for *_, change, run in rows:
            if run:
                latest["run"] = run
            yield change

    return JsonObject(
        dict(zip(("cluster", "kind", "namespace", "name"), names, strict=True)),
        {"uid": uid, "created": instant_text(created), "changes": changes()},
        lambda: latest,
    )


def _change(change: Change) -> dict[str, Any]:
    version = change.transition.version
    stored = version.stored
    return {
        "time": instant_text(version.time),
        "earliest": instant_text(version.earliest) if version.earliest < version.time else None,
        "recorded": instant_text(stored.recorded_ms // 1000),
        "action": change.transition.action,
        "author": change.author.name,
        "author_source": change.author.source,
        "partition": stored.partition,
        "offset": stored.offset,
        "fields": [field._asdict() for field in change.fields],
    }


@router.get("/state", response_model=dict[str, Any])
async def read_state(
    backend: WithBackend,
    caller: WithCaller,
    stack: WithExitStack,
    wanted: Annotated[StateParameters, Query()],
) -> Response:
    """Queues, limits, allocation and running jobs at an instant."""
    zone = zone_named(wanted.tz or backend.settings.timezone)
    instant = None if wanted.at is None else parse_instant(wanted.at, zone)
    log_read(
        caller, f"the state at {'the watermark' if instant is None else instant_text(instant)}"
    )
    if instant and instant > time.time() + CLOCK_SKEW_SECONDS:
        raise InputError(
            f"at: {instant_text(instant)} is in the future; leave it out for the latest state"
        )
    namespaces = [name.lower() for name in wanted.namespace]
    if (visible := await backend.access.visible(caller, namespaces)) is None:
        await require_known(backend, namespaces, wanted.cluster)
    clusters = wanted.cluster if visible is None else [backend.settings.cluster_name]
    async with snapshot_known_at(backend, caller, wanted.known_at, zone) as (ledger, knowledge):
        through = await complete_through(ledger, clusters)
        if through is None:
            raise NotFoundError("the ledger was not complete through any time yet")
        at = through if instant is None else min(instant, through)
        jobs = stack.enter_context(RunningJobs())
        queues = await state_at(ledger, at, jobs, wanted.cluster, namespaces, visible)
        gaps = await gaps_within(ledger, at, at + 1, clusters)
        since = await recording_since(ledger, clusters)
    document = {
        "at": instant_text(at),
        "requested_at": None if instant is None else instant_text(instant),
        "recording_since": None if since is None else instant_text(since),
        "complete_through": instant_text(through),
        **knowledge,
        **gap_fields(gaps),
        "queues": (_queue(*key, queue) for key, queue in queues.items()),
        "jobs": starmap(_job, jobs.states(namespaces)),
    }
    return JsonObject(document).response()


def _queue(cluster: str, name: str, queue: QueueState) -> dict[str, Any]:
    fact = queue.fact
    return {
        "cluster": cluster,
        "name": name,
        "kind": fact and fact.kind,
        "parent": queue.parent or None,
        "state": (fact and fact.state) or None,
        "display_state": queue.display_state or None,
        "partial": queue.partial,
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
