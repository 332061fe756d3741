"""Keeping the parts of the service running through outages, and saying how they are."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

from queueledger.domain.errors import FatalError

logger = logging.getLogger(__name__)

Part = Callable[[Callable[[], None]], Awaitable[None]]
"""Runs until it fails, and calls its argument once it is working."""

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


async def first_of[T](*parts: Coroutine[Any, Any, T]) -> T:
    """The outcome of the first part to end, once the rest have been cancelled."""
    tasks = [asyncio.create_task(part) for part in parts]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _never_silent(part: Awaitable[object]) -> None:
    """A cancellation that leaks from a library would otherwise end a part unnoticed."""
    try:
        await part
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError("a library cancelled its caller") from error


async def in_thread[T](work: Callable[[], T]) -> T:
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


PROBE_PATHS = ("/healthz", "/readyz", "/metrics")


class ProbeAnswer(NamedTuple):
    status: int
    content_type: str
    body: bytes


class PartHealth:
    """What keeps one part from working. It starts with the problem "starting"."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.problems = {"": "starting"}
        """By the key that reported each. The empty key is for the part as a whole."""

    def working(self) -> None:
        self.report("", None)

    def report(self, key: str, problem: str | None) -> None:
        if problem is not None:
            self.problems[key] = problem
        elif self.problems.pop(key, None) and not self.problems:
            logger.info("%s is working", self.name)


_current_part: ContextVar[PartHealth | None] = ContextVar("part", default=None)


def report(key: str, problem: str | None) -> None:
    """For code that retries by itself: its part is not working until `key` reports None."""
    if health := _current_part.get():
        health.report(key, problem)


class Supervisor:
    """With `exit_on_fatal` false, a fatal error stops only its own part.

    A process that tenants' scheduling depends on must not go down with its ledger. The part is
    tried again now and then, so it resumes once the cause has been put right.
    """

    def __init__(self, *, exit_on_fatal: bool) -> None:
        self._parts: dict[str, PartHealth] = {}
        self.checks: dict[str, Callable[[], bool]] = {}
        """Parts that run nothing, and are asked whether they work."""
        self._exit_on_fatal = exit_on_fatal

    def working(self) -> dict[str, bool]:
        """Whether each part works. The metric exporters' threads call this too."""
        parts = {name: not health.problems for name, health in self._parts.copy().items()}
        return parts | {name: check() for name, check in self.checks.items()}

    @contextmanager
    def part(self, name: str) -> Iterator[PartHealth]:
        """Code in this block, and the tasks that it starts, `report` to this part."""
        health = self._parts[name] = PartHealth(name)
        token = _current_part.set(health)
        try:
            yield health
        finally:
            _current_part.reset(token)
            del self._parts[name]

    async def keep(self, name: str, part: Part) -> None:
        """Run `part` until cancelled, starting it again after each failure."""
        failures = 0
        with self.part(name) as health:
            while True:
                started = time.monotonic()
                try:
                    await _never_silent(_attempt(part, health.working))
                    await asyncio.Future()  # It has finished its work, and goes on showing so.
                except Exception as error:
                    fatal = isinstance(error, FatalError)
                    if fatal and self._exit_on_fatal:
                        raise
                    if (problem := describe(error)) != health.problems.get(""):
                        _log_failure(name, error)
                    health.problems = {"": problem}
                failures = 0 if time.monotonic() - started > _STEADY_SECONDS else failures + 1
                await asyncio.sleep(_FATAL_RETRY_SECONDS if fatal else backoff_seconds(failures))


async def _attempt(part: Part, on_working: Callable[[], None]) -> None:
    """A part that fails while it is being stopped must not be started again.

    It has a task of its own, because a failed TaskGroup leaves its task looking cancelled.
    """
    try:
        await asyncio.ensure_future(part(on_working))
    except Exception:
        if (task := asyncio.current_task()) and task.cancelling():
            raise asyncio.CancelledError from None
        raise


def _log_failure(name: str, error: Exception) -> None:
    level = logging.ERROR if isinstance(error, FatalError) else logging.WARNING
    is_bug = isinstance(error, LookupError | TypeError | AttributeError | ValueError)
    logger.log(level, "%s stopped: %s", name, describe(error), exc_info=is_bug)
