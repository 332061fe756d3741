"""The Statements page: a closed month's statements, or an open month's cost so far."""

import asyncio
import re

from fastapi import APIRouter, Response

from queueledger.api.usage_parameters import MAX_PAGE
from queueledger.console.months import month_after, this_month
from queueledger.console.request_context import Document, PageRequest, WithPageRequest, download
from queueledger.domain.accounting.holdings import Basis
from queueledger.domain.periods import month_window

router = APIRouter()

_ROWS = 50


@router.get("/statements")
async def statements(visit: WithPageRequest) -> Response:
    visit.template = "statements.html"
    closed = {close["month"] for close in (await visit.get("closes"))["closes"]}
    current = this_month(visit.zone)
    month = visit["month"] or max(closed, default=current)
    month_window(month, visit.zone)
    months = [current]
    while months[-1] > min(closed, default=month_after(current, visit.zone, -1)):
        months.append(month_after(months[-1], visit.zone, -1))
    visit.choices = {
        "months": sorted({*months, *closed, month}, reverse=True),
        "closed": sorted(closed),
        "month": [month],
    }
    visit.offset()
    if month in closed:
        closing = await visit.get(f"statements/{month}", visit.chosen("tenant"))
        return await visit.show(month=month, closing=closing, size=_ROWS)
    return await visit.show(month=month, closing=None, size=_ROWS, **await _so_far(visit, month))


@router.get("/statements/export")
async def export(visit: WithPageRequest) -> Response:
    month, output = visit["month"], visit["output"] or "csv"
    month_window(month, visit.zone)
    answer = await visit.fetch(f"statements/{month}", {**visit.chosen("tenant"), "output": output})
    name = re.sub(r"[^A-Za-z0-9._-]", "_", f"statement-{month}-{visit['tenant']}".rstrip("-"))
    suffix = "focus.csv" if output == "focus" else output
    return download(answer.content, answer.headers["content-type"], f"{name}.{suffix}")


async def _so_far(visit: PageRequest, month: str) -> Document:
    """An open month's cost on each basis, because a statement bills every basis that has a rate."""
    question = {**visit.chosen("tenant"), "month": month, "by": "tenant", "limit": MAX_PAGE}
    answers = await asyncio.gather(*(visit.get("usage", question, basis=b.value) for b in Basis))
    bases = [each for each in answers if each["basis"] == Basis.ALLOCATED or each["total"]["cost"]]
    tenants: dict[str, dict[str, Document]] = {}
    for usage in bases:
        for row in usage["rows"]:
            tenants.setdefault(row["tenant"], {})[usage["basis"]] = row
    return {"bases": bases, "tenants": sorted(tenants.items())}
