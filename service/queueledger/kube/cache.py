"""The process's shared cache of the cluster: each kind is watched once, for all roles.

An informer starts when it is first asked for, so a role needs permission only for what it uses.
The collector keeps watches of its own, since their positions are its checkpoint.
"""

import asyncio
import contextvars
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cached_property, partial
from typing import Any, Self

from queueledger.domain.pricing.budgets import BLOCKS
from queueledger.domain.queues.volcano_support import too_old
from queueledger.domain.scheduling.state import allocatable_of
from queueledger.kube import resources
from queueledger.kube.client import Cluster, Object
from queueledger.kube.informer import Informer, Poller
from queueledger.kube.queue_tree_cache import QueueTreeCache, decode_namespace_queue, split_status
from queueledger.kube.resources import Resource
from queueledger.kube.workload_index import WorkloadIndex, decode_workload
from queueledger.settings import Settings

_CRD_SECONDS, _AWAITED_CRD_SECONDS = 30, 5


class ClusterCache:
    def __init__(self, cluster: Cluster, settings: Settings) -> None:
        self.cluster = cluster
        self.settings = settings
        self._tasks: list[asyncio.Task[None]] = []
        # An informer outlives the part that first asked for it, so it must not report to that part.
        self._context = contextvars.copy_context()
        self._named: dict[tuple[Resource, str, str], Informer] = {}

    @classmethod
    @asynccontextmanager
    async def open(cls, cluster: Cluster, settings: Settings) -> AsyncIterator[Self]:
        cache = cls(cluster, settings)
        try:
            yield cache
        finally:
            for task in cache._tasks:
                task.cancel()
            await asyncio.gather(*cache._tasks, return_exceptions=True)

    def named(self, resource: Resource, name: str, namespace: str = "") -> Informer:
        """Of one object, which is all of its kind that RBAC may allow."""
        if (key := (resource, namespace, name)) not in self._named:
            selector = f"metadata.name={name}"
            self._named[key] = self._start(resource, namespace=namespace, field_selector=selector)
        return self._named[key]

    @cached_property
    def namespaces(self) -> Informer:
        return self._start(resources.NAMESPACES, metadata_only=True)

    @cached_property
    def nodes(self) -> Informer:
        return self._start(resources.NODES, trim=_with_allocatable_only)

    @cached_property
    def budgets(self) -> Informer:
        return self._start(resources.BUDGETS)

    @property
    def budget_blocks(self) -> Informer:
        return self.named(resources.BUDGET_BLOCKS, BLOCKS)

    @cached_property
    def workloads(self) -> WorkloadIndex:
        kinds = resources.POD_GROUPS, resources.JOBS
        # Whatever depends on a queue being unused is confirmed with a fresh list.
        start = partial(self._start, decode=decode_workload, may_list_from_cache=True)
        return WorkloadIndex(*map(start, kinds))

    @cached_property
    def queue_tree(self) -> QueueTreeCache:
        config_namespace, config_name = self.settings.scheduler_config_key
        return QueueTreeCache(
            self.settings,
            crd=self.named(resources.CRDS, resources.NAMESPACE_QUEUES.crd_name),
            queue_crd=self._queue_crd(),
            config=self.named(resources.CONFIG_MAPS, config_name, config_namespace),
            namespace_queues=self._start(
                resources.NAMESPACE_QUEUES, decode=decode_namespace_queue, trim=split_status
            ),
            queues=self._start(resources.QUEUES, trim=_with_state_only),
            trees=self._start(resources.QUEUE_TREES),
            records=self._start(resources.QUEUE_GRANTS),
        )

    def _queue_crd(self) -> Informer:
        """It changes only when Volcano is installed or upgraded, which is not worth a watch."""
        name = resources.QUEUES.crd_name

        def pause() -> float:
            return _AWAITED_CRD_SECONDS if too_old(crd.get(name)) else _CRD_SECONDS

        crd = Poller(self.cluster, resources.CRDS, pause, field_selector=f"metadata.name={name}")
        return self._run(crd)

    def _start(self, resource: Resource, **options: Any) -> Informer:
        return self._run(Informer(self.cluster, resource, **options))

    def _run(self, informer: Informer) -> Informer:
        self._tasks.append(asyncio.create_task(informer.run(), context=self._context))
        return informer


def _with_state_only(queue: Object) -> Object:
    """The scheduler rewrites the rest of a Queue's status all the time."""
    state = (queue.get("status") or {}).get("state")
    return {**queue, "status": {"state": state} if state else {}}


def _with_allocatable_only(node: Object) -> Object:
    metadata = {key: node["metadata"][key] for key in ("name", "resourceVersion")}
    return {"metadata": metadata, "allocatable": allocatable_of(node)}
