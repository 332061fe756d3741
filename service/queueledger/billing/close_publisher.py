"""Closing a month: its statements go onto the log, where the first close wins."""

import asyncio
import logging
import time
import uuid
from collections.abc import Collection, Iterator, Sequence
from itertools import batched
from typing import IO

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from queueledger.billing.close_computation import (
    DEFAULT_TERMS,
    Draft,
    Terms,
    already_closed,
    compute_draft,
)
from queueledger.billing.close_review import NO_APPROVAL, Approval, approved
from queueledger.billing.opening_trust import trusted_opening
from queueledger.billing.signature_check import Checked, check_all
from queueledger.billing.statements import PARTITION, Closing, closes, part_name
from queueledger.domain.accounting.events import Message, Observation, write_event
from queueledger.domain.accounting.facts import CloseFact, Fact, SnapshotFact, SnapshotInfo
from queueledger.domain.errors import InputError, IntegrityError, QueueledgerError
from queueledger.domain.instants import DAY, moment_of
from queueledger.eventlog.interface import Log
from queueledger.signing.close_signature import ForgeryError, StatementHashes, signed
from queueledger.signing.key_stores import KeyStore, KeyStoreError
from queueledger.signing.keyring import Keyring, Receipt
from queueledger.snapshots.content import snapshot_since
from queueledger.snapshots.parts import parts_of, scratch_file, with_content
from queueledger.snapshots.taking import take_snapshot
from queueledger.store.completeness import complete_through
from queueledger.store.database import Connection, Database
from queueledger.store.expiry import current_expiry

logger = logging.getLogger(__name__)

SOURCE = "(billing)"
"""No cluster can have this name. Every replica uses it, so rival closes are one object."""
PART_LINES = 500
WAIT_SECONDS = 120

_PARTS_AT_ONCE = 20
_LONGEST_MONTH = 31 * DAY
_BACKLOG_SNAPSHOT_BYTES = 2**20


class UnconfirmedError(QueueledgerError):
    """The close is on the log, but the ledger has not read it yet."""


async def close_month(
    database: Database,
    log: Log,
    month: str,
    zone: str,
    author: str,
    *,
    keys: KeyStore | None = None,
    terms: Terms = DEFAULT_TERMS,
    approval: Approval = NO_APPROVAL,
) -> Closing:
    """Without `keys` the close is unsigned, as those of versions 0.1 and 0.2 are."""
    keyring = await keys.load_or_create() if keys else Keyring()
    with scratch_file() as file:
        async with database.snapshot() as connection:
            computed, earlier = await checked_draft(connection, keyring, month, zone, terms)
            draft, statements = computed.closing
            draft.skipped = (await approved(connection, computed, approval)).skipped
            draft.snapshot = await _snapshot(connection, draft, file)
            opening = await _opening_to_cover(connection, keyring, earlier)
        close = msgspec.structs.replace(
            draft, id=uuid.uuid4().hex, closed=int(time.time()), author=author
        )
        for part, content in enumerate(parts_of(file) if close.snapshot else ()):
            message = _message(close, f"{close.id}-snapshot-{part}", close.id, SnapshotFact(part))
            await log.append([message._replace(payload=with_content(message.payload, content))])
    closing = Closing(close, statements)
    for batch in batched(messages(closing, keyring.private, opening), _PARTS_AT_ONCE, strict=False):
        await log.append(batch)
    winner = await _winner(database, close)
    if winner.id == close.id:
        if keys:
            # Also those of the earlier closes, since a crash may have kept one from the keyring.
            receipts = [each.receipt for each in earlier if each.status == "valid"]
            await _keep_receipts(keys, [*receipts, Receipt.of(close, batch[-1].payload)])
        return closing
    again = "" if winner.month == month else f" in the meantime; close {month} again"
    raise InputError(already_closed(winner) + again)


async def _opening_to_cover(
    connection: Connection, keyring: Keyring, earlier: Sequence[Checked]
) -> str:
    """The months that have expired are final, so forged totals of theirs do not stop the close."""
    try:
        return await trusted_opening(connection, keyring, earlier)
    except IntegrityError as error:
        logger.error(
            "this close does not cover the opening: %s. Run `queueledger audit verify`", error
        )
        return ""


