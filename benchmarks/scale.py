"""Each role's memory and idle CPU at the largest size: 150,000 pods, 5,000 Nodes and queues.

Queues, mirrors and PodGroups are on a real API server. It cannot hold that many pods here, so the
collector gets pods and nodes from a recording.
"""

import argparse
import asyncio
import operator
import time
from contextlib import AsyncExitStack

import uvloop
from tabulate import tabulate

from benchmarks.common import cpu_seconds, each, megabytes, peak_megabytes, scratch
from benchmarks.queues import Bench
from benchmarks.recording import record_life, replaying
from queueledger.kube.resources import NAMESPACE_QUEUES
from queueledger.sandbox.sandbox import Sandbox
from queueledger.settings import Role, Settings
from queueledger.supervision import first_of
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


async def measure(services, period):
    """Over one refresh period: its quietest stretch is idleness, and the rest is the refresh."""
    pids = {role: service.process.pid for role, service in services.items()}
    spent = {role: [] for role in pids}
    for _ in range(period + 1):
        for role, pid in pids.items():
            spent[role].append(cpu_seconds(pid))
        await asyncio.sleep(1)
    rows = []
    for role, cpu in spent.items():
        idle = min(map(operator.sub, cpu[IDLE_SECONDS:], cpu, strict=False)) / IDLE_SECONDS
        refresh = cpu[-1] - cpu[0] - idle * period
        usual = idle + refresh / Settings().refresh_seconds
        memory = megabytes(pids[role]), peak_megabytes(pids[role])
        rows.append((role, *memory, 100 * idle, refresh, 100 * usual))
    return rows


async def prepared(held, sizes):
    """The sandbox and its roles, of which only admission and the reconciler have started."""
    namespaces = sizes.queues // QUEUES_EACH
    folder = held.enter_context(scratch())
    sandbox = await held.enter_async_context(Sandbox(folder, kafka=True, durable=False))
    lines = await record_life(sandbox.cluster)
    site = await held.enter_async_context(Site(sandbox.api_server, folder))
    settings = {
        "database_url": sandbox.postgres.url,
        "kafka_bootstrap": sandbox.kafka.bootstrap,
        "watch_seconds": None,
        "refresh_seconds": sizes.refresh,
    }
    services = {role: site.service(roles=[role], **settings) for role in Role}
    for role in (Role.ADMISSION, Role.RECONCILER):
        await held.enter_async_context(services[role])
    bench = Bench(site, await site.parent(**gpus(10**6, 10**6, 10**6)))
    await first_of(fill(site, bench, namespaces, sizes.pods), bench.informer.run())
    replay = replaying(
        folder, lines, listed=sizes.pods, namespaces=namespaces, real=sandbox.kubeconfig
    )
    services[Role.COLLECTOR].env["KUBECONFIG"] = str(await held.enter_async_context(replay))
    return sandbox, services


async def main(sizes):
    async with AsyncExitStack() as held:
        sandbox, services = await prepared(held, sizes)
        started = time.perf_counter()
        for role in (Role.COLLECTOR, Role.PROJECTOR, Role.API):
            await held.enter_async_context(services[role])
        await eventually(lambda: allocated(sandbox.cluster), sizes.pods, seconds=900)
        seconds = time.perf_counter() - started
        for path in ("usage", "capacity", "queues", "pending"):
            await services[Role.API].get(path)
        rows = await measure(services, sizes.refresh)
    print(f"{sizes.pods:,} pods and {sizes.queues:,} queues; in status after {seconds:.0f} s")
    header = ["role", "MB", "peak MB", "idle, % of a core", "a refresh, CPU s"]
    header += ["%, at the default refresh"]
    print(tabulate(rows, header, floatfmt=("", ".0f", ".0f", ".1f", ".1f", ".1f")))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pods", type=int, default=150_000)
    parser.add_argument("--queues", type=int, default=5000)
    parser.add_argument("--refresh", type=int, default=90, help="seconds; more on a busy machine")
    uvloop.run(main(parser.parse_args()))
