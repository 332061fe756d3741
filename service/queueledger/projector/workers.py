"""Processes that fold large batches, so that the partitions use a core each."""

import asyncio
import gc
import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import cache
from logging.handlers import QueueHandler
from queue import SimpleQueue
from typing import Self

import uvloop

from queueledger.domain.errors import QueueledgerError
from queueledger.store.database import Database

IDLE_SECONDS = 30

_logged: SimpleQueue[logging.LogRecord] = SimpleQueue()


class WorkerKilledError(QueueledgerError):
    pass


class Workers:
    """They start when they are first needed, and end when they have been idle for a while."""

    def __init__(self, database: Database, count: int) -> None:
        self.count = count
        self._database = database
        self._pool: ProcessPoolExecutor | None = None
        self._running = 0
        self._idle: asyncio.TimerHandle | None = None

    @classmethod
    @contextmanager
    def open(cls, database: Database, count: int) -> Iterator[Self]:
        workers = cls(database, count)
        try:
            yield workers
        finally:
            workers._stop()

    def start(self) -> ProcessPoolExecutor:
        if self._pool is None:
            context = multiprocessing.get_context("spawn")
            self._pool = ProcessPoolExecutor(self.count, context, _prepare)
            # Each starts a process, which inherits the mask and so leaves Ctrl-C to us.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            try:
                for _ in range(self.count):
                    self._pool.submit(int)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return self._pool

    async def run[T, *Ts](
        self, job: Callable[[Database, *Ts], Awaitable[T]], *arguments: *Ts
    ) -> tuple[T, list[logging.LogRecord]]:
        """The job's result in a worker, and what it logged there."""
        if self._idle:
            self._idle.cancel()
        self._running += 1
        try:
            task = self.start().submit(_run, self._database.address, job, arguments)
            return await asyncio.wrap_future(task)
        except BrokenProcessPool:
            raise WorkerKilledError("a worker was killed") from None
        finally:
            self._running -= 1
            if not self._running:
                self._idle = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._stop)

    def _stop(self) -> None:
        """After an error or Ctrl-C, their unfinished work is of no use. PostgreSQL undoes it."""
        if self._idle:
            self._idle.cancel()
        if self._pool:
            self._pool.kill_workers()
            self._pool = None


def _prepare() -> None:
    """A worker leaves all reporting to its parent, and does not outlive it."""

    def follow() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    logging.getLogger().addHandler(QueueHandler(_logged))
    threading.Thread(target=follow, daemon=True).start()
    # Records hold no cycles, and looking through them during a job takes a tenth of its time.
    gc.disable()
    gc.freeze()


@cache
def _session(url: str) -> tuple[asyncio.Runner, Database]:
    """Kept from job to job, for the connection's prepared statements."""
    return asyncio.Runner(loop_factory=uvloop.new_event_loop), Database(url)


def _run[T, *Ts](
    url: str, job: Callable[[Database, *Ts], Awaitable[T]], arguments: tuple[*Ts]
) -> tuple[T, list[logging.LogRecord]]:
    runner, database = _session(url)
    result = runner.run(job(database, *arguments))
    gc.collect()
    return result, [_logged.get() for _ in range(_logged.qsize())]
