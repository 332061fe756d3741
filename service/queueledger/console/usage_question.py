"""From the Usage page's URL to a question for the API, and to a name for its download."""

from datetime import date, datetime, time, timedelta
from zoneinfo import ZoneInfo

from queueledger.api.usage import CostedGrouping
from queueledger.console.request_context import Document, PageRequest
from queueledger.domain.errors import InputError
from queueledger.domain.instants import zone_named
from queueledger.domain.periods import month_of, month_window, parse_instant
from queueledger.domain.suggestions import closest

_OF_THE_API = {field.alias or name for name, field in CostedGrouping.model_fields.items()}
_OF_THE_PAGE = {"offset", "show", "chart", "until", "through"}
_TAKEN = ("step", "sort", "limit", "page", "output", "round-rows", "grouped")
_DAY = timedelta(1)


def question_of(page_request: PageRequest) -> Document:
    """Also gives the request the zone that its URL asks for."""
    by = page_request["by"] or "tenant"
    if "," in by:
        raise InputError("by: the console groups by one dimension at a time; give only one")
    if taken := page_request.chosen(*_TAKEN):
        raise InputError(
            f"{min(taken)}: the console sets this parameter itself; remove it from the URL"
        )
    for name in foreign_parameters(page_request):
        # Ignoring a misspelt filter would give the wrong figures.
        if meant := closest(name, _OF_THE_API.union(_OF_THE_PAGE).difference(_TAKEN)):
            raise InputError(f'"{name}" is not a parameter of this page; did you mean "{meant}"?')
    if page_request["tz"]:
        page_request.zone = zone_named(page_request["tz"])
    question: Document = {**page_request.chosen(*_OF_THE_API), "by": by}
    question |= {name: page_request[name] or None for name in ("from", "to", "month")}
    if until := page_request["until"]:
        if question["to"]:
            raise InputError("give either until, which is the last day, or to, not both")
        if not (day := _day(until)):
            raise InputError(f"until: {until[:80]!r} is not a date, such as 2026-03-31")
        question["to"] = (day + _DAY).isoformat()
    if through := page_request["through"]:
        question["page"] = f"{parse_instant(through, page_request.zone)}-0"
    return question


def foreign_parameters(page_request: PageRequest) -> list[str]:
    """Such as those that a mail program adds to a link."""
    return sorted(name[:80] for name in page_request.chosen().keys() - _OF_THE_API - _OF_THE_PAGE)


def last_day(page_request: PageRequest) -> str | None:
    """For the form's field. None if the window ends at a time, which a date cannot express."""
    if not page_request["to"]:
        return page_request["until"]
    return (day - _DAY).isoformat() if (day := _day(page_request["to"])) else None


def running_through(usage: Document) -> str | None:
    """Where figures that are still growing stop. A link that carries it leads to the same ones."""
    through: str | None = usage["complete_through"]
    return through if usage["rows"] and through and through <= usage["to"] else None


def same_watermark(usage: Document) -> str | None:
    """The `page` that makes another question stop where this answer does."""
    through = running_through(usage)
    return through and f"{parse_instant(through, zone_named(usage['tz']))}-0"


def sheet_name(page_request: PageRequest, usage: Document, filters: list[str]) -> str:
    """Such as usage-allocated-by-job-vision-2026-03."""
    names = [value[:40] for values in page_request.chosen(*filters).values() for value in values]
    end = running_through(usage) or usage["to"]
    period = _period(usage["from"], end, page_request.zone)
    parts = ["usage", usage["basis"], "by", usage["by"][-1], *names[:4], period]
    if "known_at" in usage:
        parts += ["known-at", usage["known_at"]]
    return "-".join(parts)


def _period(start: str, end: str, zone: ZoneInfo) -> str:
    span = parse_instant(start, zone), parse_instant(end, zone)
    first, last = (datetime.fromtimestamp(edge, zone) for edge in span)
    if first.year >= 1970 and span == month_window(month := month_of(span[0], zone), zone):
        return month
    if first.time() == last.time() == time():
        return f"{first:%Y-%m-%d}-until-{last - _DAY:%Y-%m-%d}"
    return f"{first:%Y-%m-%dT%H%M}-to-{last:%Y-%m-%dT%H%M}"


def _day(text: str) -> date | None:
    try:
        day = date.fromisoformat(text)
    except ValueError:
        return None
    return day if date.min < day < date.max else None
