import pytest
from alembic import command

from queueledger.store import migration
from queueledger.store.database import Database


@pytest.fixture
async def released(database_url):
    """A database with the schema of version 0.3."""

    def create(connection):
        config = migration._config()
        config.attributes["connection"] = connection
        command.upgrade(config, "0003")

    async with Database.open(database_url) as database:
        async with database.engine.begin() as connection:
            await connection.run_sync(create)
        yield database
