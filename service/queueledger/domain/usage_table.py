"""A usage response as columns of hours, for the command line, the console and the API alike."""

from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import islice
from typing import Any

from queueledger.domain.activity.columns import SampledColumns
from queueledger.domain.gap_notes import loss_column
from queueledger.domain.units import Units, readable_quantity, units_of

Document = Mapping[str, Any]
Column = tuple[str, str]
"""A part of the response, such as `usage` or `estimated`, and a resource."""

ROUNDING = "(rounding)"
SHEET_PLACES = 6
WAITS = ("mean", "median", "p95", "longest")
INTERVAL_FIGURES = ("held", "hours", "card", "per_hour", "unit")
_PARTS = ("usage", "unpriced", "estimated", "imported")


def names_of(document: Document) -> list[str]:
    """The columns that say what a row is about."""
    stepped = any("from" in row for row in islice(document["rows"], 1))
    return [*(("from", "to") if stepped else ()), *document["by"]]


def titled_columns(document: Document, parts: Sequence[str]) -> dict[Column, str]:
    """The columns of these parts, each with its title."""
    units = units_of(document)
    return {
        (part, resource): f"{part} {units.hours_unit(resource)}".removeprefix("usage ")
        for part in parts
        for resource in document["total"][part]
    }


def hours_in(
    row: Document, columns: Mapping[Column, str], units: Units, places: int = 2
) -> list[str]:
    return [units.hours_of(name, row[part].get(name, "0"), places) for part, name in columns]


def usage_sheet(document: Document) -> Iterator[list[object]]:
    """The header, then the rows. A file has to stand alone, so it has every part."""
    names, columns = names_of(document), titled_columns(document, _PARTS)
    loss, sampled = loss_column(document), SampledColumns(document)
    activity = sampled.titles()
    yield [*names, *columns.values(), "cost", "currency", *activity, *loss]
    units = units_of(document)
    for row in document["rows"]:
        hours = hours_in(row, columns, units, SHEET_PLACES)
        last = *sampled.cells(row, SHEET_PLACES), *loss.values()
        yield [*map(row.get, names), *hours, row["cost"], document["currency"], *last]
    if rounding := rounding_of(document):
        title = [*[None] * (len(names) - 1), ROUNDING, *[None] * len(columns)]
        yield [*title, rounding, document["currency"], *[None] * len(activity), *loss.values()]


def rounding_of(document: Document) -> str | None:
    """What the rows' costs lack to add up to the total, if anything. It follows the last row."""
    rounding: str | None = None if document["next_page"] else document.get("rounding")
    return rounding if rounding and Decimal(rounding) else None


def interval_figures(row: Document, units: Units, places: int) -> list[object]:
    """The cells of `INTERVAL_FIGURES`."""
    rate = row["rate"] or {}
    hours = units.hours_of(row["resource"], row["usage"], places)
    return [readable_quantity(row["held"]), hours, *map(rate.get, INTERVAL_FIGURES[2:])]


def intervals_sheet(document: Document) -> Iterator[list[object]]:
    names = ["from", "to", "cluster", "tenant", "namespace", "queue", "job", "pod", "node_class"]
    names += ["origin", "resource"]
    yield [*names, *INTERVAL_FIGURES, "cost", "currency"]
    units = units_of(document)
    for row in document["rows"]:
        figures = interval_figures(row, units, SHEET_PLACES)
        yield [*map(row.get, names), *figures, row["cost"], document["currency"]]


def pods_sheet(document: Document) -> Iterator[list[object]]:
    names = ["cluster", "tenant", "namespace", "queue", "workload", "job", "pod", "uid"]
    names += ["node_class", "user", "started", "ended", "estimated", "seconds", "end_reason"]
    yield [*names]
    for row in document["rows"]:
        yield [row[name] for name in names]


def waits_sheet(document: Document) -> Iterator[list[object]]:
    names = names_of(document)
    yield [*names, "jobs", *(f"{name}_seconds" for name in WAITS)]
    for row in document["rows"]:
        yield [row[name] for name in (*names, "jobs", *WAITS)]


def change_text(change: Document, units: Units) -> str:
    """A part of a correction, such as `+10.00 GPU-hours allocated at 2.00`."""
    resource, usage = change["resource"], change["usage"]
    sign = "-" if usage.startswith("-") else "+"
    hours = f"{units.hours_of(resource, usage.removeprefix('-'))} {units.hours_unit(resource)}"
    per = "" if change["unit"] == "1" else f"/{change['unit']}"
    return f"{sign}{hours} {change['basis']} at {change['per_hour']}{per}"
