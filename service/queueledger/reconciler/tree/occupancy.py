"""A live count of the PodGroups in each queue."""

from collections import Counter, defaultdict
from collections.abc import Callable

from queueledger.cluster.client import Cluster, Object
from queueledger.cluster.informer import Informer
from queueledger.cluster.pod_groups import is_unfinished, queue_of
from queueledger.cluster.resources import POD_GROUPS
from queueledger.domain.references import LEAF_PREFIX


class Occupancy:
    """`changed` is called with a namespace when one of its mirrors fills or drains."""

    def __init__(self, cluster: Cluster, changed: Callable[[str], None]) -> None:
        self.informer = Informer(cluster, POD_GROUPS, trim=_trim)
        self.groups: Counter[str] = Counter()
        """By queue, in any phase."""
        self._unfinished: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._changed = changed
        self.informer.subscribe(self._on_change)

    def in_use(self, namespace: str) -> set[str]:
        return set(self._unfinished.get(namespace, ()))

    def _on_change(self, before: Object | None, after: Object | None) -> None:
        namespace = (after or before or {})["metadata"]["namespace"]
        unfinished = self._unfinished[namespace]
        in_use = set(unfinished)
        for group, step in ((before, -1), (after, 1)):
            if group:
                queue = queue_of(group)
                _count(self.groups, queue, step)
                if queue.startswith(LEAF_PREFIX) and is_unfinished(group):
                    _count(unfinished, queue, step)
        if not unfinished:
            del self._unfinished[namespace]
        if in_use != unfinished.keys():
            self._changed(namespace)


def _count(counts: Counter[str], key: str, step: int) -> None:
    counts[key] += step
    if not counts[key]:
        del counts[key]


def _trim(group: Object) -> Object:
    metadata = group["metadata"]
    return {
        "metadata": {field: metadata[field] for field in ("namespace", "name", "resourceVersion")},
        "spec": {"queue": queue_of(group)},
        "status": {"phase": group.get("status", {}).get("phase")},
    }
