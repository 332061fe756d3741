"""The Overview page: a month's usage by tenant and by day, the budgets, and the watermark."""

import time
from datetime import datetime, timedelta

from fastapi import APIRouter, Response

from queueledger.api.backend import WithBackend
from queueledger.console.months import month_after, this_month
from queueledger.console.request_context import Document, WithPageRequest
from queueledger.console.usage import charted, lead_measure, ranked
from queueledger.domain.instants import instant_text
from queueledger.domain.pricing.budgets import BudgetState

router = APIRouter()

_RECENT_DAYS = 30


@router.get("/")
async def overview(page_request: WithPageRequest, backend: WithBackend) -> Response:
    page_request.template = "overview.html"
    current = this_month(page_request.zone)
    month = page_request["month"] or current
    days = {"month": month}
    if month == current:
        # Early in a month there are too few days for a chart, so it covers the last 30.
        first = datetime.now(page_request.zone).date() - timedelta(_RECENT_DAYS - 1)
        days = {"from": first.isoformat()}
    usage = await ranked(page_request, {"month": month, "by": "tenant"})
    budgets = await page_request.get("budgets")
    measure = lead_measure(usage, page_request["show"])
    fresh = instant_text(int(time.time()) - backend.settings.behind_seconds)
    return await page_request.show(
        month=month,
        earlier=month_after(month, page_request.zone, -1),
        later=month_after(month, page_request.zone) if month < current else None,
        recent_days=_RECENT_DAYS if month == current else None,
        usage=usage,
        rows=usage["rows"],
        **await charted(page_request, {**days, "by": "tenant", "step": "day"}, measure, usage),
        budgets=sorted(budgets["rows"], key=_concern, reverse=True),
        behind=(usage["complete_through"] or "") < min(fresh, usage["to"]),
    )


def _concern(budget: Document) -> tuple[int, int]:
    return list(BudgetState).index(budget["state"]), budget["forecast_percent"] or 0
