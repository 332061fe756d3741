import pytest
from alembic import command

from queueledger.domain.accounting.hash_chain import GENESIS
from queueledger.store import migration
from queueledger.store.database import Database
from tests.support.story import PARTITIONS


async def upgrade_to(database, revision):
    def upgrade(connection):
        config = migration._config()
        config.attributes["connection"] = connection
        command.upgrade(config, revision)

    async with database.engine.begin() as connection:
        await connection.run_sync(upgrade)


@pytest.fixture
async def released(database_url):
    """A database with the schema of version 0.3."""
    async with Database.open(database_url) as database:
        await upgrade_to(database, "0003")
        yield database


@pytest.fixture
async def first_release(database_url):
    """A database of version 0.1 without Kafka. Its migration locks readers out of `partitions`."""
    async with Database.open(database_url) as database:
        await upgrade_to(database, "0001")
        async with database.writing() as driver:
            await driver.execute(
                "INSERT INTO partitions (partition, fed_by, next_offset, sequence, head)"
                " SELECT generate_series(0, $1 - 1), 'direct', 0, 0, $2",
                *(PARTITIONS, GENESIS),
            )
            await driver.execute(
                "INSERT INTO checkpoints VALUES ('test', 1, '{}'), ('other', 1, '{}')"
            )
        yield database
