"""Which alerts a Budget owes, and what they say. No I/O.

A new alert enters `status.alerts` and `status.outbox` in the one write that shows the new state.
So no crash or rival leader loses it or raises it twice, and sending is left to `dispatcher`.
"""

import hashlib

from queueledger.billing.budget_spend import Assessment
from queueledger.domain.instants import Instant, instant_text
from queueledger.domain.pricing.budgets import BudgetState, subject_of
from queueledger.kube.client import Object

MAX_OUTBOX = 50


def alert_key(obj: Object, found: Assessment) -> str:
    """`status.alerts` starts again for each value of this."""
    holder = found.namespaces.get(found.budget.namespace, ())
    parts = obj["metadata"]["uid"], *found.window, *holder
    return hashlib.sha256(" ".join(map(str, parts)).encode()).hexdigest()[:16]


def standing(obj: Object, found: Assessment) -> list[Object]:
    """The alerts that were raised and still hold. Any other threshold may alert again."""
    status = obj.get("status", {})
    if status.get("alertKey") != alert_key(obj, found):
        return []
    used, kept = found.budget.percent(found.spent), []
    for alert in status.get("alerts", ()):
        blocks = _blocks(found, alert["threshold"])
        # A spend that could not be read in full may be higher than it shows.
        is_reached = alert["threshold"] <= used or bool(found.unmeasured)
        if is_reached and (alert.get("blocking") or not blocks):
            kept.append(entry(found, alert["threshold"], alert["at"]))
    return kept


def due(obj: Object, found: Assessment) -> list[int]:
    raised = {alert["threshold"] for alert in standing(obj, found)}
    used = found.budget.percent(found.spent)
    return [each for each in found.budget.thresholds if each <= used and each not in raised]


def entry(found: Assessment, threshold: int, at: str) -> Object:
    """For `status.alerts`."""
    blocking = {"blocking": True} if _blocks(found, threshold) else {}
    return {"threshold": threshold, "at": at, **blocking}


def outbox_item(
    obj: Object, found: Assessment, threshold: int, at: str, limits: list[Object], now: Instant
) -> Object:
    """Events are widely readable, so the amounts are in `details`, which only receivers get."""
    metadata, end = obj["metadata"], instant_text(found.window.end)
    kind, name = subject_of(obj["spec"])
    message = f"{threshold}% of the Budget {metadata['name']} of {kind} {name} was used at {at}"
    if _blocks(found, threshold):
        message += f"; new workloads are refused until {end}, or until it is raised"
    details = [
        f"{each['name']}: {each['spent']} of {each['limit']} {each['unit']}".rstrip()
        + f", forecast {each['forecast']}"
        for each in limits
    ]
    holder = found.namespaces.get(found.budget.namespace)
    return {
        # Only one write can follow a version, so the version tells repeated alerts apart.
        "id": f"{alert_key(obj, found)}.{threshold}.{metadata['resourceVersion']}",
        "threshold": threshold,
        "tenant": holder.tenant if holder else found.budget.tenant,
        "message": message,
        "details": "\n".join([*details, f"Period: {instant_text(found.window.start)} to {end}"]),
        "raisedAt": instant_text(now),
    }


def _blocks(found: Assessment, threshold: int) -> bool:
    is_current = found.through < found.window.end
    return threshold == 100 and found.state is BudgetState.BLOCKING and is_current
