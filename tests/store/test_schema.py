import asyncio

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from queueledger.domain.errors import FatalError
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
