"""Which slots a request holds, from its authentication until its answer is ready.

Every request starts in a slot for small work. Its size shows only as it reads the ledger, which
then calls `Slots.grow`. Large work runs one request at a time, and that bounds the memory.
"""

import asyncio
import math
from collections.abc import Callable
from contextvars import ContextVar

from queueledger.api.authorization import BusyError, Caller
from queueledger.api.concurrency_limiter import ConcurrencyLimiter

MAX_REQUESTS = 32
"""Of one caller."""


class Limiters:
    """Together they use at most 14 of the 20 connections that the pool has for reading.

    A request that takes several takes them in this order.
    """

    def __init__(self) -> None:
        most = MAX_REQUESTS
        self.requests = ConcurrencyLimiter("requests", total=math.inf, each=most, most=most)
        self.small = ConcurrencyLimiter("requests", total=8, each=3, most=most)
        self.digests = ConcurrencyLimiter("digests", total=2, each=1, most=6)
        self.refolds = ConcurrencyLimiter("known-at queries", total=2, each=1, most=6)
        self.large = ConcurrencyLimiter("large requests", total=1, each=1, most=most)
        self.export_pages = ConcurrencyLimiter("exports", total=1, each=1, most=most)


class Slots:
    """A console page and the API calls that it makes share one, so it makes them one by one."""

    def __init__(self, limiters: Limiters, cancel: Callable[[], None]) -> None:
        self.limiters = limiters
        self.caller: str | None = None
        self.must_restart = False
        self.was_large = False
        self.released = False
        self._cancel = cancel
        self._held: list[ConcurrencyLimiter] = []
        self._abandoned = False
        self._cancellable = False

    async def start(self, caller: Caller) -> None:
        if self.caller is None:
            await self.limiters.requests.acquire(caller.name)
            self.caller = caller.name
        if not self._held:
            await self.take(self.limiters.large if self.was_large else self.limiters.small)

    async def take(self, limiter: ConcurrencyLimiter) -> None:
        """Wait for this slot, and give up the small one."""
        assert self.caller is not None
        if limiter in self._held:
            return
        if self.limiters.small in self._held:
            self._release_held()
        self._cancellable = True
        if self._abandoned:
            self._cancel()
            await asyncio.sleep(0)
        await limiter.acquire(self.caller)
        self._held.append(limiter)
        self.was_large |= limiter is self.limiters.large
        # Small work ends soon anyway, and interrupting it would discard the index of the queues.
        self._cancellable = limiter is not self.limiters.small

    async def grow(self) -> None:
        """Waiting here would hold a connection, so a small request waits by starting again."""
        if self.released or self.caller is None:
            return
        if self.limiters.small in self._held and not self.limiters.large.is_free(self.caller):
            self.must_restart = self.was_large = True
            self._release_held()
            raise BusyError("the request starts again as a large one")
        await self.take(self.limiters.large)

    def abandon(self) -> None:
        """The client has hung up."""
        self._abandoned = True
        if self._cancellable:
            self._cancel()

    def release(self) -> None:
        """The work is done, or goes on under limits of its own."""
        self.released, self._cancellable = True, False
        self._release_held()

    def close(self) -> None:
        """The answer has been sent."""
        self.release()
        if self.caller is not None:
            self.limiters.requests.release(self.caller)

    def _release_held(self) -> None:
        while self._held:
            self._held.pop().release(self.caller or "")


current_slots: ContextVar[Slots] = ContextVar("current_slots")
