"""Times and amounts as spreadsheets write them. What has two readings is refused, not guessed."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from typing import Literal
from zoneinfo import ZoneInfo

from dateutil import parser

from queueledger.domain.errors import InputError
from queueledger.domain.instants import Instant, instant_of
from queueledger.domain.quantities import NANO, decimal_text, parse_quantity
from queueledger.domain.units import WELL_KNOWN, Units

DateOrder = Literal["dmy", "mdy", "ymd"]
DecimalMark = Literal["point", "comma"]
ClockChange = Literal["earlier", "later"]

FIRST_YEAR = 2000
"""Exports write 0001, 1900 or 1970 for a time that was never set."""
MAX_CELL = 80


@dataclass(frozen=True)
class Spelling:
    """How a file is written, as far as the file itself cannot say."""

    zone: ZoneInfo
    date_order: DateOrder | None = None
    decimal: DecimalMark | None = None
    dst: ClockChange | None = None
    encoding: str | None = None


def quoted(text: str) -> str:
    return repr(text if len(text) <= MAX_CELL else f"{text[:MAX_CELL]}...")


_UNIX_SECONDS = re.compile(r"[0-9]{10}(\.[0-9]+)?")
_BARE_NUMBER = re.compile(r"(?![0-9]{8}$|[0-9]{14}$)[0-9]+([.,][0-9]+)?")
_NUMERIC_DATE = re.compile(r"([0-9]{1,4})([./-]) ?([0-9]{1,2})\2 ?([0-9]{1,4})\.?(?:[T, ]+(.*))?")
_CLOCK = re.compile(r"$|[0-9]{1,2}:[0-9]|[0-9]{1,2} ?[AaPp]")
_MONTH_NAME = re.compile(r"jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec", re.IGNORECASE)
# dateutil would give UTC+3 its POSIX meaning, three hours west.
_BEFORE_OFFSET = re.compile(r"(UTC|GMT) ?(?=[+-][0-9])")
_FILLERS = datetime(2004, 1, 1), datetime(2008, 3, 2)  # noqa: DTZ001
_DIRECTIVES = {"d": "%d", "m": "%m"}


def read_time(text: str, spelling: Spelling) -> Instant:
    """Fractions of a second are dropped, as in Kubernetes' own timestamps."""
    try:
        moment = _moment(text, spelling.date_order)
        if moment.year < FIRST_YEAR:
            raise InputError(f"{quoted(text)} is before the year {FIRST_YEAR}; was it never set?")
        return instant_of(moment) if moment.tzinfo else _local(moment, text, spelling)
    except InputError:
        raise
    except ValueError, ArithmeticError:
        raise InputError(f"{quoted(text)} is not a time such as 2026-03-01T09:00:00Z") from None


def _moment(text: str, order: DateOrder | None) -> datetime:
    if len(text) > MAX_CELL:
        raise ValueError(text)
    if _UNIX_SECONDS.fullmatch(text):
        return datetime.fromtimestamp(int(text[:10]), UTC)
    if _BARE_NUMBER.fullmatch(text):
        raise InputError(
            f"{quoted(text)} is a number, perhaps a spreadsheet's serial date; "
            "format the column as yyyy-mm-dd hh:mm:ss and save the file again"
        )
    numeric = _NUMERIC_DATE.fullmatch(text)
    clock = (numeric[5] or "") if numeric else ""
    if numeric and len(numeric[1]) != 4:
        text = f"{_day(numeric[1], numeric[3], numeric[4], order)} {clock}".strip()
    # Without this, 09.30 would be taken for nine o'clock and a fraction of a second.
    if not _CLOCK.match(clock):
        raise ValueError(text)
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    if not (numeric or _MONTH_NAME.search(text)):
        raise ValueError(text)
    # dateutil fills in whatever is missing, so a whole date is one that no filler changes.
    plain = _BEFORE_OFFSET.sub("", text)
    first, second = (parser.parse(plain, default=each, tzinfos=_offset) for each in _FILLERS)
    if first != second:
        raise InputError(f"{quoted(text)} lacks its day, month or year")
    return first


