"""Volcano's own scheduler, controllers and webhooks, from binaries that the user supplies."""

import base64
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from queueledger.embedded.errors import ServerError
from queueledger.embedded.process import LOOPBACK, Process, Server, free_port, is_listening
from queueledger.kube.client import CLUSTER_ERRORS, Cluster, Object
from queueledger.kube.resources import (
    CRON_JOBS,
    JOBS,
    MUTATING_WEBHOOKS,
    NAMESPACE_QUEUES,
    POD_GROUPS,
    QUEUES,
    VALIDATING_WEBHOOKS,
    Resource,
)
from queueledger.sandbox.certificates import loopback_certificate
from queueledger.sandbox.crds import definition
from queueledger.sandbox.initial_objects import (
    MANAGER,
    SCHEDULER_CONFIG,
    VOLCANO_NAMESPACE,
    add_nodes,
    install_crds,
)
from queueledger.sandbox.server_group import ServerGroup

_OWNER_LABEL = "app.kubernetes.io/managed-by"
_CONFIGURATIONS = {"mutate": MUTATING_WEBHOOKS, "validate": VALIDATING_WEBHOOKS}

# The hooks that Volcano's chart installs by default for the kinds we have.
_HOOKS = (
    (JOBS, "mutate", ["CREATE"]),
    (JOBS, "validate", ["CREATE", "UPDATE"]),
    (CRON_JOBS, "validate", ["CREATE", "UPDATE"]),
    (POD_GROUPS, "validate", ["CREATE"]),
    (QUEUES, "mutate", ["CREATE"]),
    (QUEUES, "validate", ["CREATE", "UPDATE", "DELETE"]),
)

# Kinds that the scheduler lists before it starts work.
_INFORMED_CRDS = (
    definition(
        Resource("topology.volcano.sh/v1alpha1", "HyperNode", "hypernodes"), scope="Cluster"
    ),
    definition(Resource("shard.volcano.sh/v1alpha1", "NodeShard", "nodeshards"), scope="Cluster"),
    definition(
        Resource("nodeinfo.volcano.sh/v1alpha1", "Numatopology", "numatopologies"), scope="Cluster"
    ),
)
_CONTROLLERS = ",".join(
    f"+{name}-controller" for name in ("job", "pg", "queue", "cronjob", "jobflow", "gc")
)


def volcano_bin_dir() -> Path | None:
    """The folder named by `VOLCANO_BIN_DIR`, if that is set."""
    folder = os.environ.get("VOLCANO_BIN_DIR")
    return Path(folder).expanduser().absolute() if folder else None


class _Component(Server):
    """One of Volcano's programs. Only the webhook manager opens a port."""

    def __init__(self, program: Path, directory: Path, flags: list[str], port: int = 0) -> None:
        self._program, self._directory, self._flags, self._port = program, directory, flags, port

    async def _start(self) -> None:
        name = self._program.name
        log = self._directory / f"{name}.log"
        env = {"DEBUG_SOCKET_DIR": str(self._directory)}
        await self._launch(Process(name, [self._program, *self._flags], log, env))

    async def _ready(self) -> bool:
        return not self._port or await is_listening(self._port)


