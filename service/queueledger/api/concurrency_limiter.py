"""A limit on work in progress, whose slots go to the waiting callers in turn."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from queueledger.api.authorization import BusyError

MAX_WAITING = 256
MAX_WAIT_SECONDS = 300


class ConcurrencyLimiter:
    """Callers are user names, because a caller can have any number of tokens.

    `total` requests run at once, and at most `each` of one caller. Further ones wait, until the
    caller has `most` that run or wait.
    """

    def __init__(self, what: str, *, total: float, each: int, most: int) -> None:
        self._what = what
        self._total = total
        self._each = each
        self._most = most
        self._running: Counter[str] = Counter()
        # In order of turn. A request is told whether it may run, or has lost its place.
        self._waiting: dict[str, deque[asyncio.Future[bool]]] = {}

    def is_free(self, caller: str) -> bool:
        return self._running.total() < self._total and self._running[caller] < self._each

    @asynccontextmanager
    async def take(self, caller: str) -> AsyncIterator[None]:
        await self.acquire(caller)
        try:
            yield
        finally:
            self.release(caller)

    async def acquire(self, caller: str) -> None:
        """Raises `BusyError` if there is no room to wait, or the wait is too long."""
        if self._running[caller] + len(self._waiting.get(caller, ())) >= self._most:
            raise BusyError(
                f'"{caller}" has {self._most} {self._what} in progress, which is the limit; '
                "try again when one has been answered"
            )
        if self.is_free(caller):
            self._running[caller] += 1
        elif not await self._wait(caller):
            raise BusyError(
                f"the service has more {self._what} than it can answer; try again shortly"
            )

    def release(self, caller: str) -> None:
        self._running -= Counter([caller])
        if caller in self._waiting:
            self._waiting[caller] = self._waiting.pop(caller)
        if ready := list(filter(self.is_free, self._waiting)):
            following = min(ready, key=self._running.__getitem__)
            self._running[following] += 1
            self._dequeue(following, 0).set_result(True)

    async def _wait(self, caller: str) -> bool:
        may_run: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(caller, deque()).append(may_run)
        if sum(map(len, self._waiting.values())) > MAX_WAITING:
            # The longest backlog gives way, so that nobody can fill the queue against the others.
            longest = max(reversed(self._waiting), key=lambda name: len(self._waiting[name]))
            self._dequeue(longest, -1).set_result(False)
        try:
            await asyncio.wait([may_run], timeout=MAX_WAIT_SECONDS)
        except asyncio.CancelledError:
            if may_run.done() and may_run.result():
                self.release(caller)
            raise
        finally:
            if not may_run.done():
                self._dequeue(caller, self._waiting[caller].index(may_run)).set_result(False)
        return may_run.result()

    def _dequeue(self, caller: str, index: int) -> asyncio.Future[bool]:
        queue = self._waiting[caller]
        request = queue[index]
        del queue[index]
        if not queue:
            del self._waiting[caller]
        return request
