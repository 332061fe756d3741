"""Removing queueledger from a cluster without disturbing running workloads."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

import tenacity
import yaml

from queueledger.domain.errors import QueueledgerError
from queueledger.domain.queues.mirrors import mirror_of, plan
from queueledger.domain.queues.model import FINALIZER
from queueledger.domain.queues.references import QueueRef
from queueledger.domain.queues.tree import tree_of, tree_of_parents
from queueledger.installation.install import SECRET
from queueledger.installation.manifest_files import manifests, resource_of
from queueledger.installation.seal_policy import SEAL_POLICY
from queueledger.kube.client import ApiError, Cluster, Object, list_if_served, lost_race
from queueledger.kube.crd_mode import Mode, read_mode
from queueledger.kube.resources import (
    CRDS,
    CRON_JOBS,
    NAMESPACE_QUEUES,
    NAMESPACE_USAGES,
    POLICIES,
    QUEUE_GRANTS,
    QUEUE_TREES,
    QUEUES,
    SECRETS,
)
from queueledger.kube.workloads import queue_of, queues_in_use
from queueledger.settings import Settings

_DEADLINE_SECONDS = 600
# RateCards, Budgets and Adjustments are kept, because deleting them would change the bills.
_DERIVED = (QUEUE_GRANTS, QUEUE_TREES, NAMESPACE_USAGES)
# These policies keep workloads off the parents of the remaining mirrors.
_GUARDS = ("queueledger-mirrors", "queueledger-queues", "queueledger-commands", SEAL_POLICY)


@dataclass(frozen=True, slots=True)
class Uninstalled:
    kept: list[str]
    """Mirrors that workloads still use, with their parents."""
    saved: int
    """NamespaceQueues written to the backup."""


async def uninstall(
    cluster: Cluster, settings: Settings, *, backup: Path, mirrors_only: bool = False
) -> Uninstalled:
    """Mirrors in use stay, as ordinary Queues; run it again once their workloads are gone.

    `mirrors_only` leaves accounting in place, for when Volcano has taken NamespaceQueues over.
    """
    ours = await read_mode(cluster) is Mode.MIRROR
    if ours and mirrors_only:
        raise QueueledgerError(
            "queueledger still manages NamespaceQueues, so their mirrors are in use; use "
            "--mirrors-only only after Volcano has replaced the NamespaceQueue CRD"
        )
    saved = await _save(cluster, backup) if ours else 0
    await _delete(cluster, manifests("webhooks"))
    if ours:
        await remove_namespace_queues(cluster)
    kept = await _remove_idle_mirrors(cluster)
    policies = manifests("policies")
    await _delete(
        cluster, [each for each in policies if not kept or each["metadata"]["name"] not in _GUARDS]
    )
    if not kept:
        await cluster.delete(POLICIES, SEAL_POLICY)
    if not mirrors_only:
        for resource in _DERIVED:
            await cluster.delete(CRDS, resource.crd_name)
        await _delete(cluster, manifests("roles") + manifests("billing"))
        await cluster.delete(SECRETS, SECRET, settings.namespace)
    return Uninstalled(kept, saved)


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
        fields = ("namespace", "name", "labels", "annotations")
        documents = (
            {
                "apiVersion": NAMESPACE_QUEUES.api_version,
                "kind": NAMESPACE_QUEUES.kind,
                "metadata": {
                    key: value for key, value in each["metadata"].items() if key in fields
                },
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


async def _remove_idle_mirrors(cluster: Cluster) -> list[str]:
    queues = {each["metadata"]["name"]: each for each in await list_if_served(cluster, QUEUES)}
    mirrors = {mirror.name: mirror for mirror in map(mirror_of, queues.values()) if mirror}
    if not mirrors:
        return []
    in_use = await queues_in_use(cluster)
    in_use.update(map(queue_of, await list_if_served(cluster, CRON_JOBS)))
    kept = {name for used in in_use & mirrors.keys() for name in tree_of(mirrors).path(used)}
    kept &= mirrors.keys()  # A path ends at a cluster Queue.
    for mirror in plan(mirrors, {name: mirrors[name] for name in kept}).remove:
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


async def _delete(cluster: Cluster, bodies: list[Object]) -> None:
    for body in bodies:
        await cluster.delete(resource_of(body), body["metadata"]["name"])
