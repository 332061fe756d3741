"""Marks an object with the name of the user who is deleting it.

A webhook cannot change the object of a DELETE, so it patches the stored one. The API server then
finds a newer version, admits the request again, and deletes that version. The collector sees the
mark in the object's last state, wherever and whenever it runs.
"""

import asyncio
import logging
from http import HTTPStatus

from queueledger.admission.reviews import ALLOW, Answer, Review
from queueledger.domain.authors import DELETED_BY
from queueledger.kube.client import (
    CLUSTER_ERRORS,
    JSON_PATCH,
    ApiError,
    Cluster,
    Object,
    lost_race,
)
from queueledger.kube.resources import ADJUSTMENTS, BUDGETS, NAMESPACE_QUEUES, RATE_CARDS, Resource
from queueledger.supervision import describe, wait_at_most

logger = logging.getLogger(__name__)

UNMARK_SECONDS = 40
"""The API server gives up on a deletion after 34 seconds, so by then it was refused."""
_PATCH_SECONDS = 4

_RESOURCES = {each.kind: each for each in (NAMESPACE_QUEUES, RATE_CARDS, BUDGETS, ADJUSTMENTS)}
_POINTER = f"/metadata/annotations/{DELETED_BY.replace('/', '~1')}"


class DeletionMarks:
    """`async with`, which at its end removes the marks of refused deletions."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._unmarking: dict[str, asyncio.Task[None]] = {}
        """By the object's UID."""
        self._closing = asyncio.Event()

    async def __aenter__(self) -> DeletionMarks:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._closing.set()
        await asyncio.gather(*self._unmarking.values(), return_exceptions=True)

    async def review(self, review: Review) -> Answer:
        """Never refuses: an object that cannot be marked is deleted by an unknown user."""
        resource, metadata = _RESOURCES[review.kind.kind], (review.old_object or {})["metadata"]
        user, uid = review.user_info.username, metadata["uid"]
        mark = {"resourceVersion": metadata["resourceVersion"], "annotations": {DELETED_BY: user}}
        try:
            async with asyncio.timeout(_PATCH_SECONDS):
                await self._cluster.patch(
                    resource, metadata["name"], {"metadata": mark}, namespace=review.namespace
                )
        except CLUSTER_ERRORS as error:
            if not lost_race(error):
                logger.warning("cannot record who deletes %s: %s", _title(review), describe(error))
            return ALLOW
        if earlier := self._unmarking.get(uid):
            earlier.cancel()
        self._unmarking[uid] = asyncio.create_task(self._unmark_later(resource, review))
        return ALLOW

    async def _unmark_later(self, resource: Resource, review: Review) -> None:
        await wait_at_most(self._closing, UNMARK_SECONDS)
        metadata = (review.old_object or {})["metadata"]
        try:
            async with asyncio.timeout(_PATCH_SECONDS):
                await self._unmark(resource, metadata, review.user_info.username)
        except CLUSTER_ERRORS as error:
            if not (lost_race(error) or _failed_test(error)):
                logger.warning("cannot unmark %s: %s", _title(review), describe(error))
        del self._unmarking[metadata["uid"]]

    async def _unmark(self, resource: Resource, marked: Object, user: str) -> None:
        """An object that waits for its finalizers keeps its mark."""
        name, namespace = marked["name"], marked.get("namespace", "")
        found = (await self._cluster.get(resource, name, namespace) or {}).get("metadata", {})
        if found.get("uid") != marked["uid"] or "deletionTimestamp" in found:
            return
        patch = [
            {"op": "test", "path": "/metadata/deletionTimestamp", "value": None},
            {"op": "test", "path": _POINTER, "value": user},
            {"op": "remove", "path": _POINTER},
        ]
        await self._cluster.patch(
            resource, name, patch, namespace=namespace, content_type=JSON_PATCH
        )


def _failed_test(error: Exception) -> bool:
    return isinstance(error, ApiError) and error.status == HTTPStatus.UNPROCESSABLE_ENTITY


def _title(review: Review) -> str:
    name = (review.old_object or {})["metadata"]["name"]
    return "/".join(filter(None, (review.kind.kind, review.namespace, name)))
