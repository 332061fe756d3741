"""A real primary and its streaming standby, which change places."""

import asyncio
import shutil
from contextlib import AsyncExitStack

import asyncpg
import pytest

from queueledger.embedded.postgres import Postgres
from queueledger.embedded.process import LOOPBACK
from queueledger.eventlog.interface import LogError
from queueledger.store import database as connections
from queueledger.store import notifications
from queueledger.store.database import DATABASE_ERRORS, Database, NoPrimaryError, driver_of
from queueledger.store.hosts import urls_by_host
from tests.faults.faults import paused
from tests.faults.proxy import Proxy
from tests.support.churn import Churn
from tests.support.objects import create_namespace, unique
from tests.support.service import Service
from tests.support.story import Ledger, Story, at
from tests.support.waiting import eventually


async def ask(server, statement):
    connection = await asyncpg.connect(server.url)
    try:
        return await connection.fetchval(statement)
    finally:
        await connection.close()


class Pair:
    def __init__(self, old, new):
        self.old, self.new = old, new

    def url(self, *servers):
        hosts = ",".join(f"{LOOPBACK}:{server.port}" for server in servers)
        return self.old.url.replace(f"{LOOPBACK}:{self.old.port}", hosts)

    async def replicated(self):
        position = await ask(self.old, "SELECT pg_current_wal_flush_lsn()::text")
        await eventually(lambda: ask(self.new, f"SELECT pg_last_wal_replay_lsn() >= '{position}'"))

    async def promote(self):
        assert await ask(self.new, "SELECT pg_promote()")

    async def demote_in_place(self):
        """Its sessions stay open."""
        await ask(self.old, "ALTER SYSTEM SET default_transaction_read_only = on")
        await ask(self.old, "SELECT pg_reload_conf()")
        await eventually(lambda: ask(self.old, "SHOW transaction_read_only"), "on")

    async def restart_as_standby(self):
        await self.old.stop()
        (self.old.directory / "data" / "standby.signal").touch()
        await self.old.start()


@pytest.fixture
async def pair(tmp_path):
    async with Postgres(tmp_path / "old", durable=False) as old:
        await old.stop()
        shutil.copytree(old.directory, tmp_path / "new")
        (tmp_path / "new" / "data" / "standby.signal").touch()
        await old.start()
        settings = {"primary_conninfo": old.url}
        async with Postgres(tmp_path / "new", durable=False, settings=settings) as new:
            yield Pair(old, new)


async def ports_of(database):
    """The servers that a reader, a writer and a session of its own reach."""
    query = "SELECT inet_server_port()"
    try:
        async with database.snapshot() as reader, database.writing() as writer:
            ports = {await each.fetchval(query) for each in (await driver_of(reader), writer)}
        async with database.session() as session:
            return ports | {await session.fetchval(query)}
    except DATABASE_ERRORS as error:
        return error


@pytest.mark.parametrize("demote", [Pair.demote_in_place, Pair.restart_as_standby])
async def test_every_connection_follows_the_primary_among_several_hosts(pair, demote, monkeypatch):
    monkeypatch.setattr(notifications, "_PING_SECONDS", 0.2)
    listening = asyncio.Event()
    async with Database.open(pair.url(pair.old, pair.new)) as database:
        listener = asyncio.create_task(notifications.listen(database, listening.set, print))
        await listening.wait()
        assert await ports_of(database) == {pair.old.port}
        await demote(pair)
        assert "no database server takes writes" in str(await ports_of(database))
        await pair.promote()
        assert await ports_of(database) == {pair.new.port}
        with pytest.raises(DATABASE_ERRORS):
            await listener


async def test_a_silent_first_host_does_not_hide_the_next(pair, monkeypatch):
    monkeypatch.setattr(connections, "_CONNECT_SECONDS", 2)
    await pair.promote()
    async with Database.open(pair.url(pair.old, pair.new)) as database:
        with paused(pair.old.process):
            await eventually(lambda: ports_of(database), {pair.new.port})


async def test_one_address_that_moves_is_followed(pair, monkeypatch):
    monkeypatch.setattr(connections, "_RECYCLE_SECONDS", 1)
    async with Proxy(pair.new.port) as proxy, Database.open(pair.url(proxy)) as database:
        assert isinstance(await ports_of(database), NoPrimaryError)
        proxy.target_port = pair.old.port
        assert await ports_of(database) == {pair.old.port}
        # The old primary is left running, with its connections open.
        await pair.promote()
        proxy.target_port = pair.new.port
        await eventually(lambda: ports_of(database), {pair.new.port})


async def test_a_term_does_not_go_on_after_commits_that_the_standby_never_had(pair):
    """Its next heartbeat would vouch for the lost events."""
    story = Story()
    async with (
        Ledger.open(pair.url(pair.old, pair.new)) as ledger,
        ledger.log.term("test") as term,
    ):
        await term.publish([], b"replicated")
        await pair.replicated()
        await pair.promote()
        story.ran(at(0), at(1), "ns", "pod")
        await term.publish(story.take(), b"lost")
        await pair.demote_in_place()
        story.heartbeat(at(2))
        with pytest.raises(LogError, match="lost commits"):
            await term.publish(story.take(), b"after")


async def test_the_service_loses_no_pod_in_a_failover(pair, api_server, cluster, tmp_path):
    """The standby is promoted first, so some acknowledged commits never reach it."""
    namespace = await create_namespace(cluster, unique("churn"))
    url = pair.url(pair.old, pair.new)
    async with AsyncExitStack() as held:
        service = Service(api_server, tmp_path, roles=["collector", "api"], database_url=url)
        await held.enter_async_context(service)
        await service.caught_up()
        await pair.replicated()
        async with Churn(cluster, namespace, every=0.25, held=1) as churn:
            await pair.promote()
            await churn.turn_over(2)
            await service.caught_up()
            await pair.restart_as_standby()
            await churn.turn_over(2)
        await eventually(lambda: service.answers("/api/v1/status"))
        await churn.require_billed(service.get)
        await eventually(lambda: service.answers("/readyz"))
    assert await ask(pair.new, f"SELECT count(*) FROM accounts WHERE namespace = '{namespace}'")


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("u:p%40@a/db?x=%2F", ["u:p%40@a/db?x=%2F"]),
        ("u:p,@a:1,[::1]/db?x=%2F", ["u:p,@a:1/db?x=%2F", "u:p,@[::1]/db?x=%2F"]),
        ("u@/db?host=a,b&port=1,2", ["u@/db?host=a&port=1", "u@/db?host=b&port=2"]),
        ("/db?host=a,a&port=1,2", ["/db?host=a&port=1", "/db?host=a&port=2"]),
        ("a,b/db?port=1", ["a/db?port=1", "b/db?port=1"]),
    ],
)
def test_each_host_keeps_the_urls_other_parts(url, expected):
    found = urls_by_host(f"postgresql://{url}").values()
    assert [each.removeprefix("postgresql://") for each in found] == expected
