"""One round of compaction. Each step is a short transaction, so it can be stopped at any point."""

import time

from queueledger.audit.chain_check import ProgressCallback, no_progress
from queueledger.store.database import Database, Driver
from queueledger.store.disk_space import shrink, vacuum
from queueledger.store.event_packing import first_row, pack_events
from queueledger.store.events import cut_of, positions
from queueledger.store.finished_records import REST_SECONDS, pack_finished

_MANY_ROWS = 200_000
"""After a backlog of so many, as after an upgrade, the tables are far larger than they need be."""


async def compact(
    database: Database, holder: Driver, *, whole: bool, progress: ProgressCallback = no_progress
) -> None:
    """`holder` has the compaction lock. With `whole`, nothing waits to fill a block."""
    events = await _pack_events(database, holder, whole, progress)
    before, records = int(time.time()) + (1 if whole else -REST_SECONDS), 0
    while count := await pack_finished(database, before):
        progress("packing records", records := records + count, 0)
    if whole or max(events, records) > _MANY_ROWS:
        progress("freeing space", 0, 0)
        for table in ("events", "records"):
            await shrink(holder, table)
    if whole:
        for table in ("event_blocks", "record_blocks", "holdings", "rollups"):
            await vacuum(holder, table)


async def _pack_events(
    database: Database, holder: Driver, whole: bool, progress: ProgressCallback
) -> int:
    """Returns how many events lay between the oldest row and the log's end."""
    ends = cut_of(await positions(holder))
    starts = {at: await first_row(holder, at) or end for at, end in ends.items()}
    done, total = 0, sum(ends.values()) - sum(starts.values())
    for partition, end in ends.items():
        async for reached in pack_events(database, partition, end, whole=whole):
            progress("packing events", done + reached - starts[partition], total)
        done += end - starts[partition]
    return total
