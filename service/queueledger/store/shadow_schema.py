"""A second set of tables in a schema of their own, and the switch that makes them live."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

import asyncpg

from queueledger.domain.accounting.events import subject_of
from queueledger.domain.accounting.hash_chain import GENESIS
from queueledger.domain.accounting.records import decode_record
from queueledger.domain.errors import IntegrityError, QueueledgerError
from queueledger.store.database import DATABASE_ERRORS, LONG_SECONDS, Database, Driver
from queueledger.store.digest import DIGESTED, reading_rows, rows_query
from queueledger.store.event_repairs import move_positions, set_offsets
from queueledger.store.events import events_at, pages, positions
from queueledger.store.expiry import log_start
from queueledger.store.packed_records import blocks_with, read_blocks
from queueledger.store.partitions import Position, pause_writers
from queueledger.store.rebuild_lock import sole_use
from queueledger.store.record_blocks import uid_key
from queueledger.store.record_digest import first_different_record
from queueledger.store.snapshot_rows import move_partition
from queueledger.store.subject_events import Selection, selected_events
from queueledger.store.tables import SETS, metadata

SCHEMA = "queueledger_rebuild"
DERIVED = ("accounts", "record_blocks", "opening_records", "usage_checksums", *SETS, *DIGESTED)
LOG = ("partitions", "events", "event_blocks", "opening", "opening_parts")

_DROP_SECONDS = 20
_LOCK_FAILURES = (
    asyncpg.QueryCanceledError,
    asyncpg.DeadlockDetectedError,
    asyncpg.LockNotAvailableError,
)

# The statements that give the tables which take these names the same owners and privileges.
_ACCESS = """
WITH tables AS (SELECT * FROM pg_class WHERE oid = ANY ($1::text[]::regclass[])),
granted (columns, name, acl) AS (
    SELECT '', oid::regclass::text, relacl FROM tables
    UNION ALL
    SELECT format('(%I)', attname), attrelid::regclass::text, attacl
    FROM tables JOIN pg_attribute ON attrelid = tables.oid AND NOT attisdropped
    UNION ALL
    SELECT '', 'SEQUENCE ' || objid::regclass, own.relacl
    FROM tables JOIN pg_depend ON refobjid = tables.oid AND classid = 'pg_class'::regclass
    JOIN pg_class AS own ON own.oid = objid AND own.relkind = 'S' AND deptype = 'i'
)
SELECT format('ALTER TABLE %s OWNER TO %s', oid::regclass, relowner::regrole) FROM tables
UNION ALL
SELECT format('GRANT %s %s ON %s TO %s %s', privilege_type, columns, name,
    CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,
    CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END)
FROM granted, aclexplode(acl)
"""


class DifferentRow(NamedTuple):
    text: str
    is_live: bool
    """Whether it is the live table that has the row, and the shadow table that lacks it."""
    last_event: tuple[int, int, int] | None
    """The partition, offset and sequence of the last event of the row's object."""


class TablesLockedError(QueueledgerError):
    """A reader held the live tables."""


