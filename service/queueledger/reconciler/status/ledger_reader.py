"""Reading each namespace's allocation and month-to-date usage from the ledger.

Allocation is read whenever the ledger reports a change. Usage is read at each refresh.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from operator import attrgetter

from queueledger.billing.isolated_pricing import read_isolated
from queueledger.billing.pricing import load_prices, priced
from queueledger.domain.accounting.holdings import Basis, TenantScope
from queueledger.domain.instants import Instant, month_start, zone_named
from queueledger.domain.pricing.rate_cards import Prices, PricingError
from queueledger.kube.cache import ClusterCache
from queueledger.kube.client import Object
from queueledger.kube.informer import key_of
from queueledger.kube.work_queue import WorkQueue
from queueledger.reconciler.status.figures import (
    LedgerFigures,
    MonthToDate,
    NamespaceFigures,
    QueueUsage,
)
from queueledger.store.account_queries import accounts_of
from queueledger.store.completeness import complete_through
from queueledger.store.database import Connection, Database
from queueledger.store.invented_names import overfull_namespaces
from queueledger.store.notifications import listen
from queueledger.store.queue_stats import queue_stats
from queueledger.store.usage_queries import UsageQuery
from queueledger.supervision import together
from queueledger.telemetry.tracing import PendingTraces, resumed

logger = logging.getLogger(__name__)

_NAMESPACES_AT_ONCE = 20
_LARGE_SECONDS = 20
"""For those of them that have very many queues or resource names."""
_SPACING_SECONDS = 0.25
"""Between reads of allocation, since one for many namespaces costs little more than for one."""


class LedgerReader:
    def __init__(self, cache: ClusterCache, database: Database, figures: LedgerFigures) -> None:
        self._namespaces = cache.namespaces
        self._settings = cache.settings
        self._database = database
        self._figures = figures
        self._months: dict[str, MonthToDate] = {}
        self._through: Instant | None = None
        """The time that usage is shown as of; None while the ledger is behind."""
        self._allocation_due, self._usage_due = WorkQueue(), WorkQueue()
        self._traces = PendingTraces()

    async def run(self, on_working: Callable[[], None]) -> None:
        def listening() -> None:
            self._refresh_all()
            on_working()

        await self._namespaces.synced.wait()
        try:
            with self._namespaces.listeners.added(self._namespace_changed):
                await together(
                    listen(self._database, listening, self._ledger_changed),
                    self._follow_watermark(),
                    self._allocation_due.run_batches(self._read_allocation),
                    self._usage_due.run_batches(self._read_usage),
                )
        finally:
            # Nobody would notice now that a namespace has changed tenant.
            self._figures.namespaces.clear()

    def _refresh_all(self) -> None:
        self._usage_due.add(*(name for _, name in self._namespaces.objects))

    def _ledger_changed(self, cluster: str, namespace: str) -> None:
        if cluster == self._settings.cluster_name and namespace in self._months:
            self._traces.note(namespace)
            self._allocation_due.add(namespace)

    def _namespace_changed(self, before: Object | None, after: Object | None) -> None:
        name = key_of(after or before or {})[1]
        self._months.pop(name, None)
        self._figures.namespaces.pop(name, None)
        self._usage_due.add(name)

    async def _follow_watermark(self) -> None:
        settings = self._settings
        while True:
            async with self._database.snapshot() as connection:
                watermark = await complete_through(connection, [settings.cluster_name])
            through = None
            if watermark and time.time() - watermark <= settings.behind_seconds:
                through = watermark - watermark % settings.refresh_seconds
            if through != self._through:
                self._through = through
                self._refresh_all()
            await asyncio.sleep(1 if through is None else settings.watch_seconds)

    async def _read_allocation(self, names: list[str]) -> None:
        if self._through is None:  # Everything is read again once the ledger has caught up.
            return
        async with self._database.snapshot() as connection:
            stats = await queue_stats(connection, self._settings.cluster_name, names, counts=False)
        for name in self._months.keys() & names:
            held = {q: each.allocated for q, each in stats.get(name, {}).items() if each.allocated}
            with resumed(next(iter(self._traces.take(name)), "")):
                self._figures.set(name, NamespaceFigures(held, self._months[name]))
        await asyncio.sleep(_SPACING_SECONDS)

    async def _read_usage(self, names: list[str]) -> None:
        """Spread over a watch period, so that a refresh does not take the API server at once."""
        if self._through is None:
            return
        async with self._database.snapshot() as connection:
            prices = await load_prices(connection)
        parts = [
            names[at : at + _NAMESPACES_AT_ONCE] for at in range(0, len(names), _NAMESPACES_AT_ONCE)
        ]
        for number, part in enumerate(parts):
            if number and self._through is not None:
                await asyncio.sleep(self._settings.watch_seconds / len(parts))
            if self._through is not None and (scopes := self._scopes(part)):
                months = await month_to_date(
                    self._database, scopes, self._through, self._settings.timezone, prices
                )
                # A namespace may have changed tenant during the query.
                same = [name for name, now in self._scopes(scopes).items() if now == scopes[name]]
                self._months |= {name: months[name] for name in same}
                self._allocation_due.add(*same)

    def _scopes(self, names: Iterable[str]) -> dict[str, TenantScope]:
        return {
            name: TenantScope.of(self._settings.cluster_name, namespace["metadata"])
            for name in names
            if (namespace := self._namespaces.get(name))
        }


async def month_to_date(
    database: Database,
    scopes: dict[str, TenantScope],
    through: Instant,
    timezone: str,
    prices: Prices | None = None,
) -> dict[str, MonthToDate]:
    """By namespace. Leaves out earlier tenants, and earlier namespaces of the same name."""
    start = month_start(through, zone_named(timezone))
    filters = {"basis": [Basis.ALLOCATED.value], "namespace": list(scopes)}
    by = "namespace", "queue"
    query = UsageQuery(sorted({start, through}), by, filters, list(scopes.values()))
    async with database.snapshot() as connection:
        prices = prices or await load_prices(connection)
        accounts = await accounts_of(connection, query)
        query = replace(query, overfull=await overfull_namespaces(connection, scopes))
    used: dict[str, dict[str, QueueUsage]] = defaultdict(dict)
    currencies: dict[str, str | None] = {}

    async def read(connection: Connection, _: object, part: UsageQuery) -> None:
        try:
            currency, spends = await priced(connection, part, through, prices)
        except PricingError as error:
            logger.warning("showing usage without cost: %s", error)
            currency, spends = await priced(connection, part, through, Prices({}))
        for (namespace, queue), [spend] in spends.items():
            currencies[namespace] = currencies.get(namespace) or currency
            more = QueueUsage(spend.usage, spend.unpriced, spend.cost)
            used[namespace][queue] = more.plus(used[namespace].get(queue))

    owner = attrgetter("namespace")
    failures = (
        await read_isolated(database, query, accounts, owner, read, _LARGE_SECONDS)
        if accounts
        else {}
    )
    for name, cause in failures.items():
        logger.warning('cannot read the usage of the namespace "%s": %s', name, cause)
    return {
        name: MonthToDate(
            start,
            through,
            {} if name in failures else used[name],
            currencies.get(name),
            prices.units,
            failures.get(name, ""),
        )
        for name in scopes
    }
