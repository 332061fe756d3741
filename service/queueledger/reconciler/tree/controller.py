"""Decides which namespace needs a pass, and runs the passes."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable

from queueledger.domain.queues.references import MIRROR_PREFIXES
from queueledger.kube.client import CLUSTER_ERRORS, Cluster, lost_race
from queueledger.kube.crd_mode import Mode
from queueledger.kube.queue_tree_cache import QueueTreeCache, QueueTreeListener
from queueledger.reconciler.tree.conditional_writer import StaleError
from queueledger.reconciler.tree.events import EventRecorder
from queueledger.reconciler.tree.grant_records import Records
from queueledger.reconciler.tree.namespace_reconciler import NamespaceReconciler, ReconcileResult
from queueledger.reconciler.tree.parent_sealer import Sealer
from queueledger.reconciler.tree.workload_index import WorkloadIndex
from queueledger.settings import Settings

logger = logging.getLogger(__name__)

_WORKERS = 8
_FIRST_RETRY_SECONDS = 0.02
_LAST_RETRY_SECONDS = 10


async def run_tree(
    cluster: Cluster, settings: Settings, on_working: Callable[[], None] = lambda: None
) -> None:
    """Run until cancelled. It writes nothing unless the NamespaceQueue CRD is ours."""
    await _Controller(cluster, settings).run(on_working)


class _Controller(QueueTreeListener):
    def __init__(self, cluster: Cluster, settings: Settings) -> None:
        self._started = False
        self._line: asyncio.Queue[str] = asyncio.Queue()
        self._dirty: set[str] = set()
        self._working: set[str] = set()
        self._failures: dict[str, int] = {}
        self._retries: dict[str, asyncio.TimerHandle] = {}
        self._anchors: dict[str, set[str]] = {}
        self._attached: defaultdict[str, set[str]] = defaultdict(set)
        self._waiting: set[str] = set()

        self._watch = QueueTreeCache(cluster, settings, self)
        records = Records(cluster, self._watch)
        self._occupancy = WorkloadIndex(cluster, self.namespace_changed)
        self._announcer = EventRecorder(cluster)
        self._sealer = Sealer(cluster, settings, records, self._occupancy)
        self._namespaces = NamespaceReconciler(cluster, records, self._occupancy, self._announcer)

    async def run(self, on_working: Callable[[], None]) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch.run())
            informers = (self._occupancy.pod_groups, self._occupancy.jobs, self._sealer.policy)
            for informer in informers:
                tasks.create_task(informer.run())
            await self._watch.synced()
            for informer in informers:
                await informer.synced.wait()
            self._started = True
            tasks.create_task(self._announcer.run())
            tasks.create_task(self._sealer.run())
            for _ in range(_WORKERS):
                tasks.create_task(self._work())
            on_working()
            await self._follow_mode()

    async def _follow_mode(self) -> None:
        """A kind that becomes served has no object to announce it."""
        seen = None
        while True:
            now = (self._active, self._watch.crd.mode, self._watch.crd.is_going)
            if now != seen:
                self.everything_changed()
                if self._watch.crd.mode is Mode.MIRROR and self._watch.crd.is_going:
                    logger.warning(
                        "the NamespaceQueue CRD is being deleted, so the mirrors are left as they "
                        "are. Unless you are uninstalling, run `queueledger install --crds-only` "
                        "and apply the NamespaceQueues again."
                    )
                if self._watch.crd.mode is Mode.NATIVE and self._watch.mirrors:
                    logger.warning(
                        "Volcano now owns NamespaceQueues; the mirrors (Queues named nq.* and "
                        "nqp.*) are left as they are. Run `queueledger uninstall --mirrors-only` "
                        "to remove each once it has drained."
                    )
            seen = now
            await asyncio.sleep(0.5)

    @property
    def _active(self) -> bool:
        return self._watch.mirroring and self._occupancy.pod_groups.served

    def namespace_changed(self, namespace: str) -> None:
        if self._started and namespace not in self._dirty:
            self._dirty.add(namespace)
            if namespace not in self._working:
                self._line.put_nowait(namespace)

    def queues_changed(self, names: Iterable[str]) -> None:
        if not self._started:
            return
        self._sealer.changed.set()
        # A pass under way may be about to attach to one of them.
        touched = set(self._working)
        for name in names:
            touched |= self._attached.get(name, set())
            if name.startswith(MIRROR_PREFIXES):
                touched |= self._waiting
        self._wake(touched)

    def share_freed(self, queue: str) -> None:
        self._wake((self._attached.get(queue, set()) & self._waiting) | self._working)

    def everything_changed(self) -> None:
        if self._started:
            watch = self._watch
            self._sealer.changed.set()
            recorded = (name for _, name in watch.records.objects)
            self._wake({*watch.requests, *watch.mirrors, *watch.shares, *recorded})

    def _wake(self, namespaces: set[str]) -> None:
        """The namespace with the oldest unmet request goes first."""

        def oldest(namespace: str) -> str:
            grants = self._watch.grants(namespace)
            unmet = (
                request.created
                for name, request in self._watch.requests.get(namespace, {}).items()
                if name not in grants or grants[name].limits != request.limits
            )
            return min(unmet, default="~")

        for namespace in sorted(namespaces - self._dirty, key=oldest):
            self.namespace_changed(namespace)

    async def _work(self) -> None:
        while True:
            namespace = await self._line.get()
            self._dirty.discard(namespace)
            if not self._active:
                continue
            self._working.add(namespace)
            settled = await self._pass(namespace)
            self._working.discard(namespace)
            if namespace in self._dirty:
                self._line.put_nowait(namespace)
            self._plan_retry(namespace, settled)
            # A pass with nothing to write never waits, and admission may share this loop.
            await asyncio.sleep(0)

    async def _pass(self, namespace: str) -> bool:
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
        for queue in self._anchors.pop(namespace, set()) - outcome.anchors:
            self._attached[queue].discard(namespace)
            if not self._attached[queue]:
                del self._attached[queue]
        for queue in outcome.anchors:
            self._anchors[namespace] = outcome.anchors
            self._attached[queue].add(namespace)
        self._waiting.discard(namespace)
        if outcome.waiting:
            self._waiting.add(namespace)

    def _plan_retry(self, namespace: str, settled: bool) -> None:
        if retry := self._retries.pop(namespace, None):
            retry.cancel()
        failures = self._failures.pop(namespace, 0)
        if not settled:
            self._failures[namespace] = min(failures + 1, 20)
            delay = min(_FIRST_RETRY_SECONDS * 1.5**failures, _LAST_RETRY_SECONDS)
            self._retries[namespace] = asyncio.get_running_loop().call_later(
                delay, self.namespace_changed, namespace
            )
