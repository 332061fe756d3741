"""The gauges that come from the ledger. The leading reconciler reads them, so each shows once."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

from queueledger.domain.instants import DAY, FOREVER
from queueledger.domain.quantities import NANO
from queueledger.domain.queues.model import PHASES
from queueledger.settings import Settings
from queueledger.store.completeness import gaps_within, quarantined_count, watermarks
from queueledger.store.database import Connection, Database
from queueledger.store.queue_stats import QueueStats, queue_stats
from queueledger.telemetry import metrics
from queueledger.telemetry.metrics import Gauge, Reading

_StatsByNamespace = dict[str, dict[str, QueueStats]]


async def run_ledger_metrics(
    database: Database, settings: Settings, on_working: Callable[[], None]
) -> None:
    cluster = settings.cluster_name
    readings: dict[Gauge, list[Reading]] = {}
    now: _StatsByNamespace = {}
    with ExitStack() as shown:
        # There are tens of thousands of these, so they are spelled out only for a scrape.
        shown.enter_context(metrics.ALLOCATED.showing(lambda: _allocated(cluster, now)))
        shown.enter_context(metrics.POD_GROUPS.showing(lambda: _groups(cluster, now)))
        while True:
            async with database.snapshot() as connection:
                fresh = await _completeness(connection)
                now = await queue_stats(connection, cluster)
            new = fresh.keys() - readings.keys()
            readings.update(fresh)
            for gauge in new:
                shown.enter_context(gauge.showing(partial(readings.__getitem__, gauge)))
            on_working()
            await asyncio.sleep(3 * settings.watch_seconds)


async def _completeness(connection: Connection) -> dict[Gauge, list[Reading]]:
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


def _allocated(cluster: str, now: _StatsByNamespace) -> Iterator[Reading]:
    for labels, stats in _labelled(cluster, now):
        for resource, amount in stats.allocated.items():
            yield amount / NANO, {**labels, "resource": resource}


def _groups(cluster: str, now: _StatsByNamespace) -> Iterator[Reading]:
    for labels, stats in _labelled(cluster, now):
        for phase in PHASES:
            yield stats.counts[phase], {**labels, "phase": phase}


def _labelled(cluster: str, now: _StatsByNamespace) -> Iterator[tuple[dict[str, str], QueueStats]]:
    for namespace, queues in now.items():
        for queue, stats in queues.items():
            # Not `namespace`, which Prometheus gives to the pod that it scrapes.
            yield {"cluster": cluster, "workload_namespace": namespace, "queue": queue}, stats
