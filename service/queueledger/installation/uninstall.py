"""Removing queueledger from a cluster without disturbing running workloads."""

import asyncio
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

import tenacity
import yaml

from queueledger.domain.authors import without_authors
from queueledger.domain.errors import QueueledgerError
from queueledger.domain.queues.mirrors import mirror_of, plan
from queueledger.domain.queues.model import FINALIZER
from queueledger.domain.queues.references import QueueRef
from queueledger.domain.queues.tree import tree_of, tree_of_parents
from queueledger.installation.install import SECRET
from queueledger.installation.login_access import in_cluster, login_objects
from queueledger.installation.manifest_files import manifests, place_of, resource_of
from queueledger.installation.seal_policy import SEAL_POLICY
from queueledger.installation.tenant_label_policies import FOLDER, tenant_label_policies
from queueledger.kube.client import ApiError, Cluster, Object, list_if_served, lost_race
from queueledger.kube.crd_mode import Mode, read_mode
from queueledger.kube.logins import ROLE, ApiLocation
from queueledger.kube.resources import (
    BUDGET_BLOCKS,
    CLUSTER_ROLES,
    CRDS,
    CRON_JOBS,
    JOB_FLOWS,
    JOB_TEMPLATES,
    JOBS,
    LOGINS,
    NAMESPACE_QUEUES,
    NAMESPACE_USAGES,
    POD_GROUPS,
    POLICIES,
    QUEUE_GRANTS,
    QUEUE_TREES,
    QUEUES,
    SECRETS,
    Resource,
)
from queueledger.kube.workloads import flow_queues, queue_of, queues_in_use
from queueledger.settings import Settings

_DEADLINE_SECONDS = 600
# RateCards, Budgets and Adjustments are kept, because deleting them would change the bills.
_DERIVED = (QUEUE_GRANTS, QUEUE_TREES, NAMESPACE_USAGES, BUDGET_BLOCKS, LOGINS)
# These policies keep workloads off the parents of the remaining mirrors.
_GUARDS = ("queueledger-mirrors", "queueledger-queues", "queueledger-commands", SEAL_POLICY)


TENANT_ROLES = ("queueledger-edit", "queueledger-view")
"""They may be all that lets tenants see and delete their Volcano workloads."""
_WORKLOADS = (POD_GROUPS, JOBS, CRON_JOBS, JOB_FLOWS)


@dataclass(frozen=True, slots=True)
class Uninstalled:
    kept: list[str]
    """Mirrors that workloads still use, with their parents."""
    saved: int
    """NamespaceQueues written to the backup."""
    keeps_roles: bool
    deleted: list[str]
    """Kinds and names, in order."""


class _Deleter:
    """Deletes objects and notes which there were. In a dry run, it only notes them."""

    def __init__(self, cluster: Cluster, *, dry_run: bool) -> None:
        self.cluster, self.dry_run = cluster, dry_run
        self.deleted: list[str] = []

    def note(self, resource: Resource, name: str) -> bool:
        """Whether to delete it."""
        self.deleted.append(f"{resource.kind} {name}")
        return not self.dry_run

    async def one(self, resource: Resource, name: str, namespace: str = "") -> None:
        if await self.cluster.get(resource, name, namespace) and self.note(resource, name):
            await self.cluster.delete(resource, name, namespace)

    async def shipped(self, folder: str, *, but: Container[str] = ()) -> None:
        for body in manifests(folder):
            if (name := body["metadata"]["name"]) not in but:
                await self.one(resource_of(body), name)


async def uninstall(
    cluster: Cluster,
    settings: Settings,
    *,
    backup: Path,
    mirrors_only: bool = False,
    dry_run: bool = False,
) -> Uninstalled:
    """Mirrors in use stay, as ordinary Queues; run it again once their workloads are gone.

    `mirrors_only` leaves accounting in place, for when Volcano has taken NamespaceQueues over.
    `dry_run` gives the same result, and writes nothing.
    """
    ours = await read_mode(cluster) is Mode.MIRROR
    if ours and mirrors_only:
        raise QueueledgerError(
            "queueledger still manages NamespaceQueues, so their mirrors are in use; use "
            "--mirrors-only only after Volcano has replaced the NamespaceQueue CRD"
        )
    delete, saved = _Deleter(cluster, dry_run=dry_run), 0
    if ours:
        saved = (
            len(await cluster.list(NAMESPACE_QUEUES)) if dry_run else await _save(cluster, backup)
        )
    await delete.shipped("webhooks")
    if ours and delete.note(CRDS, NAMESPACE_QUEUES.crd_name):
        await remove_namespace_queues(cluster)
    kept = await _remove_idle_mirrors(delete)
    await delete.shipped("policies", but=_GUARDS if kept else ())
    if not kept:
        await delete.one(POLICIES, SEAL_POLICY)
    keeps_roles = not mirrors_only and await _has_workloads(cluster)
    if not mirrors_only:
        await _remove_login_access(delete, settings)
        for resource in _DERIVED:
            await delete.one(CRDS, resource.crd_name)
        await delete.shipped("roles", but=TENANT_ROLES if keeps_roles else ())
        await delete.shipped("billing")
        await delete.shipped("authors")
        # The validating policy stays behind if the cluster has stopped serving the mutating one.
        for body in await tenant_label_policies(cluster) or manifests(FOLDER):
            await delete.one(resource_of(body), body["metadata"]["name"])
        await delete.one(SECRETS, SECRET, settings.namespace)
    return Uninstalled(kept, saved, keeps_roles, delete.deleted)


