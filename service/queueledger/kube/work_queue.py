"""A work queue, as in client-go: the keys that need to be reconciled.

A key waits at most once, and is never worked on twice at the same time. One that is added while it
is being worked on is handed out again afterward.
"""

import asyncio
from collections.abc import Awaitable, Callable, Container

from queueledger.supervision import backoff_seconds, together

_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.02, 10


class WorkQueue:
    def __init__(self) -> None:
        self.waiting: dict[str, None] = {}
        self.active: set[str] = set()
        self._ready: asyncio.Queue[str] = asyncio.Queue()
        self._failures: dict[str, int] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def add(self, *keys: str) -> None:
        for key in keys:
            if key not in self.waiting:
                self.waiting[key] = None
                if key not in self.active:
                    self._ready.put_nowait(key)

    def add_after(self, key: str, seconds: float) -> None:
        """Unless the key is worked on before then."""
        if key not in self._timers:
            self._timers[key] = asyncio.get_running_loop().call_later(seconds, self.add, key)

    async def run(self, reconcile: Callable[[str], Awaitable[bool]], workers: int = 1) -> None:
        """A key for which `reconcile` returns False is retried, later each time."""

        async def work() -> None:
            while True:
                key = self._begin(await self._ready.get())
                self._end(key, await reconcile(key))
                # A pass with nothing to write never waits, and admission may share this loop.
                if self.waiting:
                    await asyncio.sleep(0)

        await together(*(work() for _ in range(workers)))

    async def run_batches(
        self, reconcile: Callable[[list[str]], Awaitable[Container[str] | None]]
    ) -> None:
        """For work that costs less for many keys at once. `reconcile` may return keys to retry."""
        while True:
            keys = [self._begin(await self._ready.get())]
            keys += (self._begin(self._ready.get_nowait()) for _ in range(self._ready.qsize()))
            failed = await reconcile(keys) or ()
            for key in keys:
                self._end(key, key not in failed)

    def _begin(self, key: str) -> str:
        del self.waiting[key]
        self.active.add(key)
        if timer := self._timers.pop(key, None):
            timer.cancel()
        return key

    def _end(self, key: str, succeeded: bool) -> None:
        self.active.remove(key)
        if key in self.waiting:
            self._ready.put_nowait(key)
        failures = self._failures.pop(key, 0)
        if not succeeded:
            self._failures[key] = failures + 1
            # Most failures are conflicts that pass within milliseconds, so the delay grows slowly.
            delay = backoff_seconds(failures // 2, _FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS)
            self.add_after(key, delay)
