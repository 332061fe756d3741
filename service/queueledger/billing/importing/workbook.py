"""A program that writes the workbook on its standard input as CSV, within given limits."""

import csv
import os
import re
import resource
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from itertools import islice

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    MergedCellsNotSupported,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from queueledger.billing.importing.columns import lacking_fields
from queueledger.billing.importing.csv_reader import MAX_TITLE_LINES
from queueledger.domain.errors import InputError

# A time is stored as a fraction of a day, which may fall just short of its second.
_ROUNDING = timedelta(milliseconds=5)
_THREE_DECIMALS = re.compile(r"\.[0-9]{3}$")
_LINE_BREAK = re.compile(r"\r\n?|\n")


def _text(value: object, mark: str) -> str:
    match value:
        case CellError():
            return value.value
        case float():
            # A fourth decimal, so that only a cell of text can leave 1.234 in doubt.
            return _THREE_DECIMALS.sub(r"\g<0>0", f"{value:.15g}").replace(".", mark)
        case datetime():
            return (value + _ROUNDING).isoformat(" ", "seconds")
        case date() | time():
            return value.isoformat()
        case timedelta():
            return f"{value.total_seconds():f}s"
    # Another control character, so that each row is one line and errors give its number.
    return _LINE_BREAK.sub("\v", str(value))


def _rows(sheet: CalamineSheet, mark: str = ".") -> Iterator[list[str]]:
    """A cell that is merged down a column applies to each of its rows."""
    if not sheet.start:
        return
    first_column, last_rows = sheet.start[1], {}
    with suppress(MergedCellsNotSupported):
        last_rows = {top: bottom[0] for top, bottom in sheet.merged_cell_ranges}
    merged: dict[int, tuple[int, str]] = {}
    rows: Iterator[Sequence[object]] = sheet.iter_rows(preserve_errors=True)
    for number, row in enumerate(rows):
        cells = [_text(value, mark) for value in row]
        for at, cell in enumerate(cells if last_rows else ()):
            if last := last_rows.get((number, first_column + at)):
                merged[at] = last, cell
            elif at in merged and number <= merged[at][0]:
                cells[at] = merged[at][1]
        yield cells


def _chosen(book: CalamineWorkbook, wanted: str) -> str:
    """The sheet that is named, or else the only visible one, or the only one with a header."""
    names = [
        each.name
        for each in book.sheets_metadata
        if each.typ == SheetTypeEnum.WorkSheet
        and (wanted or each.visible == SheetVisibleEnum.Visible)
    ]
    found = [name for name in names if wanted in ("", name)]
    if len(found) > 1:
        found = [
            name
            for name in found
            if _has_header(book.get_sheet_by_name(name, load_merged_cells=True))
        ]
    if len(found) != 1:
        listed = ", ".join(map(repr, (found or names)[:20]))
        raise InputError(f"the workbook has the sheets {listed}; name one with --sheet")
    return found[0]


def _has_header(sheet: CalamineSheet) -> bool:
    return any(not lacking_fields(row) for row in islice(_rows(sheet), MAX_TITLE_LINES))


def main(memory: str, seconds: str, size: str, wanted: str, decimal_mark: str) -> None:
    limits = {resource.RLIMIT_DATA: memory, resource.RLIMIT_CPU: seconds}
    for kind, limit in {**limits, resource.RLIMIT_FSIZE: size, resource.RLIMIT_CORE: "0"}.items():
        resource.setrlimit(kind, (int(limit), int(limit)))
    try:
        # The parent's buffer may have left the shared position anywhere.
        sys.stdin.buffer.raw.seek(0)  # type: ignore[union-attr]
        book = CalamineWorkbook.from_filelike(sys.stdin.buffer)
        sheet = book.get_sheet_by_name(_chosen(book, wanted), load_merged_cells=True)
        csv.writer(sys.stdout, delimiter="\t").writerows(_rows(sheet, decimal_mark))
    except (CalamineError, InputError) as error:
        unread = f"this is not a workbook that can be read ({error}); save it as CSV, or unpack it"
        print(error if isinstance(error, InputError) else unread, file=sys.stderr)
        sys.exit(os.EX_DATAERR)


if __name__ == "__main__":
    main(*sys.argv[1:])
