"""What Budgets have spent and will spend, from the ledger.

The forecast extrapolates no trend. It is the spend at the period's end if everything that is
allocated now remains allocated, at the prices that will apply.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

from queueledger.billing.pricing import Spend, load_prices, priced
from queueledger.domain.accounting.facts import NamespaceQueueFact
from queueledger.domain.accounting.holdings import Basis, TenantScope
from queueledger.domain.instants import Instant
from queueledger.domain.pricing.budgets import COST, Budget, BudgetAmounts, BudgetState, Window
from queueledger.domain.pricing.rate_cards import Prices, PricingError
from queueledger.store.database import Connection
from queueledger.store.queue_parent_history import Ancestry, Periods
from queueledger.store.record_queries import records_of
from queueledger.store.usage_queries import UsageQuery

_BY = ("tenant", "namespace_uid", "queue", "basis")
_PROBES = 16
MAX_MOVES = 100
"""Moves into or out of one subtree that are followed in a window, since each costs a query.
Queues that moved in further ways count for the whole window."""
_MAX_UNPRICED = 20
"""Tenants can invent resources, and a status that is too large would never be written."""


class _Part(NamedTuple):
    key: tuple[str, ...]
    """The values of the query's `by`, which ends with the basis."""
    start: Instant
    spend: Spend


class _SpendSource(NamedTuple):
    """Usage that counts toward a Budget at these times."""

    query: UsageQuery
    periods: Periods

    async def parts(
        self, connection: Connection, cuts: Sequence[Instant], now: Instant, prices: Prices
    ) -> tuple[list[_Part], str | None]:
        """From the first cut to the last, split at each; and the currency."""
        edges = [edge for period in self.periods for edge in period]
        cuts = sorted({*cuts, *(edge for edge in edges if cuts[0] < edge < cuts[-1])})
        found = await priced(connection, replace(self.query, boundaries=cuts), now, prices)
        return [
            _Part(key, start, spend)
            for key, spends in found.spends.items()
            for start, spend in zip(cuts, spends, strict=False)
            if spend.usage and bisect_right(edges, start) % 2
        ], found.currency


