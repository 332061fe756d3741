"""Replaying an archive into an empty database, and proving its statements on the way."""

import asyncio
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import msgspec

from queueledger.audit.archive import Archive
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
from queueledger.audit.statement_differences import differences
from queueledger.billing import statement_documents
from queueledger.billing.close_computation import Terms, compute_closing
from queueledger.billing.statements import Closing, closes, statements_of
from queueledger.domain.accounting.events import ObjectEvent
from queueledger.domain.accounting.facts import CloseFact
from queueledger.domain.errors import InputError
from queueledger.domain.units import WELL_KNOWN, recorded_units
from queueledger.projector.object_replay import event_of
from queueledger.store.bulk_load import begin_bulk_load, finish_bulk_load
from queueledger.store.database import Connection, Database, driver_of
from queueledger.store.digest import DIGESTED, combined, table_digest
from queueledger.store.events import Cut, StoredEvent, cut_of, events_at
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
    ends = archive.header.ends
    await migrate(database)
    await prepare_partitions(database, len(ends), Feed.DIRECT)
    await begin_bulk_load(database)
    recomputed = {}
    with Spool.open(database, len(ends), scratch, workers) as spool:
        for close in await _read(archive.pages(heads, progress, on_page), spool):
            cut = _cut_of(close)
            if cut.keys() == ends.keys() and all(
                spool.reached[at] <= cut[at] <= ends[at].sequence for at in cut
            ):
                await spool.project_to(cut, archive.size, progress)
                async with database.snapshot() as connection:
                    recomputed[close.id] = await _recompute(connection, close)
        await spool.project_to(cut_of(ends), archive.size, progress)
    digest = await _finish(database)

    async with database.snapshot() as connection:
        stated, problems = [], []
        for close in await closes(connection):
            try:
                stated.append(Closing(close, await statements_of(connection, close)))
            except InputError as error:
                problems.append(f"{close.month}: {error}")
    proofs = [await _prove(database, each, recomputed.get(each.close.id)) for each in stated]
    problems += [
        f"{proof.stated.close.month}: {cause}" for proof in proofs for cause in proof.differences
    ]
    # Another version may keep other things in its ledger, and so have another digest.
    if archive.header.writer == version("queueledger") and archive.header.digest != digest:
        problems.append(
            f"the live ledger's digest was {archive.header.digest or 'unreadable'} when it was "
            f"exported, but its log gives {digest}; run `queueledger audit verify` on it"
        )
    return Replayed(digest, proofs, problems)


async def _finish(database: Database) -> str:
    """Index the ledger for queries, and return its digest. Nothing writes to it any more."""
    digests = {}

    async def hash_rows(table: str) -> None:
        async with database.snapshot() as connection:
            digests[table] = await table_digest(connection, table)

    await together(finish_bulk_load(database), *map(hash_rows, DIGESTED))
    return combined(digests)


async def _read(pages: Iterable[list[StoredEvent]], spool: Spool) -> list[CloseFact]:
    """Spool the pages. Returns their closes, even those that lost a race, in order of cut."""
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


async def _recompute(connection: Connection, close: CloseFact) -> Closing | str:
    units = recorded_units(close.byte_resources)
    if close.byte_resources is not None:
        # A later version may know more names than the close did; the rest must be on the log.
        known = (await load_units(connection)).names
        if wrong := (units.names ^ known) - WELL_KNOWN.names:
            return f"the close and the log differ on whether {min(wrong)} is counted in bytes"
    try:
        return await compute_closing(
            connection, close.month, close.zone, units, close.overfull, Terms.of(close)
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
