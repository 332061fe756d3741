"""From a PodGroup's change to its queue's status: the Kafka path against Volcano's controller.

The peer is the NamespaceQueue controller of Volcano's pull request 5590, from VOLCANO_BIN_DIR.
queueledger has no client rate limit, so the peer also runs with its own lifted. Both use our
NamespaceQueue CRD. A delay runs from sending the change, so it includes our admission policies.
"""

import argparse
import asyncio
import copy
import random
import time
from collections import Counter, defaultdict, deque
from contextlib import asynccontextmanager, nullcontext

import uvloop
from tabulate import tabulate

from benchmarks.common import (
    cpu_seconds,
    each,
    family_cpu_seconds,
    peak_megabytes,
    percentile,
    race,
    scratch,
)
from queueledger.domain.conditions import condition_of
from queueledger.embedded.process import Process, free_port
from queueledger.installation.crds import install_crds
from queueledger.installation.install import install
from queueledger.kube.informer import Informer, key_of
from queueledger.kube.resources import NAMESPACE_QUEUES, POD_GROUPS, QUEUES
from queueledger.sandbox import contents
from queueledger.sandbox.crds import VOLCANO_CRDS
from queueledger.sandbox.sandbox import Sandbox
from queueledger.sandbox.stand_ins import StandInQueueController
from queueledger.sandbox.volcano import volcano_bin_dir
from queueledger.settings import Settings
from queueledger.store.queue_stats import PHASES
from tests.support.objects import create_group, create_namespace
from tests.support.service import Service
from tests.support.waiting import eventually
from tests.support.writes import writes

QUEUE = "train"


