"""The sampled figures of a usage response, as columns of hours."""

from collections.abc import Mapping
from typing import Any

from queueledger.domain.activity.split import Split
from queueledger.domain.units import units_of


class SampledColumns:
    """Three for each of `resources`, which is empty if the response has no sampled figures."""

    def __init__(self, document: Mapping[str, Any]) -> None:
        self._units = units_of(document)
        self.resources = list(document["total"].get("sampled", {}).get("unknown", ()))

    def titles(self) -> list[str]:
        units = map(self._units.hours_unit, self.resources)
        return [f"sampled {part} {unit}" for unit in units for part in Split._fields]

    def cells(self, row: Mapping[str, Any], places: int) -> list[str | None]:
        return [cell for name in self.resources for cell in self.hours(row, name, places)]

    def hours(self, row: Mapping[str, Any], resource: str, places: int) -> list[str | None]:
        """None where there is no figure, since 0 would claim a measurement."""
        amounts = (row["sampled"][part].get(resource) for part in Split._fields)
        return [amount and self._units.hours_of(resource, amount, places) for amount in amounts]
