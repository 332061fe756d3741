"""The collector's backlog: events that wait for the log, in order, in compressed batches.

Each batch carries a checkpoint that covers no later event, and that no other batch has. So the
log's checkpoint tells exactly which batch it took last, even if the acknowledgement was lost.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from compression import zstd
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

import msgspec

from queueledger.domain.accounting.events import (
    Gap,
    Heartbeat,
    Listing,
    Message,
    Observation,
    Unreadable,
    route,
    subject_of,
    write_event,
)
from queueledger.eventlog.interface import MAX_EVENT_BYTES
from queueledger.telemetry.tracing import BatchTrace

MAX_BACKLOG_BYTES = 64 * 2**20
"""Compressed. Once this much waits, the watches pause."""
BATCH_BYTES = 2 * 2**20
"""Uncompressed. A larger event goes alone."""
RETAINED_BYTES = 4 * 2**20
"""The latest written batches are kept, for a database that loses its last commits in a failover."""

EventData = Observation | Listing | Heartbeat | Gap | Unreadable

_pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder(list[Message]).decode


class Batch(NamedTuple):
    number: int
    events: int
    compressed: bytes
    checkpoint: bytes
    traceparent: str

    @property
    def size(self) -> int:
        return len(self.compressed) + len(self.checkpoint)

    def messages(self) -> list[Message]:
        return _unpack(zstd.decompress(self.compressed))


class Outbox:
    def __init__(self, cluster: str, partitions: int, epoch: int) -> None:
        self.partitions = partitions
        self.epoch = epoch
        self.events = 0
        """How many wait."""
        self._cluster = cluster
        self._trace = BatchTrace()
        self._count = self._batches = 0
        self._checkpoint = b"{}"
        self._open: list[Message] = []
        self._waiting: deque[Batch] = deque()
        self._written: deque[Batch] = deque()
        self._open_bytes = self._waiting_bytes = self._written_bytes = 0
        self._changed = asyncio.Event()

    @property
    def size(self) -> int:
        """The bytes that wait."""
        return self._waiting_bytes + self._open_bytes

    @property
    def used(self) -> float:
        """The fraction of the bound that is used."""
        return self._waiting_bytes / MAX_BACKLOG_BYTES

    @property
    def is_full(self) -> bool:
        return self.used >= 1

    @property
    def last_written(self) -> Batch | None:
        return self._written[-1] if self._written else None

    def partition_of(self, namespace: str) -> int:
        return route(self._cluster, namespace, self.partitions)[0]

    def put(self, data: EventData, namespace: str, time: datetime) -> None:
        self._add(*route(self._cluster, namespace, self.partitions), data, time)

    def put_in(self, partition: int, data: EventData, time: datetime) -> None:
        """For events about a whole partition, such as heartbeats."""
        self._add(partition, self._cluster.encode(), data, time)

    def set_checkpoint(self, checkpoint: bytes) -> None:
        """A JSON object that covers only events that have been put. Later batches carry it."""
        self._checkpoint = checkpoint

    async def room(self) -> None:
        """Wait while the backlog is full. Further changes then stay in the API server."""
        await self._until(lambda: not self.is_full)

    async def checkpoint_saved(self) -> None:
        """Wait until the log has the present checkpoint or a later one."""
        before = self._batches
        await self._until(lambda: bool(self._written) and self._written[-1].number > before)

    async def wait_for(self, events: int, seconds: float) -> None:
        """Until the next batch has this many events or is sealed, but no longer than `seconds`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._until(lambda: self.events >= events or bool(self._waiting))

    async def oldest(self) -> Batch:
        """Wait for the next batch to write. It stays here until `acknowledge`."""
        await self._until(lambda: self.events > 0)
        if not self._waiting:
            self._seal()
        return self._waiting[0]

    def acknowledge(self) -> None:
        self._written.append(batch := self._waiting.popleft())
        self._count_as_waiting(batch, -1)
        while self._written_bytes > RETAINED_BYTES and len(self._written) > 1:
            self._written_bytes -= self._written.popleft().size
        self._changed.set()

    def resume_after(self, checkpoint: bytes | None) -> bool:
        """Go on from the batch that has this checkpoint. False if there is none."""
        if self._waiting and self._waiting[0].checkpoint == checkpoint:
            self.acknowledge()
        elif any(batch.checkpoint == checkpoint for batch in self._written):
            while self._written[-1].checkpoint != checkpoint:
                self._unacknowledge()
        else:
            return False
        return True

    def resume_from_start(self) -> bool:
        """Go on from the first batch. False if that is no longer kept."""
        if self._written and self._written[0].number > 1:
            return False
        while self._written:
            self._unacknowledge()
        return True

    def _unacknowledge(self) -> None:
        self._waiting.appendleft(batch := self._written.pop())
        self._count_as_waiting(batch, 1)

    def _count_as_waiting(self, batch: Batch, sign: int) -> None:
        self.events += sign * batch.events
        self._waiting_bytes += sign * batch.size
        self._written_bytes -= sign * batch.size

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    def _seal(self) -> None:
        self._batches += 1
        checkpoint = msgspec.json.decode(self._checkpoint) | {"batch": self._batches}
        batch = Batch(
            self._batches,
            len(self._open),
            zstd.compress(_pack(self._open), level=1),
            msgspec.json.encode(checkpoint),
            self._trace.end(),
        )
        self._waiting.append(batch)
        self._waiting_bytes += batch.size
        self._open, self._open_bytes = [], 0

    def _add(self, partition: int, key: bytes, data: EventData, time: datetime) -> None:
        self._count += 1
        if self._trace.traceparent is None and isinstance(data, Observation):
            self._trace.begin(self._cluster, subject_of(data))
        payload = write_event(
            data,
            id=f"{self.epoch}-{self._count}",
            cluster=self._cluster,
            time=time,
            epoch=str(self.epoch),
            traceparent=self._trace.traceparent or "",
        )
        if len(payload) > MAX_EVENT_BYTES and isinstance(data, Observation):
            title = f"{data.fact.kind} {data.namespace}/{data.name}"
            self._add(partition, key, Unreadable(f"{title}: its fact is over 8 MiB"), time)
            return
        if self._open and self._open_bytes + len(payload) > BATCH_BYTES:
            self._seal()
        self._open.append(Message(partition, key, payload))
        self._open_bytes += len(payload)
        self.events += 1
        self._changed.set()
