"""Running a long job directly on Kafka and PostgreSQL."""

from collections.abc import Coroutine
from typing import Any

from queueledger.domain.errors import QueueledgerError
from queueledger.runtime.process import run_until_signalled
from queueledger.store.database import DATABASE_ERRORS
from queueledger.supervision import describe
from queueledger.telemetry.logs import configure_logging


def run_on_stores[T](job: Coroutine[Any, Any, T], if_stopped: str = "interrupted") -> T:
    """Run `job` and return its result. After Ctrl-C or SIGTERM, fail with `if_stopped`."""
    results: list[T] = []

    async def run() -> None:
        results.append(await job)

    # At WARNING, a rebuild would log every quarantined event again.
    configure_logging("ERROR")
    try:
        run_until_signalled(run())
    except DATABASE_ERRORS as error:
        raise QueueledgerError(f"the database failed: {describe(error)}") from error
    if not results:
        raise QueueledgerError(if_stopped)
    return results[0]
