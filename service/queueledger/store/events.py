"""The event table: reading by position or time of recording, and appending.

An event is in a row of `events` or in a block, and only ever moves from the one to the other. So
outside a snapshot it is enough to look at the rows first.
"""

from collections.abc import AsyncIterator, Collection, Iterable, Mapping, Sequence
from itertools import batched

from queueledger.domain.accounting.control_events import ControlEvent, decode_control_event
from queueledger.domain.accounting.events import Entry
from queueledger.domain.accounting.facts import CutPoint
from queueledger.domain.accounting.hash_chain import link
from queueledger.domain.instants import Instant
from queueledger.store.database import LONG_SECONDS, Driver
from queueledger.store.event_blocks import (
    BLOCK_EVENTS,
    COLUMNS,
    QUICK,
    Block,
    StoredEvent,
    blocks_of,
)
from queueledger.store.partitions import Position

PAGE_EVENTS = 5000
PAGE_BYTES = 32 * 2**20
_PAGE_BLOCKS = 50
_FEWEST_IN_BLOCK = 200
"""A smaller batch is stored as rows, for compaction to join with others."""

Cut = dict[int, int]
"""A point in the log: for each partition, the sequence of the last event before it."""

ROW_FIELDS = ("partition", "sequence", "entry_offset", "recorded_ms", "payload", "chain", "subject")
ROW_COLUMNS = ", ".join(ROW_FIELDS)

# A payload's length is in its header, so what is over the budget is never read. A small block
# counts for more than it holds, so that the budget ends before either LIMIT leaves a hole.
_PAGE = f"""
SELECT {ROW_COLUMNS} FROM (
    SELECT *, sum(size) OVER earlier - size AS bytes, sum(weight) OVER earlier - weight AS events
    FROM (
        (
            SELECT {ROW_COLUMNS}, length(payload) AS size, 1 AS weight FROM events
            WHERE partition = $1 AND sequence > $2 AND sequence <= $3
            ORDER BY sequence LIMIT {PAGE_EVENTS}
        ) UNION ALL (
            SELECT partition, sequence, NULL, NULL, NULL, NULL, NULL, size,
                greatest(sequence - first_sequence + 1, {PAGE_EVENTS // _PAGE_BLOCKS})
            FROM event_blocks
            WHERE partition = $1 AND sequence > $2 AND first_sequence <= $3
                AND sequence < $3 + {BLOCK_EVENTS}
            ORDER BY sequence LIMIT {_PAGE_BLOCKS}
        )
    ) AS page WINDOW earlier AS (ORDER BY sequence, weight ROWS UNBOUNDED PRECEDING)
) AS sized WHERE bytes < {PAGE_BYTES} AND events < {PAGE_EVENTS} ORDER BY sequence, weight
"""

_HOLDING = """
SELECT DISTINCT found.sequence FROM unnest($2::int8[]) AS wanted (at), LATERAL (
    SELECT first_sequence, sequence FROM event_blocks WHERE partition = $1 AND sequence >= at
    ORDER BY sequence LIMIT 1
) AS found WHERE first_sequence <= at ORDER BY 1
"""

