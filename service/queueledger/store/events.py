"""The event table: reading by position, subject or time of recording, and repairs."""

from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from typing import NamedTuple

from queueledger.domain.accounting.control_events import ControlEvent, decode_control_event
from queueledger.domain.accounting.events import Entry
from queueledger.domain.accounting.facts import CutPoint
from queueledger.domain.instants import Instant
from queueledger.store.database import LONG_SECONDS, Driver
from queueledger.store.partitions import Position

PAGE_EVENTS = 5000
PAGE_BYTES = 32 * 2**20

Cut = dict[int, int]
"""A point in the log: for each partition, the sequence of the last event before it."""


class StoredEvent(NamedTuple):
    partition: int
    sequence: int
    offset: int
    recorded_ms: int
    payload: bytes
    chain: bytes
    subject: str | None = None

    @property
    def entry(self) -> Entry:
        return Entry(self.offset, self.recorded_ms, self.payload)


_COLUMNS = "partition, sequence, log_offset, recorded_ms, payload, chain, subject"

# A payload's length is in its header, so what is over the budget is never read.
_PAGE = f"""
SELECT {_COLUMNS} FROM (
    SELECT *, sum(length(payload)) OVER (ORDER BY sequence ROWS UNBOUNDED PRECEDING)
        - length(payload) AS before
    FROM (
        SELECT * FROM events WHERE partition = $1 AND sequence > $2 AND sequence <= $3
        ORDER BY sequence LIMIT {PAGE_EVENTS}
    ) AS page
) AS sized WHERE before < {PAGE_BYTES} ORDER BY sequence
"""

_NOT_STORED = """
SELECT number FROM unnest($2::int8[], $3::bytea[]) WITH ORDINALITY AS given (at, payload, number)
WHERE (at, sha256(payload)) NOT IN (
    SELECT recorded_ms, sha256(payload) FROM events
    WHERE partition = $1 AND recorded_ms BETWEEN $4 AND $5
) ORDER BY number
"""


async def positions(driver: Driver) -> dict[int, Position]:
    query = "SELECT partition, next_offset, sequence, head FROM partitions ORDER BY partition"
    return {partition: Position(*rest) for partition, *rest in await driver.fetch(query)}


def cut_of(found: Mapping[int, Position]) -> Cut:
    return {partition: position.sequence for partition, position in found.items()}


def points_of(positions: Mapping[int, Position]) -> list[CutPoint]:
    return [
        CutPoint(partition, at.sequence, at.next_offset, at.head.hex())
        for partition, at in positions.items()
    ]


async def page_after(driver: Driver, partition: int, after: int, through: int) -> list[StoredEvent]:
    """The first events in (`after`, `through`]: few enough to hold in memory."""
    return list(map(StoredEvent._make, await driver.fetch(_PAGE, partition, after, through)))


async def pages(
    driver: Driver, partition: int, after: int, through: int
) -> AsyncIterator[list[StoredEvent]]:
    while page := await page_after(driver, partition, after, through):
        yield page
        after = page[-1].sequence


async def events_at(
    driver: Driver, partition: int, sequences: Collection[int]
) -> list[StoredEvent]:
    query = f"SELECT {_COLUMNS} FROM events WHERE partition = $1 AND sequence = ANY ($2::int8[])"
    return list(map(StoredEvent._make, await driver.fetch(query, partition, list(sequences))))


async def events_about(driver: Driver, subjects: Collection[str]) -> list[StoredEvent]:
    query = f"SELECT {_COLUMNS} FROM events WHERE subject = ANY ($1::text[])"
    return list(map(StoredEvent._make, await driver.fetch(query, list(subjects))))


async def namespaces_with(driver: Driver, kind: str) -> list[str]:
    """Those in which there has ever been an object of this kind."""
    rows = await driver.fetch(
        "SELECT DISTINCT split_part(subject, '/', 2) FROM events"
        " WHERE subject >= $1 AND subject < $2",
        *(f"{kind}/", f"{kind}0"),
    )
    return [row[0] for row in rows]


async def cut_known_at(driver: Driver, instant: Instant) -> Cut:
    """Each partition up to its first event that was recorded after this second.

    Writers' clocks differ, so a later event may bear an earlier time. It stays outside the cut,
    which therefore never moves once the partition has passed it.
    """
    rows = await driver.fetch(
        "SELECT partition, min(sequence) - 1 FROM events WHERE recorded_ms >= $1 GROUP BY 1",
        (instant + 1) * 1000,
        timeout=LONG_SECONDS,
    )
    passed = {row[0]: row[1] for row in rows}
    return {
        at: min(last, passed.get(at, last)) for at, last in cut_of(await positions(driver)).items()
    }


async def load_control_events(driver: Driver, partition: int) -> dict[int, ControlEvent]:
    """By sequence, in order."""
    query = "SELECT sequence, landmark FROM landmarks WHERE partition = $1 ORDER BY sequence"
    return {row[0]: decode_control_event(row[1]) for row in await driver.fetch(query, partition)}


async def event_beyond_end(driver: Driver) -> tuple[int, int, int] | None:
    """The partition, offset and sequence of an event that no position counts, if there is one."""
    row = await driver.fetchrow(
        "SELECT events.partition, log_offset, events.sequence"
        " FROM events LEFT JOIN partitions USING (partition)"
        " WHERE events.sequence NOT BETWEEN 1 AND coalesce(partitions.sequence, 0) LIMIT 1",
        timeout=LONG_SECONDS,
    )
    return None if row is None else (row[0], row[1], row[2])


async def entries_not_stored(driver: Driver, partition: int, given: Sequence[Entry]) -> list[Entry]:
    """Compared by time and payload, since a restored topic has other offsets."""
    _, times, payloads = zip(*given, strict=True)
    rows = await driver.fetch(_NOT_STORED, partition, times, payloads, min(times), max(times))
    return [given[row[0] - 1] for row in rows]


async def set_offsets(driver: Driver, partition: int, offsets: Mapping[int, int]) -> None:
    """`offsets` is by sequence."""
    await driver.execute(
        "UPDATE events SET log_offset = new.at FROM unnest($2::int8[], $3::int8[])"
        " AS new (number, at) WHERE partition = $1 AND sequence = new.number"
        " AND sequence BETWEEN $4 AND $5",
        *(partition, list(offsets), list(offsets.values()), min(offsets), max(offsets)),
    )


async def set_subjects(driver: Driver, events: Sequence[StoredEvent]) -> None:
    await driver.executemany(
        "UPDATE events SET subject = $3 WHERE partition = $1 AND sequence = $2",
        [(each.partition, each.sequence, each.subject) for each in events],
    )
