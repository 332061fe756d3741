"""Replaying an archive into an empty database, and proving its statements on the way."""

import asyncio
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import msgspec

from queueledger.audit.archive import Archive, Base
from queueledger.audit.chain_check import (
    PageCallback,
    ProgressCallback,
    TrustedHead,
    no_progress,
    place,
)
from queueledger.audit.known_at import at_cut
from queueledger.audit.logged_closes import MAX_CLOSES
from queueledger.audit.parallel_replay import Spool
from queueledger.audit.snapshot_proof import OutOfReach, SnapshotProof
from queueledger.audit.statement_differences import differences
from queueledger.billing import statement_documents
from queueledger.billing.close_computation import Terms, compute_closing
from queueledger.billing.statements import Closing, closes, statements_of
from queueledger.billing.touched_months import Fingerprints
from queueledger.domain.accounting.events import ObjectEvent
from queueledger.domain.accounting.facts import CloseFact
from queueledger.domain.errors import InputError
from queueledger.domain.units import WELL_KNOWN, recorded_units
from queueledger.opening.loading import Beginning
from queueledger.opening.stored import save_opening
from queueledger.projector.object_replay import event_of
from queueledger.snapshots.comparison import ContentDigest
from queueledger.snapshots.content import snapshot_since
from queueledger.snapshots.format import Snapshot, SnapshotError
from queueledger.snapshots.loading import begin_ledger
from queueledger.snapshots.parts import SnapshotParts, scratch_file, stored_snapshot
from queueledger.snapshots.reach import Reach
from queueledger.snapshots.taking import snapshot_lines
from queueledger.store.bulk_load import begin_bulk_load, finish_bulk_load
from queueledger.store.database import Connection, Database, driver_of
from queueledger.store.digest import DIGESTED, combined, table_digest
from queueledger.store.event_blocks import StoredEvent
from queueledger.store.events import Cut, cut_of, events_at
from queueledger.store.migration import migrate
from queueledger.store.partitions import Feed, prepare_partitions
from queueledger.store.units import load_units
from queueledger.supervision import together


class Proof(NamedTuple):
    stated: Closing
    differences: list[str]
    """Between the statements and what follows from the log. Empty if they are proved."""


class Replayed(NamedTuple):
    digest: str
    proofs: list[Proof]
    problems: list[str]
    base: CloseFact | None
    """The close whose snapshot the ledger began with."""
    unproved: list[tuple[CloseFact, str]]
    """The later closes that need more than that snapshot has, each with the reason."""
    snapshots: list[str]
    """The months whose snapshots were found to follow from the log."""


class _Found(NamedTuple):
    """What the ledger gave at each close's cut, by the close's id."""

    closings: dict[str, Closing | OutOfReach | str]
    snapshots: dict[str, bytes]


async def replay(
    archive: Archive,
    database: Database,
    heads: Sequence[TrustedHead] = (),
    progress: ProgressCallback = no_progress,
    scratch: Path | None = None,
    workers: int | None = None,
    on_page: PageCallback | None = None,
) -> Replayed:
    """`database` must be empty. It ends up holding the archive's ledger."""
    header, ends, found = archive.header, cut_of(archive.header.ends), _Found({}, {})
    await migrate(database)
    await prepare_partitions(database, len(ends), Feed.DIRECT)
    await begin_bulk_load(database)
    with Spool.open(database, cut_of(header.starts), scratch, workers) as spool:
        logged, proof = await _read(
            archive.pages(heads, progress, on_page), spool, archive, database
        )
        for close in logged:
            cut = _cut_of(close)
            if cut.keys() == ends.keys() and all(
                spool.reached[at] <= cut[at] <= ends[at] for at in cut
            ):
                await spool.project_to(cut, archive.size, progress)
                async with database.snapshot() as connection:
                    await _examine(connection, close, proof, found)
        await spool.project_to(ends, archive.size, progress)
    replayed = Replayed(await _finish(database), [], [], proof.base if proof else None, [], [])
    async with database.snapshot() as connection:
        won = await closes(connection)
    for close in won:
        if not header.base or close.number > header.base.number:
            await _judge(database, close, found, replayed)
    is_comparable = _has_same_ledger(header.writer) and (not header.scope or archive.opening)
    if is_comparable and header.digest != replayed.digest:
        replayed.problems.append(
            f"the live ledger's digest was {header.digest or 'unreadable'} when it was exported, "
            f"but its log gives {replayed.digest}; run `queueledger audit verify` on it"
        )
    return replayed


def _has_same_ledger(writer: str) -> bool:
    """Other versions keep other things in their ledgers, so their digests and snapshots differ."""
    return writer in ("0.4.0", "0.5.0", "0.6.0", "0.6.1", version("queueledger"))


async def _examine(
    connection: Connection, close: CloseFact, proof: SnapshotProof | None, found: _Found
) -> None:
    """The ledger stands at the close's cut."""
    if proof:
        if close.number == len(await closes(connection)) + 1:  # Or it has lost a race.
            since = await proof.unchanged(connection, close)
            found.closings[close.id] = (
                since
                if isinstance(since, OutOfReach | str)
                else await _recompute(connection, close, since)
            )
        return
    found.closings[close.id] = await _recompute(connection, close)
    if (info := close.snapshot) and _has_same_ledger(info.writer):
        digest = ContentDigest()
        async for lines in snapshot_lines(connection, snapshot_since(close)):
            digest.add(lines)
        found.snapshots[close.id] = digest.value()


