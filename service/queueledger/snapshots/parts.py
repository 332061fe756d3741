"""A snapshot on the log: `Snapshot` events, each with a part of its bytes.

The bytes are in a CloudEvents extension attribute, which the fold ignores, so no record has them.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import IO, Self

import msgspec

from queueledger.domain.accounting.events import Observation
from queueledger.domain.accounting.facts import CloseFact, SnapshotFact
from queueledger.snapshots.format import Snapshot
from queueledger.store.database import Connection, driver_of
from queueledger.store.subject_events import Selection, selected_events

PART_BYTES = 2**18

_MEMORY_BYTES = 2**20
_HINT = f'"{SnapshotFact.kind}"'.encode()


class _PartEvent(msgspec.Struct):
    data: Observation
    content: bytes


_decode = msgspec.json.Decoder(_PartEvent).decode


def scratch_file() -> IO[bytes]:
    return SpooledTemporaryFile(_MEMORY_BYTES, prefix="queueledger-")


def parts_of(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    return iter(partial(file.read, PART_BYTES), b"")


def with_content(payload: bytes, content: bytes) -> bytes:
    return payload.removesuffix(b"}") + b',"content":' + msgspec.json.encode(content) + b"}"


class SnapshotParts:
    """Takes any events in the log's order, and passes on each close's parts once."""

    def __init__(self, write: Callable[[str, bytes], object]) -> None:
        """`write` is called with a close's id and the next bytes of its snapshot."""
        self._write = write
        self._counts: Counter[str] = Counter()

    @classmethod
    def into(cls, file: IO[bytes], close_id: str) -> Self:
        return cls(lambda id, content: id == close_id and file.write(content))

    def add(self, payload: bytes) -> None:
        if _HINT not in payload:
            return
        try:
            event = _decode(payload)
        except ValueError, RecursionError:
            return
        fact, close_id = event.data.fact, event.data.name
        if isinstance(fact, SnapshotFact) and fact.part == self._counts[close_id]:
            self._counts[close_id] += 1
            self._write(close_id, event.content)


@asynccontextmanager
async def stored_snapshot(connection: Connection, close: CloseFact) -> AsyncIterator[Snapshot]:
    """From the database's log. Raises `SnapshotError`. Reading it does not use `connection`."""
    driver = await driver_of(connection)
    selection = Selection.of([f"{SnapshotFact.kind}//{close.id}"])
    with scratch_file() as file:
        parts = SnapshotParts.into(file, close.id)
        async for page in selected_events(driver, selection):
            for row in page:
                parts.add(row.payload)
        yield await asyncio.to_thread(Snapshot, close, file)
