"""Recording activity without a Prometheus."""

from queueledger.domain.activity.hourly_sums import HourlySums, PodSamples
from queueledger.domain.instants import HOUR
from queueledger.gpu_activity.publisher import publish
from queueledger.store.activity_queries import gpu_holdings


async def record(ledger, cluster, start, activity, covered=8 * HOUR):
    """`activity` is by namespace and pod. `covered` is each pod's device-seconds with samples."""
    async with ledger.database.snapshot() as connection:
        holdings = await gpu_holdings(connection, cluster, start, start + HOUR)
    sums = HourlySums(start, start + HOUR)
    samples = {pod: PodSamples(covered, value) for pod, value in activity.items()}
    sums.add(holdings, samples, start, start + HOUR)
    await publish(ledger.database, ledger.log, cluster, sums)
    return sums
