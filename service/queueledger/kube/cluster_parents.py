"""Reads the opted-in Queues afresh, for a process that does not watch the queue tree."""

from queueledger.domain.queues.converters import cluster_queue_of
from queueledger.domain.queues.limits import Limits, summed
from queueledger.domain.queues.mirrors import MANAGED_BY
from queueledger.domain.queues.model import ROOT, ClusterParent
from queueledger.domain.queues.opt_in import why_no_children
from queueledger.domain.queues.tree import tree_of
from queueledger.kube.client import Cluster, list_if_served
from queueledger.kube.resources import QUEUE_TREES, QUEUES

_NOT_MIRRORS = ",".join(f"{key}!={value}" for key, value in MANAGED_BY.items())


async def read_parents(
    cluster: Cluster, namespace: str
) -> tuple[dict[str, ClusterParent], dict[str, Limits]]:
    """By name, the Queues that allow the namespace, and what it holds of each."""
    listed = await list_if_served(cluster, QUEUES, labelSelector=_NOT_MIRRORS)
    queues = {queue.name: queue for queue in map(cluster_queue_of, listed)}
    trees = await list_if_served(cluster, QUEUE_TREES)
    statuses = {each["metadata"]["name"]: each.get("status", {}) for each in trees}
    tree, parents, held = tree_of(queues), {}, {}
    for name, queue in queues.items():
        if queue.allows(namespace):
            status = statuses.get(name, {})
            shares = {own: Limits.of_texts(each) for own, each in status.get("shares", {}).items()}
            held[name] = shares.pop(namespace, Limits())
            parents[name] = ClusterParent(
                queue,
                tuple(
                    queues[each] for each in tree.path(name)[1:] if each != ROOT and each in queues
                ),
                summed([*shares.values(), *(queues[each].limits for each in tree.children(name))]),
                why_no_children(name, status),
            )
    return parents, held
