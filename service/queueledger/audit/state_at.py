"""The queues, their limits, what they held and the jobs that ran, at one instant."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from queueledger.audit.history import HistoryFilter, transitions_of
from queueledger.billing.spool import Spool
from queueledger.domain.accounting.events import subject_of
from queueledger.domain.accounting.facts import Fact, NamespaceQueueFact, Quantities, QueueFact
from queueledger.domain.accounting.holdings import Basis, Origin, TenantScope
from queueledger.domain.accounting.records import Record, RecordKey
from queueledger.domain.instants import FOREVER, Instant
from queueledger.domain.quantities import Resources, total
from queueledger.domain.queues.display import display_state
from queueledger.domain.queues.references import MIRROR_PREFIXES, QueueRef, mirror_name
from queueledger.store.database import Connection, driver_of
from queueledger.store.expiry import ExpiredError, current_expiry
from queueledger.store.interval_queries import held_by_job
from queueledger.store.queue_parents import ClusterTrees, namespace_queue_records
from queueledger.store.record_queries import records_of
from queueledger.store.subject_events import Selection
from queueledger.store.usage_queries import UsageQuery
from queueledger.supervision import in_thread

LIMITS = ("guarantee", "deserved", "capability")


class JobKey(NamedTuple):
    cluster: str
    tenant: str
    namespace: str
    queue: str
    job: str


@dataclass
class JobState:
    since: Instant
    """The earliest start among the holdings that it had then."""
    pods: int = 0
    allocated: Resources = field(default_factory=dict)
    estimated: bool = False


@dataclass
class QueueState:
    fact: QueueFact | NamespaceQueueFact | None = None
    """None where jobs name a queue that is unknown, or that the caller may not see."""
    limits: Mapping[str, Quantities] = field(default_factory=dict)
    """Those of `LIMITS` that were in force, as far as the ledger knows them."""
    jobs: int = 0
    allocated: Resources = field(default_factory=dict)
    """With that of the queues below it, like `jobs`."""
    partial: bool = False
    """Whether others may use it too, so that `jobs` and `allocated` are only the caller's part."""

    @property
    def parent(self) -> str:
        return self.fact.effective_parent if self.fact else ""

    @property
    def display_state(self) -> str:
        if isinstance(fact := self.fact, NamespaceQueueFact):
            return display_state(fact.state, fact.conditions, in_force=fact.granted is not None)
        return fact.state if fact else ""


class RunningJobs(Spool[tuple[Any, ...]]):
    """The rows of `held_by_job`."""

    def states(self, namespaces: Collection[str] = ()) -> Iterator[tuple[JobKey, JobState]]:
        """In order. By default of every namespace."""
        for key, rows in groupby(self, lambda row: JobKey(*row[:-4])):
            if namespaces and key.namespace not in namespaces:
                continue
            job = JobState(FOREVER)
            for *_, resources, origin, pods, since in rows:
                job.since, job.pods = min(job.since, since), job.pods + pods
                job.allocated = total(
                    [job.allocated, {name: n * pods for name, n in resources.items()}]
                )
                job.estimated |= origin == Origin.ESTIMATED
            yield key, job


