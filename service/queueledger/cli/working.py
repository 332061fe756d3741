"""Running a long job on the stores: a progress bar, a clean stop, and errors in plain words."""

from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import rich.progress
from rich.console import Console

from queueledger.audit.chains import Progress
from queueledger.domain.errors import QueueledgerError
from queueledger.ledger.database import DATABASE_ERRORS
from queueledger.runtime.process import run_until_signalled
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


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """A bar for each stage, on a terminal only."""
    console = Console(stderr=True)
    with rich.progress.Progress(
        console=console, transient=True, disable=not console.is_terminal
    ) as bars:
        tasks: dict[str, rich.progress.TaskID] = {}

        def show(stage: str, done: int, total: int) -> None:
            if stage not in tasks:
                tasks[stage] = bars.add_task(stage)
            bars.update(tasks[stage], completed=done, total=total or None)

        yield show
