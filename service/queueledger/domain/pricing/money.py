"""Amounts of money, and the one rule by which they are rounded.

Costs stay exact until a tenant's total is known. That total is rounded half up, once, to the
currency's minor unit, and is then shared among a statement's lines so that they add up to it.
"""

import re
from collections.abc import Callable, Sequence
from fractions import Fraction

from queueledger.domain.errors import InputError
from queueledger.domain.quantities import check_decimal

PRICE = re.compile(r"[0-9]{1,15}(\.[0-9]{1,15})?")

# ISO 4217's minor units, where they are not two digits. Closed statements depend on these, so
# they cannot come from CLDR, which differs: it gives HUF, IDR and IQD no decimals.
_PLACES = {
    **dict.fromkeys(("BIF", "CLP", "DJF", "GNF", "ISK", "JPY", "KMF", "KRW", "PYG"), 0),
    **dict.fromkeys(("RWF", "UGX", "VND", "VUV", "XAF", "XOF", "XPF"), 0),
    **dict.fromkeys(("BHD", "IQD", "JOD", "KWD", "LYD", "OMR", "TND"), 3),
}


def minor_units(currency: str) -> int:
    """How many of the smallest amount make one of the currency."""
    return int(10 ** _PLACES.get(currency, 2))


def half_up(cost: int, denominator: int) -> int:
    return (2 * cost + denominator) // (2 * denominator)


class Rounding:
    """Rounds each `cost / denominator` up or down, so that they add up to their rounded sum.

    Those with the largest remainders go up, and among equals the first.
    """

    def __init__(self, denominator: int) -> None:
        self._denominator = denominator
        self._remainders: list[int] = []

    def count(self, cost: int) -> None:
        if remainder := cost % self._denominator:
            self._remainders.append(remainder)

    def sharer(self, short: int | None = None) -> Callable[[int], int]:
        """The function that rounds the counted costs. Give it each of them once, in order.

        `short` is how many go up, if their sum has been rounded elsewhere.
        """
        denominator, remainders = self._denominator, self._remainders
        remainders.sort(reverse=True)
        if short is None:
            short = half_up(sum(remainders), denominator)
        least = remainders[short - 1] if short else denominator
        ties = short - remainders.index(least) if short else 0

        def share(cost: int) -> int:
            nonlocal ties
            whole, remainder = divmod(cost, denominator)
            if remainder == least and ties:
                ties -= 1
                return whole + 1
            return whole + (remainder > least)

        return share


def share_out(costs: Sequence[int], denominator: int, total: int | None = None) -> list[int]:
    """They add up to `total`, which is their sum rounded up or down; by default, half up."""
    if len(costs) == 1:
        return [half_up(costs[0], denominator) if total is None else total]
    rounding = Rounding(denominator)
    for cost in costs:
        rounding.count(cost)
    short = None if total is None else total - sum(cost // denominator for cost in costs)
    return list(map(rounding.sharer(short), costs))


def minor_text(minor: int, currency: str) -> str:
    places = _PLACES.get(currency, 2)
    whole, fraction = divmod(abs(minor), 10**places)
    return f"{'-' if minor < 0 else ''}{whole}" + (f".{fraction:0{places}}" if places else "")


def money_text(cost: Fraction, currency: str) -> str:
    """One exact cost on its own, rounded half up."""
    return minor_text(half_up(cost.numerator * minor_units(currency), cost.denominator), currency)


def parse_minor(text: str, currency: str) -> int:
    whole, _, decimals = check_decimal(text).partition(".")
    minor, rest = divmod(int(whole + decimals) * minor_units(currency), int(10 ** len(decimals)))
    if rest:
        raise InputError(f"{text} has more decimals than {currency} has")
    return minor
