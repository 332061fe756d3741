"""Writing the outbox to the log, through the log's outages."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

from queueledger.collector.outbox import Outbox
from queueledger.eventlog.interface import Log, LogError, Term
from queueledger.supervision import backoff_seconds, describe, report
from queueledger.telemetry.metrics import BACKLOG, BACKLOG_EVENTS, BACKLOG_USED, PUBLISHED
from queueledger.telemetry.tracing import continued

logger = logging.getLogger(__name__)

# A small batch costs the log and the ledger nearly as much as a large one, so under steady change
# they are spaced out, a little further each time. A change after a pause goes at once.
_MIN_SPACING_SECONDS, _MAX_SPACING_SECONDS = 0.05, 1
_SPACING_GROWTH = 1.5
_STEADY_RATE = 10
"""Events a second."""
_FULL_BATCH = 500
_MAX_RETRY_SECONDS = 2
_FLUSH_SECONDS = 20
"""Less than a pod's default grace period."""
_FLUSH_STEP_SECONDS = 5

CanFollow = Callable[[bytes | None], Awaitable[bool]]
"""Whether the outbox's first batch may be written to a log that has this checkpoint."""


class DivergedError(LogError):
    """The backlog does not follow from what the log holds, so it must not be written."""


class Publisher:
    def __init__(self, log: Log, cluster: str) -> None:
        self._log, self._cluster = log, cluster
        self._term: Term | None = None
        self._held = AsyncExitStack()
        self._failures = 0
        self._cause = ""

    async def aclose(self) -> None:
        """End the term. After any error or cancellation, only a new one can tell what landed."""
        self._term = None
        await self._held.aclose()

    async def first_term(self, seconds: float | None) -> Term | None:
        """None if the log fails, or does not answer in time."""
        try:
            async with asyncio.timeout(seconds):
                return await self._begin_term()
        except LogError, TimeoutError:
            report("log", "the log has not answered yet")
            return None

    async def run(self, outbox: Outbox, can_follow: CanFollow) -> None:
        """Publish until cancelled, or until the log has diverged from the outbox."""
        with (
            BACKLOG.showing(lambda: [(outbox.size, {})]),
            BACKLOG_EVENTS.showing(lambda: [(outbox.events, {})]),
            BACKLOG_USED.showing(lambda: [(outbox.used, {})]),
        ):
            while True:
                try:
                    await self._publish_spaced(await self._resume(outbox, can_follow), outbox)
                except DivergedError:
                    raise
                except LogError as error:
                    self._report(error)
                    await self.aclose()
                    await asyncio.sleep(backoff_seconds(self._failures, most=_MAX_RETRY_SECONDS))
                    self._failures += 1

    async def flush(self, outbox: Outbox, can_follow: CanFollow) -> None:
        """One last attempt, for as long as it makes progress. It raises nothing."""
        try:
            async with asyncio.timeout(_FLUSH_SECONDS):
                while outbox.events:
                    async with asyncio.timeout(_FLUSH_STEP_SECONDS):
                        term = await self._resume(outbox, can_follow)
                        if outbox.events:
                            await self._publish(term, outbox)
        except Exception as error:
            logger.warning(
                "stopping with %d events unwritten; the next leader reads them again if the API "
                "server still has them: %s",
                *(outbox.events, describe(error)),
            )

    async def _begin_term(self) -> Term:
        self._term = await self._held.enter_async_context(self._log.term(self._cluster))
        return self._term

    async def _resume(self, outbox: Outbox, can_follow: CanFollow) -> Term:
        """The term, with the outbox at the first batch that the log does not hold."""
        if self._term:
            return self._term
        term = await self._begin_term()
        try:
            if not await _align(outbox, term.checkpoint, can_follow):
                raise DivergedError(
                    "the log has been restored, or written by another collector; dropping "
                    f"{outbox.events} waiting events, to read again from the log's checkpoint"
                )
        except BaseException:
            await self.aclose()
            raise
        return term

    async def _publish_spaced(self, term: Term, outbox: Outbox) -> None:
        spacing = _MIN_SPACING_SECONDS
        while True:
            batch = await outbox.oldest()
            await self._publish(term, outbox)
            if batch.events < _FULL_BATCH:
                await outbox.wait_for(_FULL_BATCH, spacing)
                is_steady = outbox.events >= _STEADY_RATE * spacing
                longer = min(_SPACING_GROWTH * spacing, _MAX_SPACING_SECONDS)
                spacing = longer if is_steady else _MIN_SPACING_SECONDS

    async def _publish(self, term: Term, outbox: Outbox) -> None:
        batch = await outbox.oldest()
        self._term = None  # Until the outcome is known.
        with continued("publish", [batch.traceparent], events=batch.events):
            await term.publish(batch.messages(), batch.checkpoint)
        self._term = term
        outbox.acknowledge()
        PUBLISHED.add(batch.events)
        self._failures, self._cause = 0, ""
        report("log", None)

    def _report(self, error: LogError) -> None:
        if (cause := describe(error)) != self._cause:
            logger.warning("collector cannot write, and keeps its events in memory: %s", cause)
        self._cause = cause
        report("log", cause)


async def _align(outbox: Outbox, checkpoint: bytes | None, can_follow: CanFollow) -> bool:
    if outbox.resume_after(checkpoint):
        return True
    # A restore erases the checkpoint, and may keep the events that were written before it.
    is_erased = checkpoint is None and outbox.last_written is not None
    return not is_erased and await can_follow(checkpoint) and outbox.resume_from_start()
