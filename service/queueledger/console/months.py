"""Month arithmetic for the console's previous and next links."""

import time
from zoneinfo import ZoneInfo

from queueledger.domain.instants import month_start
from queueledger.domain.periods import month_of, month_window


def this_month(zone: ZoneInfo) -> str:
    return month_of(int(time.time()), zone)


def month_after(month: str, zone: ZoneInfo, later: int = 1) -> str:
    return month_of(month_start(month_window(month, zone)[0], zone, later), zone)
