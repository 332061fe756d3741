"""Comparing the event table with another copy of the log, and putting it right."""

from collections.abc import Mapping, Sequence
from hashlib import sha256

from queueledger.domain.accounting.events import Entry
from queueledger.store.database import LONG_SECONDS, Driver
from queueledger.store.event_blocks import QUICK, Block, StoredEvent
from queueledger.store.events import blocks_holding, last_entry, load_blocks, positions
from queueledger.store.partitions import Feed, pause_writers

_BEYOND_END = """
SELECT stored.partition, stored.sequence, entry_offset FROM (
    SELECT partition, sequence, sequence AS first_sequence, entry_offset FROM events
    UNION ALL SELECT partition, sequence, first_sequence, NULL FROM event_blocks
) AS stored LEFT JOIN partitions USING (partition)
WHERE first_sequence < 1 OR stored.sequence > coalesce(partitions.sequence, 0) LIMIT 1
"""


async def event_beyond_end(driver: Driver) -> tuple[int, int, int] | None:
    """The partition, offset and sequence of an event that no position counts, if there is one."""
    if (row := await driver.fetchrow(_BEYOND_END, timeout=LONG_SECONDS)) is None:
        return None
    partition, sequence, offset = row
    async for block in load_blocks(driver, partition, [sequence] if offset is None else []):
        offset = sum(block.unpack().offsets)
    return partition, offset, sequence


async def entries_not_stored(driver: Driver, partition: int, given: Sequence[Entry]) -> list[Entry]:
    """Compared by time and payload, since a restored topic has other offsets."""
    times = [entry.recorded_ms for entry in given]
    period = partition, min(times), max(times)
    rows = await driver.fetch(
        "SELECT recorded_ms, sha256(payload) FROM events"
        " WHERE partition = $1 AND recorded_ms BETWEEN $2 AND $3",
        *period,
    )
    keys = [(entry.recorded_ms, sha256(entry.payload).digest()) for entry in given]
    missing = set(keys).difference(map(tuple, rows))
    ends = await driver.fetch(
        "SELECT sequence FROM event_blocks"
        " WHERE partition = $1 AND latest_ms >= $2 AND earliest_ms <= $3",
        *period,
    )
    async for block in load_blocks(driver, partition, (row[0] for row in ends)):
        missing -= {(each.recorded_ms, sha256(each.payload).digest()) for each in block.events()}
    return [entry for entry, key in zip(given, keys, strict=True) if key in missing]


async def set_offsets(driver: Driver, partition: int, offsets: Mapping[int, int]) -> None:
    """`offsets` is by sequence."""
    await driver.execute(
        "UPDATE events SET entry_offset = new.at FROM unnest($2::int8[], $3::int8[])"
        " AS new (number, at) WHERE partition = $1 AND sequence = new.number"
        " AND sequence BETWEEN $4 AND $5",
        *(partition, list(offsets), list(offsets.values()), min(offsets), max(offsets)),
    )
    async for block in blocks_holding(driver, partition, offsets):
        events = [
            each._replace(offset=offsets.get(each.sequence, each.offset)) for each in block.events()
        ]
        await _replace(driver, block, events)


async def set_subjects(driver: Driver, events: Sequence[StoredEvent]) -> None:
    """The events are of one partition."""
    await driver.executemany(
        "UPDATE events SET subject = $3 WHERE partition = $1 AND sequence = $2",
        [(each.partition, each.sequence, each.subject) for each in events],
    )
    right = {each.sequence: each for each in events}
    async for block in blocks_holding(driver, events[0].partition, right):
        await _replace(driver, block, [right.get(each.sequence, each) for each in block.events()])


async def move_positions(driver: Driver) -> None:
    """To just after each partition's last event, whose offset may have changed."""
    for partition in await positions(driver):
        last = await last_entry(driver, partition)
        await driver.execute(
            "UPDATE partitions SET next_offset = $2 WHERE partition = $1",
            *(partition, last.offset + 1 if last else 0),
        )


async def set_feed(driver: Driver, feed: Feed) -> None:
    await pause_writers(driver)
    await driver.execute("UPDATE partitions SET feed = $1", feed)
    await move_positions(driver)


async def _replace(driver: Driver, block: Block, events: Sequence[StoredEvent]) -> None:
    new = Block.of(events, block.previous_chain, QUICK)
    await driver.execute(
        "UPDATE event_blocks SET subject_keys = $3, contents = $4"
        " WHERE partition = $1 AND sequence = $2",
        *(new.partition, new.sequence, new.subject_keys, new.contents),
    )
