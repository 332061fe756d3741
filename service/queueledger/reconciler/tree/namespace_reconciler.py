"""Reconciles one namespace: decides its grants, records them, writes mirrors and conditions."""

import time
from dataclasses import dataclass

from queueledger.domain.instants import instant_text
from queueledger.domain.queues.grants import decide
from queueledger.domain.queues.mirrors import Mirror, grants_in, mirrors_for
from queueledger.domain.queues.model import (
    CLOSED,
    CLOSING,
    FINALIZER,
    OPEN,
    ConditionCause,
    ConditionReason,
    Decision,
    QueueRequest,
    is_cluster,
)
from queueledger.domain.queues.references import CLUSTER_PREFIX
from queueledger.kube.cache import ClusterCache
from queueledger.kube.client import Object
from queueledger.kube.resources import NAMESPACE_QUEUES
from queueledger.kube.workloads import busy_among, queues_in_use
from queueledger.reconciler.status.queue_status import QueueStatusWriter
from queueledger.reconciler.tree.conditional_writer import StaleError
from queueledger.reconciler.tree.conditions import status_of, with_mirror
from queueledger.reconciler.tree.enforcement_monitor import EnforcementMonitor
from queueledger.reconciler.tree.events import EventRecorder
from queueledger.reconciler.tree.grant_records import NamespaceRecord, Records
from queueledger.reconciler.tree.mirror_writer import InUseError, Mirroring

# A mirror is normally Open within milliseconds, which is not worth a condition and an Event.
_QUIET_SECONDS = 2


@dataclass(frozen=True, slots=True)
class ReconcileResult:
    cluster_parents: set[str]
    """The cluster Queues that the namespace holds or asks for a share of."""
    waiting: bool
    """Whether one of its NamespaceQueues was refused."""
    settled: bool


