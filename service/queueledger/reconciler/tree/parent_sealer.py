"""Keeping workloads off the Queues that have, or are about to have, mirrors below them.

One PodGroup on a Queue with children stops scheduling for the whole cluster. So an opted-in Queue
is first named in an admission policy, which holds while we are down. It may have children only once
the API server enforces that policy, requests in flight have timed out, and a fresh list shows that
it has no PodGroups or unfinished Jobs.

The seal would keep a Job from restarting, so a Queue that is in use is not sealed. Nor is it sealed
in a pause between two jobs, unless each namespace that used it has asked for a queue under it.
"""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Iterable
from datetime import datetime
from http import HTTPStatus

from queueledger.domain.instants import instant_of, instant_text
from queueledger.domain.queues.model import ROOT
from queueledger.domain.queues.opt_in import IN_USE, USED_BY, in_use_warning
from queueledger.domain.queues.references import CLUSTER_PREFIX, MIRROR_PREFIXES
from queueledger.installation.seal_policy import SEAL_MARK, SEAL_POLICY, seal_policy, sealed_in
from queueledger.kube.cache import ClusterCache
from queueledger.kube.client import CLUSTER_ERRORS, ApiError, Object
from queueledger.kube.resources import POLICIES, QUEUE_TREES
from queueledger.kube.workloads import queue_users, try_submitting
from queueledger.reconciler.tree.grant_records import Records
from queueledger.supervision import wait_at_most

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_MANAGER = "queueledger-seal"
_REVISION = "queueledger.io/revision"


