"""Budgets: their limits and periods, their states, and what each tenant may see of them."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from enum import StrEnum
from fractions import Fraction
from typing import Annotated, Any, Literal, NamedTuple
from zoneinfo import ZoneInfo

import msgspec
from msgspec import Meta

from queueledger.domain.accounting.facts import Data
from queueledger.domain.accounting.holdings import TenantScope
from queueledger.domain.conditions import condition_of
from queueledger.domain.errors import InputError
from queueledger.domain.instants import Instant, instant_of, instant_text, month_start
from queueledger.domain.units import WELL_KNOWN, Units, is_resource

COST = "cost"
"""The name of the limit in money. The others are named for their resource."""
BLOCKS = "current"
"""The name of the one BudgetBlock."""

Period = Literal["Day", "Week", "Month", "Quarter", "Year"]
BudgetAmounts = Mapping[str, Fraction]
"""By the name of a limit: nano-unit-seconds, or money."""

_MONTHS = {"Month": 1, "Quarter": 3, "Year": 12}
_Decimal = Annotated[str, Meta(pattern=r"^[0-9]{1,15}(\.[0-9]{1,9})?$")] | int


class BudgetState(StrEnum):
    """From best to worst."""

    OK = "OK"
    UNKNOWN = "Unknown"
    WARNING = "Warning"
    EXHAUSTED = "Exhausted"
    BLOCKING = "Blocking"


class _BudgetLimits(Data):
    hours: dict[str, _Decimal] = {}
    cost: _Decimal | None = None


class _BudgetSpec(Data):
    limits: _BudgetLimits
    tenant: str = ""
    queue: str = ""
    period: Period = "Month"
    thresholds: tuple[Annotated[int, Meta(ge=1)], ...] = (80, 100)
    action: Literal["Warn", "Block"] = "Warn"


@dataclass(frozen=True)
class Budget:
    tenant: str
    queue: str
    period: Period
    limits: BudgetAmounts
    thresholds: list[int]
    blocks: bool
    units: Units
    """The units in which its limits were read."""

    @property
    def namespace(self) -> str:
        """The namespace of its NamespaceQueue, if it names one."""
        return self.queue.rpartition("/")[0]

    def percent(self, amounts: BudgetAmounts) -> Fraction:
        """The highest percentage used of any of its limits."""
        return max(100 * amounts.get(name, 0) / limit for name, limit in self.limits.items())

    def state(self, spent: BudgetAmounts) -> BudgetState:
        percent = self.percent(spent)
        if percent >= 100:
            return BudgetState.BLOCKING if self.blocks else BudgetState.EXHAUSTED
        return (
            BudgetState.WARNING if any(percent >= at for at in self.thresholds) else BudgetState.OK
        )


def misnamed_limit(resources: Iterable[str]) -> str | None:
    """Why these cannot be the keys of `limits.hours`. Such a limit would never be reached."""
    for name in resources:
        if not is_resource(name):
            return (
                f"limits.hours: {name[:80]!r} is not a resource; "
                "name resources as pods request them, such as nvidia.com/gpu"
            )
    return None


def read_budget(spec: object, units: Units = WELL_KNOWN) -> Budget:
    try:
        read = msgspec.convert(spec, _BudgetSpec)
    except msgspec.ValidationError as error:
        raise InputError(str(error)) from None
    hours = read.limits.hours
    if cause := misnamed_limit(hours):
        raise InputError(cause)
    limits = {name: Fraction(hours[name]) * units.hour_of(name) for name in sorted(hours)}
    if read.limits.cost is not None:
        limits[COST] = Fraction(read.limits.cost)
    if bool(read.tenant) == bool(read.queue) or min(limits.values(), default=0) <= 0:
        raise InputError("a Budget needs either a tenant or a queue, and limits above zero")
    blocks = read.action == "Block"
    # Nobody should learn of a block from a refused job alone.
    thresholds = sorted({*read.thresholds, *([100] if blocks else [])})
    return Budget(read.tenant, read.queue, read.period, limits, thresholds, blocks, units)


def subject_of(spec: Mapping[str, Any]) -> tuple[str, str]:
    """The word "tenant" or "queue", and its name."""
    kind = "tenant" if spec.get("tenant") else "queue"
    return kind, spec[kind]


class Window(NamedTuple):
    start: Instant
    end: Instant


def window_at(at: Instant, period: Period, zone: ZoneInfo) -> Window:
    """The calendar period that holds `at`. Weeks begin on Monday."""
    today = datetime.fromtimestamp(at, zone).date()
    if months := _MONTHS.get(period):
        back = (today.month - 1) % months
        return Window(month_start(at, zone, -back), month_start(at, zone, months - back))
    first = today - timedelta(today.weekday() if period == "Week" else 0)
    days = first, first + timedelta(7 if period == "Week" else 1)
    return Window(*(instant_of(datetime.combine(day, time(), zone)) for day in days))


def runs_out(left: Fraction, forecast: Mapping[Window, Fraction]) -> Instant | None:
    """The second by which `left` is spent, if each amount is spent evenly over its window."""
    if sum(forecast.values()) < left:
        return None

    def spent_by(at: Instant) -> Fraction:
        shares = (
            amount * (min(at, end) - start) / (end - start)
            for (start, end), amount in forecast.items()
            if start < at
        )
        return sum(shares, Fraction(0))

    seconds = range(min(each.start for each in forecast), max(each.end for each in forecast) + 1)
    return seconds[bisect_left(seconds, left, key=spent_by)]


def state_of(budget: Mapping[str, Any], now: Instant) -> BudgetState:
    """The state to act on. A new NamespaceQueue is guarded before the status knows of it."""
    shown = state_shown(budget, now)
    blocks = shown is BudgetState.EXHAUSTED and budget["spec"].get("action") == "Block"
    return BudgetState.BLOCKING if blocks else shown


def state_shown(budget: Mapping[str, Any], now: Instant) -> BudgetState:
    """The state in the status, or Unknown once the spec is edited or the period is over."""
    status = budget.get("status", {})
    current = status.get("observedGeneration") == budget["metadata"]["generation"]
    if not current or status.get("to", "") <= instant_text(now):
        return BudgetState.UNKNOWN
    return BudgetState(status["state"])


def summary_for(
    budget: Mapping[str, Any], scopes: Collection[TenantScope] | None, now: Instant
) -> dict[str, Any] | None:
    """What the reader of these scopes may see of a Budget, if anything. None reads all.

    A cluster Queue is shared, so its tenants see the state of its Budget and no figure.
    """
    spec, status = budget["spec"], budget.get("status", {})
    shared = False
    if scopes is not None and spec.get("tenant"):
        if all(scope.tenant != spec["tenant"] for scope in scopes):
            return None
    elif scopes is not None:
        counted = {(each["uid"], each["tenant"]) for each in status.get("namespaces", ())}
        if all((scope.namespace_uid, scope.tenant) not in counted for scope in scopes):
            return None
        shared = "/" not in spec["queue"]
    figures = "through", "usedPercent", "forecastPercent", "exhaustedAt", "limits", "unpriced"
    shown = ("from", "to") if shared else ("from", "to", *figures, "alerts")
    ready = condition_of(status, "Ready")
    # The message may name any tenant.
    is_told = scopes is None and ready.get("status") == "False"
    return {
        **({"problem": ready.get("message")} if is_told else {}),
        "name": budget["metadata"]["name"],
        **{key: spec[key] for key in ("tenant", "queue", "period", "action") if key in spec},
        "state": state_shown(budget, now).value,
        **{key: status[key] for key in shown if key in status},
    }
