"""Template filters that format the API's numbers and times. They never change a value."""

from collections.abc import Callable, Mapping
from datetime import datetime
from decimal import Decimal
from fractions import Fraction
from typing import Any
from zoneinfo import ZoneInfo

from queueledger.domain.errors import InputError
from queueledger.domain.gap_notes import loss_note
from queueledger.domain.instants import zone_named
from queueledger.domain.quantities import NANO, parse_quantity
from queueledger.domain.queues.holders_text import holders_text
from queueledger.domain.share_notes import gap_effect, share_title, share_working
from queueledger.domain.units import (
    by_interest,
    duration_text,
    readable_quantity,
    short_name,
    units_of,
)
from queueledger.domain.usage_table import rounding_of

NOTHING = "\N{EN DASH}"


def figure(text: str | int | Decimal | None) -> str:
    """Add thousands separators, and keep every digit."""
    return NOTHING if text is None else f"{Decimal(text):,f}"


def percent(part: str | Decimal, whole: str | Decimal) -> str:
    """Only all is 100%, and only nothing is 0%."""
    if not Decimal(whole):
        return NOTHING
    ratio = Decimal(part) / Decimal(whole)
    text = f"{ratio:.0%}"
    return (
        text
        if ratio in (0, 1)
        else {"0%": "<1%", "100%": ">99%" if ratio < 1 else text}.get(text, text)
    )


def hours(amounts: Mapping[str, str], resource: str, answer: Mapping[str, Any]) -> str:
    return figure(hours_of(resource, amounts.get(resource, "0"), answer))


def hours_of(resource: str, unit_seconds: str, answer: Mapping[str, Any]) -> str:
    return units_of(answer).hours_of(resource, unit_seconds)


def hours_unit(resource: str, answer: Mapping[str, Any]) -> str:
    return units_of(answer).hours_unit(resource)


def amount(text: str | None) -> Fraction | None:
    """Parse a quantity or a decimal into base units."""
    try:
        return None if text is None else Fraction(parse_quantity(text), NANO)
    except InputError:  # No cluster is this large, so treat it as no limit.
        return None


def quantity(text: str | None) -> str:
    return readable_quantity(text) or NOTHING


def resource_name(resource: str) -> str:
    return "Memory" if resource == "memory" else short_name(resource)


def moment(text: str | None, zone: ZoneInfo, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
    return datetime.fromisoformat(text).astimezone(zone).strftime(pattern) if text else NOTHING


def month_name(month: str) -> str:
    return f"{datetime.fromisoformat(f'{month}-01'):%B %Y}"


def duration(seconds: float | None) -> str:
    return NOTHING if seconds is None else duration_text(seconds, " ")


def meter(**values: Fraction | Decimal | str | int | None) -> dict[str, float | None]:
    """Each value as a percentage of the largest, for drawing them on one bar."""
    known = {name: Fraction(value) for name, value in values.items() if value is not None}
    end = max(known.values(), default=0) or 1
    places = {name: round(float(100 * value / end), 2) for name, value in known.items()}
    return {name: places.get(name) for name in values}


FILTERS: dict[str, Callable[..., Any]] = {
    each.__name__: each
    for each in (
        *(figure, hours, hours_of, hours_unit, amount, quantity, resource_name),
        *(by_interest, moment, month_name, duration, zone_named, loss_note, holders_text),
        *(rounding_of, percent),
        *(gap_effect, share_title, share_working),
    )
}
