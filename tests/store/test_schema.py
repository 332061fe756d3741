import asyncio

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from queueledger.domain.errors import FatalError
from queueledger.store import migration
from queueledger.store.database import Database
from queueledger.store.migration import migrate
from queueledger.store.tables import metadata


async def test_replicas_that_migrate_together_get_the_declared_schema(database_url):
    async with Database.open(database_url) as database:
        await asyncio.gather(migrate(database), migrate(database))
        async with database.snapshot() as connection:
            differences = await connection.run_sync(
                lambda sync: compare_metadata(MigrationContext.configure(sync), metadata)
            )
    assert differences == []


async def test_a_later_schema_is_refused(ledger):
    await ledger.query("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(FatalError, match="upgrade queueledger"):
        await migrate(ledger.database)


async def test_whoever_could_read_holdings_can_read_their_sets(database_url):
    def create(connection):
        config = migration._config()
        config.attributes["connection"] = connection
        command.upgrade(config, "0003")
        connection.exec_driver_sql("GRANT SELECT ON holdings TO PUBLIC")

    async with Database.open(database_url) as database:
        async with database.engine.begin() as connection:
            await connection.run_sync(create)
        await migrate(database)
        async with database.session() as driver:
            readable = await driver.fetch(
                "SELECT table_name FROM information_schema.table_privileges"
                " WHERE grantee = 'PUBLIC' AND table_schema = 'public' ORDER BY 1"
            )
    assert [name for (name,) in readable] == ["holdings", "label_sets", "resource_sets"]
