"""What Budgets have spent and will spend, from the ledger.

The forecast extrapolates no trend. It is the spend at the period's end if everything that is
allocated now remains allocated, at the prices that will apply.
"""

import asyncio
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cache, partial
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

from queueledger.billing.budget_names import KnownNames
from queueledger.billing.isolated_pricing import read_isolated
from queueledger.billing.pricing import Spend, load_prices, priced
from queueledger.domain.accounting.facts import NamespaceQueueFact
from queueledger.domain.accounting.holdings import Basis, TenantScope
from queueledger.domain.batches import batches
from queueledger.domain.instants import HOUR, Instant
from queueledger.domain.pricing.budgets import (
    COST,
    Budget,
    BudgetAmounts,
    BudgetState,
    Window,
    runs_out,
)
from queueledger.domain.pricing.rate_cards import Prices, PricingError
from queueledger.domain.resource_names import real_names
from queueledger.store.account_queries import AccountRow, accounts_of
from queueledger.store.database import Connection, Database
from queueledger.store.expiry import ExpiredError, detail_since
from queueledger.store.invented_names import load_offered_names, overfull_namespaces
from queueledger.store.queue_parent_history import Ancestry, Periods
from queueledger.store.record_queries import records_of
from queueledger.store.rollup_sums import FEW_ACCOUNTS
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
    window: Window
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
            _Part(key, Window(start, end), spend)
            for key, spends in found.spends.items()
            for (start, end), spend in zip(pairwise(cuts), spends, strict=False)
            if spend.usage and bisect_right(edges, start) % 2
        ], found.currency


@dataclass(frozen=True)
class Assessment:
    budget: Budget
    window: Window
    through: Instant
    spent: BudgetAmounts
    forecast: BudgetAmounts
    runs_out: Mapping[str, Instant]
    """When each limit that the forecast reaches, and the spend has not, will be reached."""
    state: BudgetState
    unknown: tuple[str, str] | None
    """The reason and message, if it names a tenant, queue or resource that is not known."""
    currency: str | None
    unpriced: list[str]
    """The first of the resources that a limit in money has had to leave out."""
    namespaces: dict[str, TenantScope]
    """For a queue: its own namespace, or those whose present tenants have used it."""
    sources: Sequence[_SpendSource]
    prices: Prices
    unmeasured: dict[str, str]
    """The tenants whose spend should count but could not be read in full, and why."""
    is_large: bool
    """Whether it covers so many accounts or names that `reached` may be slow."""

    async def reached(self, connection: Connection, percent: int, limit: str = "") -> Instant:
        """The second at which so much had been used, of one limit or of any.

        In a month that has expired, it is the end of the hour.
        """
        limits = {limit: self.budget.limits[limit]} if limit else self.budget.limits
        budget = replace(self.budget, limits=limits)
        low, high = self.window.start, self.through
        exact_from = await detail_since(connection)
        while True:
            evenly = (low + (high - low) * n // _PROBES for n in range(1, _PROBES))
            rounded = (at if at >= exact_from else at + -at % HOUR for at in evenly)
            if not (probes := {at for at in rounded if low < at < high}):
                return high
            cuts, parts = sorted({self.window.start, low, *probes, high}), []
            for source in self.sources:
                parts += (await source.parts(connection, cuts, self.through, self.prices))[0]
            for before, at in pairwise(cuts):
                if at == high or budget.percent(_amounts(parts, at)) >= percent:
                    low, high = max(low, before), at
                    break


@dataclass
class _Sum:
    """What counts toward one Budget in one window."""

    budget: Budget
    through: Instant
    spent: defaultdict[str, Fraction] = field(default_factory=lambda: defaultdict(Fraction))
    forecast: defaultdict[str, Fraction] = field(default_factory=lambda: defaultdict(Fraction))
    ahead: defaultdict[str, defaultdict[Window, Fraction]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(Fraction))
    )
    """What the forecast adds to the spend, by limit and by when."""
    unpriced: set[str] = field(default_factory=set)
    scopes: set[tuple[str, str]] = field(default_factory=set)
    """The tenant and namespace UID of each part."""
    accounts: dict[Periods, list[AccountRow]] = field(default_factory=dict)
    """The accounts that it covers, by when it does."""

    def add(self, part: _Part) -> None:
        key, window, spend = part
        self.scopes.add((key[0], key[1]))
        is_allocated = key[-1] == Basis.ALLOCATED
        for name in self.budget.limits:
            if amount := spend.cost if name == COST else is_allocated and spend.usage.get(name):
                self.forecast[name] += amount
                if window.start < self.through:
                    self.spent[name] += amount
                else:
                    self.ahead[name][window] += amount
        if (
            is_allocated
            and COST in self.budget.limits
            and not self.unpriced >= spend.unpriced.keys()
        ):
            self.unpriced = set(sorted({*self.unpriced, *spend.unpriced})[:_MAX_UNPRICED])

    def runs_out(self) -> dict[str, Instant]:
        """From the forecast's own figures. A second query could see a later ledger."""
        return {
            name: at
            for name, limit in self.budget.limits.items()
            if (left := limit - self.spent[name]) > 0 and (at := runs_out(left, self.ahead[name]))
        }


