"""Usage and cost as a listing whose rows add up. Only a few rows are in memory at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import itemgetter

import msgspec

from queueledger.billing.charge_spool import ChargeSpool
from queueledger.billing.pricing import Rater, charge_batches
from queueledger.domain.accounting.holdings import Origin
from queueledger.domain.instants import Instant
from queueledger.domain.pricing.budgets import COST
from queueledger.domain.pricing.rate_cards import Prices
from queueledger.domain.quantities import Resources
from queueledger.domain.units import by_interest
from queueledger.store.database import Connection
from queueledger.store.queue_parents import ClusterTrees
from queueledger.store.usage_queries import UsageQuery

_OBSERVED, _ESTIMATED = Origin.OBSERVED.value, Origin.ESTIMATED.value


class Tally(msgspec.Struct, gc=False):
    """Amounts are nano-unit-seconds; the other three are parts of `usage`."""

    usage: Resources = {}
    unpriced: Resources = {}
    estimated: Resources = {}
    imported: Resources = {}
    cost: int | None = None
    """In minor units. None while nothing in it has a price."""

    def add(self, resource: str, amount: int, origin: str, cost: int | None) -> None:
        self.usage[resource] = self.usage.get(resource, 0) + amount
        if cost is None:
            self.unpriced[resource] = self.unpriced.get(resource, 0) + amount
        else:
            self.cost = (self.cost or 0) + cost
        if origin != _OBSERVED:
            part = self.estimated if origin == _ESTIMATED else self.imported
            part[resource] = part.get(resource, 0) + amount


Place = tuple[int, tuple[str, ...]]
"""A period, and the values of `by`."""


@dataclass
class UsageReport:
    """With `trees`, the row of a queue includes the queues below it."""

    charges: ChargeSpool
    query: UsageQuery
    trees: ClusterTrees | None = None
    total: Tally = field(default_factory=Tally)
    """Complete once all the rows have been read."""

    async def load(self, connection: Connection, horizon: Instant, prices: Prices) -> None:
        finer = replace(self.query, by=(*self.query.by, "cluster", "tenant", "origin"))
        rater = Rater(prices)
        async for batch in charge_batches(connection, finer, horizon, rater):
            await self.charges.add(batch)
        self.charges.currency = rater.currency()

    def rows(self) -> Iterator[tuple[Place, Tally]]:
        """In order of period, then of the values of `by`."""
        parts = self._parts()
        if self.trees or len(self.query.boundaries) > 2:
            parts = self.charges.sorted(parts)
        for place, own in groupby(parts, itemgetter(0)):
            tally = Tally()
            for _, _, resource, amount, origin, cost in own:
                tally.add(resource, amount, origin, cost)
            yield place, tally

    def ranked(self, measure: str) -> Iterator[tuple[Place, Tally]]:
        """The largest first in each period: by a resource if one is named, else by cost."""
        resource = "" if measure == COST else measure
        foremost = next(iter(by_interest(self.charges.resources)), "")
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
        for period, _, _, _, names, fields in self.charges.sorted(ranks):
            yield (period, names), Tally(*fields)

    def _parts(self) -> Iterator[tuple[Place, int, str, int, str, int | None]]:
        """Numbered, so that sorting never compares a cost with None."""
        query, trees = self.query, self.trees
        for number, item in enumerate(self.charges.costed(tenant_at=-2)):
            key, period, _, _, resource, amount, _, cost = item
            self.total.add(resource, amount, key[-1], cost)
            for names in _above(key[:-3], key[-3], query, trees) if trees else (key[:-3],):
                yield (period, names), number, resource, amount, key[-1], cost


def _above(
    names: Sequence[str], cluster: str, query: UsageQuery, trees: ClusterTrees
) -> Iterable[tuple[str, ...]]:
    """The row itself, and those of its ancestors that the query's filter lets through."""
    at = query.by.index("queue")
    for queue in trees.path(cluster, names[at]):
        if query.selects_queue(cluster, queue):
            yield (*names[:at], queue, *names[at + 1 :])
