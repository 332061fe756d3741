"""Putting an import's or a void's events on the log, at the projector's pace."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterable, Sequence
from dataclasses import dataclass, field

from queueledger.domain.accounting.events import Message, Observation, route, write_event
from queueledger.domain.accounting.facts import ImportFileFact, ImportVoidFact
from queueledger.domain.errors import QueueledgerError
from queueledger.domain.instants import Instant, moment_of
from queueledger.eventlog.interface import Log, LogError
from queueledger.store.database import DATABASE_ERRORS, Driver
from queueledger.store.events import positions

BATCH_ROWS = 4000
"""As many as the projector writes at once."""
MAX_TENANTS = 10_000
"""The most that an ImportFile or an ImportVoid lists, which keeps it within an event's size."""
_POLL_SECONDS = 0.01


class UnfinishedError(QueueledgerError):
    """The request is good, but the service could not finish it now. Sending it again is safe."""


class _ProjectorStoppedError(Exception):
    pass


INTERRUPTIONS = (_ProjectorStoppedError, LogError, *DATABASE_ERRORS)


@dataclass
class ImportProgress:
    stage: str = "reading"
    done: int = 0
    total: int = 0


@dataclass
class Publisher:
    log: Log
    driver: Driver
    cluster: str
    patience_seconds: float
    progress: ImportProgress
    _offsets: dict[int, int] = field(default_factory=dict)

    async def publish(
        self, opening: Sequence[Observation], batches: AsyncIterable[Sequence[Observation]]
    ) -> None:
        """Returns once all are projected. It may raise any of `INTERRUPTIONS`.

        A batch is written whole or not at all. The first goes alone, with `opening`. After it two
        are under way, so that one is folded while the database writes the other.
        """
        writing: deque[tuple[asyncio.Task[dict[int, int]], int]] = deque()
        try:
            async for batch in batches:
                messages, opening = self._messages([*opening, *batch]), ()
                writing.append((asyncio.create_task(self.log.append(messages)), len(batch)))
                if len(writing) > 1 or not self._offsets:
                    await self._finish(*writing.popleft())
            while writing:
                await self._finish(*writing.popleft())
        finally:
            # A cancelled write would hold up Kafka's readers until its transaction expired.
            await asyncio.gather(*(task for task, _ in writing), return_exceptions=True)
        await self._projected()

    def _messages(self, batch: Sequence[Observation]) -> list[Message]:
        moment, partitions, messages = moment_of(int(time.time())), self.log.partitions, []
        for seen in batch:
            event_id = f"{seen.uid}-void" if seen.removed else seen.uid
            payload = write_event(seen, id=event_id, cluster=self.cluster, time=moment)
            partition, key = route(self.cluster, seen.namespace, partitions)
            messages.append(Message(partition, key, payload))
        return messages

    async def _finish(self, append: asyncio.Task[dict[int, int]], rows: int) -> None:
        offsets = await append
        # Never far ahead, so that the collector's events do not queue behind many batches.
        await self._projected()
        self._offsets |= {at: max(last, self._offsets.get(at, 0)) for at, last in offsets.items()}
        self.progress.done += rows

    async def _projected(self) -> None:
        deadline = time.monotonic() + self.patience_seconds
        while True:
            reached = await positions(self.driver)
            if all(reached[at].next_offset > offset for at, offset in self._offsets.items()):
                return
            if time.monotonic() > deadline:
                raise _ProjectorStoppedError
            await asyncio.sleep(_POLL_SECONDS)


def cause_of(error: Exception) -> str:
    is_stopped = isinstance(error, _ProjectorStoppedError)
    return "the projector has stopped" if is_stopped else "the log or the ledger became unavailable"


def about_import(
    import_id: str, fact: ImportFileFact | ImportVoidFact, now: Instant
) -> Observation:
    fact.tenants = fact.tenants[:MAX_TENANTS]
    return Observation(f"{fact.kind.lower()}-{import_id}", import_id, now, fact)