@dataclass
class _WindowSpend:
    """The spend in a window, since reading it for all Budgets costs far less than for each."""

    prices: Prices
    currency: str | None = None
    problem: PricingError | None = None
    failures: dict[str, str] = field(default_factory=dict)
    """By tenant."""


class Assessor:
    """Assesses any number of Budgets as of the watermark `through`."""

    def __init__(
        self,
        database: Database,
        cluster: str,
        through: Instant,
        scopes: Mapping[str, TenantScope],
        ancestry: Ancestry,
    ) -> None:
        """If a Budget names a queue, `ancestry` must have followed the ledger up to `through`."""
        self._database = database
        self._through = through
        self._cluster = cluster
        self._scopes = scopes
        self._ancestry = ancestry
        self._names = {(t.tenant, t.namespace_uid): name for name, t in scopes.items()}
        self._guarded: set[str] | None = None

    async def assess(
        self, budgets: Sequence[Budget], window: Window, seconds: float
    ) -> list[Assessment | PricingError | ExpiredError]:
        """A limit in money gives the error while the RateCards conflict.

        Tenants with very many accounts or names share `seconds`.
        """
        query = UsageQuery((), _BY, {"cluster": [self._cluster]})
        if all(budget.tenant for budget in budgets):
            query = replace(query, filters={**query.filters, "tenant": [b.tenant for b in budgets]})
        async with self._database.snapshot() as connection:
            prices = await load_prices(connection)
            accounts = await accounts_of(connection, query)
            query = replace(query, overfull=await overfull_namespaces(connection))
            offered = real_names(await load_offered_names(connection))
        tenants = {each.tenant for each in accounts} | {tenant for tenant, _ in self._names}
        known = KnownNames(self._scopes, tenants, self._ancestry.queues, offered)
        sums = [_Sum(budget, min(self._through, window.end)) for budget in budgets]
        totals = _WindowSpend(prices)
        covered = await self._cover(sums, accounts, window)
        try:
            await self._read(query, covered, window, totals, seconds)
        except ExpiredError as error:
            return [error for _ in budgets]
        found: list[Assessment | PricingError | ExpiredError] = []
        for each in sums:
            if totals.problem and COST in each.budget.limits:
                found.append(totals.problem)
            else:
                found.append(await self._assessment(each, query, window, totals, known))
            await asyncio.sleep(0)
        return found

    async def _cover(
        self, sums: Sequence[_Sum], accounts: Sequence[AccountRow], window: Window
    ) -> dict[AccountRow, list[tuple[_Sum, Periods]]]:
        """Which accounts count toward which Budgets, and when."""
        by_tenant: dict[str, list[_Sum]] = defaultdict(list)
        by_queue: dict[str, list[_Sum]] = defaultdict(list)
        for each in sums:
            budget = each.budget
            (by_tenant[budget.tenant] if budget.tenant else by_queue[budget.queue]).append(each)
        found = defaultdict(list)
        above = cache(partial(self._ancestry.periods_below, window=window))
        # Small tenants first, so that one with many queues does not use up `MAX_MOVES` for them.
        sizes = Counter(account.tenant for account in accounts)
        accounts = sorted(accounts, key=lambda each: (sizes[each.tenant], each.tenant, each.queue))
        for part in batches(accounts, lambda _: 1, FEW_ACCOUNTS):
            for account in part:
                covering: list[tuple[_Sum, Periods]] = [
                    (each, (window,)) for each in by_tenant.get(account.tenant, ())
                ]
                for queue, periods in above(account.queue).items() if by_queue else ():
                    covering += ((each, periods) for each in by_queue.get(queue, ()))
                for each, periods in covering:
                    if self._is_own(each.budget, account):
                        is_exact = periods in each.accounts or len(each.accounts) < MAX_MOVES
                        counted = periods if is_exact else (window,)
                        each.accounts.setdefault(counted, []).append(account)
                        found[account].append((each, counted))
            await asyncio.sleep(0)
        return found

    async def _read(
        self,
        query: UsageQuery,
        covered: Mapping[AccountRow, list[tuple[_Sum, Periods]]],
        window: Window,
        totals: _WindowSpend,
        seconds: float,
    ) -> None:
        through = min(self._through, window.end)
        # Between two cuts after `through`, the forecast grows at a steady rate.
        cuts = sorted({*window, through, *totals.prices.changes(through, window.end)})

        async def parts(connection: Connection, source: _SpendSource) -> list[_Part]:
            try:
                found, currency = await source.parts(connection, cuts, self._through, totals.prices)
            except PricingError as error:
                totals.problem = error
                return (await source.parts(connection, cuts, self._through, Prices({})))[0]
            totals.currency = totals.currency or currency
            return found

        async def read(connection: Connection, accounts: list[AccountRow], own: UsageQuery) -> None:
            # Most accounts count for the whole window. Each other set of periods costs a query.
            ids: dict[Periods, set[int]] = defaultdict(set)
            sums: dict[tuple[object, ...], dict[int, _Sum]] = defaultdict(dict)
            for account in accounts:
                for each, periods in covered[account]:
                    ids[periods].add(account.id)
                    place = account.tenant, account.namespace_uid, account.queue
                    sums[periods, *place][id(each)] = each
            for periods, wanted in ids.items():
                source = _SpendSource(replace(own, accounts=list(wanted)), periods)
                for part in await parts(connection, source):
                    for each in sums[periods, *part.key[:3]].values():
                        each.add(part)

        totals.failures = await read_isolated(
            self._database, query, covered, attrgetter("tenant"), read, seconds
        )

    def _is_own(self, budget: Budget, account: AccountRow) -> bool:
        """What an earlier tenant of a NamespaceQueue's namespace spent neither shows nor counts."""
        scope = account.tenant, account.namespace_uid
        return not budget.namespace or self._names.get(scope) == budget.namespace

    async def _assessment(
        self,
        total: _Sum,
        query: UsageQuery,
        window: Window,
        totals: _WindowSpend,
        known: KnownNames,
    ) -> Assessment:
        budget = total.budget
        state = budget.state(total.spent)
        if state is BudgetState.BLOCKING and budget.queue and not await self._guards(budget.queue):
            state = BudgetState.EXHAUSTED
        names = {budget.namespace} if budget.namespace else set(map(self._names.get, total.scopes))
        covered = [account for accounts in total.accounts.values() for account in accounts]
        places = {(account.cluster, account.namespace) for account in covered}
        tenants = {account.tenant for account in covered}
        overfull = sorted(places.intersection(query.overfull or ()))
        whole = replace(query, by=("basis",), overfull=overfull)
        return Assessment(
            *(budget, window, total.through, dict(total.spent), dict(total.forecast)),
            runs_out=total.runs_out(),
            state=state,
            unknown=known.unknown_in(budget, bool(covered), total.forecast),
            currency=totals.currency or self._currency(totals.prices, window),
            unpriced=sorted(total.unpriced),
            namespaces={
                n: self._scopes[n] for n in names if budget.queue and n and n in self._scopes
            },
            sources=[
                _SpendSource(replace(whole, accounts=[each.id for each in accounts]), periods)
                for periods, accounts in total.accounts.items()
            ],
            prices=totals.prices if COST in budget.limits else Prices({}),
            unmeasured={name: totals.failures[name] for name in tenants & totals.failures.keys()},
            is_large=bool(overfull) or len(covered) > FEW_ACCOUNTS,
        )

    async def _guards(self, queue: str) -> bool:
        """Whether a mirrored NamespaceQueue is at or below it. No other queue can be blocked."""
        if self._guarded is None:
            self._guarded, now = set(), Window(self._through, self._through + 1)
            kind, namespaces = NamespaceQueueFact.kind, list(self._scopes)
            async with self._database.snapshot() as connection:
                records = await records_of(connection, kind, namespaces=namespaces, alive=True)
            for number, record in enumerate(records):
                if not number % FEW_ACCOUNTS:
                    await asyncio.sleep(0)
                is_mirrored = isinstance(record.fact, NamespaceQueueFact) and record.fact.mirror
                if is_mirrored and record.cluster == self._cluster:
                    above = self._ancestry.periods_below(f"{record.namespace}/{record.name}", now)
                    self._guarded.update(above)
        return queue in self._guarded

    def _currency(self, prices: Prices, window: Window) -> str | None:
        cards = prices.cards.get(self._cluster, ())
        return next((card.currency for card in cards if card.removed > window.start), None)


def _amounts(parts: Iterable[_Part], until: Instant) -> BudgetAmounts:
    """Hours are those allocated; money is whatever has a rate."""
    hours: dict[str, int] = defaultdict(int)
    cost = Fraction(0)
    for key, window, spend in parts:
        if window.start < until:
            cost += spend.cost
            for resource, amount in spend.usage.items() if key[-1] == Basis.ALLOCATED else ():
                hours[resource] += amount
    return {**{name: Fraction(amount) for name, amount in hours.items()}, COST: cost}
