"""`queueledger install` and `queueledger uninstall`."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from pathlib import Path

from queueledger.cli.confirmation import Yes, confirm
from queueledger.cli.flags import Switch
from queueledger.cli.output import print_note
from queueledger.cli.settings_flags import SettingsFlags, settings_from
from queueledger.domain.errors import QueueledgerError
from queueledger.installation import install as installing
from queueledger.installation import uninstall as uninstalling
from queueledger.installation.certificates import certificate_folder
from queueledger.installation.crd_repair import repair_crds
from queueledger.installation.login_access import API_SERVICE
from queueledger.kube.client import CLUSTER_ERRORS, Cluster
from queueledger.kube.crd_mode import Mode
from queueledger.kube.kubeconfig import select_context
from queueledger.kube.logins import ApiLocation
from queueledger.settings import Settings


def install(
    *,
    webhook_url: str | None = None,
    service: str = installing.SERVICE,
    api_url: str | None = None,
    crds_only: Switch = False,
    flags: SettingsFlags = None,
) -> None:
    """Install queueledger's CRDs, roles, admission policies and webhooks, without Helm.

    Parameters
    ----------
    webhook_url
        The URL of the admission webhooks, if `queueledger run` is outside the cluster. For example,
        https://10.0.0.5:8443.
    service
        The Service in --namespace that forwards port 443 to the admission port. It is used if you
        give no --webhook-url.
    api_url
        The URL at which users reach the API, if `queueledger run` is outside the cluster. Default:
        the host of --webhook-url, with --port.
    crds_only
        Reinstall only the CRDs, for example after one was deleted by mistake.
    """
    settings, target = _pinned(settings_from(flags))
    print_note(f"Installing in {target}.")
    if crds_only:
        _on_cluster(settings, repair_crds)
        print("The CRDs are installed. Reapply any objects that were deleted along with a CRD.")
        return
    api = ApiLocation(url=api_url.rstrip("/")) if api_url else None
    mode = _on_cluster(
        settings,
        lambda cluster: installing.install(
            cluster, settings, url=webhook_url, service=service, api=api
        ),
    )
    if mode is Mode.NATIVE:
        print("Installed for accounting only, because Volcano itself manages NamespaceQueues here.")
    elif webhook_url:
        print(f"Installed. The webhooks' certificate is in {certificate_folder(settings)}.")
    else:
        print(
            f"Installed. Point Service {settings.namespace}/{service} at the admission port, and "
            f"mount Secret {installing.SECRET} at QUEUELEDGER_ADMISSION_CERT_DIR."
        )
    if webhook_url or api_url:
        print("For users on other machines, give `run` a --host and a --cert-dir for its API.")
    else:
        print(
            f"For users, point port 443 of Service {settings.namespace}/{API_SERVICE} at the API, "
            "and give `run` a --cert-dir."
        )


def uninstall(
    *,
    backup: Path | None = None,
    mirrors_only: Switch = False,
    dry_run: Switch = False,
    yes: Yes = False,
    flags: SettingsFlags = None,
) -> None:
    """Remove queueledger's webhooks, policies and NamespaceQueues from the cluster.

    The NamespaceQueues are saved to a file first. Running workloads are not affected, and prices,
    budgets, adjustments and the ledger are kept. At a terminal, it asks first.

    Parameters
    ----------
    backup
        The file to save the NamespaceQueues in. It must not exist yet. Default: a file in the data
        folder.
    mirrors_only
        Remove only the mirror Queues and their webhooks and policies. Use this after upgrading to a
        Volcano that manages NamespaceQueues itself.
    dry_run
        List what would be deleted and what would be kept, and change nothing.
    """
    settings, target = _pinned(settings_from(flags))
    removed = "the mirror Queues" if mirrors_only else "queueledger and its NamespaceQueues"
    if dry_run:
        print_note(f"This is a dry run on {target}.")
    else:
        confirm(f"remove {removed} from {target}", yes=yes)
    path = backup or settings.data_dir / f"namespacequeues-{datetime.now(UTC):%Y%m%d-%H%M%S}.yaml"
    result = _on_cluster(
        settings,
        lambda cluster: uninstalling.uninstall(
            cluster, settings, backup=path, mirrors_only=mirrors_only, dry_run=dry_run
        ),
    )
    if result.saved:
        print(f"{'Would save' if dry_run else 'Saved'} {result.saved} NamespaceQueues to {path}.")
    if dry_run:
        for name in result.deleted:
            print(f"Would delete {name}.")
    were = "would be" if dry_run else "were"
    if result.kept:
        print(
            f"Workloads still use {', '.join(result.kept)}. These Queues and the policies that "
            f"protect them {were} kept. Run this command again when the workloads are gone."
        )
    elif not dry_run:
        print("All mirror Queues were removed." if mirrors_only else "Uninstalled.")
    if result.keeps_roles:
        print(
            f"The ClusterRoles {' and '.join(uninstalling.TENANT_ROLES)} {were} kept, so that "
            "tenants can still see and delete their Volcano workloads. Delete them once tenants "
            "have those rights from other roles."
        )
    if dry_run:
        print("Nothing was changed.")


def _pinned(settings: Settings) -> tuple[Settings, str]:
    """Settings that stay with one cluster if the current context changes, and its description."""
    if (context := select_context(settings.kubeconfig, settings.context)) is None:
        return settings, "this pod's cluster"
    return settings.model_copy(update={"context": context.name}), str(context)


def _on_cluster[T](settings: Settings, act: Callable[[Cluster], Awaitable[T]]) -> T:
    async def run() -> T:
        async with Cluster.chosen_by(settings) as cluster:
            return await act(cluster)

    try:
        return asyncio.run(run())
    except CLUSTER_ERRORS as error:
        raise QueueledgerError(
            f"{str(error) or type(error).__name__}; it is safe to run this command again"
        ) from error
