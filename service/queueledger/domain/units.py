"""Usage in the units that people read: resource-hours, with bytes counted in GiB."""

from fractions import Fraction

from queueledger.domain.instants import HOUR
from queueledger.domain.quantities import NANO

GIB = 2**30


def is_bytes(resource: str) -> bool:
    return resource in ("memory", "ephemeral-storage") or resource.startswith("hugepages-")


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
    return hours_text(resource, int(Fraction(unit_seconds) * NANO), places)


def hours_unit(resource: str) -> str:
    short = {"cpu": "CPU", "nvidia.com/gpu": "GPU"}.get(resource, resource)
    return f"{short} GiB-hours" if is_bytes(resource) else f"{short}-hours"
