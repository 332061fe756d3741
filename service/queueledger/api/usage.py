"""Usage and cost: totals, the intervals behind them, and waiting times."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import batched
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from pydantic import Field

from queueledger.api.backend import WithBackend, WithCaller, WithExitStack
from queueledger.api.gpu_activity import SampledFields
from queueledger.api.usage_models import IntervalPage, PodPage, UsagePage, WaitPage
from queueledger.api.usage_parameters import (
    NAMESPACED,
    Name,
    Names,
    QueryContext,
    UsageParameters,
    dimensions,
    query_context,
)
from queueledger.billing.charge_spool import ChargeSpool, CostedCharge
from queueledger.billing.intervals import interval_charges
from queueledger.billing.pricing import Rater, load_prices
from queueledger.billing.spool import Spool
from queueledger.billing.usage_report import Place, Tally, UsageReport
from queueledger.domain.accounting.holdings import Basis
from queueledger.domain.accounting.pod_runs import run_of
from queueledger.domain.errors import InputError
from queueledger.domain.instants import instant_text
from queueledger.domain.periods import Step
from queueledger.domain.pricing.budgets import COST
from queueledger.domain.pricing.money import minor_text
from queueledger.domain.pricing.rate_cards import Prices
from queueledger.domain.quantities import decimal_text, decimal_texts
from queueledger.domain.units import Units, is_resource
from queueledger.domain.usage_table import intervals_sheet, pods_sheet, usage_sheet, waits_sheet
from queueledger.store import interval_queries, job_waits
from queueledger.store.pod_queries import POD_PLACE, pods_within
from queueledger.store.result_size import BATCH_ROWS
from queueledger.store.units import load_units

router = APIRouter(prefix="/usage", tags=["usage"])

_TENANT, _ORIGIN = map(interval_queries.PLACE.index, ("tenant", "origin"))
_time = lru_cache(4096)(instant_text)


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
    user, end-reason, label:<key> and pod-label:<key>."""
    step: Step | None = None
    """A row for each local hour, day, week or month."""


class CostedGrouping(Costed, Grouping):
    sort: Name | None = None
    """`cost` or a resource: the largest first. Default: by name."""
    round_rows: Annotated[bool, Field(alias="round-rows")] = False
    """Round each row alone, as the console does. Otherwise the rows add up to the total."""
    sampled: bool = True
    """False leaves out GPU activity, which is quicker."""
    grouped: bool = True
    """False ignores `by`, so that each step has one row, which is its total."""


@router.get("", response_model=UsagePage)
async def usage(
    backend: WithBackend,
    caller: WithCaller,
    stack: WithExitStack,
    wanted: Annotated[CostedGrouping, Query()],
) -> Response:
    """Usage and cost in a window, within the namespaces that the caller may see."""
    by = dimensions(wanted.by) if wanted.grouped else []
    if (sort := wanted.sort) and not (sort == COST or is_resource(sort)):
        raise InputError(f"sort: {sort!r} is not cost or a resource, such as cpu or nvidia.com/gpu")
    async with query_context(backend, caller, wanted, wanted.basis, by, wanted.step) as context:
        trees = context.trees if "queue" in by else None
        prices = await wanted.prices(context)
        report = UsageReport(stack.enter_context(Spool()), context.query, trees, wanted.round_rows)
        if sort and wanted.round_rows and by and by[-1] in NAMESPACED:
            count = context.page.stop
            await report.load_largest(context.ledger, context.through, prices, sort, count)
        else:
            await report.load(context.ledger, context.through, prices)
        sampled = SampledFields()
        if wanted.sampled:
            await sampled.load(backend, context, trees)
    currency = report.currency

    def show(row: tuple[Place, Tally]) -> dict[str, Any]:
        (period, names), tally = row
        shown: dict[str, Any] = _group(context, wanted, period, names)
        shown |= _figures(tally, currency)
        shown |= sampled.row(period, names, tally.usage)
        return shown

    return context.answer(
        {"basis": wanted.basis, "by": by, "currency": currency},
        report.ranked(sort) if sort else report.rows(),
        show,
        usage_sheet,
        lambda: {
            **_totals(report.total, currency, prices.units, **sampled.total(report.total.usage)),
            "rounding": _money(report.rounding, currency),
        },
        report.row_count,
        is_short=report.is_short,
    )


