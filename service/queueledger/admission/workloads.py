"""Turns `namespace/<name>` into a mirror's name, and refuses work that a queue does not take."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import msgspec

from queueledger.admission.reviews import ALLOW, LAG_SECONDS, Answer, Review, ReviewedKind
from queueledger.domain.conditions import condition_of
from queueledger.domain.queues.grants import decide
from queueledger.domain.queues.model import CLOSED, CLOSING, OPEN
from queueledger.domain.queues.references import (
    DEFAULT_QUEUE,
    NAMESPACE_PREFIX,
    QueueRef,
    mirror_name,
)
from queueledger.domain.queues.tree import tree_of
from queueledger.kube.cache import ClusterCache
from queueledger.kube.client import Object
from queueledger.kube.crd_mode import Mode
from queueledger.kube.workloads import GROUP_ANNOTATION, continues_a_job, flow_queues

DEFAULT_QUEUE_LABEL = "queueledger.io/default-queue"

Gate = Callable[[Review, Sequence[str]], str | None]
"""Why a new workload is refused, if it is. It is given the ledger's names of the workload's
queue and of all its ancestors, and must answer from memory."""

_FIELDS = {
    "PodGroup": ("spec", "queue"),
    "Job": ("spec", "queue"),
    "JobTemplate": ("spec", "queue"),
    "CronJob": ("spec", "jobTemplate", "spec", "queue"),
    "Pod": ("metadata", "annotations", "scheduling.volcano.sh/queue-name"),
}
# How long a workload waits for a NamespaceQueue that was written just before it.
_RECONCILE_SECONDS = 3


class Workloads:
    def __init__(self, cache: ClusterCache, gates: Sequence[Gate]) -> None:
        self._namespaces = cache.namespaces
        self._cluster = cache.cluster
        self._tree = cache.queue_tree
        self._gates = gates

    async def resolve(self, review: Review) -> Answer:
        """For a workload that names `namespace/<name>`."""
        if review.kind.kind == "JobFlow":
            return await self._resolve_flows(review)
        reference, before = _queue_in(review, review.object), _queue_in(review, review.old_object)
        if reference == before or not reference.startswith(NAMESPACE_PREFIX):
            return ALLOW
        return self._send(review, reference.removeprefix(NAMESPACE_PREFIX))

    async def _resolve_flows(self, review: Review) -> Answer:
        """Each step of a JobFlow may hold a Job's spec, as a JobTemplate does."""
        patch = []
        for index, queue in enumerate(flow_queues(review.object or {})):
            template = {"spec": {"queue": queue}}
            step = msgspec.structs.replace(
                review, kind=ReviewedKind("JobTemplate"), object=template, old_object=None
            )
            if (answer := await self.resolve(step)).refusal:
                return answer
            path = f"/spec/flows/{index}/patch/jobSpec/queue"
            patch += [{**operation, "path": path} for operation in answer.patch]
        return Answer(patch=patch)

    async def default(self, review: Review) -> Answer:
        """For a workload that names no queue, in a namespace that has a default."""
        if before := _queue_in(review, review.old_object):
            return _rewrite(review, before)
        namespace = self._namespaces.get(review.namespace)
        name = namespace and namespace["metadata"].get("labels", {}).get(DEFAULT_QUEUE_LABEL)
        if not isinstance(name, str):
            return Answer("the namespace's default queue is not known yet; retry", patience=2)
        return self._send(review, name) if name else ALLOW

    async def redirect(self, review: Review) -> Answer:
        """For a workload that names a cluster Queue, in a namespace that is moving off it.

        It goes to the NamespaceQueue of the same name. While that takes no work, it stays.
        """
        name = _queue_in(review, review.object) or DEFAULT_QUEUE
        mirror = mirror_name(review.namespace, name)
        if before := _queue_in(review, review.old_object):
            return _rewrite(review, mirror) if before == mirror else ALLOW
        queue = self._tree.namespace_queues.get(name, review.namespace)
        if queue is None or not self._tree.mirroring:
            return ALLOW
        if cause := self._why_not(review.namespace, name, condition_of(queue["status"], "Ready")):
            stays = f'this workload stays on Queue "{name}": NamespaceQueue "{name}" {cause}'
            return Answer(warnings=[stays])
        return self._send(review, name)

    async def check_mirror(self, review: Review) -> Answer:
        """For a workload that names a mirror, by itself or after `resolve`."""
        answer = self._check_mirror(review)
        if (
            answer.refusal
            and review.kind.kind == "PodGroup"
            and await continues_a_job(self._cluster, review.namespace, review.object or {})
        ):
            return ALLOW
        return answer

    def _check_mirror(self, review: Review) -> Answer:
        queue = _queue_in(review, review.object)
        known = self._tree.requests.get(review.namespace, ())
        namespace, name = QueueRef.from_workload(review.namespace, queue, known)
        if not namespace or mirror_name(namespace, name) != queue:
            refusal = f"Queue {queue} is not the mirror of a NamespaceQueue in {review.namespace}"
            return Answer(refusal, patience=LAG_SECONDS)
        return self._check(review, name) if self._tree.mirroring else ALLOW

    def _send(self, review: Review, name: str) -> Answer:
        mirror = mirror_name(review.namespace, name)
        if mirror == _queue_in(review, review.old_object):
            return _rewrite(review, mirror)
        if self._tree.mode is Mode.NATIVE:
            return _rewrite(review, NAMESPACE_PREFIX + name)
        answer = self._check(review, name)
        return answer if answer.refusal else _rewrite(review, mirror)

    def _check(self, review: Review, name: str) -> Answer:
        namespace = review.namespace
        queue = self._tree.namespace_queues.get(name, namespace)
        if queue is None:
            refusal = f"NamespaceQueue {name[:253]!r} does not exist in namespace {namespace}"
            return Answer(refusal, patience=LAG_SECONDS)
        if not _is_new_work(review):
            return ALLOW
        ready = condition_of(queue["status"], "Ready")
        if refusal := self._why_not(namespace, name, ready):
            observed = ready.get("observedGeneration") == queue["metadata"]["generation"]
            answer = Answer(f"NamespaceQueue {namespace}/{name} {refusal}", patience=LAG_SECONDS)
            return answer if observed else replace(answer, patience=_RECONCILE_SECONDS)
        *local, top = tree_of(self._tree.grants(namespace)).path(name)
        cluster_parent = QueueRef.from_parent(namespace, top).name
        queues = [str(QueueRef(namespace, each)) for each in local]
        queues += tree_of(self._tree.cluster_queues).path(cluster_parent)
        for gate in self._gates:
            if blocked := gate(review, queues):
                return Answer(blocked)
        return ALLOW

    def _why_not(self, namespace: str, name: str, reported: Object) -> str:
        tree_cache = self._tree
        requests, grants = tree_cache.requests[namespace], tree_cache.grants(namespace)
        if below := tree_of(grants).children(name):
            return f"has children and takes no workloads itself; use one of {', '.join(below)}"
        # Only the queue and its ancestors matter. Treating them as busy keeps their grants as is.
        line = {*tree_of(requests).path(name), *tree_of(grants).path(name)}
        context = tree_cache.quota_context(namespace, line, line)
        on_line = {each: requests[each] for each in line if each in requests}
        verdict = decide(on_line, {each: grants[each] for each in line if each in grants}, context)
        ready = verdict.verdicts[name].ready
        if requests[name].closed or requests[name].deleting:
            return "is closed and takes no new workloads"
        if not verdict.verdicts[name].serving:
            return f"is not ready: {ready.reason}: {ready.message}"
        mirror = tree_cache.mirrors.get(namespace, {}).get(mirror_name(namespace, name))
        state = tree_cache.state_of(mirror.name) if mirror else ""
        if state in (CLOSING, CLOSED):
            return "was closed by an administrator"
        if state != OPEN or name not in grants or grants[name].parent != requests[name].parent:
            if reported.get("status") == "False":
                return f"is not ready: {reported['reason']}: {reported['message']}"
            return "is not ready yet; try again in a moment"
        return ""


def _is_new_work(review: Review) -> bool:
    """A template is checked through its Jobs, and a pod through its PodGroup or controller."""
    if review.kind.kind != "Pod":
        return review.kind.kind not in ("CronJob", "JobTemplate")
    metadata = (review.object or {})["metadata"]
    return review.operation == "CREATE" and not (
        metadata.get("ownerReferences") or GROUP_ANNOTATION in metadata["annotations"]
    )


def _queue_in(review: Review, obj: Object | None) -> str:
    found: object = obj
    for field in _FIELDS[review.kind.kind]:
        found = found.get(field) if isinstance(found, dict) else None
    return found if isinstance(found, str) else ""


def _rewrite(review: Review, queue: str) -> Answer:
    """Set the queue, making whatever is missing on the way to it."""
    fields = _FIELDS[review.kind.kind]
    depth, found = 1, review.object or {}
    while depth < len(fields) and isinstance(found.get(fields[depth - 1]), dict):
        found, depth = found[fields[depth - 1]], depth + 1
    value: object = queue
    for field in reversed(fields[depth:]):
        value = {field: value}
    path = "".join(f"/{field.replace('/', '~1')}" for field in fields[:depth])
    return Answer(patch=[{"op": "add", "path": path, "value": value}])
