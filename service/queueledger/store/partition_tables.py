"""One partition's rows, as the projector reads and writes them within a transaction."""

from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from queueledger.domain.accounting.control_events import ControlEvent, encode_control_event
from queueledger.domain.accounting.events import Entry, Gap, Listing
from queueledger.domain.accounting.fold import PartitionWatermark
from queueledger.domain.accounting.records import (
    Record,
    RecordKey,
    RecordSelector,
    decode_record,
    encode_record,
)
from queueledger.domain.errors import FatalError
from queueledger.domain.instants import FOREVER, Instant
from queueledger.store.completeness import stored_kind
from queueledger.store.database import Driver, columns_of
from queueledger.store.events import append
from queueledger.store.finished_records import unpack
from queueledger.store.holdings import HoldingChanges, save_holdings
from queueledger.store.notifications import announce
from queueledger.store.packed_records import packed_selected
from queueledger.store.partitions import Feed, PausedError, Position
from queueledger.store.record_loading import load_encoded
from queueledger.store.record_rows import RECORD_COLUMNS, Row, row_of, save_rows
from queueledger.store.tables import IS_LIVE
from queueledger.store.usage_checksums import save_checksums

# OFFSET 0 keeps each lookup a probe of the intended index, whatever the statistics say.
_SELECTED = """
SELECT found.*
FROM unnest($2::text[], $3::text[], $4::text[], $5::text[], $6::int8[])
    AS wanted (cluster, namespace, kind, link, since),
LATERAL (
    SELECT {columns} FROM records
    WHERE namespace = wanted.namespace AND kind = wanted.kind AND link = wanted.link
        AND until >= wanted.since AND cluster = wanted.cluster AND partition = $1
    UNION ALL
    SELECT {columns} FROM records
    WHERE wanted.link IS NULL AND namespace = wanted.namespace AND kind = wanted.kind
        AND until >= wanted.since AND cluster = wanted.cluster AND partition = $1
    UNION ALL
    SELECT {columns} FROM records
    WHERE wanted.namespace = '' AND wanted.kind = 'Pod' AND unclassed_node = wanted.link
        AND until >= wanted.since AND cluster = wanted.cluster AND partition = $1
    UNION ALL
    SELECT {columns} FROM records
    WHERE wanted.namespace = '' AND wanted.kind = 'Pod' AND wanted.link IS NULL
        AND unclassed_node IS NOT NULL
        AND until >= wanted.since AND cluster = wanted.cluster AND partition = $1
    OFFSET 0
) AS found
"""


