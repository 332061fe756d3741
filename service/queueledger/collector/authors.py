"""Reads the annotations in which admission names the user who changed or deleted an object."""

import time
from collections.abc import Iterable
from http import HTTPStatus

from queueledger.collector.metadata import MAX_TEXT, Metadata, clean
from queueledger.domain.accounting.events import Authorship
from queueledger.domain.authors import CHANGED_BY, DELETED_BY
from queueledger.kube import resources
from queueledger.kube.client import ApiError, Cluster
from queueledger.kube.resources import Resource

_DELETIONS = {DELETED_BY: "queueledger-deleted-by"}
_POLICIES = {
    resources.NAMESPACES: {CHANGED_BY: "queueledger-namespace-changed-by"},
    resources.NAMESPACE_QUEUES: {CHANGED_BY: "queueledger-changed-by", **_DELETIONS},
    resources.RATE_CARDS: _DELETIONS,
    resources.BUDGETS: _DELETIONS,
    resources.ADJUSTMENTS: _DELETIONS,
}
"""For each kind and annotation, the admission policy that keeps it true."""
_RECHECK_SECONDS = 10


class Authors:
    """Anyone can write an annotation whose policy is not installed, so that one is not read."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._installed: set[str] = set()
        self._checked_at: dict[str, float] = {}

    async def look_up(self, resource: Resource, objects: Iterable[Metadata]) -> None:
        if not (policies := _POLICIES.get(resource)):
            return
        used = {
            name for each in objects for key, name in policies.items() if key in each.annotations
        }
        for name in used:
            if time.monotonic() < self._checked_at.get(name, -_RECHECK_SECONDS) + _RECHECK_SECONDS:
                continue
            if await self._is_installed(name):
                self._installed.add(name)
            else:
                self._installed.discard(name)
            self._checked_at[name] = time.monotonic()

    def of(
        self, resource: Resource, metadata: Metadata, *, removed: bool, listed: bool
    ) -> Authorship | None:
        if not (policies := _POLICIES.get(resource)):
            return None
        found = {
            key: clean(metadata.annotations.get(key, ""), MAX_TEXT)
            for key, name in policies.items()
            if name in self._installed
        }
        is_deleted = removed or metadata.deletion_timestamp
        return Authorship(
            changed_by=found.get(CHANGED_BY, ""),
            deleted_by=found.get(DELETED_BY, "") if is_deleted else "",
            generation=metadata.generation,
            listed=listed,
        )

    async def _is_installed(self, name: str) -> bool:
        try:
            policy = await self._cluster.get(resources.POLICIES, name)
            return bool(policy and await self._cluster.get(resources.POLICY_BINDINGS, name))
        except ApiError as error:
            # Usage must still be recorded under the ClusterRole of an earlier release.
            if error.status == HTTPStatus.FORBIDDEN:
                return False
            raise
