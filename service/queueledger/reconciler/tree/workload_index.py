"""A live count of the PodGroups and Volcano Jobs in each queue."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial

from queueledger.domain.queues.references import LEAF_PREFIX
from queueledger.kube.client import Cluster, Object
from queueledger.kube.informer import Informer
from queueledger.kube.resources import JOBS, POD_GROUPS
from queueledger.kube.workloads import is_unfinished, is_unfinished_job, queue_of


class WorkloadIndex:
    """`changed` is called with a namespace when one of its mirrors fills or drains."""

    def __init__(self, cluster: Cluster, changed: Callable[[str], None]) -> None:
        self.pod_groups = Informer(cluster, POD_GROUPS, trim=partial(_trim, is_unfinished))
        self.jobs = Informer(cluster, JOBS, trim=partial(_trim, is_unfinished_job))
        self.groups: Counter[str] = Counter()
        """PodGroups by queue, in any phase."""
        self._unfinished: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._changed = changed
        self.pod_groups.subscribe(self._on_group)
        self.jobs.subscribe(self._on_workload)

    def in_use(self, namespace: str) -> set[str]:
        return set(self._unfinished.get(namespace, ()))

    def _on_group(self, before: Object | None, after: Object | None) -> None:
        for group, step in ((before, -1), (after, 1)):
            if group:
                _count(self.groups, group["queue"], step)
        self._on_workload(before, after)

    def _on_workload(self, before: Object | None, after: Object | None) -> None:
        namespace = (after or before or {})["metadata"]["namespace"]
        unfinished = self._unfinished[namespace]
        in_use = set(unfinished)
        for workload, step in ((before, -1), (after, 1)):
            if workload and workload["unfinished"] and workload["queue"].startswith(LEAF_PREFIX):
                _count(unfinished, workload["queue"], step)
        if not unfinished:
            del self._unfinished[namespace]
        if in_use != unfinished.keys():
            self._changed(namespace)


def _count(counts: Counter[str], key: str, step: int) -> None:
    counts[key] += step
    if not counts[key]:
        del counts[key]


def _trim(unfinished: Callable[[Object], bool], workload: Object) -> Object:
    metadata = workload["metadata"]
    return {
        "metadata": {field: metadata[field] for field in ("namespace", "name", "resourceVersion")},
        "queue": queue_of(workload),
        "unfinished": unfinished(workload),
    }
