"""The sampled figures of a usage response, as columns of hours."""

from collections.abc import Mapping
from typing import Any

from queueledger.domain.activity.split import Split
from queueledger.domain.units import by_interest, units_of


class SampledColumns:
    """There are none if the response has no sampled figures."""

    def __init__(self, document: Mapping[str, Any]) -> None:
        self._units = units_of(document)
        resources = by_interest(document["total"].get("sampled", {}).get("unknown", ()))
        self._columns = [(part, resource) for resource in resources for part in Split._fields]

    def titles(self, mark: str) -> list[str]:
        return [f"{mark}{part} {self._units.hours_unit(name)}" for part, name in self._columns]

    def cells(self, row: Mapping[str, Any], places: int, missing: str | None) -> list[str | None]:
        """`missing` stands where there is no figure, since 0 would claim a measurement."""
        amounts = ((name, row["sampled"][part].get(name)) for part, name in self._columns)
        return [
            missing if amount is None else self._units.hours_of(name, amount, places)
            for name, amount in amounts
        ]
