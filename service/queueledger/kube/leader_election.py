"""Leader election on a Lease, where a leader that cannot renew stops by itself.

Expiry is judged by how long a record has stood still on our own monotonic clock, so clocks need
not agree. A Lease does not fence: whatever a leader writes must be guarded where it lands.
"""

import asyncio
import logging
import secrets
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPStatus

from queueledger.kube.client import CLUSTER_ERRORS, ApiError, Cluster, Object
from queueledger.kube.resources import LEASES, NAMESPACES

logger = logging.getLogger(__name__)


def lease_time() -> str:
    """Now, as a Lease spells it."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


class Election:
    def __init__(self, cluster: Cluster, namespace: str, name: str, *, seconds: int) -> None:
        self.leading = False
        self._cluster = cluster
        self._metadata = {"namespace": namespace, "name": name}
        self._identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._seconds = seconds
        self._retry_seconds = seconds / 8
        # A leader gives up well before a rival may take over.
        self._hold_seconds = seconds * 2 / 3
        self._seen: Object | None = None
        self._seen_at = 0.0

    async def run(
        self, work: Callable[[], Awaitable[None]], on_standby: Callable[[], None] = lambda: None
    ) -> None:
        """Run `work` whenever we lead, and cancel it when we no longer can be sure."""
        while True:
            asked_at = time.monotonic()
            if await self._claim():
                await self._lead(work, asked_at)
            elif self._seen is not None:
                on_standby()
            await asyncio.sleep(self._retry_seconds)

    async def _lead(self, work: Callable[[], Awaitable[None]], renewed_at: float) -> None:
        logger.info("leading %s", self._metadata["name"])
        self.leading = True
        working = asyncio.ensure_future(work())
        try:
            while (left := renewed_at + self._hold_seconds - time.monotonic()) > 0:
                asked_at = time.monotonic()
                with suppress(TimeoutError):
                    async with asyncio.timeout(left):
                        await asyncio.wait([working], timeout=self._retry_seconds)
                        if working.done():
                            break
                        asked_at = time.monotonic()
                        if await self._claim():
                            renewed_at = asked_at
            if working.done():
                return working.result()
            logger.warning("stopped leading %s: cannot renew its Lease", self._metadata["name"])
        finally:
            self.leading = False
            working.cancel()
            await asyncio.wait([working])
            await self._release()

    async def _claim(self) -> bool:
        try:
            lease = await self._cluster.get(LEASES, **self._metadata)
            if lease is None:
                await self._create()
            elif self._is_free(lease):
                spec = self._spec(lease["spec"])
                self._seen = await self._cluster.replace(LEASES, {**lease, "spec": spec})
            else:
                return False
        except CLUSTER_ERRORS as error:
            if not (isinstance(error, ApiError) and error.status == HTTPStatus.CONFLICT):
                logger.warning("cannot claim the Lease %s: %r", self._metadata["name"], error)
            return False
        return True

    async def _create(self) -> None:
        lease = {"metadata": self._metadata, "spec": self._spec({})}
        try:
            self._seen = await self._cluster.create(LEASES, lease)
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            # `run` must work with only a kubeconfig, before any `install`.
            namespace = {"metadata": {"name": self._metadata["namespace"]}}
            await self._cluster.create(NAMESPACES, namespace)
            self._seen = await self._cluster.create(LEASES, lease)

    def _is_free(self, lease: Object) -> bool:
        spec = lease["spec"]
        if self._seen is None or self._seen["spec"] != spec:
            self._seen, self._seen_at = lease, time.monotonic()
        if spec.get("holderIdentity", "") in ("", self._identity):
            return True
        stood_still = time.monotonic() - self._seen_at
        return bool(stood_still > spec.get("leaseDurationSeconds", self._seconds))

    def _spec(self, before: Object) -> Object:
        now = lease_time()
        if before.get("holderIdentity") == self._identity:
            return {**before, "renewTime": now}
        return {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": self._seconds,
            "acquireTime": now,
            "renewTime": now,
            "leaseTransitions": before.get("leaseTransitions", -1) + 1,
        }

    async def _release(self) -> None:
        """Spare the next leader the wait. If this fails, the Lease simply expires."""
        with suppress(*CLUSTER_ERRORS):
            async with asyncio.timeout(2):
                lease = await self._cluster.get(LEASES, **self._metadata)
                if lease is not None and lease["spec"].get("holderIdentity") == self._identity:
                    spec = {**lease["spec"], "holderIdentity": ""}
                    await self._cluster.replace(LEASES, {**lease, "spec": spec})
