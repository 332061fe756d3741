"""Dividing a cluster's shared costs among its tenants, so that no minor unit is lost or made up.

A statement's shared lines are replayed, so changing a figure or a word needs new billing rules.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cache
from math import lcm
from typing import NamedTuple

from queueledger.domain.accounting.facts import Share, StatementLineFact
from queueledger.domain.accounting.holdings import Basis
from queueledger.domain.instants import Instant
from queueledger.domain.pricing.money import half_up, minor_text, minor_units, share_out
from queueledger.domain.pricing.rate_cards import CardPeriod
from queueledger.domain.pricing.sharing_policy import ALLOCATION, EVENLY, GUARANTEE, Method
from queueledger.domain.quantities import NANO, decimal_text
from queueledger.domain.units import Units

UNSHARED = "(unshared)"
"""In place of a tenant, for a cost with nobody to share among. No label can have this value."""

IDLE, UNAVAILABLE, SYSTEM, FIXED, TRUE_UP = "idle", "unavailable", "system", "fixed", "true-up"

_WEIGHT_SCALE = 10**6
"""Weights are rounded first, so that the figures on a statement are the ones that were used."""
_BASES = {ALLOCATION: Basis.ALLOCATED, GUARANTEE: Basis.GUARANTEED}


class Pool(NamedTuple):
    """One cost to share, in the time in which one card applies."""

    period: CardPeriod
    cost: str
    method: Method
    exact: Fraction
    name: str = ""


class TenantUsage(NamedTuple):
    """What a tenant held in a period, outside the system namespaces."""

    tenant: str
    basis: str
    node_class: str
    resource: str
    amount: int
    """In nano-unit-seconds."""


class Weights(NamedTuple):
    by: str
    unit: str
    of: dict[str, int]
    """In millionths, by tenant. None is zero."""
    note: str = ""
    """Why they are not those that the card asks for."""


def fixed_pools(period: CardPeriod, month_seconds: int, until: Instant) -> Iterator[Pool]:
    """Each amount in proportion to the seconds of the month, up to `until`, that the card has."""
    part = Fraction(max(min(period.end, until) - period.start, 0), month_seconds)
    for fixed in period.card.sharing.fixed:
        yield Pool(period, FIXED, fixed, Fraction(fixed.per_month) * part, fixed.name)


def round_pools(pools: Sequence[Pool], currency: str, usage: Fraction, billed: int) -> list[int]:
    """One cluster's pools of one month, in minor units.

    Each cost is rounded once, however many cards it spans. The last true-up takes whatever rounding
    has left over, here and in the tenants' own `usage`, for which they are `billed`.
    """
    scale, amounts = minor_units(currency), [0] * len(pools)
    alike = defaultdict(list)
    for index, pool in enumerate(pools):
        alike[pool.cost, pool.name].append(index)
    for indexes in alike.values():
        exact = [pools[index].exact * scale for index in indexes]
        denominator = lcm(*(each.denominator for each in exact))
        rounded = share_out([int(each * denominator) for each in exact], denominator)
        for index, amount in zip(indexes, rounded, strict=True):
            amounts[index] = amount
    if true_ups := alike.get((TRUE_UP, "")):
        whole = _rounded(usage + sum(pool.exact for pool in pools), scale)
        amounts[true_ups[-1]] += whole - billed - sum(amounts)
    return amounts


def weigh(held: Sequence[TenantUsage], period: CardPeriod, method: Method, units: Units) -> Weights:
    """If nobody has any weight, by the next of guarantee, allocation and evenly."""
    order = [GUARANTEE, ALLOCATION]
    note = ""
    for by in order[order.index(method.by) :] if method.by in order else ():
        own = [each for each in held if each.basis == _BASES[by]]
        if method.resource:
            unit, exact = units.hours_unit(method.resource), _hours(own, method.resource, units)
        else:
            unit, exact = period.card.currency, _values(own, period, units)
        rounded = {tenant: _rounded(each, _WEIGHT_SCALE) for tenant, each in exact.items()}
        if weights := {tenant: weight for tenant, weight in sorted(rounded.items()) if weight}:
            return Weights(by, unit, weights, note)
        what = f"of {method.resource}" if method.resource else "that has a price"
        note = f"no tenant had any {by if not note else 'guarantee or allocation'} {what}"
    if tenants := sorted({each.tenant for each in held}):
        return Weights(EVENLY, "tenants", dict.fromkeys(tenants, _WEIGHT_SCALE), note)
    return Weights(EVENLY, "tenants", {UNSHARED: _WEIGHT_SCALE}, "no tenant held anything")


def _hours(held: Iterable[TenantUsage], resource: str, units: Units) -> Mapping[str, Fraction]:
    hours: dict[str, Fraction] = defaultdict(Fraction)
    for each in held:
        if each.resource == resource:
            hours[each.tenant] += Fraction(each.amount, units.hour_of(resource))
    return hours


def _values(
    held: Iterable[TenantUsage], period: CardPeriod, units: Units
) -> Mapping[str, Fraction]:
    """At the general rates, so that a discount on usage is not one on shared costs too."""
    card = period.card

    @cache
    def price(basis: str, resource: str, node_class: str) -> Fraction:
        # A guarantee is on no node, so it takes the lowest price that its resource has on any.
        named = card.general_classes.get(resource, {""})
        classes = named if basis == Basis.GUARANTEED and "" not in named else {node_class}
        rates = (card.general_rate(resource, each, units) for each in classes)
        return min((rate.price for rate in rates if rate), default=Fraction(0))

    values: dict[str, Fraction] = defaultdict(Fraction)
    for each in held:
        values[each.tenant] += each.amount * price(each.basis, each.resource, each.node_class)
    return values


def divide(
    month: str, pool: Pool, amount: int, weights: Weights
) -> tuple[StatementLineFact, dict[str, StatementLineFact]]:
    """The line of a tenant without weight, and by tenant the others, rounded to add up."""
    (cluster, start, end, card), total = pool.period, sum(weights.of.values())
    whole, total_weight = minor_text(amount, card.currency), _weight_text(total)

    def line(part: int, weight: int) -> StatementLineFact:
        own = _weight_text(weight)
        return StatementLineFact(
            *("shared", month, start, end, minor_text(part, card.currency), cluster),
            card=card.name,
            reason=weights.note,
            share=Share(pool.cost, whole, weights.by, own, total_weight, weights.unit, pool.name),
        )

    parts = share_out([amount * weight for weight in weights.of.values()], total)
    lines = map(line, parts, weights.of.values(), strict=True)
    return line(0, 0), dict(zip(weights.of, lines, strict=True))


def _rounded(exact: Fraction, scale: int) -> int:
    return half_up(exact.numerator * scale, exact.denominator)


def _weight_text(weight: int) -> str:
    return decimal_text(weight * (NANO // _WEIGHT_SCALE))
