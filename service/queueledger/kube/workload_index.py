"""Live counts of the PodGroups and Volcano Jobs in each queue."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from sys import intern

import msgspec

from queueledger.domain.queues.model import ENDED_GROUP_PHASES, ENDED_JOB_PHASES, counted_as
from queueledger.domain.queues.references import DEFAULT_QUEUE, LEAF_PREFIX
from queueledger.kube.client import Object
from queueledger.kube.informer import Informer, Listeners


class _WorkloadMetadata(msgspec.Struct, rename="camel", gc=False):
    namespace: str
    name: str
    resource_version: str


class _WorkloadSpec(msgspec.Struct, frozen=True, gc=False):
    queue: str | None = None


class _WorkloadStatus(msgspec.Struct, frozen=True, gc=False):
    phase: str | None = None
    state: _WorkloadStatus | None = None
    """Where a Job has its phase."""


class _Workload(msgspec.Struct, gc=False):
    metadata: _WorkloadMetadata
    spec: _WorkloadSpec = _WorkloadSpec()
    status: _WorkloadStatus = _WorkloadStatus()


_decode = msgspec.json.Decoder(_Workload).decode


def decode_workload(raw: msgspec.Raw) -> Object:
    """Only the queue and phase of a PodGroup or a Job."""
    workload = _decode(raw)
    metadata, status = workload.metadata, workload.status
    return {
        "metadata": {
            "namespace": intern(metadata.namespace),
            "name": metadata.name,
            "resourceVersion": metadata.resource_version,
        },
        "queue": intern(workload.spec.queue or DEFAULT_QUEUE),
        "phase": intern((status.state or status).phase or ""),
    }


class WorkloadIndex:
    """Queues are spelled as in the workloads' `spec.queue`."""

    def __init__(self, pod_groups: Informer, jobs: Informer) -> None:
        self.pod_groups, self.jobs = pod_groups, jobs
        self.on_counts: Listeners[Callable[[str], None]] = Listeners()
        """Called with a namespace when the counts of its PodGroups change."""
        self.on_in_use: Listeners[Callable[[str], None]] = Listeners()
        """Called with a namespace when one of its mirrors gets its first workload or drains."""
        self._phases: defaultdict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
        self._unfinished: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._users: defaultdict[str, Counter[str]] = defaultdict(Counter)
        pod_groups.subscribe(self._on_group)
        jobs.subscribe(self._on_job)

    async def synced(self) -> None:
        await self.pod_groups.synced.wait()
        await self.jobs.synced.wait()

    def counts(self, namespace: str) -> Mapping[tuple[str, str], int]:
        """Its PodGroups, by queue and by the status field that counts their phase."""
        return self._phases.get(namespace, {})

    def in_use(self, namespace: str) -> set[str]:
        """The mirrors that its unfinished Jobs name, or its PodGroups that are not Completed."""
        return set(self._unfinished.get(namespace, ()))

    def completed(self, namespace: str) -> set[str]:
        """The queues in which it has Completed PodGroups, whose pods may still need them."""
        return {queue for queue, field in self.counts(namespace) if field == "completed"}

    def users(self, queue: str) -> set[str]:
        """The namespaces that have a PodGroup, in any phase, or an unfinished Job in this queue."""
        return set(self._users.get(queue, ()))

    def _count_user(self, workload: Object, step: int) -> None:
        queue = workload["queue"]
        _count(self._users[queue], workload["metadata"]["namespace"], step)
        if not self._users[queue]:
            del self._users[queue]

    def _on_job(self, before: Object | None, after: Object | None) -> None:
        for job, step in ((before, -1), (after, 1)):
            if job and job["phase"] not in ENDED_JOB_PHASES:
                self._count_user(job, step)
        self._on_workload(before, after, ENDED_JOB_PHASES)

    def _on_group(self, before: Object | None, after: Object | None) -> None:
        # The scheduler rewrites a PodGroup's conditions far more often than its phase.
        if before and after and all(before[key] == after[key] for key in ("queue", "phase")):
            return
        namespace = (after or before or {})["metadata"]["namespace"]
        for group, step in ((before, -1), (after, 1)):
            if group:
                self._count_user(group, step)
                _count(self._phases[namespace], (group["queue"], counted_as(group["phase"])), step)
        if not self._phases[namespace]:
            del self._phases[namespace]
        for listener in self.on_counts.all:
            listener(namespace)
        self._on_workload(before, after, ENDED_GROUP_PHASES)

    def _on_workload(
        self, before: Object | None, after: Object | None, ended: tuple[str, ...]
    ) -> None:
        namespace = (after or before or {})["metadata"]["namespace"]
        unfinished = self._unfinished[namespace]
        in_use = set(unfinished)
        for each, step in ((before, -1), (after, 1)):
            if each and each["phase"] not in ended and each["queue"].startswith(LEAF_PREFIX):
                _count(unfinished, each["queue"], step)
        if not unfinished:
            del self._unfinished[namespace]
        if in_use != unfinished.keys():
            for listener in self.on_in_use.all:
                listener(namespace)


def _count[K: Hashable](counts: Counter[K], key: K, step: int) -> None:
    counts[key] += step
    if not counts[key]:
        del counts[key]
