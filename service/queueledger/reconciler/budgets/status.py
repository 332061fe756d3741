"""The status that a Budget should show. No I/O."""

import hashlib
from collections.abc import Mapping
from fractions import Fraction

from queueledger.billing.budget_spend import Assessment
from queueledger.domain.conditions import next_condition
from queueledger.domain.instants import Instant, instant_text
from queueledger.domain.pricing.budgets import COST, BudgetState
from queueledger.domain.pricing.money import money_text
from queueledger.kube.client import Object

UNMEASURED = "TenantUnmeasured"
_MAX_PERCENT = 10**9
_MOVING = ("usedPercent", "forecastPercent", "limits")
"""These follow the spend, so by themselves they are written only once a refresh."""

Finding = tuple[str, str, str]
"""A condition's status, reason and message."""


def alert_key(obj: Object, found: Assessment) -> str:
    """Each threshold alerts once for each value of this."""
    holder = found.namespaces.get(found.budget.namespace, ())
    parts = obj["metadata"]["uid"], *found.window, *holder
    return hashlib.sha256(" ".join(map(str, parts)).encode()).hexdigest()[:16]


def alerts_sent(obj: Object, found: Assessment) -> list[Object]:
    status = obj.get("status", {})
    return list(status.get("alerts", ())) if status.get("alertKey") == alert_key(obj, found) else []


def alerts_due(obj: Object, found: Assessment) -> list[int]:
    sent = {alert["threshold"] for alert in alerts_sent(obj, found)}
    used = found.budget.percent(found.spent)
    return [each for each in found.budget.thresholds if each <= used and each not in sent]


def measured(obj: Object, found: Assessment, now: Instant) -> Object:
    """Without `exhaustedAt` and new alerts, which take a search."""
    budget, state = found.budget, found.state
    used = budget.percent(found.spent)
    reached = [threshold for threshold in budget.thresholds if threshold <= used]
    status: Object = {
        "observedGeneration": obj["metadata"]["generation"],
        "state": state.value,
        "from": instant_text(found.window.start),
        "to": instant_text(found.window.end),
        "through": instant_text(found.through),
        "usedPercent": min(int(used), _MAX_PERCENT),
        "forecastPercent": min(int(budget.percent(found.forecast)), _MAX_PERCENT),
        "limits": [_limit(name, found) for name in budget.limits],
        "unpriced": found.unpriced,
        "alertKey": alert_key(obj, found),
        "alerts": alerts_sent(obj, found),
        "namespaces": [
            {"name": name, "uid": scope.namespace_uid, "tenant": scope.tenant}
            for name, scope in sorted(found.namespaces.items())
        ],
    }
    within = "False", "WithinBudget", ""
    left_out = f"no rate for {', '.join(found.unpriced)}, so the cost leaves that out"
    refused = f"new workloads are refused until {status['to']}, but only in NamespaceQueues"
    unguarded = "it covers no mirrored NamespaceQueue, and on other queues Block only alerts"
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
    if found.unmeasured:
        findings["Ready"] = "False", UNMEASURED, unmeasured_tenants(found)
    return {**status, "conditions": _conditions(obj, findings, now)}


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
    changed = {key for key in wanted if key != "through" and shown.get(key) != wanted[key]}
    is_due = shown.get("through", "") < instant_text(boundary)
    return bool(changed if is_due else changed.difference(_MOVING))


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
