"""Which queue a PodGroup names, and whether there is such a queue."""

import re
from collections.abc import Sequence

from queueledger.collector.metadata import CustomObject, Metadata, clean
from queueledger.domain.queues.references import (
    DEFAULT_QUEUE,
    NAMESPACE_PREFIX,
    QueueRef,
    is_shortened_leaf,
)
from queueledger.kube.client import Cluster, list_if_served
from queueledger.kube.resources import NAMESPACE_QUEUES, QUEUES, Resource

_OBJECT_NAME = re.compile(r"[a-z0-9][a-z0-9.-]*")
_MAX_SINGLE_GETS = 8
"""More unknown Queues than this cost less as one list."""


class QueueNames:
    """A cache that the watches fill. A name that it lacks is looked up in the API server."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._names: dict[str, set[str]] = {}
        """The NamespaceQueues of each namespace, and under "" the cluster's Queues."""
        self._cleared = 0

    def remember(self, queue: Metadata) -> None:
        self._names.setdefault(queue.namespace, set()).add(queue.name)

    def forget(self, queue: Metadata) -> None:
        self._names.get(queue.namespace, set()).discard(queue.name)
        if not self._names.get(queue.namespace, True):
            del self._names[queue.namespace]

    def forget_all(self, resource: Resource) -> None:
        self._cleared += 1
        for namespace in [each for each in self._names if bool(each) != (resource is QUEUES)]:
            del self._names[namespace]

    def ledger_name(self, group: CustomObject) -> str:
        namespace, reference = group.metadata.namespace, _reference(group)
        local = self._names.get(namespace, ()) if is_shortened_leaf(reference) else ()
        return str(QueueRef.from_workload(namespace, reference, local))

    def is_missing(self, group: CustomObject) -> bool:
        namespace, name = _queue_key(group)
        return name not in self._names.get(namespace, ())

    async def look_up(self, groups: Sequence[CustomObject]) -> None:
        """Again if the cache is cleared meanwhile, or a queue that exists would seem missing."""
        cleared = None
        while cleared != self._cleared:
            cleared = self._cleared
            await self._look_up(groups)

    async def _look_up(self, groups: Sequence[CustomObject]) -> None:
        queues: set[str] = set()
        namespaces: set[str] = set()
        for group in groups:
            namespace, name = _queue_key(group)
            if self.is_missing(group):
                (namespaces if namespace else queues).add(namespace or name)
            if is_shortened_leaf(name) and self.ledger_name(group) == name:
                namespaces.add(group.metadata.namespace)
        if len(queues) > _MAX_SINGLE_GETS:
            await self._list(QUEUES, "")
        else:
            for name in filter(_OBJECT_NAME.fullmatch, sorted(queues)):
                if await self._cluster.get(QUEUES, name):
                    self._names.setdefault("", set()).add(name)
        for namespace in sorted(namespaces):
            await self._list(NAMESPACE_QUEUES, namespace)

    async def _list(self, resource: Resource, namespace: str) -> None:
        for queue in await list_if_served(self._cluster, resource, namespace):
            self._names.setdefault(namespace, set()).add(queue["metadata"]["name"])


def _reference(group: CustomObject) -> str:
    return clean(str(group.spec.get("queue", "")))


def _queue_key(group: CustomObject) -> tuple[str, str]:
    """The namespace and name of the object that the scheduler would look for."""
    reference = _reference(group)
    if reference.startswith(NAMESPACE_PREFIX):
        return group.metadata.namespace, reference.removeprefix(NAMESPACE_PREFIX)
    return "", reference or DEFAULT_QUEUE
