"""The status that a Budget should show. No I/O."""

from collections.abc import Mapping
from fractions import Fraction

from queueledger.billing.budget_spend import Assessment
from queueledger.domain.conditions import next_condition
from queueledger.domain.instants import Instant, instant_text
from queueledger.domain.pricing.budgets import COST, BudgetState
from queueledger.domain.pricing.money import money_text
from queueledger.kube.client import Object
from queueledger.reconciler.budgets import alerts

UNMEASURED = "TenantUnmeasured"
_MAX_PERCENT = 10**9
_MOVING = ("usedPercent", "forecastPercent", "limits")
"""These follow the spend, so by themselves they are written only once a refresh."""

Finding = tuple[str, str, str]
"""A condition's status, reason and message."""


def measured(obj: Object, found: Assessment, now: Instant) -> Object:
    """Without new alerts and `exhaustedAt`, which may take a search."""
    budget, state = found.budget, found.state
    used = budget.percent(found.spent)
    reached = [threshold for threshold in budget.thresholds if threshold <= used]
    if found.unknown and state is BudgetState.OK:
        state = BudgetState.UNKNOWN
    status: Object = {
        "observedGeneration": obj["metadata"]["generation"],
        "state": state.value,
        "from": instant_text(found.window.start),
        "to": instant_text(found.window.end),
        "through": instant_text(found.through),
        "usedPercent": min(int(used), _MAX_PERCENT),
        "forecastPercent": min(int(budget.percent(found.forecast)), _MAX_PERCENT),
        "limits": limits(found),
        "unpriced": found.unpriced,
        "alertKey": alerts.alert_key(obj, found),
        "alerts": alerts.standing(obj, found),
        "outbox": obj.get("status", {}).get("outbox", []),
        "namespaces": [
            {"name": name, "uid": scope.namespace_uid, "tenant": scope.tenant}
            for name, scope in sorted(found.namespaces.items())
        ],
    }
    within = "False", "WithinBudget", ""
    left_out = f"no rate for {', '.join(found.unpriced)}, so the cost leaves that out"
    refused = f"new workloads are refused until {status['to']}"
    if budget.queue:
        refused += ", but only in NamespaceQueues"
    unguarded = "it covers no mirrored NamespaceQueue, and a queue's Budget blocks no other queue"
    blocking = {
        BudgetState.BLOCKING: ("True", "LimitReached", refused),
        BudgetState.EXHAUSTED: ("False", "NothingToBlock", unguarded),
    }
    findings = {
        "Ready": ("True", "Unpriced", left_out) if found.unpriced else ("True", "Measured", ""),
        "ThresholdReached": (
            ("True", "ThresholdReached", f"{reached[-1]}% is used") if reached else within
        ),
        "Exhausted": ("True", "LimitReached", "") if used >= 100 else within,
        "Blocking": blocking.get(state, within) if budget.blocks else ("False", "WarnOnly", ""),
    }
    if found.unknown:
        findings["Ready"] = "False", *found.unknown
    if found.unmeasured:
        findings["Ready"] = "False", UNMEASURED, unmeasured_tenants(found)
    return {**status, "conditions": _conditions(obj, findings, now)}


def with_dates(status: Object, reached: Mapping[str, Instant]) -> Object:
    """Adds when these limits were or will be reached. The Budget runs out with its first limit."""
    dated = [
        each | {"exhaustedAt": instant_text(reached[each["name"]])}
        if each["name"] in reached
        else each
        for each in status["limits"]
    ]
    dates = [each["exhaustedAt"] for each in dated if "exhaustedAt" in each]
    return {**status, "limits": dated, **({"exhaustedAt": min(dates)} if dates else {})}


def unmeasured_tenants(found: Assessment) -> str:
    (first, cause), *others = sorted(found.unmeasured.items())
    more = f" and of {len(others):,} more" if others else ""
    return f'the spend of the tenant "{first}"{more} cannot be measured: {cause}'


def outdated(obj: Object, reason: str, message: str, now: Instant) -> Object:
    """The last figures and state stay."""
    conditions = _conditions(obj, {"Ready": ("False", reason, message)}, now)
    return {**obj["status"], "conditions": conditions}


def unmeasured(obj: Object, reason: str, message: str, now: Instant) -> Object:
    """The last figures stay, with their `through`, but nothing is blocked on them."""
    findings = {"Ready": ("False", reason, message), "Blocking": ("False", reason, "")}
    return {
        **obj.get("status", {}),
        "observedGeneration": obj["metadata"]["generation"],
        "state": BudgetState.UNKNOWN.value,
        "conditions": _conditions(obj, findings, now),
    }


def needs_writing(shown: Object, wanted: Object, boundary: Instant) -> bool:
    """`boundary` is that of the last refresh. An idle Budget is not written to move `through`."""
    shown = {**shown, "limits": [_undated(each) for each in shown.get("limits", ())]}
    changed = {key for key in wanted if key != "through" and shown.get(key) != wanted[key]}
    is_due = shown.get("through", "") < instant_text(boundary)
    return bool(changed if is_due else changed.difference(_MOVING))


def limits(found: Assessment) -> list[Object]:
    return [_limit(name, found) for name in found.budget.limits]


def _undated(limit: Object) -> Object:
    return {key: value for key, value in limit.items() if key != "exhaustedAt"}


def _limit(name: str, found: Assessment) -> Object:
    units = found.budget.units

    def text(amounts: Mapping[str, Fraction]) -> str:
        amount = amounts.get(name, Fraction(0))
        if name == COST:
            return money_text(amount, found.currency or "")
        return units.hours_text(name, int(amount))

    return {
        "name": name,
        "unit": (found.currency or "") if name == COST else units.hours_unit(name),
        "limit": text(found.budget.limits),
        "spent": text(found.spent),
        "forecast": text(found.forecast),
    }


def _conditions(obj: Object, findings: Mapping[str, Finding], now: Instant) -> list[Object]:
    shown = obj.get("status", {})
    conditions = {each["type"]: each for each in shown.get("conditions", ())}
    for kind, cause in findings.items():
        conditions[kind] = next_condition(obj, kind, *cause, instant_text(now))
    return list(conditions.values())
