"""Closing a month: its statements go onto the log, where the first close wins."""

import asyncio
import time
import uuid
from collections.abc import Iterator

import msgspec

from queueledger.billing.close_computation import already_closed, compute_closing
from queueledger.billing.spool import batched
from queueledger.billing.statements import Closing, closes, part_name
from queueledger.domain.accounting.events import Message, Observation, write_event
from queueledger.domain.accounting.facts import CloseFact, Fact
from queueledger.domain.errors import InputError, QueueledgerError
from queueledger.domain.instants import moment_of
from queueledger.eventlog.interface import Log
from queueledger.store.database import Database

SOURCE = "(billing)"
"""No cluster can have this name. Every replica uses it, so rival closes are one object."""
PARTITION = 0
PART_LINES = 500
WAIT_SECONDS = 120

_PARTS_AT_ONCE = 20


class UnconfirmedError(QueueledgerError):
    """The close is on the log, but the ledger has not read it yet."""


async def close_month(database: Database, log: Log, month: str, zone: str, author: str) -> Closing:
    async with database.snapshot() as connection:
        draft, statements = await compute_closing(connection, month, zone)
    close = msgspec.structs.replace(
        draft, id=uuid.uuid4().hex, closed=int(time.time()), author=author
    )
    closing = Closing(close, statements)
    for batch in batched(messages(closing), _PARTS_AT_ONCE):
        await log.append(batch)
    winner = await _winner(database, close)
    if winner.id == close.id:
        return closing
    again = "" if winner.month == month else f" in the meantime; close {month} again"
    raise InputError(already_closed(winner) + again)


def messages(closing: Closing) -> Iterator[Message]:
    """Two closers' events may interleave, so only the last one of each competes.

    Its UID is the close's number and not its month: a close takes the earlier ones into account,
    so of two that did not know of each other only one may stand.
    """
    close, count = closing.close, 0
    for statement in closing.statements:
        lines, tenures = statement.lines, statement.tenures
        for part, first in enumerate(range(0, max(len(lines), len(tenures)), PART_LINES)):
            cut = slice(first, first + PART_LINES)
            fact = msgspec.structs.replace(
                statement, lines=lines[cut], tenures=tenures[cut], part=part
            )
            count += 1
            yield _message(close, f"{close.id}-{count}", part_name(close, fact.tenant), fact)
    yield _message(close, f"close-{close.number}", close.month, close)


def _message(close: CloseFact, uid: str, name: str, fact: Fact) -> Message:
    seen = Observation(uid, name, close.closed, fact)
    event_id = close.id if fact is close else uid
    payload = write_event(seen, id=event_id, cluster=SOURCE, time=moment_of(close.closed))
    return Message(PARTITION, SOURCE.encode(), payload)


async def _winner(database: Database, close: CloseFact) -> CloseFact:
    deadline = time.monotonic() + WAIT_SECONDS
    while time.monotonic() < deadline:
        async with database.snapshot() as connection:
            for each in await closes(connection):
                if each.number == close.number:
                    return each
        await asyncio.sleep(0.2)
    raise UnconfirmedError(
        f"the close of {close.month} is on the log, but the projector has not reached it; "
        f"`queueledger statement {close.month}` shows it once it has"
    )
