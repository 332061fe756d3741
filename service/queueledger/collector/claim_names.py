"""Bounds the ResourceClaims that a pod can name. Each costs the ledger a record."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from queueledger.collector.metadata import Metadata
from queueledger.collector.pod_schema import Pod
from queueledger.collector.resource_claims import Claim
from queueledger.domain.accounting.facts import PodFact
from queueledger.kube.client import Cluster
from queueledger.kube.list_watch import WatchSource, in_served_version, list_pages

MAX_CLAIMS = 32
"""Of a pod that names more and has not started, only the allocated ones are recorded."""


class ClaimNames:
    """A cache of the claims that have devices, which the watch fills."""

    def __init__(self, cluster: Cluster, source: WatchSource[Any]) -> None:
        self._cluster, self._source = cluster, source
        self._allocated: set[tuple[str, str]] = set()
        self._listed: set[str] = set()

    def remember(self, claim: Claim) -> None:
        if claim.status and claim.status.allocation:
            self._allocated.add((claim.metadata.namespace, claim.metadata.name))

    def forget(self, claim: Metadata) -> None:
        self._allocated.discard((claim.namespace, claim.name))

    async def look_up(self, pods: Iterable[Pod]) -> None:
        """A watch that has resumed does not deliver the claims from before it."""
        namespaces = {pod.metadata.namespace for pod in pods if _is_over_limit(pod)}
        for namespace in sorted(namespaces - self._listed):
            if source := await in_served_version(self._cluster, self._source):
                async for items, _ in list_pages(
                    self._cluster, replace(source, namespace=namespace)
                ):
                    for claim in (item for item in items if type(item) is Claim):
                        self.remember(claim)
            self._listed.add(namespace)

    def bound(self, pod: Pod, fact: PodFact, problems: list[str]) -> None:
        if not _is_over_limit(pod):
            return
        named, namespace = len(fact.claims), pod.metadata.namespace
        fact.claims = [name for name in fact.claims if (namespace, name) in self._allocated]
        if pod.spec.node_name and len(fact.claims) < named:
            problems.append(
                f"{named - len(fact.claims):,} of its ResourceClaims are not recorded: it names "
                f"more than {MAX_CLAIMS}, and these are not allocated"
            )


def _is_over_limit(pod: Pod) -> bool:
    """A kubelet starts a pod only once all its claims are reserved, so those are all real."""
    return len(pod.spec.resource_claims) > MAX_CLAIMS and not any(
        each.state.running or (each.state.terminated and each.state.terminated.started_at)
        for each in pod.status.container_statuses + pod.status.init_container_statuses
    )
