"""Compacting in the background, in one replica at a time."""

import asyncio
import logging
import time

from queueledger.compaction.retention import Retention
from queueledger.compaction.steps import compact
from queueledger.domain.instants import DAY
from queueledger.store.database import Database
from queueledger.store.disk_space import try_compaction_lock
from queueledger.supervision import describe

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 30


async def keep_compacting(
    database: Database, pause: float, retention: Retention | None = None
) -> None:
    """It never raises, and is no part of readiness: without it the ledger is only larger."""
    problem, expiring = "", _Expiring(retention, pause)
    while True:
        await asyncio.sleep(pause)
        try:
            async with database.session() as holder:
                if await try_compaction_lock(holder):
                    await expiring.run_if_due()  # First, since it never raises.
                    await compact(database, holder, whole=False, progress=_ProgressLog())
            problem = ""
        except Exception as error:
            if describe(error) != problem:
                logger.warning(
                    "compaction has failed, and will be tried again: %s", describe(error)
                )
            problem = describe(error)


class _Expiring:
    """An attempt can take hours, so after each failure it waits twice as long, up to a day."""

    def __init__(self, retention: Retention | None, pause: float) -> None:
        self._retention = retention
        self._shortest = self._wait = pause
        self._due = 0.0
        self._obstacle = ""

    async def run_if_due(self) -> None:
        if self._retention is None or time.monotonic() < self._due:
            return
        try:
            outcome = await self._retention.run(_ProgressLog())
        except Exception as error:
            self._wait = min(2 * self._wait, DAY)
            self._due = time.monotonic() + self._wait
            logger.warning("%s; trying again in %d s", describe(error), self._wait)
            return
        self._wait = self._shortest
        if outcome.expired:
            logger.info("%s", outcome.report())
        if outcome.obstacle not in ("", self._obstacle):
            logger.warning("%s", outcome.obstacle)
        self._obstacle = outcome.obstacle


class _ProgressLog:
    """Says nothing of a round that is quickly over."""

    def __init__(self) -> None:
        self._reported = time.monotonic()

    def __call__(self, stage: str, done: int, total: int) -> None:
        if time.monotonic() - self._reported >= _REPORT_SECONDS:
            self._reported = time.monotonic()
            logger.info("compaction is %s%s", stage, f": {done:,} of {total:,}" if total else "")
