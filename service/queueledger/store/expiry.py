"""How much of the ledger's detail has expired, and refusing the questions that need it."""

from collections.abc import Iterable

from queueledger.domain.accounting.events import ObjectEvent, read_event
from queueledger.domain.accounting.facts import ExpiryFact
from queueledger.domain.accounting.hash_chain import GENESIS
from queueledger.domain.errors import InputError
from queueledger.domain.instants import HOUR, Instant, instant_text
from queueledger.store.database import Connection, Driver, driver_of
from queueledger.store.events import positions
from queueledger.store.partitions import Position

_NOT_KEPT = """
SELECT expiry, at FROM opening, LATERAL (
    SELECT unnest($2::int8[]) EXCEPT SELECT unnest(edges)
) AS missing (at) WHERE end_at > $1 AND at < end_at ORDER BY at LIMIT 1
"""


class ExpiredError(InputError):
    """An exact answer needs detail that is only in an archive."""

    @classmethod
    def of(cls, expiry: ExpiryFact, at: Instant, need: str, since: Instant = 0) -> ExpiredError:
        """`since` is for detail that reaches back less far than that of usage."""
        name = next((name for end, name in expiry.archives if at < end), expiry.archives[-1][1])
        return cls(
            f"{need}, but detail is kept only from {instant_text(since or expiry.end)}. "
            f"The archive {name} has that of {instant_text(at)}; an auditor can replay it"
        )


def expiry_of(payload: bytes) -> ExpiryFact:
    event = read_event(payload)
    if type(event) is not ObjectEvent or not isinstance(event.data.fact, ExpiryFact):
        raise InputError("the ledger's opening does not begin with an Expiry event")
    return event.data.fact


async def load_expiry(driver: Driver) -> ExpiryFact | None:
    """The one that the ledger begins at. None if it has its whole log."""
    payload = await driver.fetchval("SELECT expiry FROM opening")
    return expiry_of(payload) if payload else None


async def log_start(driver: Driver) -> dict[int, Position]:
    """Where each partition stands before its first event that has not expired."""
    if expiry := await load_expiry(driver):
        return {
            at.partition: Position(at.next_offset, at.sequence, bytes.fromhex(at.head))
            for at in expiry.cut
        }
    return dict.fromkeys(await positions(driver), Position(0, 0, GENESIS))


async def current_expiry(connection: Connection) -> ExpiryFact | None:
    return await load_expiry(await driver_of(connection))


async def detail_since(connection: Connection) -> Instant:
    """Holdings and records are complete from this instant on."""
    driver = await driver_of(connection)
    return await driver.fetchval("SELECT end_at FROM opening") or 0


async def require_detail(
    connection: Connection, start: Instant, need: str = "that needs single pods and jobs"
) -> None:
    driver = await driver_of(connection)
    if payload := await driver.fetchval("SELECT expiry FROM opening WHERE end_at > $1", start):
        raise ExpiredError.of(expiry_of(payload), start, need)


async def require_sums(connection: Connection, boundaries: Iterable[Instant]) -> None:
    """Expired time has sums up to each whole hour, and up to the other instants that bills use."""
    uneven = [at for at in boundaries if at % HOUR]
    if not uneven or min(uneven) >= await detail_since(connection):
        return
    if row := await (await driver_of(connection)).fetchrow(_NOT_KEPT, min(uneven), uneven):
        need = "a period or a price that begins or ends within an hour needs single pods"
        raise ExpiredError.of(expiry_of(row[0]), row[1], need)
