"""Create to Ready, and admission, with 2,000 NamespaceQueues under one parent.

    python -m benchmarks.queues [--queues 2000] [--namespaces 100]

The reconciler and admission run in one process, against a real API server. A stand-in opens new
Queues, as Volcano's controller would. Each figure is also taken on the nearly empty cluster.
"""

import asyncio
import ssl
import time
from collections import defaultdict

import aiohttp
import cyclopts
import uvloop

from benchmarks.common import each, percentile, scratch
from queueledger.domain.conditions import condition_of
from queueledger.installation.certificates import CERTIFICATE, certificate_folder
from queueledger.kube.informer import Informer, key_of
from queueledger.kube.resources import NAMESPACE_QUEUES, NAMESPACES, POD_GROUPS
from queueledger.sandbox.api_server import ApiServer
from queueledger.sandbox.etcd import Etcd
from queueledger.sandbox.initial_objects import populate
from queueledger.sandbox.stand_ins import StandInQueueController
from tests.support.queues import Site, Tenant, gpus
from tests.support.waiting import eventually


class Bench:
    def __init__(self, site, parent):
        self.site = site
        self.parent = parent
        self.informer = Informer(site.admin, NAMESPACE_QUEUES)
        self.ready = defaultdict(asyncio.Event)
        self.informer.subscribe(self._note)

    def _note(self, _before, queue):
        if queue and condition_of(queue.get("status", {}), "Ready").get("status") == "True":
            self.ready[key_of(queue)].set()

    async def create(self, namespace, name):
        """Seconds from the request until a watch shows the queue Ready."""
        tenant = Tenant(self.site, namespace, self.site.admin)
        if name == "top":
            await self.site.admin.create(NAMESPACES, {"metadata": {"name": namespace}})
        parent, limits = (
            (self.parent, gpus(128, 128, 128)) if name == "top" else ("top", gpus(8, 1, 1))
        )
        began = time.perf_counter()
        await tenant.create(name, parent, **limits)
        await self.ready[namespace, name].wait()
        return time.perf_counter() - began

    async def fill(self, namespaces, size):
        async def tree(number):
            await self.create(f"team-{number}", "top")
            leaves = (self.create(f"team-{number}", f"q{leaf}") for leaf in range(1, size))
            await asyncio.gather(*leaves)

        await each(tree, range(namespaces), workers=4)

    async def measure(self, stem, samples):
        """A new namespace, its first child (which changes the parent's role), and two more."""
        names = ("top", "q1", "q2", "q3")
        times = {
            "create to Ready": [
                await self.create(f"{stem}-{number}", name)
                for number in range(samples // len(names))
                for name in names
            ]
        }
        await asyncio.sleep(1)
        namespace = f"{stem}-0"
        group = {"metadata": {"namespace": namespace, "name": "probe"}}
        queue = {**group, "spec": {"parent": "top", **gpus(8, 1, 1)}}
        group["spec"] = {"queue": "namespace/q1"}
        times["webhook: workload"] = await self._webhook("/resolve", "PodGroup", group, samples * 5)
        times["webhook: NamespaceQueue"] = await self._webhook(
            "/namespacequeues", "NamespaceQueue", queue, samples * 5
        )
        for label, reference in (("ordinary Queue", "default"), ("NamespaceQueue", "namespace/q1")):
            body = {"apiVersion": POD_GROUPS.api_version, "kind": "PodGroup", **group}
            body["spec"] = {"queue": reference}
            times[f"dry-run create: {label}"] = await timed(
                lambda body=body: self.site.admin.request(
                    "POST", POD_GROUPS.path(namespace), body, params={"dryRun": "All"}
                ),
                samples * 2,
            )
        return times

    async def _webhook(self, path, kind, obj, samples):
        """Round trips over a kept TLS connection, as the API server makes them."""
        context = ssl.create_default_context(
            cafile=certificate_folder(self.site.settings) / CERTIFICATE
        )
        request = {"uid": "1", "kind": {"kind": kind}, "operation": "CREATE", "object": obj}
        review = {"request": {**request, "namespace": obj["metadata"]["namespace"]}}

        async with aiohttp.ClientSession() as session:

            async def ask():
                async with session.post(self.site.url + path, json=review, ssl=context) as answer:
                    assert (await answer.json())["response"]["allowed"]

            await ask()
            return await timed(ask, samples)


async def timed(action, samples):
    times = []
    for _ in range(samples):
        began = time.perf_counter()
        await action()
        times.append(time.perf_counter() - began)
    return times


def percentiles(times):
    return percentile(times, 0.5) * 1000, percentile(times, 0.99) * 1000


async def run(folder, queues, namespaces):
    async with (
        Etcd(folder / "etcd", durable=False) as etcd,
        ApiServer(folder / "kube-apiserver", etcd) as server,
        Site(server, folder) as site,
    ):
        await populate(site.admin)
        async with (
            StandInQueueController(site.admin),
            site.service(roles=["reconciler", "admission"], watch_seconds=5, refresh_seconds=300),
        ):
            bench = Bench(site, await site.parent(**gpus(10**6, 10**6, 10**6)))
            watching = asyncio.create_task(bench.informer.run())
            await eventually(bench.informer.synced.is_set)
            await bench.create("warm-up", "top")
            small = await bench.measure("small", 40)
            began = time.perf_counter()
            await bench.fill(namespaces, queues // namespaces)
            seconds = time.perf_counter() - began
            print(f"{queues} queues in {namespaces} namespaces Ready in {seconds:.1f} s")
            large = await bench.measure("large", 200)
            watching.cancel()
    print(f"{'ms':32}{'p50':>8}{'p99':>8}{'samples':>9}{'p50 over empty':>16}")
    for label, times in large.items():
        (p50, p99), (empty, _) = percentiles(times), percentiles(small[label])
        print(f"{label:32}{p50:8.1f}{p99:8.1f}{len(times):9}{p50 / empty:15.2f}x")


def main(*, queues: int = 2000, namespaces: int = 100):
    with scratch() as folder:
        uvloop.run(run(folder, queues, namespaces))


if __name__ == "__main__":
    cyclopts.run(main)
