"""A usage response as columns of hours, for the command line and the console alike."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from queueledger.domain.gap_notes import loss_column
from queueledger.domain.units import Units, units_of

Document = Mapping[str, Any]
Column = tuple[str, str]
"""A part of the response, such as `usage` or `estimated`, and a resource."""

SHEET_PLACES = 6
_PARTS = ("usage", "unpriced", "estimated", "imported")


def names_of(document: Document) -> list[str]:
    """The columns that say what a row is about."""
    stepped = any("from" in row for row in document["rows"][:1])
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
    loss = loss_column(document)
    yield [*names, *columns.values(), "cost", "currency", *loss]
    units = units_of(document)
    for row in document["rows"]:
        hours = hours_in(row, columns, units, SHEET_PLACES)
        yield [*map(row.get, names), *hours, row["cost"], document["currency"], *loss.values()]
