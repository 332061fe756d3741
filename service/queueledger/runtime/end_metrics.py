"""Gauges of how pods have ended. The leading reconciler reads them, so each shows once."""

import logging
import time

from queueledger.domain.accounting.holdings import Basis
from queueledger.domain.errors import InputError
from queueledger.domain.instants import DAY, Instant
from queueledger.domain.quantities import NANO
from queueledger.runtime.polled_gauges import Readings, poll_gauges
from queueledger.settings import Settings
from queueledger.store.database import Connection, Database
from queueledger.store.pod_queries import ended_counts
from queueledger.store.usage_figures import figures
from queueledger.store.usage_queries import UsageQuery
from queueledger.telemetry.metrics import END_REASON_USAGE, ENDED_PODS, Reading

logger = logging.getLogger(__name__)

_LABELS = ("cluster", "workload_namespace", "reason")


async def run_end_metrics(database: Database, settings: Settings) -> None:
    async def read() -> Readings:
        async with database.snapshot() as connection:
            return await end_readings(connection, int(time.time()))

    await poll_gauges([ENDED_PODS, END_REASON_USAGE], read, settings.refresh_seconds)


async def end_readings(connection: Connection, now: Instant) -> Readings:
    counts: list[Reading] = [
        (count, dict(zip(_LABELS, names, strict=True)))
        for *names, count in await ended_counts(connection, now - DAY, now)
    ]
    by = "cluster", "namespace", "end_reason"
    query = UsageQuery([now - DAY, now], by, {"basis": [Basis.ALLOCATED]})
    usage: list[Reading] = []
    try:
        async for batch in figures(connection, query, now):
            usage += (
                (amount / NANO, dict(zip(_LABELS, names, strict=True), resource=resource))
                for names, resource, _, amount in batch
            )
    except InputError as error:
        logger.warning("cannot export the last day's usage by end reason: %s", error)
        usage.clear()
    return {ENDED_PODS: counts, END_REASON_USAGE: usage}
