"""Kubernetes quantities as exact integers.

An amount is a whole number of nano-units, the finest that Kubernetes keeps, so sums and
products never round or overflow.
"""

import math
import re
from collections.abc import Iterable, Mapping
from fractions import Fraction
from functools import lru_cache

from queueledger.domain.errors import InputError

NANO = 10**9
MAX_UNITS = 10**30
MAX_RESOURCE_NAME = 317
"""As in Kubernetes: a domain, a slash and a name."""

Resources = dict[str, int]
"""Resource name to amount. Shared freely, so never changed in place."""

_BINARY = {f"{letter}i": 1024**power for power, letter in enumerate("KMGTPE", 1)}
_EXPONENTS = {"n": -9, "u": -6, "m": -3, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
# The digit counts keep a hostile `1e999999999` from costing time or memory.
_QUANTITY = re.compile(
    r"(?P<number>[+-]?(?:[0-9]{1,64}(?:\.[0-9]{0,64})?|\.[0-9]{1,64}))"
    r"(?:(?P<binary>[KMGTPE]i)|[eE](?P<exponent>[+-]?[0-9]{1,3})|(?P<decimal>[numkMGTPE]))?"
)
_DECIMAL = re.compile(r"[+-]?[0-9]{1,100}(\.[0-9]{1,64})?")


def check_decimal(text: str) -> str:
    """`Fraction` and `Decimal` alone would also take `1/0`, `NaN` or `1e999999999`."""
    if not _DECIMAL.fullmatch(text):
        raise InputError(f"{text[:80]!r} is not a decimal number")
    return text


@lru_cache(maxsize=16384)
def parse_quantity(text: str) -> int:
    """The amount that `text` stands for. Like Kubernetes, rounds up to a whole nano-unit."""
    match = _QUANTITY.fullmatch(text)
    if match is None:
        raise InputError(f"{text[:80]!r} is not a Kubernetes quantity (such as 2, 500m or 1.5Gi)")
    exponent = int(match["exponent"] or _EXPONENTS.get(match["decimal"], 0))
    units: Fraction = (
        Fraction(match["number"]) * _BINARY.get(match["binary"], 1) * Fraction(10) ** exponent
    )
    if units < 0:
        raise InputError(f"{text!r} is negative")
    if units > MAX_UNITS:
        raise InputError(f"{text!r} is more than the limit of 1e30")
    return math.ceil(units * NANO)


def parse_resources(quantities: Mapping[str, object] | None, field: str) -> Resources:
    """Parse a quantity map. An error names the entry under `field`."""
    quantities, resources = quantities or {}, dict[str, int]()
    try:
        amounts = map(parse_quantity, map(str, quantities.values()))
        resources.update(zip(quantities, amounts, strict=True))
    except InputError as error:
        raise InputError(f"{field}[{list(quantities)[len(resources)]}]: {error}") from None
    return resources


@lru_cache(maxsize=16384)
def decimal_text(amount: int) -> str:
    """An amount in base units (cores, bytes, devices), as a plain decimal."""
    whole, fraction = divmod(amount, NANO)
    if not fraction:
        return str(whole)
    return f"-{decimal_text(-amount)}" if amount < 0 else f"{whole}.{fraction:09}".rstrip("0")


def decimal_texts(resources: Resources) -> dict[str, str]:
    return {name: decimal_text(resources[name]) for name in sorted(resources)} if resources else {}


def quantity_text(amount: int) -> str:
    """An amount as people write it in a manifest: 2, 500m, 16Gi."""
    for suffix, size in reversed(_BINARY.items()):
        # 1024 GPUs or cores read better without a suffix.
        if amount >= 2**20 * NANO and amount % (size * NANO) == 0:
            return f"{amount // (size * NANO)}{suffix}"
    for suffix, size in (("", NANO), ("m", 10**6), ("u", 10**3)):
        if amount % size == 0:
            return f"{amount // size}{suffix}"
    return f"{amount}n"


def quantity_texts(resources: Resources) -> dict[str, str]:
    return {name: quantity_text(resources[name]) for name in sorted(resources)}


def total(parts: Iterable[Resources]) -> Resources:
    result: Resources = {}
    for part in parts:
        if not result:
            result.update(part)
            continue
        for name, amount in part.items():
            result[name] = result.get(name, 0) + amount
    return result


def largest(parts: Iterable[Resources]) -> Resources:
    """The most of each resource in any part."""
    result: Resources = {}
    for part in parts:
        for name, amount in part.items():
            result[name] = max(result.get(name, 0), amount)
    return result


def common(first: Resources, second: Resources) -> Resources:
    """The lesser amount of each resource that is in both."""
    return {name: min(amount, second[name]) for name, amount in first.items() if name in second}


def remainder(whole: Resources, taken: Resources) -> Resources:
    """What is left of `whole`, without the resources that are used up."""
    left = {name: amount - taken.get(name, 0) for name, amount in whole.items()}
    return {name: amount for name, amount in left.items() if amount > 0}
