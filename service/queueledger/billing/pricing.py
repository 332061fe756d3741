"""Prices applied to usage, exactly. Nothing here is rounded."""

import sys
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cache, lru_cache
from itertools import pairwise
from math import lcm
from typing import NamedTuple

import msgspec

from queueledger.billing.moved_queues import MovedQueues
from queueledger.domain.accounting.facts import RateCardFact
from queueledger.domain.instants import FOREVER, Instant
from queueledger.domain.pricing.money import minor_units, share_out
from queueledger.domain.pricing.queue_paths import QueuePaths
from queueledger.domain.pricing.rate_cards import Card, Prices, Rate, one_currency, read_card
from queueledger.domain.quantities import Resources
from queueledger.domain.units import STANDARD, Units
from queueledger.store.database import Connection
from queueledger.store.queue_parent_history import load_parents
from queueledger.store.record_queries import records_of
from queueledger.store.units import load_units
from queueledger.store.usage_figures import grouped_figures
from queueledger.store.usage_queries import UsageQuery

_CACHED_RATES = 50_000
_CACHED_CARDS = 128


class Charge(msgspec.Struct, gc=False):
    """The usage of one resource at one price."""

    key: tuple[str, ...]
    """The values of the query's `by`."""
    period: int
    """Counts the query's periods, from 0."""
    start: Instant
    end: Instant
    resource: str
    amount: int
    """In nano-unit-seconds."""
    rate: Rate | None


RatedGroup = tuple[tuple[str, ...], list[tuple[int, Instant, Instant, str, int, Rate | None]]]
"""A key, and the other fields of its `Charge`s. The next group may have that key too."""


