"""Printing tables, JSON and CSV, with user-supplied text escaped for each."""

import io
import json
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Annotated, Literal

from cyclopts import Parameter
lazy from tabulate import tabulate

from queueledger.domain.csv_output import csv_lines, for_spreadsheets

Output = Annotated[
    Literal["table", "json", "csv"], Parameter(name=["--output", "-o"], help="The output format.")
]

# YAML also ends a comment at U+2028 and U+2029, and refuses U+FFFE and U+FFFF.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]")


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def print_csv(header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.writelines(for_spreadsheets(csv_lines(header, rows), io.BytesIO()))


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], right: Collection[int] = ()
) -> None:
    """Print a table as kubectl does, without wrapping. `right` lists the right-aligned columns."""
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
    """Print to standard error, so that the note stays out of piped output."""
    print(terminal_text(note), file=sys.stderr)


def terminal_text(value: object) -> str:
    """Replace control characters, so that a name cannot send escape codes to the terminal."""
    return "" if value is None else _CONTROL.sub("\ufffd", str(value))
