"""One job's pods and PodGroups, from its first run to its last."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from queueledger.audit.history import HistoryFilter
from queueledger.domain.accounting.facts import PodGroupFact
from queueledger.domain.accounting.holdings import TenantScope
from queueledger.domain.accounting.records import Record, RecordKey
from queueledger.domain.instants import Instant
from queueledger.domain.queues.model import ACTIVE_GROUP_PHASES
from queueledger.store.database import Connection
from queueledger.store.job_queries import JobHolding, job_groups, job_holdings


class JobPod(NamedTuple):
    start: Instant
    latest: JobHolding


class JobRun(NamedTuple):
    """One PodGroup. A job that is submitted again under its name has another."""

    record: Record
    fact: PodGroupFact
    started: Instant | None
    """When its first pod was bound."""


@dataclass(frozen=True)
class JobReport:
    holdings: list[JobHolding]
    pods: list[JobPod]
    runs: list[JobRun]
    """All three are oldest first."""


async def job_report(
    connection: Connection,
    namespace: str,
    job: str,
    clusters: Sequence[str],
    visible: Mapping[str, TenantScope] | None,
) -> JobReport:
    """`visible` is all that the caller may see, by namespace; None for everything."""
    scopes = None if visible is None else list(visible.values())
    holdings = await job_holdings(connection, namespace, job, clusters, scopes)
    starts = {(each.cluster, each.holder): each.start for each in reversed(holdings)}
    latest = {(each.cluster, each.holder): each for each in holdings}
    pods = [JobPod(starts[key], holding) for key, holding in latest.items()]

    groups = await job_groups(connection, namespace, job)
    groups = [each for each in groups if not clusters or each.cluster in clusters]
    started = _first_bindings(groups, pods)
    runs = [
        JobRun(each, each.fact, started.get(each.key))
        for each in groups
        if isinstance(each.fact, PodGroupFact)
    ]
    if scopes is not None:
        tenant = await HistoryFilter.of(connection, scopes, [namespace])
        runs = [run for run in runs if _is_tenants(run, tenant)]
    return JobReport(holdings, pods, runs)


def _is_tenants(run: JobRun, tenant: HistoryFilter) -> bool:
    """An earlier tenant's PodGroup passes to this one if this one pays for it."""
    record, fact, started = run
    if tenant.sees_at(record, record.created):
        return True
    is_charged = started is not None or fact.phase in ACTIVE_GROUP_PHASES
    return is_charged and tenant.sees_at(record, record.until)


def _first_bindings(groups: list[Record], pods: list[JobPod]) -> dict[RecordKey, Instant]:
    """As in the waiting times, a pod counts for the first namesake that outlived its binding."""
    namesakes: dict[tuple[str, str | None], list[Record]] = defaultdict(list)
    for group in sorted(groups, key=lambda each: each.until, reverse=True):
        namesakes[group.cluster, group.name].append(group)
    started: dict[RecordKey, Instant] = {}
    for start, holding in pods:
        left = namesakes[holding.cluster, holding.group]
        while left and left[-1].until <= start:
            left.pop()
        if left:
            started.setdefault(left[-1].key, start)
    return started
