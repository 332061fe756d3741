"""Writing one namespace's mirrors."""

from queueledger.domain.queues.mirrors import (
    MANAGED_BY,
    Mirror,
    mirrors_for,
    plan,
)
from queueledger.domain.queues.references import MIRROR_OF
from queueledger.kube.client import ApiError, Cluster, Object, lost_race
from queueledger.kube.queue_tree_cache import QueueTreeCache
from queueledger.kube.resources import QUEUES
from queueledger.kube.workloads import queues_in_use
from queueledger.reconciler.tree.conditional_writer import StaleError, Writer
from queueledger.reconciler.tree.creation_fence import planned_from, version_in
from queueledger.reconciler.tree.grant_records import NamespaceRecord


class InUseError(Exception):
    """A workload reached a mirror after its grant was withdrawn."""


class _MirrorRefusedError(Exception):
    pass


class Mirroring:
    def __init__(self, cluster: Cluster, tree_cache: QueueTreeCache) -> None:
        self._cluster = cluster
        self._tree = tree_cache
        self._queues = Writer(cluster, QUEUES, tree_cache.queues)

    async def apply(self, record: NamespaceRecord) -> str:
        """Returns why a write was refused; empty if the mirrors now equal the grants."""
        namespace = record.namespace
        actual = self._tree.mirrors.get(namespace, {})
        steps = plan(actual, mirrors_for(namespace, record.grants))
        if not steps:
            return ""
        read = {name: self._tree.queues.objects["", name] for name in actual}
        # Even after our own write to the record: we may have been frozen and deposed since.
        await record.confirm()
        leaves = {mirror.name for mirror in steps.remove if mirror.is_leaf}
        if leaves and leaves & await queues_in_use(self._cluster, namespace):
            raise InUseError
        try:
            for mirror in steps.remove:
                await self._write(record, mirror, read, remove=True)
            for mirror in steps.shrink:
                await self._write(record, mirror, read)
        except _MirrorRefusedError as refusal:
            return str(refusal)
        # Growing needs only the ancestors, so one refusal need not hold up the other branches.
        refused: dict[str, str] = {}
        for mirror in steps.grow:
            if mirror.parent in refused:
                refused[mirror.name] = refused[mirror.parent]
                continue
            try:
                await self._write(record, mirror, read)
            except _MirrorRefusedError as refusal:
                refused[mirror.name] = str(refusal)
        return next(iter(refused.values()), "")

    async def _write(
        self,
        record: NamespaceRecord,
        mirror: Mirror,
        read: dict[str, Object],
        *,
        remove: bool = False,
    ) -> None:
        if not self._tree.mirroring:
            raise StaleError
        name = mirror.name
        try:
            if remove:
                # Until now its name has kept a former leader's late creation out.
                await record.confirm_fence()
                await self._queues.delete(read.pop(name))
            elif name in read:
                read[name] = await self._queues.put(
                    read[name], {"metadata": {}, "spec": mirror.spec()}
                )
            else:
                self._check_place(mirror)
                metadata = {
                    "name": name,
                    "labels": MANAGED_BY,
                    "annotations": {MIRROR_OF: f"{mirror.namespace}/{mirror.owner}"}
                    | planned_from(mirror.namespace, record.version),
                }
                await self._queues.put(None, {"metadata": metadata, "spec": mirror.spec()})
        except ApiError as error:
            if lost_race(error):
                raise
            if version_in(error):
                raise StaleError from error
            raise _MirrorRefusedError(f"writing Queue {name} failed: {error.message}") from error

    def _check_place(self, mirror: Mirror) -> None:
        tree_cache = self._tree
        if mirror.name in tree_cache.cluster_queues:
            raise _MirrorRefusedError(f"Queue {mirror.name} exists and is not a mirror")
        if mirror.parent in tree_cache.mirrors.get(mirror.namespace, {}):
            return
        cluster_parent = tree_cache.cluster_parent(mirror.parent, mirror.namespace)
        if cluster_parent is None or cluster_parent.unsealed:
            raise _MirrorRefusedError(
                cluster_parent.unsealed if cluster_parent else f"Queue {mirror.parent} is missing"
            )
