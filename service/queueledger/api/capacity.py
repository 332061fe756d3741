"""The cluster's capacity, and how much of it was allocated, idle or unavailable."""

from fractions import Fraction
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from pydantic import Field

from queueledger.api.backend import WithBackend, WithCaller
from queueledger.api.usage_models import Amounts, Decimal, Page, Time, UsageModel
from queueledger.api.usage_parameters import Names, UsageParameters, WindowParameters, query_context
from queueledger.billing.capacity_report import CapacityTally, capacity_report
from queueledger.billing.pricing import load_prices
from queueledger.domain.accounting.holdings import Basis
from queueledger.domain.capacity_table import FIGURES, capacity_sheet
from queueledger.domain.errors import InputError
from queueledger.domain.instants import instant_text
from queueledger.domain.periods import Step
from queueledger.domain.pricing.money import money_text
from queueledger.domain.pricing.rate_cards import Prices
from queueledger.domain.quantities import decimal_text, decimal_texts
from queueledger.domain.units import is_resource
from queueledger.kube.resources import NAMESPACE_USAGES
from queueledger.store.capacity_queries import capacity_since
from queueledger.store.completeness import gap_fields, gaps_within
from queueledger.store.units import load_units

router = APIRouter(tags=["capacity"])

_DIMENSIONS = {"cluster": "cluster", "node-class": "node_class", "node_class": "node_class"}


class CapacityParameters(WindowParameters):
    by: Names = []
    """cluster, node-class or both. Default: one row for everything."""
    step: Step | None = None
    """A row for each local hour, day, week or month."""
    resource: Names = []
    """Only these resources."""
    cost: bool = True
    """False leaves idle time unpriced, which works even while the RateCards conflict."""


class CapacityFigures(UsageModel):
    """By resource, in base units x seconds.

    capacity + overcommitted = allocated + idle + unavailable
    """

    capacity: Amounts
    allocated: Amounts
    """Held by pods. Imported usage is left out."""
    idle: Amounts
    """Free on Nodes that took pods."""
    unavailable: Amounts
    """Free on Nodes that were cordoned or not ready."""
    overcommitted: Amounts
    """Held beyond what the pods' Nodes had."""
    idle_cost: Decimal | None
    """Of the idle time that has a rate. Null if none has."""
    idle_costs: Amounts
    """The same by resource, each rounded alone."""
    unpriced: Amounts
    """The idle time that has no rate."""


class CapacityRow(CapacityFigures):
    """Has the dimensions asked for; and its times, given a step."""

    start: Time | None = Field(None, alias="from")
    to: Time | None = None
    cluster: str | None = None
    node_class: str | None = None


class CapacityPage(Page):
    by: list[str]
    currency: str | None
    capacity_since: dict[str, Time]
    """By cluster. Earlier time is in no figure, nor is a cluster that is left out."""
    rows: list[CapacityRow]
    total: CapacityFigures
    byte_resources: list[str]
    """The resources in `total` that are counted in bytes."""


@router.get("/capacity", response_model=CapacityPage)
async def capacity(
    backend: WithBackend, caller: WithCaller, wanted: Annotated[CapacityParameters, Query()]
) -> Response:
    """Capacity in a window, for a caller who may read usage cluster-wide."""
    await backend.access.require(caller, "get", NAMESPACE_USAGES.plural)
    by = _dimensions(wanted.by)
    if bad := next((name for name in wanted.resource if not is_resource(name)), None):
        raise InputError(f"resource: {bad!r} is not a resource, such as cpu or nvidia.com/gpu")
    filters = wanted.model_dump(include={"cluster", "node_class", "resource"})
    window = wanted.model_dump(by_alias=True, include=set(WindowParameters.model_fields))
    selection = UsageParameters.model_validate(window)
    async with query_context(
        backend, caller, selection, Basis.ALLOCATED, (), wanted.step
    ) as context:
        ledger, cuts = context.ledger, context.query.boundaries
        units = await load_units(ledger)
        prices = await load_prices(ledger, units) if wanted.cost else Prices({}, units)
        report = await capacity_report(ledger, cuts, context.through, prices, by, filters)
        since = await capacity_since(ledger, wanted.cluster)
        if cuts:
            start = max(cuts[0], min(since.values(), default=0))
            found = await gaps_within(
                ledger, start, cuts[-1], wanted.cluster, [Basis.ALLOCATED], with_capacity=True
            )
            context.head.update(gap_fields(found))

    def show(row: tuple[int, tuple[str, ...], CapacityTally]) -> dict[str, Any]:
        period, key, tally = row
        times = {"from": instant_text(cuts[period]), "to": instant_text(cuts[period + 1])}
        names = dict(zip(by, key, strict=True))
        return (times if wanted.step else {}) | names | _figures(tally, report.currency)

    fields = {
        "by": by,
        "currency": report.currency,
        "capacity_since": {cluster: instant_text(at) for cluster, at in since.items()},
    }
    totals = {
        "total": _figures(report.total, report.currency),
        "byte_resources": units.bytes_among(report.total.amounts["capacity"]),
    }
    return context.answer(fields, report.rows, show, capacity_sheet, lambda: totals)


def _dimensions(by: list[str]) -> list[str]:
    names = [part.strip() for each in by for part in each.split(",")]
    for name in names:
        if name not in _DIMENSIONS:
            raise InputError(f"by: {name!r} is not cluster or node-class")
    return list(dict.fromkeys(map(_DIMENSIONS.__getitem__, names)))


def _figures(tally: CapacityTally, currency: str | None) -> dict[str, Any]:
    costs, currency = tally.idle_costs, currency or ""
    return {
        **{
            name: {key: _signed(amount) for key, amount in sorted(tally.amounts[name].items())}
            for name in FIGURES
        },
        "idle_cost": money_text(sum(costs.values(), Fraction()), currency) if costs else None,
        "idle_costs": {name: money_text(costs[name], currency) for name in sorted(costs)},
        "unpriced": decimal_texts(tally.unpriced),
    }


def _signed(amount: int) -> str:
    return "-" * (amount < 0) + decimal_text(abs(amount))
