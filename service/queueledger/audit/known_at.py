"""The ledger as it stood at an earlier cut, for any query that reads the ledger.

It is built in temporary tables by the cheaper of two ways: rolling back what came after the cut,
object by object, or folding what came before it.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from queueledger.audit.rollback import roll_back
from queueledger.domain.errors import InputError
from queueledger.domain.instants import Instant, instant_text
from queueledger.projector.folding import fold_stored
from queueledger.store.database import Connection, Database, Driver, driver_of
from queueledger.store.events import Cut, cut_known_at, cut_of, positions
from queueledger.store.partition_tables import PartitionTables
from queueledger.store.past_tables import PastTables

MAX_EVENTS = 1_000_000
"""The most that one query to the service may roll back or fold."""

_UNDO_COST = 2


class Known(NamedTuple):
    ledger: Connection
    is_final: bool
    """False while some partition has no later event: it may still receive an earlier one."""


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
        await _restore_cut(driver, cut, limit)
        yield Known(connection, all(cut[partition] < now[partition] for partition in cut))


@asynccontextmanager
async def at_cut(database: Database, cut: Cut) -> AsyncIterator[Connection]:
    async with _scratch(database) as (connection, driver):
        now = cut_of(await positions(driver))
        if cut.keys() != now.keys() or any(cut[at] > now[at] for at in cut):
            raise InputError("the ledger does not reach that cut")
        await _restore_cut(driver, cut, None)
        yield connection


@asynccontextmanager
async def _scratch(database: Database) -> AsyncIterator[tuple[Connection, Driver]]:
    async with database.snapshot(scratch=True) as connection:
        yield connection, await driver_of(connection)


async def _restore_cut(driver: Driver, cut: Cut, limit: int | None) -> None:
    now = cut_of(await positions(driver))
    earlier = sum(cut.values())
    later = sum(now.values()) - earlier
    if not later:
        return
    undo = _UNDO_COST * later < earlier
    if limit is not None and (later if undo else earlier) > limit:
        raise InputError(
            f"known-at: {earlier:,} events were recorded by then and {later:,} since, and the "
            f"service refolds at most {limit:,}. Export an archive, "
            "and query it with `queueledger audit replay`"
        )
    async with PastTables.at(driver, cut) as past:
        if undo:
            await roll_back(past, cut, now)
        else:
            async with past.from_empty():
                for partition, sequence in cut.items():
                    await fold_stored(PartitionTables(driver, partition), 0, sequence)
