"""Finding the events of many objects, in groups and pages that are small enough to hold."""

from collections.abc import AsyncIterator, Collection
from typing import NamedTuple

from queueledger.store.database import Driver
from queueledger.store.result_size import expect

PAGE_BYTES = 2**20


class Selection(NamedTuple):
    condition: str
    arguments: tuple[object, ...]

    @classmethod
    def of(cls, subjects: Collection[str]) -> Selection:
        return cls("subject = ANY ($1::text[])", (list(subjects),))

    @classmethod
    def under(cls, prefix: str) -> Selection:
        """The subjects that begin with `prefix` and a slash."""
        return cls("subject >= $1 AND subject < $2", (f"{prefix}/", f"{prefix}0"))


class SubjectGroup(NamedTuple):
    """All that one partition has of some subjects."""

    partition: int
    pages: list[list[int]]
    """The events' sequences, in order."""


async def count_events(driver: Driver, selection: Selection, limit: int) -> int:
    query = f"SELECT count(*) FROM (SELECT FROM events WHERE {selection.condition} LIMIT {limit}) e"
    count: int = await driver.fetchval(query, *selection.arguments)
    return count


async def subject_groups(driver: Driver, selection: Selection) -> AsyncIterator[SubjectGroup]:
    """In order of partition. `driver` must be in a transaction."""
    query = (
        "SELECT partition, array_agg(ARRAY[sequence, length(payload)]), sum(length(payload))"
        f" FROM events WHERE {selection.condition} GROUP BY partition, subject ORDER BY 1"
    )
    events: list[list[int]] = []
    current = size = total = 0
    async for partition, own, own_size in driver.cursor(query, *selection.arguments, prefetch=500):
        await expect(size=(total := total + own_size))
        if events and (partition != current or size + own_size > PAGE_BYTES):
            yield SubjectGroup(current, _pages(events))
            events, size = [], 0
        events += own
        current, size = partition, size + own_size
    if events:
        yield SubjectGroup(current, _pages(events))


def _pages(events: list[list[int]]) -> list[list[int]]:
    pages: list[list[int]] = [[]]
    size = 0
    for sequence, length in sorted(events):
        if size >= PAGE_BYTES:
            pages.append([])
            size = 0
        pages[-1].append(sequence)
        size += length
    return pages
