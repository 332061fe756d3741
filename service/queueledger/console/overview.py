"""The Overview page: a month's usage by tenant and by day, its budgets or bill, and its gaps."""

import time
from datetime import datetime, timedelta

from fastapi import APIRouter, Response

from queueledger.api.backend import WithBackend
from queueledger.console.request_context import Document, WithPageRequest
from queueledger.console.usage import charted, lead_measure, ranked
from queueledger.console.usage_question import running_through
from queueledger.domain.instants import instant_text
from queueledger.domain.periods import month_after, month_of
from queueledger.domain.pricing.budgets import BudgetState

router = APIRouter()

_RECENT_DAYS = 30


@router.get("/")
async def overview(page_request: WithPageRequest, backend: WithBackend) -> Response:
    page_request.template = "overview.html"
    now = int(time.time())
    current = month_of(now, page_request.zone)
    month = page_request["month"] or current
    days, budgets = {"month": month}, None
    usage = await ranked(page_request, {"month": month, "by": "tenant"})
    if month == current:
        # Early in a month there are too few days for a chart, so it covers the last 30.
        first = datetime.now(page_request.zone).date() - timedelta(_RECENT_DAYS - 1)
        days = {"from": first.isoformat()}
        # A Budget's status has only its current period.
        budgets = sorted((await page_request.get("budgets"))["rows"], key=_concern, reverse=True)
    closed = month in usage["closed_months"]
    months = [] if closed else (await page_request.get("months", month=month))["rows"]
    measure = lead_measure(usage, page_request["show"])
    return await page_request.show(
        month=month,
        earlier=month_after(month, page_request.zone, -1),
        later=month_after(month, page_request.zone) if month < current else None,
        recent_days=_RECENT_DAYS if month == current else None,
        usage=usage,
        rows=usage["rows"],
        through=running_through(usage),
        **await charted(page_request, {**days, "by": "tenant", "step": "day"}, measure, usage),
        budgets=budgets,
        at_risk=list(filter(_is_at_risk, budgets or ())),
        closed=closed,
        adjustments=sum(each["adjustments"] for each in months),
        coverage=_coverage(usage, now, backend.settings.behind_seconds),
    )


def _concern(budget: Document) -> tuple[int, int]:
    return list(BudgetState).index(budget["state"]), budget["forecast_percent"] or 0


def _is_at_risk(budget: Document) -> bool:
    """By its state too, since a shared Queue's tenants see no figure of its Budget."""
    if budget["state"] == BudgetState.OK:
        return budget["exhausted_at"] is not None
    return bool(budget["state"] != BudgetState.UNKNOWN)


def _coverage(usage: Document, now: int, behind_seconds: int) -> str:
    """How much of the window the ledger has, in a word or two."""
    since, fresh = usage["recording_since"] or "", instant_text(now - behind_seconds)
    verdicts = {
        "Not begun": usage["from"] > instant_text(now),
        "Not recorded": usage["to"] <= since,
        "Behind": (usage["complete_through"] or "") < min(fresh, usage["to"]),
        "Unknown loss": usage["loss_unknown"],
        "Has gaps": usage["gaps"] or usage["quarantined"],
        "Partial": usage["from"] < since,
    }
    return next((verdict for verdict, holds in verdicts.items() if holds), "Complete")
