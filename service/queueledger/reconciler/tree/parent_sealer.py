"""Keeping workloads off the Queues that have, or are about to have, mirrors below them.

One PodGroup on a Queue with children stops scheduling for the whole cluster. So an opted-in Queue
is first named in an admission policy, which holds while we are down. It may have children only once
the API server enforces that policy, requests in flight have timed out, and a fresh list shows that
it has no PodGroups.
"""

import asyncio
import logging
import math
import time
from datetime import datetime
from http import HTTPStatus

from queueledger.domain.instants import instant_of, instant_text
from queueledger.domain.queues.model import ROOT
from queueledger.domain.queues.references import MIRROR_PREFIXES
from queueledger.installation.seal_policy import SEAL_MARK, SEAL_POLICY, seal_policy, sealed_in
from queueledger.kube.cache import ClusterCache
from queueledger.kube.client import CLUSTER_ERRORS, ApiError, Object
from queueledger.kube.resources import POD_GROUPS, POLICIES, QUEUE_TREES
from queueledger.kube.workloads import queue_of, try_submitting
from queueledger.reconciler.tree.grant_records import Records
from queueledger.supervision import wait_at_most

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_MANAGER = "queueledger-seal"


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
        for name in wanted:
            if tree_cache.trees.get(name) is None:
                await self._records.trees.put(None, {"metadata": {"name": name}, "status": {}})
        for (_, name), tree in list(tree_cache.trees.objects.items()):
            if name not in wanted and not tree.get("status", {}).get("shares"):
                await self._records.trees.delete(tree)
        await self._write_policy()
        for (_, name), tree in list(tree_cache.trees.objects.items()):
            if not tree.get("status", {}).get("open"):
                settled = False
                await self._set_status(tree, await self._progress(name, tree.get("status", {})))
        return settled

    async def _write_policy(self) -> None:
        cluster_parents = {name for _, name in self._tree.trees.objects}
        above = {ancestor for name in cluster_parents for ancestor in self._tree.ancestors(name)}
        sealed = {*cluster_parents, *above, ROOT} if cluster_parents else set()
        read = self.policy.get(SEAL_POLICY)
        listed = sealed_in(read) if read else set()
        if listed == sealed and (read is None or read["spec"] == self._applied):
            return
        # A Queue that was out of the policy may have been given workloads meanwhile.
        for name in cluster_parents - listed - self._tree.mirrors_under.keys():
            if tree := self._tree.trees.get(name):
                await self._set_status(tree, {})
        policy = seal_policy(sealed)
        if read:
            policy["metadata"]["resourceVersion"] = read["metadata"]["resourceVersion"]
        # A leader that has fallen behind must not unseal what its successor sealed.
        recorded = await self._cluster.list(QUEUE_TREES)
        if {tree["metadata"]["name"] for tree in recorded} == cluster_parents:
            written = await self._cluster.apply(POLICIES, policy, manager=_MANAGER)
            self._applied = written["spec"]
            self.policy.remember(written)

    async def _progress(self, queue: str, status: Object) -> Object:
        recorded = status.get("shares", {}).keys()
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
        if self._workloads.groups[queue] or queue in map(
            queue_of, await self._cluster.list(POD_GROUPS)
        ):
            message = "it still has PodGroups, which must be gone first, even the Completed ones"
            return {**since, "message": message}
        return {**since, "open": True}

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
