"""A capacity response as lines of hours, one for each row and resource."""

from collections.abc import Iterable, Iterator

from queueledger.domain.gap_notes import loss_column
from queueledger.domain.units import Units, by_interest, units_of
from queueledger.domain.usage_table import SHEET_PLACES, Document, names_of

FIGURES = ("capacity", "allocated", "idle", "unavailable", "overcommitted")


def resource_lines(rows: Iterable[Document]) -> Iterator[tuple[Document, str]]:
    return ((row, resource) for row in rows for resource in by_interest(row["capacity"]))


def figure_hours(row: Document, resource: str, units: Units, places: int = 2) -> list[str]:
    amounts = (row[name][resource] for name in FIGURES)
    return [
        "-" * amount.startswith("-") + units.hours_of(resource, amount.removeprefix("-"), places)
        for amount in amounts
    ]


def capacity_sheet(document: Document) -> Iterator[list[object]]:
    """The header, then the rows."""
    names, units, loss = names_of(document), units_of(document), loss_column(document)
    yield [*names, "resource", "unit", *FIGURES, "idle_cost", "currency", *loss]
    for row, resource in resource_lines(document["rows"]):
        yield [
            *map(row.get, names),
            *(resource, units.hours_unit(resource)),
            *figure_hours(row, resource, units, SHEET_PLACES),
            *(row["idle_costs"].get(resource), document["currency"], *loss.values()),
        ]
