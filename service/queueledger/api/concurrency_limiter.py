"""A concurrency limit for each caller, so that one caller cannot keep the others waiting."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from queueledger.api.authorization import BusyError, Caller


class ConcurrencyLimiter:
    """Runs `running` requests of a caller at once. Further ones wait, up to `most` in total."""

    def __init__(self, what: str, *, running: int, most: int) -> None:
        self._what = what
        self._running = running
        self._most = most
        self._counts: Counter[str] = Counter()
        self._slots: dict[str, asyncio.Semaphore] = {}

    @asynccontextmanager
    async def take(self, caller: Caller) -> AsyncIterator[None]:
        # Count by user name, because a caller can have any number of tokens.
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
