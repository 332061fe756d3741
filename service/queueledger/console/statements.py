"""The Statements page: a closed month's statements, or an open month's cost so far."""

import re

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse

from queueledger.api.usage_parameters import MAX_PAGE
from queueledger.console.months import month_after, this_month
from queueledger.console.request_context import Document, PageRequest, WithPageRequest, download
from queueledger.domain.accounting.holdings import Basis
from queueledger.domain.periods import month_window

router = APIRouter()

_ROWS = 50


@router.get("/statements")
async def statements(page_request: WithPageRequest) -> Response:
    page_request.template = "statements.html"
    closed = {close["month"] for close in (await page_request.get("closes"))["closes"]}
    current = this_month(page_request.zone)
    month = page_request["month"] or max(closed, default=current)
    month_window(month, page_request.zone)
    months = [current]
    while months[-1] > min(closed, default=month_after(current, page_request.zone, -1)):
        months.append(month_after(months[-1], page_request.zone, -1))
    page_request.choices = {
        "months": sorted({*months, *closed, month}, reverse=True),
        "closed": sorted(closed),
        "month": [month],
    }
    page_request.offset()
    if month in closed:
        closing = await page_request.get(f"statements/{month}", page_request.chosen("tenant"))
        return await page_request.show(month=month, closing=closing, size=_ROWS)
    return await page_request.show(
        month=month, closing=None, size=_ROWS, **await _so_far(page_request, month)
    )


@router.get("/statements/export")
async def export(page_request: WithPageRequest) -> Response:
    month, output = page_request["month"], page_request["output"] or "csv"
    month_window(month, page_request.zone)
    answer = await page_request.fetch(
        f"statements/{month}", {**page_request.chosen("tenant"), "output": output}
    )
    name = re.sub(
        r"[^A-Za-z0-9._-]", "_", f"statement-{month}-{page_request['tenant']}".rstrip("-")
    )
    suffix = "focus.csv" if output == "focus" else output
    file = StreamingResponse(page_request.body.chunks(), media_type=answer.headers["content-type"])
    return download(file, f"{name}.{suffix}")


async def _so_far(page_request: PageRequest, month: str) -> Document:
    """An open month's cost on each basis, because a statement bills every basis that has a rate."""
    question = {**page_request.chosen("tenant"), "month": month, "by": "tenant", "limit": MAX_PAGE}
    answers = [
        await page_request.get("usage", question, basis=basis.value, sampled=False)
        for basis in Basis
    ]
    bases = [each for each in answers if each["basis"] == Basis.ALLOCATED or each["total"]["cost"]]
    tenants: dict[str, dict[str, Document]] = {}
    for usage in bases:
        for row in usage["rows"]:
            tenants.setdefault(row["tenant"], {})[usage["basis"]] = row
    return {"bases": bases, "tenants": sorted(tenants.items())}
