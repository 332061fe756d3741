"""Whether the statements in the ledger are those that the service signed.

This reads only a close's own events and the heads at its cut. `audit verify` checks the whole log.
"""

from collections import Counter
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Literal, NamedTuple

import msgspec

from queueledger.billing.statements import closes, part_name
from queueledger.domain.accounting.events import ObjectEvent, read_event
from queueledger.domain.accounting.facts import CloseFact, Fact, StatementFact
from queueledger.domain.errors import InputError
from queueledger.signing.close_signature import ForgeryError, Manifest, StatementHashes, manifest_of
from queueledger.signing.keyring import Keyring, Receipt
from queueledger.store.database import Connection, driver_of
from queueledger.store.events import events_at
from queueledger.store.record_queries import records_under
from queueledger.store.subject_events import Selection, subject_groups

_REBUILD = "the ledger's copy differs from the log's, which `queueledger rebuild` puts right"


class Checked(NamedTuple):
    status: Literal["valid", "unsigned", "unknown-key"]
    key: bytes | None
    receipt: Receipt
    opening: str | None
    """As in its manifest."""


async def check_month(
    connection: Connection, keyring: Keyring, month: str, tenants: Sequence[str] | None = None
) -> Checked | None:
    """None if the month is open. Raises `ForgeryError`.

    Load `keyring` before taking the snapshot, or it may know of a close that the snapshot lacks.
    """
    close = next((each for each in await closes(connection) if each.month == month), None)
    if close is None:
        if any(receipt.month == month for receipt in keyring.receipts):
            raise _missing(month)
        return None
    events = await _events_of(connection, [close])
    return await _check(connection, keyring, close, events, tenants)


async def check_all(
    connection: Connection, keyring: Keyring, read: Collection[CloseFact] | None = None
) -> list[Checked]:
    """Every close. With `read`, the statements of only those and of the last one.

    The last close's cut vouches for the log that the others' statements are in.
    """
    found = await closes(connection)
    months = {close.month for close in found}
    if lost := [receipt.month for receipt in keyring.receipts if receipt.month not in months]:
        raise _missing(lost[0])
    events = await _events_of(connection, found)
    in_full = {close.number for close in (found if read is None else (*read, *found[-1:]))}
    return [
        await _check(connection, keyring, close, events, in_full=close.number in in_full)
        for close in found
    ]


def _missing(month: str) -> ForgeryError:
    return ForgeryError(
        f"the service closed {month}, but the ledger has no such close: it was removed, or the "
        "database is older than the close. An administrator can restore the log, or accept the "
        "loss with `queueledger signing accept-log`"
    )


async def _check(
    connection: Connection,
    keyring: Keyring,
    close: CloseFact,
    events: Sequence[tuple[bytes, Fact]],
    tenants: Sequence[str] | None = None,
    *,
    in_full: bool = True,
) -> Checked:
    try:
        if (payload := next((own for own, fact in events if fact == close), None)) is None:
            raise ForgeryError(_REBUILD)
        manifest = manifest_of(payload)
        checked = _judge(keyring, Receipt.of(close, payload), manifest)
        if manifest and in_full:
            await _check_cut(connection, close)
            await _check_statements(connection, close, manifest, tenants)
    except ForgeryError as error:
        raise ForgeryError(
            f"{close.month} fails its signature check: {error}. "
            "Ask an administrator to run `queueledger audit verify`"
        ) from None
    return checked


def _judge(keyring: Keyring, receipt: Receipt, manifest: Manifest | None) -> Checked:
    key, opening = (manifest.key, manifest.opening) if manifest else (None, None)
    if receipt in keyring.receipts:
        return Checked("valid" if key else "unsigned", key, receipt, opening)
    if any(own.number == receipt.number or own.month == receipt.month for own in keyring.receipts):
        how = "was signed again" if key else "has lost its signature"
        raise ForgeryError(f"the close {how} since the service made it")
    if key in keyring.public:
        return Checked("valid", key, receipt, opening)
    if keyring.receipts and receipt.number > keyring.receipts[0].number:
        raise ForgeryError("the service was signing by then, and did not sign this close")
    return Checked("unknown-key" if key else "unsigned", key, receipt, opening)


async def _events_of(
    connection: Connection, found: Sequence[CloseFact]
) -> list[tuple[bytes, Fact]]:
    named = Selection.of([f"{CloseFact.kind}//{close.month}" for close in found])
    return [event async for event in _events(connection, named)]


async def _check_cut(connection: Connection, close: CloseFact) -> None:
    """A partition that is still catching up with Kafka has no event there yet."""
    driver = await driver_of(connection)
    for point in close.cut:
        rows = await events_at(driver, point.partition, [point.sequence])
        if any(row.chain.hex() != point.head for row in rows):
            raise ForgeryError(
                f"an event that it rests on, in partition {point.partition}, was changed"
            )


async def _check_statements(
    connection: Connection, close: CloseFact, manifest: Manifest, tenants: Sequence[str] | None
) -> None:
    """The events must be those that were signed, and the records, which are served, the events'."""
    names = None if tenants is None else [part_name(close, tenant) for tenant in tenants]
    selection = Selection.under(f"{StatementFact.kind}//{close.id}")
    if names is not None:
        selection = Selection.of([f"{StatementFact.kind}//{name}" for name in names])
    hashes, logged = StatementHashes(), Counter[bytes]()
    async for payload, fact in _events(connection, selection):
        if isinstance(fact, StatementFact) and hashes.add(fact.tenant, payload):
            logged[_fact_hash(fact)] += 1
    if difference := next(hashes.differences(manifest, tenants), None):
        raise ForgeryError(difference)
    records = records_under(connection, StatementFact.kind, part_name(close, ""), names)
    if Counter([_fact_hash(record.fact) async for record in records]) != logged:
        raise ForgeryError(_REBUILD)


def _fact_hash(fact: Fact) -> bytes:
    return sha256(msgspec.json.encode(fact)).digest()


async def _events(
    connection: Connection, selection: Selection
) -> AsyncIterator[tuple[bytes, Fact]]:
    driver = await driver_of(connection)
    for partition, pages in [group async for group in subject_groups(driver, selection)]:
        for page in pages:
            for row in sorted(await events_at(driver, partition, page)):
                with suppress(InputError):
                    if type(event := read_event(row.payload)) is ObjectEvent:
                        yield row.payload, event.data.fact
