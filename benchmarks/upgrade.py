"""Upgrading a large ledger that an earlier commit wrote, while pods run and the service is killed.

It fails if usage, history, a statement or a head of the chain differs afterward, if a pod is billed
wrongly, or if the service takes too much memory or is silent for too long. With --kafka, new
databases are also restored from the earlier commit's topic and archive, and must agree too.
"""

import argparse
import asyncio
import re
import time
from contextlib import AsyncExitStack
from decimal import Decimal
from functools import partial
from itertools import islice
from pathlib import Path

import uvloop

from benchmarks.common import checkout, peak_of, run_in, scratch
from queueledger.embedded.postgres import Postgres
from queueledger.kube.client import Cluster
from queueledger.sandbox.sandbox import Sandbox
from queueledger.store.database import Database
from queueledger.store.disk_space import database_bytes
from queueledger.store.events import events_at
from queueledger.store.migration import head_revision
from tests.support.churn import Churn
from tests.support.objects import create_namespace
from tests.support.service import Service
from tests.support.waiting import eventually

# The earlier commit runs this, with its own generator and projector.
_FILL = """
import asyncio, sys
from benchmarks.audit import rounds
from queueledger.billing.closer import close_month
from tests.support.money import card, rate
from tests.support.story import MARCH, Ledger, Story

async def main(url, events):
    async with Ledger.open(url) as ledger:
        for messages in rounds(events):
            await ledger.log.append(messages)
        story = Story()
        card(story, "standard", rate(), rate("cpu", "0.03"), rate("memory", "0.004", unit="1Gi"))
        story.heartbeat(MARCH + 40 * 86400)
        await ledger.tell(story)
        await close_month(ledger.database, ledger.log, "2026-03", "UTC", "finance")

asyncio.run(main(sys.argv[1], int(sys.argv[2])))
"""
_PACKED = "SELECT coalesce(sum(sequence - first_sequence + 1), 0) FROM event_blocks"
_UNPACKED = 10_000
"""The service leaves each partition's newest events until they fill a block."""
_PROGRESS = re.compile("migrating|compaction is")
_KILL_POINTS = ("migrating: step 1 of", r"holdings: [3-9]\d% copied", "building index 2 of")
_MAX_SILENT_SECONDS = 60
_MAX_MEGABYTES = 400
_ODD_CENTS = Decimal("0.03")
"""Version 0.1 rounded each of a row's three resources. Now the row is rounded whole."""


async def query(url, statement):
    async with Database.open(url) as database, database.session() as driver:
        return await driver.fetch(statement, timeout=3600)


async def old_ledger(postgres, baseline, events):
    """The name of a database that the baseline has filled. It is made once."""
    name = f"old_{events}"
    if not await query(postgres.url, f"SELECT FROM pg_database WHERE datname = '{name}'"):
        await query(postgres.url, "DROP DATABASE IF EXISTS filling")
        await query(postgres.url, "CREATE DATABASE filling")
        await run_in(baseline, _FILL, postgres.url_of("filling"), events)
        await query(postgres.url_of("filling"), "VACUUM ANALYZE")
        await query(postgres.url, f"ALTER DATABASE filling RENAME TO {name}")
    return name


async def answers(service, pod):
    usage = {"month": "2026-03", "cluster": "test", "limit": 10_000}
    found = {
        "tenants": await service.get("usage", by="tenant", **usage),
        "queues": await service.get("usage", by="queue", **usage),
        "close": await service.get("statements/2026-03"),
        "queue": await service.get("history", object="queue/queue-1"),
        "pod": await service.get("history", object=pod),
    }
    lists = "rows", "rows", "statements", "objects", "objects"
    assert all(each[name] for each, name in zip(found.values(), lists, strict=True))
    return found


def differences(old, new, path=""):
    """Every field of the old answer must be the same in the new one, which may have more."""
    if type(old) is dict and type(new) is dict and not path.endswith(".usage"):
        for name, value in old.items():
            yield from differences(value, new.get(name, "missing"), f"{path}.{name}")
    elif type(old) is list and type(new) is list and len(old) == len(new):
        for pair in zip(old, new, strict=True):
            yield from differences(*pair, path)
    elif old != new and not (
        path == ".queues.rows.cost" and abs(Decimal(old) - Decimal(new)) <= _ODD_CENTS
    ):
        yield f"{path}: {old!s:.200} became {new!s:.200}"


async def require_same(service, url, pod, expected, heads):
    found = [*islice(differences(expected, await answers(service, pod)), 5)]
    assert not found, found
    async with Database.open(url) as database, database.session() as driver:
        for end in heads:
            [last] = await events_at(driver, end["partition"], [end["sequence"]])
            assert last.chain == end["head"]


