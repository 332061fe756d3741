"""A CSV file as numbered rows of cells under a header, wherever in its top the header is."""

import csv
import io
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import BinaryIO

from queueledger.billing.importing.columns import REQUIRED, lacking_fields
from queueledger.billing.importing.slurm import is_sacct
from queueledger.domain.errors import InputError

MAX_ROW_CHARACTERS = 65536
MAX_TITLE_LINES = 100
MAX_SKIPPED_ROWS = 1_100_000
"""A spreadsheet may be saved with all its 1,048,576 rows. Each row with data allows ten more."""
MAX_SKIPPED_CHARACTERS = 2**26
"""The same for their length. Each row with data allows its own length more."""

_UNSEEN = " \t\r\n\xa0\u202f\u3000\ufeff\u200b"


class Sheet:
    """Reads `file` a row at a time."""

    def __init__(
        self, file: BinaryIO, encoding: str | None, renamed: Callable[[str], str] = str
    ) -> None:
        file.seek(0)
        head = file.read(4)
        file.seek(0)
        try:
            # Bytes that do not decode matter only in a cell that is used, where they are refused.
            self._text = io.TextIOWrapper(
                file, encoding or json.detect_encoding(head), errors="replace", newline=""
            )
        except LookupError, ValueError:
            raise InputError(f"unknown encoding {encoding!r}; try utf-8 or cp1252") from None
        self._line = self._row_line = self._row_size = 0
        self._titles: list[str] = []
        line, self.delimiter = self._find_header(renamed)
        self._written = _cells(line, self.delimiter)
        self.header, self.header_line = list(map(renamed, self._written)), self._line
        self.is_sacct = is_sacct(self.header, self.delimiter)
        # sacct quotes nothing, so a quotation mark there is part of a job's name.
        self._has_quotes = not (self.is_sacct and self.delimiter == "|") or '"' in line

    def above_header(self) -> Iterator[tuple[int, list[str]]]:
        for number, line in enumerate(self._titles, 1):
            yield number, _cells(line, self.delimiter)

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        """Each row with the line it starts on, less blank rows, comments and repeated headers."""
        self._text.seek(0)
        for _ in range(self.header_line):
            self._text.readline()
        self._line = self.header_line
        reader = csv.reader(
            self._lines(),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self._has_quotes else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,
        )
        rows_left, characters_left = MAX_SKIPPED_ROWS, MAX_SKIPPED_CHARACTERS
        self._next_row()
        try:
            for raw in reader:
                cells = [cell.strip(_UNSEEN) for cell in raw]
                is_comment = len(cells) == 1 and cells[0].startswith(("#", "```"))
                if any(cells) and not is_comment and cells != self._written:
                    rows_left, characters_left = rows_left + 10, characters_left + self._row_size
                    yield self._row_line, cells
                else:
                    rows_left, characters_left = rows_left - 1, characters_left - self._row_size
                    if rows_left < 0 or characters_left < 0:
                        raise InputError(
                            f"line {self._row_line}: the file has too many blank rows, comments "
                            "and repeated headers; remove them"
                        )
                self._next_row()
        except csv.Error as error:
            raise InputError(
                f"line {self._row_line}: a quotation mark is unclosed or misplaced ({error})"
            ) from None

    def _next_row(self) -> None:
        self._row_line, self._row_size = self._line + 1, 0

    def _lines(self) -> Iterator[str]:
        try:
            while line := self._text.readline(MAX_ROW_CHARACTERS + 1):
                self._line += 1
                self._row_size += len(line)
                if self._row_size > MAX_ROW_CHARACTERS:
                    raise InputError(
                        f"line {self._row_line}: the row is longer than the limit of "
                        f"{MAX_ROW_CHARACTERS:,} characters; is a quotation mark unclosed?"
                    )
                yield line
        except UnicodeError as error:
            raise InputError(f"the file is not {self._text.encoding}: {error}") from None

    def _find_header(self, renamed: Callable[[str], str]) -> tuple[str, str]:
        """Its line, and the delimiter that makes a header of it."""
        missing, closest = list(REQUIRED), ""
        self._next_row()
        for line in islice(self._lines(), MAX_TITLE_LINES):
            for delimiter in ",;\t|":
                with suppress(csv.Error):
                    lacking = lacking_fields(map(renamed, _cells(line, delimiter)))
                    if not lacking:
                        return line, delimiter
                    if len(lacking) < len(missing):
                        missing, closest = lacking, f"line {self._line}: "
            self._titles.append(line)
            self._next_row()
        if closest:
            raise InputError(
                f"{closest}the header has no column {', '.join(missing)}; add it, or say which "
                f"it is with --rename COLUMN={missing[0]}"
            )
        if not "".join(self._titles).strip(_UNSEEN):
            raise InputError("the file is empty")
        raise InputError(
            f"no header in the first {MAX_TITLE_LINES} lines; it must name the columns name, "
            "namespace, start, end or duration, and one for each resource"
        )


def _cells(line: str, delimiter: str) -> list[str]:
    [cells] = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip(_UNSEEN) for cell in cells]
