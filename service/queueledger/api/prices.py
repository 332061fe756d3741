"""The prices in force in a month. A tenant sees only the rates that can apply to it."""

import time
from collections.abc import Callable, Iterator, Mapping
from itertools import groupby, pairwise
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Query

from queueledger.api.backend import WithBackend, WithCaller
from queueledger.api.usage_models import Decimal, Span, UsageModel
from queueledger.api.usage_parameters import Name
from queueledger.billing.pricing import load_prices
from queueledger.domain.accounting.holdings import Basis, TenantScope
from queueledger.domain.instants import Instant, instant_text, zone_named
from queueledger.domain.periods import window
from queueledger.domain.pricing.queue_paths import namespace_of
from queueledger.domain.pricing.rate_cards import Card, Prices, PricingError, Selector
from queueledger.domain.pricing.sharing_policy import SharingPolicy
from queueledger.store.account_queries import accounts_of
from queueledger.store.database import Connection
from queueledger.store.queue_parents import load_trees
from queueledger.store.usage_queries import UsageQuery

router = APIRouter(tags=["statements"])

_TERMS = ("per_hour", "unit", "lacks_unit")


class PriceOptions(UsageModel):
    month: Name | None = None
    """Such as 2026-03. Default: this month."""


class ListedRate(UsageModel):
    """An empty tenant, queue or node class matches any."""

    resource: str
    basis: Basis
    tenant: str
    queue: str
    subtree: bool
    node_class: str
    per_hour: Decimal
    unit: str
    lacks_unit: bool
    """It is for bytes but does not say how many, so it prices nothing."""


class SharedCost(UsageModel):
    cost: Literal["idle", "unavailable", "system", "fixed"]
    name: str | None = None
    per_month: Decimal | None = None
    """Of a fixed amount."""
    by: str
    resource: str


class PricePeriod(Span):
    """A part of the month in which one RateCard applies to a cluster, or none does."""

    cluster: str
    card: str | None = None
    currency: str | None = None
    rates: list[ListedRate] = []
    shared: list[SharedCost] = []
    problem: str | None = None
    """Why the cards give no price."""


class PriceList(Span):
    rows: list[PricePeriod]
    cluster_wide: bool
    """Whether the caller sees every cluster and rate."""


@router.get("/prices", response_model=PriceList)
async def prices(
    backend: WithBackend, caller: WithCaller, options: Annotated[PriceOptions, Query()]
) -> dict[str, Any]:
    """The RateCards that apply in a month, by cluster and time, as the ledger knows them today."""
    zone = zone_named(backend.settings.timezone)
    start, end = window(None, None, options.month, zone, int(time.time()))
    visible = await backend.access.visible(caller)
    async with backend.database.snapshot() as ledger:
        found = await load_prices(ledger)
        may_see = await _rate_filter(ledger, visible)
    rows = []
    for cluster in sorted(found.cards) if visible is None else [backend.settings.cluster_name]:
        for first, last, card in _periods(found.of(cluster), cluster, start, end):
            row: dict[str, Any] = {"cluster": cluster, **_span(first, last)}
            if isinstance(card, Card):
                rates = [
                    key._asdict() | {name: getattr(rate, name) for name in _TERMS}
                    for key, rate in card.rates.items()
                    if may_see(key)
                ]
                row |= {"card": card.name, "currency": card.currency, "rates": rates}
                row["shared"] = list(_shared_costs(card.sharing))
            elif card:
                # The cause may name other tenants' queues.
                hidden = "the RateCards conflict; tell an administrator"
                row["problem"] = card if visible is None else hidden
            rows.append(row)
    return {**_span(start, end), "rows": rows, "cluster_wide": visible is None}


def _shared_costs(sharing: SharingPolicy) -> Iterator[dict[str, object]]:
    """Without the system namespaces, which a tenant may not know of."""
    for cost in ("idle", "unavailable", "system"):
        if method := getattr(sharing, cost):
            yield {"cost": cost, "by": method.by, "resource": method.resource}
    for fixed in sharing.fixed:
        yield {"cost": "fixed", **msgspec.structs.asdict(fixed)}


def _span(start: Instant, end: Instant) -> dict[str, str]:
    return {"from": instant_text(start), "to": instant_text(end)}


def _periods(
    found: Prices, cluster: str, start: Instant, end: Instant
) -> Iterator[tuple[Instant, Instant, Card | str | None]]:
    """Each with its card, or why the cards give no price."""

    def card_in(span: tuple[Instant, Instant]) -> Card | str | None:
        try:
            return found.card_at(cluster, span[0])
        except PricingError as error:
            return str(error)

    for card, group in groupby(pairwise(sorted({start, end, *found.changes(start, end)})), card_in):
        spans = list(group)
        yield spans[0][0], spans[-1][1], card


async def _rate_filter(
    ledger: Connection, visible: Mapping[str, TenantScope] | None
) -> Callable[[Selector], bool]:
    """A tenant may know of its own queues, those that it has used, and their ancestors."""
    if visible is None:
        return lambda _: True
    used = await accounts_of(ledger, UsageQuery([], scopes=list(visible.values())))
    trees = await load_trees(ledger, visible)
    # A PodGroup can name another namespace's queue, which tells its tenant nothing.
    own = [each for each in used if namespace_of(each.queue) in ("", *visible)]
    queues = {"", *(queue for each in own for queue in trees.path(each.cluster, each.queue))}
    tenants = {"", *(scope.tenant for scope in visible.values())}
    return lambda key: (
        key.tenant in tenants and (key.queue in queues or namespace_of(key.queue) in visible)
    )
