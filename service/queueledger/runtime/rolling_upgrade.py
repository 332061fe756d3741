"""Recording while a migration has locked out the collector that leads.

In a rolling upgrade, a pod of the earlier version keeps the Lease until a new one is ready, which
is after the migration. Without Kafka it cannot write meanwhile, and may never be able to again. So
the new version records without the Lease. Two collectors do no harm, since the log takes a batch
only from the one that has its latest checkpoint. If the migration fails, the earlier one still has
its backlog.
"""

import asyncio
import logging
from functools import partial

from queueledger.collector.restore_detector import RestoreObserver
from queueledger.collector.watch_loop import run_collector
from queueledger.kube.cache import ClusterCache
from queueledger.kube.leader_election import Election
from queueledger.projector.embedded_log import DirectLog
from queueledger.supervision import Supervisor, first_of, wait_at_most

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_FIRST_SCHEMA = "0001"


async def record_for_earlier_version(
    cache: ClusterCache, log: DirectLog, election: Election, collecting: asyncio.Lock
) -> None:
    """Returns once there is no need. It holds `collecting` while it records."""
    assert log.prepared
    while True:
        if log.prepared.is_set():
            return
        if election.is_led_by_other_version:
            schema = await log.schema_to_migrate(cache.settings.cluster_name)
            if schema == _FIRST_SCHEMA:
                # Version 0.1 has no backlog to lose, and can overwrite any schema's checkpoint.
                election.take_over()
            elif schema:
                break
        await wait_at_most(log.prepared, _POLL_SECONDS)

    async def handover() -> None:
        while election.is_led_by_other_version:
            await asyncio.sleep(_POLL_SECONDS)

    witness = RestoreObserver(cache.cluster, cache.settings.namespace)
    record = partial(run_collector, cache.cluster, log, cache.settings, witness=witness)
    # A supervisor of its own, since the earlier version goes only once this process is ready.
    supervisor = Supervisor(exit_on_fatal=False)
    async with collecting:
        logger.info("recording during the migration, which has locked out the leading collector")
        await first_of(handover(), supervisor.keep("collector", record))
