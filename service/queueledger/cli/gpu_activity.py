"""Sampled GPU activity in the tables of `queueledger usage`."""

from queueledger.cli.output import print_note, print_table
from queueledger.domain.activity.split import Split
from queueledger.domain.activity.waste_table import waste_lines
from queueledger.domain.usage_table import Document

SAMPLED_MARK = "~"


def show_waste(document: Document) -> None:
    if lines := [
        ["-" if cell is None else cell for cell in line] for line in waste_lines(document, 2)
    ]:
        names = [name.upper() for name in (*document["by"], "resource")]
        titles = [*names, "hours", *(f"{SAMPLED_MARK}{part}" for part in Split._fields)]
        print_table(titles, lines, range(len(names), len(titles)))
        note_sampled()


def note_sampled() -> None:
    print_note(
        f"{SAMPLED_MARK} Sampled, and never billed. Unknown is time without samples, "
        "such as the current hour."
    )
