"""The jobs that waste most, with a line for each job and kind of GPU."""

from collections.abc import Iterator, Mapping
from typing import Any

from queueledger.domain.activity.split import Split
from queueledger.domain.units import STANDARD
from queueledger.domain.usage_table import SHEET_PLACES


def waste_lines(document: Mapping[str, Any], places: int) -> Iterator[list[object]]:
    """The values of `by`, the resource, and the hours allocated, used, idle and unknown."""
    for row in document["rows"]:
        parts = [row["usage"], *(row["sampled"][part] for part in Split._fields)]
        for name in row["usage"]:
            hours = (STANDARD.hours_of(name, p[name], places) if name in p else None for p in parts)
            yield [*map(row.get, document["by"]), name, *hours]


def waste_sheet(document: Mapping[str, Any]) -> Iterator[list[object]]:
    sampled = (f"sampled {part} hours" for part in Split._fields)
    yield [*document["by"], "resource", "allocated hours", *sampled]
    yield from waste_lines(document, SHEET_PLACES)
