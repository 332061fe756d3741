"""Detects that etcd was restored to a time before the checkpoint.

After a restore, resourceVersions soon exceed their earlier values, so a watch would resume without
an error. Only the leading collector writes this Lease, so its resourceVersion stays lower.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable

from queueledger.domain.errors import QueueledgerError
from queueledger.kube.client import CLUSTER_ERRORS, Cluster, Object, lost_race
from queueledger.kube.informer import version_of
from queueledger.kube.leader_election import lease_time
from queueledger.kube.resources import LEASES

logger = logging.getLogger(__name__)

NAME = "queueledger-witness"
_CHECKPOINT = "queueledger.io/checkpoint"


class WitnessError(QueueledgerError):
    """The collector must start again from its checkpoint, which shows whether to list."""


class RestoreDetector:
    def __init__(self, cluster: Cluster, namespace: str) -> None:
        self._cluster = cluster
        self._metadata = {"namespace": namespace, "name": NAME}
        self._identity = secrets.token_hex(8)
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

    async def verify(self) -> None:
        """Raise unless the Lease is as this collector left it."""
        known = self.version
        lease = await self._cluster.get(LEASES, **self._metadata)
        found = version_of(lease) if lease else 0
        if found < known:
            raise WitnessError(f"etcd was restored, or the Lease {NAME} was deleted")
        if lease and found > self.version:
            if lease.get("spec", {}).get("holderIdentity") != self._identity:
                raise WitnessError(f"another collector has written the Lease {NAME}")
            self._lease = lease  # A renewal of ours whose answer was lost.

    async def keep(self, seconds: int, checkpoint: Callable[[], bytes]) -> None:
        """Renew the Lease, and raise as `verify` does."""
        while True:
            try:
                await self._renew(checkpoint())
            except CLUSTER_ERRORS as error:
                logger.warning("cannot write the Lease %s: %r", NAME, error)
            await asyncio.sleep(seconds)

    async def _renew(self, checkpoint: bytes) -> None:
        spec = {"holderIdentity": self._identity, "renewTime": lease_time()}
        write = self._cluster.replace if self._lease else self._cluster.create
        body = self._lease or {"metadata": self._metadata}
        metadata = body["metadata"] | {"annotations": {_CHECKPOINT: checkpoint.decode()}}
        try:
            self._lease = await write(LEASES, {**body, "metadata": metadata, "spec": spec})
        except CLUSTER_ERRORS as error:
            if not lost_race(error):
                raise
            await self.verify()
