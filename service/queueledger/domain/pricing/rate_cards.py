"""Rate cards: which price applies to what, and when."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from fractions import Fraction
from functools import cached_property
from itertools import combinations, pairwise, product
from math import lcm
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta

from queueledger.domain.accounting.facts import Data
from queueledger.domain.accounting.holdings import Basis
from queueledger.domain.accounting.records import Timeline, put
from queueledger.domain.errors import InputError
from queueledger.domain.instants import FOREVER, HOUR, Instant, instant_of, instant_text
from queueledger.domain.pricing.money import PRICE
from queueledger.domain.pricing.queue_paths import QueuePaths
from queueledger.domain.pricing.sharing_policy import SharingPolicy, check_sharing
from queueledger.domain.quantities import parse_quantity
from queueledger.domain.units import GIB, WELL_KNOWN, Units

ANY = "*"
"""The resource of a rate for whatever has no other: tenants can invent names without end."""

_CONDITIONS = {
    "tenant": "of the tenant",
    "queue": "in the queue",
    "node_class": "on the node class",
}
"""What a rate can name, in order of precedence."""


class PricingError(InputError):
    """The cards give no single price, so none is given."""


class _RateSpec(Data, forbid_unknown_fields=True):
    resource: Annotated[str, Meta(min_length=1)]
    per_hour: str | int | float
    unit: str | int | None = None
    basis: Basis = Basis.ALLOCATED
    node_class: str = ""
    queue: str = ""
    subtree: bool = False
    tenant: str = ""


class _Dated(Data):
    valid_from: Annotated[datetime, Meta(tz=True)]


class _CardSpec(_Dated, forbid_unknown_fields=True):
    currency: str
    rates: list[_RateSpec]
    sharing: SharingPolicy = msgspec.field(default_factory=SharingPolicy)


class Selector(NamedTuple):
    """The usage that a rate is for; "" matches any."""

    resource: str
    basis: str
    queue: str = ""
    node_class: str = ""
    tenant: str = ""
    subtree: bool = False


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
    rates: Mapping[Selector, Rate] = field(default_factory=dict)
    sharing: SharingPolicy = field(default_factory=SharingPolicy)
    problem: str = ""
    """Why it cannot be used. It still applies, so that an older price is not used instead."""

    def rate(
        self,
        resource: str,
        basis: str,
        queue: str,
        node_class: str,
        units: Units = WELL_KNOWN,
        tenant: str = "",
        path: Sequence[str] = (),
    ) -> Rate | None:
        """`path` is the queue and its ancestors, nearest first."""
        queues = [(queue, False), *((top, True) for top in path)] if queue else []
        for name in (resource, ANY):
            for conditions in _by_precedence(tenant, queues, node_class):
                if found := self.rates.get(Selector(name, basis, *conditions)):
                    if found.lacks_unit:
                        return None
                    return found.per_gib if name == ANY and units.is_bytes(resource) else found
        return None

    def general_rate(self, resource: str, node_class: str, units: Units) -> Rate | None:
        """What a pod pays if no rate names its tenant or queue."""
        return self.rate(resource, Basis.ALLOCATED, "", node_class, units)

    @cached_property
    def general_classes(self) -> dict[str, set[str]]:
        """For each resource that a general rate names, the node classes that those rates name."""
        classes = defaultdict(set)
        for key in self.rates:
            if key.basis == Basis.ALLOCATED and key.resource != ANY and not key.queue + key.tenant:
                classes[key.resource].add(key.node_class)
        return dict(classes)

    @cached_property
    def denominator(self) -> int:
        """Common to the prices of all rates that `rate` can give."""
        by_the_gib = (rate.per_gib for key, rate in self.rates.items() if key.resource == ANY)
        return lcm(*(rate.price.denominator for rate in (*self.rates.values(), *by_the_gib)))

    @cached_property
    def lacking_units(self) -> set[tuple[str, str]]:
        """The resource and basis of each rate that lacks a unit."""
        return {key[:2] for key, rate in self.rates.items() if rate.lacks_unit}

    def pricing(self) -> object:
        """Equal for two cards that price everything alike."""
        prices = {key: (rate.price, rate.lacks_unit) for key, rate in self.rates.items()}
        return self.problem, self.currency, prices, self.sharing


class CardPeriod(NamedTuple):
    """An unbroken time in which one card applies."""

    cluster: str
    start: Instant
    end: Instant
    card: Card


_NAMED = sorted(product((True, False), repeat=len(_CONDITIONS)), key=sum, reverse=True)
"""Which of `_CONDITIONS` a rate names: the more, the higher its precedence."""


def _by_precedence(
    tenant: str, queues: Sequence[tuple[str, bool]], node_class: str
) -> Iterator[tuple[str, str, str, bool]]:
    for by_tenant, by_queue, by_class in _NAMED:
        if (tenant or not by_tenant) and (node_class or not by_class):
            for queue, subtree in queues if by_queue else [("", False)]:
                yield queue, node_class if by_class else "", tenant if by_tenant else "", subtree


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
        valid_from = _valid_from(spec)
        card = msgspec.convert(spec, _CardSpec)
        if not re.fullmatch("[A-Z]{3}", card.currency):
            raise InputError(
                f'the currency "{card.currency[:40]}" is not an ISO 4217 code, such as USD or EUR'
            )
        rates = _rates(name, card.rates, units)
        check_sharing(card.sharing, card.currency)
        read = Card(name, valid_from, removed, card.currency, rates, card.sharing)
        if card.sharing.shares_capacity and not read.general_classes:
            raise InputError(
                "idle and unavailable capacity cost what the general rates say, so sharing them "
                f'needs a rate for allocated usage that names a resource other than "{ANY}", '
                "and no tenant or queue"
            )
        return read
    except (msgspec.ValidationError, InputError) as error:
        return Card(name, valid_from, removed, problem=str(error))


def _valid_from(spec: object) -> Instant:
    try:
        return instant_of(msgspec.convert(spec, _Dated).valid_from)
    except msgspec.ValidationError:
        raise InputError(
            "validFrom must be a time with its zone, such as 2026-03-01T00:00:00Z"
        ) from None


def _rates(card: str, specs: Iterable[_RateSpec], units: Units) -> dict[Selector, Rate]:
    rates: dict[Selector, Rate] = {}
    for spec in specs:
        if not (isinstance(per_hour := spec.per_hour, str) and PRICE.fullmatch(per_hour)):
            raise InputError(
                f"the perHour of the rate for {spec.resource} is {per_hour!r:.40}, but must be a "
                'price in quotes, such as "1.60": only digits, with a point before any decimals'
            )
        if spec.subtree and not spec.queue:
            raise InputError(f"the rate for {spec.resource} has subtree, so it needs a queue")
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
        key = Selector(
            spec.resource, spec.basis.value, spec.queue, spec.node_class, spec.tenant, spec.subtree
        )
        if key in rates:
            raise InputError(f"two rates for {spec.resource} match the same usage")
        price = Fraction(per_hour) / (size * HOUR)
        # A free resource is free in any unit.
        rates[key] = Rate(card, per_hour, unit, price, lacks_unit and price > 0)
    _check_overlaps(rates)
    return rates


def _check_overlaps(rates: Mapping[Selector, Rate]) -> None:
    """Where two prices apply and neither is the more specific, the card must say which."""
    groups: dict[object, dict[frozenset[str], list[Selector]]] = defaultdict(dict)
    for key in rates:
        named = frozenset(name for name in _CONDITIONS if getattr(key, name))
        groups[key.resource, key.basis].setdefault(named, []).append(key)
    for group in groups.values():
        for ours, theirs in combinations(group, 2):
            if ours <= theirs or theirs <= ours:
                continue
            for one, other in product(group[ours], group[theirs]):
                if rates[one].price == rates[other].price or not (both := _overlap(one, other)):
                    continue
                if both not in rates and both._replace(subtree=True) not in rates:
                    where = " ".join(
                        f"{words} {value}"
                        for name, words in _CONDITIONS.items()
                        if (value := getattr(both, name))
                    )
                    raise InputError(
                        f"{both.resource} {where} matches two rates equally well; add a rate "
                        f"that names {'both' if len(ours | theirs) == 2 else 'all three'}"
                        + (", with subtree: true" if both.subtree else "")
                    )


def _overlap(one: Selector, other: Selector) -> Selector | None:
    """The usage that both select, if there is any."""
    pairs = (one.queue, other.queue), (one.node_class, other.node_class), (one.tenant, other.tenant)
    if any(ours and theirs and ours != theirs for ours, theirs in pairs):
        return None
    queue, node_class, tenant = (ours or theirs for ours, theirs in pairs)
    subtree = bool(queue) and all(each.subtree for each in (one, other) if each.queue)
    return Selector(one.resource, one.basis, queue, node_class, tenant, subtree)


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
    paths: Mapping[str, QueuePaths] = field(default_factory=dict)
    """For each cluster that has had a rate for a subtree."""

    def of(self, cluster: str) -> Prices:
        return replace(self, cards={cluster: self.cards.get(cluster, [])})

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

    def timeline(self, cluster: str, start: Instant, end: Instant) -> Timeline[list[Card]]:
        """The cards that apply in one cluster through [start, end), valid or not."""
        timeline: Timeline[list[Card]] = []
        for at in sorted({start, *self.of(cluster).changes(start, end)}):
            put(timeline, at, self._latest(cluster, at))
        return timeline

    @property
    def has_sharing(self) -> bool:
        """Whether any card has ever shared a cost."""
        return any(any(card.sharing.methods()) for cards in self.cards.values() for card in cards)

    def sharing_periods(self, start: Instant, end: Instant) -> list[CardPeriod]:
        """The parts of [start, end) in which a card shares a cost, by cluster and then time."""
        periods: list[CardPeriod] = []
        for cluster in sorted(self.cards):
            previous = None
            for first, last in pairwise(
                sorted({start, end, *self.of(cluster).changes(start, end)})
            ):
                card = None
                if any(any(each.sharing.methods()) for each in self._latest(cluster, first)):
                    card = self.card_at(cluster, first)
                if card and card is previous:
                    periods[-1] = periods[-1]._replace(end=last)
                elif card:
                    periods.append(CardPeriod(cluster, first, last, card))
                previous = card
        return periods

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
