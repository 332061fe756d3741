"""Figures in the units that people read. Usage is in resource-hours, with bytes counted in GiB."""

from collections.abc import Collection
from decimal import Decimal

from queueledger.domain.errors import InputError
from queueledger.domain.instants import DAY, HOUR
from queueledger.domain.quantities import NANO, Resources, parse_quantity, quantity_text

GIB = 2**30

# A node with 16 cards of 1 TiB, counted in MiB, is still below it.
_LEAST_OFFERED_BYTES = 32 * 2**20 * NANO


def is_bytes(resource: str) -> bool:
    return resource in ("memory", "ephemeral-storage") or resource.startswith("hugepages-")


def offered_in_bytes(capacity: Resources) -> list[str]:
    """Kubernetes gives quantities no unit, but nothing else is offered in such numbers."""
    return sorted(name for name, amount in capacity.items() if amount >= _LEAST_OFFERED_BYTES)


def hour_of(resource: str) -> int:
    """One resource-hour, in nano-unit-seconds."""
    return NANO * HOUR * (GIB if is_bytes(resource) else 1)


def hours_text(resource: str, amount_seconds: int, places: int = 2) -> str:
    """Rounded half up, for display only."""
    unit = hour_of(resource)
    whole, fraction = divmod((2 * amount_seconds * 10**places + unit) // (2 * unit), 10**places)
    return f"{whole}.{fraction:0{places}}"


def hours_of(resource: str, unit_seconds: str, places: int = 2) -> str:
    """The same, from the decimal string of an answer or a statement."""
    numerator, denominator = Decimal(unit_seconds).as_integer_ratio()
    return hours_text(resource, numerator * NANO // denominator, places)


def hours_unit(resource: str) -> str:
    short = {"cpu": "CPU", "nvidia.com/gpu": "GPU"}.get(resource, resource)
    return f"{short} GiB-hours" if is_bytes(resource) else f"{short}-hours"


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
