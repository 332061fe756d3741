"""Usage and cost as a listing. Of most rows, at most the cost is in memory.

Rounded rows can either add up to their total, or each equal the total of a query for that row
alone. They cannot do both, so `round_rows` chooses.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, groupby
from math import lcm
from operator import itemgetter

import msgspec

from queueledger.billing.pricing import RatedGroup, Rater, rated_groups
from queueledger.billing.spool import Spool
from queueledger.domain.accounting.holdings import Origin
from queueledger.domain.instants import Instant
from queueledger.domain.pricing.budgets import COST
from queueledger.domain.pricing.money import half_up, minor_units, share_out
from queueledger.domain.pricing.rate_cards import Prices, Rate
from queueledger.domain.quantities import Resources
from queueledger.domain.units import by_interest
from queueledger.store.database import Connection
from queueledger.store.expiry import detail_since
from queueledger.store.largest_groups import Range, candidates
from queueledger.store.queue_parents import ClusterTrees
from queueledger.store.result_size import BATCH_ROWS, SMALL_ROWS, expect, expect_large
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

    def add(self, usage: Resources, unpriced: Resources, origin: str) -> None:
        _add_to(self.usage, usage)
        if unpriced:
            _add_to(self.unpriced, unpriced)
        if origin != _OBSERVED:
            _add_to(self.estimated if origin == _ESTIMATED else self.imported, usage)

    def charge(self, cost: int | None) -> None:
        if cost is not None:
            self.cost = (self.cost or 0) + cost


Place = tuple[int, tuple[str, ...]]
"""A period, and the values of `by`."""
_Part = tuple[Place, str, str, str, Resources, Resources, int | None]
"""What a row has of one cluster, tenant and origin: its usage, unpriced usage and exact cost."""
_Unfinished = dict[tuple[str, ...], dict[int, Tally]]
"""What the latest key has, by period."""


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
    _last_parts: list[_Part] = field(default_factory=list)
    """They follow those in `parts`. Most reports have no others."""
    _costs: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    """By tenant, the exact cost of each part, or with `round_rows` only their sum.

    In units of 1/`_denominator` of the currency.
    """
    _weights: dict[tuple[str, Rate | None], int] = field(default_factory=dict)
    """The price of each resource at each rate that it had, in the same unit."""
    _denominator: int = 1
    _minor_units: int = 1
    _figures: int = 0
    _listed_cost: int = 0

    async def load(self, connection: Connection, horizon: Instant, prices: Prices) -> None:
        finer = replace(self.query, by=(*self.query.by, "cluster", "tenant", "origin"))
        rater = Rater(prices)
        cards = prices.during(finer.boundaries[0], finer.boundaries[-1]) if finer.boundaries else ()
        self._denominator = lcm(*(card.denominator for card in cards))
        unfinished: _Unfinished = {}
        async for batch in rated_groups(connection, finer, horizon, rater):
            self._figures += sum([len(rated) for _, rated in batch])
            await expect(rows=self._figures)
            self.parts.extend(self._last_parts)
            self._last_parts = self._finished_parts(batch, unfinished)
            await asyncio.sleep(0)
        self._last_parts += self._take_parts(unfinished)
        self.currency = rater.currency()
        self._minor_units = minor_units(self.currency or "")
        self._charge(self.total, (sum(own) for own in self._costs.values() if own))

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
            margin = len(whole._costs)
            found = await candidates(connection, query, count, whole._ranges(measure), margin)
        if found is None:
            return await self.load(connection, horizon, prices)
        self.query = replace(query, filters={**query.filters, query.by[-1]: found.names})
        await self.load(connection, horizon, prices)
        self.currency, self.total, self.row_count = whole.currency, whole.total, found.groups
        return None

    @property
    def is_short(self) -> bool:
        """Whether listing its rows is quick enough for the event loop."""
        return self._figures <= BATCH_ROWS and not self.trees

    @property
    def rounding(self) -> int | None:
        """The total's cost less the rows', once all have been read. Subtrees' rows overlap."""
        is_known = self.total.cost is not None and not (self.trees or self.row_count)
        return (self.total.cost or 0) - self._listed_cost if is_known else None

    def rows(self) -> Iterator[tuple[Place, Tally]]:
        """In order of period, then of the values of `by`."""
        parts: Iterable[_Part] = chain(self.parts, self._last_parts)
        if not self.round_rows:
            parts = self._rounded_together(parts)
        if self.trees:
            parts = _with_ancestors(parts, self.query, self.trees)
        if self.trees or len(self.query.boundaries) > 2:
            parts = self.parts.sorted(parts, itemgetter(0))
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
        for (resource, _), weight in self._weights.items():
            prices[resource].append(weight * self._minor_units / self._denominator)
        return {name: Range(min(own), max(own)) for name, own in prices.items() if any(own)}

    def _finished_parts(self, groups: Sequence[RatedGroup], unfinished: _Unfinished) -> list[_Part]:
        """The last key may go on in the next batch. Split in two, its parts would round apart."""
        weights, parts = self._weights, []
        for key, rated in groups:
            if (periods := unfinished.get(key)) is None:
                parts += self._take_parts(unfinished)
                periods = unfinished[key] = defaultdict(Tally)
            for period, _, _, resource, amount, rate in rated:
                part = periods[period]
                part.usage[resource] = part.usage.get(resource, 0) + amount
                if (weight := weights.get((resource, rate))) is None:
                    weight = int(rate.price * self._denominator) if rate else 0
                    weights[resource, rate] = weight
                if rate is None:
                    part.unpriced[resource] = part.unpriced.get(resource, 0) + amount
                else:
                    part.cost = (part.cost or 0) + amount * weight
        return parts

    def _take_parts(self, unfinished: _Unfinished) -> list[_Part]:
        if not unfinished:
            return []
        key, periods = unfinished.popitem()
        names, (cluster, tenant, origin) = key[:-3], key[-3:]
        costs, parts = self._costs[tenant], []
        for period, part in periods.items():
            usage, unpriced, cost = part.usage, part.unpriced, part.cost
            parts.append(((period, names), cluster, tenant, origin, usage, unpriced, cost))
            self.total.add(usage, unpriced, origin)
            if cost is not None:
                costs.append(cost + costs.pop() if self.round_rows and costs else cost)
        return parts

    def _rounded_together(self, parts: Iterable[_Part]) -> Iterator[_Part]:
        """With costs in whole minor units, which add up to each tenant's rounded total."""
        scale, denominator = self._minor_units, self._denominator
        shares = {
            tenant: iter(share_out([cost * scale for cost in costs], denominator))
            for tenant, costs in self._costs.items()
        }
        for place, cluster, tenant, origin, usage, unpriced, cost in parts:
            share = None if cost is None else next(shares[tenant])
            yield place, cluster, tenant, origin, usage, unpriced, share

    def _tally(self, parts: Iterable[_Part]) -> Tally:
        tally = Tally()
        costs: dict[str, int] = {}
        for _, _, tenant, origin, usage, unpriced, cost in parts:
            tally.add(usage, unpriced, origin)
            if cost is not None:
                costs[tenant] = costs.get(tenant, 0) + cost
        if self.round_rows:
            self._charge(tally, costs.values())
        elif costs:
            tally.charge(sum(costs.values()))
        return tally

    def _charge(self, tally: Tally, costs: Iterable[int]) -> None:
        """Each of the exact costs is a tenant's, and is rounded alone."""
        for cost in costs:
            tally.charge(half_up(cost * self._minor_units, self._denominator))


def _with_ancestors(
    parts: Iterable[_Part], query: UsageQuery, trees: ClusterTrees
) -> Iterator[_Part]:
    """Each part under its queue, and under the ancestors that the query's filter lets through."""
    at = query.by.index("queue")
    for part in parts:
        (period, names), cluster = part[:2]
        for queue in trees.path(cluster, names[at]):
            if query.selects_queue(cluster, queue):
                yield (period, (*names[:at], queue, *names[at + 1 :])), *part[1:]


def _add_to(sums: Resources, amounts: Resources) -> None:
    if not sums:
        sums.update(amounts)
        return
    for resource, amount in amounts.items():
        sums[resource] = sums.get(resource, 0) + amount
