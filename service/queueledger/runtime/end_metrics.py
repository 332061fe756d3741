"""Gauges of how pods have ended. The leading reconciler reads them, so each shows once."""

import asyncio
import logging
import time
from contextlib import ExitStack
from functools import partial

from queueledger.domain.accounting.holdings import Basis
from queueledger.domain.errors import InputError
from queueledger.domain.instants import DAY, Instant
from queueledger.domain.quantities import NANO
from queueledger.settings import Settings
from queueledger.store.database import Connection, Database
from queueledger.store.pod_queries import ended_counts
from queueledger.store.usage_queries import UsageQuery, figures
from queueledger.telemetry.metrics import END_REASON_USAGE, ENDED_PODS, Gauge, Reading

logger = logging.getLogger(__name__)

_LABELS = ("cluster", "workload_namespace", "reason")


async def run_end_metrics(database: Database, settings: Settings) -> None:
    readings: dict[Gauge, list[Reading]] = {ENDED_PODS: [], END_REASON_USAGE: []}
    with ExitStack() as shown:
        for gauge in readings:
            shown.enter_context(gauge.showing(partial(readings.__getitem__, gauge)))
        while True:
            async with database.snapshot() as connection:
                readings.update(await end_readings(connection, int(time.time())))
            await asyncio.sleep(settings.refresh_seconds)


async def end_readings(connection: Connection, now: Instant) -> dict[Gauge, list[Reading]]:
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
