"""kube-apiserver, without a controller manager."""

import base64
import secrets
from collections.abc import Sequence
from pathlib import Path

import yaml

from queueledger.embedded.process import LOOPBACK, Process, Server, free_port, write_private
from queueledger.embedded.programs import find
from queueledger.sandbox.certificates import loopback_certificate
from queueledger.sandbox.etcd import Etcd
from queueledger.sandbox.probes import answers
from queueledger.sandbox.programs import KUBE_APISERVER

ADMIN = "sandbox-admin"

_FLAGS = (
    f"--bind-address={LOOPBACK}",
    f"--advertise-address={LOOPBACK}",
    "--endpoint-reconciler-type=none",
    "--service-cluster-ip-range=10.96.0.0/24",
    "--authorization-mode=RBAC",
    "--service-account-issuer=https://kubernetes.default.svc",
    # These admission plugins depend on controllers that do not run here.
    "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
    "--profiling=false",
    # Without this flag, open watches delay a shutdown by a minute.
    "--shutdown-watch-termination-grace-period=1s",
)


class ApiServer(Server):
    """An API server whose objects are under `prefix` in `etcd`. `flags` are added to its own.

    Once started, `kubeconfig` and `token` are an administrator's.
    """

    def __init__(
        self, directory: Path, etcd: Etcd, *, prefix: str = "/registry", flags: Sequence[str] = ()
    ) -> None:
        self.directory = directory.absolute()
        self.etcd = etcd
        self.port = free_port()
        self.url = f"https://{LOOPBACK}:{self.port}"
        self.kubeconfig = self.directory / "kubeconfig"
        self.certificate = self.directory / "serving.crt"
        self.token = secrets.token_hex(24)
        self._flags = [*_FLAGS, f"--etcd-prefix={prefix}", *flags]

    def write_kubeconfig(self, path: Path, token: str) -> Path:
        """Write a kubeconfig that authenticates with `token`."""
        authority = base64.b64encode(self.certificate.read_bytes()).decode()
        cluster = {"server": self.url, "certificate-authority-data": authority}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "sandbox",
            "clusters": [{"name": "sandbox", "cluster": cluster}],
            "users": [{"name": "sandbox", "user": {"token": token}}],
            "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": "sandbox"}}],
        }
        write_private(path, yaml.safe_dump(config))
        return path

    async def _start(self) -> None:
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        serving = loopback_certificate(self.directory, "serving")
        signing = loopback_certificate(self.directory, "service-accounts")
        tokens = self.directory / "tokens.csv"
        write_private(tokens, f"{self.token},{ADMIN},{ADMIN},system:masters\n")
        self.write_kubeconfig(self.kubeconfig, self.token)
        command: list[str | Path] = [
            await find(KUBE_APISERVER),
            f"--etcd-servers={self.etcd.url}",
            f"--secure-port={self.port}",
            f"--tls-cert-file={serving.certificate}",
            f"--tls-private-key-file={serving.key}",
            f"--service-account-key-file={signing.key}",
            f"--service-account-signing-key-file={signing.key}",
            f"--token-auth-file={tokens}",
            *self._flags,
        ]
        log = self.directory / "kube-apiserver.log"
        # An empty environment keeps the API server from calling webhooks through a proxy.
        await self._launch(Process("kube-apiserver", command, log, env={}, stop_deadline_s=5))

    async def _ready(self) -> bool:
        return await answers(f"{self.url}/readyz", self.certificate)
