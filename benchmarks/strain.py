"""Two strains: a tenant that flaps a PodGroup, and a backlog while Kafka does not answer.

The collector gets pods and PodGroups from a recording, since the local API server cannot write that
fast. The log has one partition, so the tenants share everything.
"""

import argparse
import asyncio
import itertools
import json
import random
import time
from contextlib import AsyncExitStack

import aiohttp
import uvloop

from benchmarks.common import megabytes, peak_megabytes, percentile, scratch
from benchmarks.queues import Bench
from benchmarks.recording import lives, record_life, replaying
from queueledger.domain.instants import FOREVER
from queueledger.kube.credentials import load_credentials
from queueledger.sandbox.sandbox import Sandbox
from queueledger.settings import Role
from queueledger.store.database import Database
from queueledger.supervision import first_of
from tests.faults.faults import paused
from tests.support.objects import create_group
from tests.support.queues import Site, gpus
from tests.support.waiting import eventually

TENANTS = QUIET, FLAPPING = "quiet", "flapping"
OUTAGE_SECONDS = 45
"""Longer than the collector waits for an answer."""
_PHASE = "SELECT phase FROM records WHERE namespace = $1 AND kind = 'PodGroup'"


class Groups:
    """One PodGroup for each tenant."""

    def __init__(self, session, objects, ledger):
        self._session, self._objects, self._ledger = session, objects, ledger
        self._versions = itertools.count(2)
        self._in_order = asyncio.Lock()
        self.flaps = 0

    async def set(self, tenant, *phases):
        group, lines = self._objects[tenant], []
        async with self._in_order:
            for phase in phases:
                group["metadata"]["resourceVersion"] = str(next(self._versions))
                group["status"] = {"phase": phase}
                lines.append(json.dumps({"type": "MODIFIED", "object": group}) + "\n")
            await self._session.post("/tell/podgroups", data="".join(lines))

    async def delays(self, samples):
        """From each change of the quiet tenant's until the ledger has it."""
        found, pause = [], random.Random(1)
        for phase in itertools.islice(itertools.cycle(["Pending", "Running"]), samples):
            await asyncio.sleep(pause.uniform(0.05, 0.15))
            began = time.perf_counter()
            await self.set(QUIET, phase)
            async with asyncio.timeout(30):
                while await self._ledger.fetchval(_PHASE, QUIET) != phase:
                    await asyncio.sleep(0.002)
            found.append(time.perf_counter() - began)
        return found

    async def flap(self, rate):
        began, phases = time.perf_counter(), itertools.cycle(["Pending", "Inqueue", "Running"])
        while True:
            await asyncio.sleep(0.01)
            due = int((time.perf_counter() - began) * rate) - self.flaps
            await self.set(FLAPPING, *itertools.islice(phases, due))
            self.flaps += due


async def flapping(site, bench, session, url, rate):
    await eventually(bench.informer.synced.is_set)
    objects = {}
    for tenant in TENANTS:
        await bench.create(tenant, "top")
        objects[tenant] = await create_group(site.admin, tenant, "job", "namespace/top")
    async with Database.open(url) as database, database.session() as ledger:
        groups = Groups(session, objects, ledger)
        await groups.delays(20)
        alone, beside = (
            await groups.delays(100),
            await first_of(groups.delays(100), groups.flap(rate)),
        )
    for label, delays in (("alone", alone), (f"beside {rate} flaps a second", beside)):
        p50, p99 = (percentile(delays, fraction) * 1000 for fraction in (0.5, 0.99))
        print(f"a change to the ledger, {label}: p50 {p50:.0f} ms, p99 {p99:.0f} ms")


async def outage(sandbox, collector, session, lines, pods):
    before, backlog = megabytes(collector), b"".join(lives(lines, range(pods), 500))
    with paused(sandbox.kafka.process):
        await session.post("/tell/pods", data=backlog)
        await asyncio.sleep(OUTAGE_SECONDS)
        during = peak_megabytes(collector)

    async with Database.open(sandbox.postgres.url) as database:

        async def ended():
            await asyncio.sleep(1)
            async with database.snapshot() as connection:
                query = f"SELECT count(*) FROM records WHERE kind = 'Pod' AND until < {FOREVER}"
                return (await connection.exec_driver_sql(query)).scalar()

        await eventually(ended, pods, seconds=600)
    print(
        f"the collector: {before:.0f} MB; at most {during:.0f} MB with {len(backlog) / 1e6:.0f} MB "
        f"waiting, and {peak_megabytes(collector):.0f} MB until all {pods:,} pods were recorded"
    )


async def main(sizes):
    async with AsyncExitStack() as held:
        folder = held.enter_context(scratch())
        sandbox = await held.enter_async_context(Sandbox(folder, kafka=True, durable=False))
        lines = await record_life(sandbox.cluster)
        site = await held.enter_async_context(Site(sandbox.api_server, folder))
        kinds = "pods", "nodes", "podgroups"
        replay = replaying(folder, lines, real=sandbox.kubeconfig, kinds=kinds)
        kubeconfig = await held.enter_async_context(replay)
        settings = {
            "database_url": sandbox.postgres.url,
            "kafka_bootstrap": sandbox.kafka.bootstrap,
            "partitions": 1,
            "watch_seconds": None,
            "refresh_seconds": None,
        }
        others = [role for role in Role if role is not Role.COLLECTOR]
        collector = site.service(roles=[Role.COLLECTOR], **settings)
        collector.env["KUBECONFIG"] = str(kubeconfig)
        for service in (collector, site.service(roles=others, **settings)):
            await held.enter_async_context(service)
        host = (await load_credentials(kubeconfig)).host
        session = await held.enter_async_context(aiohttp.ClientSession(host, raise_for_status=True))
        bench = Bench(site, await site.parent(**gpus(10**6, 10**6, 10**6)))
        measuring = flapping(site, bench, session, sandbox.postgres.url, sizes.rate)
        await first_of(measuring, bench.informer.run())
        await outage(sandbox, collector.process.pid, session, lines, sizes.pods)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=int, default=500, help="flaps a second")
    parser.add_argument("--pods", type=int, default=30_000, help="whole lives in the backlog")
    uvloop.run(main(parser.parse_args()))
