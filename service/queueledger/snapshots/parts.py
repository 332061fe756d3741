"""A snapshot on the log: `Snapshot` events, each with a part of its bytes.

The bytes are in a CloudEvents extension attribute, which the fold ignores, so no record has them.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import IO

import msgspec

from queueledger.domain.accounting.events import Observation
from queueledger.domain.accounting.facts import CloseFact, SnapshotFact
from queueledger.snapshots.format import Snapshot
from queueledger.store.database import Connection, driver_of
from queueledger.store.events import events_at
from queueledger.store.subject_events import Selection, subject_groups

PART_BYTES = 2**18
MAX_PARTS = 2**14

_MEMORY_BYTES = 2**20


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
    """Takes any events, and writes one close's snapshot to `file`. Of repeats, the first counts."""

    def __init__(self, close_id: str, file: IO[bytes]) -> None:
        self._close_id, self._file = close_id, file
        self._hint = close_id.encode()
        self._seen: set[int] = set()

    def add(self, payload: bytes) -> None:
        if self._hint not in payload:
            return
        with suppress(ValueError, RecursionError):
            event = _decode(payload)
            if (
                isinstance(fact := event.data.fact, SnapshotFact)
                and event.data.name == self._close_id
                and 0 <= fact.part < MAX_PARTS
                and fact.part not in self._seen
            ):
                self._seen.add(fact.part)
                self._file.seek(fact.part * PART_BYTES)
                self._file.write(event.content)


@asynccontextmanager
async def stored_snapshot(connection: Connection, close: CloseFact) -> AsyncIterator[Snapshot]:
    """From the database's log. Raises `SnapshotError`. Reading it does not use `connection`."""
    driver = await driver_of(connection)
    selection = Selection.of([f"{SnapshotFact.kind}//{close.id}"])
    with scratch_file() as file:
        parts = SnapshotParts(close.id, file)
        for partition, pages in [group async for group in subject_groups(driver, selection)]:
            for page in pages:
                for row in sorted(await events_at(driver, partition, page)):
                    parts.add(row.payload)
        yield await asyncio.to_thread(Snapshot, close, file)
