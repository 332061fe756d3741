"""Events waiting to be published, in order and within a bound."""

import asyncio
from datetime import datetime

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

MAX_WAITING = 5000

EventData = Observation | Listing | Heartbeat | Gap | Unreadable


class Outbox:
    def __init__(self, cluster: str, partitions: int, epoch: int) -> None:
        self.partitions = partitions
        self.trace = BatchTrace()
        self._cluster = cluster
        self._epoch = str(epoch)
        self._count = 0
        self._messages: list[Message] = []
        self._checkpoint_due = False
        self._filled = asyncio.Event()
        self._emptied = asyncio.Event()

    def partition_of(self, namespace: str) -> int:
        return route(self._cluster, namespace, self.partitions)[0]

    def put(self, data: EventData, namespace: str, time: datetime) -> None:
        self._add(*route(self._cluster, namespace, self.partitions), data, time)

    def put_in(self, partition: int, data: EventData, time: datetime) -> None:
        """For events about a whole partition, such as heartbeats."""
        self._add(partition, self._cluster.encode(), data, time)

    def save_checkpoint(self) -> None:
        """Include a checkpoint in the next batch."""
        self._checkpoint_due = True
        self._filled.set()

    async def room(self) -> None:
        """Wait while the log is behind. The backlog then stays in the API server."""
        while len(self._messages) >= MAX_WAITING:
            self._emptied.clear()
            await self._emptied.wait()

    async def take(self) -> tuple[list[Message], bool]:
        """Wait for messages. Return all of them, and whether a checkpoint must go with them."""
        await self._filled.wait()
        taken = self._messages, self._checkpoint_due
        self._messages, self._checkpoint_due = [], False
        self.trace.take()
        self._filled.clear()
        self._emptied.set()
        return taken

    def _add(self, partition: int, key: bytes, data: EventData, time: datetime) -> None:
        self._count += 1
        id = f"{self._epoch}-{self._count}"
        if self.trace.traceparent is None and isinstance(data, Observation):
            self.trace.begin(self._cluster, subject_of(data))
        payload = write_event(
            data,
            id=id,
            cluster=self._cluster,
            time=time,
            epoch=self._epoch,
            traceparent=self.trace.traceparent or "",
        )
        if len(payload) > MAX_EVENT_BYTES and isinstance(data, Observation):
            title = f"{data.fact.kind} {data.namespace}/{data.name}"
            self._add(partition, key, Unreadable(f"{title}: its fact is over 8 MiB"), time)
        else:
            self._messages.append(Message(partition, key, payload))
            self._filled.set()