async def state_at(
    connection: Connection,
    at: Instant,
    jobs: RunningJobs,
    clusters: Sequence[str] = (),
    namespaces: Sequence[str] = (),
    visible: Mapping[str, TenantScope] | None = None,
) -> dict[tuple[str, str], QueueState]:
    """Fill `jobs`, and return the queues by cluster and name.

    `visible` is all that the caller may see, by namespace; None for everything. `namespaces`
    chooses queues, and leaves their figures whole: a shared one counts all that the caller may see.
    """
    filters = {"basis": [Basis.ALLOCATED], "cluster": clusters}
    scopes = None if visible is None else list(visible.values())
    query = UsageQuery([at, at + 1], (), {k: v for k, v in filters.items() if v}, scopes)
    async for batch in held_by_job(connection, query):
        jobs.extend(map(tuple, batch))

    if visible is None:
        found = await namespace_queue_records(connection)
        found += await records_of(connection, QueueFact.kind)
    else:
        tenant = await HistoryFilter.of(connection, visible.values(), visible)
        found = await namespace_queue_records(connection, visible)
        found = [record for record in found if tenant.sees_at(record, at)]
        names = [mirror_name(r.namespace, r.name, parent=p) for r in found for p in (False, True)]
        found += await records_of(connection, QueueFact.kind, names=names)
    found = [record for record in found if not clusters or record.cluster in clusters]
    queues = _queue_states(await _facts_at(connection, found, at))
    trees = ClusterTrees({key: queue.parent for key, queue in queues.items()})
    used = await in_thread(lambda: _add_up(jobs, queues, trees, namespaces))
    if namespaces:
        used.update(key for key in queues if QueueRef.from_ledger(key[1]).namespace in namespaces)
        shown = {(cluster, each) for cluster, name in used for each in trees.path(cluster, name)}
        queues = {key: queue for key, queue in queues.items() if key in shown}
    for (_, name), queue in queues.items():
        queue.partial = visible is not None and QueueRef.from_ledger(name).namespace not in visible
    return dict(sorted(queues.items()))


def _add_up(
    jobs: RunningJobs,
    queues: dict[tuple[str, str], QueueState],
    trees: ClusterTrees,
    namespaces: Collection[str],
) -> set[tuple[str, str]]:
    """Returns the queues that these namespaces' jobs ran in."""
    used = set()
    for key, job in jobs.states():
        if key.namespace in namespaces:
            used.add((key.cluster, key.queue))
        for name in trees.path(key.cluster, key.queue):
            queue = queues.setdefault((key.cluster, name), QueueState())
            queue.jobs += 1
            queue.allocated = total([queue.allocated, job.allocated])
    return used


def _queue_states(facts: Sequence[tuple[Record, Fact]]) -> dict[tuple[str, str], QueueState]:
    """A mirror is not listed. It supplies the limits of its NamespaceQueue."""
    mirrors = {
        (record.cluster, owner): fact
        for record, fact in facts
        if isinstance(fact, QueueFact)
        and (owner := QueueRef.from_mirror(record.name, fact.annotations))
    }
    queues = {}
    for record, fact in facts:
        queue = QueueRef(record.namespace, record.name)
        if isinstance(fact, NamespaceQueueFact) or (
            isinstance(fact, QueueFact) and not record.name.startswith(MIRROR_PREFIXES)
        ):
            limits = _limits_in_force(mirrors.get((record.cluster, queue), fact))
            queues[record.cluster, str(queue)] = QueueState(fact, limits)
    return queues


def _limits_in_force(fact: QueueFact | NamespaceQueueFact) -> dict[str, Quantities]:
    """A NamespaceQueue's spec is only a request, except where Volcano itself has accepted it."""
    limits = {name: getattr(fact, name) for name in LIMITS}
    if isinstance(fact, QueueFact):
        return limits
    if fact.granted is None:
        return {}
    return {**({} if fact.mirror else limits), "guarantee": fact.granted.guarantee}


async def _facts_at(
    connection: Connection, records: list[Record], at: Instant
) -> list[tuple[Record, Fact]]:
    """Of the objects that existed then. Only those that have changed since need their events."""
    alive = [record for record in records if record.created <= at < record.until]
    facts = [(record, record.fact) for record in alive if record.seen <= at]
    changed = {record.key: record for record in alive if record.seen > at}
    selection = Selection.of({subject_of(record) for record in changed.values()})
    then: dict[RecordKey, Fact | None] = {}
    async for batch in transitions_of(await driver_of(connection), selection):
        for record, _, _, version, _, is_carried in batch:
            if is_carried and record.key in changed and version.time > at:
                expiry = await current_expiry(connection)
                assert expiry
                need = "that needs the earlier versions of queues"
                raise ExpiredError.of(expiry, at, need, max(expiry.recorded, version.time))
            if record.key in changed and version.time <= at:
                then[record.key] = None if version.removed else version.fact
    return facts + [(changed[key], fact) for key, fact in then.items() if fact is not None]
