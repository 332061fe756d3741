"""Each caller's share of a replica, so that none can keep the others waiting."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from queueledger.api.authorization import BusyError, Caller


class ConcurrencyLimiter:
    """A caller has `running` at once. More wait, and those past `most` in all are refused."""

    def __init__(self, what: str, *, running: int, most: int) -> None:
        self._what = what
        self._running = running
        self._most = most
        self._counts: Counter[str] = Counter()
        self._slots: dict[str, asyncio.Semaphore] = {}

    @asynccontextmanager
    async def take(self, caller: Caller) -> AsyncIterator[None]:
        # By name, since a caller can have any number of tokens.
        name = caller.name
        if self._counts[name] >= self._most:
            raise BusyError(
                f"{name} has {self._most} {self._what} in progress, which is the limit; "
                "try again when one has been answered"
            )
        self._counts[name] += 1
        try:
            async with self._slots.setdefault(name, asyncio.Semaphore(self._running)):
                yield
        finally:
            self._counts[name] -= 1
            if not self._counts[name]:
                del self._counts[name], self._slots[name]
