"""Rate cards: which price applies to what, and when."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from fractions import Fraction
from functools import cached_property
from itertools import product
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from queueledger.domain.accounting.facts import Data
from queueledger.domain.accounting.holdings import Basis
from queueledger.domain.errors import InputError
from queueledger.domain.instants import FOREVER, HOUR, Instant, instant_of, instant_text
from queueledger.domain.quantities import parse_quantity
from queueledger.domain.units import GIB, WELL_KNOWN, Units

ANY = "*"
"""The resource of a rate for whatever has no other: tenants can invent names without end."""


class PricingError(InputError):
    """The cards give no single price, so none is given."""


class _RateSpec(Data, forbid_unknown_fields=True):
    resource: Annotated[str, Meta(min_length=1)]
    per_hour: Annotated[str, Meta(pattern=r"^[0-9]{1,15}(\.[0-9]{1,15})?\Z")]
    unit: str | int | None = None
    basis: Basis = Basis.ALLOCATED
    node_class: str = ""
    queue: str = ""


class _Dated(Data):
    valid_from: Annotated[datetime, Meta(tz=True)]


class _CardSpec(_Dated, forbid_unknown_fields=True):
    currency: Annotated[str, Meta(pattern=r"^[A-Z]{3}\Z")]
    rates: list[_RateSpec]


@dataclass(frozen=True, eq=False)
class Rate:
    card: str
    per_hour: str
    unit: str
    price: Fraction
    """The price of one nano-unit for one second."""
    lacks_unit: bool = False
    """It is for bytes but does not say how many, so it prices nothing and `ANY` does not either."""

    @cached_property
    def per_gib(self) -> Rate:
        """A rate for `ANY` as it applies to bytes."""
        return Rate(self.card, self.per_hour, "1Gi", self.price / GIB)


@dataclass(frozen=True, eq=False)
class Card:
    name: str
    valid_from: Instant
    removed: Instant = FOREVER
    currency: str = ""
    rates: Mapping[tuple[str, str, str, str], Rate] = field(default_factory=dict)
    """By resource, basis, queue and node class; "" matches any."""
    problem: str = ""
    """Why it cannot be used. It still applies, so that an older price is not used instead."""

    def rate(
        self, resource: str, basis: str, queue: str, node_class: str, units: Units = WELL_KNOWN
    ) -> Rate | None:
        for name in (resource, ANY):
            for place in ((queue, node_class), (queue, ""), ("", node_class), ("", "")):
                if found := self.rates.get((name, basis, *place)):
                    if found.lacks_unit:
                        return None
                    return found.per_gib if name == ANY and units.is_bytes(resource) else found
        return None

    @cached_property
    def lacking_units(self) -> set[tuple[str, str]]:
        """The resource and basis of each rate that lacks a unit."""
        return {key[:2] for key, rate in self.rates.items() if rate.lacks_unit}

    def pricing(self) -> object:
        """Equal for two cards that price everything alike."""
        prices = {key: (rate.price, rate.lacks_unit) for key, rate in self.rates.items()}
        return self.problem, self.currency, prices


def read_card(
    name: str,
    spec: object,
    created: Instant = 0,
    removed: Instant = FOREVER,
    units: Units = WELL_KNOWN,
) -> Card:
    """`units` are the resources whose rates need a unit."""
    valid_from = created
    try:
        valid_from = instant_of(msgspec.convert(spec, _Dated).valid_from)
        card = msgspec.convert(spec, _CardSpec)
        return Card(name, valid_from, removed, card.currency, _rates(name, card.rates, units))
    except (msgspec.ValidationError, InputError) as error:
        return Card(name, valid_from, removed, problem=str(error))


def _rates(
    card: str, specs: Iterable[_RateSpec], units: Units
) -> dict[tuple[str, str, str, str], Rate]:
    rates: dict[Any, Rate] = {}
    queues, classes = defaultdict(list), defaultdict(list)
    for spec in specs:
        lacks_unit = spec.unit is None and units.is_bytes(spec.resource)
        # A Node may first offer a resource after the card was made; that spoils no other rate.
        if lacks_unit and WELL_KNOWN.is_bytes(spec.resource):
            raise InputError(
                f"{spec.resource} is counted in bytes, so its rate needs a unit, such as 1Gi"
            )
        if spec.unit is not None and spec.resource == ANY:
            raise InputError(f"the rate for {ANY} takes no unit: it is for 1, or for 1Gi of bytes")
        unit = "1" if spec.unit is None else str(spec.unit)
        if not (size := parse_quantity(unit)):
            raise InputError(f"the unit of the rate for {spec.resource} is zero")
        key = spec.resource, spec.basis.value, spec.queue, spec.node_class
        if key in rates:
            raise InputError(f"two rates for {spec.resource} match the same usage")
        price = Fraction(spec.per_hour) / (size * HOUR)
        # A free resource is free in any unit.
        rates[key] = Rate(card, spec.per_hour, unit, price, lacks_unit and price > 0)
        if spec.queue and not spec.node_class:
            queues[key[:2]].append(spec.queue)
        if spec.node_class and not spec.queue:
            classes[key[:2]].append(spec.node_class)
    for what, named in queues.items():
        for queue, node_class in product(named, classes[what]):
            if (*what, queue, node_class) not in rates and (
                rates[*what, queue, ""].price != rates[*what, "", node_class].price
            ):
                raise InputError(
                    f"{what[0]} in the queue {queue} on the node class {node_class} matches two "
                    "rates equally well; add a rate that names both"
                )
    return rates


def conflict(new: Card, others: Iterable[Card]) -> str | None:
    """Why `new` may not join the cards that a cluster has now."""
    if new.problem:
        return new.problem
    for other in others:
        if other.name == new.name or other.problem:
            continue
        if other.currency != new.currency:
            return f"the RateCard {other.name} is in {other.currency}; currencies cannot be mixed"
        if other.valid_from == new.valid_from:
            return f"the RateCard {other.name} has the same validFrom; delete it to replace it"
    return None


@dataclass(frozen=True)
class Prices:
    """Every card there has been, by cluster. A cluster's cards price its own usage only."""

    cards: Mapping[str, list[Card]]
    units: Units = WELL_KNOWN
    """What a rate for `ANY` prices by the GiB."""

    def changes(self, start: Instant, end: Instant) -> set[Instant]:
        """The instants within (start, end) at which a price may change."""
        return {
            at
            for cards in self.cards.values()
            for card in cards
            for at in (card.valid_from, card.removed)
            if start < at < end and card.valid_from < card.removed
        }

    def during(self, start: Instant, end: Instant) -> list[Card]:
        """The cards that apply at some time in [start, end), valid or not."""
        times = sorted({start, *self.changes(start, end)})
        found = (card for name in self.cards for at in times for card in self._latest(name, at))
        return list(dict.fromkeys(found))

    def card_at(self, cluster: str, at: Instant) -> Card | None:
        if not (latest := self._latest(cluster, at)):
            return None
        card, *others = latest
        since = instant_text(card.valid_from)
        if card.problem:
            raise PricingError(
                f"the RateCard {card.name} cannot be used: {card.problem}. "
                f"Delete it, and create a sound one with validFrom {since}"
            )
        for other in others:
            if other.pricing() != card.pricing():
                raise PricingError(
                    f"the RateCards {card.name} and {other.name} both begin at {since}; "
                    "keep exactly one card with that validFrom"
                )
        return card

    def _latest(self, cluster: str, at: Instant) -> list[Card]:
        """Of cards that begin together, the one that outlives the others has replaced them."""
        begun = [c for c in self.cards.get(cluster, ()) if c.valid_from <= at < c.removed]
        best = max(((card.valid_from, card.removed) for card in begun), default=None)
        return [card for card in begun if (card.valid_from, card.removed) == best]


def one_currency(cards: Iterable[Card]) -> str | None:
    distinct = list({card.currency: card for card in cards}.values())
    if len(distinct) > 1:
        first, other = distinct[:2]
        raise PricingError(
            f"the RateCard {first.name} is in {first.currency} and {other.name} is in "
            f"{other.currency}, and currencies cannot be mixed; replace one of them with a card "
            "of the same validFrom"
        )
    return distinct[0].currency if distinct else None
