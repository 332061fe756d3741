import asyncio
import logging
import os
from contextlib import suppress
from itertools import permutations

import asyncpg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from queueledger.domain.errors import FatalError
from queueledger.store import database as database_module
from queueledger.store import migration
from queueledger.store.database import Database
from queueledger.store.migration import migrate
from queueledger.store.partitions import read_checkpoint
from queueledger.store.rebuild_lock import sole_use
from queueledger.store.tables import metadata
from tests.support.service import PROGRAM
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
        await driver.execute("ALTER TABLE rollups OWNER TO pg_monitor")
        await migrate(released)
        for table in ("holdings", "label_sets", "event_blocks", "rollups"):
            assert await driver.fetchval(
                "SELECT has_table_privilege('pg_monitor', $1, 'INSERT')", table
            )


async def test_the_rollups_keep_their_owner_and_grants(released):
    async with released.session() as driver:
        await driver.execute(
            "ALTER TABLE rollups OWNER TO pg_monitor;"
            "GRANT SELECT ON rollups TO pg_signal_backend WITH GRANT OPTION"
        )
        access = "SELECT relowner, relacl::text FROM pg_class WHERE oid = 'rollups'::regclass"
        before = await driver.fetch(access)
        await migrate(released)
        assert await driver.fetch(access) == before


async def test_a_view_on_the_rollups_is_named_and_nothing_changes(released):
    async with released.session() as driver:
        await driver.execute("CREATE VIEW mine AS TABLE rollups")
        with pytest.raises(FatalError, match="view mine depends on table rollups; drop that"):
            await migrate(released)
        assert await driver.fetchval("SELECT version_num FROM alembic_version") == "0003"


async def test_a_migration_waits_for_a_rebuild_and_lets_it_write(released):
    async with released.session() as observer:
        async with sole_use(released) as rebuild:
            migrating = asyncio.create_task(migrate(released))
            await eventually(lambda: waits_for_a_lock(observer))
            await rebuild.execute("BEGIN; LOCK partitions, rollups NOWAIT; COMMIT")
            assert not migrating.done()
        await migrating


async def waits_for_a_lock(observer):
    return await observer.fetchval(
        "SELECT count(*) FROM pg_stat_activity"
        " WHERE wait_event_type = 'Lock' AND datname = current_database()"
    )


@pytest.mark.parametrize("tables", list(permutations(["events", "holdings", "rollups"], 2)))
async def test_a_reader_of_the_earlier_version_does_not_undo_the_migration(released, tables):
    async with released.session() as reader, released.session() as observer:
        async with reader.transaction():
            await reader.execute(f"SELECT FROM {tables[0]}")
            migrating = asyncio.create_task(migrate(released))
            await eventually(lambda: waits_for_a_lock(observer))
            # On a busy machine, the server may choose the reader to give way.
            with suppress(asyncpg.DeadlockDetectedError):
                await reader.execute(f"SELECT FROM {tables[1]}")
        await migrating
        revision = await reader.fetchval("SELECT version_num FROM alembic_version")
    assert revision == migration.head_revision()


async def test_a_long_migration_says_what_it_does_and_a_replica_outwaits_it(
    released, monkeypatch, caplog
):
    def said(words):
        return lambda: any(words in each for each in caplog.messages)

    caplog.set_level(logging.INFO, "queueledger")
    monkeypatch.setattr(migration, "_REPORT_SECONDS", 0.1)
    async with released.session() as reader, Database.open(released.url) as replica:
        await reader.execute("INSERT INTO checkpoints VALUES ('test', 1, 'saved')")
        async with reader.transaction():
            await reader.execute("SELECT FROM holdings")
            first = asyncio.create_task(migrate(released))
            await eventually(said(" s: waiting for the earlier version"))
            monkeypatch.setattr(database_module, "STATEMENT_SECONDS", 2)
            second = asyncio.create_task(migrate(replica))
            await eventually(said("waiting for another process"))
            async with released.writing() as collector:
                assert await read_checkpoint(collector, "test") == b"saved"
            await asyncio.sleep(2.2)
        await asyncio.gather(first, second)
    assert said("migrating: step 1 of ")()


async def test_a_killed_migration_frees_its_locks_in_the_middle_of_a_statement(released):
    async with released.session() as reader, released.session() as observer, reader.transaction():
        await reader.execute("SELECT FROM holdings")
        env = os.environ | {"QUEUELEDGER_DATABASE_URL": released.address}
        child = await asyncio.create_subprocess_exec(PROGRAM, "migrate", env=env)
        try:
            await eventually(lambda: waits_for_a_lock(observer))
        finally:
            child.kill()
            await child.wait()
        await eventually(lambda: waits_for_a_lock(observer), 0)
        assert await observer.fetchval("SELECT version_num FROM alembic_version") == "0003"