@lru_cache(maxsize=4096)
def _day(first: str, second: str, third: str, order: DateOrder | None) -> date:
    directives = {**_DIRECTIVES, "y": "%Y" if len(third) == 4 else "%y"}
    readings = set()
    for each in [order] if order else ["dmy", "mdy", "ymd"]:
        with suppress(ValueError):
            pattern = " ".join(directives[letter] for letter in each)
            readings.add(datetime.strptime(f"{first} {second} {third}", pattern).date())  # noqa: DTZ007
    written = f"{first}/{second}/{third}"
    if len(readings) > 1:
        raise InputError(
            f"{written} can be {' or '.join(map(str, sorted(readings)))}; "
            "say which with --date-order dmy, mdy or ymd"
        )
    if not readings:
        raise InputError(f"{written} is not a date" + (f" in the order {order}" if order else ""))
    return readings.pop()


def _offset(name: str | None, seconds: int | None) -> tzinfo | None:
    if seconds is not None:
        return timezone(timedelta(seconds=seconds))
    if name:
        raise InputError(
            f"{name} does not name one time zone; write an offset such as -05:00, "
            "or leave it out and give --tz"
        )
    return None


def _local(moment: datetime, text: str, spelling: Spelling) -> Instant:
    first, second = (instant_of(moment.replace(tzinfo=spelling.zone, fold=n)) for n in (0, 1))
    if first == second:
        return first
    if spelling.dst:
        return (min if spelling.dst == "earlier" else max)(first, second)
    happened = "happened twice" if first < second else "never happened"
    raise InputError(
        f"{quoted(text)} {happened} in {spelling.zone.key}, as the clocks changed; "
        "check --tz, write the time with its offset, or choose with --dst earlier or later"
    )


_AMOUNT = re.compile(r"\+?([0-9.,][0-9.,' ]*?) ?([A-Za-z].*)?")
_NUMBERS = {
    mark: re.compile(
        rf"([0-9]*|[1-9][0-9]{{0,2}}(?:[{group}' ][0-9]{{3}})+)(?:[{decimal}]([0-9]*))?"
    )
    for mark, decimal, group in (("point", ".", ","), ("comma", ",", "."))
}
_LEAST_BYTES = 2**20 * NANO


@lru_cache(maxsize=4096)
def read_amount(
    text: str, resource: str, decimal: DecimalMark | None, delimiter: str, units: Units = WELL_KNOWN
) -> str:
    """A Kubernetes quantity in base units, as a plain decimal."""
    parts = _AMOUNT.fullmatch(text) if len(text) <= MAX_CELL else None
    if parts is None or not re.search("[0-9]", parts[1]):
        return decimal_text(parse_quantity(text))
    number, suffix = parts[1], parts[2] or ""
    # Where commas separate cells, a lone point is Kubernetes' own decimal point.
    if not decimal and delimiter == "," and "," not in number and number.count(".") == 1:
        decimal = "point"
    readings = {
        re.sub("[^0-9]", "", match[1]) + (f".{match[2]}" if match[2] else "")
        for mark, pattern in _NUMBERS.items()
        if decimal in (None, mark) and (match := pattern.fullmatch(number))
    }
    if len(readings) > 1:
        raise InputError(
            f"{quoted(text)} can be {' or '.join(sorted(readings))}; "
            "say which with --decimal point or comma"
        )
    if not readings:
        given = f" with a decimal {decimal}" if decimal else ""
        raise InputError(f"{quoted(text)} is not a number{given}")
    amount = parse_quantity(readings.pop() + suffix)
    is_tiny = 0 < amount < _LEAST_BYTES and suffix not in ("k", "Ki", "M", "Mi")
    if is_tiny and units.is_bytes(resource):
        raise InputError(
            f"{quoted(text)} means {decimal_text(amount)} bytes; add its unit, such as Mi or Gi"
        )
    return decimal_text(amount)
