"""Usage and cost as a listing whose rows add up."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec

from queueledger.billing.pricing import Charges, charges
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


class UsageReport(NamedTuple):
    currency: str | None
    rows: list[tuple[tuple[int, tuple[str, ...]], Tally]]
    """In order of period, then of the values of `by`."""
    total: Tally

    def ranked(self, measure: str) -> "UsageReport":
        """The largest first in each period: by a resource if one is named, else by cost."""
        resource = None if measure == COST else measure
        foremost = next(iter(by_interest(self.total.usage)), "")

        def order(row: tuple[tuple[int, object], Tally]) -> tuple[int, ...]:
            (period, _), tally = row
            sizes = (
                tally.usage.get(resource, 0) if resource else 0,
                tally.cost or 0,
                tally.usage.get(foremost, 0),
            )
            return period, -sizes[0], -sizes[1], -sizes[2]

        return self._replace(rows=sorted(self.rows, key=order))


async def report(
    connection: Connection,
    query: UsageQuery,
    horizon: Instant,
    prices: Prices,
    trees: ClusterTrees | None = None,
) -> UsageReport:
    """With `trees`, the row of a queue includes the queues below it."""
    finer = replace(query, by=(*query.by, "cluster", "tenant", "origin"))
    found = await charges(connection, finer, horizon, prices)
    return await asyncio.to_thread(_tally, found, query, trees)


def _tally(found: Charges, query: UsageQuery, trees: ClusterTrees | None) -> UsageReport:
    rows: dict[tuple[int, tuple[str, ...]], Tally] = defaultdict(Tally)
    total = Tally()
    costs = found.rounded(item.key[-2] for item in found.items)
    for item, cost in zip(found.items, costs, strict=True):
        key = item.key
        part = item.resource, item.amount, key[-1], cost if item.rate else None
        total.add(*part)
        for names in _above(key[:-3], key[-3], query, trees) if trees else (key[:-3],):
            rows[item.period, names].add(*part)
    return UsageReport(found.currency, sorted(rows.items()), total)


def _above(
    names: Sequence[str], cluster: str, query: UsageQuery, trees: ClusterTrees
) -> Iterable[tuple[str, ...]]:
    """The row itself, and those of its ancestors that the query's filter lets through."""
    at = query.by.index("queue")
    for queue in trees.path(cluster, names[at]):
        if query.selects_queue(cluster, queue):
            yield (*names[:at], queue, *names[at + 1 :])
