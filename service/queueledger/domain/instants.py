"""Instants: whole seconds since 1970 UTC, the resolution of Kubernetes' own timestamps."""

from datetime import UTC, datetime
from functools import lru_cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from queueledger.domain.errors import InputError

Instant = int

FOREVER: Instant = 253_370_764_800
"""The start of the year 9999: the end of whatever has not ended."""

HOUR = 3600
DAY = 24 * HOUR
CLOCK_SKEW_SECONDS = 60
"""The most that two of a cluster's clocks may differ."""


def instant_of(moment: datetime) -> Instant:
    """The instant of a zoned time, held within 1970 and `FOREVER`."""
    instant = int(moment.timestamp())
    return 0 if instant < 0 else FOREVER if instant > FOREVER else instant


def moment_of(instant: Instant) -> datetime:
    return datetime.fromtimestamp(instant, UTC)


@lru_cache(maxsize=1024)
def instant_text(instant: Instant) -> str:
    return moment_of(instant).strftime("%Y-%m-%dT%H:%M:%SZ")


def zone_named(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except ZoneInfoNotFoundError, ValueError, OSError:
        raise InputError(
            f"unknown time zone {name[:80]!r}; use an IANA name such as UTC or America/New_York"
        ) from None


def month_start(instant: Instant, zone: ZoneInfo, later: int = 0) -> Instant:
    """When the month that holds `instant` began in `zone`, or the one `later` months on."""
    local = datetime.fromtimestamp(instant, zone)
    year, month = divmod(local.year * 12 + local.month - 1 + later, 12)
    return instant_of(datetime(year, month + 1, 1, tzinfo=zone))
