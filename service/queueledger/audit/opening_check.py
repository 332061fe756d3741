"""Checking what a ledger keeps in place of its expired events."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable
from hashlib import sha256

from queueledger.audit.archive import Base
from queueledger.billing.opening_trust import logged_at
from queueledger.domain.errors import IntegrityError
from queueledger.opening.format import Opening
from queueledger.opening.loading import Beginning, logged_close
from queueledger.opening.stored import edges_of, stored_opening
from queueledger.store.database import Database, driver_of
from queueledger.store.event_blocks import StoredEvent
from queueledger.store.events import pages
from queueledger.store.opening_rows import load_row

OpeningCallback = Callable[[Opening, Base], None]


async def check_opening(database: Database, on_opening: OpeningCallback | None) -> None:
    """Raises `IntegrityError` or `SnapshotError`. The caller judges whose key signed it."""
    async with database.snapshot() as connection, stored_opening(connection) as opening:
        if opening is None:
            return
        driver, expiry = await driver_of(connection), opening.expiry
        edges = await asyncio.to_thread(edges_of, opening.lines())
        if await load_row(driver) != (expiry.end, opening.event, edges):
            raise IntegrityError("the table opening differs from what was signed; it was edited")
        if not await logged_at(connection, opening.event):
            raise IntegrityError(f"the log lacks the event by which {expiry.month} expired")
        if on_opening:
            on_opening(opening, Base.of(await logged_close(connection, expiry)))
        kept = Counter[tuple[int, int, bytes]]()
        for point in expiry.cut:
            async for page in pages(driver, point.partition, 0, point.sequence):
                kept.update(_marks(page))
    async with Beginning.of(database) as beginning:
        kept.subtract(
            await asyncio.to_thread(list, _marks(beginning.kept_events() if beginning else ()))
        )
    if wrong := [mark for mark, count in kept.items() if count]:
        partition, sequence, _ = min(wrong)
        raise IntegrityError(
            f"partition {partition}, event {sequence}: it is not among the events that were kept "
            f"when {expiry.month} expired, or it was edited or removed"
        )


def _marks(events: Iterable[StoredEvent]) -> Iterable[tuple[int, int, bytes]]:
    """All but the offset, which means nothing once the event has left the topic."""
    for row in events:
        rest = repr((row.recorded_ms, row.chain, row.subject)).encode()
        yield row.partition, row.sequence, sha256(rest + row.payload).digest()
