"""Brings the index up to date with the ledger before each query, by reading only what changed.

Work that grows with the cluster runs in a thread, because admission may share the event loop.
"""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import NamedTuple

import msgspec

from queueledger.domain.accounting.facts import NamespaceQueueFact, PodFact, PodGroupFact, QueueFact
from queueledger.domain.instants import Instant
from queueledger.domain.queues.group_pods import PodView
from queueledger.domain.queues.node_room import NodeState
from queueledger.domain.queues.pending_order import PodGroupView
from queueledger.domain.queues.queue_nodes import QueueRecord
from queueledger.queue_queries.index import QueueIndex
from queueledger.queue_queries.scheduler_config import Scheduling
from queueledger.store.changed_objects import (
    ChangedObject,
    LedgerVersion,
    changed_objects,
    ledger_version,
)
from queueledger.store.completeness import complete_through
from queueledger.store.database import Database, driver_of
from queueledger.store.live_records import LiveRecords
from queueledger.store.queue_stats import queue_stats

MAX_EVENTS_BEHIND = 100_000
"""Beyond this, loading everything again costs about as much as catching up."""
_LOCK_SECONDS = 30

# These skip a record's timelines and holdings, which are most of it.
_decode_queue = msgspec.json.Decoder(QueueRecord).decode
decode_pod = msgspec.json.Decoder(PodView).decode
decode_group = msgspec.json.Decoder(PodGroupView).decode


class IndexSnapshot(NamedTuple):
    """The index and the ledger at the same moment."""

    queue_index: QueueIndex
    records: LiveRecords
    complete_through: Instant | None


class IndexLoader:
    def __init__(self, database: Database, cluster: str) -> None:
        self._database = database
        self._cluster = cluster
        self._lock = asyncio.Lock()
        self._loaded: tuple[QueueIndex, LedgerVersion] | None = None

    @asynccontextmanager
    async def snapshot(
        self, scheduling: Scheduling, nodes: Mapping[str, NodeState]
    ) -> AsyncIterator[IndexSnapshot]:
        """One caller at a time. The lock comes first, so no snapshot is older than the index."""
        async with self._locked(), self._database.snapshot() as connection:
            records = LiveRecords(await driver_of(connection), self._cluster)
            version = await ledger_version(records.driver)
            changed = await self._changed(records, version)
            index = self._loaded[0] if self._loaded and changed is not None else QueueIndex()
            # If the update fails or is cancelled, the half-updated index must not be used again.
            self._loaded = None
            plugins, priorities = scheduling.plugins, scheduling.priorities
            reconfigured = (plugins, priorities) != (index.tree.plugins, index.lines.priorities)
            if reconfigured:
                await asyncio.to_thread(index.configure, plugins, priorities)
            namespaces = None if changed is None else {each.namespace for each in changed} - {""}
            if namespaces is None or namespaces:
                stats = await queue_stats(connection, self._cluster, namespaces)
                await asyncio.to_thread(index.replace_stats, namespaces or stats, stats)
            await load_queues(index, records, changed)
            await _load_groups(index, records, changed)
            if changed is None or changed or reconfigured or nodes is not index.nodes.states:
                await asyncio.to_thread(index.settle, nodes)
            self._loaded = index, version
            yield IndexSnapshot(index, records, await complete_through(connection, [self._cluster]))

    @asynccontextmanager
    async def _locked(self) -> AsyncIterator[None]:
        # While the database is silent, queries would otherwise time out one after another.
        async with asyncio.timeout(_LOCK_SECONDS):
            await self._lock.acquire()
        try:
            yield
        finally:
            self._lock.release()

    async def _changed(
        self, records: LiveRecords, version: LedgerVersion
    ) -> set[ChangedObject] | None:
        """None means that everything must be loaded."""
        if self._loaded is None:
            return None
        seen = self._loaded[1]
        return await changed_objects(
            records.driver, self._cluster, seen, version, MAX_EVENTS_BEHIND
        )


async def load_queues(
    index: QueueIndex, records: LiveRecords, changed: set[ChangedObject] | None = None
) -> None:
    names: list[tuple[str, str]] = []
    live: list[bytes] = []
    for kind in (QueueFact.kind, NamespaceQueueFact.kind):
        of_kind = _names(changed, kind)
        names += of_kind or ()
        async for page in records.pages(kind, of_kind):
            live += page
    if names or live:
        await asyncio.to_thread(index.replace_queues, names, map(_decode_queue, live))


async def _load_groups(
    index: QueueIndex, records: LiveRecords, changed: set[ChangedObject] | None
) -> None:
    """A PodGroup and its pods are loaded together, whichever of them has changed."""
    names = None
    if changed is not None:
        pods = [each for each in changed if each.kind == PodFact.kind]
        groups = {*(_names(changed, PodGroupFact.kind) or ())}
        if pods:
            groups.update(index.former_groups((pod.namespace, pod.name) for pod in pods))
            groups.update(await _load_changed_pods(index, records, {pod.uid for pod in pods}))
        if names := list(groups):
            await asyncio.to_thread(index.remove_groups, names)
    async for page in records.pages(PodFact.kind, names):
        await asyncio.to_thread(index.add_pods, map(decode_pod, page))
    async for page in records.pages(PodGroupFact.kind, names):
        await asyncio.to_thread(index.add_groups, map(decode_group, page))


async def _load_changed_pods(
    index: QueueIndex, records: LiveRecords, uids: set[str]
) -> set[tuple[str, str]]:
    """Loads those that have no PodGroup, and returns the PodGroups of the others."""
    groups: set[tuple[str, str]] = set()

    def load(page: list[bytes]) -> None:
        pods = list(map(decode_pod, page))
        groups.update((pod.namespace, pod.group) for pod in pods if pod.group)
        index.remove_ungrouped({pod.uid for pod in pods})
        index.add_pods(pod for pod in pods if not pod.group)

    async for page in records.pages_by_uid(list(uids)):
        await asyncio.to_thread(load, page)
    return groups


def _names(changed: set[ChangedObject] | None, kind: str) -> list[tuple[str, str]] | None:
    if changed is None:
        return None
    return [(each.namespace, each.name) for each in changed if each.kind == kind]
