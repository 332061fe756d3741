"""One cluster with the real scheduler, which can be paused, and queueledger."""

import asyncio
import itertools
import re
import time
from contextlib import asynccontextmanager

import httpx
import yaml

from benchmarks.common import scratch
from benchmarks.waiting.scenario import PRIORITY_CLASSES
from queueledger.embedded.postgres import Postgres
from queueledger.kube.client import Cluster
from queueledger.kube.resources import CLUSTER_ROLES, CONFIG_MAPS, NODES, POD_GROUPS, PODS, QUEUES
from queueledger.queue_queries import scheduler_config
from queueledger.sandbox.api_server import ApiServer
from queueledger.sandbox.etcd import Etcd
from queueledger.sandbox.initial_objects import VOLCANO_NAMESPACE, populate
from queueledger.sandbox.volcano import Volcano, remove_webhooks
from tests.support.objects import create_namespace, pod, token_of
from tests.support.queues import CLUSTER_BINDINGS
from tests.support.service import Service

NAMESPACE = "trials"
MARKER = "marker"
_PERIOD = "40ms"
_LATER_GROUPS = ("topology", "shard", "nodeinfo")
_PAUSED = yaml.safe_dump({"actions": "backfill", "tiers": []})
_BIND = re.compile(rf"add bind task {NAMESPACE}/(\S+)-\d+-\d+$")


def configuration(mode, overcommit):
    """Volcano's shipped configuration, with the plugin for `mode`."""
    sharing = {"name": "capacity", "enableHierarchy": mode == "hierarchy"}
    second = [{"name": "drf"}, {"name": "predicates"}]
    second += [{"name": "proportion"} if mode == "proportion" else sharing]
    second += [{"name": "nodeorder"}, {"name": "binpack"}]
    if overcommit:
        second.insert(0, {"name": "overcommit", "arguments": {"overcommit-factor": overcommit}})
    first = [{"name": "priority"}, {"name": "gang"}, {"name": "conformance"}]
    tiers = [{"plugins": first}, {"plugins": second}]
    return yaml.safe_dump({"actions": "enqueue, allocate, backfill", "tiers": tiers})


async def until(condition):
    deadline = time.monotonic() + 60
    while not await condition():
        assert time.monotonic() < deadline, "the cluster did not settle"
        await asyncio.sleep(0.02)


class Scheduler:
    """It is paused through its configuration, so that its caches keep following the cluster."""

    def __init__(self, folder):
        self._folder = folder
        self._log = (folder / "vc-scheduler.log").open()
        self._rest = ""
        self._cycles = self._loads = 0
        self._bound = []

    async def run(self, config):
        """Until it has nothing more to do. Returns the job of each pod that it bound, in order."""
        await self._pass(2)
        self._bound = []
        await self._load(config)
        seen = None
        while seen != len(self._bound):
            seen = len(self._bound)
            await self._pass(2)
        await self._load(_PAUSED)
        return self._bound

    async def _load(self, config):
        self._read()
        loads = self._loads
        (written := self._folder / "next.conf").write_text(config)
        written.replace(self._folder / "scheduler" / "volcano-scheduler.conf")
        await self._until(lambda: self._loads > loads)

    async def _pass(self, cycles):
        self._read()
        end = self._cycles + cycles
        await self._until(lambda: self._cycles >= end)

    async def _until(self, condition):
        async def check():
            self._read()
            return condition()

        await until(check)

    def _read(self):
        *lines, self._rest = (self._rest + self._log.read()).split("\n")
        for line in lines:
            self._cycles += "End scheduling" in line
            self._loads += "Finished loading scheduler config" in line
            if match := _BIND.search(line):
                self._bound.append(match[1])


