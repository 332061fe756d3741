"""The entries that have been read from Kafka and not yet projected, by partition.

Reading goes on while a batch is projected. So the further the projector is behind, the larger its
next batch is, and the less each event costs.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from queueledger.domain.accounting.events import Entry

_ENTRY_BYTES = 200
"""In memory, beyond its payload."""


class Backlog:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._waiting: dict[int, list[Entry]] = {}
        self._sizes: dict[int, int] = defaultdict(int)
        self._taken_bytes = 0
        self._added: dict[int, asyncio.Event] = defaultdict(asyncio.Event)
        self._finished = asyncio.Event()

    def add(self, partition: int, entries: Sequence[Entry]) -> None:
        self._waiting.setdefault(partition, []).extend(entries)
        self._sizes[partition] += sum([_ENTRY_BYTES + len(each.payload) for each in entries])
        self._added[partition].set()

    async def wait_for_room(self) -> None:
        """A batch counts until it has been projected. Other tasks get a turn in any case."""
        await asyncio.sleep(0)
        while self._taken_bytes + sum(self._sizes.values()) >= self._max_bytes:
            await self._next_finish()

    async def wait_for_entries(self, partition: int) -> int:
        """Returns how many are waiting."""
        while not self._waiting.get(partition):
            self._added[partition].clear()
            await self._added[partition].wait()
        return len(self._waiting[partition])

    @contextmanager
    def batch(self, partition: int) -> Iterator[list[Entry]]:
        """Take all of the partition's entries. There are none if they have been discarded."""
        size = self._sizes.pop(partition, 0)
        self._taken_bytes += size
        try:
            yield self._waiting.pop(partition, [])
        finally:
            self._taken_bytes -= size
            self._finished.set()

    async def discard(self) -> None:
        """Drop the entries that are waiting, and wait for the batches that have been taken."""
        self._waiting.clear()
        self._sizes.clear()
        while self._taken_bytes:
            await self._next_finish()

    async def _next_finish(self) -> None:
        self._finished.clear()
        await self._finished.wait()