class NamespaceReconciler:
    def __init__(
        self,
        cache: ClusterCache,
        records: Records,
        status: QueueStatusWriter,
        events: EventRecorder,
        enforcement: EnforcementMonitor,
    ) -> None:
        self._cluster = cache.cluster
        self._tree = cache.queue_tree
        self._workloads = cache.workloads
        self._records = records
        self._status = status
        self._events = events
        self._enforcement = enforcement
        self._mirroring = Mirroring(cache.cluster, self._tree)
        self._pending_since: dict[str, dict[str, float]] = {}

    async def reconcile(self, namespace: str) -> ReconcileResult:
        tree_cache = self._tree
        record = NamespaceRecord(self._records, namespace)
        await self._finish(namespace, record)

        requests = dict(tree_cache.requests.get(namespace, {}))
        queues = {name: tree_cache.namespace_queues.objects[namespace, name] for name in requests}
        parents = {each.parent for each in requests.values()}
        parents |= {each.parent for each in record.grants.values()}
        decision, waits_for_pods = await self._decide(record, requests, parents)

        # A guarantee is charged to its NamespaceQueue, which must outlive the mirror.
        for name in sorted(decision.grants.keys() - record.grants.keys()):
            if FINALIZER in queues[name]["metadata"].get("finalizers", ()):
                await self._confirm_finalizer(queues[name]["metadata"])
            else:
                queues[name] = await self._add_finalizer(queues[name])
        await record.advance(decision.grants)
        try:
            error_text = await self._mirroring.apply(record)
        except InUseError:
            raise StaleError from None
        if not error_text:
            await record.release()
        await self._report(record, queues, decision, error_text)
        return ReconcileResult(
            {parent.removeprefix(CLUSTER_PREFIX) for parent in parents if is_cluster(parent)},
            any(verdict.refusal for verdict in decision.verdicts.values()),
            not (error_text or waits_for_pods or namespace in self._pending_since),
        )

    async def _decide(
        self, record: NamespaceRecord, requests: dict[str, QueueRequest], parents: set[str]
    ) -> tuple[Decision, bool]:
        """Also says whether it waits for a Completed PodGroup's pods, which no watch follows."""
        namespace = record.namespace

        def given(in_use: set[str]) -> Decision:
            busy = busy_among(namespace, {*requests, *record.grants}, in_use)
            context = self._tree.quota_context(namespace, parents, busy)
            return decide(requests, record.grants, context)

        in_use = self._workloads.in_use(namespace)
        unsure = self._workloads.completed(namespace) - in_use
        decision = given(in_use)
        # Pods are listed only if they could change the decision.
        if not unsure or given(in_use | unsure) == decision:
            return decision, False
        needed = unsure & await queues_in_use(self._cluster, namespace)
        decision = given(in_use | needed)
        return decision, bool(needed) and decision != given(in_use)

    async def _finish(self, namespace: str, record: NamespaceRecord) -> None:
        """Write the recorded grants' mirrors first, so that a former leader's writes conflict."""
        try:
            await self._mirroring.apply(record)
        except InUseError:
            await record.rewrite(grants_in(self._tree.mirrors.get(namespace, {})))

    async def _report(
        self,
        record: NamespaceRecord,
        queues: dict[str, Object],
        decision: Decision,
        error_text: str,
    ) -> None:
        namespace = record.namespace
        targets = {each.owner: each for each in mirrors_for(namespace, decision.grants).values()}
        actual = {each.owner: each.name for each in self._tree.mirrors.get(namespace, {}).values()}
        was_pending = self._pending_since.pop(namespace, {})
        enforced = self._enforcement.judge(namespace, decision.grants)
        now = instant_text(int(time.time()))
        for name, queue in queues.items():
            if "deletionTimestamp" not in queue["metadata"]:
                queue = await self._add_finalizer(queue)
            elif name not in targets and name not in actual:
                await self._remove_finalizer(queue, record)
                continue
            cause = self._mirror_cause(targets[name], error_text) if name in targets else None
            verdict = with_mirror(decision.verdicts[name], cause)
            if verdict.ready.reason is ConditionReason.MIRROR_PENDING:
                since = was_pending.get(name, time.monotonic())
                self._pending_since.setdefault(namespace, {})[name] = since
                if time.monotonic() - since < _QUIET_SECONDS:
                    continue
            grant = decision.grants.get(name)
            status = status_of(queue, verdict, grant, enforced.get(name), actual.get(name), now)
            if status != queue["status"]:
                if not await self._status.write_grant(queue, status):
                    raise StaleError
                self._events.transitions(queue, status, now)

    def _mirror_cause(self, target: Mirror, error_text: str) -> ConditionCause | None:
        state = self._tree.state_of(target.name)
        if state in (CLOSING, CLOSED):
            message = f"Queue {target.name} is {state}; an administrator can reopen it"
            return ConditionCause(ConditionReason.CLOSED, message)
        if self._tree.mirrors.get(target.namespace, {}).get(target.name) != target:
            return ConditionCause(
                ConditionReason.MIRROR_PENDING, error_text or f"writing Queue {target.name}"
            )
        if state != OPEN:
            message = f"waiting for Volcano's controller manager to open Queue {target.name}"
            return ConditionCause(ConditionReason.MIRROR_PENDING, message)
        return None

    async def _confirm_finalizer(self, cached: Object) -> None:
        """Our cache may be behind a successor that has let the NamespaceQueue go."""
        fresh = await self._cluster.get(NAMESPACE_QUEUES, cached["name"], cached["namespace"])
        fields = "uid", "finalizers", "deletionTimestamp"
        if not fresh or any(fresh["metadata"].get(each) != cached.get(each) for each in fields):
            raise StaleError

    async def _remove_finalizer(self, queue: Object, record: NamespaceRecord) -> None:
        if FINALIZER in queue["metadata"].get("finalizers", ()):
            # Another leader may have confirmed the finalizer, and be about to record a grant.
            await record.touch()
            self._tree.namespace_queues.remember(
                await self._cluster.drop_finalizer(NAMESPACE_QUEUES, queue["metadata"], FINALIZER)
            )

    async def _add_finalizer(self, queue: Object) -> Object:
        metadata = queue["metadata"]
        finalizers = metadata.get("finalizers", [])
        if FINALIZER in finalizers:
            return queue
        change = {
            "resourceVersion": metadata["resourceVersion"],
            "finalizers": [*finalizers, FINALIZER],
        }
        written = await self._cluster.patch(
            NAMESPACE_QUEUES,
            metadata["name"],
            {"metadata": change},
            namespace=metadata["namespace"],
        )
        self._tree.namespace_queues.remember(written)
        return {**queue, "metadata": written["metadata"]}
