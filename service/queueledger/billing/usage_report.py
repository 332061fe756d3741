"""Usage and cost as a listing. Only a few rows are in memory at a time.

Rounded rows can either add up to their total, or each equal the total of a query for that row
alone. They cannot do both, so `round_rows` chooses.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import itemgetter

import msgspec

from queueledger.billing.pricing import RatedGroup, Rater, rated_groups, weights_of
from queueledger.billing.spool import Spool
from queueledger.domain.accounting.holdings import Origin
from queueledger.domain.instants import Instant
from queueledger.domain.pricing.budgets import COST
from queueledger.domain.pricing.money import Rounding, half_up
from queueledger.domain.pricing.rate_cards import Prices, Rate
from queueledger.domain.quantities import Resources
from queueledger.domain.units import by_interest
from queueledger.store.database import Connection
from queueledger.store.expiry import detail_since
from queueledger.store.largest_groups import Range, candidates
from queueledger.store.queue_parents import ClusterTrees
from queueledger.store.result_size import SMALL_ROWS, expect, expect_large
from queueledger.store.usage_queries import UsageQuery, has_holdings

_OBSERVED, _ESTIMATED = Origin.OBSERVED.value, Origin.ESTIMATED.value
_MAX_LEADERS = 1000


class Tally(msgspec.Struct, gc=False):
    """Amounts are nano-unit-seconds; the other three are parts of `usage`."""

    usage: Resources = {}
    unpriced: Resources = {}
    estimated: Resources = {}
    imported: Resources = {}
    cost: int | None = None
    """In minor units. None while nothing in it has a price."""

    def add(self, resource: str, amount: int, origin: str, *, is_priced: bool) -> None:
        self.usage[resource] = self.usage.get(resource, 0) + amount
        if not is_priced:
            self.unpriced[resource] = self.unpriced.get(resource, 0) + amount
        if origin != _OBSERVED:
            part = self.estimated if origin == _ESTIMATED else self.imported
            part[resource] = part.get(resource, 0) + amount

    def charge(self, cost: int | None) -> None:
        if cost is not None:
            self.cost = (self.cost or 0) + cost


Place = tuple[int, tuple[str, ...]]
"""A period, and the values of `by`."""
_Amounts = list[tuple[str, int, int]]
"""Resources, each with an amount and the number of its rate, which is 0 if it has none."""
_Part = tuple[Place, str, str, str, _Amounts]
"""What a row has of one cluster, tenant and origin."""
_Unfinished = dict[tuple[str, ...], dict[int, _Amounts]]
"""The amounts of the latest key, by period."""
_CostedPart = tuple[Place, str, str, str, _Amounts, int]


@dataclass
class UsageReport:
    """With `trees`, the row of a queue includes the queues below it."""

    parts: Spool[_Part]
    query: UsageQuery
    trees: ClusterTrees | None = None
    round_rows: bool = False
    """Whether each row is rounded alone. The rows then differ from the total by `rounding`."""
    currency: str | None = None
    total: Tally = field(default_factory=Tally)
    row_count: int | None = None
    """Only if some rows were left out."""
    _rates: dict[Rate | None, int] = field(default_factory=lambda: {None: 0})
    _sums: dict[tuple[str, ...], dict[tuple[str, int], int]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(int))
    )
    """By tenant and origin, then by resource and rate."""
    _weights: Sequence[int] = ()
    _denominator: int = 1
    _listed_cost: int = 0

    async def load(self, connection: Connection, horizon: Instant, prices: Prices) -> None:
        finer = replace(self.query, by=(*self.query.by, "cluster", "tenant", "origin"))
        rater, count = Rater(prices), 0
        unfinished: _Unfinished = {}
        async for batch in rated_groups(connection, finer, horizon, rater):
            await expect(rows=(count := count + sum([len(rated) for _, rated in batch])))
            self.parts.extend(self._finished_parts(batch, unfinished))
            await asyncio.sleep(0)
        self.parts.extend(self._take_parts(unfinished))
        self.currency = rater.currency()
        weights, self._denominator = weights_of(filter(None, self._rates), self.currency)
        self._weights = [weights[rate] if rate else 0 for rate in self._rates]
        self.total = self._tally(
            self._costed(((0, ()), "", tenant, origin, [(r, n, at) for (r, at), n in sums.items()]))
            for (tenant, origin), sums in self._sums.items()
        )

    async def load_largest(
        self, connection: Connection, horizon: Instant, prices: Prices, measure: str, count: int
    ) -> None:
        """Like `load`, but of a great many rows it keeps only those that can rank this high.

        Pricing a row takes far longer than bounding its cost by the lowest and highest rates.
        It needs `round_rows`, since otherwise each row's cost depends on all the others.
        """
        query, found = self.query, None
        is_plain = len(query.boundaries) == 2 and not self.trees and count <= _MAX_LEADERS
        is_plain = is_plain and query.boundaries[0] >= await detail_since(connection)
        if is_plain and await has_holdings(connection, query, more_than=SMALL_ROWS):
            await expect_large()
            with Spool[_Part]() as parts:
                whole = UsageReport(parts, replace(query, by=()))
                await whole.load(connection, horizon, prices)
            # Rounding moves a row's cost by up to half a minor unit for each tenant.
            margin = len({tenant for tenant, *_ in whole._sums})
            found = await candidates(connection, query, count, whole._ranges(measure), margin)
        if found is None:
            return await self.load(connection, horizon, prices)
        self.query = replace(query, filters={**query.filters, query.by[-1]: found.names})
        await self.load(connection, horizon, prices)
        self.currency, self.total, self.row_count = whole.currency, whole.total, found.groups
        return None

    @property
    def rounding(self) -> int | None:
        """The total's cost less the rows', once all have been read. Subtrees' rows overlap."""
        is_known = self.total.cost is not None and not (self.trees or self.row_count)
        return (self.total.cost or 0) - self._listed_cost if is_known else None

    def rows(self) -> Iterator[tuple[Place, Tally]]:
        """In order of period, then of the values of `by`."""
        parts = map(self._costed, self.parts) if self.round_rows else self._rounded_together()
        if self.trees:
            parts = _with_ancestors(parts, self.query, self.trees)
        if self.trees or len(self.query.boundaries) > 2:
            parts = self.parts.sorted(parts)
        for place, own in groupby(parts, itemgetter(0)):
            tally = self._tally(own)
            self._listed_cost += tally.cost or 0
            yield place, tally

    def ranked(self, measure: str) -> Iterator[tuple[Place, Tally]]:
        """The largest first in each period: by a resource if one is named, else by cost."""
        resource = "" if measure == COST else measure
        foremost = next(iter(by_interest(self.total.usage)), "")
        ranks = (
            (
                period,
                -tally.usage.get(resource, 0),
                -(tally.cost or 0),
                -tally.usage.get(foremost, 0),
                names,
                msgspec.structs.astuple(tally),
            )
            for (period, names), tally in self.rows()
        )
        for period, _, _, _, names, fields in self.parts.sorted(ranks):
            yield (period, names), Tally(*fields)

    def _ranges(self, measure: str) -> dict[str, Range]:
        if measure != COST:
            return {measure: Range(1, 1)}
        prices = defaultdict(list)
        for resource, rate in {each for sums in self._sums.values() for each in sums}:
            prices[resource].append(self._weights[rate] / self._denominator)
        return {name: Range(min(own), max(own)) for name, own in prices.items() if any(own)}

    def _finished_parts(self, groups: Sequence[RatedGroup], unfinished: _Unfinished) -> list[_Part]:
        """The last key may go on in the next batch. Split in two, its parts would round apart."""
        rates, parts = self._rates, []
        for key, rated in groups:
            if key not in unfinished:
                parts += self._take_parts(unfinished)
                unfinished[key] = defaultdict(list)
            periods, sums = unfinished[key], self._sums[key[-2:]]
            for period, _, _, resource, amount, rate in rated:
                number = rates.setdefault(rate, len(rates))
                periods[period].append((resource, amount, number))
                sums[resource, number] += amount
        return parts

    @staticmethod
    def _take_parts(unfinished: _Unfinished) -> list[_Part]:
        if not unfinished:
            return []
        key, periods = unfinished.popitem()
        names, (cluster, tenant, origin) = key[:-3], key[-3:]
        return [((at, names), cluster, tenant, origin, each) for at, each in periods.items()]

    def _costed(self, part: _Part) -> _CostedPart:
        return *part, self._cost(part[-1])

    def _cost(self, amounts: _Amounts) -> int:
        weights, cost = self._weights, 0
        for _, amount, rate in amounts:
            cost += amount * weights[rate]
        return cost

    def _rounded_together(self) -> Iterator[_CostedPart]:
        """With costs in whole minor units, which add up to each tenant's rounded total."""
        roundings: dict[str, Rounding] = defaultdict(lambda: Rounding(self._denominator))
        for _, _, tenant, _, amounts in self.parts:
            roundings[tenant].count(self._cost(amounts))
        shares = {tenant: rounding.sharer() for tenant, rounding in roundings.items()}
        roundings.clear()
        for place, cluster, tenant, origin, amounts in self.parts:
            cost = shares[tenant](self._cost(amounts)) * self._denominator
            yield place, cluster, tenant, origin, amounts, cost

    def _tally(self, parts: Iterable[_CostedPart]) -> Tally:
        tally = Tally()
        usage = tally.usage
        costs: dict[str, int] = {}
        for _, _, tenant, origin, amounts, cost in parts:
            is_priced = False
            for resource, amount, rate in amounts:
                if rate and origin == _OBSERVED:
                    usage[resource] = usage.get(resource, 0) + amount
                    is_priced = True
                else:
                    tally.add(resource, amount, origin, is_priced=rate > 0)
                    is_priced |= rate > 0
            if is_priced:
                costs[tenant] = costs.get(tenant, 0) + cost
        for cost in costs.values():
            tally.charge(half_up(cost, self._denominator))
        return tally


def _with_ancestors(
    parts: Iterable[_CostedPart], query: UsageQuery, trees: ClusterTrees
) -> Iterator[_CostedPart]:
    """Each part under its queue, and under the ancestors that the query's filter lets through."""
    at = query.by.index("queue")
    for (period, names), cluster, tenant, origin, amounts, cost in parts:
        for queue in trees.path(cluster, names[at]):
            if query.selects_queue(cluster, queue):
                place = period, (*names[:at], queue, *names[at + 1 :])
                yield place, cluster, tenant, origin, amounts, cost
