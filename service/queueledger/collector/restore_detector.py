"""Detects that etcd was restored to a time before the checkpoint.

After a restore, resourceVersions soon exceed their earlier values, so a watch would resume without
an error. Only the leading collector writes this Lease, so its resourceVersion stays lower.
"""

import asyncio
import logging
from collections.abc import Callable
from http import HTTPStatus

from queueledger.kube.client import CLUSTER_ERRORS, ApiError, Cluster, Object
from queueledger.kube.informer import version_of
from queueledger.kube.leader_election import lease_time
from queueledger.kube.resources import LEASES

logger = logging.getLogger(__name__)

NAME = "queueledger-witness"
_CHECKPOINT = "queueledger.io/checkpoint"
_CHANGED = (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND)


class RestoreDetector:
    def __init__(self, cluster: Cluster, namespace: str) -> None:
        self._cluster = cluster
        self._metadata = {"namespace": namespace, "name": NAME}
        self._lease: Object | None = None

    @property
    def version(self) -> int:
        return version_of(self._lease) if self._lease else 0

    @property
    def checkpoint(self) -> bytes:
        """A copy of a recent checkpoint, for a leader that starts while the log is down."""
        annotations = self._lease["metadata"].get("annotations", {}) if self._lease else {}
        return str(annotations.get(_CHECKPOINT, "")).encode()

    async def read(self) -> None:
        self._lease = await self._cluster.get(LEASES, **self._metadata)

    async def keep(self, seconds: int, checkpoint: Callable[[], bytes]) -> None:
        """Renew the Lease, and raise if it has changed since the last renewal."""
        while True:
            spec = {"renewTime": lease_time()}
            write = self._cluster.replace if self._lease else self._cluster.create
            body = self._lease or {"metadata": self._metadata}
            copy = {"annotations": {_CHECKPOINT: checkpoint().decode()}}
            body = {**body, "metadata": body["metadata"] | copy}
            try:
                self._lease = await write(LEASES, {**body, "spec": spec})
            except CLUSTER_ERRORS as error:
                if isinstance(error, ApiError) and error.status in _CHANGED:
                    raise
                logger.warning("cannot write the Lease %s: %r", NAME, error)
            await asyncio.sleep(seconds)
