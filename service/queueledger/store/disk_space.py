"""Giving the space of deleted rows back to the disk."""

from contextlib import suppress

import asyncpg

from queueledger.store.database import LONG_SECONDS, Driver

_COMPACTION_LOCK = 0x716C_6370
_REWRITE_SECONDS = 20

_IS_MOSTLY_EMPTY = """
SELECT pg_relation_size(oid) + pg_indexes_size(oid) > 131072 + 4 * greatest(reltuples, 0) * (
    SELECT 64 + coalesce(sum(avg_width), 0) FROM pg_stats
    WHERE schemaname = current_schema() AND tablename = relname
)
FROM pg_class WHERE oid = $1::text::regclass
"""


async def try_compaction_lock(driver: Driver) -> bool:
    """It lasts as long as the connection."""
    return bool(await driver.fetchval(f"SELECT pg_try_advisory_lock({_COMPACTION_LOCK})"))


async def database_bytes(driver: Driver) -> int:
    """Of the ledger's tables, with their indexes."""
    size = await driver.fetchval(
        "SELECT sum(pg_total_relation_size(oid)) FROM pg_class"
        " WHERE relkind = 'r' AND relnamespace = current_schema()::text::regnamespace"
    )
    return int(size or 0)


async def vacuum(driver: Driver, table: str) -> None:
    await driver.execute(f"VACUUM (ANALYZE) {table}", timeout=LONG_SECONDS)


async def reuse_space(driver: Driver, table: str) -> None:
    """For a server without autovacuum. It does nothing while another process does the same."""
    await driver.execute(f"VACUUM (SKIP_LOCKED, TRUNCATE off) {table}", timeout=LONG_SECONDS)


async def shrink(driver: Driver, table: str) -> None:
    """Rewrite a table that is mostly empty, which VACUUM can seldom shorten.

    Readers and writers wait meanwhile. So it is given up if the table is in use or the rewrite
    takes long, and then the space is merely used again.
    """
    await vacuum(driver, table)
    if not await driver.fetchval(_IS_MOSTLY_EMPTY, table):
        return
    given_up = asyncpg.LockNotAvailableError, asyncpg.QueryCanceledError
    with suppress(*given_up, asyncpg.DeadlockDetectedError, asyncpg.InsufficientPrivilegeError):
        async with driver.transaction():
            # Through the index, so that the time follows what is left and not the empty pages.
            await driver.execute(
                "SET LOCAL enable_sort = off; SET LOCAL lock_timeout = '0.7s';"
                f"SET LOCAL statement_timeout = '{_REWRITE_SECONDS}s'"
            )
            await driver.execute(f"CLUSTER {table} USING {table}_pkey")
