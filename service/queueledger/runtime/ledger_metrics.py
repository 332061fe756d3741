"""Gauges of the ledger and the queues. The leading reconciler reads them, so each shows once."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

from queueledger.domain.instants import DAY, FOREVER
from queueledger.domain.quantities import NANO
from queueledger.domain.queues.model import PHASES
from queueledger.kube.cache import ClusterCache
from queueledger.reconciler.status.figures import PodGroupCounts
from queueledger.runtime.capacity_metrics import capacity_readings
from queueledger.store.completeness import gaps_within, quarantined_count, watermarks
from queueledger.store.database import Connection, Database
from queueledger.store.queue_stats import QueueStats, queue_stats
from queueledger.telemetry import metrics
from queueledger.telemetry.metrics import Gauge, Reading

_StatsByNamespace = dict[str, dict[str, QueueStats]]


async def run_ledger_metrics(
    database: Database, cache: ClusterCache, on_working: Callable[[], None]
) -> None:
    cluster = cache.settings.cluster_name
    readings: dict[Gauge, list[Reading]] = {}
    now: _StatsByNamespace = {}
    groups: dict[str, PodGroupCounts] = {}
    with ExitStack() as shown:
        # There are tens of thousands of these, so they are spelled out only for a scrape.
        shown.enter_context(metrics.ALLOCATED.showing(lambda: _allocated(cluster, now)))
        shown.enter_context(metrics.POD_GROUPS.showing(lambda: _groups(cluster, groups)))
        while True:
            async with database.snapshot() as connection:
                fresh = await _completeness(connection)
                fresh |= await capacity_readings(connection, cluster)
                now = await queue_stats(connection, cluster, counts=False)
            groups = {name: PodGroupCounts(cache, name) for _, name in cache.namespaces.objects}
            new = fresh.keys() - readings.keys()
            readings.update(fresh)
            for gauge in new:
                shown.enter_context(gauge.showing(partial(readings.__getitem__, gauge)))
            on_working()
            await asyncio.sleep(3 * cache.settings.watch_seconds)


async def _completeness(connection: Connection) -> dict[Gauge, list[Reading]]:
    now = int(time.time())
    active = {name: m for name, m in (await watermarks(connection)).items() if not m.retired}
    recent = await gaps_within(connection, now - DAY, FOREVER)
    gaps = [gap.cluster for gap in recent]
    losses = [gap.cluster for gap in recent if gap.loss_unknown]
    return {
        # A cluster that has never been complete holds up every query, so it must raise the alert.
        metrics.WATERMARK_LAG: [
            (now - (mark.through or 0), {"cluster": name}) for name, mark in active.items()
        ],
        metrics.GAPS: [(gaps.count(name), {"cluster": name}) for name in active],
        metrics.UNKNOWN_LOSSES: [(losses.count(name), {"cluster": name}) for name in active],
        metrics.QUARANTINED: [(await quarantined_count(connection), {})],
    }


def _allocated(cluster: str, now: _StatsByNamespace) -> Iterator[Reading]:
    for namespace, queues in now.items():
        for queue, stats in queues.items():
            for resource, amount in stats.allocated.items():
                yield amount / NANO, _labels(cluster, namespace, queue, resource=resource)


def _groups(cluster: str, groups: dict[str, PodGroupCounts]) -> Iterator[Reading]:
    for namespace, counts in groups.items():
        for queue, phases in counts.by_queue.items():
            for phase in PHASES:
                yield phases[phase], _labels(cluster, namespace, queue, phase=phase)


def _labels(cluster: str, namespace: str, queue: str, **more: str) -> dict[str, str]:
    # Not `namespace`, which Prometheus gives to the pod that it scrapes.
    return {"cluster": cluster, "workload_namespace": namespace, "queue": queue, **more}
