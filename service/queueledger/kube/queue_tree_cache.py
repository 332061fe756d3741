"""A live, indexed copy of everything that tenants' queue trees depend on.

A change updates only its own object's entries, and a lookup reads only one namespace.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, TypedDict

import msgspec

from queueledger.domain.queues.converters import cluster_queue_of, grant_of, request_of
from queueledger.domain.queues.limits import Limits, summed
from queueledger.domain.queues.mirrors import Mirror, grants_in, mirror_of
from queueledger.domain.queues.model import (
    ROOT,
    ClusterParent,
    ClusterQueue,
    Grants,
    QueueRequest,
    QuotaContext,
    is_cluster,
)
from queueledger.domain.queues.opt_in import why_no_children
from queueledger.domain.queues.references import CLUSTER_PREFIX
from queueledger.domain.queues.tree import tree_of
from queueledger.domain.queues.volcano_support import unsupported
from queueledger.domain.scheduling.config import DEFAULT_CONFIG, SchedulerConfig
from queueledger.kube.client import Object
from queueledger.kube.crd_mode import Mode, mode_of
from queueledger.kube.informer import Informer, Listeners, key_of
from queueledger.kube.resources import (
    NAMESPACE_QUEUES,
    QUEUES,
)
from queueledger.settings import Settings

GRANT_STATUS = ("state", "mirror", "granted", "conditions")
"""The part of a NamespaceQueue's status that follows from its grant."""


class QueueTreeListener:
    def namespace_changed(self, namespace: str) -> None: ...

    def queues_changed(self, names: Iterable[str]) -> None:
        """These cluster Queues or their ancestors have changed, which may affect grants below."""

    def share_freed(self, queue: str) -> None: ...

    def everything_changed(self) -> None: ...


