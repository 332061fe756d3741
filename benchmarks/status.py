"""From a PodGroup's change to its queue's status, against Volcano's own controller.

The peer is the NamespaceQueue controller of Volcano's pull request 5590, from VOLCANO_BIN_DIR, with
its client's rate limit lifted. Both sides use our NamespaceQueue CRD. A delay runs from sending the
change, so it includes our admission policies. The sides take turns, and each figure is a median.
"""

import argparse
import asyncio
import copy
import random
import re
import sys
import time
from collections import Counter, defaultdict, deque
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from statistics import median

import uvloop
from tabulate import tabulate

from benchmarks.common import (
    cpu_seconds,
    each,
    peak_megabytes,
    percentile,
    scratch,
)
from queueledger.domain.conditions import condition_of
from queueledger.domain.queues.model import PHASES
from queueledger.embedded.process import Process, free_port
from queueledger.installation.crds import install_crds
from queueledger.installation.install import install
from queueledger.kube.informer import Informer, key_of
from queueledger.kube.resources import NAMESPACE_QUEUES, POD_GROUPS, QUEUES
from queueledger.sandbox import initial_objects
from queueledger.sandbox.crds import VOLCANO_CRDS
from queueledger.sandbox.sandbox import Sandbox
from queueledger.sandbox.stand_ins import StandInQueueController
from queueledger.sandbox.volcano import volcano_bin_dir
from queueledger.settings import Settings
from tests.support.objects import create_group, create_namespace
from tests.support.service import Service
from tests.support.waiting import eventually
from tests.support.writes import writes

