"""What the readers of all kinds of cell share."""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal
from zoneinfo import ZoneInfo

from queueledger.domain.errors import InputError

DateOrder = Literal["dmy", "mdy", "ymd"]
DecimalMark = Literal["point", "comma"]
ClockChange = Literal["earlier", "later"]
ByteUnits = Literal["binary", "decimal"]
Repeats = Literal["count", "skip"]

MAX_CELL = 80


@dataclass(frozen=True)
class Spelling:
    """How a file is written, as far as the file itself cannot say."""

    zone: ZoneInfo
    date_order: DateOrder | None = None
    decimal: DecimalMark | None = None
    dst: ClockChange | None = None
    encoding: str | None = None
    byte_units: ByteUnits | None = None
    repeats: Repeats | None = None
    sheet: str | None = None
    namespace: str | None = None
    """For rows that name none."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """For columns and node classes. The keys are case-folded."""

    def renamed(self, name: str) -> str:
        return self.renames.get(name.casefold(), name)


def quoted(text: str) -> str:
    return repr(text if len(text) <= MAX_CELL else f"{text[:MAX_CELL]}...")


def required(text: str) -> str:
    if not text:
        raise InputError("it is empty")
    return text


def plain(text: str) -> str:
    """Full-width letters and digits, and no-break spaces, as their usual selves."""
    if text.isascii() or any(unicodedata.category(each) == "No" for each in text):
        return text  # 10² is not 102.
    return unicodedata.normalize("NFKC", text)