@dataclass(frozen=True)
class ShadowSchema:
    live: Database
    live_schema: str
    """Quoted."""
    tables: Sequence[str]
    database: Database
    """Its search path finds the shadow version of `tables`, and the live version of the rest."""
    holder: Driver
    """The connection that holds the lock against other rebuilds."""

    @classmethod
    @asynccontextmanager
    async def open(cls, live: Database, tables: Sequence[str]) -> AsyncIterator[ShadowSchema]:
        drop = f"DROP SCHEMA IF EXISTS {SCHEMA} CASCADE"
        async with sole_use(live) as driver:
            schema = await driver.fetchval("SELECT quote_ident(current_schema())")
            await driver.execute(f"{drop}; CREATE SCHEMA {SCHEMA}")
            try:
                async with Database.open(live.url, schema=f"{SCHEMA}, {schema}") as database:
                    wanted = [metadata.tables[name] for name in tables]
                    async with database.engine.begin() as connection:
                        await connection.run_sync(metadata.create_all, wanted, checkfirst=False)
                    yield cls(live, schema, tables, database, driver)
            finally:
                # Without the lock, the schema may be another rebuild's. And the connection may
                # have gone silent: the next rebuild drops whatever is left.
                if not driver.is_closed():
                    with suppress(*DATABASE_ERRORS):
                        await asyncio.wait_for(driver.execute(drop), _DROP_SECONDS)

    @asynccontextmanager
    async def writers_paused(self) -> AsyncIterator[Driver]:
        """A transaction on the live tables, during which no event is projected. Readers go on."""
        async with self.live.writing() as driver:
            await pause_writers(driver)
            yield driver

    async def analyse(self) -> None:
        async with self.database.writing() as driver:
            await driver.execute(f"ANALYZE {', '.join(self.tables)}", timeout=LONG_SECONDS)

    async def create_partitions(self, start: Mapping[int, Position] | None = None) -> None:
        """As many as the live log has, with no events. By default before the first."""
        async with self.database.writing() as driver:
            await driver.execute(
                "INSERT INTO partitions (partition, feed, next_offset, sequence, head)"
                f" SELECT partition, feed, 0, 0, $1 FROM {self.live_schema}.partitions",
                GENESIS,
            )
            for partition, position in (start or {}).items():
                await move_partition(driver, partition, position)

    async def first_different_offset(self, partition: int) -> int | None:
        """Where the new event table stops agreeing with the live one."""
        async with self.database.writing() as new, self.live.writing() as old:
            # A head covers all that came before it, so the two never agree again.
            low = max([(await log_start(each))[partition].sequence for each in (new, old)]) + 1
            high, offset = (await positions(new))[partition].sequence, None
            while low <= high:
                [event] = await events_at(new, partition, [middle := (low + high) // 2])
                theirs = []
                with suppress(IntegrityError):
                    theirs = await events_at(old, partition, [middle])
                if [each.chain for each in theirs] == [event.chain]:
                    low = middle + 1
                else:
                    high, offset = middle - 1, event.offset
        return offset

    async def adopt_live_offsets(self) -> None:
        async with self.database.session() as new, self.live.session() as old:
            starts = await log_start(new), await log_start(old)
            for partition, end in (await positions(new)).items():
                after = max(start[partition].sequence for start in starts)
                async for page in pages(new, partition, after, end.sequence):
                    own = {each.sequence: each.offset for each in page}
                    # The archive may be there to replace a damaged block.
                    with suppress(IntegrityError):
                        async for live in pages(old, partition, min(own) - 1, max(own)):
                            if moved := {e.sequence: e.offset for e in live}.items() - own.items():
                                await set_offsets(new, partition, dict(moved))
            await move_positions(new)

    async def adopt_live_checksums(self, driver: Driver) -> None:
        """For tables that are known to give the same usage, so that no month counts as touched."""
        await driver.execute(
            f"DELETE FROM {SCHEMA}.usage_checksums;"
            f"INSERT INTO {SCHEMA}.usage_checksums TABLE {self.live_schema}.usage_checksums"
        )

    async def _lock_everything(self, driver: Driver) -> None:
        """Every table, so that no reader sees some of each ledger."""
        live = ", ".join((*LOG, *DERIVED))
        new = ", ".join(f"{SCHEMA}.{table}" for table in self.tables)
        # Autovacuum gives way only to a wait of `deadlock_timeout`, by default 1 s. The first lock
        # waits so long, and stops no reader. The second is given up sooner, so that in a deadlock
        # it is we who give way and never a query.
        for seconds, tables, mode, obstacle in (
            (10, f"{live}, {new}", "SHARE UPDATE EXCLUSIVE", "a VACUUM or an index build is using"),
            (0.7, live, "ACCESS EXCLUSIVE", "a long query or a backup is reading"),
        ):
            try:
                await driver.execute(
                    f"SET LOCAL statement_timeout = '{seconds}s'; LOCK {tables} IN {mode} MODE;"
                    "SET LOCAL statement_timeout = 0"
                )
            except _LOCK_FAILURES:
                raise TablesLockedError(f"{obstacle} the ledger") from None

    async def switch(self, driver: Driver, *, keep: bool) -> str | None:
        """Within `writers_paused`. Returns the schema in which the former tables remain, if any."""
        former = f"queueledger_before_{datetime.now(UTC):%Y%m%d_%H%M%S_%f}"
        await self._lock_everything(driver)
        try:
            await self.holder.execute("SELECT 1")
        except DATABASE_ERRORS:
            raise QueueledgerError(
                "the rebuild has lost its lock, so another may have replaced its tables; "
                "nothing was changed, and it can be run again"
            ) from None
        access = await driver.fetch(_ACCESS, list(self.tables))
        await driver.execute(f"CREATE SCHEMA {former}")
        for table in self.tables:
            await driver.execute(
                f"ALTER TABLE {self.live_schema}.{table} SET SCHEMA {former};"
                f"ALTER TABLE {SCHEMA}.{table} SET SCHEMA {self.live_schema}"
            )
        await driver.execute(";".join(row[0] for row in access))
        if keep:
            return former
        names = ", ".join(f"{former}.{table}" for table in self.tables)
        try:
            await driver.execute(f"DROP TABLE {names}; DROP SCHEMA {former}")
        except asyncpg.DependentObjectsStillExistError:
            raise QueueledgerError(
                "a view or another object of yours depends on the ledger's tables, and would be "
                "left behind; drop it, rebuild, and create it again"
            ) from None
        return None


async def first_different_row(live: Driver, table: str) -> DifferentRow | None:
    """Compare a live table with its shadow. Raises `UnreadableRowError`."""
    row: Sequence[Any] | None
    if table == "records":
        row = await first_different_record(live, SCHEMA)
    else:
        with reading_rows(table):
            found = await live.fetchrow(
                "SELECT holder, line, sum(side) FROM"
                f" (SELECT *, 1 AS side FROM ({rows_query(table)}) AS a"
                f" UNION ALL SELECT *, -1 FROM ({rows_query(table, SCHEMA)}) AS b) AS either"
                " GROUP BY holder, line HAVING sum(side) <> 0 ORDER BY 3 DESC, 2 LIMIT 1",
                timeout=LONG_SECONDS,
            )
        row = tuple(found) if found else None
    if row is None:
        return None
    holder, line, side = row
    subjects, last = await _subjects_in_shadow(live, holder) if holder else [], None
    async for page in selected_events(live, Selection.of(subjects)):
        last = page[-1].partition, page[-1].offset, page[-1].sequence
    return DifferentRow(line, side > 0, last)


async def _subjects_in_shadow(live: Driver, uid: str) -> list[str]:
    """Of the objects with this UID, in any cluster."""
    choose = "SELECT set_config('search_path', $1, true)"
    path = await live.fetchval("SHOW search_path")
    await live.execute(choose, f"{SCHEMA}, {path}")
    found = [row[0] for row in await live.fetch("SELECT record FROM records WHERE uid = $1", uid)]
    async for block in read_blocks(live, await blocks_with(live, {uid_key(uid): 0})):
        found += (encoded for outline, encoded in block.records if outline.uid == uid)
    await live.execute(choose, path)
    return [subject_of(decode_record(encoded)) for encoded in found]
