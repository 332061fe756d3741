"""The ledger as it stood at an earlier cut, for any query that reads the ledger.

It is built in temporary tables. Near either end of the log, that is by rolling back what came after
the cut, or by folding what came before it. Anywhere else, only the objects that existed around the
cut are rolled back.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from queueledger.audit.partial_rollback import roll_back_around
from queueledger.audit.rollback import roll_back
from queueledger.domain.errors import InputError
from queueledger.domain.instants import Instant, instant_text
from queueledger.projector.folding import fold_stored
from queueledger.store.database import Connection, Database, Driver, driver_of
from queueledger.store.events import Cut, cut_known_at, cut_of, positions
from queueledger.store.expiry import ExpiredError, load_expiry, log_start
from queueledger.store.partition_tables import PartitionTables
from queueledger.store.past_tables import PastTables

MAX_EVENTS = 1_000_000
"""The most that the service rolls back or folds for a digest, which needs the whole ledger."""
FEW_EVENTS = 100_000

_UNDO_COST = 2


class Known(NamedTuple):
    ledger: Connection
    is_final: bool
    """False while some partition has no later event: it may still receive an earlier one."""


@asynccontextmanager
async def known_at(
    database: Database, instant: Instant, *, whole: bool = False, limit: int | None = MAX_EVENTS
) -> AsyncIterator[Known]:
    """A snapshot of what had been recorded by the end of that second.

    Unless `whole`, it is right only up to its own watermark, where every query stops.
    """
    if (wait := instant + 1 - time.time()) > 2:
        raise InputError(f"known-at: {instant_text(instant)} is in the future")
    await asyncio.sleep(max(wait, 0))
    async with _scratch(database) as (connection, driver):
        if (expiry := await load_expiry(driver)) and instant < expiry.recorded:
            raise ExpiredError.of(expiry, instant, "known-at needs every event", expiry.recorded)
        cut, now = await cut_known_at(driver, instant), cut_of(await positions(driver))
        if whole or min(await _distances(driver, cut, now)) <= FEW_EVENTS:
            await _restore_cut(driver, cut, now, math.inf if limit is None else limit)
        else:
            async with PastTables.at(driver, cut) as past:
                await roll_back_around(past, cut, instant)
        yield Known(connection, all(cut[partition] < now[partition] for partition in cut))


@asynccontextmanager
async def at_cut(database: Database, cut: Cut) -> AsyncIterator[Connection]:
    async with _scratch(database) as (connection, driver):
        now = cut_of(await positions(driver))
        if cut.keys() != now.keys() or any(cut[at] > now[at] for at in cut):
            raise InputError("the ledger does not reach that cut")
        await _restore_cut(driver, cut, now, math.inf)
        yield connection


@asynccontextmanager
async def _scratch(database: Database) -> AsyncIterator[tuple[Connection, Driver]]:
    async with database.snapshot(scratch=True) as connection:
        yield connection, await driver_of(connection)


async def _distances(driver: Driver, cut: Cut, now: Cut) -> tuple[float, int]:
    """How many events it takes to reach the cut from an empty ledger, and from the present one."""
    start, earlier = cut_of(await log_start(driver)), sum(cut.values())
    if any(cut[partition] < start[partition] for partition in cut):
        raise ExpiredError("that cut is before the close of a month that has expired")
    return math.inf if any(start.values()) else earlier, sum(now.values()) - earlier


async def _restore_cut(driver: Driver, cut: Cut, now: Cut, limit: float) -> None:
    earlier, later = await _distances(driver, cut, now)
    if not later:
        return
    if min(earlier, later) > limit:
        raise InputError(
            f"known-at: {sum(cut.values()):,} events were recorded by then and {later:,} since, "
            f"and the service refolds at most {limit:,} for a digest. `queueledger audit digest` "
            "has no limit when it reads the stores directly"
        )
    async with PastTables.at(driver, cut) as past:
        if _UNDO_COST * later < earlier or earlier > limit:
            await roll_back(past, cut, now)
        else:
            async with past.from_empty():
                for partition, sequence in cut.items():
                    await fold_stored(PartitionTables(driver, partition), 0, sequence)
