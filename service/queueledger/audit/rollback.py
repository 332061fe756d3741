"""Taking the ledger back to a cut, at a cost that grows only with what has happened since.

A record depends on its own object's events alone, and holdings on records alone. So the objects
that later events touched are folded again up to the cut, and they and their dependants are
derived again. The results go to temporary tables, which views then lay over the real ones.
"""

from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from functools import partial

import msgspec

from queueledger.audit.object_replay import event_of, observations, steps_for
from queueledger.domain.accounting.attribution import Attribution, context_needed
from queueledger.domain.accounting.control_events import ControlEvent
from queueledger.domain.accounting.events import HeartbeatEvent, subject_of
from queueledger.domain.accounting.fold import Fold, PartitionWatermark
from queueledger.domain.accounting.records import (
    ARCHIVE,
    Record,
    RecordKey,
    decode_record,
    encode_record,
)
from queueledger.domain.errors import FatalError
from queueledger.projector.batches import dependants_of
from queueledger.store import records, tables
from queueledger.store.database import Driver
from queueledger.store.events import (
    PAGE_EVENTS,
    Cut,
    events_about,
    load_control_events,
    page_after,
    pages,
)
from queueledger.store.holdings import HoldingChanges
from queueledger.store.records import columns_of

_KEYS = "unnest($1::text[], $2::text[]) AS given (cluster, uid)"

# The filter stands outside the union, where it lets the planner use each table's indexes.
_OVERLAY = """
ALTER TABLE pg_temp.{table} RENAME TO past_{table};
ANALYZE past_{table};
CREATE TEMP VIEW {table} AS SELECT {columns} FROM (
    SELECT *, true AS is_past FROM past_{table} UNION ALL SELECT *, false FROM {schema}.{table}
) AS either WHERE is_past OR NOT {is_undone}
"""
_IS_UNDONE = {
    tables.records: "EXISTS (SELECT FROM undone WHERE uid = either.uid"
    " AND cluster = either.cluster)",
    tables.holdings: "EXISTS (SELECT FROM undone JOIN pg_temp.accounts USING (cluster)"
    " WHERE uid = either.holder AND id = either.account)",
    # Rollups are only ever summed, so the past's are differences.
    tables.rollups: "false",
}


