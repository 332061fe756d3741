"""Recording while a migration has locked out the collector that leads.

In a rolling upgrade, a pod of the earlier version keeps the Lease until a new one is ready, which
is after the migration. Without Kafka it cannot write meanwhile, and may never be able to again. So
the new version records without the Lease. Two collectors do no harm, since the log takes a batch
only from the one that has its latest checkpoint.
"""

import asyncio
import logging
from functools import partial

from queueledger.collector.watch_loop import run_collector
from queueledger.kube.cache import ClusterCache
from queueledger.kube.leader_election import Election
from queueledger.projector.embedded_log import DirectLog
from queueledger.supervision import Supervisor, first_of, wait_at_most

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5


async def record_for_earlier_version(
    cache: ClusterCache, log: DirectLog, election: Election, collecting: asyncio.Lock
) -> None:
    """Returns once there is no need. It holds `collecting` while it records."""
    assert log.prepared
    while not (election.is_led_by_other_version and await log.awaits_migration()):
        if log.prepared.is_set():
            return
        await wait_at_most(log.prepared, _POLL_SECONDS)

    async def handover() -> None:
        while election.is_led_by_other_version:
            await asyncio.sleep(_POLL_SECONDS)

    record = partial(run_collector, cache.cluster, log, cache.settings)
    # A supervisor of its own, since the earlier version goes only once this process is ready.
    supervisor = Supervisor(exit_on_fatal=False)
    async with collecting:
        logger.info("recording during the migration, which has locked out the leading collector")
        await first_of(handover(), supervisor.keep("collector", record))
