import asyncio
from contextlib import suppress

import asyncpg
import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from queueledger.domain.errors import FatalError
from queueledger.store import migration
from queueledger.store.database import Database
from queueledger.store.migration import migrate
from queueledger.store.tables import metadata
from tests.support.waiting import eventually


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


async def test_whoever_could_read_a_table_can_read_those_that_take_over_from_it(released):
    async with released.session() as driver:
        await driver.execute(
            "GRANT SELECT ON holdings, events, records, rollups, accounts_id_seq TO PUBLIC"
        )
        await migrate(released)
        readable = await driver.fetchval(
            "SELECT array_agg(relname::text) FROM pg_class, aclexplode(relacl)"
            " WHERE grantee = 0 AND relnamespace = 'public'::regnamespace"
        )
    with_ids = {"label_sets", "resource_sets", "record_blocks", "opening_records"}
    assert set(readable) == {
        *("holdings", "events", "event_blocks", "records", "rollups", "usage_checksums"),
        *("opening", "opening_parts", *with_ids),
        *(f"{table}_id_seq" for table in ("accounts", *with_ids)),
    }


async def test_the_owner_can_write_the_tables_that_an_administrator_has_migrated(released):
    async with released.session() as driver:
        await driver.execute("ALTER TABLE holdings OWNER TO pg_monitor")
        await driver.execute("ALTER TABLE events OWNER TO pg_monitor")
        await migrate(released)
        for table in ("holdings", "label_sets", "event_blocks"):
            assert await driver.fetchval(
                "SELECT has_table_privilege('pg_monitor', $1, 'INSERT')", table
            )


@pytest.mark.parametrize("tables", [("events", "holdings"), ("holdings", "events")])
async def test_a_reader_of_the_earlier_version_does_not_undo_the_migration(released, tables):
    async with released.session() as reader, released.session() as observer:

        async def is_waiting():
            return await observer.fetchval(
                "SELECT count(*) FROM pg_locks JOIN pg_database ON oid = database"
                " WHERE NOT granted AND datname = current_database()"
            )

        async with reader.transaction():
            await reader.execute(f"SELECT FROM {tables[0]}")
            migrating = asyncio.create_task(migrate(released))
            await eventually(is_waiting)
            # On a busy machine, the server may choose the reader to give way.
            with suppress(asyncpg.DeadlockDetectedError):
                await reader.execute(f"SELECT FROM {tables[1]}")
        await migrating
        revision = await reader.fetchval("SELECT version_num FROM alembic_version")
    assert revision == migration.head_revision()
