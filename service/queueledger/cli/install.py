"""`queueledger install` and `queueledger uninstall`."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from queueledger.cli.flags import Switch
from queueledger.cli.settings_flags import SettingsFlags, settings_from
from queueledger.domain.errors import QueueledgerError
from queueledger.installation import install as installing
from queueledger.installation import uninstall as uninstalling
from queueledger.installation.certificates import certificate_folder
from queueledger.installation.crd_repair import repair_crds
from queueledger.kube.client import CLUSTER_ERRORS, Cluster
from queueledger.kube.crd_mode import Mode
from queueledger.settings import Settings

T = TypeVar("T")


def install(
    *,
    webhook_url: str | None = None,
    service: str = installing.SERVICE,
    crds_only: Switch = False,
    flags: SettingsFlags = None,
) -> None:
    """Install the CRDs, roles, policies and webhooks, for use without Helm.

    Parameters
    ----------
    webhook_url
        Where the API server reaches `run` outside the cluster, such as https://10.0.0.5:8443.
    service
        Without a URL: the Service, in --namespace, whose port 443 leads to the admission port.
    crds_only
        Only put back the CRDs, after one was deleted by mistake.
    """
    settings = settings_from(flags)
    if crds_only:
        _on_cluster(settings, repair_crds)
        print("The CRDs are in place. Apply again any objects that were deleted with one.")
        return
    mode = _on_cluster(
        settings,
        lambda cluster: installing.install(cluster, settings, url=webhook_url, service=service),
    )
    if mode is Mode.NATIVE:
        print("Installed for accounting only: NamespaceQueues are Volcano's own in this cluster.")
    elif webhook_url:
        print(f"Installed. The webhooks' certificate is in {certificate_folder(settings)}.")
    else:
        print(
            f"Installed. Point Service {settings.namespace}/{service} at the admission port, and "
            f"mount Secret {installing.SECRET} at QUEUELEDGER_ADMISSION_CERT_DIR."
        )


def uninstall(
    *,
    backup: Path | None = None,
    mirrors_only: Switch = False,
    flags: SettingsFlags = None,
) -> None:
    """Remove what `install` added, and the NamespaceQueues. Running workloads carry on.

    Parameters
    ----------
    backup
        A new file for the NamespaceQueues' manifests. Default: one in the data folder.
    mirrors_only
        After Volcano has taken NamespaceQueues over: remove only the mirrors and their admission.
    """
    settings = settings_from(flags)
    path = backup or settings.data_dir / f"namespacequeues-{datetime.now(UTC):%Y%m%d-%H%M%S}.yaml"
    result = _on_cluster(
        settings,
        lambda cluster: uninstalling.uninstall(
            cluster, settings, backup=path, mirrors_only=mirrors_only
        ),
    )
    if result.saved:
        print(f"Saved {result.saved} NamespaceQueues to {path}.")
    if result.kept:
        print(
            f"Workloads still use {', '.join(result.kept)}. These Queues and the policies that "
            "guard them were kept; run this again when the workloads are gone."
        )
    else:
        print("The mirrors are gone." if mirrors_only else "Uninstalled.")


def _on_cluster(settings: Settings, act: Callable[[Cluster], Awaitable[T]]) -> T:
    async def run() -> T:
        async with Cluster.connect(settings.kubeconfig) as cluster:
            return await act(cluster)

    try:
        return asyncio.run(run())
    except CLUSTER_ERRORS as error:
        raise QueueledgerError(
            f"{str(error) or type(error).__name__}; it is safe to run again"
        ) from error