class Upgrade:
    """Starts the new version, kills it on the way, and watches its memory and its log."""

    def __init__(self, service, url, events):
        self.service, self.url, self.events = service, url, events
        self.peak = self.silence = self.reports = 0

    async def run(self, kills, old):
        """Half of the kills come in the migration, and the rest as the events are compressed."""
        early, self.began = (kills + 1) // 2, time.monotonic()
        with self.service.log.open("a+") as self._log:
            for number in range(early):
                await self._start()
                point = _KILL_POINTS[number % len(_KILL_POINTS)]
                while not re.search(point, self._said):
                    await self._wait(0.02)
                await self._kill()
                if await self._is_migrated():
                    assert number, "no kill came in the migration; give more --events"
                    early = number + 1
                    break
            await self._start()
            while not await self._is_migrated():
                await self._wait(0.2)
            self._note("the schema is migrated")
            if old.process.running:  # As a Deployment does it.
                await eventually(lambda: self.service.answers("/readyz"), seconds=60)
                await old.stop()
            for number in range(1, kills - early + 1):
                await self._until_packed((self.events - _UNPACKED) * number / (kills - early + 1))
                await self._kill()
                await self._start()
            await self._until_packed(self.events - _UNPACKED)
            self._note("the events are compressed")
        await eventually(lambda: self.service.answers("/readyz"), seconds=600)
        await self.service.cli("compact")
        self.peak = max(self.peak, peak_of(self.service))

    def _note(self, text):
        print(f"{time.monotonic() - self.began:5.0f} s  {text}", flush=True)

    async def _start(self):
        self._log.read()
        await self.service.start(probe=None)
        self._said, self._said_at = "", time.monotonic()

    async def _kill(self):
        self.peak = max(self.peak, peak_of(self.service))
        await self.service.kill()
        if await self._is_migrated():
            self._note(f"killed with {await self._packed():,} events compressed")
        else:
            self._note(f"killed after: {(self._said.splitlines() or ['its start'])[-1]}")

    async def _wait(self, seconds):
        await asyncio.sleep(seconds)
        for line in filter(_PROGRESS.search, self._log.readlines()):
            self._said, self._said_at = self._said + line, time.monotonic()
            self.reports += 1
        self.silence = max(self.silence, time.monotonic() - self._said_at)
        assert self.silence < _MAX_SILENT_SECONDS, "the service has reported no progress"

    async def _is_migrated(self):
        return (await query(self.url, "TABLE alembic_version"))[0][0] == head_revision()

    async def _packed(self):
        return (await query(self.url, _PACKED))[0][0]

    async def _until_packed(self, count):
        while await self._packed() < count:
            await self._wait(min(self.events / 1e6, 2))


async def size_of(url):
    async with Database.open(url) as database, database.session() as driver:
        return await database_bytes(driver) / 1e6


async def new_database(postgres, name, template="template0"):
    await query(postgres.url, f"DROP DATABASE IF EXISTS {name}")
    await query(postgres.url, f"CREATE DATABASE {name} TEMPLATE {template} STRATEGY file_copy")
    return postgres.url_of(name)


async def main(baseline, events, kills, keep, kafka, rolling):
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(scratch())
        postgres = await stack.enter_async_context(Postgres(keep or folder / "ledgers"))
        url = await new_database(postgres, "upgraded", await old_ledger(postgres, baseline, events))
        heads, before = await query(url, "TABLE partitions"), await size_of(url)
        [(pod,)] = await query(url, "SELECT max(subject) FROM events WHERE subject < 'Pod/nt'")

        sandbox = await stack.enter_async_context(Sandbox(folder / "sandbox", kafka=kafka))
        admin = await stack.enter_async_context(Cluster.connect(sandbox.api_server.kubeconfig))
        topic = {"kafka_bootstrap": sandbox.kafka.bootstrap} if kafka else {}
        archive = folder / "ledger.jsonl.gz"

        def service_on(url, *roles, **settings):
            settings |= {"database_url": url, "cluster_name": "live", "lease_seconds": 4}
            return Service(sandbox.api_server, folder, roles=roles, **settings)

        roles, shared = ("collector", "projector", "api"), {"namespace": "leases", **topic}
        old, service = (service_on(url, *roles, **shared) for _ in range(2))
        old.env["PYTHONPATH"] = str(baseline / "service")
        service.env["QUEUELEDGER_COMPACTION_SECONDS"] = "1"
        if kafka:
            await old.cli("rebuild", "--topic")
            await old.cli("audit", "export", archive)
        async with old:
            stack.push_async_callback(lambda: (service if service.process else old).stop())
            expected = await answers(old, pod)
            upgrade = Upgrade(service, url, sum(end["sequence"] for end in heads))
            async with Churn(admin, await create_namespace(admin, "churn")) as churn:
                await churn.turn_over()
                if not rolling:
                    await old.stop()
                await upgrade.run(kills, old)
                seconds = time.monotonic() - upgrade.began
                await churn.turn_over()

            await churn.require_billed(partial(service.get, cluster="live"))
            await require_same(service, url, pod, expected, heads)
            await service.cli("audit", "verify", "--no-ledger")
        assert upgrade.peak < _MAX_MEGABYTES, f"the service took {upgrade.peak:.0f} MB"
        print(
            f"{upgrade.events:,} events, {kills} kills: {seconds:.0f} s, from {before:,.0f} MB to"
            f" {await size_of(url):,.0f} MB, with at most {upgrade.peak:.0f} MB of memory."
            f" {upgrade.reports} lines of progress, at most {upgrade.silence:.0f} s apart."
            f" All {churn.created} pods were billed to the second, and the answers are the same."
        )

        await service.stop()
        if kafka:
            await service.cli("audit", "verify", archive)
            for name, source, settings in ("topic", "kafka", topic), ("archive", archive, {}):
                url = await new_database(postgres, "restored")
                restored = service_on(url, "api", **settings)
                await restored.cli("rebuild", "--from", source)
                async with restored:
                    await require_same(restored, url, pod, expected, heads)
                print(f"A database restored from the {name} gives the same answers.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", type=checkout, help="a checkout of commit e1dac6b")
    parser.add_argument("--events", type=int, default=5_000_000, help="at most 5,700,000")
    parser.add_argument("--kills", type=int, default=6)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the old ledger")
    parser.add_argument("--kafka", action="store_true", help="with a topic, and an archive")
    parser.add_argument("--rolling", action="store_true", help="keep the old service running")
    options = parser.parse_args()
    uvloop.run(main(**vars(options)))
