"""The Capacity page: what stood idle, what was really used or lost, and who is over their share.

Only the Nodes' figures are quick on any ledger. Each other part is a page of its own, which the
Capacity page loads after itself.
"""

import time
from collections.abc import Awaitable, Callable
from decimal import Decimal
from functools import partial
from http import HTTPStatus

from fastapi import APIRouter, Response

from queueledger.console.charts import PartsChart
from queueledger.console.request_context import (
    ApiRefusedError,
    Document,
    PageRequest,
    WithPageRequest,
)
from queueledger.console.usage_question import running_through, same_watermark
from queueledger.domain.accounting.end_reasons import EVICTIONS
from queueledger.domain.activity.split import Split
from queueledger.domain.capacity_table import FIGURES, figure_hours
from queueledger.domain.periods import month_after, month_of
from queueledger.domain.pricing.budgets import COST
from queueledger.domain.units import Units, by_interest, units_of

router = APIRouter(prefix="/capacity")

_JOBS = 10
_EXTREMES = 10
"""A long list of queues is cut to this many at each end."""


@router.get("")
async def capacity(page: WithPageRequest) -> Response:
    months = _open(page, "capacity.html")
    question = {"month": months["month"]}
    try:
        classes, not_priced = await _priced(
            partial(page.get, "capacity", question, by="node-class")
        )
    except ApiRefusedError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        return await page.show(**months, capacity=None)
    resources = by_interest(classes["total"]["capacity"])
    resource, chart = _chosen(page, resources), None
    if resource:
        question |= _charted(page, classes)
        days = await page.get("capacity", question, resource=resource, cost=False)
        since = min(days["capacity_since"].values(), default=None)
        chart = PartsChart(days, partial(_capacity_parts, resource, units_of(classes)), since)
    return await page.show(
        **months,
        capacity=classes,
        not_priced=not_priced,
        resources=resources,
        resource=resource,
        chart=chart,
        hours_in=partial(_capacity_hours, units_of(classes)),
    )


@router.get("/use")
async def use(page: WithPageRequest) -> Response:
    months = _open(page, "capacity_use.html")
    question = {"month": months["month"], "by": "node-class", "cost": False}
    classes = await page.usage(question)
    resources = by_interest(classes["total"].get("sampled", {}).get("unknown", {}))
    resource, chart = _chosen(page, resources), None
    if resource:
        days = _by_day(await page.usage(question | _charted(page, classes)), resource)
        chart = PartsChart(days, partial(_sampled_parts, resource, units_of(classes)), None)
    return await page.show(
        **months, usage=classes, resources=resources, resource=resource, chart=chart
    )


@router.get("/waste")
async def waste(page: WithPageRequest) -> Response:
    months = _open(page, "capacity_waste.html")
    question = {"month": months["month"], "top": _JOBS}
    return await page.show(**months, **await _unless_refused(page, "usage/waste", question))


@router.get("/lost")
async def lost(page: WithPageRequest) -> Response:
    months = _open(page, "capacity_lost.html")
    question = {"month": months["month"], "sampled": False}
    allocated = (await page.usage(question, by="cluster", cost=False))["total"]["usage"]
    # An index has these pods. The other reasons would take a read of the whole month's.
    question |= {"by": "end-reason", "end-reason": list(EVICTIONS), "sort": COST}
    usage, not_priced = await _priced(partial(page.usage, question))
    resource = _chosen(page, by_interest(allocated))
    return await page.show(
        **months,
        usage=usage,
        not_priced=not_priced,
        resource=resource,
        lost_reasons=EVICTIONS,
        lost=Decimal(usage["total"]["usage"].get(resource, 0)),
        allocated=allocated,
        through=running_through(usage),
    )


@router.get("/shares")
async def shares(page: WithPageRequest) -> Response:
    months = _open(page, "capacity_shares.html")
    found = await _unless_refused(page, "shares", {})
    rows = found["answer"]["rows"] if found["answer"] else []
    return await page.show(**months, **found, rows=by_standing(rows, every=page["queues"] == "all"))


def by_standing(queues: list[Document], *, every: bool) -> list[Document]:
    """The furthest over its share first, and those without a standing last."""
    ranked = sorted((row for row in queues if row["standing"]), key=lambda row: -row["ratio"])
    others = [row for row in queues if not row["standing"]]
    if not every:
        del ranked[_EXTREMES:-_EXTREMES]
        del others[2 * _EXTREMES - len(ranked) :]
    return ranked + others


def _open(page: PageRequest, template: str) -> Document:
    """Choose the template, and give the month with its neighbours."""
    page.template = template
    current = month_of(int(time.time()), page.zone)
    month = page["month"] or current
    return {
        "month": month,
        "is_current": month == current,
        "earlier": month_after(month, page.zone, -1),
        "later": month_after(month, page.zone) if month < current else None,
    }


def _chosen(page: PageRequest, resources: list[str]) -> str | None:
    return page["resource"] if page["resource"] in resources else next(iter(resources), None)


def _charted(page: PageRequest, table: Document) -> Document:
    """The question for a chart that stops where `table` does."""
    return {"step": "day", "node-class": page["node-class"], "page": same_watermark(table)}


async def _priced(ask: Callable[..., Awaitable[Document]]) -> tuple[Document, str]:
    """The answer, and why it has no cost if the RateCards conflict."""
    try:
        return await ask(), ""
    except ApiRefusedError as error:
        if error.status != HTTPStatus.BAD_REQUEST:
            raise
        cause = str(error).partition(". Use --no-cost")[0]
        return await ask(cost=False), cause


async def _unless_refused(page: PageRequest, path: str, question: Document) -> Document:
    """It is no error that GPU activity is not recorded, or that a reader may not see queues."""
    try:
        return {"answer": await page.get(path, question), "refusal": ""}
    except ApiRefusedError as error:
        if error.status not in (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN):
            raise
        return {"answer": None, "refusal": str(error)}


def _capacity_hours(units: Units, row: Document, resource: str) -> dict[str, Decimal]:
    return dict(zip(FIGURES, map(Decimal, figure_hours(row, resource, units)), strict=True))


def _capacity_parts(resource: str, units: Units, row: Document) -> list[Decimal]:
    """What was allocated beyond the capacity is drawn on top of it."""
    hours = _capacity_hours(units, row, resource)
    beyond = hours["overcommitted"]
    return [hours["allocated"] - beyond, hours["idle"], hours["unavailable"], beyond]


def _sampled_parts(resource: str, units: Units, row: Document) -> list[Decimal]:
    parts = (row["sampled"][part].get(resource, "0") for part in Split._fields)
    return [Decimal(units.hours_of(resource, amount)) for amount in parts]


def _by_day(usage: Document, resource: str) -> Document:
    """Sum each day's node classes. A part stays absent if none of them has it."""
    days: dict[str, Document] = {}
    for row in usage["rows"]:
        empty = {"from": row["from"], "usage": {}, "sampled": {part: {} for part in Split._fields}}
        day = days.setdefault(row["from"], empty)
        pairs = ((day["sampled"][part], row["sampled"][part]) for part in Split._fields)
        for sums, amounts in ((day["usage"], row["usage"]), *pairs):
            if resource in amounts:
                sums[resource] = str(Decimal(sums.get(resource, 0)) + Decimal(amounts[resource]))
    return {**usage, "rows": list(days.values())}
