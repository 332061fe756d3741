"""CSV output that spreadsheets read correctly, and in which no text can run as a formula."""

import codecs
import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from types import SimpleNamespace
from typing import IO

_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")


def spreadsheet_text(value: object) -> str:
    """A CSV cell that no spreadsheet will run as a formula."""
    text = "" if value is None else str(value)
    risky = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if risky and not _NUMBER.fullmatch(text) else text


def csv_lines(header: Iterable[object], rows: Iterable[Iterable[object]]) -> Iterator[str]:
    # `writerow` returns whatever the file's `write` does.
    writer = csv.writer(SimpleNamespace(write=str))
    return (writer.writerow(map(spreadsheet_text, row)) for row in chain([header], rows))


def for_spreadsheets(lines: Iterable[str], scratch: IO[bytes]) -> Iterator[bytes]:
    """UTF-8, which Excel recognizes only by a byte order mark. Plain ASCII needs none."""
    is_ascii = True
    for line in lines:
        is_ascii &= line.isascii()
        scratch.write(line.encode())
    if not is_ascii:
        yield codecs.BOM_UTF8
    scratch.seek(0)
    yield from scratch
