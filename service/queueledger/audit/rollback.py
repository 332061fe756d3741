"""Taking the ledger back to a cut, at a cost that grows only with what has happened since.

A record depends on its own object's events alone, and holdings on records alone. So the objects
that later events touched are folded again up to the cut, and they and their dependants are
derived again. The results go to temporary tables, which views then lay over the real ones.
"""

from collections.abc import AsyncIterator, Collection, Iterable, Mapping
from dataclasses import dataclass

import msgspec

from queueledger.domain.accounting.control_events import ControlEvent
from queueledger.domain.accounting.events import Heartbeat, HeartbeatEvent, subject_of
from queueledger.domain.accounting.fold import Fold, PartitionWatermark
from queueledger.domain.accounting.records import (
    ARCHIVE,
    Record,
    RecordKey,
)
from queueledger.domain.errors import FatalError
from queueledger.projector.folding import dependants_of, derive_holdings
from queueledger.projector.object_replay import Step, event_of, fold_steps, observations, steps_for
from queueledger.store.events import (
    Cut,
    load_control_events,
    page_after,
    pages,
)
from queueledger.store.holdings import HoldingChanges
from queueledger.store.opening_records import records_about
from queueledger.store.partition_tables import PartitionTables
from queueledger.store.past_tables import PastTables
from queueledger.store.subject_events import Selection, selected_events


async def roll_back(past: PastTables, cut: Cut, now: Cut) -> None:
    async with past.as_overlay():
        for partition, sequence in cut.items():
            async with past.present():
                controls = await load_control_events(past.driver, partition)
            store = PartitionTables(past.driver, partition)
            await PartitionRollback(past, store, sequence, controls).run(now[partition])
        async for store, holders in past.written_records():
            await derive_holdings(store, holders)


@dataclass
class PartitionRollback:
    """Writes one partition's watermarks, gaps and records as of `cut`, but no holdings."""

    past: PastTables
    store: PartitionTables
    cut: int
    control_events: Mapping[int, ControlEvent]
    """Only `run` needs those after the cut."""

    async def run(self, end: int) -> None:
        await self.restore_watermarks()
        async for keys in self._changed_since_cut(end):
            await self._refold(await self.withdraw(keys))
        await self.copy_dependants()

    async def copy_dependants(self) -> None:
        while dependants := await self.past.take_dependants():
            await self.store.save_records(await self.withdraw(dependants))

    async def _changed_since_cut(self, end: int) -> AsyncIterator[set[RecordKey]]:
        after = self.cut
        for sequence, control in self.control_events.items():
            if sequence > after and control.ended:
                yield {(control.cluster, uid) for uid in control.ended}
        while after < end:
            async with self.past.present():
                page = await page_after(self.past.driver, self.store.partition, after, end)
            yield {(event.source, event.data.uid) for _, event in observations(page)}
            after = page[-1].sequence if page else end

    async def withdraw(self, keys: Collection[RecordKey]) -> list[Record]:
        """Hide the records and their holdings; return those that were not hidden yet."""
        if not (new := await self.past.hide(keys)):
            return []
        async with self.past.present():
            found = await self.store.load_records(new)
        changes = HoldingChanges()
        for record in found:
            changes.replace(record, [])
        await self.store.save_holdings(changes)
        return found

    async def _refold(self, present: list[Record]) -> None:
        """Save the records as they were at the cut, and note who depended on their changes."""
        if not present:
            return
        subjects = {record.key: subject_of(record) for record in present}
        async with self.past.present():
            steps = await self.steps_of(present)
            before = await self.fold_to_cut(present, steps)
            since = fold_steps((step for step in steps if step.sequence > self.cut), before)
            dependants = await dependants_of(self.store, since)
        for record in present:
            if since.records.get(record.key) != record:
                raise FatalError(
                    f'the record of "{subjects[record.key]}" does not follow from its events; '
                    "run `queueledger audit verify`"
                )
        # Archives, uses of claims and reservations change with their objects.
        others = since.changed.keys() - subjects.keys()
        then = await self._carried(await self.withdraw(others)) | before.changed
        past = [before.records[key] for key in subjects if key in before.records]
        uses = [r for key, r in then.items() if key in others and r.kind != ARCHIVE]
        await self.store.save_records([*past, *uses])
        await self.past.add_dependants(dependants)

    async def steps_of(self, records: list[Record], through: Cut | None = None) -> list[Step]:
        """Within `past.present()`."""
        driver, subjects = self.past.driver, {r.key: subject_of(r) for r in records}
        selection = Selection.of(set(subjects.values()))
        own = [
            (row, event)
            async for page in selected_events(driver, selection, through=through)
            for row, event in observations(page)
            if subjects.get((event.source, event.data.uid)) == row.subject
        ]
        return await steps_for(driver, self.store.partition, own, self.control_events, subjects)

    async def fold_to_cut(self, records: list[Record], steps: Iterable[Step]) -> Fold:
        """Objects that are older than the log go on from their records at its start."""
        carried = await self._carried(records)
        own = (record for record in carried.values() if record.kind == record.fact.kind)
        fold = fold_steps((step for step in steps if step.sequence <= self.cut), Fold(own, {}))
        fold.changed = carried | fold.changed
        return fold

    async def _carried(self, records: list[Record]) -> dict[RecordKey, Record]:
        found = await records_about(self.past.driver, set(map(subject_of, records)))
        return {record.key: found[record.key] for record in records if record.key in found}

    async def restore_watermarks(self) -> None:
        last: dict[str, tuple[int, PartitionWatermark]] = {}
        gaps = []
        for sequence, control in self.control_events.items():
            if sequence <= self.cut:
                gaps += [(control.cluster, gap) for gap in control.gaps]
                if control.mark:
                    last[control.cluster] = sequence, msgspec.structs.replace(control.mark)
        await self.store.save_gaps(gaps)
        for cluster, (sequence, watermark) in last.items():
            # Between control events, each heartbeat sets the watermark.
            if watermark.first is not None and (beat := await self._last_beat(cluster, sequence)):
                watermark.through, watermark.retired = beat.through, beat.retired
            await self.store.save_watermark(cluster, watermark)

    async def _last_beat(self, cluster: str, after: int) -> Heartbeat | None:
        """The cluster's last heartbeat in (`after`, cut], searched for from the end."""
        end, length, beat = self.cut, 256, None
        while end > after and beat is None:
            start = max(end - length, after)
            async for page in pages(self.past.driver, self.store.partition, start, end):
                for event in (event_of(row) for row in page if row.subject is None):
                    if type(event) is HeartbeatEvent and event.source == cluster:
                        beat = event.data
            end, length = start, length * 4
        return beat
