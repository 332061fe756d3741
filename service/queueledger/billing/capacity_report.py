"""Capacity in groups and periods, and what its idle part would have cost."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache
from typing import NamedTuple

from queueledger.domain.capacity_table import FIGURES
from queueledger.domain.instants import Instant
from queueledger.domain.pricing.rate_cards import Card, Prices, Rate, one_currency
from queueledger.store.capacity_queries import CapacityFigure, capacity_figures
from queueledger.store.database import Connection


@dataclass
class CapacityTally:
    amounts: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    """By figure and resource, in nano-unit-seconds."""
    idle_costs: dict[str, Fraction] = field(default_factory=lambda: defaultdict(Fraction))
    """Of the resources that have a rate."""
    unpriced: Counter[str] = field(default_factory=Counter)
    """The idle time that has none."""

    def add(self, figure: CapacityFigure, rate: Rate | None) -> None:
        for name in FIGURES:
            self.amounts[name][figure.resource] += getattr(figure, name)
        if rate:
            self.idle_costs[figure.resource] += figure.idle * rate.price
        elif figure.idle:
            self.unpriced[figure.resource] += figure.idle


class CapacityReport(NamedTuple):
    rows: list[tuple[int, tuple[str, ...], CapacityTally]]
    """Each with its period and the values of `by`, in that order."""
    total: CapacityTally
    currency: str | None


async def capacity_report(
    connection: Connection,
    boundaries: Sequence[Instant],
    horizon: Instant,
    prices: Prices,
    by: Sequence[str],
    filters: Mapping[str, Sequence[str]],
) -> CapacityReport:
    """`by` and `filters` name fields of `CapacityFigure`. Raises `PricingError`."""
    rows: dict[tuple[int, tuple[str, ...]], CapacityTally] = defaultdict(CapacityTally)
    total, cards = CapacityTally(), set[Card]()
    changes = prices.changes(boundaries[0], boundaries[-1]) if boundaries else ()
    cuts, card_at = sorted({*boundaries, *changes}), cache(prices.card_at)
    for figure in await capacity_figures(connection, cuts, horizon, filters.get("cluster")):
        if any(values and getattr(figure, name) not in values for name, values in filters.items()):
            continue
        start, rate = cuts[figure.period], None
        if card := card_at(figure.cluster, start):
            cards.add(card)
            # A rate for "*" would price all that a Node has, such as its disk.
            if figure.resource in card.general_classes:
                rate = card.general_rate(figure.resource, figure.node_class, prices.units)
        key = tuple(getattr(figure, name) for name in by)
        for tally in (rows[bisect_right(boundaries, start) - 1, key], total):
            tally.add(figure, rate)
    currency = one_currency(sorted(cards, key=lambda card: (card.valid_from, card.name)))
    return CapacityReport([(*key, rows[key]) for key in sorted(rows)], total, currency)
