"""The base class of the stand-ins: watches that feed a work queue."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable

from queueledger.embedded.process import Service
from queueledger.kube.client import CLUSTER_ERRORS, Cluster, Object, lost_race
from queueledger.kube.informer import Informer, ObjectKey
from queueledger.kube.resources import PODS, Resource

logger = logging.getLogger(__name__)

Step = tuple[Callable[..., Awaitable[None]], tuple[Hashable, ...]]

_RETRY_S = 1


class StandIn(Service):
    """Runs steps one at a time, and does nothing between changes.

    With a `namespace` it leaves other namespaces alone, so tests can share a cluster.
    """

    def __init__(self, cluster: Cluster, *, namespace: str = "") -> None:
        self._cluster = cluster
        self._namespace = namespace
        self._informers: list[Informer] = []
        self._parts: list[StandIn] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._steps: asyncio.Queue[Step] = asyncio.Queue()
        self._waiting: set[Step] = set()

    async def start(self) -> None:
        """Return once the cluster has been listed."""
        self._tasks = [asyncio.create_task(informer.run()) for informer in self._informers]
        try:
            for part in self._parts:
                await part.start()
            for informer in self._informers:
                await informer.synced.wait()
        except BaseException:
            await self.stop()
            raise
        self._tasks.append(asyncio.create_task(self._work()))

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for part in self._parts:
            await part.stop()

    def _watch(self, informer: Informer, changed: Callable[[Object], None]) -> Informer:
        """Call `changed` for each changed object. A deleted object is passed in its last state."""
        informer.subscribe(lambda before, after: changed(after or before or {}))
        self._informers.append(informer)
        return informer

    def _soon(self, action: Callable[..., Awaitable[None]], *arguments: Hashable) -> None:
        if (step := (action, arguments)) not in self._waiting:
            self._waiting.add(step)
            self._steps.put_nowait(step)

    def _later(
        self, seconds: float, action: Callable[..., Awaitable[None]], *arguments: Hashable
    ) -> None:
        asyncio.get_running_loop().call_later(seconds, self._soon, action, *arguments)

    async def _work(self) -> None:
        while True:
            action, arguments = step = await self._steps.get()
            self._waiting.remove(step)
            try:
                await action(*arguments)
            except CLUSTER_ERRORS as error:
                if not lost_race(error):
                    logger.warning("%s will try again: %r", type(self).__name__, error)
                self._later(_RETRY_S, action, *arguments)
            except Exception:  # One malformed object must not stop the work on all the others.
                logger.exception("%s skipped %s", type(self).__name__, arguments)

    async def _patch_pod(self, key: ObjectKey, status: Object) -> None:
        """Change a pod's status. Its conditions are merged by type."""
        await self._cluster.patch(
            PODS,
            key[1],
            {"status": status},
            namespace=key[0],
            subresource="status",
            content_type="application/strategic-merge-patch+json",
        )

    async def _delete(self, resource: Resource, obj: Object, **options: object) -> None:
        """Delete this object by UID, so that a newer one with the same name is safe."""
        metadata = obj["metadata"]
        await self._cluster.delete(
            resource,
            metadata["name"],
            metadata.get("namespace", ""),
            preconditions={"uid": metadata["uid"]},
            **options,
        )
