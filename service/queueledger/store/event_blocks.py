"""Blocks: consecutive events of a partition, compressed together.

A block keeps the hash chain's head before and after it. The values in between are computed again
whenever it is read, which also checks it.
"""

import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from compression import zstd
from itertools import accumulate, count, repeat
from operator import sub
from typing import NamedTuple, Self

import msgspec

from queueledger.domain.accounting.events import Entry
from queueledger.domain.accounting.hash_chain import link
from queueledger.domain.batches import batches
from queueledger.domain.errors import IntegrityError

BLOCK_EVENTS = 1024
"""The most in a block. Queries rely on it, so it can never be lowered."""
BLOCK_BYTES = 2**18
"""Of payloads. A larger block is hardly smaller for each event, and slower to look into."""
QUICK = 1
"""The level of compression. A higher one makes objects' events hardly smaller."""
THOROUGH = 16
"""For heartbeats. It is a hundred times as slow, and saves a third."""

_PREFIX_PARTS = 3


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


class Contents(msgspec.Struct, array_like=True, gc=False):
    """One list for each field. Numbers are differences from the one before, which repeat."""

    offsets: Sequence[int]
    times: Sequence[int]
    payloads: Sequence[bytes]
    subjects: Sequence[str | None]


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Contents).decode


class Block(NamedTuple):
    """A row of `event_blocks`."""

    partition: int
    first_sequence: int
    sequence: int
    earliest_ms: int
    latest_ms: int
    size: int
    """Of its payloads."""
    previous_chain: bytes
    chain: bytes
    subject_keys: list[int]
    contents: bytes

    @classmethod
    def of(cls, events: Sequence[StoredEvent], previous_chain: bytes, level: int) -> Self:
        _, _, offsets, times, payloads, _, subjects = zip(*events, strict=True)
        contents = Contents(_differences(offsets), _differences(times), payloads, subjects)
        first, last = events[0], events[-1]
        return cls(
            *(first.partition, first.sequence, last.sequence, min(times), max(times)),
            *(sum(map(len, payloads)), previous_chain, last.chain, keys_of(subjects)),
            zstd.compress(_encode(contents), level),
        )

    def unpack(self) -> Contents:
        """Without checking the chain."""
        try:
            found = _decode(zstd.decompress(self.contents))
        except zstd.ZstdError, msgspec.DecodeError:
            raise self._damaged("cannot be unpacked") from None
        lists = found.offsets, found.times, found.payloads, found.subjects
        if not found.payloads or set(map(len, lists)) != {self.sequence - self.first_sequence + 1}:
            raise self._damaged("holds another number of events")
        return found

    def events(self) -> list[StoredEvent]:
        """Raises `IntegrityError`. If a search would miss the block, they have no subjects."""
        found = self.unpack()
        times, head, chains = list(accumulate(found.times)), self.previous_chain, []
        for at, payload in zip(times, found.payloads, strict=True):
            chains.append(head := link(head, at, payload))
        if (head, min(times), max(times)) != (self.chain, self.earliest_ms, self.latest_ms):
            raise self._damaged("does not match its link in the chain")
        is_filed = keys_of(found.subjects) == self.subject_keys
        fields = accumulate(found.offsets), times, found.payloads, chains
        places = repeat(self.partition), count(self.first_sequence)
        subjects = found.subjects if is_filed else repeat(None)
        return list(map(StoredEvent._make, zip(*places, *fields, subjects, strict=False)))

    def _damaged(self, cause: str) -> IntegrityError:
        return IntegrityError(
            f"partition {self.partition}, events {self.first_sequence} to {self.sequence}: "
            f"their block {cause}; it was edited or damaged"
        )


COLUMNS = ", ".join(Block._fields)


def blocks_of(events: Iterable[StoredEvent], previous_chain: bytes, level: int) -> Iterator[Block]:
    """`events` must follow one another in the chain."""
    for part in batches(events, _size, BLOCK_BYTES, BLOCK_EVENTS):
        yield Block.of(part, previous_chain, level)
        previous_chain = part[-1].chain


def fit_one_block(events: int, size: int) -> bool:
    """`size` is that of their payloads."""
    return events <= BLOCK_EVENTS and size <= BLOCK_BYTES


def _size(event: StoredEvent) -> int:
    return len(event.payload)


def _differences(numbers: Sequence[int]) -> list[int]:
    return list(map(sub, numbers, (0, *numbers), strict=False))


def keys_of(subjects: Collection[str | None]) -> list[int]:
    """What a block is indexed by: its subjects, and each one's kind and namespace."""
    named = set(filter(None, subjects))
    folders = {subject.rpartition("/")[0] for subject in named}
    prefixes = {
        prefix_key("/".join(folder.split("/")[:parts]))
        for folder in folders
        for parts in range(1, _PREFIX_PARTS + 1)
    }
    return sorted(prefixes.union(map(subject_key, named)))


def subject_key(subject: str) -> int:
    """Only those of tenants' objects are positive, so no name can be made to match the others."""
    key = zlib.crc32(subject.encode()) >> 1
    return ~key if "//" in subject else key


def prefix_key(prefix: str) -> int:
    return ~(zlib.crc32("/".join(prefix.split("/")[:_PREFIX_PARTS]).encode()) >> 1)
