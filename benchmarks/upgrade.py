"""Upgrading a large ledger that an earlier commit wrote, while pods run and the service is killed.

It fails if usage, history, a statement or a head of the chain differs afterward, or a pod is lost.
"""

import argparse
import asyncio
import os
import random
import sys
import time
from contextlib import AsyncExitStack
from pathlib import Path

import uvloop

from benchmarks.common import checkout, peak_of, scratch
from queueledger.embedded.postgres import Postgres
from queueledger.kube.client import Cluster
from queueledger.sandbox.sandbox import Sandbox
from queueledger.store.database import Database
from queueledger.store.disk_space import database_bytes
from queueledger.store.events import events_at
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
_ROWS_LEFT = "SELECT count(*) FROM (SELECT FROM events LIMIT 10000) AS rows"


async def query(url, statement):
    async with Database.open(url) as database, database.session() as driver:
        return await driver.fetch(statement, timeout=3600)


async def old_ledger(postgres, baseline, events):
    """The name of a database that the baseline has filled. It is made once."""
    name = f"old_{events}"
    if not await query(postgres.url, f"SELECT FROM pg_database WHERE datname = '{name}'"):
        await query(postgres.url, "DROP DATABASE IF EXISTS filling")
        await query(postgres.url, "CREATE DATABASE filling")
        env = os.environ | {"PYTHONPATH": f"{baseline / 'service'}:{baseline}"}
        arguments = "-c", _FILL, postgres.url_of("filling"), str(events)
        child = await asyncio.create_subprocess_exec(
            sys.executable, *arguments, env=env, cwd=baseline
        )
        assert await child.wait() == 0
        await query(postgres.url_of("filling"), "VACUUM ANALYZE")
        await query(postgres.url, f"ALTER DATABASE filling RENAME TO {name}")
    return name


async def answers(service, pod):
    """Versions differ in which of a tenant's rows get the odd cents, so costs are by tenant."""
    costs = await service.get("usage", month="2026-03", by="tenant", cluster="test", limit=10_000)
    usage = await service.get("usage", month="2026-03", by="queue", cluster="test", limit=10_000)
    statements = await service.get("statements/2026-03")
    found = [
        [(row["queue"], row["usage"]) for row in usage["rows"]],
        [(row["tenant"], row["cost"]) for row in costs["rows"]],
        [(each["tenant"], each["total"]) for each in statements["statements"]],
        statements["cut"],
    ]
    for name in ("queue/queue-1", pod):
        changes = (await service.get("history", object=name))["objects"][0]["changes"]
        found.append([(each["time"], each["action"]) for each in changes])
    assert all(found)
    return found


async def upgrade(service, url, kills):
    """Returns the peak memory. Every start is killed a little later than the one before."""
    peak, chance = 0, random.Random(1)
    for number in range(kills):
        await service.start("/healthz")
        await asyncio.sleep(chance.uniform(0.5, 1.5) * 2**number)
        peak = max(peak, peak_of(service))
        await service.kill()
    await service.start("/healthz")
    while (await query(url, _ROWS_LEFT))[0][0] == 10_000:
        await asyncio.sleep(1)
    await eventually(lambda: service.answers("/readyz"), seconds=600)
    await service.cli("compact")
    return max(peak, peak_of(service))


async def size_of(url):
    async with Database.open(url) as database, database.session() as driver:
        return await database_bytes(driver) / 1e6


async def main(baseline, events, kills, keep):
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(scratch())
        postgres = await stack.enter_async_context(Postgres(keep or folder / "ledgers"))
        template = await old_ledger(postgres, baseline, events)
        await query(postgres.url, "DROP DATABASE IF EXISTS upgraded")
        await query(
            postgres.url, f"CREATE DATABASE upgraded TEMPLATE {template} STRATEGY file_copy"
        )
        url = postgres.url_of("upgraded")
        heads, before = await query(url, "TABLE partitions"), await size_of(url)

        sandbox = await stack.enter_async_context(Sandbox(folder / "sandbox"))
        admin = await stack.enter_async_context(Cluster.connect(sandbox.api_server.kubeconfig))
        settings = {"database_url": url, "cluster_name": "live", "lease_seconds": 4}
        roles = ["collector", "projector", "api"]
        service = Service(sandbox.api_server, folder, roles=roles, **settings)
        service.env["PYTHONPATH"] = str(baseline / "service")
        await stack.enter_async_context(service)
        [(pod,)] = await query(url, "SELECT max(subject) FROM events WHERE subject < 'Pod/nt'")
        expected = await answers(service, pod)
        async with Churn(admin, await create_namespace(admin, "churn")) as churn:
            await churn.turn_over()
            await service.stop()
            del service.env["PYTHONPATH"]
            service.env["QUEUELEDGER_COMPACTION_SECONDS"] = "1"
            began = time.perf_counter()
            peak = await upgrade(service, url, kills)
            seconds = time.perf_counter() - began

        await churn.require_billed(
            lambda *path, **given: service.get(*path, **given, cluster="live")
        )
        assert await answers(service, pod) == expected
        async with Database.open(url) as database, database.session() as driver:
            for end in heads:
                [last] = await events_at(driver, end["partition"], [end["sequence"]])
                assert last.chain == end["head"]
        await service.cli("audit", "verify", "--no-ledger")
        log = service.log.read_text().splitlines()
        reports = sum("migrating" in line or "compaction is" in line for line in log)
        print(
            f"{sum(end['sequence'] for end in heads):,} events, {kills} kills: {seconds:.0f} s,"
            f" from {before:,.0f} MB to {await size_of(url):,.0f} MB, with at most {peak:.0f} MB of"
            f" memory and {reports} lines of progress. All {churn.created} pods were billed."
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", type=checkout, help="a checkout of commit e1dac6b")
    parser.add_argument("--events", type=int, default=5_000_000, help="at most 5,700,000")
    parser.add_argument("--kills", type=int, default=6)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the old ledger")
    options = parser.parse_args()
    uvloop.run(main(options.baseline, options.events, options.kills, options.keep))
