"""Leader election on a Lease.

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
from functools import cache
from http import HTTPStatus
from importlib.metadata import version

from queueledger.kube.client import CLUSTER_ERRORS, ApiError, Cluster, Object
from queueledger.kube.resources import LEASES, NAMESPACES
from queueledger.supervision import report

logger = logging.getLogger(__name__)


def lease_time() -> str:
    """Now, as a Lease spells it."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


@cache
def _version_suffix() -> str:
    return f"_{version('queueledger')}"


class Election:
    """A leader that cannot renew its Lease stops before a rival may start.

    If its writes are `fenced`, two leaders do no harm, while stopping could lose events. So it
    then goes on until it sees that a rival has the Lease.
    """

    def __init__(
        self, cluster: Cluster, namespace: str, name: str, *, seconds: int, fenced: bool = False
    ) -> None:
        self._name = name
        self.leading = False
        self._fenced = fenced
        self._renewed_at = 0.0
        self._cluster = cluster
        self._metadata = {"namespace": namespace, "name": name}
        self._identity = f"{socket.gethostname()}_{secrets.token_hex(4)}{_version_suffix()}"
        self._seconds = seconds
        self._retry_seconds = seconds / 8
        # A leader gives up well before a rival may take over.
        self._hold_seconds = seconds * 2 / 3
        self._seen: Object | None = None
        self._seen_at = 0.0
        self._takes_over = False

    async def run(
        self, work: Callable[[], Awaitable[None]], on_decided: Callable[[], None] = lambda: None
    ) -> None:
        """Run `work` whenever we lead. `on_decided` is called once we know who leads."""
        while True:
            if await self._claim():
                if self._takes_over:
                    self._takes_over = False
                    # The rival learns of it when it next renews the Lease.
                    await asyncio.sleep(2 * self._retry_seconds)
                await self._lead(work, on_decided)
            elif self._seen is not None:
                on_decided()
            await asyncio.sleep(self._retry_seconds)

    @property
    def is_led_by_other_version(self) -> bool:
        """Whether another version of queueledger had the Lease when it was last read."""
        holder = self._seen["spec"].get("holderIdentity") if self._seen else None
        return bool(holder) and not str(holder).endswith(_version_suffix())

    def take_over(self) -> None:
        """Claim the Lease from another version without waiting for it to expire."""
        assert self._fenced
        self._takes_over = True

    async def confirmed(self) -> None:
        """Wait until no rival can have the Lease."""
        while self._seconds_left() <= 0:
            await asyncio.sleep(self._retry_seconds / 4)

    def _seconds_left(self) -> float:
        return self._renewed_at + self._hold_seconds - time.monotonic()

    def _has_lost(self) -> bool:
        holder = self._seen["spec"].get("holderIdentity") if self._seen else None
        return holder != self._identity or not (self._fenced or self._seconds_left() > 0)

    async def _lead(
        self, work: Callable[[], Awaitable[None]], on_decided: Callable[[], None]
    ) -> None:
        logger.info("leading %s", self._name)
        self.leading = True
        working = asyncio.ensure_future(work())
        try:
            # The work's parts show as starting by then, so the process is never ready too early.
            await asyncio.wait([working], timeout=0.05)
            on_decided()
            while not (working.done() or self._has_lost()):
                with suppress(TimeoutError):
                    left = self._hold_seconds if self._fenced else self._seconds_left()
                    async with asyncio.timeout(left):
                        await asyncio.wait([working], timeout=self._retry_seconds)
                        await self._claim()
            if working.done():
                return working.result()
            logger.warning("stopped leading %s: cannot renew its Lease", self._name)
        finally:
            self.leading = False
            working.cancel()
            await asyncio.wait([working])
            await self._release()

    async def _claim(self) -> bool:
        asked_at = time.monotonic()
        try:
            lease = await self._cluster.get(LEASES, **self._metadata)
            if lease is None:
                await self._create()
            elif self._is_free(lease):
                spec = self._spec(lease["spec"])
                self._seen = await self._cluster.replace(LEASES, {**lease, "spec": spec})
            else:
                report("lease", None)
                return False
        except CLUSTER_ERRORS as error:
            if not (isinstance(error, ApiError) and error.status == HTTPStatus.CONFLICT):
                logger.warning("cannot claim the Lease %s: %r", self._name, error)
                report("lease", str(error))
            return False
        report("lease", None)
        self._renewed_at = asked_at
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
        if self._takes_over and self.is_led_by_other_version:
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
