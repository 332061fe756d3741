"""The Usage page: any period, grouping and basis, from tenants down to pods."""

import asyncio
import time
from functools import cache
from itertools import product
from zoneinfo import available_timezones

from fastapi import APIRouter, Response

from queueledger.api.backend import WithBackend
from queueledger.api.streaming import csv_response
from queueledger.api.usage_parameters import DIMENSIONS, MAX_PAGE, NAMESPACED
from queueledger.console.charts import NAMED_SERIES, Chart, step_for, with_others
from queueledger.console.request_context import Document, PageRequest, WithPageRequest, download
from queueledger.console.usage_question import (
    foreign_parameters,
    last_day,
    question_of,
    running_through,
    same_watermark,
    sheet_name,
)
from queueledger.domain.csv_output import csv_lines
from queueledger.domain.errors import InputError
from queueledger.domain.periods import window
from queueledger.domain.pricing.budgets import COST
from queueledger.domain.units import by_interest
from queueledger.domain.usage_table import usage_sheet
from queueledger.store.usage_queries import LABEL_PREFIX, POD_LABEL
from queueledger.supervision import in_thread

router = APIRouter()

_LABELS = (LABEL_PREFIX, POD_LABEL)
_ROWS = 50
_CROWD = 20
_NAMED = ("tenant", "namespace", "queue")
_GROUPINGS = [name.replace("_", "-") for name in DIMENSIONS]
_BELOW = {
    "cluster": "tenant",
    "tenant": "queue",
    "namespace": "queue",
    "queue": "job",
    "workload": "job",
    "job": "pod",
}
_FILTERS = [*_GROUPINGS, "label", "pod-label"]


@router.get("/usage")
async def usage(page_request: WithPageRequest, backend: WithBackend) -> Response:
    page_request.template = "usage.html"
    page_request.choices = {
        "groupings": [*_GROUPINGS, *map("".join, product(_LABELS, backend.settings.labels))],
        "filters": _FILTERS,
        "zones": await asyncio.to_thread(_zones),
        "last_day": [] if (day := last_day(page_request)) is None else [day],
    }
    question, offset = question_of(page_request), page_request.offset()
    start, end, month = (question[name] for name in ("from", "to", "month"))
    step = step_for(*window(start, end, month, page_request.zone, int(time.time())))
    found = await ranked(page_request, question, min(offset + _ROWS, MAX_PAGE))
    ignored, is_pinned = foreign_parameters(page_request), "page" in question
    page_request.carry(**dict.fromkeys(ignored), through=running_through(found))
    dimension, measure, rows = (
        found["by"][-1],
        lead_measure(found, page_request["show"]),
        found["rows"],
    )
    stacked = {**question_of(page_request), "step": step}
    if dimension in NAMESPACED:  # There are too many groups to give each a colour.
        stacked["by"] = "node-class"
    return await page_request.show(
        usage=found,
        ignored=ignored,
        is_pinned=is_pinned,
        dimension=dimension,
        largest=rows[0] if rows else None,
        rows=[
            (row, _closer(page_request, question["by"], row, dimension))
            for row in rows[offset:][:_ROWS]
        ],
        size=_ROWS,
        listed=min(found["row_count"], MAX_PAGE),
        **await charted(page_request, stacked, measure, found),
    )


@router.get("/usage.csv")
async def usage_csv(page_request: WithPageRequest) -> Response:
    found = await ranked(page_request, {"sampled": True, **question_of(page_request)}, MAX_PAGE)
    if found["next_page"]:
        raise InputError(
            f"the result has more than {MAX_PAGE:,} rows; use `queueledger usage -o csv`"
        )
    sheet = usage_sheet(found)
    name = sheet_name(page_request, found, _FILTERS)
    return download(csv_response(csv_lines(next(sheet), sheet)), f"{name}.csv")


async def charted(
    page_request: PageRequest, question: Document, measure: str, ranking: Document
) -> Document:
    """Whether to chart only the largest groups, which would otherwise be too thin to see."""
    by, dimension, count = question["by"], ranking["by"][-1], ranking["row_count"]
    leaders = [] if dimension in NAMESPACED else [row[dimension] for row in ranking["rows"]]
    crowded = count > _CROWD and by in _NAMED and "subtree" not in question
    largest = {by: leaders[:NAMED_SERIES]} if crowded else {}
    question = {**question, "limit": MAX_PAGE, "sampled": False}
    steps = await page_request.usage(question | largest)
    if crowded and page_request["chart"] == "all":
        # The others share one colour, so each step's total says enough about them.
        pinned = question.get("page") or same_watermark(steps)
        totals = await page_request.usage(question, grouped=False, page=pinned)
        steps = with_others(steps, totals)
    chart = await in_thread(
        lambda: Chart(steps, steps["by"][0], question["step"], measure, leaders)
    )
    return {"steps": steps, "chart": chart, "crowd": count if crowded else None}


def lead_measure(usage: Document, wanted: str) -> str:
    """The measure to sort and chart by: the user's choice, or cost, or the main resource."""
    total = usage["total"]
    offered = [*([COST] if total["cost"] else []), *by_interest(total["usage"])]
    return wanted if wanted in offered else next(iter(offered), COST)


async def ranked(page_request: PageRequest, question: Document, count: int = _ROWS) -> Document:
    """Fetch the usage result with only its largest rows."""
    question = {"sampled": False, **question}
    return await page_request.usage(question, sort=page_request["show"] or COST, limit=count)


def _closer(page_request: PageRequest, by: str, row: Document, dimension: str) -> str | None:
    """The URL that breaks one row down by the next dimension."""
    if by == "pod" or not (value := row[dimension]):
        return None
    below = _BELOW.get(by, "queue" if page_request["tenant"] else "tenant")
    if by.startswith(_LABELS):
        kind, _, key = by.partition(":")
        others = [
            each for each in page_request.params.getlist(kind) if not each.startswith(f"{key}=")
        ]
        return page_request.here({kind: [*others, f"{key}={value}"]}, by=below)
    place = {"namespace": row["namespace"]} if by in NAMESPACED else {}
    return page_request.here({**place, by.replace("_", "-"): value}, by=below)


@cache
def _zones() -> list[str]:
    return sorted(available_timezones())
