"""Temporary tables and views that take the real tables' names, to hold an earlier ledger.

They exist on one connection, in a transaction that is never committed.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Self

from queueledger.domain.accounting.facts import GpuActivityFact
from queueledger.domain.accounting.records import Record, RecordKey, RecordSelector, decode_record
from queueledger.domain.activity.shards import name_prefix
from queueledger.domain.instants import FOREVER, Instant
from queueledger.store import tables
from queueledger.store.database import Driver, columns_of, scans
from queueledger.store.digest import DIGESTED
from queueledger.store.events import PAGE_EVENTS, Cut, events_at
from queueledger.store.expiry import log_start
from queueledger.store.packed_records import blocks_holding
from queueledger.store.partition_tables import PartitionTables
from queueledger.store.record_blocks import BLOCK_COLUMNS, PACKED_KINDS, decode_block, encode_blocks

_KEYS = "unnest($1::text[], $2::text[]) AS given (cluster, uid)"

# The filter stands outside the union, where it lets the planner use each table's indexes.
_OVERLAY = """
ALTER TABLE pg_temp.{table} RENAME TO past_{table};
ANALYZE past_{table};
CREATE TEMP VIEW {table} AS SELECT {columns} FROM (
    SELECT *, true AS is_past FROM past_{table} UNION ALL SELECT *, false FROM {schema}.{table}
) AS either WHERE is_past OR NOT ({is_undone})
"""
_IS_UNDONE = {
    tables.records: "EXISTS (SELECT FROM undone WHERE uid = either.uid"
    f" AND cluster = either.cluster) OR until >= {{settled}} AND kind IN {PACKED_KINDS}"
    f" OR kind = '{GpuActivityFact.kind}' AND link >= '{{later}}'",
    tables.record_blocks: "EXISTS (SELECT FROM undone_blocks WHERE id = either.id)"
    " OR last_seen >= {settled}",
    tables.holdings: "EXISTS (SELECT FROM undone JOIN pg_temp.accounts USING (cluster)"
    " WHERE uid = either.holder AND id = either.account)",
    # Rollups are only ever summed, so the past's are differences.
    tables.rollups: "false",
    tables.resource_sets: "false",
    tables.label_sets: "false",
    tables.usage_checksums: "false",
}


@dataclass
class PastTables:
    """Fill them either `from_empty` or `as_overlay`."""

    driver: Driver
    schema: str
    """Of the real tables; quoted."""
    _settled_before: Instant = FOREVER + 1
    _later_from: Instant = FOREVER

    @classmethod
    @asynccontextmanager
    async def at(cls, driver: Driver, cut: Cut) -> AsyncIterator[Self]:
        """Hide the events after the cut. On leaving, the connection is ready for queries."""
        past = cls(driver, await driver.fetchval("SELECT quote_ident(current_schema())"))
        await past._hide_events_after(cut)
        # As in any write: the tables are young, so their statistics mislead the planner.
        await driver.execute(scans("off"))
        yield past
        await driver.execute(scans("on"))
        await driver.execute("DISCARD PLANS")

    @asynccontextmanager
    async def from_empty(self) -> AsyncIterator[None]:
        """Every derived table starts empty."""
        await self._create_empty(("record_blocks", *DIGESTED))
        yield
        for table in _IS_UNDONE:
            await self.driver.execute(f"ANALYZE pg_temp.{table.name}")

    @asynccontextmanager
    async def as_overlay(self) -> AsyncIterator[None]:
        """On leaving, views join what was written with the real rows that were not hidden."""
        await self._create_empty(
            ("records", "record_blocks", "holdings", "rollups", "marks", "gaps")
        )
        await self.driver.execute(
            'CREATE TEMP TABLE undone (uid text COLLATE "C", cluster text COLLATE "C",'
            " PRIMARY KEY (uid, cluster));"
            "CREATE TEMP TABLE dependants (LIKE undone INCLUDING ALL);"
            "CREATE TEMP TABLE undone_blocks (id int8 PRIMARY KEY)"
        )
        yield
        ended_before = self._settled_before
        await self._replace_undone_blocks(ended_before)
        await self.driver.execute("ANALYZE undone, undone_blocks")
        limits = {"settled": ended_before, "later": name_prefix(self._later_from)}
        for table, is_undone in _IS_UNDONE.items():
            names = {"table": table.name, "columns": ", ".join(table.c.keys())}
            await self.driver.execute(
                _OVERLAY.format(**names, schema=self.schema, is_undone=is_undone.format(**limits))
            )

    @asynccontextmanager
    async def present(self) -> AsyncIterator[None]:
        """Within this, names stand for the real tables, so nothing may be written."""
        choose = "SELECT set_config('search_path', $1, true)"
        await self.driver.execute(choose, f"{self.schema}, pg_temp")
        yield
        await self.driver.execute(choose, f"pg_temp, {self.schema}")

    async def hide(self, keys: Collection[RecordKey]) -> list[RecordKey]:
        """Hide these real records and their holdings. Returns the keys that were not hidden yet."""
        hidden = await self._insert_keys("undone", keys)
        async with self.present():
            blocks = await blocks_holding(self.driver, hidden)
        await self.driver.execute(
            "INSERT INTO undone_blocks SELECT unnest($1::int8[]) ON CONFLICT DO NOTHING", blocks
        )
        return hidden

    def hide_unsettled(self, start: Instant, end: Instant) -> None:
        """Hide the real records of `PACKED_KINDS` that lasted until `start`, not their holdings.

        Also hide the GPU activity from `end` on.
        """
        self._settled_before, self._later_from = start, end

    async def hidden_among(self, keys: Collection[RecordKey]) -> set[RecordKey]:
        if not keys:
            return set()
        query = f"SELECT cluster, uid FROM {_KEYS} JOIN undone USING (cluster, uid)"
        return {
            (cluster, uid) for cluster, uid in await self.driver.fetch(query, *columns_of(keys))
        }

    async def _replace_undone_blocks(self, ended_before: Instant) -> None:
        """A view cannot hide part of a block, so the rest of it goes into a block of the past."""
        for (id,) in await self.driver.fetch(
            f"SELECT id FROM undone_blocks UNION SELECT id FROM {self.schema}.record_blocks"
            " WHERE last_seen >= $1 AND first_created < $1",
            ended_before,
        ):
            [(partition, data)] = await self.driver.fetch(
                f"SELECT partition, data FROM {self.schema}.record_blocks WHERE id = $1", id
            )
            records = decode_block(data)
            hidden = await self.hidden_among([outline.key for outline, _ in records])
            kept = [e for e in records if e[0].key not in hidden and e[0].until < ended_before]
            await self.driver.copy_records_to_table(
                "record_blocks",
                records=[(id, *row) for row in encode_blocks(partition, kept)],
                columns=["id", *BLOCK_COLUMNS],
            )

    async def add_dependants(self, keys: Collection[RecordKey]) -> None:
        await self._insert_keys("dependants", keys)

    async def take_dependants(self) -> list[RecordKey]:
        """Remove and return a page of them."""
        rows = await self.driver.fetch(
            "DELETE FROM dependants WHERE (uid, cluster) IN"
            f" (SELECT uid, cluster FROM dependants LIMIT {PAGE_EVENTS}) RETURNING cluster, uid"
        )
        return [(row[0], row[1]) for row in rows]

    async def written_records(
        self, created_by: Instant = FOREVER
    ) -> AsyncIterator[tuple[OverlaidPartition, list[Record]]]:
        """The overlay's own records, in batches that each belong to one partition."""
        after = "", ""
        while rows := await self.driver.fetch(
            "SELECT uid, cluster, partition, record FROM pg_temp.records"
            f" WHERE (uid, cluster) > ($1, $2) ORDER BY uid, cluster LIMIT {PAGE_EVENTS}",
            *after,
        ):
            after = rows[-1][0], rows[-1][1]
            batches = defaultdict(list)
            for _, _, partition, record in rows:
                batches[partition].append(decode_record(record))
            for partition, records in batches.items():
                yield (
                    OverlaidPartition(self.driver, partition, self, created_by=created_by),
                    records,
                )

    async def _insert_keys(self, table: str, keys: Collection[RecordKey]) -> list[RecordKey]:
        if not keys:
            return []
        rows = await self.driver.fetch(
            f"INSERT INTO {table} (cluster, uid) SELECT * FROM {_KEYS}"
            " ON CONFLICT DO NOTHING RETURNING cluster, uid",
            *columns_of(keys),
        )
        return [(row[0], row[1]) for row in rows]

    async def _hide_events_after(self, cut: Cut) -> None:
        driver, ends = self.driver, [cut[partition] for partition in sorted(cut)]
        await driver.execute(f"CREATE TEMP TABLE partitions AS TABLE {self.schema}.partitions")
        starts = await log_start(driver)
        for partition, sequence in cut.items():
            first = starts[partition].next_offset, starts[partition].head
            last = await events_at(driver, partition, [sequence])
            await driver.execute(
                "UPDATE pg_temp.partitions SET sequence = $2, next_offset = $3, head = $4"
                " WHERE partition = $1 AND sequence <> $2",
                *(partition, sequence),
                *((last[0].offset + 1, last[0].chain) if last else first),
            )
        for table in ("quarantine", "landmarks"):
            await driver.execute(
                f"CREATE TEMP VIEW {table} AS SELECT * FROM {self.schema}.{table}"
                f" WHERE sequence <= (ARRAY{ends}::int8[])[partition + 1]"
            )

    async def _create_empty(self, names: Collection[str]) -> None:
        """Also copies the accounts, so that their ids stay the same. New sets get new ids."""
        for table in (*names, "usage_checksums", *tables.SETS, "accounts"):
            await self.driver.execute(
                f"DROP VIEW IF EXISTS pg_temp.{table};"
                f"CREATE TEMP TABLE {table} (LIKE {self.schema}.{table} INCLUDING ALL)"
            )
        for table in tables.SETS:
            await self.driver.execute(
                f"SELECT setval(pg_get_serial_sequence('pg_temp.{table}', 'id'), max(id))"
                f" FROM {self.schema}.{table}"
            )
        await self.driver.execute(
            f"INSERT INTO pg_temp.accounts TABLE {self.schema}.accounts;"
            "SELECT setval(pg_get_serial_sequence('pg_temp.accounts', 'id'), max(id))"
            " FROM pg_temp.accounts;"
            # A statement that this connection prepared earlier is still bound to the real tables.
            "ANALYZE pg_temp.accounts; DISCARD PLANS"
        )


@dataclass(frozen=True)
class OverlaidPartition(PartitionTables):
    """Selects from both the overlay and the real records that it does not hide."""

    past: PastTables

    async def load_selected(self, selectors: Sequence[RecordSelector]) -> list[Record]:
        async with self.past.present():
            real = await super().load_selected(selectors)
        found = {record.key: record for record in real if record.created <= self.created_by}
        for key in await self.past.hidden_among(found):
            del found[key]
        found |= {record.key: record for record in await super().load_selected(selectors)}
        return list(found.values())
