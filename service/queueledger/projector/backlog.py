"""The entries that have been read from Kafka and not yet projected, by partition, compressed.

Reading goes on while a batch is projected. So the further the projector is behind, the larger its
next batch is, and the less each event costs.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from compression import zstd
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from queueledger.domain.accounting.events import Entry
from queueledger.domain.batches import batches

MAX_BACKLOG_BYTES = 16 * 2**20
"""Compressed, of all partitions together."""
MAX_BATCH_BYTES = 32 * 2**20
"""Uncompressed. This bounds how long a transaction takes."""
_CHUNK_BYTES = 200
"""In memory, beyond its entries."""

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[Entry]).decode


class _Chunk(NamedTuple):
    """The entries of one read."""

    events: int
    next_offset: int
    uncompressed_bytes: int
    compressed: bytes

    @property
    def size(self) -> int:
        return _CHUNK_BYTES + len(self.compressed)


@dataclass(frozen=True)
class CompressedEntries:
    """Consecutive entries of a partition, of which only a few are decoded at a time."""

    chunks: Sequence[_Chunk]

    def __len__(self) -> int:
        return sum(chunk.events for chunk in self.chunks)

    def __iter__(self) -> Iterator[Entry]:
        for chunk in self.chunks:
            yield from _decode(zstd.decompress(chunk.compressed))

    @property
    def next_offset(self) -> int:
        return self.chunks[-1].next_offset


class Backlog:
    def __init__(self) -> None:
        self._waiting: dict[int, deque[_Chunk]] = defaultdict(deque)
        self._waiting_bytes = self._taken_bytes = 0
        self._added: dict[int, asyncio.Event] = defaultdict(asyncio.Event)
        self._finished = asyncio.Event()

    def add(self, partition: int, entries: Sequence[Entry]) -> None:
        if entries:
            encoded = _encode(entries)
            chunk = _Chunk(
                len(entries), entries[-1].offset + 1, len(encoded), zstd.compress(encoded, level=1)
            )
            self._waiting[partition].append(chunk)
            self._waiting_bytes += chunk.size
            self._added[partition].set()

    async def wait_for_room(self) -> None:
        """A batch counts until it has been projected. Other tasks get a turn in any case."""
        await asyncio.sleep(0)
        while self._taken_bytes + self._waiting_bytes >= MAX_BACKLOG_BYTES:
            await self._next_finish()

    async def wait_for_entries(self, partition: int) -> int:
        """Returns how many are waiting."""
        while not self._waiting[partition]:
            self._added[partition].clear()
            await self._added[partition].wait()
        return len(CompressedEntries(self._waiting[partition]))

    def longest(self) -> int | None:
        """The partition that has the most entries waiting, if any has."""
        lengths = {
            at: len(CompressedEntries(chunks)) for at, chunks in self._waiting.items() if chunks
        }
        return max(lengths, key=lengths.__getitem__, default=None)

    @contextmanager
    def batch(self, partition: int) -> Iterator[CompressedEntries]:
        """Take the partition's first entries. There are none if they have been discarded."""
        waiting = self._waiting[partition]
        chunks = next(batches(waiting, lambda each: each.uncompressed_bytes, MAX_BATCH_BYTES), [])
        size = sum(waiting.popleft().size for _ in chunks)
        self._waiting_bytes -= size
        self._taken_bytes += size
        try:
            yield CompressedEntries(chunks)
        finally:
            self._taken_bytes -= size
            self._finished.set()

    async def drain(self) -> None:
        """Wait until every entry has been taken."""
        while self._waiting_bytes:
            await self._next_finish()

    async def discard(self) -> None:
        """Drop the entries that are waiting, and wait for the batches that have been taken."""
        self._waiting.clear()
        self._waiting_bytes = 0
        while self._taken_bytes:
            await self._next_finish()

    async def _next_finish(self) -> None:
        self._finished.clear()
        await self._finished.wait()