async def _snapshot(
    connection: Connection, close: CloseFact, file: IO[bytes]
) -> SnapshotInfo | None:
    """The statements do not depend on it, so no failure here stops the close."""
    try:
        earlier = await closes(connection)
        if any(each.month > close.month for each in earlier):
            # It would hold every month since, yet lack their statements, so it could prove none.
            return None
        taken = [each for each in earlier if each.snapshot]
        previous = taken[-1] if taken else None
        if previous and await _is_in_backlog(connection, close, previous):
            return None
        return await take_snapshot(connection, snapshot_since(close), file, previous)
    except Exception:
        logger.exception("the close of %s has no snapshot", close.month)
        return None


async def _is_in_backlog(connection: Connection, close: CloseFact, previous: CloseFact) -> bool:
    """Whether many past months are being closed in a row, and this is not the last.

    Each of their snapshots would hold all the later months again, and the first one serves for all.
    """
    assert previous.snapshot is not None
    return (
        previous.closed > time.time() - DAY
        and previous.snapshot.since <= close.start
        and previous.snapshot.size > _BACKLOG_SNAPSHOT_BYTES
        and (await complete_through(connection) or 0) >= close.end + _LONGEST_MONTH
    )


async def with_final_months(connection: Connection, month: str, terms: Terms) -> Terms:
    """The terms for a new close of `month`. The months that have expired are final."""
    if (expiry := await current_expiry(connection)) is None:
        return terms
    if month < expiry.month and all(close.month != month for close in await closes(connection)):
        raise InputError(f"cannot close {month}: the months up to {expiry.month} have expired")
    return terms._replace(final_through=max(expiry.month, terms.final_through))


async def checked_draft(
    connection: Connection, keyring: Keyring, month: str, zone: str, terms: Terms
) -> tuple[Draft, list[Checked]]:
    """A draft that can be closed, with what `check_earlier_closes` returns for it."""
    terms = await with_final_months(connection, month, terms)
    try:
        draft = await compute_draft(connection, month, zone, terms, strict=True)
    except InputError:
        # A forgery may be the cause, and matters more.
        await check_earlier_closes(connection, keyring, month, ())
        raise
    return draft, await check_earlier_closes(connection, keyring, month, draft.read)


async def check_earlier_closes(
    connection: Connection, keyring: Keyring, month: str, read: Collection[CloseFact]
) -> list[Checked]:
    """A close's signature covers the earlier ones, so it must not be put on a forgery."""
    try:
        return await check_all(connection, keyring, read)
    except ForgeryError as error:
        raise ForgeryError(f"cannot close {month}: {error}") from None


async def _keep_receipts(keys: KeyStore, receipts: list[Receipt]) -> None:
    try:
        await keys.update(lambda keyring: keyring.with_receipts(receipts))
    except KeyStoreError as error:
        logger.error("the close stands, but has no receipt until the next one: %s", error)


def messages(
    closing: Closing, private: Ed25519PrivateKey | None = None, opening: str = ""
) -> Iterator[Message]:
    """Two closers' events may interleave, so only the last one of each competes.

    Its UID is the close's number and not its month: a close takes the earlier ones into account,
    so of two that did not know of each other only one may stand.
    """
    close, count, hashes = closing.close, 0, StatementHashes()
    for statement in closing.statements:
        lines, tenures = statement.lines, statement.tenures
        for part, first in enumerate(range(0, max(len(lines), len(tenures)), PART_LINES)):
            cut = slice(first, first + PART_LINES)
            fact = msgspec.structs.replace(
                statement, lines=lines[cut], tenures=tenures[cut], part=part
            )
            count += 1
            message = _message(close, f"{close.id}-{count}", part_name(close, fact.tenant), fact)
            hashes.add(fact.tenant, message.payload)
            yield message
    last = _message(close, close_uid(close), close.month, close)
    if private:
        last = last._replace(payload=signed(last.payload, hashes.by_tenant(), private, opening))
    yield last


def close_uid(close: CloseFact) -> str:
    return f"close-{close.number}"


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
