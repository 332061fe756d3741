"""Putting an import's or a void's events on the log, at the projector's pace."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from queueledger.domain.accounting.events import Message, Observation, route, write_event
from queueledger.domain.accounting.facts import ImportFileFact, ImportVoidFact
from queueledger.domain.errors import QueueledgerError
from queueledger.domain.instants import Instant, moment_of
from queueledger.eventlog.interface import Log, LogError
from queueledger.store.database import DATABASE_ERRORS, Driver
from queueledger.store.events import positions

BATCH_ROWS = 1000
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
    _offsets: dict[int, int] = field(default_factory=dict)

    async def publish(self, batch: Sequence[Observation], now: Instant) -> None:
        """All of the batch or none. It may raise any of `INTERRUPTIONS`."""
        moment, messages = moment_of(now), []
        for seen in batch:
            event_id = f"{seen.uid}-void" if seen.removed else seen.uid
            payload = write_event(seen, id=event_id, cluster=self.cluster, time=moment)
            partition, key = route(self.cluster, seen.namespace, self.log.partitions)
            messages.append(Message(partition, key, payload))
        offsets = await self.log.append(messages)
        # One batch ahead at most, so that the collector's events never queue behind many.
        await self.projected()
        self._offsets |= offsets

    async def projected(self) -> None:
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