class Sealer:
    def __init__(self, cache: ClusterCache, records: Records) -> None:
        self.policy = cache.named(POLICIES, SEAL_POLICY)
        self.changed = asyncio.Event()
        self._cluster = cache.cluster
        self._settings = cache.settings
        self._records = records
        self._tree = cache.queue_tree
        self._workloads = cache.workloads
        self._applied: Object | None = None

    async def run(self) -> None:
        with self.policy.listeners.added(lambda _before, _after: self.changed.set()):
            await self._keep_sealed()

    async def _keep_sealed(self) -> None:
        while True:
            self.changed.clear()
            wait: float | None = None
            try:
                if self._tree.mirroring and not await self._seal():
                    wait = _POLL_SECONDS
            except CLUSTER_ERRORS as error:
                if not (isinstance(error, ApiError) and error.status == HTTPStatus.CONFLICT):
                    logger.warning("sealing opted-in Queues failed: %r", error)
                wait = 1
            await wait_at_most(self.changed, wait)

    async def _seal(self) -> bool:
        """Whether nothing is left to wait for."""
        tree_cache, settled = self._tree, True
        wanted = tree_cache.cluster_queues.keys() & tree_cache.mirrors_under.keys()
        if not tree_cache.unsupported:
            wanted |= tree_cache.opted_in
        wanted = {name for name in wanted if not name.startswith(MIRROR_PREFIXES)}
        if new := sorted(name for name in wanted if tree_cache.trees.get(name) is None):
            users = await queue_users(self._cluster)
            for name in new:
                is_used = name in users and name not in tree_cache.mirrors_under
                status = _leave_in_use(name, users[name]) if is_used else {}
                await self._records.trees.put(None, {"metadata": {"name": name}, "status": status})
        for (_, name), tree in list(tree_cache.trees.objects.items()):
            if name not in wanted and not tree.get("status", {}).get("shares"):
                await self._records.trees.delete(tree)
        await self._write_policy()
        for (_, name), tree in list(tree_cache.trees.objects.items()):
            if not tree.get("status", {}).get("open"):
                settled = False
                await self._set_status(tree, await self._progress(name, tree.get("status", {})))
        return settled

    async def _write_policy(self, *, touch: bool = False) -> bool:
        """Whether it already listed the right Queues. `touch` then gives it a new version."""
        cluster_parents = _to_seal(self._tree.trees.objects.values())
        above = {ancestor for name in cluster_parents for ancestor in self._tree.ancestors(name)}
        sealed = {*cluster_parents, *above, ROOT} if cluster_parents else set()
        read = self.policy.get(SEAL_POLICY)
        listed = sealed_in(read) if read else set()
        is_right = listed == sealed and (read is None or read["spec"] == self._applied)
        if is_right and not touch:
            return True
        # A Queue that was out of the policy may have been given workloads meanwhile.
        for name in cluster_parents - listed - self._tree.mirrors_under.keys():
            if tree := self._tree.trees.get(name):
                await self._set_status(tree, {})
        policy = seal_policy(sealed)
        policy["metadata"]["annotations"] = {_REVISION: secrets.token_hex(4)}
        if read:
            policy["metadata"]["resourceVersion"] = read["metadata"]["resourceVersion"]
        # A leader that has fallen behind must not unseal what its successor sealed.
        if _to_seal(await self._cluster.list(QUEUE_TREES)) != cluster_parents:
            return False
        written = await self._cluster.apply(POLICIES, policy, manager=_MANAGER)
        self._applied = written["spec"]
        self.policy.remember(written)
        return is_right

    async def _progress(self, queue: str, status: Object) -> Object:
        if USED_BY in status:
            return await self._while_in_use(queue, set(status[USED_BY]))
        recorded = status.get("shares", {}).keys()
        may_unseal = not recorded and queue not in self._tree.mirrors_under
        # A workload can arrive between the opt-in and the seal.
        if may_unseal and self._workloads.users(queue) and (users := await self._users(queue)):
            return _leave_in_use(queue, users)
        if "sealedAt" not in status:
            if not await self._is_enforced(queue):
                return {"message": f"the policy {SEAL_POLICY} is not in force yet"}
            status = {"sealedAt": instant_text(math.ceil(time.time()))}
        since = {"sealedAt": status["sealedAt"]}
        due = instant_of(datetime.fromisoformat(status["sealedAt"])) + self._settings.seal_seconds
        if self._settings.seal_seconds and time.time() < due:
            opens = instant_text(math.ceil(due))
            return {**since, "message": f"it was opted in just now, and opens at {opens}"}
        # After the record was lost, what is held must be back in it before more is granted.
        holders = {each.namespace for each in self._tree.mirrors_under.get(queue, {}).values()}
        if holders - recorded:
            return {**since, "message": "the shares of its children are being recorded again"}
        if self._workloads.users(queue) or await self._users(queue):
            message = "it still has unfinished Jobs or PodGroups; even Completed PodGroups must go"
            return {**since, "message": message}
        # A former leader may be about to unseal it. That write must conflict.
        if not await self._write_policy(touch=True):
            return status
        return {**since, "open": True}

    async def _while_in_use(self, queue: str, used_by: set[str]) -> Object:
        """The status of a Queue that was left in use. An empty one has it sealed."""

        def has_asked(namespace: str) -> bool:
            requests = self._tree.requests.get(namespace, {}).values()
            return any(request.parent == CLUSTER_PREFIX + queue for request in requests)

        users = self._workloads.users(queue)
        if not users and all(map(has_asked, used_by)) and not (users := await self._users(queue)):
            return {}
        return _in_use(used_by | users)

    async def _users(self, queue: str) -> set[str]:
        return (await queue_users(self._cluster, cron_jobs=False)).get(queue, set())

    async def _is_enforced(self, queue: str) -> bool:
        try:
            await try_submitting(self._cluster, self._settings.namespace, queue)
        except ApiError as error:
            if SEAL_MARK in error.message:
                return True
            raise
        return False

    async def _set_status(self, tree: Object, status: Object) -> None:
        before = tree.get("status", {})
        if "shares" in before:
            status = {**status, "shares": before["shares"]}
        if status != before:
            await self._records.trees.put(tree, {"metadata": {}, "status": status})


def _to_seal(trees: Iterable[Object]) -> set[str]:
    return {tree["metadata"]["name"] for tree in trees if USED_BY not in tree.get("status", {})}


def _leave_in_use(queue: str, namespaces: set[str]) -> Object:
    logger.warning("%s", " ".join(in_use_warning(queue, namespaces)))
    return _in_use(namespaces)


def _in_use(namespaces: set[str]) -> Object:
    return {USED_BY: sorted(namespaces), "message": IN_USE}
