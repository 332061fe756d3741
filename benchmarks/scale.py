"""Each role's memory and idle CPU on the largest cluster: 150,000 live pods and 5,000 queues.

Queues, mirrors and PodGroups are on a real API server. It cannot hold that many pods here, so the
collector gets pods and nodes from a recording.
"""

import argparse
import asyncio
import time
from contextlib import AsyncExitStack

import uvloop
from tabulate import tabulate

from benchmarks.common import cpu_seconds, each, megabytes, peak_megabytes, race, scratch
from benchmarks.queues import Bench
from benchmarks.recording import record_life, replaying
from queueledger.cluster.resources import NAMESPACE_QUEUES
from queueledger.sandbox.sandbox import Sandbox
from queueledger.sandbox.stand_ins import StandInQueueController
from queueledger.settings import Role
from tests.support.objects import GPU, create_group
from tests.support.queues import Site, gpus
from tests.support.waiting import eventually

QUEUES_EACH = 10
IDLE_SECONDS = 30


async def fill(site, bench, namespaces, pods):
    await eventually(bench.informer.synced.is_set)
    await bench.fill(namespaces, QUEUES_EACH)

    async def job(number):
        queue = f"namespace/q{1 + number // namespaces % (QUEUES_EACH - 1)}"
        namespace = f"team-{number % namespaces}"
        await create_group(site.admin, namespace, f"job-{number}", queue, "Running")

    await each(job, range(pods // 10))


async def allocated(cluster):
    tops = await cluster.list(NAMESPACE_QUEUES, fieldSelector="metadata.name=top")
    await asyncio.sleep(2)
    return sum(int(top["status"].get("allocated", {}).get(GPU, 0)) for top in tops)


async def measure(services):
    pids = {role: service.process.pid for role, service in services.items()}
    before = {role: cpu_seconds(pid) for role, pid in pids.items()}
    await asyncio.sleep(IDLE_SECONDS)
    return [
        (
            *(role, megabytes(pid), peak_megabytes(pid)),
            100 * (cpu_seconds(pid) - before[role]) / IDLE_SECONDS,
        )
        for role, pid in pids.items()
    ]


async def main(pods, queues):
    namespaces = queues // QUEUES_EACH
    async with AsyncExitStack() as held:
        folder = held.enter_context(scratch())
        sandbox = await held.enter_async_context(Sandbox(folder, kafka=True, durable=False))
        lines = await record_life(sandbox.cluster)
        site = await held.enter_async_context(Site(sandbox.api_server, folder))
        settings = {
            "database_url": sandbox.postgres.url,
            "kafka_bootstrap": sandbox.kafka.bootstrap,
            "watch_seconds": None,
            # So that no refresh falls within the idle time.
            "refresh_seconds": 86400,
        }
        services = {role: site.service(roles=[role], **settings) for role in Role}
        async with StandInQueueController(site.admin):
            for role in (Role.ADMISSION, Role.RECONCILER):
                await held.enter_async_context(services[role])
            bench = Bench(site, await site.parent(**gpus(10**6, 10**6, 10**6)))
            await race(fill(site, bench, namespaces, pods), bench.informer.run())
        replay = replaying(
            folder, lines, listed=pods, namespaces=namespaces, real=sandbox.kubeconfig
        )
        services[Role.COLLECTOR].env["KUBECONFIG"] = str(await held.enter_async_context(replay))
        started = time.perf_counter()
        for role in (Role.COLLECTOR, Role.PROJECTOR, Role.API):
            await held.enter_async_context(services[role])
        await eventually(lambda: allocated(sandbox.cluster), pods, seconds=900)
        seconds = time.perf_counter() - started
        for path in ("usage", "queues", "pending"):
            await services[Role.API].get(path)
        await asyncio.sleep(IDLE_SECONDS)
        rows = await measure(services)
    print(f"{pods:,} pods and {queues:,} queues; adopted and shown in status in {seconds:.0f} s")
    header = ["role", "MB", "peak MB", "idle, % of a core"]
    print(tabulate(rows, header, floatfmt=("", ".0f", ".0f", ".1f")))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pods", type=int, default=150_000)
    parser.add_argument("--queues", type=int, default=5000)
    sizes = parser.parse_args()
    uvloop.run(main(sizes.pods, sizes.queues))