@router.get("/intervals", response_model=IntervalPage)
async def intervals(
    backend: WithBackend,
    caller: WithCaller,
    stack: WithExitStack,
    wanted: Annotated[Costed, Query()],
) -> Response:
    """What a total is made of: each holder's resources, from when to when, and at what rate."""
    charges, total = stack.enter_context(ChargeSpool()), Tally()
    async with query_context(backend, caller, wanted, wanted.basis) as context:
        rater = Rater(await wanted.prices(context))
        async for held in interval_queries.held(context.ledger, context.query):
            # Each change of a RateCard splits every holding, so this can be many times longer.
            split = interval_charges(held, wanted.basis, rater)
            for batch in batched(split, BATCH_ROWS, strict=False):
                await charges.add(batch)
        currency = charges.currency = rater.currency()

    def lines() -> Iterator[CostedCharge]:
        for line in charges.costed(_TENANT):
            key, _, _, _, resource, amount, _, cost = line
            used = {resource: amount}
            total.add(used, used if cost is None else {}, key[_ORIGIN])
            total.charge(cost)
            yield line

    return context.answer(
        {"basis": wanted.basis, "currency": currency},
        lines(),
        lambda line: _interval(line, currency),
        intervals_sheet,
        lambda: _totals(total, currency, rater.prices.units),
    )


@router.get("/pods", response_model=PodPage)
async def pods(
    backend: WithBackend,
    caller: WithCaller,
    stack: WithExitStack,
    wanted: Annotated[UsageParameters, Query()],
) -> Response:
    """The pods that ran in a window, each with its whole run and how that ended."""
    rows: Spool[dict[str, Any]] = stack.enter_context(Spool())
    async with query_context(backend, caller, wanted, Basis.ALLOCATED) as context:
        async for batch in pods_within(context.ledger, context.query):
            rows.extend(
                dict(zip(POD_PLACE, place, strict=True)) | vars(run)
                for place, record in batch
                if (run := run_of(record, context.through))
            )
    return context.answer({}, rows, dict, pods_sheet)


@router.get("/waits", response_model=WaitPage)
async def waits(
    backend: WithBackend,
    caller: WithCaller,
    stack: WithExitStack,
    wanted: Annotated[Grouping, Query()],
) -> Response:
    """How long the jobs that began in a window had waited for their first pod to be bound."""
    by = dimensions(wanted.by)
    if wanted.subtree and "queue" in by:
        raise InputError("waiting times have no subtree totals; filter by the subtree's top queue")
    rows: Spool[tuple[Any, ...]] = stack.enter_context(Spool())
    async with query_context(backend, caller, wanted, Basis.ALLOCATED, by, wanted.step) as context:
        async for batch in job_waits.waits(context.ledger, context.query):
            rows.extend(map(tuple, batch))

    def show(row: tuple[Any, ...]) -> dict[str, Any]:
        figures = zip(job_waits.Waits._fields[2:], row[2:], strict=True)
        return _group(context, wanted, *row[:2]) | dict(figures)

    return context.answer({"by": by}, rows, show, waits_sheet)


def _group(
    context: QueryContext, wanted: Grouping, period: int, key: tuple[str, ...]
) -> dict[str, str]:
    names = dict(zip(context.query.by, key, strict=True))
    if wanted.step is None:
        return names
    start, end = context.query.boundaries[period : period + 2]
    return {"from": _time(start), "to": _time(end), **names}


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


def _totals(total: Tally, currency: str | None, units: Units, **more: object) -> dict[str, Any]:
    figures = _figures(total, currency) | more
    return {"total": figures, "byte_resources": units.bytes_among(total.usage)}


def _interval(line: CostedCharge, currency: str | None) -> dict[str, Any]:
    key, _, start, end, resource, amount, rate, cost = line
    return {
        "from": _time(start),
        "to": _time(end),
        **dict(zip(interval_queries.PLACE, key, strict=True)),
        "resource": resource,
        "held": decimal_text(amount // (end - start)),
        "usage": decimal_text(amount),
        "rate": rate and {"card": rate.card, "per_hour": rate.per_hour, "unit": rate.unit},
        "cost": _money(cost, currency),
    }
