"""Running a long-lived command as the whole process."""

import asyncio
import signal
from collections.abc import Collection, Coroutine
from contextlib import suppress
from typing import Any

import uvloop

from queueledger.garbage_collection import collect_garbage_seldom
from queueledger.settings import Role, Settings
lazy from queueledger.telemetry.export import exporting
lazy from queueledger.telemetry.logs import configure_logging


def run_roles(settings: Settings, roles: Collection[Role], work: Coroutine[Any, Any, None]) -> None:
    """With the service's logging and telemetry."""
    configure_logging(settings.log_level, settings.log_format == "json", settings.secrets())
    attributes = {"k8s.cluster.name": settings.cluster_name, "queueledger.roles": ",".join(roles)}
    with exporting(attributes, settings.trace_ratio):
        run_until_signalled(work)


def run_until_signalled(work: Coroutine[Any, Any, None]) -> None:
    """SIGINT and SIGTERM cancel the work, which then cleans up after itself."""

    async def main() -> None:
        task = asyncio.create_task(work)

        def stop() -> None:
            # A second cancellation would cut the clean-up short.
            if not task.cancelling():
                task.cancel()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop)
        with suppress(asyncio.CancelledError):
            await task

    collect_garbage_seldom()
    uvloop.run(main())
