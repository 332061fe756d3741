"""What each column of a header holds."""

import difflib
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from queueledger.billing.importing.cells import quoted
from queueledger.billing.importing.csv_reader import REQUIRED, heading
from queueledger.domain.errors import InputError
from queueledger.domain.units import STANDARD

MAX_RESOURCES = 64

_FIELDS = {heading(name): name for name in (*REQUIRED, "tenant", "node_class")}
_BUILT_IN = {heading(name): name for name in ("cpu", *STANDARD.names) if "*" not in name}
_HUGE_PAGES = re.compile(r"hugepages-([0-9]{1,6})([kmg])i", re.IGNORECASE)
_EXTENDED = re.compile(r"([a-z0-9-]+(?:\.[a-z0-9-]+)+)/[a-z0-9][a-z0-9._-]{0,62}", re.IGNORECASE)
_LOWER_CASE_DOMAINS = ("nvidia.com", "amd.com", "google.com", "volcano.sh")
_LIKE_A_RESOURCE = re.compile(
    r"[cgnt]pu|(?<![a-z])(mem(?!ber|o\b)|v?ram\b|cores?\b)|hugepages|nvidia", re.IGNORECASE
)


@dataclass
class Columns:
    """Positions by name."""

    fields: dict[str, int] = field(default_factory=dict)
    resources: dict[str, int] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    doubtful: list[int] = field(default_factory=list)
    """Ignored, but named like a resource: an amount in one would be lost."""
    width: int = 0


def read_header(header: Sequence[str], line: int, known: Collection[str]) -> Columns:
    """`known` are the resources in the ledger, whose letter case a header may have lost."""
    columns = Columns()
    for at, cell in enumerate(header):
        if not cell:
            continue
        columns.width = at + 1
        if name := _FIELDS.get(heading(cell)):
            found = columns.fields
        elif name := _resource(cell, known):
            found = columns.resources
        else:
            columns.ignored.append(cell)
            if _LIKE_A_RESOURCE.search(cell):
                columns.doubtful.append(at)
            continue
        if found.setdefault(name, at) != at:
            raise InputError(f"line {line}: columns {found[name] + 1} and {at + 1} are both {name}")

    absent = [key for key, name in _FIELDS.items() if name not in columns.fields]
    for cell in columns.ignored:
        for key in difflib.get_close_matches(heading(cell), absent, 1, 0.85):
            raise InputError(
                f"line {line}: is the column {quoted(cell)} meant to be {_FIELDS[key]}? "
                "Rename it, or remove it"
            )
    if not columns.resources:
        raise InputError(f"line {line}: no column is a resource, such as cpu or nvidia.com/gpu")
    if len(columns.resources) > MAX_RESOURCES:
        raise InputError(f"line {line}: more resources than the limit of {MAX_RESOURCES}")
    return columns


def _resource(cell: str, known: Collection[str]) -> str | None:
    if pages := _HUGE_PAGES.fullmatch(cell):
        return f"hugepages-{pages[1]}{pages[2].upper()}i"
    if len(cell) <= 317 and (extended := _EXTENDED.fullmatch(cell)):
        if cell in known:
            return cell
        # Case counts after the slash (huawei.com/Ascend910), unless a spreadsheet has changed it.
        keeps_case = extended[1].islower() and extended[1] not in _LOWER_CASE_DOMAINS
        same = (name for name in sorted(known) if name.lower() == cell.lower())
        return next(same, cell if keeps_case else cell.lower())
    return _BUILT_IN.get(heading(cell))
