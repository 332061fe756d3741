"""Bringing a database to this version's schema."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, text

from queueledger.domain.errors import FatalError
from queueledger.store.database import Database

_MIGRATION_LOCK = 0x716C_6D67


def _config() -> Config:
    config = Config()
    location = Path(__file__).with_name("migrations")
    config.set_main_option("script_location", str(location).replace("%", "%%"))
    return config


def head_revision() -> str | None:
    return ScriptDirectory.from_config(_config()).get_current_head()


def current_revision(connection: Connection) -> str | None:
    return MigrationContext.configure(connection).get_current_revision()


def _upgrade(connection: Connection) -> None:
    config = _config()
    known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
    if (current := current_revision(connection)) not in (None, *known):
        raise FatalError(
            f"the database has schema {current}, from a later version; upgrade queueledger"
        )
    config.attributes["connection"] = connection
    command.upgrade(config, "head")


async def migrate(database: Database) -> None:
    """Upgrade in one transaction. Alembic takes no lock, and replicas start together."""
    async with database.engine.begin() as connection:
        # Otherwise one tenant's name for a queue could be refused, and stop its whole partition.
        if (encoding := await connection.scalar(text("SHOW server_encoding"))) != "UTF8":
            raise FatalError(f"the database's encoding is {encoding}; create it with ENCODING UTF8")
        await connection.execute(text(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})"))
        await connection.run_sync(_upgrade)
