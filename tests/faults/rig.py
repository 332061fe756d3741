"""The servers and each role's processes, with a kubelet's restarts and an operator's obedience."""

import asyncio
import re
import subprocess
from collections import Counter
from contextlib import AsyncExitStack, suppress

import psutil

from queueledger.embedded.postgres import Postgres
from queueledger.embedded.process import LOOPBACK, Process, free_port
from queueledger.kube.client import Cluster
from queueledger.sandbox.api_server import ApiServer
from queueledger.sandbox.etcd import Etcd
from queueledger.sandbox.initial_objects import populate
from queueledger.sandbox.kafka import Kafka
from queueledger.sandbox.stand_ins import StandInQueueController
from queueledger.supervision import together
from tests.faults.proxy import Proxy
from tests.support.queues import Site
from tests.support.service import PROGRAM

_COMMAND = re.compile(r"`queueledger ([^`]+)`")


class ProxiedKafka(Kafka):
    """Clients come back to the address that a broker advertises, so that is the proxy's."""

    def __init__(self, directory):
        super().__init__(directory)
        port = free_port()
        self.proxy = Proxy(port)
        self._properties["listeners"] += f",PROXIED://{LOOPBACK}:{port}"
        self._properties["advertised.listeners"] += f",PROXIED://{LOOPBACK}:{self.proxy.port}"
        self._properties["listener.security.protocol.map"] += ",PROXIED:PLAINTEXT"


class Rig:
    def __init__(self, folder, plan, note):
        self.folder = folder
        self.etcd = Etcd(folder / "etcd", durable=False)
        # Without their cache, the history of pods ends at etcd's last compaction.
        flags = ["--watch-cache-sizes=pods#0"]
        self.api_server = ApiServer(folder / "kube-apiserver", self.etcd, flags=flags)
        self.postgres = Postgres(folder / "postgres", settings={"max_wal_size": "64MB"})
        self.kafka = ProxiedKafka(folder / "kafka")
        self.proxies = {
            "kubernetes": Proxy(self.api_server.port),
            "postgres": Proxy(self.postgres.port),
            "kafka": self.kafka.proxy,
        }
        self.keys, self.archives = folder / "keys", folder / "archives"
        self.replicas = []
        self.leaders = {}
        self.commands = Counter()
        """Those that a message named and that were then run with success."""
        self.wanted = set()
        self.peak_megabytes = Counter()
        self.peak_files = Counter()
        self._plan = plan
        self._note = note
        self._read = Counter()
        self._held = AsyncExitStack()

    async def __aenter__(self):
        async with AsyncExitStack() as self._held:
            await self._start()
            self._held = self._held.pop_all()
        return self

    async def __aexit__(self, *_):
        await self._held.aclose()

    async def _start(self):
        held = self._held
        for store in (self.postgres, self.kafka) if self._plan.fills_disks else ():
            store.directory.mkdir(parents=True)
            options = ["-t", "tmpfs", "-o", "size=400m,mode=700", "tmpfs", store.directory]
            subprocess.run(["mount", *options], check=True)
            held.callback(subprocess.run, ["umount", store.directory], check=True)
        for server in (self.postgres, self.kafka, self.etcd, self.api_server):
            held.push_async_callback(server.kill)
        for proxy in self.proxies.values():
            await held.enter_async_context(proxy)
        await together(self.postgres.start(), self.kafka.start(), self._start_cluster())
        kubeconfig = self.folder / "proxied-kubeconfig"
        kubeconfig.write_text(self._proxied(self.api_server.kubeconfig.read_text(), "kubernetes"))
        self.archives.mkdir()
        for role in self._plan.roles:
            replica = self.site.service(
                roles=[role],
                database_url=self._proxied(self.postgres.url, "postgres"),
                kafka_bootstrap=f"{LOOPBACK}:{self.kafka.proxy.port}",
                lease_seconds=self._plan.lease_seconds,
                refresh_seconds=5,
                compaction_seconds=3,
                retention_months=1,
                archive_dir=self.archives,
                signing_key_dir=self.keys,
            )
            replica.env["KUBECONFIG"] = str(kubeconfig)
            replica.log = self.folder / f"{role}-{len(self.of(role))}.log"
            replica.log.touch()
            self.replicas.append(replica)
        self.api = self.of("api")[0]

    async def _start_cluster(self):
        await self.etcd.start()
        await self.api_server.start()
        async with Cluster.connect(self.api_server.kubeconfig) as cluster:
            await populate(cluster)
        self.site = await self._held.enter_async_context(Site(self.api_server, self.folder))
        self.cluster = self.site.admin
        self.queue_controller = StandInQueueController(self.cluster)
        await self._held.enter_async_context(self.queue_controller)

    def _proxied(self, text, name):
        port = (self.postgres if name == "postgres" else self.api_server).port
        return text.replace(f"{LOOPBACK}:{port}", f"{LOOPBACK}:{self.proxies[name].port}")

    def of(self, role):
        return [replica for replica in self.replicas if replica.roles == [role]]

    async def run(self):
        """Keep every role running, until cancelled."""
        await together(*map(self._keep, self.replicas), self._operate(), self._measure())

    async def _keep(self, replica):
        async def launched():
            return True

        command = [PROGRAM, "run", f"--role={replica.roles[0]}"]
        while True:
            replica.process = Process("queueledger", command, replica.log, replica.env)
            try:
                await replica.process.start(launched)
                status = await replica.process.wait()
            finally:
                await replica.process.kill()
            if status >= 0:
                self._note(f"{replica.log.stem} exited: {replica.log.read_text().splitlines()[-1]}")
            await asyncio.sleep(1 if status < 0 else 5)

    def _read_logs(self):
        """Note who leads, and the commands that new messages name."""
        for replica in self.replicas:
            with replica.log.open("rb") as log:
                log.seek(self._read[replica])
                text = log.read().rpartition(b"\n")[0]
            self._read[replica] += len(text)
            if re.search(rb"(?<!stopped )leading queueledger-", text):
                self.leaders[replica.roles[0]] = replica
            self.wanted.update(_COMMAND.findall(text.decode(errors="replace")))

    async def _operate(self):
        while True:
            await asyncio.sleep(0.5)
            self._read_logs()
            for command in sorted(self.wanted):
                status, out, err = await self.api.cli(*command.split(), check=False)
                self._note(f"ran `queueledger {command}`: {(out or err).strip()[-300:]}")
                self._read_logs()  # What named it meanwhile was about the same trouble.
                if status == 0:
                    self.commands[command] += 1
                    self.wanted.remove(command)
                elif instead := set(_COMMAND.findall(err)) & {"rebuild --from kafka"} - {command}:
                    self.wanted = self.wanted - {command} | instead

    async def _measure(self):
        while True:
            await asyncio.sleep(1)
            for replica in self.replicas:
                with suppress(psutil.Error):
                    if replica.process.running:
                        process, role = psutil.Process(replica.process.pid), replica.roles[0]
                        self.peak_megabytes |= {role: process.memory_info().rss // 10**6}
                        self.peak_files |= {role: process.num_fds()}