async def _judge(database: Database, close: CloseFact, found: _Found, replayed: Replayed) -> None:
    recomputed = found.closings.get(close.id)
    if recomputed is None and replayed.base:
        recomputed = OutOfReach("its cut crosses that of another close")
    if isinstance(recomputed, OutOfReach):
        replayed.unproved.append((close, recomputed.cause))
        return
    try:
        async with database.snapshot() as connection:
            stated = Closing(close, await statements_of(connection, close))
    except InputError as error:
        replayed.problems.append(f"{close.month}: {error}")
        return
    replayed.proofs.append(proof := await _prove(database, stated, recomputed))
    replayed.problems.extend(f"{close.month}: {cause}" for cause in proof.differences)
    if not proof.differences and (expected := found.snapshots.get(close.id)):
        async with database.snapshot() as connection:
            await _check_snapshot(connection, close, expected, replayed)


async def _check_snapshot(
    connection: Connection, close: CloseFact, expected: bytes, replayed: Replayed
) -> None:
    digest = ContentDigest()
    try:
        async with stored_snapshot(connection, close) as snapshot:
            digest.add(snapshot.lines())
            if digest.value() != expected or snapshot.since != snapshot_since(close):
                raise snapshot.error("differs from the ledger that the log gives at its cut")
    except SnapshotError as error:
        replayed.problems.append(str(error))
    else:
        replayed.snapshots.append(close.month)


async def _finish(database: Database) -> str:
    """Index the ledger for queries, and return its digest. Nothing writes to it any more."""
    digests = {}

    async def hash_rows(table: str) -> None:
        async with database.snapshot() as connection:
            digests[table] = await table_digest(connection, table)

    await together(finish_bulk_load(database), *map(hash_rows, DIGESTED))
    return combined(digests)


async def _read(
    pages: Iterable[list[StoredEvent]], spool: Spool, archive: Archive, database: Database
) -> tuple[list[CloseFact], SnapshotProof | None]:
    """Spool the pages and, if they start at a snapshot, begin the ledger with it."""
    header = archive.header
    if not (base := header.base):
        return await _spool(pages, spool), None
    with scratch_file() as file:
        parts, reach = SnapshotParts.into(file, base.id), Reach(base.since)

        def examined(page: list[StoredEvent]) -> list[StoredEvent]:
            reach.add(page)
            for row in page:
                parts.add(row.payload)
            return page

        logged = await _spool(map(examined, pages), spool)
        if not (close := next((each for each in logged if each.id == base.id), None)):
            raise SnapshotError(base.month, "cannot be used, because the archive lacks its close")
        snapshot = Snapshot(close, file)
        if (Base.of(close), _cut_of(close)) != (base, cut_of(header.starts)):
            raise snapshot.error("is not the one at which the archive starts")
        if opening := archive.opening:
            await save_opening(database, opening)
            await Beginning(snapshot, opening.file).begin_log(database, header.starts)
        else:
            await begin_ledger(database, snapshot, header.starts)
        reach.settle(snapshot)
    proof = SnapshotProof(close, reach)
    async with database.snapshot() as connection:
        await proof.begin(connection)
    return [each for each in logged if each.number > close.number], proof


async def _spool(pages: Iterable[list[StoredEvent]], spool: Spool) -> list[CloseFact]:
    """Returns their closes, even those that lost a race, in order of cut."""
    found: list[CloseFact] = []
    hint = f'"{CloseFact.kind}"'.encode()
    for page in pages:
        spool.add(page)
        for event in (event_of(row) for row in page if hint in row.payload):
            if type(event) is ObjectEvent and isinstance(event.data.fact, CloseFact):
                found.append(event.data.fact)
        del found[MAX_CLOSES:]
        await asyncio.sleep(0)  # For Ctrl-C.
    return sorted(found, key=lambda close: sum(_cut_of(close).values()))


def _cut_of(close: CloseFact) -> Cut:
    return {point.partition: point.sequence for point in close.cut}


async def _recompute(
    connection: Connection, close: CloseFact, since: Fingerprints | None = None
) -> Closing | str:
    units = recorded_units(close.byte_resources)
    if close.byte_resources is not None:
        # A later version may know more names than the close did; the rest must be on the log.
        known = (await load_units(connection)).names
        if wrong := (units.names ^ known) - WELL_KNOWN.names:
            return f"the close and the log differ on whether {min(wrong)} is counted in bytes"
    try:
        return await compute_closing(
            connection, close.month, close.zone, units, close.overfull, Terms.of(close), since
        )
    except InputError as error:
        return f"it could not have been closed at its cut: {error}"


async def _prove(database: Database, stated: Closing, recomputed: Closing | str | None) -> Proof:
    close = stated.close
    if recomputed is None:
        # Its cut crosses another close's, as when a restored database was still catching up.
        try:
            async with at_cut(database, _cut_of(close)) as connection:
                recomputed = await _recompute(connection, close)
        except InputError as error:
            return Proof(stated, [str(error)])
    found = []
    async with database.snapshot() as connection:
        for point in close.cut:
            rows = await events_at(await driver_of(connection), point.partition, [point.sequence])
            found += [
                f"{place(row.partition, row.offset, row.sequence)}: the chain's head differs from "
                "the close's; an event up to here was changed and the chain recomputed"
                for row in rows
                if row.chain.hex() != point.head
            ]
    if isinstance(recomputed, str):
        return Proof(stated, [*found, recomputed])
    taken = "id", "closed", "author", "cut", "byte_resources", "snapshot"
    given = {name: getattr(close, name) for name in taken}
    if close.unknown_losses is None:
        given["unknown_losses"] = None
    expected = recomputed._replace(close=msgspec.structs.replace(recomputed.close, **given))
    try:
        return Proof(
            stated,
            found
            + differences(
                statement_documents.document(stated), statement_documents.document(expected)
            ),
        )
    except ValueError as error:
        return Proof(stated, [*found, f"a statement cannot be read: {error}"])
