"""Usage and cost: totals, the intervals behind them, and waiting times."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response

from queueledger.api.backend import WithBackend, WithCaller
from queueledger.api.usage_models import IntervalPage, UsagePage, WaitPage
from queueledger.api.usage_parameters import (
    Name,
    Names,
    QueryContext,
    UsageParameters,
    dimensions,
    query_context,
)
from queueledger.billing.intervals import interval_charges
from queueledger.billing.pricing import Charge, load_prices
from queueledger.billing.usage_report import Tally, UsageReport, report
from queueledger.domain.accounting.holdings import Basis
from queueledger.domain.errors import InputError
from queueledger.domain.instants import instant_text
from queueledger.domain.periods import Step
from queueledger.domain.pricing.budgets import COST
from queueledger.domain.pricing.money import minor_text
from queueledger.domain.pricing.rate_cards import Prices
from queueledger.domain.quantities import decimal_text, decimal_texts
from queueledger.domain.units import Units, is_resource
from queueledger.store import interval_queries
from queueledger.store.units import load_units

router = APIRouter(prefix="/usage", tags=["usage"])


class Costed(UsageParameters):
    basis: Basis = Basis.ALLOCATED
    cost: bool = True
    """False leaves all usage unpriced, which works even while the RateCards conflict."""

    async def prices(self, context: QueryContext) -> Prices:
        units = await load_units(context.ledger)
        return await load_prices(context.ledger, units) if self.cost else Prices({}, units)


class Grouping(UsageParameters):
    by: Names = ["tenant"]
    """One or several of cluster, tenant, namespace, queue, workload, job, pod, node-class,
    label:<key> and pod-label:<key>."""
    step: Step | None = None
    """A row for each local hour, day, week or month."""


class CostedGrouping(Costed, Grouping):
    sort: Name | None = None
    """`cost` or a resource: the largest first. Default: by name."""


@router.get("", response_model=UsagePage)
async def usage(
    backend: WithBackend, caller: WithCaller, wanted: Annotated[CostedGrouping, Query()]
) -> Response:
    """Usage and cost in a window, within the namespaces that the caller may see."""
    by = dimensions(wanted.by)
    if (sort := wanted.sort) and not (sort == COST or is_resource(sort)):
        raise InputError(f"sort: {sort!r} is not cost or a resource, such as cpu or nvidia.com/gpu")
    async with query_context(backend, caller, wanted, wanted.basis, by, wanted.step) as context:
        trees = context.trees if "queue" in by else None
        prices = await wanted.prices(context)
        found = await report(context.ledger, context.query, context.through, prices, trees)
    return await asyncio.to_thread(_usage_page, context, wanted, found, prices.units)


def _usage_page(
    context: QueryContext, wanted: CostedGrouping, found: UsageReport, units: Units
) -> Response:
    if wanted.sort:
        found = found.ranked(wanted.sort)
    rows = [
        {**_group(context, wanted, period, key), **_figures(tally, found.currency)}
        for (period, key), tally in found.rows[context.page]
    ]
    return context.answer(
        len(found.rows),
        basis=wanted.basis,
        by=context.query.by,
        currency=found.currency,
        rows=rows,
        total=_figures(found.total, found.currency),
        byte_resources=units.bytes_among(found.total.usage),
    )


@router.get("/intervals", response_model=IntervalPage)
async def intervals(
    backend: WithBackend, caller: WithCaller, wanted: Annotated[Costed, Query()]
) -> Response:
    """What a total is made of: each holder's resources, from when to when, and at what rate."""
    async with query_context(backend, caller, wanted, wanted.basis) as context:
        held = await interval_queries.held(context.ledger, context.query)
        prices = await wanted.prices(context)
        return await asyncio.to_thread(_interval_page, context, wanted.basis, held, prices)


def _interval_page(
    context: QueryContext, basis: Basis, held: list[interval_queries.Held], prices: Prices
) -> Response:
    found = interval_charges(held, basis, prices)
    tenant, origin = map(interval_queries.PLACE.index, ("tenant", "origin"))
    shares = found.rounded(item.key[tenant] for item in found.items)
    lines = [(i, cost if i.rate else None) for i, cost in zip(found.items, shares, strict=True)]
    total = Tally()
    for item, cost in lines:
        total.add(item.resource, item.amount, item.key[origin], cost)
    return context.answer(
        len(lines),
        basis=basis,
        currency=found.currency,
        rows=[_interval(item, _money(cost, found.currency)) for item, cost in lines[context.page]],
        total=_figures(total, found.currency),
        byte_resources=prices.units.bytes_among(total.usage),
    )


@router.get("/waits", response_model=WaitPage)
async def waits(
    backend: WithBackend, caller: WithCaller, wanted: Annotated[Grouping, Query()]
) -> Response:
    """How long the jobs that began in a window had waited for their first pod to be bound."""
    by = dimensions(wanted.by)
    if wanted.subtree and "queue" in by:
        raise InputError("waiting times have no subtree totals; filter by the subtree's top queue")
    async with query_context(backend, caller, wanted, Basis.ALLOCATED, by, wanted.step) as context:
        found = await interval_queries.waits(context.ledger, context.query)
    rows = [
        {
            **_group(context, wanted, row.period, row.key),
            **dict(zip(row._fields[2:], row[2:], strict=True)),
        }
        for row in found[context.page]
    ]
    return context.answer(len(found), by=by, rows=rows)


def _group(
    context: QueryContext, wanted: Grouping, period: int, key: tuple[str, ...]
) -> dict[str, str]:
    names = dict(zip(context.query.by, key, strict=True))
    if wanted.step is None:
        return names
    start, end = context.query.boundaries[period : period + 2]
    return {"from": instant_text(start), "to": instant_text(end), **names}


def _money(minor: int | None, currency: str | None) -> str | None:
    return None if minor is None or currency is None else minor_text(minor, currency)


def _figures(tally: Tally, currency: str | None) -> dict[str, Any]:
    return {
        "usage": decimal_texts(tally.usage),
        "cost": _money(tally.cost, currency),
        "unpriced": decimal_texts(tally.unpriced),
        "estimated": decimal_texts(tally.estimated),
        "imported": decimal_texts(tally.imported),
    }


def _interval(item: Charge, cost: str | None) -> dict[str, Any]:
    rate = item.rate
    return {
        "from": instant_text(item.start),
        "to": instant_text(item.end),
        **dict(zip(interval_queries.PLACE, item.key, strict=True)),
        "resource": item.resource,
        "held": decimal_text(item.amount // (item.end - item.start)),
        "usage": decimal_text(item.amount),
        "rate": rate and {"card": rate.card, "per_hour": rate.per_hour, "unit": rate.unit},
        "cost": cost,
    }
