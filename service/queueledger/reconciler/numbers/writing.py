"""Keeping the numbers in the cluster equal to the ledger's.

A change marks its namespace, and a pass takes all that are marked, so a burst costs one write an
object. Counts and allocation on NamespaceQueues go out at once. Usage and NamespaceUsage, which
cost more and matter less, go out at most once a watch period.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from itertools import starmap

from sqlalchemy.ext.asyncio import AsyncConnection

from queueledger.cluster.client import CLUSTER_ERRORS, Cluster, Object, lost_race
from queueledger.cluster.informer import Informer, key_of
from queueledger.cluster.mode import Mode, ModeInformer
from queueledger.cluster.resources import BUDGETS, NAMESPACE_QUEUES, NAMESPACE_USAGES, NAMESPACES
from queueledger.domain.budgets import summary_for
from queueledger.domain.holdings import Tenure
from queueledger.domain.instants import Instant
from queueledger.ledger.changes import listen
from queueledger.ledger.completeness import complete_through
from queueledger.ledger.database import Database
from queueledger.ledger.standing import standings
from queueledger.reconciler.numbers.figures import (
    QUEUE_FIELDS,
    Figures,
    MonthToDate,
    budgets_of,
    differs,
    subtrees,
)
from queueledger.reconciler.numbers.month import month_to_date
from queueledger.settings import Settings
from queueledger.supervision import together, wait_at_most
from queueledger.telemetry.tracing import MAX_LINKS, continued, traceparent_of

logger = logging.getLogger(__name__)

MANAGER = "queueledger-ledger"
CURRENT = "current"

_WRITERS = 8


class Marked:
    """Namespaces that need a pass."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._any = asyncio.Event()
        self._causes: dict[str, list[str]] = {}
        self.taken_causes: dict[str, list[str]] = {}
        """By namespace, the sampled traces behind the marks that were taken last."""

    def trace(self, name: str) -> None:
        """Count the current span among the causes of this namespace's next pass."""
        if cause := traceparent_of():
            self._causes[name] = [*self._causes.get(name, ()), cause][:MAX_LINKS]

    def add(self, *names: str) -> None:
        self._names.update(names)
        if names:
            self._any.set()

    async def take(self) -> set[str]:
        await self._any.wait()
        self._any.clear()
        names, self._names = self._names, set()
        self.taken_causes, self._causes = self._causes, {}
        return names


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
        self._usages = Informer(cluster, NAMESPACE_USAGES)
        self._budgets = Informer(cluster, BUDGETS)
        self._queues_in: dict[str, dict[str, Object]] = defaultdict(dict)
        self._months: dict[str, MonthToDate] = {}
        self._boundary: Instant | None = None
        """The refresh boundary that usage is shown as of; None while the ledger is behind."""
        self._check_now = asyncio.Event()
        self._quick, self._slow = Marked(), Marked()
        self._writers = asyncio.Semaphore(_WRITERS)

    async def run(self, on_working: Callable[[], None]) -> None:
        self._queues.subscribe(self._queue_changed)
        self._usages.subscribe(self._usage_changed)
        self._namespaces.subscribe(self._namespace_changed)
        self._budgets.subscribe(self._budget_changed)
        self._mode.subscribe(lambda *_: self._quick.add(*self._queues_in))
        informers = self._mode, self._namespaces, self._queues, self._usages, self._budgets

        def listening() -> None:
            self._mark_all()
            on_working()

        async def work() -> None:
            for informer in informers:
                await informer.synced.wait()
            await together(
                listen(self._database, listening, self._ledger_changed),
                self._follow_watermark(),
                self._passes(self._quick, self._write_queues, 0),
                self._passes(self._slow, self._write_usage, self._settings.watch_seconds),
            )

        await together(work(), *(informer.run() for informer in informers))

    def _mark(self, *namespaces: str) -> None:
        self._quick.add(*namespaces)
        self._slow.add(*namespaces)

    def _mark_all(self) -> None:
        self._mark(*(name for _, name in self._namespaces.objects))

    def _ledger_changed(self, cluster: str, namespace: str) -> None:
        if cluster == self._settings.cluster_name and namespace:
            self._mark(namespace)
            self._quick.trace(namespace)
            self._slow.trace(namespace)
        if self._boundary is None:
            self._check_now.set()

    def _queue_changed(self, before: Object | None, after: Object | None) -> None:
        namespace, name = key_of(after or before or {})
        if after:
            self._queues_in[namespace][name] = after
        else:
            del self._queues_in[namespace][name]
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
            self._check_now.clear()
            async with self._database.snapshot() as connection:
                through = await complete_through(connection, [settings.cluster_name])
            boundary = None
            if through and time.time() - through <= settings.behind_seconds:
                boundary = through - through % settings.refresh_seconds
            if (boundary, self._usages.served) != (self._boundary, served):
                self._boundary, served = boundary, self._usages.served
                self._mark_all()
            await asyncio.sleep(0.1)
            await wait_at_most(self._check_now, 1 if boundary is None else settings.watch_seconds)

    async def _passes(
        self, marked: Marked, write: Callable[[set[str], Instant], Awaitable[None]], pause: int
    ) -> None:
        while True:
            names = await marked.take()
            # Dropping the marks is safe: everything is marked when the ledger catches up.
            if self._boundary is not None:
                await write(names, self._boundary)
                await asyncio.sleep(pause)

    def _tenures(self, names: Iterable[str]) -> dict[str, Tenure]:
        return {
            name: Tenure.of(self._settings.cluster_name, namespace["metadata"])
            for name in names
            if (namespace := self._namespaces.get(name))
        }

    async def _figures(
        self, connection: AsyncConnection, names: set[str], refresh: set[str], boundary: Instant
    ) -> dict[str, Figures]:
        """The figures of those namespaces that still exist, with usage read anew for `refresh`."""
        if tenures := self._tenures(refresh):
            months = await month_to_date(connection, tenures, boundary, self._settings.timezone)
            # A namespace may have changed hands during the query.
            for name, tenure in self._tenures(months).items():
                if tenure == tenures[name] and months[name] != self._months.get(name):
                    if name in self._months:
                        self._quick.add(name)
                    self._months[name] = months[name]
        now = await standings(connection, self._settings.cluster_name, names)
        known = names & self._months.keys()
        return {name: Figures(now.get(name, {}), self._months[name]) for name in known}

    async def _write_queues(self, names: set[str], boundary: Instant) -> None:
        names = {name for name in names if self._queues_in.get(name)}
        if not names or self._mode.mode is not Mode.MIRROR:
            return
        async with self._database.snapshot() as connection:
            found = await self._figures(connection, names, names - self._months.keys(), boundary)
        writes = []
        for namespace, figures in found.items():
            queues = self._queues_in[namespace]
            for name, subtree in subtrees(namespace, queues).items():
                status, wanted = queues[name]["status"], figures.of(subtree)
                if differs({key: status[key] for key in QUEUE_FIELDS if key in status}, wanted):
                    writes.append(self._write_queue(queues[name], wanted))
        await together(*writes)

    async def _write_queue(self, queue: Object, status: Object) -> None:
        # The version keeps this from landing on another queue of the same name.
        metadata = queue["metadata"]

        async def write() -> None:
            if "usage" in queue["status"] and "usage" not in status:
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

        await self._attempt(write, metadata["namespace"], self._quick)

    async def _write_usage(self, names: set[str], boundary: Instant) -> None:
        async with self._database.snapshot() as connection:
            found = await self._figures(connection, names, names, boundary)
        writes = []
        for name, tenure in self._tenures(found if self._usages.served else ()).items():
            shown, wanted = self._usages.get(CURRENT, name), found[name].of_namespace(tenure.tenant)
            wanted |= budgets_of(tenure, self._budgets.objects.values(), int(time.time()))
            ending = "deletionTimestamp" in self._namespaces.objects["", name]["metadata"]
            if differs(shown.get("status"), wanted) if shown else wanted["queues"] and not ending:
                writes.append((name, wanted))
        # Few at a time, so that the writes to queues do not wait behind them.
        for start in range(0, len(writes), _WRITERS // 4):
            await together(*starmap(self._write_namespace, writes[start : start + _WRITERS // 4]))

    async def _write_namespace(self, namespace: str, status: Object) -> None:
        async def write() -> None:
            body = {"metadata": {"namespace": namespace, "name": CURRENT}, "status": status}
            self._usages.remember(
                await self._cluster.apply(NAMESPACE_USAGES, body, manager=MANAGER)
            )

        await self._attempt(write, namespace, self._slow)

    async def _attempt(
        self, write: Callable[[], Awaitable[None]], namespace: str, marked: Marked
    ) -> None:
        """One namespace's failure must not hold up the others, so it is only marked again."""
        try:
            async with self._writers:
                causes = marked.taken_causes.get(namespace, ())
                with continued("write status", causes, namespace=namespace):
                    await write()
        except CLUSTER_ERRORS as error:
            raced = lost_race(error)
            if not raced:
                logger.warning("cannot write the numbers of %s: %s", namespace, error)
            asyncio.get_running_loop().call_later(1 if raced else 5, marked.add, namespace)


def _slim_queue(queue: Object) -> Object:
    status = queue.get("status", {})
    return {
        "metadata": {
            key: queue["metadata"][key] for key in ("namespace", "name", "resourceVersion")
        },
        "spec": {"parent": queue.get("spec", {}).get("parent", "")},
        "status": {key: status[key] for key in (*QUEUE_FIELDS, "granted") if key in status},
    }
