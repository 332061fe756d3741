"""Taking the ledger back to a cut of long ago, without reading the pods that have run since.

A query stops at the cut's watermark. Objects that ended well before it were complete by then, and
those that were created well after it hold nothing before it. So only the objects in between are
folded again, and the later ones keep their holdings. A later import reaches back before the
watermark, so each of its rows has to be withdrawn.
"""

from collections.abc import AsyncIterator
from dataclasses import replace
from itertools import batched

from queueledger.audit.rollback import PartitionRollback
from queueledger.domain.accounting.dependants import Before, Dependants
from queueledger.domain.accounting.facts import GpuActivityFact
from queueledger.domain.accounting.fold import PartitionWatermark
from queueledger.domain.accounting.records import Record, RecordKey, decode_record
from queueledger.domain.instants import HOUR, Instant
from queueledger.projector.folding import derive_holdings
from queueledger.store.database import Driver
from queueledger.store.events import Cut, load_control_events
from queueledger.store.finished_records import all_records
from queueledger.store.partition_tables import PartitionTables
from queueledger.store.past_tables import PastTables
from queueledger.store.record_blocks import PACKED_KINDS
from queueledger.store.snapshot_rows import activity_within

MARGIN_SECONDS = HOUR // 2
"""More than clocks may differ, and than a stalled watch can reach behind the watermark."""
_RECORDS_AT_ONCE = 2000


async def roll_back_around(past: PastTables, cut: Cut, instant: Instant) -> None:
    """`instant` is when the cut's last events were recorded."""
    async with past.as_overlay():
        parts: list[PartitionRollback] = []
        marks: list[PartitionWatermark] = []
        for partition, sequence in cut.items():
            controls = await load_control_events(past.driver, partition)  # Those of the past.
            store = PartitionTables(past.driver, partition)
            parts.append(part := PartitionRollback(past, store, sequence, controls))
            await part.restore_watermarks()
            marks += (await part.store.load_watermarks()).values()
        # A cluster without a heartbeat answers no query yet, so it holds nothing back.
        reached = [instant, *(mark.through for mark in marks if mark.through and not mark.retired)]
        start = min(reached) - MARGIN_SECONDS
        end = max(*reached, *(mark.through or 0 for mark in marks), 0) + MARGIN_SECONDS
        past.hide_unsettled(start, end)
        for part in parts:
            part.store = replace(part.store, created_by=end)
            for keys in batched(await _unsettled(part, start, end), _RECORDS_AT_ONCE, strict=False):
                await _refold(part, await part.withdraw(keys), cut)
            await part.copy_dependants()
        async for overlaid, holders in past.written_records(end):
            await derive_holdings(overlaid, holders)


async def _unsettled(part: PartitionRollback, start: Instant, end: Instant) -> list[RecordKey]:
    """The records to fold again, oldest first. Those that have nothing to fold are withdrawn."""
    found: list[tuple[Instant, RecordKey]] = []
    batches = _candidates(part.past.driver, part.store.partition, start, end)
    while True:
        async with part.past.present():
            if (batch := await anext(batches, None)) is None:
                return list(dict.fromkeys(key for _, key in sorted(found)))
        later = []
        for record in map(decode_record, batch):
            if record.created > end:
                later += [] if record.kind in PACKED_KINDS else [record.key]
            elif _may_differ(record, start):
                found.append((record.created, record.key))
                # An archive, a use of a claim or a reservation comes back with its object.
                if "#" in record.uid:
                    found.append((record.created, (record.cluster, record.uid.partition("#")[0])))
        await part.withdraw(later)


async def _candidates(
    driver: Driver, partition: int, start: Instant, end: Instant
) -> AsyncIterator[list[bytes]]:
    """GPU activity is never removed, so it is found by its time. Any hour can be filled in late."""
    omitted = [GpuActivityFact.kind]
    async for batch in all_records(driver, partition, start, omitted=omitted, created_by=end):
        yield batch
    async for batch in activity_within(driver, partition, 0, end):
        yield batch


def _may_differ(record: Record, start: Instant) -> bool:
    """A holder's holdings can change without an event of its own."""
    is_holder = bool(record.levels or record.supplies)
    return record.kind in PACKED_KINDS or is_holder or record.seen >= start


async def _refold(part: PartitionRollback, present: list[Record], cut: Cut) -> None:
    async with part.past.present():
        steps = await part.steps_of(present, cut)
        fold = await part.fold_to_cut(present, steps)
        news = Dependants()
        for record in present:
            if record.kind not in PACKED_KINDS and _is_news(fold.records.get(record.key), record):
                news.changed(record, Before.of(record)._replace(is_new=True))
        dependants = await part.store.keys_selected(news.selections())
    await part.withdraw(fold.changed)
    await part.store.save_records(fold.changed.values())
    await part.past.add_dependants(dependants)


def _is_news(then: Record | None, now: Record) -> bool:
    """Whether it can have changed holders that had long ended, as a Node's first class does."""
    return then is None or bool(now.node_classes and not then.node_classes)
