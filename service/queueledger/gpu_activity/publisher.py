"""Putting hourly sums on the log."""

import time

from queueledger.domain.accounting.events import Message, route, write_event
from queueledger.domain.accounting.records import decode_record
from queueledger.domain.activity.hourly_sums import HourlySums
from queueledger.domain.activity.shards import SHARDS
from queueledger.domain.errors import InputError
from queueledger.domain.instants import moment_of
from queueledger.eventlog.interface import MAX_EVENT_BYTES, Log
from queueledger.store.activity_queries import activity_records
from queueledger.store.database import Database
from queueledger.supervision import in_thread


async def publish(database: Database, log: Log, cluster: str, sums: HourlySums) -> None:
    """Write the shards that the ledger lacks, or has with fewer samples."""
    if not (observations := await in_thread(sums.observations)):
        return
    async with database.snapshot() as connection:
        versions = {
            record.key: record.version
            async for batch in activity_records(connection, sums.start, sums.end, range(SHARDS))
            for record in map(decode_record, batch)
        }
    now, messages = moment_of(int(time.time())), []
    for seen in observations:
        if int(seen.resource_version) > versions.get((cluster, seen.uid), 0):
            event_id = f"{seen.uid}-{seen.resource_version}"
            payload = write_event(seen, id=event_id, cluster=cluster, time=now)
            messages.append(Message(*route(cluster, "", log.partitions), payload))
    if fitting := [each for each in messages if len(each.payload) <= MAX_EVENT_BYTES]:
        await log.append(fitting)
    if len(fitting) < len(messages):
        raise InputError(f"some of its sums exceed {MAX_EVENT_BYTES:,} bytes")
