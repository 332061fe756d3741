"""All the servers that queueledger needs, in one folder."""

import asyncio
import os
from collections.abc import Iterable
from contextlib import AsyncExitStack
from pathlib import Path

from queueledger.embedded.errors import ServerError
from queueledger.embedded.locks import claim_folder
from queueledger.embedded.postgres import Postgres
from queueledger.embedded.programs import find
from queueledger.kube.client import Cluster, Object
from queueledger.kube.crd_mode import Mode, mode_of
from queueledger.kube.resources import NAMESPACE_QUEUES
from queueledger.sandbox.api_server import ApiServer
from queueledger.sandbox.crds import VOLCANO_CRDS
from queueledger.sandbox.etcd import Etcd
from queueledger.sandbox.initial_objects import add_nodes, populate
from queueledger.sandbox.kafka import Kafka
from queueledger.sandbox.pod_network import PodNetwork
from queueledger.sandbox.programs import KUBE_APISERVER, KUBECTL
from queueledger.sandbox.server_group import ServerGroup
from queueledger.sandbox.stand_ins import (
    StandInJobController,
    StandInKubelet,
    StandInQueueController,
    StandInScheduler,
)
from queueledger.sandbox.volcano import Volcano, remove_webhooks, volcano_bin_dir
from queueledger.supervision import together

CLUSTER_NAME = "sandbox"


class Sandbox(ServerGroup):
    """etcd, kube-apiserver, PostgreSQL and optionally Kafka; and Volcano if `VOLCANO_BIN_DIR`
    is set. What they store in `directory` is there at the next start.

    `crds` replace the sandbox's Volcano CRDs; with none, Volcano does not run either.
    Without Volcano a stand-in opens new Queues. `stand_ins` starts the others too.
    """

    cluster: Cluster
    """An administrator's client, while the sandbox runs."""

    def __init__(
        self,
        directory: Path,
        *,
        kafka: bool = False,
        crds: Iterable[Object] = VOLCANO_CRDS,
        stand_ins: bool = False,
        durable: bool = True,
    ) -> None:
        self.directory = directory = directory.absolute()
        self.env_file = directory / "env"
        self._crds = list(crds)
        self._with_stand_ins = stand_ins
        self._stand_ins = AsyncExitStack()
        self._held = AsyncExitStack()
        self.etcd = Etcd(directory / "etcd", durable=durable)
        self.pod_network = PodNetwork(directory)
        self.api_server = ApiServer(
            directory / "kube-apiserver", self.etcd, flags=[self.pod_network.flag]
        )
        self.kubeconfig = self.api_server.kubeconfig
        self.postgres = Postgres(directory / "postgres", durable=durable)
        self.kafka = Kafka(directory / "kafka") if kafka else None
        self.volcano = None
        if self._crds and (bin_dir := volcano_bin_dir()):
            native = any(
                crd["metadata"]["name"] == NAMESPACE_QUEUES.crd_name and mode_of(crd) is Mode.NATIVE
                for crd in self._crds
            )
            self.volcano = Volcano(directory / "volcano", self.kubeconfig, bin_dir, native=native)
        self._stores = [self.postgres, *([self.kafka] if self.kafka else [])]
        self.servers = [*self._stores, self.etcd, self.api_server]
        self.servers += self.volcano.servers if self.volcano else []

    def environment(self) -> dict[str, str]:
        """The variables that point kubectl and queueledger at this sandbox."""
        return {
            "KUBECONFIG": str(self.kubeconfig),
            "PATH": os.pathsep.join([str(self.directory / "bin"), *os.get_exec_path()]),
            "QUEUELEDGER_CLUSTER_NAME": CLUSTER_NAME,
            "QUEUELEDGER_DATABASE_URL": self.postgres.url,
            **({"QUEUELEDGER_KAFKA_BOOTSTRAP": self.kafka.bootstrap} if self.kafka else {}),
        }

    async def failure(self) -> ServerError:
        """Wait for any server to exit, and return the error that has the end of its log."""
        exits = [asyncio.create_task(server.exited()) for server in self.servers]
        try:
            return await next(asyncio.as_completed(exits))
        finally:
            for task in exits:
                task.cancel()

    async def start_stand_ins(self) -> None:
        """Add Nodes, the stand-in kubelet and, without Volcano, the stand-ins for it."""
        await self._stand_ins.aclose()  # The stand-in scheduler runs its own queue controller.
        await add_nodes(self.cluster)
        await self._stand_ins.enter_async_context(StandInKubelet(self.cluster))
        if not self.volcano:
            await self._stand_ins.enter_async_context(StandInScheduler(self.cluster))
            await self._stand_ins.enter_async_context(StandInJobController(self.cluster))

    async def stop(self) -> None:
        await self._stand_ins.aclose()
        await super().stop()

    async def kill(self) -> None:
        await self._stand_ins.aclose()
        await super().kill()
        await self._held.aclose()

    async def _start(self) -> None:
        self._held.enter_context(await claim_folder(self.directory))
        # Remove an env file left by a crash, which would signal that the sandbox is ready.
        self.env_file.unlink(missing_ok=True)
        stores = (server.start() for server in self._stores)
        await together(self._start_cluster(), self._link_kubectl(), *stores)

    async def _start_cluster(self) -> None:
        await together(self.etcd.start(), find(KUBE_APISERVER))
        await self._held.enter_async_context(self.pod_network)
        await self.api_server.start()
        self.cluster = await self._held.enter_async_context(Cluster.connect(self.kubeconfig))
        await remove_webhooks(self.cluster)  # An earlier run may have left Volcano's.
        await populate(self.cluster, self._crds)
        if self.volcano:
            await self.volcano.start()
        if self._with_stand_ins:
            await self.start_stand_ins()
        elif self._crds and not self.volcano:
            await self._stand_ins.enter_async_context(StandInQueueController(self.cluster))

    async def _link_kubectl(self) -> None:
        """Link kubectl into a separate folder, so that adding it to PATH shadows nothing else."""
        kubectl = (await find(KUBECTL)).resolve()
        link = self.directory / "bin" / "kubectl"
        link.parent.mkdir(exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(kubectl)
