"""The Overview page: a month's usage by tenant and by day, the budgets, and the watermark."""

import asyncio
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
async def overview(visit: WithPageRequest, backend: WithBackend) -> Response:
    visit.template = "overview.html"
    current = this_month(visit.zone)
    month = visit["month"] or current
    days = {"month": month}
    if month == current:
        # Early in a month there are too few days for a chart, so it covers the last 30.
        first = datetime.now(visit.zone).date() - timedelta(_RECENT_DAYS - 1)
        days = {"from": first.isoformat()}
    usage, budgets = await asyncio.gather(
        ranked(visit, {"month": month, "by": "tenant"}),
        visit.get("budgets"),
    )
    measure = lead_measure(usage, visit["show"])
    fresh = instant_text(int(time.time()) - backend.settings.behind_seconds)
    return await visit.show(
        month=month,
        earlier=month_after(month, visit.zone, -1),
        later=month_after(month, visit.zone) if month < current else None,
        recent_days=_RECENT_DAYS if month == current else None,
        usage=usage,
        rows=usage["rows"],
        **await charted(visit, {**days, "by": "tenant", "step": "day"}, measure, usage),
        budgets=sorted(budgets["rows"], key=_concern, reverse=True),
        behind=(usage["complete_through"] or "") < min(fresh, usage["to"]),
    )


def _concern(budget: Document) -> tuple[int, int]:
    return list(BudgetState).index(budget["state"]), budget["forecast_percent"] or 0