def native_crds():
    """The sandbox's, with the two changes that the pull request makes to them."""
    crds = {crd["spec"]["names"]["kind"]: crd for crd in copy.deepcopy(VOLCANO_CRDS)}

    def spec(kind):
        return crds[kind]["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]

    spec("Queue")["properties"]["allowedNamespaces"] = {
        "type": "array",
        "items": {"type": "string"},
    }
    spec("PodGroup")["properties"]["queue"] = {"type": "string"}
    return list(crds.values())


class Peer:
    down_seconds = 0

    def __init__(self, sandbox, program, lifted):
        self.name = f"Volcano, {'rate limit lifted' if lifted else 'defaults'}"
        self._sandbox = sandbox
        self._command = [
            program,
            f"--kubeconfig={sandbox.kubeconfig}",
            "--leader-elect=false",
            "--feature-gates=NamespaceQueue=true",
            "--controllers=+namespacequeue-controller",
            *(["--kube-api-qps=100000", "--kube-api-burst=100000"] if lifted else []),
        ]

    async def install(self):
        await contents.install_crds(self._sandbox.cluster, native_crds())
        await install_crds(self._sandbox.cluster)
        return {"spec": {"parent": "root", "allowedNamespaces": ["*"]}}

    def admitting(self):
        return nullcontext()

    def stores(self):
        return []

    async def ready(self):
        pass

    @asynccontextmanager
    async def running(self):
        process = Process("Volcano", self._command, self._sandbox.directory / "controller.log")
        await process.start(lambda: asyncio.sleep(0, True))
        try:
            yield process.pid
        finally:
            await process.stop()


class Ours:
    name = "queueledger"
    down_seconds = Settings().behind_seconds

    def __init__(self, sandbox):
        self._sandbox = sandbox
        self._settings = {"admission_port": free_port(), "data_dir": sandbox.directory / "data"}

    async def install(self):
        settings = Settings(**self._settings)
        url = f"https://127.0.0.1:{settings.admission_port}"
        await install(self._sandbox.cluster, settings, url=url)
        annotations = {"queueledger.io/allowed-namespaces": "*"}
        return {
            "metadata": {"name": "pool", "annotations": annotations},
            "spec": {"parent": "root"},
        }

    def admitting(self):
        return self._service(["admission"])

    def stores(self):
        return [self._sandbox.postgres.process.pid, self._sandbox.kafka.process.pid]

    async def ready(self):
        await self._running.caught_up()

    @asynccontextmanager
    async def running(self):
        self._running = service = self._service([])
        await service.start("/healthz")
        try:
            yield service.process.pid
        finally:
            await service.stop()

    def _service(self, roles):
        sandbox = self._sandbox
        return Service(
            sandbox.api_server,
            sandbox.directory,
            roles=roles,
            database_url=sandbox.postgres.url,
            kafka_bootstrap=sandbox.kafka.bootstrap,
            namespace="queueledger-system",
            watch_seconds=None,
            refresh_seconds=None,
            seal_seconds=1,
            **self._settings,
        )


class Trial:
    def __init__(self, sandbox, side, sizes):
        self.sandbox, self.cluster, self.side, self.sizes = sandbox, sandbox.cluster, side, sizes
        self.namespaces = [f"ns-{number}" for number in range(sizes.queues)]
        self.groups = [(ns, f"job-{n}") for n in range(sizes.each) for ns in self.namespaces]
        random.Random(1).shuffle(self.groups)
        self.running = Counter()
        self.queues = Informer(self.cluster, NAMESPACE_QUEUES)

    async def until_all(self, test):
        def done():
            queues = ((name, self.queues.get(QUEUE, name) or {}) for name in self.namespaces)
            return all(test(name, queue.get("status", {})) for name, queue in queues)

        await eventually(done, seconds=600)

    async def prepare(self):
        """Each side first makes its queues Ready. The PodGroups arrive while it is stopped."""
        cluster = self.cluster
        await cluster.create(QUEUES, {"metadata": {"name": "pool"}, **await self.side.install()})

        async def tenant(name):
            await create_namespace(cluster, name)
            metadata, spec = {"namespace": name, "name": QUEUE}, {"parent": "cluster/pool"}
            await cluster.create(NAMESPACE_QUEUES, {"metadata": metadata, "spec": spec})

        async with StandInQueueController(cluster), self.side.running():
            await self.side.ready()
            await each(tenant, self.namespaces)
            await self.until_all(
                lambda _, status: condition_of(status, "Ready").get("status") == "True"
            )
        # Long enough, at any size, for queueledger to have to prove its ledger current again.
        stopped = asyncio.ensure_future(asyncio.sleep(self.side.down_seconds))
        async with self.side.admitting():
            await each(
                lambda key: create_group(cluster, *key, f"namespace/{QUEUE}", "Pending"),
                self.groups,
            )
        await stopped

    async def until_right(self):
        def right(namespace, status):
            running = self.running[namespace]
            shown = {phase: status[phase] for phase in PHASES if status.get(phase)}
            return shown == +Counter(running=running, pending=self.sizes.each - running)

        await self.until_all(right)

    async def measure(self):
        await self.prepare()
        started = time.perf_counter()
        async with self.side.running() as pid:
            await self.until_right()
            start_seconds = time.perf_counter() - started
            await asyncio.sleep(15)
            return self.side.name, start_seconds, *await self.under_churn(pid)

    async def under_churn(self, pid):
        def spent():
            stores = sum(map(family_cpu_seconds, self.side.stores()))
            return cpu_seconds(pid), stores, cpu_seconds(self.sandbox.api_server.process.pid)

        cpu, written = spent(), await writes(self.sandbox.api_server)
        delays = await self.churn()
        await asyncio.sleep(6)  # For the writes that queueledger puts off.
        cpu = [after - before for before, after in zip(cpu, spent(), strict=True)]
        own = await writes(self.sandbox.api_server) - written - len(delays)
        await self.until_right()
        times = (percentile(delays, fraction) for fraction in (0.5, 0.99))
        return *times, own / len(delays), *cpu, peak_megabytes(pid)

    async def churn(self):
        """Set PodGroups Running at a steady rate, and time each until its queue counts it."""
        delays, patch = [], {"status": {"phase": "Running"}}
        sent = defaultdict(deque)

        def changed(_, queue):
            namespace = key_of(queue)[0]
            uncounted = self.running[namespace] - queue["status"].get("running", 0)
            while len(sent[namespace]) > max(uncounted, 0):
                delays.append(time.perf_counter() - sent[namespace].popleft())

        self.queues.subscribe(changed)
        count, started = self.sizes.rate * self.sizes.seconds, time.perf_counter()
        async with asyncio.TaskGroup() as requests:
            for number in range(count):
                namespace, name = self.groups.pop()
                await asyncio.sleep(started + number / self.sizes.rate - time.perf_counter())
                self.running[namespace] += 1
                sent[namespace].append(time.perf_counter())
                requests.create_task(
                    self.cluster.patch(POD_GROUPS, name, patch, namespace=namespace)
                )
        await eventually(lambda: len(delays), count, seconds=600)
        return delays


async def main(sizes):
    bin_dir = volcano_bin_dir()
    if bin_dir is None and sizes.sides != ["ours"]:
        raise SystemExit("set VOLCANO_BIN_DIR to the binaries of Volcano's pull request 5590")
    rows = []
    for name in sizes.sides:
        with scratch() as folder:
            sandbox = Sandbox(folder, kafka=name == "ours", crds=())
            async with sandbox:
                await contents.populate(sandbox.cluster)
                program = bin_dir and bin_dir / "vc-controller-manager"
                side = Ours(sandbox) if name == "ours" else Peer(sandbox, program, name == "lifted")
                trial = Trial(sandbox, side, sizes)
                rows.append(await race(trial.measure(), trial.queues.run()))
    print(f"{sizes.queues} queues, {sizes.queues * sizes.each:,} PodGroups, {sizes.rate} changes/s")
    header = ["", "start, s", "p50, s", "p99, s", "writes a change"]
    header += ["CPU, s", "of its stores", "of the API server", "peak MB"]
    print(
        tabulate(
            rows, header, floatfmt=("", ".1f", ".3f", ".3f", ".2f", ".1f", ".1f", ".1f", ".0f")
        )
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queues", type=int, default=500)
    parser.add_argument("--each", type=int, default=20, help="PodGroups in each queue")
    parser.add_argument("--rate", type=int, default=100)
    parser.add_argument("--seconds", type=int, default=20)
    sides = ["defaults", "lifted", "ours"]
    parser.add_argument("--sides", nargs="+", choices=sides, default=sides)
    uvloop.run(main(parser.parse_args()))
