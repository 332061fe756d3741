"""The controller of queue trees: turns changes in the cache into namespaces to reconcile."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable

from queueledger.domain.queues.references import MIRROR_PREFIXES
from queueledger.kube.cache import ClusterCache
from queueledger.kube.client import CLUSTER_ERRORS, lost_race
from queueledger.kube.crd_mode import Mode
from queueledger.kube.queue_tree_cache import QueueTreeListener
from queueledger.kube.work_queue import WorkQueue
from queueledger.reconciler.status.figures import LedgerFigures
from queueledger.reconciler.status.queue_status import QueueStatusWriter
from queueledger.reconciler.tree.conditional_writer import StaleError
from queueledger.reconciler.tree.enforcement_monitor import EnforcementMonitor
from queueledger.reconciler.tree.events import EventRecorder
from queueledger.reconciler.tree.grant_records import Records
from queueledger.reconciler.tree.namespace_reconciler import NamespaceReconciler, ReconcileResult
from queueledger.reconciler.tree.parent_sealer import Sealer
from queueledger.supervision import together

logger = logging.getLogger(__name__)

_WORKERS = 8


async def run_queues(
    cache: ClusterCache, figures: LedgerFigures, on_working: Callable[[], None] = lambda: None
) -> None:
    """Keep NamespaceQueues' mirrors and status right, until cancelled.

    It needs only the API server, and writes nothing unless the NamespaceQueue CRD is ours.
    """
    status = QueueStatusWriter(cache, figures)
    await together(status.run(), _TreeController(cache, status).run(on_working))


class _TreeController(QueueTreeListener):
    def __init__(self, cache: ClusterCache, status: QueueStatusWriter) -> None:
        self._queue = WorkQueue()
        self._cluster_parents: dict[str, set[str]] = {}
        self._attached: defaultdict[str, set[str]] = defaultdict(set)
        self._refused: set[str] = set()
        """The namespaces that have a NamespaceQueue which was not granted."""

        self._tree, self._workloads = cache.queue_tree, cache.workloads
        records = Records(cache.cluster, self._tree)
        self._events = EventRecorder(cache.cluster)
        self._sealer = Sealer(cache, records)
        self._enforcement = EnforcementMonitor(cache, self.queues_changed)
        self._namespaces = NamespaceReconciler(
            cache, records, status, self._events, self._enforcement
        )

    async def run(self, on_working: Callable[[], None]) -> None:
        await self._tree.synced()
        await self._workloads.synced()
        await self._sealer.policy.synced.wait()
        await self._enforcement.nodes.synced.wait()
        on_working()
        with (
            self._tree.listeners.added(self),
            self._workloads.on_in_use.added(self.namespace_changed),
        ):
            await together(
                self._enforcement.run(),
                self._events.run(),
                self._sealer.run(),
                self._queue.run(self._reconcile, _WORKERS),
                self._follow_mode(),
            )

    async def _follow_mode(self) -> None:
        """Poll, because no watch event says that an empty kind has become served."""
        seen = None
        while True:
            now = (self._active, self._tree.mode, self._tree.crd_is_going)
            if now != seen:
                self.everything_changed()
                if self._tree.mode is Mode.MIRROR and self._tree.crd_is_going:
                    logger.warning(
                        "the NamespaceQueue CRD is being deleted, so the mirrors are left as they "
                        "are. Unless you are uninstalling, run `queueledger install --crds-only` "
                        "and apply the NamespaceQueues again."
                    )
                if self._tree.mode is Mode.NATIVE and self._tree.mirrors:
                    logger.warning(
                        "Volcano now owns NamespaceQueues; the mirrors (Queues named nq.* and "
                        "nqp.*) are left as they are. Run `queueledger uninstall --mirrors-only` "
                        "to remove each once it has drained."
                    )
            seen = now
            await asyncio.sleep(0.5)

    @property
    def _active(self) -> bool:
        return self._tree.mirroring and self._workloads.pod_groups.served

    def namespace_changed(self, namespace: str) -> None:
        self._queue.add(namespace)

    def queues_changed(self, names: Iterable[str]) -> None:
        self._sealer.changed.set()
        # A pass under way may be about to attach to one of them.
        touched = set(self._queue.active)
        for name in names:
            touched |= self._attached.get(name, set())
            if name.startswith(MIRROR_PREFIXES):
                touched |= self._refused
        self._enqueue(touched)

    def share_freed(self, queue: str) -> None:
        self._enqueue((self._attached.get(queue, set()) & self._refused) | self._queue.active)

    def everything_changed(self) -> None:
        tree_cache = self._tree
        self._sealer.changed.set()
        recorded = (name for _, name in tree_cache.records.objects)
        self._enqueue({*tree_cache.requests, *tree_cache.mirrors, *tree_cache.shares, *recorded})

    def _enqueue(self, namespaces: set[str]) -> None:
        """The namespace with the oldest unmet request goes first."""

        def oldest(namespace: str) -> str:
            grants = self._tree.grants(namespace)
            unmet = (
                request.created
                for name, request in self._tree.requests.get(namespace, {}).items()
                if name not in grants or grants[name].limits != request.limits
            )
            return min(unmet, default="~")

        self._queue.add(*sorted(namespaces.difference(self._queue.waiting), key=oldest))

    async def _reconcile(self, namespace: str) -> bool:
        if not self._active:
            return True
        try:
            outcome = await self._namespaces.reconcile(namespace)
        except StaleError:
            return False
        except CLUSTER_ERRORS as error:
            if not lost_race(error):
                logger.warning("reconciling the queues of %s failed: %r", namespace, error)
            return False
        except Exception:
            # One tenant's objects must not stop the others' queues.
            logger.exception("reconciling the queues of %s failed", namespace)
            return False
        self._note(namespace, outcome)
        return outcome.settled

    def _note(self, namespace: str, outcome: ReconcileResult) -> None:
        for queue in self._cluster_parents.pop(namespace, set()) - outcome.cluster_parents:
            self._attached[queue].discard(namespace)
            if not self._attached[queue]:
                del self._attached[queue]
        for queue in outcome.cluster_parents:
            self._cluster_parents[namespace] = outcome.cluster_parents
            self._attached[queue].add(namespace)
        self._refused.discard(namespace)
        if outcome.waiting:
            self._refused.add(namespace)
