"""Figures in the units that people read. Usage is in resource-hours, with bytes counted in GiB."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from queueledger.domain.errors import InputError
from queueledger.domain.instants import DAY, HOUR
from queueledger.domain.quantities import NANO, Resources, parse_quantity, quantity_text

GIB = 2**30

# A node with 16 cards of 1 TiB, counted in MiB, is still below it.
_LEAST_OFFERED_BYTES = 32 * 2**20 * NANO

BYTE_PREFIXES = ("hugepages-", "memory.deviceclass/")

# A virtual Node may offer any number of these, and an offer is never taken back.
_NEVER_BYTES = (
    *("cpu", "pods", "nvidia.com/gpu", "nvidia.com/gpumem", "aliyun.com/gpu-mem"),
    *("volcano.sh/gpu-memory", "volcano.sh/vgpu-memory"),
)
_NEVER_BYTES_SUFFIXES = ("-cpu", "-percentage", "-ratio")


@dataclass(frozen=True)
class Units:
    """Which resources are counted in bytes."""

    names: frozenset[str]
    """One of `BYTE_PREFIXES` with a `*` after it stands for every name that begins so."""

    def is_bytes(self, resource: str) -> bool:
        prefix = next((each for each in BYTE_PREFIXES if resource.startswith(each)), None)
        return resource in self.names or (prefix is not None and f"{prefix}*" in self.names)

    def bytes_among(self, resources: Iterable[str]) -> list[str]:
        return sorted(filter(self.is_bytes, set(resources)))

    def with_offered(self, resources: Iterable[str]) -> Units:
        return Units(
            self.names.union(
                name
                for name in resources
                if name not in _NEVER_BYTES and not name.endswith(_NEVER_BYTES_SUFFIXES)
            )
        )

    def hour_of(self, resource: str) -> int:
        """One resource-hour, in nano-unit-seconds."""
        return NANO * HOUR * (GIB if self.is_bytes(resource) else 1)

    def hours_text(self, resource: str, amount_seconds: int, places: int = 2) -> str:
        """Rounded half up, for display only."""
        unit, scale = self.hour_of(resource), 10**places
        whole, fraction = divmod((2 * amount_seconds * scale + unit) // (2 * unit), scale)
        return f"{whole}.{fraction:0{places}}"

    def hours_of(self, resource: str, unit_seconds: str, places: int = 2) -> str:
        """The same, from the decimal string of an API response or a statement."""
        numerator, denominator = Decimal(unit_seconds).as_integer_ratio()
        return self.hours_text(resource, numerator * NANO // denominator, places)

    def hours_unit(self, resource: str) -> str:
        return short_name(resource) + (" GiB-hours" if self.is_bytes(resource) else "-hours")


STANDARD = Units(frozenset({"memory", "ephemeral-storage", "hugepages-*"}))
"""Kubernetes' own. Version 0.1 knew no others, so its closes and cards use exactly these."""

WELL_KNOWN = Units(
    STANDARD.names
    | {
        "kubernetes.io/batch-memory",
        "kubernetes.io/mid-memory",
        "koordinator.sh/gpu-memory",
        "memory.deviceclass/*",
        "resource.katalyst.kubewharf.io/reclaimed_memory",
        "sgx.intel.com/epc",
    }
)
"""Never remove one: closes list them. Adding one makes cards that give it no unit unusable."""


def recorded_units(byte_resources: Iterable[str] | None) -> Units:
    """The units that a close or an API response lists. Version 0.1 listed none."""
    return STANDARD if byte_resources is None else Units(frozenset(byte_resources))


def units_of(document: Mapping[str, Any]) -> Units:
    """The units of an API response."""
    return recorded_units(document.get("byte_resources"))


def offered_in_bytes(capacity: Resources) -> list[str]:
    """Kubernetes gives quantities no unit, but nothing else is offered in such numbers."""
    return sorted(name for name, amount in capacity.items() if amount >= _LEAST_OFFERED_BYTES)


def is_resource(name: str) -> bool:
    """Whether a pod can request it: all but Kubernetes' own resources have a domain."""
    return name == "cpu" or STANDARD.is_bytes(name) or "/" in name


def short_name(resource: str) -> str:
    return {"cpu": "CPU", "nvidia.com/gpu": "GPU"}.get(resource, resource)


def by_interest(resources: Collection[str]) -> list[str]:
    """GPUs first, then other devices, then the rest."""
    return sorted(set(resources), key=lambda name: ("gpu" not in name, "/" not in name, name))


def readable_quantity(amount: str | None) -> str:
    """A decimal in base units, as a manifest would have it."""
    try:
        return "" if amount is None else quantity_text(parse_quantity(amount))
    except InputError:  # A sum can be beyond what any one quantity may be.
        return str(amount)


def duration_text(seconds: float, between: str = "") -> str:
    """The two largest units, as kubectl shows ages."""
    parts: list[str] = []
    left = int(seconds)
    for unit, size in (("d", DAY), ("h", HOUR), ("m", 60), ("s", 1)):
        count, left = divmod(left, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return between.join(filter(None, parts[:2])) or "0s"
