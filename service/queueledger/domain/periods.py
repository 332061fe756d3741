"""Windows, months and steps, as people name them in a time zone."""

import re
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from functools import lru_cache
from typing import Literal
from zoneinfo import ZoneInfo

from queueledger.domain.errors import InputError
from queueledger.domain.instants import HOUR, Instant, instant_of, month_start

Step = Literal["hour", "day", "week", "month"]

MAX_STEPS = 10_000
_YEARS = range(1970, 9000)


def month_of(instant: Instant, zone: ZoneInfo) -> str:
    return datetime.fromtimestamp(instant, zone).strftime("%Y-%m")


@lru_cache(maxsize=256)
def month_window(month: str, zone: ZoneInfo) -> tuple[Instant, Instant]:
    match = re.fullmatch(r"([0-9]{4})-(0[1-9]|1[0-2])", month)
    if match is None or int(match[1]) not in _YEARS:
        raise InputError(f"{month[:80]!r} is not a month from 1970 on, such as 2026-03")
    middle = instant_of(datetime(int(match[1]), int(match[2]), 15, tzinfo=zone))
    return month_start(middle, zone), month_start(middle, zone, 1)


def month_after(month: str, zone: ZoneInfo, later: int = 1) -> str:
    return month_of(month_start(month_window(month, zone)[0], zone, later), zone)


def parse_instant(text: str, zone: ZoneInfo) -> Instant:
    """An ISO 8601 date or time. One without an offset is in `zone`."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise InputError(
            f"{text[:80]!r} is not a date or time, such as 2026-03-01 or 2026-03-01T09:30:00Z"
        ) from None
    if moment.year not in _YEARS:
        raise InputError(f"{text!r} is outside the years {_YEARS[0]} to {_YEARS[-1]}")
    if moment.tzinfo is None:
        moment = moment.replace(tzinfo=zone)
        # A day begins at its first instant, even where the clocks change at midnight.
        if moment.time() != time() and moment.utcoffset() != moment.replace(fold=1).utcoffset():
            raise InputError(f"the clocks change at {text} in {zone.key}; add an offset to it")
    return instant_of(moment)


def window(
    start: str | None, end: str | None, month: str | None, zone: ZoneInfo, now: Instant
) -> tuple[Instant, Instant]:
    """By default this month. Without an end it runs to now, without a start from the month's."""
    if start is None and end is None:
        return month_window(month_of(now, zone) if month is None else month, zone)
    if month is not None:
        raise InputError("give either a month or from and to, not both")
    last = now if end is None else parse_instant(end, zone)
    first = month_start(last - 1, zone) if start is None else parse_instant(start, zone)
    if first >= last:
        raise InputError(f"from must be before {'now' if end is None else 'to'}")
    return first, last


def boundaries(start: Instant, end: Instant, step: Step | None, zone: ZoneInfo) -> list[Instant]:
    """[start, end) cut where each local hour, day, week (on Monday) or month begins."""
    cuts = [start]
    for at in _beginnings(start, step, zone) if step else ():
        if at >= end:
            break
        if at > cuts[-1]:
            cuts.append(at)
        if len(cuts) > MAX_STEPS:
            raise InputError(
                f"that is more than {MAX_STEPS} steps; take a longer step or a shorter window"
            )
    return [*cuts, end] if start < end else []


def _beginnings(at: Instant, step: Step, zone: ZoneInfo) -> Iterator[Instant]:
    day: date = datetime.fromtimestamp(at, zone).date()
    while True:
        if step == "hour":
            local = datetime.fromtimestamp(at, zone)
            at += HOUR - local.minute * 60 - local.second
        elif step == "month":
            day = (day.replace(day=1) + timedelta(31)).replace(day=1)
        else:
            day += timedelta(1 if step == "day" else 7 - day.weekday())
        yield at if step == "hour" else instant_of(datetime.combine(day, time(), zone))
