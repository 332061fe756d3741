"""The only writer of a NamespaceQueue's status.

Its grant and conditions come from the tree controller, its counts straight from the watch of
PodGroups, and `allocated` and `usage` from the ledger. Each write carries all three.
"""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import starmap

import msgspec

from queueledger.domain.queues.references import QueueRef
from queueledger.domain.queues.tree import tree_of_parents
from queueledger.kube.cache import ClusterCache
from queueledger.kube.client import CLUSTER_ERRORS, Object, is_refused_for_good, lost_race
from queueledger.kube.informer import ObjectKey, key_of
from queueledger.kube.queue_tree_cache import decode_namespace_queue
from queueledger.kube.resources import NAMESPACE_QUEUES
from queueledger.kube.work_queue import WorkQueue
from queueledger.reconciler.status.figures import (
    LedgerFigures,
    NamespaceFigures,
    PodGroupCounts,
    differs,
    ledger_fields,
)
from queueledger.reconciler.status.pacing import Pacing
from queueledger.telemetry.tracing import PendingTraces, continued

logger = logging.getLogger(__name__)

_WORKERS = 16
_decode_figures = msgspec.json.Decoder(Object).decode


class QueueStatusWriter:
    def __init__(self, cache: ClusterCache, ledger: LedgerFigures) -> None:
        self._cache, self._cluster = cache, cache.cluster
        self._tree, self._workloads = cache.queue_tree, cache.workloads
        self._queues = self._tree.namespace_queues
        self._ledger = ledger
        self._work = WorkQueue()
        self._traces = PendingTraces()
        self._writing: dict[ObjectKey, tuple[Object, asyncio.Event]] = {}
        """The figures on their way to a queue, and the end of that write."""
        self._pacing = Pacing()
        self._ledger_shown: dict[str, NamespaceFigures | None] = {}
        """By namespace, the figures that its queues show already, so that a change of a count
        need not sum and format them again."""
        self._subtrees: dict[str, dict[str, list[str]]] = {}
        """By namespace and name, the ledger's names of each queue and its descendants."""

    async def run(self) -> None:
        await self._tree.synced()
        await self._workloads.pod_groups.synced.wait()
        self._subtrees.clear()  # No listener has kept it current.
        self._work.add(*self._tree.requests, "")  # The empty key ends the first pass.
        with (
            self._queues.listeners.added(self._queue_changed),
            self._workloads.on_counts.added(self._counts_changed),
            self._ledger.listeners.added(self._ledger_changed),
        ):
            await self._work.run(self._reconcile, _WORKERS)

    async def write_grant(self, read: Object, grant_status: Object) -> bool:
        """False if the queue's spec or conditions have changed since it was `read`."""
        namespace, name = key = key_of(read)
        while key in self._writing:
            await self._writing[key][1].wait()
        queue = self._queues.objects.get(key)
        if not (self._tree.mirroring and queue and _basis(queue) == _basis(read)):
            return False
        [(_, _, figures)] = self._wanted(namespace, self._ledger.namespaces.get(namespace), name)
        await self._write(queue, grant_status, figures)
        return True

    def _ledger_changed(self, namespace: str) -> None:
        if namespace in self._tree.requests:
            self._traces.note(namespace)
        self._counts_changed(namespace)

    def _counts_changed(self, namespace: str) -> None:
        if namespace in self._tree.requests:
            self._pacing.changed(asyncio.get_running_loop().time())
            self._work.add(namespace)

    def _queue_changed(self, before: Object | None, after: Object | None) -> None:
        key = key_of(after or before or {})
        # Our own write of new figures needs no second pass when it comes back.
        if not (
            before
            and after
            and key in self._writing
            and _decode_figures(after["figures"]) == self._writing[key][0]
            and (before["status"], before.get("spec")) == (after["status"], after.get("spec"))
        ):
            self._subtrees.pop(key[0], None)
            self._ledger_shown.pop(key[0], None)
            self._work.add(key[0])

    async def _reconcile(self, namespace: str) -> bool:
        if not namespace:
            self._ledger.wanted.set()
        if namespace not in self._tree.requests:
            self._pacing.forget(namespace)
            return True
        if not (self._tree.mirroring and self._workloads.pod_groups.served):
            return False
        now = asyncio.get_running_loop().time()
        if delay := self._pacing.delay(namespace, now):
            self._work.add_after(namespace, delay)
            return True
        causes = self._traces.take(namespace)
        ledger = self._ledger.namespaces.get(namespace)
        unshown = None if ledger is self._ledger_shown.get(namespace) else ledger
        compared = self._wanted(namespace, unshown)
        due = [(queue, wanted) for queue, shown, wanted in compared if differs(shown, wanted)]
        self._ledger_shown[namespace] = ledger
        if not due:
            return True
        self._pacing.wrote(namespace, now)
        with continued("write status", causes, namespace=namespace) if causes else nullcontext():
            if len(due) == 1:  # The usual case, which needs no task.
                return await self._write_figures(*due[0])
            return all(await asyncio.gather(*starmap(self._write_figures, due)))

    async def _write_figures(self, queue: Object, figures: Object) -> bool:
        key = key_of(queue)
        if key in self._writing:  # A grant is being written, so ours would conflict.
            self._ledger_shown.pop(key[0], None)
            return False
        try:
            await self._write(queue, queue["status"], figures)
        except CLUSTER_ERRORS as error:
            self._ledger_shown.pop(key[0], None)
            if not lost_race(error):
                logger.warning("cannot write the status of %s: %s", "/".join(key), error)
            return is_refused_for_good(error)
        return True

    def _wanted(
        self, namespace: str, ledger: NamespaceFigures | None, only: str = ""
    ) -> Iterator[tuple[Object, Object, Object]]:
        """Each queue, the figures that it shows, and those that it should show.

        They include its descendants'. Without `ledger`, only the counts change.
        """
        counts = PodGroupCounts(self._cache, namespace)
        for name, subtree in (
            self._subtrees.get(namespace) or self._find_subtrees(namespace)
        ).items():
            if only in ("", name):
                queue = self._queues.objects[namespace, name]
                shown = _decode_figures(queue["figures"])
                held = ledger.of(subtree) if ledger else ledger_fields(shown)
                yield queue, shown, counts.of(subtree) | held

    def _find_subtrees(self, namespace: str) -> dict[str, list[str]]:
        refs = {name: str(QueueRef(namespace, name)) for name in self._tree.requests[namespace]}
        queues = self._queues.objects
        tree = tree_of_parents({ref: _parent_of(queues[namespace, n]) for n, ref in refs.items()})
        found = self._subtrees[namespace] = {name: tree.subtree(ref) for name, ref in refs.items()}
        return found

    async def _write(self, queue: Object, grant_status: Object, figures: Object) -> None:
        # The version keeps this off a newer spec, and off another queue of the same name.
        metadata = {key: queue["metadata"][key] for key in ("namespace", "name", "resourceVersion")}
        body = {"metadata": metadata, "status": grant_status | figures}
        self._writing[key := key_of(queue)] = figures, asyncio.Event()
        try:
            written = await self._cluster.replace(
                NAMESPACE_QUEUES, body, "status", decode=decode_namespace_queue
            )
            self._queues.remember(written)
        finally:
            self._writing.pop(key)[1].set()


def _parent_of(queue: Object) -> str:
    parent = queue["status"].get("granted", {}).get("parent") or queue.get("spec", {}).get(
        "parent", ""
    )
    return str(QueueRef.from_parent(queue["metadata"]["namespace"], parent))


def _basis(queue: Object) -> object:
    """What a grant's status was worked out from, apart from other objects."""
    metadata = queue["metadata"]
    return metadata["uid"], metadata["generation"], queue.get("spec"), queue["status"]