async def _remove_login_access(delete: _Deleter, settings: Settings) -> None:
    role = await delete.cluster.get(CLUSTER_ROLES, ROLE)
    namespace = (role and ApiLocation.of(role).namespace) or settings.namespace
    for body in reversed(login_objects(namespace, in_cluster(namespace))):
        await delete.one(resource_of(body), *place_of(body))


async def _has_workloads(cluster: Cluster) -> bool:
    for kind in _WORKLOADS:
        if await list_if_served(cluster, kind):
            return True
    return False


async def _save(cluster: Cluster, backup: Path) -> int:
    """Save the NamespaceQueues, parents first, so that the file can be applied again."""
    queues = await cluster.list(NAMESPACE_QUEUES)
    by_ref = {
        QueueRef(each["metadata"]["namespace"], each["metadata"]["name"]): each for each in queues
    }
    tree = tree_of_parents(
        {
            str(ref): str(QueueRef.from_parent(ref.namespace, each["spec"]["parent"]))
            for ref, each in by_ref.items()
        }
    )
    ordered = [by_ref[ref] for ref in sorted(by_ref, key=lambda ref: len(tree.path(str(ref))))]
    if ordered:
        documents = (
            {
                "apiVersion": NAMESPACE_QUEUES.api_version,
                "kind": NAMESPACE_QUEUES.kind,
                "metadata": _saved_metadata(each["metadata"]),
                "spec": each["spec"],
            }
            for each in ordered
        )
        try:
            backup.parent.mkdir(parents=True, exist_ok=True)
            with backup.open("x") as file:
                yaml.safe_dump_all(documents, file, sort_keys=False)
        except OSError as error:
            raise QueueledgerError(
                f"cannot save the NamespaceQueues to {backup}: {error.strerror}. "
                "Nothing was removed."
            ) from error
    return len(ordered)


def _saved_metadata(metadata: Object) -> Object:
    found = metadata | {"annotations": without_authors(metadata.get("annotations", {}))}
    return {
        key: found[key] for key in ("annotations", "labels", "name", "namespace") if found.get(key)
    }


async def remove_namespace_queues(cluster: Cluster) -> None:
    """Delete the CRD first, because that makes a running reconciler stop managing queues."""
    await cluster.delete(CRDS, NAMESPACE_QUEUES.crd_name)
    for _ in range(_DEADLINE_SECONDS * 2):
        for queue in await list_if_served(cluster, NAMESPACE_QUEUES):
            await _drop_finalizer(cluster, queue["metadata"])
        if await cluster.get(CRDS, NAMESPACE_QUEUES.crd_name) is None:
            return
        await asyncio.sleep(0.5)
    raise QueueledgerError(
        "timed out deleting the NamespaceQueues; see `kubectl get nq -A -o yaml`"
    )


async def _drop_finalizer(cluster: Cluster, metadata: Object) -> None:
    if FINALIZER not in metadata.get("finalizers", ()):
        return
    try:
        await cluster.drop_finalizer(NAMESPACE_QUEUES, metadata, FINALIZER)
    except ApiError as error:
        if not lost_race(error):
            raise


async def _remove_idle_mirrors(delete: _Deleter) -> list[str]:
    cluster = delete.cluster
    queues = {each["metadata"]["name"]: each for each in await list_if_served(cluster, QUEUES)}
    mirrors = {mirror.name: mirror for mirror in map(mirror_of, queues.values()) if mirror}
    if not mirrors:
        return []
    in_use = await queues_in_use(cluster)
    for kind in (CRON_JOBS, JOB_TEMPLATES):
        in_use.update(map(queue_of, await list_if_served(cluster, kind)))
    for flow in await list_if_served(cluster, JOB_FLOWS):
        in_use.update(flow_queues(flow))
    kept = {name for used in in_use & mirrors.keys() for name in tree_of(mirrors).path(used)}
    kept &= mirrors.keys()  # A path ends at a cluster Queue.
    for mirror in plan(mirrors, {name: mirrors[name] for name in kept}).remove:
        if delete.note(QUEUES, mirror.name):
            await _delete_queue(cluster, queues[mirror.name]["metadata"])
    return sorted(kept)


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(ApiError),
    wait=tenacity.wait_fixed(0.1),
    stop=tenacity.stop_after_delay(10),
    reraise=True,
)
async def _delete_queue(cluster: Cluster, metadata: Object) -> None:
    """Delete with retries: Volcano's webhook refuses until its cache shows the children gone."""
    await cluster.delete(QUEUES, metadata["name"], preconditions={"uid": metadata["uid"]})
