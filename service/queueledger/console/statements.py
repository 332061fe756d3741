"""The Statements pages: a month's statements or their draft, its prices, and the imports."""

import time
from http import HTTPStatus

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse

from queueledger.api.usage_parameters import MAX_PAGE
from queueledger.console.documents import decode_document
from queueledger.console.request_context import (
    ApiRefusedError,
    Document,
    PageRequest,
    WithPageRequest,
    download,
)
from queueledger.domain.accounting.holdings import Basis
from queueledger.domain.periods import month_after, month_of, month_window

router = APIRouter()

_ROWS = 50
_NO_DRAFT = (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)


@router.get("/statements")
async def statements(page_request: WithPageRequest) -> Response:
    page_request.template = "statements.html"
    month = await _choose_month(page_request)
    page_request.offset()
    is_open = month not in page_request.choices["closed"]
    question = {**page_request.chosen("tenant"), "draft": is_open}
    try:
        answer = await page_request.fetch(f"statements/{month}", question)
    except ApiRefusedError as refusal:
        if not (is_open and refusal.status in _NO_DRAFT):
            raise
        so_far = await _so_far(page_request, month)
        return await page_request.show(month=month, closing=None, cause=str(refusal), **so_far)
    return await page_request.show(
        month=month,
        closing=decode_document(page_request.body.read()),
        signature=answer.headers.get("Queueledger-Signature"),
        current=month_of(int(time.time()), page_request.zone),
    )


@router.get("/statements/amendments")
async def amendments(page_request: WithPageRequest) -> Response:
    """Other pages load it after themselves, because it may price closed months again."""
    page_request.template = "amendments.html"
    month = await _choose_month(page_request)
    found = await page_request.get(f"statements/{month}/amendments", page_request.chosen("tenant"))
    return await page_request.show(month=month, amendments=found)


@router.get("/statements/prices")
async def prices(page_request: WithPageRequest) -> Response:
    page_request.template = "prices.html"
    month = await _choose_month(page_request, month_of(int(time.time()), page_request.zone))
    return await page_request.show(
        month=month, prices=await page_request.get("prices", month=month)
    )


@router.get("/statements/imports")
async def imports(page_request: WithPageRequest) -> Response:
    page_request.template = "imports.html"
    page_request.offset()
    return await page_request.show(imports=await page_request.get("imports"), size=_ROWS)


@router.get("/statements/export")
async def export(page_request: WithPageRequest) -> Response:
    month, output = page_request["month"], page_request["output"] or "csv"
    month_window(month, page_request.zone)
    answer = await page_request.fetch(
        f"statements/{month}", {**page_request.chosen("tenant", "draft"), "output": output}
    )
    kind = "statement" if "Queueledger-Signature" in answer.headers else "draft-statement"
    name = f"{kind}-{month}-{page_request['tenant']}".rstrip("-")
    suffix = "focus.csv" if output == "focus" else output
    file = StreamingResponse(page_request.body.chunks(), media_type=answer.headers["content-type"])
    return download(file, f"{name}.{suffix}")


async def _choose_month(page_request: PageRequest, default: str = "") -> str:
    """By default the last that was closed. It also sets the choices that the page offers."""
    listing, zone = await page_request.get("months"), page_request.zone
    closed = [row["month"] for row in listing["rows"] if row["closed"]]
    current = month_of(int(time.time()), zone)
    month = page_request["month"] or default or max(closed, default=current)
    month_window(month, zone)
    months = [current]
    while months[-1] > min(closed, default=month_after(current, zone, -1)):
        months.append(month_after(months[-1], zone, -1))
    months += (row["month"] for row in listing["rows"])
    page_request.choices = {
        "months": sorted({*months, month}, reverse=True),
        "closed": closed,
        "month": [month],
        "tabs": ["imports"] if listing["cluster_wide"] else [],
    }
    return month


async def _so_far(page_request: PageRequest, month: str) -> Document:
    """An open month's cost on each basis, because a statement bills every basis that has a rate."""
    question = {**page_request.chosen("tenant"), "month": month, "by": "tenant", "limit": MAX_PAGE}
    answers = [
        await page_request.usage(question, basis=basis.value, sampled=False) for basis in Basis
    ]
    bases = [each for each in answers if each["basis"] == Basis.ALLOCATED or each["total"]["cost"]]
    tenants: dict[str, dict[str, Document]] = {}
    for usage in bases:
        for row in usage["rows"]:
            tenants.setdefault(row["tenant"], {})[usage["basis"]] = row
    return {"bases": bases, "tenants": sorted(tenants.items()), "size": _ROWS}
