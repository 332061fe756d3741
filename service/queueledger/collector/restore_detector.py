"""Detects that etcd was restored to a time before the checkpoint.

After a restore, resourceVersions soon exceed their earlier values, so a watch would resume without
an error. The collector therefore counts up in a Lease, which a restore sets back. Each leader
counts from its epoch, so a deposed one that wakes after the restore cannot make up the difference.
"""

import asyncio
import logging
import sys
from collections.abc import Callable

from queueledger.domain.errors import QueueledgerError
from queueledger.kube.client import CLUSTER_ERRORS, Cluster, Object, lost_race
from queueledger.kube.informer import version_of
from queueledger.kube.leader_election import lease_time
from queueledger.kube.resources import LEASES

logger = logging.getLogger(__name__)

NAME = "queueledger-witness"
_COUNTS_PER_EPOCH = 10**6
_CHECKPOINT = "queueledger.io/checkpoint"


class WitnessError(QueueledgerError):
    """The collector must start again from its checkpoint, which shows whether to list."""


class RestoreDetector:
    def __init__(self, cluster: Cluster, namespace: str) -> None:
        self._cluster = cluster
        self._metadata = {"namespace": namespace, "name": NAME}
        self._lease: Object | None = None
        self._highest = 0
        """No higher count can be ours or an earlier leader's."""

    @property
    def version(self) -> int:
        return _count_in(self._lease)

    @property
    def checkpoint(self) -> bytes:
        """A copy of a recent checkpoint, for a leader that starts while the log is down."""
        annotations = self._lease["metadata"].get("annotations", {}) if self._lease else {}
        return str(annotations.get(_CHECKPOINT, "")).encode()

    async def read(self) -> None:
        self._lease = await self._cluster.get(LEASES, **self._metadata)

    def begin(self, epoch: int) -> None:
        self._highest = max(self.version, epoch * _COUNTS_PER_EPOCH)

    async def verify(self) -> None:
        """Raise if the Lease has been set back, or a later leader has written it."""
        known = self.version
        lease = await self._cluster.get(LEASES, **self._metadata)
        found = _count_in(lease)
        if found < known:
            raise WitnessError(f"etcd was restored, or the Lease {NAME} was deleted")
        if found > self._highest:
            raise WitnessError(f"another collector has written the Lease {NAME}")
        if found >= self.version:
            self._lease = lease  # The answer to a renewal may have been lost.

    async def keep(self, seconds: int, checkpoint: Callable[[], bytes]) -> None:
        """Renew the Lease, and raise as `verify` does."""
        while True:
            try:
                await self._renew(checkpoint())
            except CLUSTER_ERRORS as error:
                logger.warning("cannot write the Lease %s: %r", NAME, error)
            await asyncio.sleep(seconds)

    async def _renew(self, checkpoint: bytes) -> None:
        self._highest += 1
        spec = {"holderIdentity": str(self._highest), "renewTime": lease_time()}
        write = self._cluster.replace if self._lease else self._cluster.create
        body = self._lease or {"metadata": self._metadata}
        metadata = body["metadata"] | {"annotations": {_CHECKPOINT: checkpoint.decode()}}
        try:
            self._lease = await write(LEASES, {**body, "metadata": metadata, "spec": spec})
        except CLUSTER_ERRORS as error:
            if not lost_race(error):
                raise
            await self.verify()


class RestoreObserver(RestoreDetector):
    """For a collector that records beside the leader: it follows the leader's count."""

    def begin(self, epoch: int) -> None:
        self._highest = sys.maxsize

    async def _renew(self, checkpoint: bytes) -> None:
        await self.verify()


def _count_in(lease: Object | None) -> int:
    """Version 0.1 wrote no count, and saved the resourceVersion, which is lower than any."""
    if lease is None:
        return 0
    count: str = lease.get("spec", {}).get("holderIdentity", "")
    return int(count) if count.isdecimal() else version_of(lease)
