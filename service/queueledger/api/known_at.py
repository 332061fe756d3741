"""What the routes that read the past share: the access log, and `known-at`."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from zoneinfo import ZoneInfo

from queueledger.api.authorization import Caller
from queueledger.api.backend import Backend
from queueledger.api.request_slots import current_slots
from queueledger.audit.known_at import known_at
from queueledger.domain.instants import instant_text
from queueledger.domain.periods import parse_instant
from queueledger.store.database import Connection

# Its own level, so that a quieter service still says who has read what.
_access_log = logging.getLogger("queueledger.audit.access")
_access_log.setLevel(logging.INFO)


def log_read(caller: Caller, what: str) -> None:
    """Call it before authorization, so that refused attempts are logged too."""
    _access_log.info("audit: %r asked for %r", caller.name, what)


@asynccontextmanager
async def snapshot_known_at(
    backend: Backend, caller: Caller, text: str | None, zone: ZoneInfo, *, whole: bool = False
) -> AsyncIterator[tuple[Connection, dict[str, object]]]:
    """The ledger as known at that time, or else now, and the response fields that say which."""
    if text is None:
        async with backend.database.snapshot() as ledger:
            yield ledger, {}
        return
    instant = parse_instant(text, zone)
    log_read(caller, f"the ledger as known at {instant_text(instant)}")
    slots = current_slots.get()
    await slots.take(slots.limiters.refolds)
    async with known_at(backend.database, instant, whole=whole) as known:
        yield known.ledger, {"known_at": instant_text(instant), "final": known.is_final}
