"""Made-up GPU activity for a ledger's pods, without a Prometheus."""

from collections.abc import Callable

from queueledger.domain.activity.hourly_sums import GpuHolding, HourlySums, PodSamples
from queueledger.domain.instants import FOREVER, Instant
from queueledger.gpu_activity.publisher import publish
from queueledger.gpu_activity.sampler import whole_hours
from queueledger.runtime.stores import Stores
from queueledger.settings import Settings
from queueledger.store.activity_queries import gpu_holdings


async def record_activity(
    settings: Settings,
    start: Instant,
    end: Instant,
    activity_of: Callable[[GpuHolding], float | None],
) -> None:
    """Record the whole hours in [start, end), once the ledger has their pods. Repeats are ignored.

    `activity_of` gives how busy a pod kept its GPUs, from 0 to 1, or None for no samples.
    """
    cluster = settings.cluster_name
    async with Stores.open(settings) as stores:
        async with stores.database.snapshot() as connection:
            holdings = await gpu_holdings(connection, cluster, start, end)
        for hour in whole_hours(start, end, settings.timezone):
            samples = {
                (held.account.namespace, held.pod): PodSamples(FOREVER, activity)
                for held in holdings
                if held.seconds_within(*hour) and (activity := activity_of(held)) is not None
            }
            sums = HourlySums(*hour)
            sums.add(holdings, samples, *hour)
            await publish(stores.database, stores.log, cluster, sums)
