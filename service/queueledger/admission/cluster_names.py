"""The namespaces, tenants and queues that the cluster has now."""

from queueledger.domain.queues.references import QueueRef, tenant_of
from queueledger.kube.cache import ClusterCache


def namespaces_in(cache: ClusterCache) -> set[str]:
    return {each["metadata"]["name"] for each in cache.namespaces.objects.values()}


def tenants_in(cache: ClusterCache) -> set[str]:
    namespaces = (each["metadata"] for each in cache.namespaces.objects.values())
    return {tenant_of(each["name"], each.get("labels")) for each in namespaces}


def queues_in(cache: ClusterCache) -> set[str]:
    """As the ledger spells them, so without mirrors."""
    tree = cache.queue_tree
    return {*tree.cluster_queues, *(str(QueueRef(*key)) for key in tree.namespace_queues.objects)}
