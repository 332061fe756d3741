"""The lock that allows one rebuild, full check, expiry, restore or migration at a time."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NoReturn

import asyncpg

from queueledger.domain.errors import QueueledgerError
from queueledger.store.database import LONG_SECONDS, Database, Driver

_LOCK = 0x716C_7262
_POLL_SECONDS = 1

_IS_AWAITED = f"""
SELECT EXISTS (
    SELECT FROM pg_locks JOIN pg_database ON oid = database
    WHERE locktype = 'advisory' AND objid = {_LOCK} AND NOT granted AND datname = current_database()
)
"""


@asynccontextmanager
async def sole_use(database: Database, wait_seconds: int = 0) -> AsyncIterator[Driver]:
    """The lock is released if the process dies. An expiry gives way to whoever waits for it."""
    driver = await database.connect()
    try:
        if not await _take(driver, wait_seconds):
            raise QueueledgerError(
                "another rebuild or check of this ledger is running, or a month is expiring; "
                "wait for it to end"
            )
        yield driver
    finally:
        await asyncio.gather(driver.close(timeout=5), return_exceptions=True)


async def _take(driver: Driver, wait_seconds: int) -> bool:
    if not wait_seconds:
        return bool(await driver.fetchval(f"SELECT pg_try_advisory_lock({_LOCK})"))
    try:
        async with driver.transaction():
            await driver.execute(f"SET LOCAL lock_timeout = '{wait_seconds}s'")
            await driver.execute(f"SELECT pg_advisory_lock({_LOCK})")
    except asyncpg.LockNotAvailableError:
        return False
    return True


async def hold_for_transaction(driver: Driver) -> None:
    """Wait for the lock, however long that takes."""
    await driver.execute(f"SELECT pg_advisory_xact_lock({_LOCK})", timeout=LONG_SECONDS)


async def fail_when_awaited(database: Database) -> NoReturn:
    async with database.session() as driver:
        while not await driver.fetchval(_IS_AWAITED):
            await asyncio.sleep(_POLL_SECONDS)
    raise QueueledgerError("it gave way to a restore of the topic, or a migration")
