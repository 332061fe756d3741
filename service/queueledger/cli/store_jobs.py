"""Running a long job on the stores: a clean stop, and errors in plain words."""

from collections.abc import Coroutine
from typing import Any, TypeVar

from queueledger.domain.errors import QueueledgerError
from queueledger.runtime.process import run_until_signalled
from queueledger.store.database import DATABASE_ERRORS
from queueledger.supervision import describe
from queueledger.telemetry.logs import configure_logging

T = TypeVar("T")


def work(job: Coroutine[Any, Any, T], if_stopped: str = "stopped") -> T:
    results: list[T] = []

    async def run() -> None:
        results.append(await job)

    # A rebuild meets every quarantined event again; `audit quarantine` lists them.
    configure_logging("ERROR")
    try:
        run_until_signalled(run())
    except DATABASE_ERRORS as error:
        raise QueueledgerError(f"the database failed: {describe(error)}") from error
    if not results:
        raise QueueledgerError(if_stopped)
    return results[0]
