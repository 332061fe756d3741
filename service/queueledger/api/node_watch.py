"""Follows what the ledger lacks of the Nodes: their size, and the pods that it does not record."""

import asyncio
import contextvars
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import aclosing, suppress
from functools import partial

import msgspec

from queueledger.collector.metadata import Wire, readable
from queueledger.collector.nodes import NodeSpec, NodeStatus, node_class_of
from queueledger.collector.pod_requests import requests_of
from queueledger.collector.pod_schema import Pod
from queueledger.domain.accounting.facts import Texts
from queueledger.domain.quantities import NANO
from queueledger.domain.queues.group_pods import PODS, Shape, shape_of, shared
from queueledger.domain.queues.node_room import NodeState
from queueledger.kube import resources
from queueledger.kube.client import Cluster
from queueledger.kube.informer import never_resume
from queueledger.kube.list_watch import Changes, ListBegan, ListEnded, ListPage, WatchSource, follow

_WATCH_SECONDS = 30
_FIRST_LIST_SECONDS = 10
_ON_NODES = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"


class _NodeMetadata(Wire):
    name: str
    labels: Texts = {}


class _Node(Wire):
    metadata: _NodeMetadata
    spec: NodeSpec = msgspec.field(default_factory=NodeSpec)
    status: NodeStatus = msgspec.field(default_factory=NodeStatus)


_decode_node = msgspec.json.Decoder(_Node).decode
_decode_pod = msgspec.json.Decoder(Pod).decode


def _node(class_label: str, raw: msgspec.Raw) -> tuple[str, tuple[Shape, bool, str]]:
    node = _decode_node(raw)
    size = shape_of(readable(node.status.allocatable, "status.allocatable", []))
    down = any(each.type == "Ready" and each.status != "True" for each in node.status.conditions)
    node_class = sys.intern(node_class_of(node.metadata.labels, class_label))
    return sys.intern(node.metadata.name), (size, not (down or node.spec.unschedulable), node_class)


def _pod(raw: msgspec.Raw) -> tuple[str, tuple[str, Shape]]:
    pod = _decode_pod(raw)
    shape = shape_of(requests_of(pod, [])[0] | {PODS: NANO})
    return pod.metadata.uid, shared((sys.intern(pod.spec.node_name), shape))


class _Copy[V]:
    """One small value for each object. An informer would take several times the memory."""

    def __init__(self, changed: Callable[[str, V | None, V | None], None]) -> None:
        self.values: dict[str, V] = {}
        self.listed = asyncio.Event()
        self._changed = changed

    async def run(self, cluster: Cluster, source: WatchSource[tuple[str, V]]) -> None:
        unlisted: set[str] = set()
        async with aclosing(
            follow(cluster, source, seconds=_WATCH_SECONDS, may_resume=never_resume)
        ) as stream:
            async for event in stream:
                match event:
                    case ListBegan():
                        unlisted = set(self.values)
                    case ListPage(items):
                        for key, value in items:
                            unlisted.discard(key)
                            self._put(key, value)
                    case ListEnded():
                        while unlisted:
                            self._put(unlisted.pop(), None)
                        self.listed.set()
                    case Changes(changes):
                        for (key, value), deleted in changes:
                            self._put(key, None if deleted else value)

    def _put(self, key: str, value: V | None) -> None:
        old = self.values.pop(key, None)
        if value is not None:
            self.values[key] = value
        if old != value:
            self._changed(key, old, value)


class NodeWatch:
    """It starts at the first question, so an API that is never asked costs nothing."""

    def __init__(self, cluster: Cluster, recorded_schedulers: list[str], class_label: str) -> None:
        self._cluster, self._recorded = cluster, recorded_schedulers
        self._source = WatchSource(resources.NODES, partial(_node, class_label))
        self._nodes: _Copy[tuple[Shape, bool, str]] = _Copy(lambda name, *_: self._stale.add(name))
        self._pods: _Copy[tuple[str, Shape]] = _Copy(self._pod_changed)
        self._foreign: dict[str, Counter[str]] = defaultdict(Counter)
        self._stale: set[str] = set()
        self._states: dict[str, NodeState] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._deadline = 0.0
        # The watches outlive the request that starts them, so they must not share its context.
        self._context = contextvars.copy_context()

    async def states(self) -> Mapping[str, NodeState]:
        """It is never changed afterwards. It is empty until the Nodes have been listed."""
        if not self._tasks:
            self._start()
        with suppress(TimeoutError):
            async with asyncio.timeout_at(self._deadline):
                await self._nodes.listed.wait()
                await self._pods.listed.wait()
        if self._stale and self._nodes.listed.is_set():
            self._states = dict(self._states)
            while self._stale:
                self._refresh(self._stale.pop())
        return self._states

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _start(self) -> None:
        self._deadline = asyncio.get_running_loop().time() + _FIRST_LIST_SECONDS
        watches = [self._nodes.run(self._cluster, self._source)]
        if "*" in self._recorded:
            self._pods.listed.set()
        else:
            others = "".join(f",spec.schedulerName!={name}" for name in self._recorded)
            source = WatchSource(resources.PODS, _pod, field_selector=_ON_NODES + others)
            watches.append(self._pods.run(self._cluster, source))
        self._tasks = [asyncio.create_task(each, context=self._context) for each in watches]

    def _pod_changed(self, _: str, *versions: tuple[str, Shape] | None) -> None:
        for sign, pod in zip((-1, 1), versions, strict=True):
            if pod:
                node, shape = pod
                self._foreign[node].update({name: sign * amount for name, amount in shape})
                if not self._foreign[node][PODS]:
                    del self._foreign[node]
                self._stale.add(node)

    def _refresh(self, name: str) -> None:
        self._states.pop(name, None)
        if node := self._nodes.values.get(name):
            size, schedulable, node_class = node
            self._states[name] = NodeState(
                dict(size), schedulable, dict(self._foreign.get(name, {})), node_class
            )
