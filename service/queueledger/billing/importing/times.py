"""Times as spreadsheets write them. What has two readings is refused, not guessed."""

import re
from collections.abc import Iterable, Set
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from typing import get_args

from dateutil import parser

from queueledger.billing.importing.cells import MAX_CELL, DateOrder, Spelling, quoted
from queueledger.domain.errors import InputError
from queueledger.domain.instants import Instant, instant_of

FIRST_YEAR = 2000
"""Exports write 0001, 1900 or 1970 for a time that was never set."""
ANY_ORDER: frozenset[DateOrder] = frozenset(get_args(DateOrder))

_ISO = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:[0-9]")
_UNIX_TIME = re.compile(r"[0-9]{10}([0-9]{3}){0,3}(\.[0-9]+)?")
_BARE_NUMBER = re.compile(r"(?![0-9]{8}$|[0-9]{14}$)[0-9]+([.,][0-9]+)?")
_NUMERIC_DATE = re.compile(r"([0-9]{1,4})([./-]) ?([0-9]{1,2})\2 ?([0-9]{1,4})\.?(?:[T, ]+(.*))?")
_CLOCK = re.compile(r"$|[0-9]{1,2}:[0-9]|[0-9]{1,2} ?[AaPp]")
_MONTH_NAME = re.compile(r"jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec", re.IGNORECASE)
# dateutil would give UTC+3 its POSIX meaning, three hours west.
_BEFORE_OFFSET = re.compile(r"(UTC|GMT) ?(?=[+-][0-9])")
_FILLERS = datetime(2004, 1, 1), datetime(2008, 3, 2)  # noqa: DTZ001
_DIRECTIVES = {"d": "%d", "m": "%m"}
_MIXED = "the file mixes date orders"


def date_orders(cells: Iterable[tuple[int, str]], this_year: int) -> frozenset[DateOrder]:
    """The orders that fit every date such as 01/02/2026. `cells` come with their lines.

    None fits once a date begins with its year: a spreadsheet that has converted only some of a
    column may have swapped their days and months.
    """
    orders, witness = ANY_ORDER, ""
    for line, text in cells:
        if len(text) > MAX_CELL or not (numeric := _NUMERIC_DATE.fullmatch(text)):
            continue
        fitting: set[DateOrder] = set()
        if len(numeric[1]) != 4:
            readings = _readings(numeric[1], numeric[3], numeric[4])
            fitting = {order for order, day in readings.items() if day.year <= this_year}
            if not fitting:
                continue  # It is reported with the other bad cells.
        elif not witness:
            return frozenset()
        if not orders & fitting:
            raise InputError(
                f"{_MIXED}: line {line} has {quoted(text)}, but {witness}; write them all alike"
            )
        if not (witness and orders <= fitting):
            orders, witness = orders & fitting, f"line {line} has {quoted(text)}"
    return orders


def read_time(text: str, spelling: Spelling, orders: Set[DateOrder] = ANY_ORDER) -> Instant:
    """Fractions of a second are dropped, as in Kubernetes' own timestamps."""
    try:
        moment = _moment(text, {spelling.date_order} if spelling.date_order else orders)
        if moment.year < FIRST_YEAR:
            raise InputError(f"{quoted(text)} is before the year {FIRST_YEAR}; was it never set?")
        return instant_of(moment) if moment.tzinfo else _local(moment, text, spelling)
    except InputError:
        raise
    except ValueError, ArithmeticError:
        raise InputError(f"{quoted(text)} is not a time such as 2026-03-01T09:00:00Z") from None


def _moment(text: str, orders: Set[DateOrder]) -> datetime:
    if len(text) > MAX_CELL:
        raise ValueError(text)
    if _ISO.match(text):  # The usual form, which can be none of those below.
        try:
            return datetime.fromisoformat(text)
        except ValueError:
            pass
    if _UNIX_TIME.fullmatch(text):
        return datetime.fromtimestamp(int(text[:10]), UTC)
    if _BARE_NUMBER.fullmatch(text):
        raise InputError(
            f"{quoted(text)} is a number, perhaps a spreadsheet's serial date, which may be "
            "rounded and may count from 1900 or 1904; import the workbook itself, or "
            "format the column as yyyy-mm-dd hh:mm:ss and save the file again"
        )
    numeric = _NUMERIC_DATE.fullmatch(text)
    clock = (numeric[5] or "") if numeric else ""
    if numeric and len(numeric[1]) != 4:
        text = f"{_day(numeric[1], numeric[3], numeric[4], orders)} {clock}".strip()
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
def _readings(first: str, second: str, third: str) -> dict[DateOrder, date]:
    directives = {**_DIRECTIVES, "y": "%Y" if len(third) == 4 else "%y"}
    readings = {}
    for each in ANY_ORDER:
        with suppress(ValueError):
            pattern = " ".join(directives[letter] for letter in each)
            readings[each] = date.strptime(f"{first} {second} {third}", pattern)
    return readings


def _day(first: str, second: str, third: str, orders: Set[DateOrder]) -> date:
    written = f"{first}/{second}/{third}"
    if not orders:
        raise InputError(
            f"{_MIXED}: {written} is here, but other dates begin with the year; "
            "write them all alike, or give --date-order"
        )
    readings = {day for order, day in _readings(first, second, third).items() if order in orders}
    if len(readings) > 1:
        raise InputError(
            f"{written} can be {' or '.join(map(str, sorted(readings)))}; "
            "say which with --date-order dmy, mdy or ymd"
        )
    if not readings:
        raise InputError(f"{written} is not a date in the order {' or '.join(sorted(orders))}")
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
    first = instant_of(moment.replace(tzinfo=spelling.zone, fold=0))
    second = instant_of(moment.replace(tzinfo=spelling.zone, fold=1))
    if first == second:
        return first
    if spelling.dst:
        return (min if spelling.dst == "earlier" else max)(first, second)
    happened = "happened twice" if first < second else "never happened"
    raise InputError(
        f"{quoted(text)} {happened} in {spelling.zone.key}, as the clocks changed; "
        "check --tz, write the time with its offset, or choose with --dst earlier or later"
    )