_FIRST_RECORDED = """
SELECT partition, min(sequence) FROM {} WHERE {} >= $1 GROUP BY 1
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


async def append(
    driver: Driver,
    partition: int,
    position: Position,
    entries: Sequence[Entry],
    subjects: Sequence[str | None],
) -> Position:
    """Chain and store the entries after `position`. Returns the position after them."""
    _, sequence, head = position
    events = []
    for (offset, recorded_ms, payload), subject in zip(entries, subjects, strict=True):
        sequence += 1
        head = link(head, recorded_ms, payload)
        events.append(StoredEvent(partition, sequence, offset, recorded_ms, payload, head, subject))
    if len(events) < _FEWEST_IN_BLOCK:
        await driver.copy_records_to_table("events", records=events, columns=ROW_FIELDS)
    else:
        await save_blocks(driver, blocks_of(events, position.head, QUICK))
    return Position(entries[-1].offset + 1, sequence, head)


async def save_blocks(driver: Driver, blocks: Iterable[Block]) -> None:
    await driver.copy_records_to_table("event_blocks", records=blocks, columns=Block._fields)


async def load_blocks(
    driver: Driver, partition: int, sequences: Iterable[int]
) -> AsyncIterator[Block]:
    """Those that end at these sequences, a few at a time."""
    query = (
        f"SELECT {COLUMNS} FROM event_blocks WHERE partition = $1 AND sequence = ANY ($2::int8[])"
        " ORDER BY sequence"
    )
    for some in batched(sequences, _PAGE_BLOCKS // 2, strict=False):
        for row in await driver.fetch(query, partition, some):
            yield Block._make(row)


async def blocks_holding(
    driver: Driver, partition: int, sequences: Collection[int]
) -> AsyncIterator[Block]:
    if sequences:
        ends = await driver.fetch(_HOLDING, partition, list(sequences))
        async for block in load_blocks(driver, partition, (row[0] for row in ends)):
            yield block


async def page_after(driver: Driver, partition: int, after: int, through: int) -> list[StoredEvent]:
    """The first events in (`after`, `through`]: few enough to hold in memory."""
    rows = list(map(StoredEvent._make, await driver.fetch(_PAGE, partition, after, through)))
    ends = [row.sequence for row in rows if row.payload is None]
    if not ends:
        return rows
    blocks = {block.sequence: block async for block in load_blocks(driver, partition, ends)}
    page = []
    for row in rows:
        if row.payload is not None:
            page.append(row)
        elif block := blocks.get(row.sequence):
            first = block.first_sequence
            page += block.events()[max(after + 1 - first, 0) : through + 1 - first]
    return page


async def pages(
    driver: Driver, partition: int, after: int, through: int
) -> AsyncIterator[list[StoredEvent]]:
    while after < through and (page := await page_after(driver, partition, after, through)):
        yield page
        after = page[-1].sequence


async def events_at(
    driver: Driver, partition: int, sequences: Collection[int]
) -> list[StoredEvent]:
    query = f"SELECT {ROW_COLUMNS} FROM events WHERE partition = $1 AND sequence = ANY ($2::int8[])"
    found = list(map(StoredEvent._make, await driver.fetch(query, partition, list(sequences))))
    rest = set(sequences).difference(row.sequence for row in found)
    async for block in blocks_holding(driver, partition, rest):
        found += (event for event in block.events() if event.sequence in rest)
    return found


async def first_events_after(driver: Driver, cut: Cut) -> dict[int, StoredEvent]:
    """For each partition that has one."""
    return {
        partition: row
        for partition, sequence in cut.items()
        for row in await events_at(driver, partition, [sequence + 1])
    }


async def last_entry(driver: Driver, partition: int) -> Entry | None:
    end = await driver.fetchval("SELECT sequence FROM partitions WHERE partition = $1", partition)
    found = await events_at(driver, partition, [end or 0])
    return found[0].entry if found else None


async def cut_known_at(driver: Driver, instant: Instant) -> Cut:
    """Each partition up to its first event that was recorded after this second.

    Writers' clocks differ, so a later event may bear an earlier time. It stays outside the cut,
    which therefore never moves once the partition has passed it.
    """
    cut, limit = cut_of(await positions(driver)), (instant + 1) * 1000
    query = _FIRST_RECORDED.format("events", "recorded_ms")
    for partition, first in await driver.fetch(query, limit, timeout=LONG_SECONDS):
        cut[partition] = min(cut[partition], first - 1)
    query = _FIRST_RECORDED.format("event_blocks", "latest_ms")
    for partition, end in await driver.fetch(query, limit, timeout=LONG_SECONDS):
        async for block in load_blocks(driver, partition, [end]):
            first = next(each.sequence for each in block.events() if each.recorded_ms >= limit)
            cut[partition] = min(cut[partition], first - 1)
    return cut


async def load_control_events(driver: Driver, partition: int) -> dict[int, ControlEvent]:
    """By sequence, in order."""
    query = "SELECT sequence, landmark FROM landmarks WHERE partition = $1 ORDER BY sequence"
    return {row[0]: decode_control_event(row[1]) for row in await driver.fetch(query, partition)}
