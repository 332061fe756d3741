"""Usage in the units that people read: resource-hours, with bytes counted in GiB."""

from queueledger.domain.instants import HOUR
from queueledger.domain.quantities import NANO

GIB = 2**30


def is_bytes(resource: str) -> bool:
    return resource in ("memory", "ephemeral-storage") or resource.startswith("hugepages-")


def hours_text(resource: str, amount_seconds: int, places: int = 2) -> str:
    """Rounded half up, for display only."""
    unit = NANO * HOUR * (GIB if is_bytes(resource) else 1)
    whole, fraction = divmod((2 * amount_seconds * 10**places + unit) // (2 * unit), 10**places)
    return f"{whole}.{fraction:0{places}}"