class Volcano(ServerGroup):
    """Volcano on the cluster of `kubeconfig`, which must have its CRDs, with a few GPU Nodes.

    `flags` go to all three programs. `native` turns on Volcano's own NamespaceQueue, for
    binaries that have it.
    """

    def __init__(
        self,
        directory: Path,
        kubeconfig: Path,
        bin_dir: Path,
        *,
        scheduler_config: str = SCHEDULER_CONFIG,
        flags: Sequence[str] = (),
        scheduler_flags: Sequence[str] = (),
        native: bool = False,
    ) -> None:
        self.directory = directory.absolute()
        self._kubeconfig = kubeconfig
        self._scheduler_config = scheduler_config
        self._port = free_port()
        self._hooks = list(_HOOKS)
        common = [f"--kubeconfig={kubeconfig}", *flags]
        controllers = _CONTROLLERS
        if native:
            self._hooks.append((NAMESPACE_QUEUES, "validate", ["CREATE", "UPDATE", "DELETE"]))
            common.append("--feature-gates=NamespaceQueue=true")
            controllers += ",+namespacequeue-controller"

        def component(name: str, *own: str, port: int = 0) -> _Component:
            if not (bin_dir / name).is_file():
                raise ServerError(f"{bin_dir} has no {name}: check VOLCANO_BIN_DIR")
            return _Component(bin_dir / name, self.directory, [*own, *common], port)

        paths = ",".join(f"/{resource.plural}/{verb}" for resource, verb, _ in self._hooks)
        self.webhooks = component(
            "vc-webhook-manager",
            f"--listen-address={LOOPBACK}",
            f"--port={self._port}",
            f"--webhook-url=https://{LOOPBACK}:{self._port}",
            f"--tls-cert-file={self.directory / 'webhooks.crt'}",
            f"--ca-cert-file={self.directory / 'webhooks.crt'}",
            f"--tls-private-key-file={self.directory / 'webhooks.key'}",
            f"--enabled-admission={paths}",
            port=self._port,
        )
        self.controllers = component(
            "vc-controller-manager", "--leader-elect=false", f"--controllers={controllers}"
        )
        self.scheduler = component(
            "vc-scheduler",
            "--leader-elect=false",
            f"--scheduler-conf={self.directory / 'scheduler' / 'volcano-scheduler.conf'}",
            "--cache-dumper=false",
            *scheduler_flags,
        )
        self.servers = [self.webhooks, self.controllers, self.scheduler]

    async def _start(self) -> None:
        # The scheduler reloads on any change in its file's folder, so logs must be elsewhere.
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        config = self.directory / "scheduler" / "volcano-scheduler.conf"
        config.parent.mkdir(exist_ok=True)
        config.write_text(self._scheduler_config)
        authority = loopback_certificate(self.directory, "webhooks").certificate.read_bytes()
        async with Cluster.connect(self._kubeconfig) as cluster:
            await install_crds(cluster, _INFORMED_CRDS)
            await add_nodes(cluster)
            for resource, verb, operations in self._hooks:
                body = self._configuration(resource, verb, operations, authority)
                await cluster.apply(_CONFIGURATIONS[verb], body, manager=MANAGER)
        for server in self.servers:
            await server.start()

    async def stop(self) -> None:
        await super().stop()
        with suppress(*CLUSTER_ERRORS):
            async with Cluster.connect(self._kubeconfig) as cluster:
                await remove_webhooks(cluster)

    def _configuration(
        self, resource: Resource, verb: str, operations: list[str], authority: bytes
    ) -> Object:
        exempt = ["kube-system", VOLCANO_NAMESPACE]
        namespaces = {"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": exempt}
        rule = {
            "apiGroups": [resource.group],
            "apiVersions": [resource.api_version.rpartition("/")[2]],
            "resources": [resource.plural],
            "operations": operations,
        }
        webhook = {
            "name": f"{verb}{resource.kind.lower()}.volcano.sh",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "NoneOnDryRun",
            "namespaceSelector": {"matchExpressions": [namespaces]},
            "rules": [rule],
            "clientConfig": {
                "url": f"https://{LOOPBACK}:{self._port}/{resource.plural}/{verb}",
                "caBundle": base64.b64encode(authority).decode(),
            },
        }
        name = f"volcano-admission-service-{resource.plural}-{verb}"
        metadata = {"name": name, "labels": {_OWNER_LABEL: MANAGER}}
        return {"metadata": metadata, "webhooks": [webhook]}


async def remove_webhooks(cluster: Cluster) -> None:
    """Remove Volcano's webhooks, which would deny every request while Volcano is stopped."""
    for resource in _CONFIGURATIONS.values():
        selector = {"labelSelector": f"{_OWNER_LABEL}={MANAGER}"}
        await cluster.request("DELETE", resource.path(), params=selector)
