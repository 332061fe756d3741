"""The two records that fence grants, each written by compare-and-swap.

A QueueGrant holds one namespace's grants, and a QueueTree each namespace's share of one cluster
Queue. Whoever grows a share writes the tree and then the grant; whoever frees one writes the grant
and then the tree. So of two leaders that disagree, one always loses before a mirror is written.
"""

import asyncio
import secrets
from collections import defaultdict

from queueledger.domain.queues.converters import grant_record
from queueledger.domain.queues.limits import Limits, widest
from queueledger.domain.queues.mirrors import shares_of
from queueledger.domain.queues.model import Grants
from queueledger.kube.client import Cluster
from queueledger.kube.informer import version_of
from queueledger.kube.queue_tree_cache import QueueTreeCache
from queueledger.kube.resources import QUEUE_GRANTS, QUEUE_TREES
from queueledger.reconciler.tree.conditional_writer import StaleError, Writer
from queueledger.reconciler.tree.creation_fence import enforced_version


class Records:
    def __init__(self, cluster: Cluster, tree_cache: QueueTreeCache) -> None:
        self.cluster = cluster
        self.tree_cache = tree_cache
        self.trees = Writer(cluster, QUEUE_TREES, tree_cache.trees)
        self.grants = Writer(cluster, QUEUE_GRANTS, tree_cache.records)
        # These only spare our own workers conflicts with each other.
        self.locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)


class NamespaceRecord:
    """One namespace's records, from the moment they were read to the end of one pass."""

    def __init__(self, records: Records, namespace: str) -> None:
        self._records = records
        self._tree = tree_cache = records.tree_cache
        self.namespace = namespace
        self._read = tree_cache.records.get(namespace)
        self._shares = dict(tree_cache.shares.get(namespace, {}))
        self._written = False
        self._fenced: Grants | None = None
        self.grants = tree_cache.grants(namespace)

    @property
    def version(self) -> int:
        return version_of(self._read) if self._read else 0

    async def confirm(self) -> None:
        """Raise if our QueueGrant is out of date, since the cached mirrors may be newer than it."""
        fresh = await self._records.cluster.get(QUEUE_GRANTS, self.namespace)
        if (version_of(fresh) if fresh else 0) != self.version:
            raise StaleError

    async def confirm_fence(self) -> None:
        """Raise while the API server would still create a mirror from earlier grants."""
        if self._fenced != self.grants:
            enforced = await enforced_version(self._records.cluster, self.namespace)
            if enforced is not None and enforced < self.version:
                raise StaleError
            self._fenced = self.grants

    async def touch(self) -> None:
        """Make any leader that has read the record so far lose its next write."""
        if not self._written:
            await self.rewrite(self.grants)

    async def advance(self, grants: Grants) -> None:
        before = shares_of(self.grants)
        for queue, share in shares_of(grants).items():
            entry = self._shares.get(queue)
            reserved = Limits.of_texts(entry or {})
            if queue not in before or not before[queue].covers(share):
                await self._set_share(queue, widest(reserved, share), before.get(queue, Limits()))
            elif (entry is None or not reserved.covers(share)) and self._tree.trees.get(queue):
                # The QueueTree was lost. Record what is already held, whether it fits or not.
                await self._set_share(queue, widest(reserved, share))
        if grants != self.grants or (grants and self._read is None):
            await self.rewrite(grants)

    async def rewrite(self, grants: Grants) -> None:
        recorded = {name: grant_record(grant) for name, grant in grants.items()}
        status = {"revision": secrets.token_hex(4), "grants": recorded}
        body = {"metadata": {"name": self.namespace}, "status": status}
        self._read = await self._records.grants.put(self._read, body)
        self.grants, self._written = grants, True

    async def release(self) -> None:
        """Give back what the grants no longer need. The mirrors must equal them by now.

        An empty record stays. Without it, a leader whose watches are behind would take the record
        for lost, and bring withdrawn grants back from the mirrors that it still sees.
        """
        needed = shares_of(self.grants)
        for queue, entry in list(self._shares.items()):
            if Limits.of_texts(entry) != needed.get(queue):
                await self.confirm_fence()
                await self.touch()
                await self._set_share(queue, needed.get(queue))

    async def _set_share(
        self, queue: str, share: Limits | None, grows_from: Limits | None = None
    ) -> None:
        async with self._records.locks[queue]:
            tree = self._tree.trees.get(queue)
            shares = dict(tree["status"].get("shares", {})) if tree else {}
            if tree is None or shares.pop(self.namespace, None) != self._shares.get(queue):
                raise StaleError
            if share is not None:
                if grows_from is not None and not self._has_room(queue, share, grows_from):
                    raise StaleError
                shares[self.namespace] = {**share.texts(), "revision": secrets.token_hex(4)}
            body = {"metadata": {}, "status": {**tree["status"], "shares": shares}}
            await self._records.trees.put(tree, body)
            self._shares[queue] = shares.get(self.namespace, {})

    def _has_room(self, queue: str, share: Limits, held: Limits) -> bool:
        cluster_parent = self._tree.cluster_parent(queue, self.namespace)
        if cluster_parent is None or cluster_parent.unsealed:
            return False
        return widest(cluster_parent.queue.limits.less(cluster_parent.taken), held).covers(share)