@dataclass(frozen=True)
class PartitionTables:
    """The projector's `PartitionStore`, in PostgreSQL."""

    driver: Driver
    partition: int
    created_by: Instant = field(default=FOREVER, kw_only=True)
    """For a ledger of the past: a selection may leave out records that were created later."""

    async def lock(self, feed: Feed | None = None) -> Position:
        """The lock's holder is the partition's only writer, whatever Kafka's group has assigned."""
        [(fed_by, *position)] = await self.driver.fetch(
            "SELECT feed, next_offset, sequence, head FROM partitions"
            " WHERE partition = $1 FOR UPDATE",
            self.partition,
        )
        if fed_by == Feed.RESTORING and feed is not Feed.RESTORING:
            raise PausedError(
                "the log must be copied to Kafka first; unless that is under way, "
                "run `queueledger rebuild --topic`"
            )
        if fed_by == Feed.KAFKA and feed is Feed.DIRECT:
            raise FatalError("this ledger is fed from Kafka; set QUEUELEDGER_KAFKA_BOOTSTRAP")
        return Position(*position)

    async def append_events(
        self, position: Position, entries: Sequence[Entry], subjects: Sequence[str | None]
    ) -> Position:
        reached = await append(self.driver, self.partition, position, entries, subjects)
        await self.driver.execute(
            "UPDATE partitions SET next_offset = $2, sequence = $3, head = $4 WHERE partition = $1",
            *(self.partition, *reached),
        )
        return reached

    async def load_records(self, keys: Collection[RecordKey]) -> list[Record]:
        return list(map(decode_record, (await load_encoded(self.driver, keys)).encoded.values()))

    async def load_within(
        self, keys: Collection[RecordKey], max_bytes: int
    ) -> tuple[list[Record], int, list[RecordKey]]:
        encoded, size, rest = await load_encoded(self.driver, keys, max_bytes)
        return list(map(decode_record, encoded.values())), size, rest

    async def load_selected(self, selectors: Sequence[RecordSelector]) -> list[Record]:
        found = [decode_record(row[0]) for row in await self._select("record", selectors)]
        async for records in packed_selected(
            self.driver, self.partition, selectors, self.created_by
        ):
            found += (decode_record(encoded) for _, encoded in records)
        return found

    async def keys_selected(self, selectors: Sequence[RecordSelector]) -> set[RecordKey]:
        found = {(cluster, uid) for cluster, uid in await self._select("cluster, uid", selectors)}
        async for records in packed_selected(
            self.driver, self.partition, selectors, self.created_by
        ):
            found.update(outline.key for outline, _ in records)
        return found

    async def _select(self, columns: str, selectors: Sequence[RecordSelector]) -> list[Any]:
        if not selectors:
            return []
        query = _SELECTED.format(columns=columns)
        return await self.driver.fetch(query, self.partition, *columns_of(selectors))

    async def keys_missing(self, cluster: str, listing: Listing) -> set[RecordKey]:
        rows = await self.driver.fetch(
            f"SELECT uid FROM records WHERE {IS_LIVE} AND kind = $1 AND cluster = $2"
            " AND partition = $3 AND uid || '' > $4 AND uid || '' <= coalesce($5, uid)",
            *(listing.kind, cluster, self.partition, listing.after, listing.through),
        )
        return {(cluster, uid) for uid in {row[0] for row in rows}.difference(listing.alive)}

    async def save_records(self, records: Iterable[Record], new: Container[RecordKey] = ()) -> None:
        """Those known to be `new` go by COPY, which costs less."""
        added: list[Row] = []
        others: list[Row] = []
        for record in records:
            row = row_of(self.partition, record, encode_record(record))
            (added if record.key in new else others).append(row)
        if added:
            await self.driver.copy_records_to_table(
                "records", records=added, columns=RECORD_COLUMNS
            )
        if others:
            await unpack(self.driver, await save_rows(self.driver, others))

    async def save_holdings(self, changes: HoldingChanges) -> None:
        await save_holdings(self.driver, changes)
        await save_checksums(self.driver, self.partition, changes)

    async def load_watermarks(self) -> dict[str, PartitionWatermark]:
        query = "SELECT cluster, epoch, first, through, retired FROM marks WHERE partition = $1"
        rows = await self.driver.fetch(query, self.partition)
        return {cluster: PartitionWatermark(*values) for cluster, *values in rows}

    async def save_watermark(self, cluster: str, new: PartitionWatermark) -> None:
        await self.driver.execute(
            "INSERT INTO marks (partition, cluster, epoch, first, through, retired)"
            " VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT (partition, cluster) DO UPDATE SET"
            " epoch = $3, first = $4, through = $5, retired = $6",
            *(self.partition, cluster, new.epoch, new.first, new.through, new.retired),
        )

    async def save_gaps(self, gaps: Sequence[tuple[str, Gap]]) -> None:
        if gaps:
            await self.driver.executemany(
                "INSERT INTO gaps (cluster, kind, start_at, end_at) VALUES ($1, $2, $3, $4)"
                " ON CONFLICT DO NOTHING",
                [(cluster, stored_kind(gap), gap.start, gap.end) for cluster, gap in gaps],
            )

    async def save_control_events(self, events: Mapping[int, ControlEvent]) -> None:
        if events:
            await self.driver.executemany(
                "INSERT INTO landmarks (partition, sequence, landmark) VALUES ($1, $2, $3)",
                [(self.partition, at, encode_control_event(each)) for at, each in events.items()],
            )

    async def save_quarantined(self, causes: Mapping[int, str]) -> None:
        """A cause may quote a bad payload, so it is shortened and its NULs are escaped."""
        if causes:
            await self.driver.executemany(
                "INSERT INTO quarantine (partition, sequence, cause) VALUES ($1, $2, $3)",
                [(self.partition, at, c[:2000].replace("\0", "\\0")) for at, c in causes.items()],
            )

    async def announce(self, namespaces: Collection[tuple[str, str]]) -> None:
        await announce(self.driver, [each for each in namespaces if each[1]])
