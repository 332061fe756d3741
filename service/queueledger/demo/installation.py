"""Installing queueledger into a sandbox, so that `queueledger run` and the clients can use it."""

import asyncio
import shlex
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from queueledger.domain.errors import QueueledgerError
from queueledger.domain.queues.references import PARENT_PREFIX
from queueledger.embedded.process import LOOPBACK, free_port, write_private
from queueledger.installation.install import install
from queueledger.installation.login_access import API_SERVICE, in_cluster
from queueledger.kube.client import ApiError, Cluster
from queueledger.kube.crd_mode import Mode
from queueledger.kube.workloads import try_submitting
from queueledger.sandbox.sandbox import Sandbox
from queueledger.sandbox.stand_ins import StandInRoleAggregator
from queueledger.settings import Settings

SEAL_SECONDS = 2

_TIMEOUT_SECONDS = 300


@asynccontextmanager
async def installed(sandbox: Sandbox) -> AsyncIterator[dict[str, str]]:
    """Install queueledger into a running sandbox, and yield the variables that point at it."""
    directory, port, admission_port = sandbox.directory, free_port(), free_port()
    # Not read from the environment, which may describe a real cluster.
    settings = Settings.model_construct(admission_cert_dir=directory / "admission")
    mode = await install(
        sandbox.cluster,
        settings,
        url=f"https://{LOOPBACK}:{admission_port}",
        api=in_cluster(settings.namespace, "http"),
    )
    await sandbox.pod_network.expose(sandbox.cluster, settings.namespace, API_SERVICE, port)
    for name in ("queueledger", "kubectl-queueledger"):
        program = directory / "bin" / name
        target = Path(sys.argv[0]).resolve()
        program.unlink(missing_ok=True)
        program.symlink_to(target)
    own = {
        # An empty value overrides any that the shell has for another cluster.
        "KUBECONFIG": "",
        "CONTEXT": "",
        "KAFKA_BOOTSTRAP": "",
        "NAMESPACE": settings.namespace,
        "SCHEDULER_CONFIG": settings.scheduler_config,
        "DATA_DIR": directory / "service",
        "HOST": LOOPBACK,
        "PORT": port,
        "ADMISSION_PORT": admission_port,
        "ADMISSION_CERT_DIR": settings.admission_cert_dir,
        "SEAL_SECONDS": SEAL_SECONDS,
        "WATCH_SECONDS": 2,
        "SERVER": f"http://{LOOPBACK}:{port}",
        "TOKEN": sandbox.api_server.token,
    }
    async with StandInRoleAggregator(sandbox.cluster) as roles:

        async def in_force() -> bool:
            return roles.is_settled() and (
                mode is Mode.NATIVE or await _is_enforced(sandbox.cluster)
            )

        await until(in_force, "the roles and admission policies to take effect")
        yield {f"QUEUELEDGER_{name}": str(own[name]) for name in own} | sandbox.environment()


@contextmanager
def env_file(path: Path, variables: Mapping[str, str]) -> Iterator[Path]:
    """Write the variables as a shell script, and delete it when the sandbox stops."""
    lines = (f"export {name}={shlex.quote(variables[name])}\n" for name in sorted(variables))
    write_private(path, "".join(lines))
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


async def until(done: Callable[[], Awaitable[bool]], what: str, pause: float = 0.1) -> None:
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            while not await done():
                await asyncio.sleep(pause)
    except TimeoutError:
        raise QueueledgerError(f"timed out waiting for {what}") from None


async def _is_enforced(cluster: Cluster) -> bool:
    """Whether the admission policies are enforced yet. That takes a moment after creation."""
    try:
        await try_submitting(cluster, "default", f"{PARENT_PREFIX}default.probe")
    except ApiError as error:
        return "ValidatingAdmissionPolicy" in error.message
    return False