@dataclass(frozen=True)
class Charges:
    currency: str | None
    items: list[Charge]

    def rounded(self, payers: Iterable[object], parts: Sequence[str] = ()) -> list[int]:
        """Each item's cost in minor units, such that each payer's add up to its rounded total.

        With `parts`, one for each item, a total is first divided among those. A part's amount then
        does not depend on how finely its items are split.
        """
        weights, denominator = weights_of({i.rate for i in self.items if i.rate}, self.currency)
        exact = [item.amount * weights[item.rate] if item.rate else 0 for item in self.items]
        indexes: dict[object, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for index, payer in enumerate(payers):
            indexes[payer][parts[index] if parts else ""].append(index)
        costs = [0] * len(exact)
        for by_part in indexes.values():
            groups = [by_part[part] for part in sorted(by_part)]
            totals = share_out([sum(exact[at] for at in own) for own in groups], denominator)
            for own, total in zip(groups, totals, strict=True):
                shares = share_out([exact[at] for at in own], denominator, total)
                for index, share in zip(own, shares, strict=True):
                    costs[index] = share
        return costs


def exact_cost(items: Iterable[Charge]) -> Fraction:
    amounts: Counter[Rate | None] = Counter()
    for item in items:
        amounts[item.rate] += item.amount
    return sum((amount * rate.price for rate, amount in amounts.items() if rate), Fraction(0))


def weights_of(rates: Iterable[Rate], currency: str | None) -> tuple[dict[Rate, int], int]:
    """The rates' prices in minor units, as numerators and their common denominator."""
    prices = {rate: rate.price for rate in rates}
    denominator = lcm(*(price.denominator for price in prices.values()))
    scale = denominator * minor_units(currency or "")
    return {rate: int(price * scale) for rate, price in prices.items()}, denominator


class Rater:
    """Finds rates, and remembers the cards that it took them from."""

    def __init__(self, prices: Prices) -> None:
        self.prices = prices
        self._cards: set[Card] = set()
        self._card_at = cache(prices.card_at)
        self.rate = lru_cache(_CACHED_RATES)(self._rate)

    def _rate(
        self,
        at: Instant,
        resource: str,
        cluster: str,
        basis: str,
        queue: str,
        node_class: str,
        tenant: str,
    ) -> Rate | None:
        if (card := self._card_at(cluster, at)) is None:
            return None
        self._cards.add(card)
        paths = self.prices.paths.get(cluster)
        path = paths.path(queue, at) if paths else ()
        return card.rate(resource, basis, queue, node_class, self.prices.units, tenant, path)

    def currency(self) -> str | None:
        return one_currency(sorted(self._cards, key=lambda card: (card.valid_from, card.name)))


@lru_cache(_CACHED_CARDS)
def _cached_card(name: str, spec: bytes, created: Instant, removed: Instant, units: Units) -> Card:
    """Every card that there has been is loaded for each answer, and most never change."""
    return read_card(name, msgspec.json.decode(spec), created, removed, units)


async def load_prices(connection: Connection, units: Units | None = None) -> Prices:
    """By default in the units that the ledger knows now."""
    units = units or await load_units(connection)
    cards = defaultdict(list)
    for record in await records_of(connection, RateCardFact.kind):
        if isinstance(record.fact, RateCardFact):
            removed = FOREVER if record.removed is None else record.removed
            # A card of version 0.1 keeps its meaning: its other rates without a unit are per 1.
            own = STANDARD if record.rules == 1 else units
            spec = msgspec.json.encode(record.fact.spec)
            card = _cached_card(record.name, spec, record.created, removed, own)
            cards[record.cluster].append(card)
    paths = {}
    for cluster, its_cards in cards.items():
        if tops := {key.queue for card in its_cards for key in card.rates if key.subtree}:
            paths[cluster] = QueuePaths(await load_parents(connection, cluster), tops)
    return Prices(dict(cards), units, paths)


async def charges(
    connection: Connection, query: UsageQuery, horizon: Instant, prices: Prices
) -> Charges:
    """The query's usage, split wherever its price differs. Raises `PricingError`."""
    rater, items = Rater(prices), []
    async for batch in rated_groups(connection, query, horizon, rater):
        items += [
            Charge(key, period, start, end, sys.intern(resource), amount, rate)
            for key, rated in batch
            for period, start, end, resource, amount, rate in rated
        ]
    return Charges(rater.currency(), items)


async def rated_groups(
    connection: Connection, query: UsageQuery, horizon: Instant, rater: Rater
) -> AsyncIterator[list[RatedGroup]]:
    """Sorted by key, so that rounding breaks ties in the same way every time."""
    if len(query.boundaries) < 2:
        return
    prices = rater.prices
    start, end = query.boundaries[0], query.boundaries[-1]
    named = [key for card in prices.during(start, end) for key in card.rates]
    queues = {key.queue for key in named}
    if has_subtrees := any(key.subtree for key in named):
        queues.update(*(paths.queues for paths in prices.paths.values()))
    finer = replace(
        query,
        boundaries=sorted({*query.boundaries, *prices.changes(start, end)}),
        by=(*query.by, "cluster", "basis"),
        apart={
            "queue": queues,
            "node_class": {key.node_class for key in named},
            "tenant": {key.tenant for key in named},
        },
    )
    cuts = finer.boundaries
    periods = [bisect_right(query.boundaries, at) - 1 for at in cuts]
    moved = MovedQueues(connection, finer, horizon, prices.paths)
    spans = [(periods[at], *span) for at, span in enumerate(pairwise(cuts))]
    key: tuple[str, ...] = ()
    rate_of = rater.rate
    async for batch in grouped_figures(connection, finer, horizon):
        groups: list[RatedGroup] = []
        for names, usage in batch:
            if names[:-5] != key:  # Equal keys share one tuple, which saves memory.
                key = names[:-5]
            cluster, basis, queue, node_class, tenant = names[-5:]
            split = await moved.figures(cluster, queue) if has_subtrees else None
            rated = []
            for resource, index, amount in usage:
                period, first, last = spans[index]
                parts = split and split.get((names, resource, index))
                for start, end, part in parts or ((first, last, amount),):
                    rate = rate_of(start, resource, cluster, basis, queue, node_class, tenant)
                    rated.append((period, start, end, resource, part, rate))
            groups.append((key, rated))
        yield groups


@dataclass
class Spend:
    usage: Resources = field(default_factory=dict)
    unpriced: Resources = field(default_factory=dict)
    """The part of `usage` that has no rate, and so is not in `cost`."""
    cost: Fraction = Fraction(0)


class Priced(NamedTuple):
    currency: str | None
    """None if no card applied to any of the usage."""
    spends: dict[tuple[str, ...], list[Spend]]
    """By the values of the query's `by`: one for each of its periods."""


async def priced(
    connection: Connection,
    query: UsageQuery,
    horizon: Instant,
    prices: Prices | None = None,
) -> Priced:
    """Usage and exact cost for any query. Raises `PricingError`.

    It does not stop at the watermark: past it, running pods are assumed to keep running.
    """
    found = await charges(connection, query, horizon, prices or await load_prices(connection))
    spends: dict[tuple[str, ...], list[Spend]] = {}
    for key, period, _, _, resource, amount, rate in map(msgspec.structs.astuple, found.items):
        if key not in spends:
            spends[key] = [Spend() for _ in query.boundaries[1:]]
        spend = spends[key][period]
        spend.usage[resource] = spend.usage.get(resource, 0) + amount
        if rate:
            spend.cost += amount * rate.price
        else:
            spend.unpriced[resource] = spend.unpriced.get(resource, 0) + amount
    return Priced(found.currency, spends)
