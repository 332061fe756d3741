"""Amounts of money, and the one rule by which they are rounded.

Costs stay exact until a tenant's total is known. That total is rounded half up, once, to the
currency's minor unit, and is then shared among its lines so that they add up to it.
"""

from collections.abc import Sequence
from fractions import Fraction

from queueledger.domain.errors import InputError
from queueledger.domain.quantities import check_decimal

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


def share_out(costs: Sequence[int], denominator: int) -> list[int]:
    """Round each `cost / denominator` up or down, so that they add up to their rounded sum.

    Those with the largest remainders go up, and among equals the first.
    """
    shares = [cost // denominator for cost in costs]
    short = (2 * sum(costs) + denominator) // (2 * denominator) - sum(shares)
    if short:
        for index in sorted(range(len(costs)), key=lambda at: -(costs[at] % denominator))[:short]:
            shares[index] += 1
    return shares


def minor_text(minor: int, currency: str) -> str:
    places = _PLACES.get(currency, 2)
    whole, fraction = divmod(abs(minor), 10**places)
    return f"{'-' if minor < 0 else ''}{whole}" + (f".{fraction:0{places}}" if places else "")


def money_text(cost: Fraction, currency: str) -> str:
    """One exact cost on its own, rounded half up."""
    [minor] = share_out([cost.numerator * minor_units(currency)], cost.denominator)
    return minor_text(minor, currency)


def parse_minor(text: str, currency: str) -> int:
    minor = Fraction(check_decimal(text)) * minor_units(currency)
    if minor.denominator != 1:
        raise InputError(f"{text} has more decimals than {currency} has")
    return minor.numerator