class Rig:
    def __init__(self, cluster, scheduler, http):
        self.cluster, self.scheduler, self._http = cluster, scheduler, http
        self._serial, self._published = itertools.count(1), None

    async def ask(self, path, **params):
        answer = await self._http.get(path, params=params)
        return answer.raise_for_status().json()

    async def publish(self, config):
        """Show queueledger the configuration that the scheduler runs with when it is not paused."""
        if config != self._published:
            data = {"data": {"volcano-scheduler.conf": config}}
            name = "volcano-scheduler-configmap"
            await self.cluster.patch(CONFIG_MAPS, name, data, namespace=VOLCANO_NAMESPACE)
            await asyncio.sleep(scheduler_config.CACHE_SECONDS)
            self._published = config

    async def caught_up(self):
        """Each kind reaches the ledger in order. A marker gets there sooner than a heartbeat."""
        serial, cluster = next(self._serial), self.cluster
        name = f"{MARKER}-{serial}"
        body = pod(NAMESPACE, name, {"cpu": "1"}, group=MARKER, node="")
        await asyncio.gather(
            cluster.create(PODS, body),
            cluster.patch(POD_GROUPS, MARKER, {"spec": {"minMember": serial}}, namespace=NAMESPACE),
            cluster.patch(QUEUES, "default", {"spec": {"priority": serial}}),
        )

        async def arrived():
            found = await self._http.get("why", params={"podgroup": name, "namespace": NAMESPACE})
            return (
                found.is_success
                and found.json()["podgroup"]["min_member"] == serial
                and (await self.ask("queues", queue="default"))["rows"][0]["priority"] == serial
            )

        await until(arrived)


async def _without_events(cluster, server, path):
    """A kubeconfig for Volcano. The Events of each cycle would be much of the load."""
    core = (await cluster.request("GET", "/api/v1"))["resources"]
    groups = (await cluster.request("GET", "/apis"))["groups"]
    others = [each["name"] for each in groups] + [f"{each}.volcano.sh" for each in _LATER_GROUPS]
    rules = [
        {"apiGroups": [""], "resources": [e["name"] for e in core if e["name"] != "events"]},
        {"apiGroups": others, "resources": ["*"]},
    ]
    name = {"metadata": {"name": "volcano"}}
    await cluster.create(CLUSTER_ROLES, name | {"rules": [e | {"verbs": ["*"]} for e in rules]})
    role = {"apiGroup": CLUSTER_ROLES.group, "kind": "ClusterRole", "name": "volcano"}
    subject = {"kind": "ServiceAccount", "namespace": "default", "name": "volcano"}
    await cluster.create(CLUSTER_BINDINGS, name | {"roleRef": role, "subjects": [subject]})
    return server.write_kubeconfig(path, await token_of(cluster, "volcano"))


@asynccontextmanager
async def open_rig(bin_dir):
    with scratch() as folder:
        async with (
            Etcd(folder / "etcd", durable=False) as etcd,
            ApiServer(folder / "kube-apiserver", etcd) as server,
            Postgres(folder / "postgres", durable=False) as postgres,
            Cluster.connect(server.kubeconfig) as cluster,
        ):
            await populate(cluster)
            await create_namespace(cluster, NAMESPACE)
            for name, value in PRIORITY_CLASSES.items():
                body = {"metadata": {"name": name}, "value": value}
                await cluster.create(scheduler_config.PRIORITY_CLASSES, body)
            # The scheduler ignores a PodGroup whose queue does not exist.
            marker = {"metadata": {"namespace": NAMESPACE, "name": MARKER}}
            await cluster.create(POD_GROUPS, marker | {"spec": {"queue": "none"}})
            volcano = Volcano(
                folder / "volcano",
                await _without_events(cluster, server, folder / "volcano.kubeconfig"),
                bin_dir,
                scheduler_config=_PAUSED,
                flags=["--kube-api-qps=2000", "--kube-api-burst=2000"],
                scheduler_flags=[f"--schedule-period={_PERIOD}", "--vmodule=scheduler=4,cache=5"],
            )
            roles = ["collector", "projector", "api"]
            async with (
                volcano,
                Service(server, folder, roles=roles, database_url=postgres.url) as service,
                httpx.AsyncClient(
                    base_url=f"{service.url}/api/v1/",
                    headers={"Authorization": f"Bearer {server.token}"},
                    trust_env=False,
                    timeout=60,
                ) as http,
            ):
                await remove_webhooks(cluster)
                await cluster.request("DELETE", NODES.path())
                yield Rig(cluster, Scheduler(volcano.directory), http)
