"""The gauge of GPU activity in the last recorded hour. The leading reconciler reads it."""

from queueledger.domain.accounting.holdings import Basis
from queueledger.domain.instants import HOUR
from queueledger.domain.quantities import NANO
from queueledger.gpu_activity.report import ActivityReport, allocated_gpus
from queueledger.gpu_activity.sampler import SETTLE_SECONDS, whole_hours
from queueledger.runtime.polled_gauges import Readings, poll_gauges
from queueledger.settings import Settings
from queueledger.store.activity_queries import has_activity
from queueledger.store.completeness import complete_through
from queueledger.store.database import Connection, Database
from queueledger.store.usage_queries import UsageQuery
from queueledger.telemetry.metrics import GPU_ACTIVITY, Reading

_BY = ("cluster", "namespace", "queue", "node_class")
# Not `namespace`, which Prometheus gives to the pod that it scrapes.
_LABELS = ("cluster", "workload_namespace", "queue", "node_class")
_RECORDED_SECONDS = SETTLE_SECONDS + 180
"""By so long after its end, an hour has been recorded unless something is wrong."""


async def run_activity_metrics(database: Database, settings: Settings) -> None:
    async def read() -> Readings:
        async with database.snapshot() as connection:
            return {GPU_ACTIVITY: await activity_readings(connection, settings.timezone)}

    await poll_gauges([GPU_ACTIVITY], read, settings.refresh_seconds)


async def activity_readings(connection: Connection, timezone: str) -> list[Reading]:
    if not (await has_activity(connection) and (through := await complete_through(connection))):
        return []
    *_, (start, end) = whole_hours(through - 3 * HOUR, through - _RECORDED_SECONDS, timezone)
    query = UsageQuery([start, end], _BY, {"basis": [Basis.ALLOCATED]})
    report = await ActivityReport.load(connection, query)
    return [
        (
            amount / NANO / (end - start),
            {**dict(zip(_LABELS, names, strict=True)), "resource": resource, "state": state},
        )
        for names, allocated in (await allocated_gpus(connection, query, through)).items()
        for state, part in report.row(0, names, allocated)._asdict().items()
        for resource, amount in part.items()
    ]
