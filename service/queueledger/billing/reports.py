"""Usage and cost as a listing whose rows add up."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sqlalchemy.ext.asyncio import AsyncConnection

from queueledger.billing.pricing import Charges, charges
from queueledger.domain.holdings import Origin
from queueledger.domain.instants import Instant
from queueledger.domain.quantities import Resources
from queueledger.domain.rating import Prices
from queueledger.ledger.lineage import Lineage
from queueledger.ledger.usage import Question

_OBSERVED, _ESTIMATED = Origin.OBSERVED.value, Origin.ESTIMATED.value


@dataclass(slots=True)
class Tally:
    """Amounts are nano-unit-seconds; the other three are parts of `usage`."""

    usage: Resources = field(default_factory=dict)
    unpriced: Resources = field(default_factory=dict)
    estimated: Resources = field(default_factory=dict)
    imported: Resources = field(default_factory=dict)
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


class Report(NamedTuple):
    currency: str | None
    rows: list[tuple[tuple[int, tuple[str, ...]], Tally]]
    """In order of period, then of the values of `by`."""
    total: Tally


async def report(
    connection: AsyncConnection,
    question: Question,
    horizon: Instant,
    prices: Prices,
    lineage: Lineage | None = None,
) -> Report:
    """With a lineage, the row of a queue includes the queues below it."""
    finer = replace(question, by=(*question.by, "cluster", "tenant", "origin"))
    found = await charges(connection, finer, horizon, prices)
    return await asyncio.to_thread(_tally, found, question, lineage)


def _tally(found: Charges, question: Question, lineage: Lineage | None) -> Report:
    rows: dict[tuple[int, tuple[str, ...]], Tally] = defaultdict(Tally)
    total = Tally()
    costs = found.rounded(item.key[-2] for item in found.items)
    for (key, period, _, _, resource, amount, rate), cost in zip(found.items, costs, strict=True):
        part = resource, amount, key[-1], cost if rate else None
        total.add(*part)
        for names in _above(key[:-3], key[-3], question, lineage) if lineage else (key[:-3],):
            rows[period, names].add(*part)
    return Report(found.currency, sorted(rows.items()), total)


def _above(
    names: Sequence[str], cluster: str, question: Question, lineage: Lineage
) -> Iterable[tuple[str, ...]]:
    """The row itself, and those of its ancestors that the question's filter lets through."""
    at = question.by.index("queue")
    wanted = question.filters.get("queue")
    for queue in lineage.path(cluster, names[at]):
        if wanted is None or queue in wanted:
            yield (*names[:at], queue, *names[at + 1 :])
