"""Compare-and-swap writes that return only once the cache shows them."""

import asyncio
from collections.abc import Callable

from queueledger.kube.client import Cluster, Object
from queueledger.kube.informer import Informer, version_of
from queueledger.kube.resources import Resource

_ECHO_SECONDS = 10


class StaleError(Exception):
    """An object has changed since it was read, so the namespace must be reconciled again."""


class Writer:
    """For one cluster-scoped kind. Losing a race is an `ApiError` with status 409."""

    def __init__(self, cluster: Cluster, resource: Resource, informer: Informer) -> None:
        self._cluster = cluster
        self._resource = resource
        self._informer = informer

    async def put(self, read: Object | None, body: Object) -> Object:
        """Create `body` if we read nothing; otherwise write its parts over what we read."""
        if read is None:
            written = await self._cluster.create(self._resource, body)
            version = version_of(written)
            await self._until(body, lambda seen: bool(seen and version_of(seen) >= version))
        else:
            metadata = read["metadata"] | body["metadata"]
            written = await self._cluster.replace(
                self._resource, {**read, **body, "metadata": metadata}
            )
            self._informer.remember(written)
        return written

    async def delete(self, read: Object) -> None:
        metadata = read["metadata"]
        preconditions = {field: metadata[field] for field in ("uid", "resourceVersion")}
        await self._cluster.delete(self._resource, metadata["name"], preconditions=preconditions)
        await self._until(read, lambda seen: not seen or seen["metadata"]["uid"] != metadata["uid"])

    async def _until(self, obj: Object, shows: Callable[[Object | None], bool]) -> None:
        changed = asyncio.Event()
        with self._informer.listeners.added(lambda _before, _after: changed.set()):
            async with asyncio.timeout(_ECHO_SECONDS):
                while not shows(self._informer.get(obj["metadata"]["name"])):
                    changed.clear()
                    await changed.wait()