class Undoing:
    """`driver` must have empty temporary tables under the names of the derived ones."""

    def __init__(self, driver: Driver, schema: str) -> None:
        self._driver = driver
        self._schema = schema

    async def back_to(self, cut: Cut, now: Cut) -> None:
        await self._driver.execute(
            'CREATE TEMP TABLE undone (uid text COLLATE "C", cluster text COLLATE "C",'
            " PRIMARY KEY (uid, cluster));"
            "CREATE TEMP TABLE dependants (LIKE undone INCLUDING ALL)"
        )
        for partition, sequence in cut.items():
            async with self._present():
                landmarks = await load_control_events(self._driver, partition)
            await self._restore_marks(partition, sequence, landmarks)
            async for keys in self._touched(partition, sequence, now[partition], landmarks):
                await self._refold(partition, sequence, await self._withdraw(keys), landmarks)
            while keys := await self._take_dependants():
                await records.save_records(self._driver, partition, await self._withdraw(keys))
        await self._derive()
        await self._driver.execute("ANALYZE undone")
        for table, is_undone in _IS_UNDONE.items():
            names = {"table": table.name, "columns": ", ".join(table.c.keys())}
            await self._driver.execute(
                _OVERLAY.format(**names, schema=self._schema, is_undone=is_undone)
            )

    @asynccontextmanager
    async def _present(self) -> AsyncIterator[None]:
        """Let names stand for the real tables. Nothing may be written meanwhile."""
        choose = "SELECT set_config('search_path', $1, true)"
        await self._driver.execute(choose, f"{self._schema}, pg_temp")
        yield
        await self._driver.execute(choose, f"pg_temp, {self._schema}")

    async def _touched(
        self, partition: int, after: int, through: int, landmarks: Mapping[int, ControlEvent]
    ) -> AsyncIterator[set[RecordKey]]:
        for sequence, landmark in landmarks.items():
            if sequence > after and landmark.ended:
                yield {(landmark.cluster, uid) for uid in landmark.ended}
        while after < through:
            async with self._present():
                page = await page_after(self._driver, partition, after, through)
            yield {(event.source, event.data.uid) for _, event in observations(page)}
            after = page[-1].sequence if page else through

    async def _withdraw(self, keys: Collection[RecordKey]) -> list[Record]:
        """Hide the records and their holdings; return those that were not hidden yet."""
        if not keys:
            return []
        new = await self._driver.fetch(
            f"INSERT INTO undone (cluster, uid) SELECT * FROM {_KEYS}"
            " ON CONFLICT DO NOTHING RETURNING cluster, uid",
            *columns_of(keys),
        )
        async with self._present():
            found = await records.load_records(self._driver, [(row[0], row[1]) for row in new])
        difference = HoldingChanges()
        for record in found:
            difference.replace(record, [])
        await difference.save(self._driver)
        return found

    async def _refold(
        self, partition: int, cut: int, present: list[Record], landmarks: Mapping[int, ControlEvent]
    ) -> None:
        """Save the records as they were at the cut, and note who depended on their changes."""
        if not present:
            return
        subjects = {r.key: subject_of(r) for r in present}
        async with self._present():
            rows = await events_about(self._driver, set(subjects.values()))
            own = [
                (row, event)
                for row, event in observations(rows)
                if subjects.get((event.source, event.data.uid)) == row.subject
            ]
            steps = await steps_for(self._driver, partition, own, landmarks)
            before = Fold((), {})
            for step in (step for step in steps if step.sequence <= cut):
                step.apply(before)
            past = [before.records[key] for key in subjects if key in before.records]
            since = Fold((decode_record(encode_record(record)) for record in past), before.marks)
            for step in (step for step in steps if step.sequence > cut):
                step.apply(since)
            dependants = await dependants_of(self._driver, partition, since)
        for record in present:
            if since.records.get(record.key) != record:
                raise FatalError(
                    f"the record of {subjects[record.key]} does not follow from its events; "
                    "run `queueledger audit verify`"
                )
        # Archives, uses of claims and reservations change with their objects.
        others = since.changed.keys() - subjects.keys()
        await self._withdraw(others)
        uses = [r for key, r in before.changed.items() if key in others and r.kind != ARCHIVE]
        await records.save_records(self._driver, partition, [*past, *uses])
        if dependants:
            await self._driver.execute(
                f"INSERT INTO dependants (cluster, uid) SELECT * FROM {_KEYS}"
                " ON CONFLICT DO NOTHING",
                *columns_of(dependants),
            )

    async def _take_dependants(self) -> set[RecordKey]:
        rows = await self._driver.fetch(
            "DELETE FROM dependants WHERE (uid, cluster) IN"
            f" (SELECT uid, cluster FROM dependants LIMIT {PAGE_EVENTS}) RETURNING cluster, uid"
        )
        return {(row[0], row[1]) for row in rows}

    async def _derive(self) -> None:
        """Give every restored record its holdings."""
        after = "", ""
        while rows := await self._driver.fetch(
            "SELECT uid, cluster, partition, record FROM pg_temp.records"
            f" WHERE (uid, cluster) > ($1, $2) ORDER BY uid, cluster LIMIT {PAGE_EVENTS}",
            *after,
        ):
            after = rows[-1][0], rows[-1][1]
            partitions: dict[int, list[Record]] = {}
            for _, _, partition, record in rows:
                partitions.setdefault(partition, []).append(decode_record(record))
            for partition, holders in partitions.items():
                attribution = Attribution(await self._context(partition, holders))
                difference = HoldingChanges()
                changed = [h for h in holders if difference.replace(h, attribution.holdings_of(h))]
                await difference.save(self._driver)
                await records.save_records(self._driver, partition, changed)

    async def _context(self, partition: int, holders: list[Record]) -> list[Record]:
        load = partial(records.load_selected, self._driver, partition, context_needed(holders))
        async with self._present():
            context = {r.key: r for r in await load()}
        if context:
            undone = f"SELECT cluster, uid FROM {_KEYS} JOIN undone USING (cluster, uid)"
            for cluster, uid in await self._driver.fetch(undone, *columns_of(context)):
                del context[cluster, uid]
        context |= {r.key: r for r in await load()}
        return list(context.values())

    async def _restore_marks(
        self, partition: int, cut: int, landmarks: Mapping[int, ControlEvent]
    ) -> None:
        last: dict[str, tuple[int, PartitionWatermark]] = {}
        gaps = []
        for sequence, landmark in landmarks.items():
            if sequence <= cut:
                gaps += [(landmark.cluster, gap) for gap in landmark.gaps]
                if landmark.mark:
                    last[landmark.cluster] = sequence, msgspec.structs.replace(landmark.mark)
        await records.save_gaps(self._driver, gaps)
        for cluster, (sequence, mark) in last.items():
            if mark.first is not None:
                await self._advance(partition, cluster, mark, sequence, cut)
            await records.save_mark(self._driver, partition, cluster, mark)

    async def _advance(
        self, partition: int, cluster: str, mark: PartitionWatermark, after: int, at: int
    ) -> None:
        """Between landmarks, each heartbeat sets the mark. Search backward for the last."""
        length = 256
        while at > after:
            start, beat = max(at - length, after), None
            async for page in pages(self._driver, partition, start, at):
                for event in (event_of(row) for row in page if row.subject is None):
                    if type(event) is HeartbeatEvent and event.source == cluster:
                        beat = event.data
            if beat:
                mark.through, mark.retired = beat.through, beat.retired
                return
            at, length = start, length * 4
