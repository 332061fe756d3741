"""Gauges of the queues' shares and waits, from the leading reconciler."""

import asyncio
import time
from collections.abc import Mapping, Sequence

from queueledger.domain.instants import HOUR
from queueledger.domain.quantities import NANO
from queueledger.domain.queues.fair_share import Activity, Place, WaitSummary, queue_shares
from queueledger.domain.queues.scheduler_plugins import SchedulerPlugins
from queueledger.kube.cache import ClusterCache
from queueledger.queue_queries.index import QueueIndex
from queueledger.queue_queries.index_loader import load_queues
from queueledger.runtime.polled_gauges import Readings, poll_gauges
from queueledger.settings import Settings
from queueledger.store.database import Database, driver_of
from queueledger.store.live_records import LiveRecords
from queueledger.store.queue_activity import not_started, recent_activity
from queueledger.telemetry import metrics


async def run_share_metrics(database: Database, cache: ClusterCache) -> None:
    settings = cache.settings

    async def read() -> Readings | None:
        plugins = SchedulerPlugins.of(cache.queue_tree.scheduler)
        return await share_readings(database, settings, plugins)

    # The first pause lets the cache and a new ledger fill.
    pause = 3 * settings.watch_seconds
    await poll_gauges(metrics.SHARE_GAUGES, read, settings.refresh_seconds, pause)


async def share_readings(
    database: Database, settings: Settings, plugins: SchedulerPlugins
) -> Readings | None:
    cluster, half_life = settings.cluster_name, settings.share_half_life_hours * HOUR
    index = QueueIndex()
    index.tree.plugins = plugins
    async with database.snapshot() as connection:
        if (recent := await recent_activity(connection, cluster, half_life)) is None:
            return None
        waiting = await not_started(connection, cluster, int(time.time()))
        await load_queues(index, LiveRecords(await driver_of(connection), cluster))
    return await asyncio.to_thread(_readings, cluster, index, recent.activity, waiting)


def _readings(
    cluster: str, index: QueueIndex, activity: Activity, waiting: Mapping[Place, Sequence[int]]
) -> Readings:
    found: Readings = {gauge: [] for gauge in metrics.SHARE_GAUGES}
    for queue, share in queue_shares(index.tree, index.tree.depths(), activity, waiting).items():
        labels = {"cluster": cluster, "queue": queue}
        for resource, deserved in share.deserved.items():
            of_resource = labels | {"resource": resource}
            found[metrics.SHARE_USED].append((share.used[resource] / NANO, of_resource))
            found[metrics.SHARE_DESERVED].append((deserved / NANO, of_resource))
        if dominant := share.dominant():
            found[metrics.SHARE_RATIO].append((dominant[1], labels))
        if started := WaitSummary.of(share.started):
            for quantile, seconds in (("0.5", started.median), ("0.95", started.p95)):
                found[metrics.WAIT].append((seconds, labels | {"quantile": quantile}))
        if share.waiting:
            found[metrics.LONGEST_WAITING].append((max(share.waiting), labels))
    return found