QUEUE = "train"
BURST_GROUPS, BURST_QUEUES = 2000, 20
QUIET_SECONDS = 6
"""Longer than a watch period, so that a phase pays for all its NamespaceUsages and no other's."""
_STATUS_WRITES = re.compile(
    r'^apiserver_request_total.*resource="namespacequeues".*subresource="status".* (\d+)$', re.M
)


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
    name = "Volcano"

    def __init__(self, sandbox, program):
        self._sandbox = sandbox
        self._command = [
            program,
            f"--kubeconfig={sandbox.kubeconfig}",
            "--leader-elect=false",
            "--feature-gates=NamespaceQueue=true",
            "--controllers=+namespacequeue-controller",
            "--kube-api-qps=100000",
            "--kube-api-burst=100000",
        ]

    async def install(self):
        await initial_objects.install_crds(self._sandbox.cluster, native_crds())
        await install_crds(self._sandbox.cluster)
        return {"spec": {"parent": "root", "allowedNamespaces": ["*"]}}

    def admitting(self):
        return nullcontext()

    def recording(self):
        return nullcontext()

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

    @asynccontextmanager
    async def recording(self):
        """The roles that keep the ledger run too, but the counts do not pass through them."""
        async with self._service(["collector", "projector", "api"]) as service:
            await service.caught_up()
            yield

    @asynccontextmanager
    async def running(self):
        service = self._service(["reconciler"])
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
    """One side's cluster."""

    def __init__(self, sandbox, side, sizes):
        self.sandbox, self.cluster, self.side, self.sizes = sandbox, sandbox.cluster, side, sizes
        self.namespaces = [f"ns-{number}" for number in range(sizes.queues)]
        self.groups = [(ns, f"job-{n}") for n in range(sizes.each) for ns in self.namespaces]
        crowd = range(BURST_GROUPS // BURST_QUEUES)
        self.crowd = [(ns, f"burst-{n}") for n in crowd for ns in self.namespaces[:BURST_QUEUES]]
        self.phases = dict.fromkeys([*self.groups, *self.crowd], "Pending")
        self.counts = defaultdict(Counter)
        for namespace, _ in self.phases:
            self.counts[namespace]["pending"] += 1
        self.queues = Informer(self.cluster, NAMESPACE_QUEUES)
        self._chance = random.Random(1)

    async def until_all(self, test):
        def done():
            queues = ((name, self.queues.get(QUEUE, name) or {}) for name in self.namespaces)
            return all(test(name, queue.get("status", {})) for name, queue in queues)

        async with asyncio.timeout(600):
            while not done():
                await asyncio.sleep(0.02)

    def is_right(self, namespace, status):
        return all(status.get(phase, 0) == self.counts[namespace][phase] for phase in PHASES)

    async def prepare(self):
        cluster = self.cluster
        await cluster.create(QUEUES, {"metadata": {"name": "pool"}, **await self.side.install()})

        async def tenant(name):
            await create_namespace(cluster, name)
            metadata, spec = {"namespace": name, "name": QUEUE}, {"parent": "cluster/pool"}
            await cluster.create(NAMESPACE_QUEUES, {"metadata": metadata, "spec": spec})

        async with StandInQueueController(cluster), self.side.admitting():
            async with self.side.running():
                await each(tenant, self.namespaces)
                await self.until_all(
                    lambda _, status: condition_of(status, "Ready").get("status") == "True"
                )
            await each(
                lambda key: create_group(cluster, *key, f"namespace/{QUEUE}", "Pending"),
                list(self.phases),
            )

    def flip(self, key):
        """Pending becomes Running, and Running Pending. Returns the request, yet to be sent."""
        was = self.phases[key]
        self.phases[key] = now = "Running" if was == "Pending" else "Pending"
        self.counts[key[0]].update({was.lower(): -1, now.lower(): 1})
        return self.cluster.patch(POD_GROUPS, key[1], {"status": {"phase": now}}, namespace=key[0])

    async def measure(self):
        """Every queue's status is wrong at the start, since a PodGroup changed meanwhile."""
        await each(self.flip, self.groups[: len(self.namespaces)])
        async with self.side.recording():
            started = time.perf_counter()
            async with self.side.running() as pid:
                await self.until_all(self.is_right)
                start = time.perf_counter() - started
                await self.until_quiet()
                churn = await self.under_churn(pid)
                await self.until_quiet()
                return start, *churn, *await self.burst(), peak_megabytes(pid)

    async def until_quiet(self):
        before = None
        while before != (before := await writes(self.sandbox.api_server)):
            await asyncio.sleep(QUIET_SECONDS)

    async def under_churn(self, pid):
        """CPU includes whatever the side writes afterward for these changes."""
        cpu = cpu_seconds(pid)
        delays = await self.churn()
        await self.until_quiet()
        spent = (cpu_seconds(pid) - cpu) / len(delays)
        return *(1000 * percentile(delays, share) for share in (0.5, 0.99)), 1000 * spent

    async def churn(self):
        """Set PodGroups Running at a steady rate, and time each until its queue counts it."""
        delays, sent = [], defaultdict(deque)

        def changed(_, queue):
            namespace = key_of(queue)[0]
            uncounted = self.counts[namespace]["running"] - queue["status"].get("running", 0)
            while len(sent[namespace]) > max(uncounted, 0):
                delays.append(time.perf_counter() - sent[namespace].popleft())

        count = self.sizes.rate * self.sizes.seconds
        pending = [key for key in self.groups if self.phases[key] == "Pending"]
        with self.queues.listeners.added(changed):
            started = time.perf_counter()
            async with asyncio.TaskGroup() as requests:
                for number, key in enumerate(self._chance.sample(pending, count)):
                    await asyncio.sleep(started + number / self.sizes.rate - time.perf_counter())
                    sent[key[0]].append(time.perf_counter())
                    requests.create_task(self.flip(key))
            await eventually(lambda: len(delays), count, seconds=600)
        return delays

    async def burst(self):
        """The status writes, refused ones too, and the seconds until every status is right."""
        before, started = await self.status_writes(), time.perf_counter()
        await each(self.flip, self.crowd)
        await self.until_all(self.is_right)
        seconds = time.perf_counter() - started
        return await self.status_writes() - before, seconds

    async def status_writes(self):
        async with await self.cluster.open("GET", "/metrics") as response:
            return sum(map(int, _STATUS_WRITES.findall(await response.text())))


async def main(sizes):
    if (bin_dir := volcano_bin_dir()) is None:
        raise SystemExit("set VOLCANO_BIN_DIR to the binaries of Volcano's pull request 5590")
    async with AsyncExitStack() as held:
        trials = []
        for is_ours in (False, True):
            sandbox = Sandbox(held.enter_context(scratch()), kafka=is_ours, crds=())
            await held.enter_async_context(sandbox)
            await initial_objects.populate(sandbox.cluster)
            side = Ours(sandbox) if is_ours else Peer(sandbox, bin_dir / "vc-controller-manager")
            trials.append(trial := Trial(sandbox, side, sizes))
            held.callback(asyncio.ensure_future(trial.queues.run()).cancel)
            await trial.prepare()
        runs = defaultdict(list)
        for _ in range(sizes.runs):
            for trial in trials:
                runs[trial].append(await trial.measure())
                print(trial.side.name, *(f"{n:.2f}" for n in runs[trial][-1]), file=sys.stderr)
    peer, ours = ([median(column) for column in zip(*runs[each], strict=True)] for each in trials)
    names = ["start, s", "p50, ms", "p99, ms", "CPU for each change, ms"]
    names += ["a burst's status writes", "a burst settled, s", "peak MB"]
    rows = [(name, a, b, b / a) for name, a, b in zip(names, peer, ours, strict=True)]
    print(f"{sizes.queues} queues, {len(trial.phases):,} PodGroups, {sizes.rate} changes a second")
    print(tabulate(rows, ["", "Volcano", "queueledger", "ratio"], floatfmt=".2f"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queues", type=int, default=500)
    parser.add_argument("--each", type=int, default=16, help="PodGroups in each queue")
    parser.add_argument("--rate", type=int, default=50)
    parser.add_argument("--seconds", type=int, default=15)
    parser.add_argument("--runs", type=int, default=5)
    uvloop.run(main(parser.parse_args()))
