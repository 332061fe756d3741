"""Reads the annotations in which admission names the user who wrote or deleted an object."""

import time
from collections.abc import Iterable
from datetime import datetime
from http import HTTPStatus

from queueledger.collector.metadata import MAX_TEXT, Metadata, clean
from queueledger.collector.submissions import Submission
from queueledger.domain.accounting.events import Authorship
from queueledger.domain.authors import CHANGED_BY, DELETED_BY
from queueledger.domain.instants import FOREVER, Instant, instant_of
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
_SUBMISSIONS = "queueledger-submitted-by"
_RECHECK_SECONDS = 10
POLICY_DELAY_SECONDS = 5
"""An API server loads new policies once a second."""


class Authors:
    """Anyone can write an annotation whose policy is not installed, so that one is not read."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._enforced_from: dict[str, Instant] = {}
        """For each policy that is installed."""
        self._checked_at: dict[str, float] = {}

    async def look_up(self, resource: Resource, objects: Iterable[Metadata]) -> None:
        if not (policies := _POLICIES.get(resource)):
            return
        used = {
            name for each in objects for key, name in policies.items() if key in each.annotations
        }
        for name in used:
            await self._check(name)

    async def look_up_submitters(self, submissions: Iterable[Submission | None]) -> None:
        if any(submissions):
            await self._check(_SUBMISSIONS)

    def submitter(self, submission: Submission | None) -> str:
        """Nobody has checked the annotation of an object that is older than the policy."""
        if submission and submission.created >= self._enforced_from.get(_SUBMISSIONS, FOREVER):
            return submission.user
        return ""

    def of(
        self, resource: Resource, metadata: Metadata, *, removed: bool, listed: bool
    ) -> Authorship | None:
        if not (policies := _POLICIES.get(resource)):
            return None
        found = {
            key: clean(metadata.annotations.get(key, ""), MAX_TEXT)
            for key, name in policies.items()
            if name in self._enforced_from
        }
        is_deleted = removed or metadata.deletion_timestamp
        return Authorship(
            changed_by=found.get(CHANGED_BY, ""),
            deleted_by=found.get(DELETED_BY, "") if is_deleted else "",
            generation=metadata.generation,
            listed=listed,
        )

    async def _check(self, name: str) -> None:
        if time.monotonic() < self._checked_at.get(name, -_RECHECK_SECONDS) + _RECHECK_SECONDS:
            return
        if installed := await self._installed_at(name):
            self._enforced_from[name] = installed + POLICY_DELAY_SECONDS
        else:
            self._enforced_from.pop(name, None)
        self._checked_at[name] = time.monotonic()

    async def _installed_at(self, name: str) -> Instant | None:
        try:
            policy = await self._cluster.get(resources.POLICIES, name)
            binding = policy and await self._cluster.get(resources.POLICY_BINDINGS, name)
        except ApiError as error:
            # Usage must still be recorded under the ClusterRole of an earlier release.
            if error.status == HTTPStatus.FORBIDDEN:
                return None
            raise
        if not (policy and binding):
            return None
        created = (each["metadata"]["creationTimestamp"] for each in (policy, binding))
        return instant_of(max(map(datetime.fromisoformat, created)))
