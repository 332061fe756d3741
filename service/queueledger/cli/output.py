"""Listings as a table, JSON or CSV. Users' text stays text in each."""

import json
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Annotated, Literal

from cyclopts import Parameter

from queueledger.domain.csv_output import csv_text

Output = Annotated[Literal["table", "json", "csv"], Parameter(name=["--output", "-o"])]

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def print_csv(header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    sys.stdout.write(csv_text(header, rows))


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], right: Collection[int] = ()
) -> None:
    """Like kubectl's: never wrapped or cut. `right` numbers the columns that hold figures."""
    from tabulate import tabulate

    cells = [[terminal_text(cell) for cell in row] for row in rows]
    print(
        tabulate(
            cells,
            [terminal_text(name) for name in header],
            tablefmt="plain",
            colalign=[
                "right" if at in right else "left" for at in range(len(header) * bool(cells))
            ],
            disable_numparse=True,
            preserve_whitespace=True,
        )
    )


def print_note(note: str) -> None:
    """Beside a listing, not in it, so that piping the listing stays clean."""
    print(terminal_text(note), file=sys.stderr)


def terminal_text(value: object) -> str:
    """A name must not be able to move the cursor or recolour the terminal."""
    return "" if value is None else _CONTROL.sub("\ufffd", str(value))
