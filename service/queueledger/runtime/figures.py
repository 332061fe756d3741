"""The gauges that come from the ledger. The leading reconciler reads them, so each shows once."""

import asyncio
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from sqlalchemy.ext.asyncio import AsyncConnection

from queueledger.domain.instants import DAY, FOREVER
from queueledger.domain.quantities import NANO
from queueledger.ledger.completeness import gaps_within, quarantined_count, watermarks
from queueledger.ledger.database import Database
from queueledger.ledger.standing import PHASES, standings
from queueledger.settings import Settings
from queueledger.telemetry import metrics
from queueledger.telemetry.metrics import Gauge, Reading


async def run_figures(
    database: Database, settings: Settings, on_working: Callable[[], None]
) -> None:
    readings: dict[Gauge, list[Reading]] = {}
    with ExitStack() as shown:
        while True:
            async with database.snapshot() as connection:
                fresh = await _completeness(connection)
                fresh |= await _queues(connection, settings.cluster_name)
            new = fresh.keys() - readings.keys()
            readings.update(fresh)
            for gauge in new:
                shown.enter_context(gauge.showing(partial(readings.__getitem__, gauge)))
            on_working()
            await asyncio.sleep(3 * settings.watch_seconds)


async def _completeness(connection: AsyncConnection) -> dict[Gauge, list[Reading]]:
    now = int(time.time())
    active = {name: m for name, m in (await watermarks(connection)).items() if not m.retired}
    gaps = [gap.cluster for gap in await gaps_within(connection, now - DAY, FOREVER)]
    return {
        # A cluster that has never been complete holds up every query, so it must raise the alert.
        metrics.WATERMARK_LAG: [
            (now - (mark.through or 0), {"cluster": name}) for name, mark in active.items()
        ],
        metrics.GAPS: [(gaps.count(name), {"cluster": name}) for name in active],
        metrics.QUARANTINED: [(await quarantined_count(connection), {})],
    }


async def _queues(connection: AsyncConnection, cluster: str) -> dict[Gauge, list[Reading]]:
    allocated: list[Reading] = []
    groups: list[Reading] = []
    for namespace, queues in (await standings(connection, cluster)).items():
        for queue, standing in queues.items():
            # Not `namespace`, which Prometheus gives to the pod that it scrapes.
            place = {"cluster": cluster, "workload_namespace": namespace, "queue": queue}
            allocated += (
                (amount / NANO, {**place, "resource": resource})
                for resource, amount in standing.allocated.items()
            )
            groups += ((standing.counts[phase], {**place, "phase": phase}) for phase in PHASES)
    return {metrics.ALLOCATED: allocated, metrics.POD_GROUPS: groups}
