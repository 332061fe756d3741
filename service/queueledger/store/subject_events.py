"""Finding the events of many objects, in groups and pages that are small enough to hold."""

from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection
from contextlib import aclosing
from itertools import batched
from typing import NamedTuple, Self

from queueledger.store.database import Driver, bitmap_scans
from queueledger.store.event_blocks import StoredEvent, prefix_key, subject_key
from queueledger.store.events import Cut, cut_of, events_at, load_blocks, positions
from queueledger.store.result_size import expect

PAGE_BYTES = 2**20
_PAGE_ROWS = 20_000
_ROWS_A_BLOCK = 50
"""Unpacking a block takes about as long as reading so many rows."""
_KEYS_AT_ONCE = 100
"""A search of the index steps through the entries of all its keys together."""


class Selection(NamedTuple):
    condition: str
    """For rows, with `arguments`."""
    arguments: tuple[object, ...]
    keys: Collection[int]
    """A block with a selected event has one of these. So may others."""
    includes: Callable[[str], bool]

    @classmethod
    def of(cls, subjects: Collection[str]) -> Self:
        keys = set(map(subject_key, subjects))
        return cls(
            "subject = ANY ($1::text[])", (list(subjects),), keys, set(subjects).__contains__
        )

    @classmethod
    def under(cls, prefix: str) -> Self:
        """The subjects that begin with `prefix` and a slash."""
        first, end = f"{prefix}/", f"{prefix}0"
        condition = "subject >= $1 AND subject < $2"
        return cls(condition, (first, end), [prefix_key(prefix)], lambda s: s.startswith(first))


class Location(NamedTuple):
    """Where a selected event is."""

    partition: int
    sequence: int
    subject: str
    size: int


class SubjectGroup(NamedTuple):
    """All that one partition has of some subjects."""

    partition: int
    pages: list[list[int]]
    """The events' sequences, in order."""


async def locate(
    driver: Driver, selection: Selection, after: Cut | None = None, through: Cut | None = None
) -> AsyncGenerator[list[Location]]:
    """In batches, in no order. By default in the whole log. `driver` must be in a transaction."""
    through = through or cut_of(await positions(driver))
    firsts = [(after or {}).get(at, 0) for at in sorted(through)]
    lasts = [through[at] for at in sorted(through)]
    if firsts == lasts:
        return
    is_after = f"sequence > (ARRAY{firsts}::int8[])[partition + 1]"
    last = f"(ARRAY{lasts}::int8[])[partition + 1]"
    rows = await driver.cursor(
        "SELECT partition, sequence, subject, length(payload) FROM events"
        f" WHERE {selection.condition} AND {is_after} AND sequence <= {last}",
        *selection.arguments,
    )
    while batch := await rows.fetch(_PAGE_ROWS):
        yield list(map(Location._make, batch))
    ends: dict[int, set[int]] = defaultdict(set)
    # The planner takes each key to be in one block of 200, and would compare every block's keys.
    async with bitmap_scans(driver):
        for keys in batched(selection.keys, _KEYS_AT_ONCE, strict=False):
            for partition, end in await driver.fetch(
                "SELECT partition, sequence FROM event_blocks"
                f" WHERE subject_keys && $1::int4[] AND {is_after} AND first_sequence <= {last}",
                keys,
            ):
                ends[partition].add(end)
    await expect(rows=sum(map(len, ends.values())) * _ROWS_A_BLOCK)
    for partition, own in ends.items():
        async for block in load_blocks(driver, partition, sorted(own)):
            found = block.unpack()
            events = enumerate(
                zip(found.subjects, found.payloads, strict=True), block.first_sequence
            )
            yield [
                Location(partition, sequence, subject, len(payload))
                for sequence, (subject, payload) in events
                if subject and selection.includes(subject)
                if firsts[partition] < sequence <= lasts[partition]
            ]


async def count_events(driver: Driver, selection: Selection, limit: int) -> int:
    count = 0
    async with aclosing(locate(driver, selection)) as batches:
        async for batch in batches:
            if (count := count + len(batch)) >= limit:
                return limit
    return count


async def selected_events(
    driver: Driver, selection: Selection, after: Cut | None = None, through: Cut | None = None
) -> AsyncIterator[list[StoredEvent]]:
    """In pages, in the log's order."""
    found: dict[int, list[Location]] = defaultdict(list)
    async for batch in locate(driver, selection, after, through):
        for each in batch:
            found[each.partition].append(each)
    for partition, own in sorted(found.items()):
        for page in _pages(own):
            yield sorted(await events_at(driver, partition, page))


async def subject_groups(driver: Driver, selection: Selection) -> AsyncIterator[SubjectGroup]:
    """In order of partition. Subjects that began together share a group, and so blocks."""
    subjects: dict[tuple[int, str], list[Location]] = defaultdict(list)
    total = 0
    async for batch in locate(driver, selection):
        await expect(size=(total := total + sum(each.size for each in batch)))
        for each in batch:
            subjects[each.partition, each.subject].append(each)
    group: list[Location] = []
    size = 0
    for own in sorted(subjects.values(), key=min):
        own_size = sum(each.size for each in own)
        if group and (own[0].partition != group[0].partition or size + own_size > PAGE_BYTES):
            yield SubjectGroup(group[0].partition, _pages(group))
            group, size = [], 0
        group += own
        size += own_size
    if group:
        yield SubjectGroup(group[0].partition, _pages(group))


def _pages(events: list[Location]) -> list[list[int]]:
    pages: list[list[int]] = [[]]
    size = 0
    for each in sorted(events):
        if size >= PAGE_BYTES:
            pages.append([])
            size = 0
        pages[-1].append(each.sequence)
        size += each.size
    return pages
