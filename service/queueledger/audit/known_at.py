"""The ledger as it stood at an earlier cut, for any query that reads the ledger.

Temporary tables and views take the names of the real ones, on one connection, in a transaction
that is never committed. They are filled by the cheaper of two ways: undoing what came after the
cut, object by object, or folding what came before it.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from typing import NamedTuple

from sqlalchemy.ext.asyncio import AsyncConnection

from queueledger.audit.rollback import Undoing
from queueledger.domain.accounting.hash_chain import GENESIS
from queueledger.domain.errors import InputError
from queueledger.domain.instants import Instant, instant_text
from queueledger.projector.batches import Folding, read_all
from queueledger.store.database import Database, Driver, driver_of, scans
from queueledger.store.digest import DIGESTED
from queueledger.store.events import Cut, cut_known_at, cut_of, events_at, pages, positions

MAX_EVENTS = 1_000_000
"""The most that one question to the service may undo or fold."""

_UNDO_COST = 2


class Known(NamedTuple):
    ledger: AsyncConnection
    is_final: bool
    """False while some partition has no later event, so that more may yet prove earlier."""


@asynccontextmanager
async def known_at(
    database: Database, instant: Instant, limit: int | None = MAX_EVENTS
) -> AsyncIterator[Known]:
    """A snapshot of what had been recorded by the end of that second."""
    if (wait := instant + 1 - time.time()) > 2:
        raise InputError(f"known-at: {instant_text(instant)} is in the future")
    await asyncio.sleep(max(wait, 0))
    async with _scratch(database) as (connection, driver):
        cut, now = await cut_known_at(driver, instant), cut_of(await positions(driver))
        await _go_back(driver, cut, limit)
        yield Known(connection, all(cut[partition] < now[partition] for partition in cut))


@asynccontextmanager
async def at_cut(database: Database, cut: Cut) -> AsyncIterator[AsyncConnection]:
    async with _scratch(database) as (connection, driver):
        now = cut_of(await positions(driver))
        if cut.keys() != now.keys() or any(cut[at] > now[at] for at in cut):
            raise InputError("the ledger does not reach that cut")
        await _go_back(driver, cut, None)
        yield connection


@asynccontextmanager
async def _scratch(database: Database) -> AsyncIterator[tuple[AsyncConnection, Driver]]:
    async with database.snapshot(scratch=True) as connection:
        yield connection, await driver_of(connection)


async def _go_back(driver: Driver, cut: Cut, limit: int | None) -> None:
    now = cut_of(await positions(driver))
    earlier = sum(cut.values())
    later = sum(now.values()) - earlier
    if not later:
        return
    undo = _UNDO_COST * later < earlier
    if limit is not None and (later if undo else earlier) > limit:
        raise InputError(
            f"known-at: {earlier:,} events were recorded by then and {later:,} since, and the "
            f"service refolds at most {limit:,}. Ask an archive: `queueledger audit replay`"
        )
    schema = await driver.fetchval("SELECT quote_ident(current_schema())")
    await _hide_later_events(driver, schema, cut)
    # As in any write: the tables are young, so their statistics mislead.
    await driver.execute(scans("off"))
    if undo:
        await _shadow(driver, schema, ("records", "holdings", "rollups", "marks", "gaps"))
        await Undoing(driver, schema).back_to(cut, now)
    else:
        await _shadow(driver, schema, DIGESTED)
        await _fold_to(driver, cut)
    await driver.execute(scans("on"))
    await driver.execute("DISCARD PLANS")


async def _hide_later_events(driver: Driver, schema: str, cut: Cut) -> None:
    ends = [cut[partition] for partition in sorted(cut)]
    await driver.execute(f"CREATE TEMP TABLE partitions AS TABLE {schema}.partitions")
    for partition, sequence in cut.items():
        last = await events_at(driver, partition, [sequence])
        await driver.execute(
            "UPDATE pg_temp.partitions SET sequence = $2, next_offset = $3, head = $4"
            " WHERE partition = $1 AND sequence <> $2",
            *(partition, sequence),
            *((last[0].offset + 1, last[0].chain) if last else (0, GENESIS)),
        )
    for table in ("events", "quarantine", "landmarks"):
        await driver.execute(
            f"CREATE TEMP VIEW {table} AS SELECT * FROM {schema}.{table}"
            f" WHERE sequence <= (ARRAY{ends}::int8[])[partition + 1]"
        )


async def _shadow(driver: Driver, schema: str, tables: Collection[str]) -> None:
    """Empty tables of these names, and a copy of the accounts, so that ids stay the same."""
    for table in (*tables, "accounts"):
        await driver.execute(
            f"DROP VIEW IF EXISTS pg_temp.{table};"
            f"CREATE TEMP TABLE {table} (LIKE {schema}.{table} INCLUDING ALL)"
        )
    await driver.execute(
        f"INSERT INTO pg_temp.accounts TABLE {schema}.accounts;"
        "SELECT setval(pg_get_serial_sequence('pg_temp.accounts', 'id'), max(id))"
        " FROM pg_temp.accounts;"
        # A statement that this connection prepared earlier is still bound to the real tables.
        "ANALYZE pg_temp.accounts; DISCARD PLANS"
    )


async def _fold_to(driver: Driver, cut: Cut) -> None:
    for partition, sequence in cut.items():
        folding = Folding(driver, partition, 0)
        async for page in pages(driver, partition, 0, sequence):
            await folding.add(read_all([row.entry for row in page]))
        await folding.save()
    await driver.execute("ANALYZE pg_temp.records, pg_temp.holdings, pg_temp.rollups")
