"""Live counts of the PodGroups and Volcano Jobs in each queue."""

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
        self._phases: dict[str, dict[tuple[str, str], int]] = {}
        self._unfinished: dict[str, dict[str, int]] = {}
        self._users: dict[str, dict[str, int]] = {}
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

    def _on_job(self, before: Object | None, after: Object | None) -> None:
        namespace = (after or before or {})["metadata"]["namespace"]
        for job, step in ((after, 1), (before, -1)):
            if job and job["phase"] not in ENDED_JOB_PHASES:
                _count(self._users, job["queue"], namespace, step)
        self._on_workload(namespace, before, after, ENDED_JOB_PHASES)

    def _on_group(self, before: Object | None, after: Object | None) -> None:
        # The scheduler rewrites a PodGroup's conditions far more often than its phase.
        if (
            before
            and after
            and (before["queue"], before["phase"]) == (after["queue"], after["phase"])
        ):
            return
        namespace = (after or before or {})["metadata"]["namespace"]
        for group, step in ((after, 1), (before, -1)):
            if group:
                _count(self._users, group["queue"], namespace, step)
                _count(self._phases, namespace, (group["queue"], counted_as(group["phase"])), step)
        for listener in self.on_counts.all:
            listener(namespace)
        self._on_workload(namespace, before, after, ENDED_GROUP_PHASES)

    def _on_workload(
        self, namespace: str, before: Object | None, after: Object | None, ended: tuple[str, ...]
    ) -> None:
        has_changed = False
        # Adding first keeps a queue from seeming to drain when its only workload changes.
        for each, step in ((after, 1), (before, -1)):
            if each and each["phase"] not in ended and each["queue"].startswith(LEAF_PREFIX):
                has_changed |= _count(self._unfinished, namespace, each["queue"], step)
        if has_changed:
            for listener in self.on_in_use.all:
                listener(namespace)


def _count[K: Hashable](index: dict[str, dict[K, int]], outer: str, key: K, step: int) -> bool:
    """Returns whether the key has come or gone. The index keeps no zeros."""
    counts = index.setdefault(outer, {})
    count = counts[key] = counts.get(key, 0) + step
    if not count:
        del counts[key]
        if not counts:
            del index[outer]
    return count in (0, step)
