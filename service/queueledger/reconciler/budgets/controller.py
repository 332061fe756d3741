"""Keeping each Budget's status equal to the ledger.

It reconciles on a timer, because a running job spends without causing any event.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime

from queueledger.billing.budget_spend import Assessment, Assessor
from queueledger.domain.accounting.holdings import TenantScope
from queueledger.domain.errors import InputError
from queueledger.domain.instants import Instant, instant_of, instant_text, zone_named
from queueledger.domain.pricing.budgets import (
    Budget,
    BudgetAmounts,
    BudgetState,
    Window,
    read_budget,
    state_of,
    state_shown,
    window_at,
)
from queueledger.domain.pricing.rate_cards import PricingError
from queueledger.kube.cache import ClusterCache
from queueledger.kube.client import CLUSTER_ERRORS, Object, lost_race
from queueledger.kube.resources import BUDGETS
from queueledger.reconciler.budgets import alerts
from queueledger.reconciler.budgets import status as statuses
from queueledger.reconciler.budgets.blocks import BlockWriter
from queueledger.store.completeness import complete_through
from queueledger.store.database import DATABASE_ERRORS, Database
from queueledger.store.expiry import ExpiredError
from queueledger.store.queue_parent_history import Ancestry
from queueledger.store.units import load_units
from queueledger.store.usage_figures import TooManyFiguresError
from queueledger.supervision import describe, report, wait_at_most
from queueledger.telemetry.metrics import (
    BUDGET_ALERTS,
    BUDGET_FORECAST,
    BUDGET_STATE,
    BUDGET_USED,
    Reading,
)

logger = logging.getLogger(__name__)

_QUERY_SECONDS = 25
_LARGE_TENANTS_SECONDS = 10
"""The part of that time that tenants with very many accounts or names share."""
_SEARCH_SECONDS = 5
"""For finding when the large Budgets reached their thresholds. A pass must renew the blocks."""
_BEHIND = "LedgerBehind", "the ledger is behind the cluster"
_UNAVAILABLE = "LedgerUnavailable", "the ledger is unavailable; see the service's log"


@dataclass
class _Measurement:
    obj: Object
    found: Assessment | None = None
    ended: Assessment | None = None
    """The period in the status, if that is over: its last alerts may still be owed."""
    problem: tuple[str, str] = ("", "")

    def take(self, found: Assessment | PricingError | ExpiredError) -> None:
        if isinstance(found, PricingError):
            self.problem = "RateCardsConflict", str(found)
        elif isinstance(found, ExpiredError):
            self.problem = statuses.UNMEASURED, str(found)
        elif found.unmeasured and found.budget.percent(found.spent) < 100:
            self.problem = statuses.UNMEASURED, statuses.unmeasured_tenants(found)
        else:  # What could not be read would only add to a spend that is over the limit.
            self.found = found

    def stays_exhausted(self, now: Instant) -> bool:
        """Spend only grows within a period, so no tenant lifts a block by being hard to measure."""
        state = state_of(self.obj, now)
        return self.problem[0] == statuses.UNMEASURED and state in (
            BudgetState.EXHAUSTED,
            BudgetState.BLOCKING,
        )


class Budgets:
    """It runs without the database too, since it is then that a block must be lifted."""

    def __init__(
        self, cache: ClusterCache, database: Database, prepared: Callable[[], bool] = lambda: True
    ) -> None:
        cluster, settings = cache.cluster, cache.settings
        self.budgets, self.namespaces = cache.budgets, cache.namespaces
        self._cluster = cluster
        self._database = database
        self._settings = settings
        self._prepared = prepared
        self._zone = zone_named(settings.timezone)
        self._blocks = BlockWriter(cluster, settings.behind_seconds)
        self._ancestry = Ancestry(settings.cluster_name)
        self._edited = asyncio.Event()
        self._measured_at = time.monotonic()
        self._last_error = ""
        self._failure: str | None = None
        self._search_seconds: float = _SEARCH_SECONDS
        self._latest: dict[str, Assessment] = {}

    async def run(self, on_working: Callable[[], None]) -> None:
        await self.budgets.synced.wait()
        await self.namespaces.synced.wait()
        on_working()
        with (
            self.budgets.listeners.added(self._changed),
            BUDGET_STATE.showing(self._states),
            BUDGET_USED.showing(lambda: self._shares(lambda found: found.spent)),
            BUDGET_FORECAST.showing(lambda: self._shares(lambda found: found.forecast)),
        ):
            while True:
                self._edited.clear()
                await self.reconcile(int(time.time()))
                await asyncio.sleep(0.1)
                await wait_at_most(self._edited, self._settings.watch_seconds)

    def _shares(self, amounts: Callable[[Assessment], BudgetAmounts]) -> list[Reading]:
        return [
            (float(found.budget.percent(amounts(found)) / 100), {"budget": name})
            for name, found in self._latest.items()
        ]

    def _states(self) -> list[Reading]:
        now, readings = int(time.time()), list[Reading]()
        for (_, name), obj in self.budgets.objects.copy().items():
            labels = {key: obj["spec"].get(key, "") for key in ("tenant", "queue")}
            readings.append((1, {"budget": name, "state": state_shown(obj, now).value, **labels}))
        return readings

    def _changed(self, before: Object | None, after: Object | None) -> None:
        if not (before and after) or before["spec"] != after["spec"]:
            self._edited.set()

    async def reconcile(self, now: Instant) -> None:
        """One pass over all Budgets. What fails is left to the next, and shows in the probes."""
        self._failure = None
        await self._reconcile(now)
        report("pass", self._failure)

    async def _reconcile(self, now: Instant) -> None:
        if not self.budgets.objects:
            self._latest = {}
            await self._block([], now)
            return
        try:
            async with asyncio.timeout(_QUERY_SECONDS):
                measurements = await self._read(now) if self._prepared() else None
            if measurements is None:
                await self._mark_unknown(*_BEHIND if self._prepared() else _UNAVAILABLE, now)
                return
            self._search_seconds = _SEARCH_SECONDS
            for measurement in measurements:
                await self._show(measurement, now)
        except DATABASE_ERRORS as error:
            if self._last_error != (error_text := describe(error)):
                logger.warning("cannot measure Budgets: %s", error_text)
            self._last_error = self._failure = error_text
            await self._mark_unknown(*_UNAVAILABLE, now)
            return
        self._measured_at, self._last_error = time.monotonic(), ""
        self._latest = {
            each.obj["metadata"]["name"]: each.found for each in measurements if each.found
        }
        await self._block(measurements, now)

    async def _read(self, now: Instant) -> list[_Measurement] | None:
        """None while the ledger is behind."""
        name = self._settings.cluster_name
        measurements = [_Measurement(obj) for obj in self.budgets.objects.values()]
        scopes = {
            namespace: TenantScope.of(name, obj["metadata"])
            for (_, namespace), obj in self.namespaces.objects.items()
        }
        async with self._database.snapshot() as connection:
            through = await complete_through(connection, [name])
            if through is None or now - through > self._settings.behind_seconds:
                return None
            units = await load_units(connection)
            budgets: dict[int, Budget] = {}
            for index, measurement in enumerate(measurements):
                try:
                    budgets[index] = read_budget(measurement.obj["spec"], units)
                except InputError as error:
                    measurement.problem = "InvalidSpec", str(error)
            if any(budget.queue for budget in budgets.values()):
                await self._ancestry.follow(connection)
        assessor = Assessor(self._database, name, through, scopes, self._ancestry)
        due: dict[Window, list[tuple[Budget, _Measurement]]] = defaultdict(list)
        for index, budget in budgets.items():
            for window in self._windows(budget, measurements[index].obj, through):
                due[window].append((budget, measurements[index]))
        for window, wanted in due.items():
            seconds = _LARGE_TENANTS_SECONDS / len(due)
            found = await assessor.assess([budget for budget, _ in wanted], window, seconds)
            for (_, measurement), each in zip(wanted, found, strict=True):
                if window.end > through:
                    measurement.take(each)
                elif isinstance(each, Assessment) and not each.unmeasured:
                    measurement.ended = each
        return measurements

    def _windows(self, budget: Budget, obj: Object, through: Instant) -> Iterator[Window]:
        """The current period, and the one in the status if that is over."""
        yield (window := window_at(through, budget.period, self._zone))
        if shown := obj.get("status", {}).get("from"):
            before = window_at(instant_of(datetime.fromisoformat(shown)), budget.period, self._zone)
            if before.end <= window.start and instant_text(before.start) == shown:
                yield before

    async def _show(self, measurement: _Measurement, now: Instant) -> None:
        obj, found = measurement.obj, measurement.found
        if found is None:
            status = statuses.unmeasured(obj, *measurement.problem, now)
            if measurement.stays_exhausted(now):
                status = statuses.outdated(obj, *measurement.problem, now)
            await self._write(obj, status)
            return
        for threshold in found.budget.thresholds:
            # Start each series at zero, or the first alert would not show as an increase.
            BUDGET_ALERTS.add(0, {"threshold": str(threshold)})
        status, raised = statuses.measured(obj, found, now), []
        for period in filter(None, (measurement.ended, found)):
            for threshold in alerts.due(obj, period):
                at = instant_text(await self._reached(period, threshold))
                limits = statuses.limits(period)
                raised.append(alerts.outbox_item(obj, period, threshold, at, limits, now))
                if period is found:
                    status["alerts"].append(alerts.entry(found, threshold, at))
        outbox = [*status["outbox"], *raised]
        status["outbox"] = outbox[-alerts.MAX_OUTBOX :]
        boundary = found.through - found.through % self._settings.refresh_seconds
        if not statuses.needs_writing(obj.get("status", {}), status, boundary):
            return
        dates = dict(found.runs_out)
        for name, limit in found.budget.limits.items():
            if found.spent.get(name, 0) >= limit:
                dates[name] = await self._reached(found, 100, name)
        if await self._write(obj, statuses.with_dates(status, dates)):
            for alert in raised:
                BUDGET_ALERTS.add(1, {"threshold": str(alert["threshold"])})
                logger.warning("%s", alert["message"])
            for alert in outbox[: -alerts.MAX_OUTBOX]:
                logger.error("gave up sending, as the outbox is full: %s", alert["message"])

    async def _reached(self, found: Assessment, percent: int, limit: str = "") -> Instant:
        """`through` if the search is too large, which must not fail the other Budgets."""
        began = time.monotonic()
        try:
            async with (
                asyncio.timeout(self._search_seconds if found.is_large else _QUERY_SECONDS),
                self._database.snapshot() as connection,
            ):
                return await found.reached(connection, percent, limit)
        except TooManyFiguresError, ExpiredError:
            return found.through
        except TimeoutError:
            if not found.is_large:
                raise
            return found.through
        finally:
            if found.is_large:
                self._search_seconds -= time.monotonic() - began

    async def _mark_unknown(self, reason: str, message: str, now: Instant) -> None:
        # A restart, or one failed query, is not worth two writes to every Budget.
        if time.monotonic() - self._measured_at >= 3 * self._settings.watch_seconds:
            self._latest = {}
            await self._block([], now)
            for obj in list(self.budgets.objects.values()):
                await self._write(obj, statuses.unmeasured(obj, reason, message, now))

    async def _write(self, obj: Object, status: Object) -> bool:
        """The version keeps a deposed leader's write out."""
        if status == obj.get("status"):
            return False
        metadata = {key: obj["metadata"][key] for key in ("name", "resourceVersion")}
        try:
            body = {"metadata": metadata, "status": status}
            self.budgets.remember(await self._cluster.replace(BUDGETS, body, "status"))
        except CLUSTER_ERRORS as error:
            if not lost_race(error):
                logger.warning("cannot write the Budget %s: %s", metadata["name"], error)
                self._failure = describe(error)
            return False
        return True

    async def _block(self, measurements: list[_Measurement], now: Instant) -> None:
        """A Budget blocks only if its status says so, and it was just measured as exhausted."""
        exhausted = {
            measurement.obj["metadata"]["uid"]
            for measurement in measurements
            if measurement.stays_exhausted(now)
            or (
                measurement.found
                and measurement.found.budget.state(measurement.found.spent) is BudgetState.BLOCKING
            )
        }
        blocking = [
            obj
            for obj in self.budgets.objects.values()
            if obj["metadata"]["uid"] in exhausted and state_of(obj, now) is BudgetState.BLOCKING
        ]
        try:
            await self._blocks.renew(blocking)
        except CLUSTER_ERRORS as error:
            logger.warning("cannot write the BudgetBlock, so every block will lapse: %s", error)
            self._failure = describe(error)