@dataclass(frozen=True)
class Assessment:
    budget: Budget
    window: Window
    through: Instant
    spent: BudgetAmounts
    forecast: BudgetAmounts
    state: BudgetState
    currency: str | None
    unpriced: list[str]
    """The first of the resources that a limit in money has had to leave out."""
    namespaces: dict[str, TenantScope]
    """For a queue: its own namespace, or those whose present tenants have used it."""
    sources: Sequence[_SpendSource]
    prices: Prices

    async def reached(self, connection: Connection, percent: int) -> Instant | None:
        """The second at which so much was used or, by the forecast, will be."""
        if self.budget.percent(self.forecast) < percent:
            return None
        is_past = self.budget.percent(self.spent) >= percent
        low, high = self.window.start, self.through if is_past else self.window.end
        while high - low > 1:
            probes = sorted({low + (high - low) * n // _PROBES for n in range(_PROBES + 1)})
            cuts, parts = sorted({self.window.start, *probes}), []
            for source in self.sources:
                parts += (await source.parts(connection, cuts, self.through, self.prices))[0]
            for before, at in pairwise(cuts):
                if at == high or self.budget.percent(_amounts(parts, at)) >= percent:
                    low, high = max(low, before), at
                    break
        return high


@dataclass
class _WindowSpend:
    """All spend in a window, since one query for all Budgets costs far less than one each."""

    cuts: list[Instant]
    prices: Prices
    currency: str | None = None
    problem: PricingError | None = None
    by_tenant: dict[str, list[_Part]] = field(default_factory=lambda: defaultdict(list))
    by_queue: dict[str, list[_Part]] = field(default_factory=lambda: defaultdict(list))
    below: dict[str, dict[Periods, list[str]]] = field(default_factory=lambda: defaultdict(dict))
    """For each queue, its descendants that have usage, grouped by when they were below it."""


class Assessor:
    """Assesses any number of Budgets in one snapshot, as of the watermark `through`."""

    def __init__(
        self,
        connection: Connection,
        cluster: str,
        through: Instant,
        budgets: Collection[Budget],
        scopes: Mapping[str, TenantScope],
        ancestry: Ancestry,
    ) -> None:
        """If a Budget names a queue, `ancestry` must have followed this snapshot."""
        self._connection = connection
        self._through = through
        self._cluster = cluster
        self._scopes = scopes
        self._ancestry = ancestry
        self._names = {(t.namespace_uid, t.tenant): name for name, t in scopes.items()}
        self._filters: dict[str, Sequence[str]] = {"cluster": [cluster]}
        if all(budget.tenant for budget in budgets):
            self._filters["tenant"] = sorted({budget.tenant for budget in budgets})
        self._window_spends: dict[Window, _WindowSpend] = {}
        self._guarded: set[tuple[str, str]] | None = None

    async def assess(self, budget: Budget, window: Window) -> Assessment:
        """Raises `PricingError` for a limit in money while the RateCards conflict."""
        if window not in self._window_spends:
            self._window_spends[window] = await self._spend_in(window)
        totals, in_money = self._window_spends[window], COST in budget.limits
        if totals.problem and in_money:
            raise totals.problem
        prices = totals.prices if in_money else Prices({})
        if budget.tenant:
            parts, names = totals.by_tenant[budget.tenant], set()
            sources = [self._source("tenant", [budget.tenant], (window,))]
        else:
            parts, sources = await self._subtree(budget, window, prices)
            names = {budget.namespace} if budget.namespace else set(map(self._namespace_of, parts))
        unpriced = {
            resource
            for key, _, spend in parts
            if in_money and key[-1] == Basis.ALLOCATED
            for resource in spend.unpriced
        }
        through = min(self._through, window.end)
        state = budget.state(spent := _amounts(parts, through))
        if state is BudgetState.BLOCKING and not await self._guards_a_queue(budget):
            state = BudgetState.EXHAUSTED
        return Assessment(
            *(budget, window, through, spent),
            forecast=_amounts(parts, window.end),
            state=state,
            currency=totals.currency or self._currency(totals.prices, window),
            unpriced=sorted(unpriced)[:_MAX_UNPRICED],
            namespaces={name: self._scopes[name] for name in names & self._scopes.keys()},
            sources=sources,
            prices=prices,
        )

    def _source(
        self,
        dimension: str,
        values: list[str],
        periods: Periods,
        own: list[TenantScope] | None = None,
    ) -> _SpendSource:
        filters = {"cluster": [self._cluster], dimension: values}
        return _SpendSource(UsageQuery((), ("basis",), filters, own), periods)

    def _namespace_of(self, part: _Part) -> str:
        return self._names.get((part.key[1], part.key[0]), "")

    async def _subtree(
        self, budget: Budget, window: Window, prices: Prices
    ) -> tuple[list[_Part], list[_SpendSource]]:
        totals, own, parts, sources = self._window_spends[window], None, [], []
        if budget.namespace:
            # What an earlier tenant of the namespace spent neither shows nor counts here.
            own = [self._scopes[name] for name in {budget.namespace} & self._scopes.keys()]
        for periods, queues in totals.below[budget.queue].items():
            sources.append(source := self._source("queue", queues, periods, own))
            if periods == (window,):
                parts += [part for queue in queues for part in totals.by_queue[queue]]
            else:
                moved = _SpendSource(replace(source.query, by=_BY), periods)
                found, _ = await moved.parts(self._connection, totals.cuts, self._through, prices)
                parts += found
        return [
            p for p in parts if own is None or self._namespace_of(p) == budget.namespace
        ], sources

    async def _guards_a_queue(self, budget: Budget) -> bool:
        """Whether it covers a mirrored NamespaceQueue, which is all that admission guards."""
        if self._guarded is None:
            self._guarded, now = set(), Window(self._through, self._through + 1)
            kind, namespaces = NamespaceQueueFact.kind, list(self._scopes)
            for record in await records_of(self._connection, kind, namespaces=namespaces):
                is_mirrored = isinstance(record.fact, NamespaceQueueFact) and record.fact.mirror
                if is_mirrored and record.removed is None and record.cluster == self._cluster:
                    above = self._ancestry.periods_below(f"{record.namespace}/{record.name}", now)
                    self._guarded.update(("", queue) for queue in above)
                    self._guarded.add((self._scopes[record.namespace].tenant, ""))
        return (budget.tenant, budget.queue) in self._guarded

    def _currency(self, prices: Prices, window: Window) -> str | None:
        cards = prices.cards.get(self._cluster, ())
        return next((card.currency for card in cards if card.removed > window.start), None)

    async def _spend_in(self, window: Window) -> _WindowSpend:
        connection, through = self._connection, self._through
        cuts = sorted({*window, min(through, window.end)})
        everything = _SpendSource(UsageQuery((), _BY, self._filters), (window,))
        totals = _WindowSpend(cuts, await load_prices(connection))
        try:
            parts, totals.currency = await everything.parts(
                connection, cuts, through, totals.prices
            )
        except PricingError as error:
            totals.problem = error
            parts, _ = await everything.parts(connection, cuts, through, Prices({}))
        for part in parts:
            tenant, _, queue, _ = part.key
            totals.by_tenant[tenant].append(part)
            totals.by_queue[queue].append(part)
        for queue in totals.by_queue:
            for above, periods in self._ancestry.periods_below(queue, window).items():
                known = totals.below[above]
                is_exact = periods in known or len(known) < MAX_MOVES
                known.setdefault(periods if is_exact else (window,), []).append(queue)
        return totals


def _amounts(parts: Iterable[_Part], until: Instant) -> BudgetAmounts:
    """Hours are those allocated; money is whatever has a rate."""
    hours: dict[str, int] = defaultdict(int)
    cost = Fraction(0)
    for key, start, spend in parts:
        if start < until:
            cost += spend.cost
            for resource, amount in spend.usage.items() if key[-1] == Basis.ALLOCATED else ():
                hours[resource] += amount
    return {**{name: Fraction(amount) for name, amount in hours.items()}, COST: cost}
