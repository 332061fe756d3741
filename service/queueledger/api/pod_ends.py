"""What `why` and `history` say of pods that have been stopped."""

import time
from collections.abc import Collection, Mapping

from queueledger.api.backend import Backend
from queueledger.audit.history import HistoryFilter, Subject, history
from queueledger.domain.accounting.facts import PodFact
from queueledger.domain.accounting.holdings import TenantScope
from queueledger.domain.accounting.pod_lifecycle import pod_interval
from queueledger.domain.accounting.pod_runs import PodRun, run_of
from queueledger.store.pod_queries import stopped_pods

MAX_STOPPED = 10

_Scopes = Mapping[str, TenantScope] | None


async def stopped_in_groups(
    backend: Backend, scopes: _Scopes, namespace: str, groups: Collection[tuple[str, str]]
) -> list[PodRun]:
    """The latest first. The namespace's earlier tenant may have had a group of the same name."""
    now = int(time.time())
    async with backend.database.snapshot() as ledger:
        pods = await stopped_pods(ledger, namespace, groups, MAX_STOPPED)
        if pods and scopes is not None:
            tenant = await HistoryFilter.of(ledger, scopes.values(), [namespace])
            pods = [pod for pod in pods if tenant.sees_at(pod, min(pod_interval(pod)[1], now))]
    pods.sort(key=lambda pod: pod_interval(pod)[1], reverse=True)
    return [run for pod in pods if (run := run_of(pod, now))]


async def last_run(backend: Backend, scopes: _Scopes, namespace: str, pod: str) -> PodRun | None:
    """Of the latest pod with this name."""
    subject, clusters = Subject(PodFact.kind, namespace, pod), [backend.settings.cluster_name]
    visible = None if scopes is None else scopes.values()
    async with backend.database.snapshot() as ledger:
        seen = {
            change.transition.record.uid: change.transition.record
            async for changes in history(ledger, subject, visible, clusters)
            for change in changes
            # As in `history`, deleting an earlier tenant's pod does not reveal it.
            if not change.transition.version.removed
        }
    latest = max(seen.values(), key=lambda record: (record.created, record.until), default=None)
    return run_of(latest, int(time.time())) if latest else None
