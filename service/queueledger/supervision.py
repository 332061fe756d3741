"""Keeping the parts of the service running through outages, and saying how they are."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from queueledger.domain.errors import FatalError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_STEADY_SECONDS = 10
_FATAL_RETRY_SECONDS = 15


async def together(*parts: Coroutine[Any, Any, object]) -> None:
    """Run the parts until all return. The first to fail cancels the rest and raises."""
    try:
        async with asyncio.TaskGroup() as group:
            for part in parts:
                group.create_task(_never_silent(part))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from failures.exceptions[0].__cause__
    finally:
        for part in parts:
            part.close()  # Those that were cancelled before they began.


async def _never_silent(part: Awaitable[object]) -> None:
    """A cancellation that leaks from a library would otherwise end a part unnoticed."""
    try:
        await part
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError("a library cancelled its caller") from error


async def in_thread(work: Callable[[], T]) -> T:
    """A thread cannot be stopped, so a cancellation waits for it, and for its memory."""
    running = asyncio.ensure_future(asyncio.to_thread(work))
    try:
        return await asyncio.shield(running)
    finally:
        await asyncio.wait([running])


def backoff_seconds(failures: int, first: float = 0.1, most: float = 5) -> float:
    """How long to wait after so many failures in a row, counting from 0."""
    return min(first * 2.0 ** min(failures, 20), most)


async def wait_at_most(event: asyncio.Event, seconds: float | None) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


def describe(error: BaseException) -> str:
    """One line, without the statement and parameters that a database error goes on to quote."""
    text = str(error).partition("\n")[0]
    return text if isinstance(error, FatalError) else f"{type(error).__name__}: {text}"


class Supervisor:
    """With `exit_on_fatal` false, a fatal error stops only its own part.

    A process that tenants' scheduling depends on must not go down with its ledger. The part is
    tried again now and then, so it resumes once the cause has been put right.
    """

    def __init__(self, *, exit_on_fatal: bool) -> None:
        self.problems: dict[str, str] = {}
        """What keeps each part from working. A part that works is not here."""
        self._exit_on_fatal = exit_on_fatal

    def working(self, name: str) -> None:
        if self.problems.pop(name, None):
            logger.info("%s is working", name)

    async def keep(self, name: str, part: Callable[[], Awaitable[object]]) -> None:
        """Run `part` until it returns, starting it again after each failure."""
        failures = 0
        while True:
            started = time.monotonic()
            steady = asyncio.get_running_loop().call_later(_STEADY_SECONDS, self.working, name)
            try:
                await _never_silent(part())
            except Exception as error:
                fatal = isinstance(error, FatalError)
                if fatal and self._exit_on_fatal:
                    raise
                self._report(name, error)
                failures = 0 if time.monotonic() - started > _STEADY_SECONDS else failures + 1
                backoff = backoff_seconds(failures)
            else:
                return self.working(name)
            finally:
                steady.cancel()
            await asyncio.sleep(_FATAL_RETRY_SECONDS if fatal else backoff)

    def _report(self, name: str, error: Exception) -> None:
        problem = describe(error)
        if self.problems.get(name) != problem:
            level = logging.ERROR if isinstance(error, FatalError) else logging.WARNING
            is_bug = isinstance(error, LookupError | TypeError | AttributeError | ValueError)
            logger.log(level, "%s stopped: %s", name, problem, exc_info=is_bug)
        self.problems[name] = problem
