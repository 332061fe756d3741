"""PostgreSQL as others set it up: the ledger must not depend on a server's defaults."""

import asyncio
import ssl

import asyncpg
import pytest

from queueledger.domain.errors import FatalError, QueueledgerError
from queueledger.embedded.postgres import Postgres
from queueledger.recovery.rebuild import rebuild
from queueledger.store.database import Database
from queueledger.store.migration import migrate
from queueledger.store.rebuild_lock import sole_use
from queueledger.store.shadow_schema import DERIVED, ShadowSchema, TablesLockedError
from tests.audit.support import billed_march, digest_of
from tests.support.secured import SecuredPostgres
from tests.support.story import Ledger
from tests.support.waiting import eventually


async def run(url, *statements):
    connection = await asyncpg.connect(url)
    try:
        for statement in statements:
            await connection.execute(statement)
    finally:
        await connection.close()


async def set_default(url, setting):
    await run(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET {setting}")


async def test_replicas_migrate_together_under_any_default_isolation(database_url):
    await set_default(database_url, "default_transaction_isolation = serializable")
    async with Database.open(database_url) as database:
        await asyncio.gather(migrate(database), migrate(database))
        assert await Ledger(database).query("SHOW transaction_isolation") == [("read committed",)]


async def test_the_digest_is_the_same_however_the_server_prints_bytes(ledger, database_url):
    await billed_march(ledger)
    await set_default(database_url, "bytea_output = escape")
    async with Database.open(database_url) as other:
        assert await digest_of(other) == await digest_of(ledger.database)


@pytest.mark.parametrize(("given", "used"), [("off", "local"), ("remote_apply", "remote_apply")])
async def test_a_commit_is_on_disk_before_it_is_acknowledged(database_url, given, used):
    await set_default(database_url, f"synchronous_commit = {given}")
    async with Database.open(database_url) as database:
        assert await Ledger(database).query("SHOW synchronous_commit") == [(used,)]


async def test_a_lock_ends_with_a_lost_client_and_not_with_an_idle_one(database_url):
    await set_default(database_url, "idle_session_timeout = '1h'")
    async with Database.open(database_url) as database, sole_use(database) as driver:
        names = "idle_session_timeout", "tcp_keepalives_idle", "tcp_user_timeout"
        assert [await driver.fetchval(f"SHOW {name}") for name in names] == ["0", "30", "120000"]


async def test_only_a_writer_must_be_quick_between_statements(ledger):
    show = "SHOW idle_in_transaction_session_timeout"
    async with ledger.database.snapshot() as connection:
        assert (await connection.exec_driver_sql(show)).scalar() == "10min"
    assert await ledger.query(show) == [("30s",)]


async def test_a_database_that_cannot_hold_every_name_is_refused(postgres):
    await run(postgres.url, "CREATE DATABASE latin ENCODING LATIN1 LOCALE 'C' TEMPLATE template0")
    async with Database.open(postgres.url_of("latin")) as database:
        with pytest.raises(FatalError, match=r"LATIN1.*UTF8"):
            await migrate(database)


async def switch(beside):
    async with beside.writers_paused() as driver:
        await beside.switch(driver, keep=False)


async def test_the_switch_gives_way_under_a_short_lock_timeout(ledger, database_url):
    await set_default(database_url, "lock_timeout = '50ms'")
    async with (
        Database.open(database_url) as live,
        ShadowSchema.open(live, DERIVED) as beside,
        ledger.database.snapshot() as reader,
    ):
        await reader.exec_driver_sql("TABLE holdings")
        with pytest.raises(TablesLockedError):
            await switch(beside)


async def test_a_rebuild_that_has_lost_its_lock_is_not_switched_in(ledger):
    holder = (
        "SELECT pg_terminate_backend(pid, 5000) FROM pg_locks JOIN pg_database d"
        " ON d.oid = database WHERE locktype = 'advisory' AND datname = current_database()"
    )
    await billed_march(ledger)
    before = await digest_of(ledger.database)
    with pytest.raises(QueueledgerError, match="lost its lock"):
        async with ShadowSchema.open(ledger.database, DERIVED) as beside:
            await ledger.query(holder)
            await switch(beside)
    assert await digest_of(ledger.database) == before
    await rebuild(ledger.database)
    assert await digest_of(ledger.database) == before


async def test_the_switch_does_not_wait_for_autovacuum_to_finish(tmp_path):
    slow = {"naptime": "1", "vacuum_cost_delay": "100", "vacuum_cost_limit": "1"}
    settings = {f"autovacuum_{name}": value for name, value in slow.items()}
    async with (
        Postgres(tmp_path, durable=False, settings=settings) as server,
        Ledger.open(server.url) as ledger,
    ):
        await run(
            server.url,
            "INSERT INTO gaps SELECT n, n, 'c', 'k' FROM generate_series(1, 50000) AS n",
            "SELECT pg_stat_force_next_flush()",
        )
        vacuuming = "SELECT 1 FROM pg_stat_activity WHERE query LIKE 'autovacuum: %gaps'"
        await eventually(lambda: ledger.query(vacuuming))
        async with ShadowSchema.open(ledger.database, DERIVED) as beside:
            await switch(beside)
        assert await ledger.query("SELECT count(*) FROM gaps") == [(0,)]


async def test_sslrootcert_system_verifies_the_server_with_the_systems_cas(tmp_path, monkeypatch):
    async def is_encrypted(options):
        async with Database.open(f"{server.url}?sslrootcert=system{options}") as database:
            return await Ledger(database).query(
                "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
            )

    async with SecuredPostgres(tmp_path, durable=False) as server:
        await server.secure()
        with pytest.raises(ssl.SSLCertVerificationError):
            await is_encrypted("")
        monkeypatch.setenv("SSL_CERT_FILE", str(server.authority))
        assert await is_encrypted("") == await is_encrypted("&sslmode=verify-full") == [(True,)]
        with pytest.raises(FatalError, match="needs sslmode=verify-full"):
            await is_encrypted("&sslmode=require")
