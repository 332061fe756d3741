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
    LEASE,
    Budget,
    BudgetAmounts,
    BudgetState,
    Window,
    read_budget,
    state_of,
    window_at,
)
from queueledger.domain.pricing.rate_cards import PricingError
from queueledger.kube.cache import ClusterCache
from queueledger.kube.client import CLUSTER_ERRORS, Object, lost_race
from queueledger.kube.leader_election import lease_time
from queueledger.kube.resources import BUDGETS, LEASES
from queueledger.reconciler.budgets import status as statuses
from queueledger.reconciler.budgets.alerts import Alerts
from queueledger.store.completeness import complete_through
from queueledger.store.database import DATABASE_ERRORS, Database
from queueledger.store.queue_parent_history import Ancestry
from queueledger.store.units import load_units
from queueledger.store.usage_queries import TooManyFiguresError
from queueledger.supervision import describe, wait_at_most
from queueledger.telemetry.metrics import BUDGET_FORECAST, BUDGET_USED, Reading

logger = logging.getLogger(__name__)

MANAGER = "queueledger-budgets"

_QUERY_SECONDS = 25
_LARGE_TENANTS_SECONDS = 10
"""The part of that time that tenants with very many accounts or names share."""
_SEARCH_SECONDS = 5
"""For finding when the large Budgets reached their thresholds. A pass must renew the Lease."""
_BEHIND = "LedgerBehind", "the ledger is behind the cluster"
_UNAVAILABLE = "LedgerUnavailable", "the ledger is unavailable; see the service's log"


@dataclass
class _Measurement:
    obj: Object
    found: Assessment | None = None
    ended: Assessment | None = None
    """The period in the status, if that is over: its last alerts may still be owed."""
    problem: tuple[str, str] = ("", "")

    def take(self, found: Assessment | PricingError) -> None:
        if isinstance(found, PricingError):
            self.problem = "RateCardsConflict", str(found)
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
        self._alerts = Alerts(cluster)
        self._ancestry = Ancestry(settings.cluster_name)
        self._edited = asyncio.Event()
        self._measured_at = time.monotonic()
        self._last_error = ""
        self._search_seconds: float = _SEARCH_SECONDS
        self._latest: dict[str, Assessment] = {}

    async def run(self, on_working: Callable[[], None]) -> None:
        await self.budgets.synced.wait()
        await self.namespaces.synced.wait()
        on_working()
        with (
            self.budgets.listeners.added(self._changed),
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

    def _changed(self, before: Object | None, after: Object | None) -> None:
        if after and (before is None or before["spec"] != after["spec"]):
            self._edited.set()

    async def reconcile(self, now: Instant) -> None:
        """One pass over all Budgets."""
        if not self.budgets.objects:
            self._latest = {}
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
            self._last_error = error_text
            await self._mark_unknown(*_UNAVAILABLE, now)
            return
        self._measured_at, self._last_error = time.monotonic(), ""
        self._latest = {
            each.obj["metadata"]["name"]: each.found for each in measurements if each.found
        }
        await self._renew_lease(measurements, now)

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
            self._alerts.expect(threshold)
        if measurement.ended:
            await self._alert(obj, measurement.ended)
        status = statuses.measured(obj, found, now)
        status["alerts"] += await self._alert(obj, found)
        boundary = found.through - found.through % self._settings.refresh_seconds
        if statuses.needs_writing(obj.get("status", {}), status, boundary):
            if exhausted := await self._reached(found, 100):
                status["exhaustedAt"] = instant_text(exhausted)
            await self._write(obj, status)

    async def _alert(self, obj: Object, found: Assessment) -> list[Object]:
        sent = []
        for threshold in statuses.alerts_due(obj, found):
            at = await self._reached(found, threshold) or found.through
            if await self._alerts.send(obj, statuses.alert_key(obj, found), threshold, at):
                sent.append({"threshold": threshold, "at": instant_text(at)})
        return sent

    async def _reached(self, found: Assessment, percent: int) -> Instant | None:
        """None too if the search is too large, which must not fail the other Budgets."""
        began = time.monotonic()
        try:
            async with (
                asyncio.timeout(self._search_seconds if found.is_large else _QUERY_SECONDS),
                self._database.snapshot() as connection,
            ):
                return await found.reached(connection, percent)
        except TooManyFiguresError:
            return None
        except TimeoutError:
            if not found.is_large:
                raise
            return None
        finally:
            if found.is_large:
                self._search_seconds -= time.monotonic() - began

    async def _mark_unknown(self, reason: str, message: str, now: Instant) -> None:
        # A restart, or one failed query, is not worth two writes to every Budget.
        if time.monotonic() - self._measured_at >= 3 * self._settings.watch_seconds:
            self._latest = {}
            for obj in list(self.budgets.objects.values()):
                await self._write(obj, statuses.unmeasured(obj, reason, message, now))

    async def _write(self, obj: Object, status: Object) -> None:
        """A failure is left to the next pass. The version keeps a deposed leader's write out."""
        if status == obj.get("status"):
            return
        metadata = {key: obj["metadata"][key] for key in ("name", "resourceVersion")}
        try:
            body = {"metadata": metadata, "status": status}
            self.budgets.remember(await self._cluster.replace(BUDGETS, body, "status"))
        except CLUSTER_ERRORS as error:
            if not lost_race(error):
                logger.warning("cannot write the Budget %s: %s", metadata["name"], error)

    async def _renew_lease(self, measurements: list[_Measurement], now: Instant) -> None:
        """Renew the Lease only if every blocking Budget has just been measured as exhausted."""
        exhausted = {
            measurement.obj["metadata"]["uid"]
            for measurement in measurements
            if measurement.stays_exhausted(now)
            or (
                measurement.found
                and measurement.found.budget.state(measurement.found.spent) is BudgetState.BLOCKING
            )
        }
        blocking = {
            obj["metadata"]["uid"]
            for obj in self.budgets.objects.values()
            if state_of(obj, now) is BudgetState.BLOCKING
        }
        if not blocking or blocking - exhausted:
            return
        lease = {
            "metadata": {"namespace": self._settings.namespace, "name": LEASE},
            "spec": {
                "renewTime": lease_time(),
                "leaseDurationSeconds": self._settings.behind_seconds,
            },
        }
        try:
            await self._cluster.apply(LEASES, lease, manager=MANAGER)
        except CLUSTER_ERRORS as error:
            logger.warning("cannot renew the Lease %s, so no Budget will block: %s", LEASE, error)
