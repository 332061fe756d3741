"""Bringing a database to this version's schema."""

import asyncio
import itertools
import logging
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import cast

import asyncpg
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, text
from sqlalchemy.engine import AdaptedConnection
from sqlalchemy.exc import DBAPIError

from queueledger.domain.errors import FatalError
from queueledger.store.database import LONG_SECONDS, Database, Driver
from queueledger.store.rebuild_lock import hold_for_transaction
from queueledger.supervision import first_of

logger = logging.getLogger(__name__)

_MIGRATION_LOCK = 0x716C_6D67
_POLL_SECONDS = 0.1
_REPORT_SECONDS = 10
# Before any step. Otherwise a reader that holds one of these could wait for another that a step
# has locked, and neither could go on. The collector must still be able to read its checkpoint.
_LOCK_TABLES = "LOCK checkpoints, partitions IN EXCLUSIVE MODE; LOCK events, holdings, rollups"


def _config() -> Config:
    config = Config()
    location = Path(__file__).with_name("migrations")
    config.set_main_option("script_location", str(location).replace("%", "%%"))
    return config


@cache
def _revisions() -> list[str]:
    """Newest first."""
    return [script.revision for script in ScriptDirectory.from_config(_config()).walk_revisions()]


def head_revision() -> str:
    return _revisions()[0]


def current_revision(connection: Connection) -> str | None:
    return MigrationContext.configure(connection).get_current_revision()


async def outdated_revision(driver: Driver) -> str | None:
    """The earlier version's schema that is in force, if any. One is until a migration commits."""
    if not await driver.fetchval("SELECT to_regclass('alembic_version') IS NOT NULL"):
        return None
    revision: str | None = await driver.fetchval("SELECT version_num FROM alembic_version")
    return revision if revision in _revisions()[1:] else None


class _Progress:
    """One statement can run for minutes, so the stage is repeated while it lasts."""

    stage = "waiting for the database"

    async def keep_reporting(self) -> None:
        for count in itertools.count(1):
            await asyncio.sleep(_REPORT_SECONDS)
            logger.info("migrating for %d s: %s", count * _REPORT_SECONDS, self.stage)


async def _lock_tables(driver: Driver) -> None:
    while True:
        with suppress(asyncpg.DeadlockDetectedError):
            async with driver.transaction():
                await driver.execute(_LOCK_TABLES, timeout=LONG_SECONDS)
            return


def _upgrade(connection: Connection, progress: _Progress) -> None:
    config = _config()
    config.attributes["connection"] = connection
    if (current := current_revision(connection)) is None:
        return command.upgrade(config, "head")
    if current not in (known := _revisions()):
        raise FatalError(
            f"the database has schema {current}, from a later version; upgrade queueledger"
        )
    pending = known[: known.index(current)]
    if pending:
        driver = cast(AdaptedConnection, connection.connection.dbapi_connection)
        # At its end it would put tables of the earlier schema in place of the migrated ones.
        progress.stage = "waiting for a rebuild or check of the ledger to end"
        driver.run_async(hold_for_transaction)
        progress.stage = "waiting for the earlier version's queries"
        driver.run_async(_lock_tables)
    for number, revision in enumerate(reversed(pending), 1):
        progress.stage = f"step {number} of {len(pending)}, to schema {revision}"
        logger.info("migrating: %s", progress.stage)
        command.upgrade(config, revision)
    return None


async def migrate(database: Database) -> None:
    """Upgrade in one transaction, so a process that is killed leaves the old schema whole."""
    progress = _Progress()
    await first_of(_migrate(database, progress), progress.keep_reporting())


async def _migrate(database: Database, progress: _Progress) -> None:
    async with database.engine.begin() as connection:
        # Otherwise one tenant's name for a queue could be refused, and stop its whole partition.
        if (encoding := await connection.scalar(text("SHOW server_encoding"))) != "UTF8":
            raise FatalError(f"the database's encoding is {encoding}; create it with ENCODING UTF8")
        # Otherwise the server finishes a killed process's statement, and keeps its locks so long.
        with suppress(DBAPIError):  # A server on Windows cannot check.
            async with connection.begin_nested():
                await connection.execute(text("SET LOCAL client_connection_check_interval = '1s'"))
        # Alembic takes no lock, and replicas start together. A statement that waited for the lock
        # would time out before a long migration ends.
        progress.stage = "waiting for another process to finish the migration"
        lock = text(f"SELECT pg_try_advisory_xact_lock({_MIGRATION_LOCK})")
        while not await connection.scalar(lock):
            await asyncio.sleep(_POLL_SECONDS)
        progress.stage = "reading the schema"
        await connection.run_sync(_upgrade, progress)
