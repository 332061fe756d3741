"""Sampled GPU activity in the tables of `queueledger usage`."""

from collections.abc import Mapping

from queueledger.cli.output import print_note, print_table
from queueledger.domain.activity.columns import SampledColumns
from queueledger.domain.activity.split import Split
from queueledger.domain.activity.waste_table import waste_lines
from queueledger.domain.usage_table import Column, Document

_TITLES = [f"~{part}" for part in Split._fields]


def with_sampled(
    sampled: SampledColumns, cells: Mapping[Column, str], row: Document | None = None
) -> list[str]:
    """The cells, with each GPU's sampled hours after its own. Without a row, they are titles."""
    found = []
    for (_, resource), cell in cells.items():
        found.append(cell)
        if resource in sampled.resources:
            found += [each or "-" for each in sampled.hours(row, resource, 2)] if row else _TITLES
    return found


def show_waste(document: Document) -> None:
    if lines := [
        ["-" if cell is None else cell for cell in line] for line in waste_lines(document, 2)
    ]:
        names = [name.upper() for name in (*document["by"], "resource")]
        titles = [*names, "hours", *_TITLES]
        print_table(titles, lines, range(len(names), len(titles)))
        note_sampled()


def note_sampled() -> None:
    print_note(
        "~ Sampled, and never billed. Unknown is time without samples, such as the current hour."
    )
