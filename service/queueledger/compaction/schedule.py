"""Compacting in the background, in one replica at a time."""

import asyncio
import logging
import time

from queueledger.compaction.steps import compact
from queueledger.store.database import Database
from queueledger.store.disk_space import try_compaction_lock
from queueledger.supervision import describe

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 30


async def keep_compacting(database: Database, pause: float) -> None:
    """It never raises, and is no part of readiness: without it the ledger is only larger."""
    problem = ""
    while True:
        await asyncio.sleep(pause)
        try:
            async with database.session() as holder:
                if await try_compaction_lock(holder):
                    await compact(database, holder, whole=False, progress=_ProgressLog())
            problem = ""
        except Exception as error:
            if describe(error) != problem:
                logger.warning(
                    "compaction has failed, and will be tried again: %s", describe(error)
                )
            problem = describe(error)


class _ProgressLog:
    """Says nothing of a round that is quickly over."""

    def __init__(self) -> None:
        self._reported = time.monotonic()

    def __call__(self, stage: str, done: int, total: int) -> None:
        if time.monotonic() - self._reported >= _REPORT_SECONDS:
            self._reported = time.monotonic()
            logger.info("compaction is %s%s", stage, f": {done:,} of {total:,}" if total else "")
