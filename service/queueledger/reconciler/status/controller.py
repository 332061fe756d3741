"""Keeping the numbers in the cluster equal to the ledger's.

A change marks its namespace, and a pass takes all that are marked, so a burst costs one write an
object. Counts and allocation on NamespaceQueues go out at once, and no namespace waits for
another's pass to end. Usage and NamespaceUsage, which cost more and matter less, go out a
namespace at a time, spread over a watch period.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable

import msgspec
from sqlalchemy.ext.asyncio import AsyncConnection

from queueledger.domain.accounting.holdings import TenantScope
from queueledger.domain.instants import Instant
from queueledger.domain.pricing.budgets import summary_for
from queueledger.kube.client import CLUSTER_ERRORS, Cluster, Object, lost_race
from queueledger.kube.crd_mode import Mode, ModeInformer
from queueledger.kube.informer import Informer, ObjectKey, key_of
from queueledger.kube.list_watch import decode_object
from queueledger.kube.resources import BUDGETS, NAMESPACE_QUEUES, NAMESPACE_USAGES, NAMESPACES
from queueledger.kube.work_queue import Marked
from queueledger.reconciler.status.figures import (
    QUEUE_FIELDS,
    MonthToDate,
    StatusFigures,
    budgets_of,
    differs,
    subtrees,
)
from queueledger.reconciler.status.month_to_date import month_to_date
from queueledger.settings import Settings
from queueledger.store.completeness import complete_through
from queueledger.store.database import Database
from queueledger.store.notifications import listen
from queueledger.store.queue_stats import QueueStats, queue_stats
from queueledger.supervision import together
from queueledger.telemetry.tracing import continued

logger = logging.getLogger(__name__)

MANAGER = "queueledger-ledger"
CURRENT = "current"

_WRITERS = 8
_SLICE = 20
"""Namespaces whose usage is read at once."""
_BEHIND_POLL_SECONDS = 0.2
_GIVE_WAY = 4
_MAX_GIVE_WAY_SECONDS = 0.2


async def run_numbers(
    cluster: Cluster,
    database: Database,
    settings: Settings,
    on_working: Callable[[], None] = lambda: None,
) -> None:
    await _Numbers(cluster, database, settings).run(on_working)


class _Numbers:
    def __init__(self, cluster: Cluster, database: Database, settings: Settings) -> None:
        self._cluster = cluster
        self._database = database
        self._settings = settings
        self._mode = ModeInformer(cluster)
        self._namespaces = Informer(cluster, NAMESPACES, metadata_only=True)
        self._queues = Informer(cluster, NAMESPACE_QUEUES, trim=_slim_queue)
        self._usages = Informer(cluster, NAMESPACE_USAGES, trim=_slim_usage)
        self._budgets = Informer(cluster, BUDGETS)
        self._queues_in: dict[str, dict[str, Object]] = defaultdict(dict)
        self._months: dict[str, MonthToDate] = {}
        self._boundary: Instant | None = None
        """The refresh boundary that usage is shown as of; None while the ledger is behind."""
        self._quick, self._slow = Marked(), Marked()
        self._writers = asyncio.Semaphore(_WRITERS)
        self._to_write: asyncio.Queue[tuple[str, dict[str, QueueStats]]] = asyncio.Queue()
        self._sending: dict[ObjectKey, Object] = {}
        """The numbers on their way to each queue, whose coming back calls for no new pass."""

    async def run(self, on_working: Callable[[], None]) -> None:
        self._queues.subscribe(self._queue_changed)
        self._usages.subscribe(self._usage_changed)
        self._namespaces.subscribe(self._namespace_changed)
        self._budgets.subscribe(self._budget_changed)
        self._mode.subscribe(lambda *_: self._quick.add(*self._queues_in))
        informers = self._mode, self._namespaces, self._queues, self._usages, self._budgets

        def listening() -> None:
            self._mark(*(name for _, name in self._namespaces.objects))
            on_working()

        async def work() -> None:
            for informer in informers:
                await informer.synced.wait()
            await together(
                listen(self._database, listening, self._ledger_changed),
                self._follow_watermark(),
                self._quick_passes(),
                *(self._write_queues() for _ in range(_WRITERS)),
                self._slow_passes(),
            )

        await together(work(), *(informer.run() for informer in informers))

    def _mark(self, *namespaces: str) -> None:
        self._quick.add(*namespaces)
        self._slow.add(*namespaces)

    def _ledger_changed(self, cluster: str, namespace: str) -> None:
        if cluster == self._settings.cluster_name and namespace:
            self._mark(namespace)
            self._quick.trace(namespace)
            self._slow.trace(namespace)

    def _queue_changed(self, before: Object | None, after: Object | None) -> None:
        namespace, name = key_of(after or before or {})
        if after:
            self._queues_in[namespace][name] = after
        else:
            del self._queues_in[namespace][name]
        if not (
            before
            and after
            and _shown(after) == self._sending.get((namespace, name))
            and before["parent"] == after["parent"]
        ):
            self._quick.add(namespace)

    def _usage_changed(self, before: Object | None, after: Object | None) -> None:
        self._slow.add(key_of(after or before or {})[0])

    def _budget_changed(self, *versions: Object | None) -> None:
        for name, tenure in self._tenures(name for name, _ in self._usages.objects).items():
            if any(budget and summary_for(budget, [tenure], 0) for budget in versions):
                self._slow.add(name)

    def _namespace_changed(self, before: Object | None, after: Object | None) -> None:
        name = key_of(after or before or {})[1]
        self._months.pop(name, None)
        if after:
            self._mark(name)

    async def _follow_watermark(self) -> None:
        settings, served = self._settings, self._usages.served
        while True:
            async with self._database.snapshot() as connection:
                through = await complete_through(connection, [settings.cluster_name])
            boundary = None
            if through and time.time() - through <= settings.behind_seconds:
                boundary = through - through % settings.refresh_seconds
            if (boundary, self._usages.served) != (self._boundary, served):
                # Counts have been following each change, unless the ledger was behind.
                mark = self._mark if self._boundary is None else self._slow.add
                self._boundary, served = boundary, self._usages.served
                mark(*(name for _, name in self._namespaces.objects))
            await asyncio.sleep(
                _BEHIND_POLL_SECONDS if boundary is None else settings.watch_seconds
            )

    def _tenures(self, names: Iterable[str]) -> dict[str, TenantScope]:
        return {
            name: TenantScope.of(self._settings.cluster_name, namespace["metadata"])
            for name in names
            if (namespace := self._namespaces.get(name))
        }

    async def _read_months(self, names: Iterable[str], boundary: Instant) -> dict[str, MonthToDate]:
        """For those namespaces that still exist."""
        if not (tenures := self._tenures(names)):
            return {}
        async with self._database.snapshot() as connection:
            months = await month_to_date(connection, tenures, boundary, self._settings.timezone)
        # A namespace may have changed hands during the query.
        same = (name for name, now in self._tenures(months).items() if now == tenures[name])
        return {name: months[name] for name in same}

    async def _quick_passes(self) -> None:
        # With a connection of its own and no transaction, a pass is one round trip.
        async with self._database.engine.connect() as connection:
            await connection.execution_options(isolation_level="AUTOCOMMIT")
            while True:
                await self._quick_pass(connection, await self._quick.take())

    async def _quick_pass(self, connection: AsyncConnection, names: set[str]) -> None:
        found = {name for name in names if self._queues_in.get(name)}
        # Dropping the marks is safe: everything is marked when the ledger catches up.
        if not found or self._boundary is None or self._mode.mode is not Mode.MIRROR:
            self._quick.done(*names)
            return
        unread = [name for name in found if name not in self._months]
        for name, month in (await self._read_months(unread, self._boundary)).items():
            self._months.setdefault(name, month)  # A slow pass may have read a later one.
        now = await queue_stats(connection, self._settings.cluster_name, found)
        for name in found:
            self._to_write.put_nowait((name, now.get(name, {})))
        self._quick.done(*names - found)

    async def _write_queues(self) -> None:
        while True:
            namespace, now = await self._to_write.get()
            if self._boundary is not None and (month := self._months.get(namespace)):
                queues, figures, writes = self._queues_in[namespace], StatusFigures(now, month), []
                parents = {name: queue["parent"] for name, queue in queues.items()}
                for name, subtree in subtrees(namespace, parents).items():
                    if differs(_shown(queues[name]), wanted := figures.of(subtree)):
                        writes.append(self._write_queue(queues[name], wanted))
                await together(*writes)
            self._quick.done(namespace)

    async def _write_queue(self, queue: Object, status: Object) -> None:
        # The version keeps this from landing on another queue of the same name.
        metadata = queue["metadata"]

        async def write() -> None:
            if "usage" in _shown(queue) and "usage" not in status:
                # An apply cannot remove a field that somebody else has set.
                patch = {"metadata": metadata, "status": {"usage": None}}
                place = {"namespace": metadata["namespace"], "subresource": "status"}
                await self._cluster.patch(NAMESPACE_QUEUES, metadata["name"], patch, **place)
                return
            body = {"metadata": metadata, "status": status}
            self._queues.remember(
                await self._cluster.apply(
                    NAMESPACE_QUEUES, body, manager=MANAGER, subresource="status"
                )
            )

        self._sending[key_of(queue)] = status
        await self._attempt(write, metadata["namespace"], self._quick)
        del self._sending[key_of(queue)]

    async def _slow_passes(self) -> None:
        while True:
            names = sorted(await self._slow.take())
            began, period = time.monotonic(), self._settings.watch_seconds
            for start in range(0, len(names), _SLICE):
                part = names[start : start + _SLICE]
                if self._boundary is not None:
                    await self._refresh(part, self._boundary)
                    due = began + period * (start + len(part)) / len(names)
                    await asyncio.sleep(due - time.monotonic())
            self._slow.done(*names)

    async def _refresh(self, names: list[str], boundary: Instant) -> None:
        """A namespace at a time, so that counts never wait behind a whole cluster's usage."""
        tenures = self._tenures(names)
        months = await self._read_months(names, boundary)
        async with self._database.snapshot() as connection:
            now = await queue_stats(connection, self._settings.cluster_name, months)
        for name, month in months.items():
            if self._tenures([name]).get(name) != (tenure := tenures[name]):
                continue
            moved, self._months[name] = self._months.get(name, month) != month, month
            shown = self._usages.get(CURRENT, name)
            wanted = StatusFigures(now.get(name, {}), month).of_namespace(tenure.tenant)
            wanted |= budgets_of(tenure, self._budgets.objects.values(), int(time.time()))
            ending = "deletionTimestamp" in self._namespaces.objects["", name]["metadata"]
            due = differs(_shown(shown), wanted) if shown else wanted["queues"] and not ending
            if due and self._usages.served:
                await self._write_namespace(name, wanted)
            if moved:
                await self._quick.passed(name)

    async def _write_namespace(self, namespace: str, status: Object) -> None:
        async def write() -> None:
            body = {"metadata": {"namespace": namespace, "name": CURRENT}, "status": status}
            self._usages.remember(
                await self._cluster.apply(NAMESPACE_USAGES, body, manager=MANAGER)
            )

        began = time.monotonic()
        await self._attempt(write, namespace, self._slow)
        if self._sending:
            # Give way to the counts, and the more so the busier the API server is.
            await asyncio.sleep(min(_GIVE_WAY * (time.monotonic() - began), _MAX_GIVE_WAY_SECONDS))

    async def _attempt(
        self, write: Callable[[], Awaitable[None]], namespace: str, marked: Marked
    ) -> None:
        """One namespace's failure must not hold up the others, so it is only marked again."""
        try:
            async with self._writers:
                with continued("write status", marked.causes_of(namespace), namespace=namespace):
                    await write()
        except CLUSTER_ERRORS as error:
            raced = lost_race(error)
            if not raced:
                logger.warning("cannot write the numbers of %s: %s", namespace, error)
            asyncio.get_running_loop().call_later(1 if raced else 5, marked.add, namespace)


def _shown(obj: Object) -> Object:
    return decode_object(obj["shown"])


def _slim(obj: Object, shown: Object) -> Object:
    """Numbers are kept as JSON, in a fifth of the memory."""
    metadata = {key: obj["metadata"][key] for key in ("namespace", "name", "resourceVersion")}
    return {"metadata": metadata, "shown": msgspec.json.encode(shown)}


def _slim_usage(usage: Object) -> Object:
    return _slim(usage, usage.get("status", {}))


def _slim_queue(queue: Object) -> Object:
    status = queue.get("status", {})
    parent = status.get("granted", {}).get("parent") or queue.get("spec", {}).get("parent", "")
    numbers = {key: status[key] for key in QUEUE_FIELDS if key in status}
    return {**_slim(queue, numbers), "parent": parent}
