"""Which queues PodGroups are in, and which would take one."""

from collections.abc import Iterable

from queueledger.cluster.client import Cluster, Object
from queueledger.cluster.resources import POD_GROUPS
from queueledger.domain.references import DEFAULT_QUEUE, mirror_name


def queue_of(pod_group: Object) -> str:
    return str(pod_group.get("spec", {}).get("queue") or DEFAULT_QUEUE)


def is_unfinished(pod_group: Object) -> bool:
    return bool(pod_group.get("status", {}).get("phase") != "Completed")


async def queues_in_use(cluster: Cluster, namespace: str = "") -> set[str]:
    """The queues that unfinished PodGroups name, from a fresh list."""
    groups = await cluster.list(POD_GROUPS, namespace)
    return {queue_of(group) for group in groups if is_unfinished(group)}


def busy_among(namespace: str, names: Iterable[str], in_use: set[str]) -> set[str]:
    """Those of a namespace's NamespaceQueues whose leaf mirror is in use."""
    return {name for name in names if mirror_name(namespace, name) in in_use} if in_use else set()


async def try_submitting(cluster: Cluster, namespace: str, queue: str) -> Object:
    """What admission makes of a PodGroup in this queue, by a dry run. A refusal is raised."""
    probe = {
        "apiVersion": POD_GROUPS.api_version,
        "kind": POD_GROUPS.kind,
        "metadata": {"generateName": "probe-", "namespace": namespace},
        "spec": {"queue": queue, "minMember": 1},
    }
    path = POD_GROUPS.path(namespace)
    return await cluster.request("POST", path, probe, params={"dryRun": "All"})
