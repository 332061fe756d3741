"""Old months of a retired cluster, for retention to expire while the faults go on.

A month is closed now, but as if years ago. So its expiry takes the live log up to this moment
out of Kafka and the database, while the pods of the run go on from its snapshot.
"""

import asyncio

from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_fixed

from queueledger.billing.close_publisher import close_month
from queueledger.billing.statements import closes
from queueledger.domain.accounting.events import Heartbeat
from queueledger.domain.errors import QueueledgerError
from queueledger.domain.instants import DAY, HOUR, zone_named
from queueledger.domain.periods import month_window
from queueledger.eventlog.kafka_writer import KafkaLog
from queueledger.eventlog.topic import Topic
from queueledger.signing.key_stores import FolderKeyStore
from queueledger.store.database import DATABASE_ERRORS, Database
from queueledger.store.expiry import current_expiry
from tests.compaction.expiring import closing_at
from tests.support.money import card, rate
from tests.support.objects import GPU
from tests.support.story import PARTITIONS, Story

CLUSTER = "retired"
MONTHS = [f"{year}-{month:02}" for year in (2018, 2019) for month in range(1, 13)]
"""They end before the rows that the large queries read."""
_PODS = 10
_UTC = zone_named("UTC")


class OldMonths:
    def __init__(self, rig):
        self._rig = rig
        self._log = KafkaLog(Topic(rig.kafka.bootstrap, rig.site.settings.kafka_topic, PARTITIONS))

    async def record(self):
        story = Story(CLUSTER)
        card(story, "standard", rate(), time=1)
        for month in MONTHS:
            for number in range(_PODS):
                start = month_window(month, _UTC)[0] + number * DAY
                name, over = f"pod-{month}-{number}", {"phase": "Succeeded", "removed": True}
                story.pod(start, f"old-{number}", name, scheduled_at=start, user="alice")
                story.pod(start + HOUR, f"old-{number}", name, finished_at=start + HOUR, **over)
        end = month_window(MONTHS[-1], _UTC)[1]
        for partition in range(PARTITIONS):
            story.put(Heartbeat(end, retired=True), end, partition=partition)
        await self._log.append(story.take())

    async def close_next(self):
        """Returns the month. It tries again while other faults are in the way."""
        retrying = AsyncRetrying(
            retry=retry_if_exception_type((QueueledgerError, *DATABASE_ERRORS)),
            wait=wait_fixed(2),
            stop=stop_after_delay(300),
            reraise=True,
        )
        return await retrying(self._close_next)

    async def _close_next(self):
        keys = FolderKeyStore(self._rig.keys)
        async with asyncio.timeout(60), Database.open(self._rig.postgres.url) as database:
            async with database.snapshot() as connection:
                if (count := len(await closes(connection))) == len(MONTHS):
                    return None
            with closing_at(month_window(month := MONTHS[count], _UTC)[1]):
                await close_month(database, self._log, month, "UTC", "sam", keys=keys)
            return month

    async def progress(self):
        """The last month that is closed, and the last that has expired."""
        async with Database.open(self._rig.postgres.url) as own, own.snapshot() as connection:
            found, expiry = await closes(connection), await current_expiry(connection)
        return found[-1].month if found else None, expiry.month if expiry else None

    async def problems(self):
        window = {"from_": "2018-01-01", "to": "2020-01-01"}
        answer = await self._rig.api.get("usage", cluster=CLUSTER, **window)
        is_right = answer["total"]["usage"] == {GPU: str(len(MONTHS) * _PODS * HOUR)}
        return [] if is_right else [f"the old months add up to {answer['total']}"]