class QueueTreeCache:
    def __init__(
        self,
        settings: Settings,
        *,
        crd: Informer,
        queue_crd: Informer,
        config: Informer,
        namespace_queues: Informer,
        queues: Informer,
        trees: Informer,
        records: Informer,
    ) -> None:
        self.requests: dict[str, dict[str, QueueRequest]] = {}
        """By namespace, then name."""
        self.mirrors: dict[str, dict[str, Mirror]] = {}
        """By namespace, then the mirror's name."""
        self.shares: dict[str, dict[str, Object]] = {}
        """As recorded; by namespace, then cluster Queue."""
        self.mirrors_under: dict[str, dict[str, Mirror]] = {}
        self.cluster_queues: dict[str, ClusterQueue] = {}
        self.opted_in: set[str] = set()
        self.unsupported = ""
        self.scheduler = DEFAULT_CONFIG
        self.settings = settings
        self.listeners: Listeners[QueueTreeListener] = Listeners()
        self.mode = Mode.ABSENT
        self.crd_is_going = False
        """Whether the NamespaceQueue CRD is being deleted."""
        self._grants: dict[str, Grants] = {}
        self._cluster_children: dict[str, dict[str, ClusterQueue]] = {}
        self._taken: defaultdict[str, Limits] = defaultdict(Limits)

        self.namespace_queues, self.queues = namespace_queues, queues
        self.trees, self.records = trees, records
        self._crd, self._queue_crd, self._config = crd, queue_crd, config
        self._informers = {
            self._crd: self._on_setup,
            self._queue_crd: self._on_setup,
            self._config: self._on_setup,
            self.namespace_queues: self._on_namespace_queue,
            self.queues: self._on_queue,
            self.trees: self._on_tree,
            self.records: self._on_record,
        }
        for informer, on_change in self._informers.items():
            informer.subscribe(on_change)
        self._on_setup(None, None)

    async def synced(self) -> None:
        for informer in self._informers:
            await informer.synced.wait()

    @property
    def mirroring(self) -> bool:
        """Whether the NamespaceQueue CRD is ours and not being deleted, and our kinds exist."""
        kinds = (self.namespace_queues, self.queues, self.trees, self.records)
        return (
            self.mode is Mode.MIRROR
            and not self.crd_is_going
            and all(informer.served for informer in kinds)
        )

    def grants(self, namespace: str) -> Grants:
        """From its QueueGrant or, if that is lost, from its mirrors."""
        if namespace in self._grants:
            return self._grants[namespace]
        return grants_in(self.mirrors.get(namespace, {}))

    def state_of(self, queue: str) -> str:
        return str((self.queues.get(queue) or {}).get("status", {}).get("state", ""))

    def ancestors(self, queue: str) -> list[str]:
        """Nearest first, without the root."""
        above = tree_of(self.cluster_queues).path(queue)[1:]
        return [name for name in above if name != ROOT and name in self.cluster_queues]

    def cluster_parent(self, queue: str, namespace: str) -> ClusterParent | None:
        if queue not in self.cluster_queues:
            return None
        status = (self.trees.get(queue) or {}).get("status", {})
        own = Limits.of_texts(self.shares.get(namespace, {}).get(queue, {}))
        return ClusterParent(
            self.cluster_queues[queue],
            tuple(self.cluster_queues[name] for name in self.ancestors(queue)),
            self._taken.get(queue, Limits()).less(own),
            why_no_children(queue, status),
        )

    def quota_context(
        self, namespace: str, parents: Iterable[str], busy: Container[str]
    ) -> QuotaContext:
        cluster_parents = {
            parent: cluster_parent
            for parent in set(parents)
            if is_cluster(parent)
            and (
                cluster_parent := self.cluster_parent(
                    parent.removeprefix(CLUSTER_PREFIX), namespace
                )
            )
        }
        return QuotaContext(
            namespace,
            cluster_parents,
            busy,
            self.cluster_queues,
            self.unsupported,
            self.settings.max_queue_depth,
            self.settings.max_namespace_queues,
        )

    def _on_setup(self, _before: Object | None, _after: Object | None) -> None:
        own = self._crd.get(NAMESPACE_QUEUES.crd_name)
        self.mode = mode_of(own)
        self.crd_is_going = own is not None and "deletionTimestamp" in own["metadata"]
        config = next(iter(self._config.objects.values()), None)
        crd = self._queue_crd.get(QUEUES.crd_name)
        self.unsupported = unsupported(crd, config, self.settings.scheduler_config)
        self.scheduler = SchedulerConfig.of_config_map(config) or DEFAULT_CONFIG
        for listener in self.listeners.all:
            listener.everything_changed()

    def _on_namespace_queue(self, before: Object | None, after: Object | None) -> None:
        if without_figures(before) != without_figures(after):
            namespace, name = _key(before, after)
            _index(self.requests, namespace, name, request_of(after) if after else None)
            for listener in self.listeners.all:
                listener.namespace_changed(namespace)

    def _on_record(self, before: Object | None, after: Object | None) -> None:
        _, namespace = _key(before, after)
        if after is None:
            del self._grants[namespace]
        else:
            recorded = after.get("status", {}).get("grants", {})
            self._grants[namespace] = {name: grant_of(each) for name, each in recorded.items()}
        for listener in self.listeners.all:
            listener.namespace_changed(namespace)

    def _on_queue(self, before: Object | None, after: Object | None) -> None:
        if without_figures(before) == without_figures(after):
            return
        _, name = _key(before, after)
        was, now = before and mirror_of(before), after and mirror_of(after)
        for mirror, kept in ((was, None), (now, now)):
            if mirror:
                _index(self.mirrors, mirror.namespace, name, kept or None)
                _index(self.mirrors_under, mirror.parent, name, kept or None)
                for listener in self.listeners.all:
                    listener.namespace_changed(mirror.namespace)
        self._set_cluster_queue(name, cluster_queue_of(after) if after and not now else None)

    def _set_cluster_queue(self, name: str, queue: ClusterQueue | None) -> None:
        old = self.cluster_queues.pop(name, None)
        if queue:
            self.cluster_queues[name] = queue
        if old == queue:
            return
        if old:
            _index(self._cluster_children, old.parent, name, None)
            self._taken[old.parent] = self._taken[old.parent].less(old.limits)
        self.opted_in.discard(name)
        if queue:
            _index(self._cluster_children, queue.parent, name, queue)
            self._taken[queue.parent] = summed([self._taken[queue.parent], queue.limits])
            if queue.allowed and name != ROOT:
                self.opted_in.add(name)
        touched, unvisited = {each.parent for each in (old, queue) if each}, [name]
        below: set[str] = set()
        while unvisited:
            below.add(parent := unvisited.pop())
            unvisited += self._cluster_children.get(parent, {}).keys() - below
        for listener in self.listeners.all:
            listener.queues_changed(touched | below)

    def _on_tree(self, before: Object | None, after: Object | None) -> None:
        _, queue = _key(before, after)
        was, now = ((each or {}).get("status", {}) for each in (before, after))
        old, new = was.get("shares", {}), now.get("shares", {})
        freed = False
        for namespace in [each for each in {**old, **new} if old.get(each) != new.get(each)]:
            had, has = (Limits.of_texts(shares.get(namespace, {})) for shares in (old, new))
            self._taken[queue] = summed([self._taken[queue].less(had), has])
            _index(self.shares, namespace, queue, new.get(namespace))
            for listener in self.listeners.all:
                listener.namespace_changed(namespace)
            freed = freed or not has.covers(had)
        if freed:
            for listener in self.listeners.all:
                listener.share_freed(queue)
        if not (before and after and new) or {**was, "shares": None} != {**now, "shares": None}:
            for listener in self.listeners.all:
                listener.queues_changed([queue])


def _index[T](index: dict[str, dict[str, T]], outer: str, inner: str, value: T | None) -> None:
    if value is not None:
        index.setdefault(outer, {})[inner] = value
    elif outer in index:
        index[outer].pop(inner, None)
        if not index[outer]:
            del index[outer]


def _key(before: Object | None, after: Object | None) -> tuple[str, str]:
    return key_of(after or before or {})


class _Metadata(TypedDict, total=False):
    """Without `managedFields`, which are half of a NamespaceQueue."""

    namespace: str
    name: str
    uid: str
    resourceVersion: str
    generation: int
    creationTimestamp: str
    deletionTimestamp: str
    finalizers: Any
    labels: Any
    annotations: Any


class _NamespaceQueue(TypedDict, total=False):
    apiVersion: str
    kind: str
    metadata: _Metadata
    spec: Any
    status: Any


decode_namespace_queue: Callable[[bytes | msgspec.Raw], Any] = msgspec.json.Decoder(
    _NamespaceQueue
).decode


def split_status(queue: Object) -> Object:
    """A NamespaceQueue with its counts and usage apart, as JSON, in a fifth of the memory."""
    figures = dict(queue.get("status") or {})
    status = {field: figures.pop(field) for field in GRANT_STATUS if field in figures}
    return {**queue, "status": status, "figures": msgspec.json.encode(figures)}


def without_figures(obj: Object | None) -> Mapping[str, object] | None:
    """What the tree depends on: equal if only counts or usage have changed."""
    return obj and {**obj, "metadata": {**obj["metadata"], "resourceVersion": ""}, "figures": b""}
