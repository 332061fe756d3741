"""Amounts as people write them. What has two readings is refused, not guessed."""

import re
from functools import lru_cache
from typing import NamedTuple

from queueledger.billing.importing.cells import MAX_CELL, ByteUnits, DecimalMark, quoted
from queueledger.domain.errors import InputError
from queueledger.domain.quantities import NANO, decimal_text, parse_quantity

_AMOUNT = re.compile(r"\+?([0-9.,][0-9.,' ]*?) ?([A-Za-z].*)?")
_NUMBERS = {
    mark: re.compile(
        rf"([0-9]*|[1-9][0-9]{{0,2}}(?:[{group}' ][0-9]{{3}})+)(?:[{decimal}]([0-9]*))?"
    )
    for mark, decimal, group in (("point", ".", ","), ("comma", ",", "."))
}
_BYTES = re.compile(r"([kmgtp])(ib|b)", re.IGNORECASE)
_LEAST_BYTES = 2**20 * NANO


class Notation(NamedTuple):
    """How one file writes numbers."""

    delimiter: str = ","
    decimal: DecimalMark | None = None
    byte_units: ByteUnits | None = None
    is_slurm: bool = False


@lru_cache(maxsize=4096)
def read_amount(text: str, notation: Notation, is_bytes: bool = False, unit: str = "") -> str:
    """A quantity in base units, as a plain decimal. `unit` is its column's."""
    parts = _AMOUNT.fullmatch(text) if len(text) <= MAX_CELL else None
    if parts is None or not re.search("[0-9]", parts[1]):
        return decimal_text(parse_quantity(text))
    suffix = parts[2] or unit
    if is_bytes:
        suffix = _byte_suffix(suffix, notation)
    amount = parse_quantity(read_number(parts[1], notation) + suffix)
    if is_bytes and 0 < amount < _LEAST_BYTES and suffix not in ("k", "Ki", "M", "Mi"):
        raise InputError(
            f"{quoted(text)} means {decimal_text(amount)} bytes; add its unit, such as Mi or Gi"
        )
    return decimal_text(amount)


def _byte_suffix(unit: str, notation: Notation) -> str:
    """As Kubernetes writes it."""
    if notation.is_slurm and unit in tuple("KMGTP"):
        return f"{unit}i"
    if not (written := _BYTES.fullmatch(unit)):
        return unit
    letter = written[1].upper()
    if len(unit) == 3 or notation.byte_units == "binary":
        return f"{letter}i"
    if notation.byte_units == "decimal":
        return letter.replace("K", "k")
    raise InputError(
        f"{unit} can mean {letter}iB, in powers of 1,024, or powers of 1,000; "
        "say which with --byte-units binary or decimal"
    )


def read_number(text: str, notation: Notation) -> str:
    """Without grouping, and with a point for its decimal mark."""
    decimal = notation.decimal
    # Where commas separate cells, a lone point is Kubernetes' own decimal point.
    is_plain = notation.delimiter == "," or notation.is_slurm
    if not decimal and is_plain and "," not in text and text.count(".") == 1:
        decimal = "point"
    readings = {
        re.sub("[^0-9]", "", match[1]) + (f".{match[2]}" if match[2] else "")
        for mark, pattern in _NUMBERS.items()
        if decimal in (None, mark) and (match := pattern.fullmatch(text))
    }
    if len(readings) > 1:
        raise InputError(
            f"{quoted(text)} can be {' or '.join(sorted(readings))}; "
            "say which with --decimal point or comma"
        )
    if not readings:
        given = f" with a decimal {decimal}" if decimal else ""
        raise InputError(f"{quoted(text)} is not a number{given}")
    return readings.pop()
