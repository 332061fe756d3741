"""`queueledger audit`: export, verify, digest, quarantine and retry."""

import os
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import App, Parameter

from queueledger.audit import known_at as past
from queueledger.audit.archive import verify_archive, write_archive
from queueledger.audit.chain_check import IntegrityError, ProgressCallback, TrustedHead
from queueledger.audit.summaries import digest_document, quarantine_document
from queueledger.audit.trusted_heads import parse_head, read_trusted_heads
from queueledger.cli.atomic_file import new_file
from queueledger.cli.client import DEFAULT_CLIENT, Client
from queueledger.cli.flags import Several, add_lazy_command
from queueledger.cli.history import note_if_not_final
from queueledger.cli.output import (
    Output,
    print_csv,
    print_json,
    print_note,
    print_table,
    terminal_text,
)
from queueledger.cli.progress import progress_bar
from queueledger.cli.settings_flags import SettingsFlags, settings_from
from queueledger.cli.store_jobs import run_on_stores
from queueledger.domain.errors import InputError
from queueledger.domain.instants import instant_text, zone_named
from queueledger.domain.periods import parse_instant
from queueledger.runtime.store_access import has_private_ledger, open_stores
from queueledger.settings import Settings
from queueledger.store.completeness import quarantined_count
from queueledger.store.database import Connection, Database
from queueledger.store.partitions import Position
lazy from queueledger.audit.verification import verify_live
lazy from queueledger.recovery.rebuild import rebuild

app = App(name="audit", help="Export, verify and replay the event log.")
add_lazy_command(app, "replay", "replay:replay", "Replay an archive, and recompute its statements.")

Via = Annotated[
    Literal["api", "stores"] | None,
    Parameter(
        help="Read through the API, or directly from the stores. Default: the stores if a "
        "database or data folder is set, otherwise the API."
    ),
]
Against = Annotated[list[Path] | None, Parameter(negative=())]


def _store_settings(via: str | None, flags: Settings | None, client: Client) -> Settings | None:
    """The settings for reading the stores directly, or None to use the API.

    If the user named a server, a ledger left in the default data folder is ignored.
    """
    settings = settings_from(flags)
    if via:
        return settings if via == "stores" else None
    if client.server != os.environ.get("QUEUELEDGER_SERVER", DEFAULT_CLIENT.server):
        return None
    is_named = "data_dir" in settings.model_fields_set or client == DEFAULT_CLIENT
    return (
        settings if settings.database_url or (is_named and has_private_ledger(settings)) else None
    )


@app.command
def export(
    file: Path, /, *, via: Via = None, client: Client = DEFAULT_CLIENT, flags: SettingsFlags = None
) -> None:
    """Export the whole event log to an archive file, and verify its hash chain.

    Parameters
    ----------
    file
        The archive to create, such as ledger.jsonl.gz. It must not exist yet.
    """
    settings = _store_settings(via, flags, client)
    with progress_bar() as progress:
        with new_file(file) as write:
            if settings:
                run_on_stores(_export(settings, write, progress))
            else:
                with client.open("GET", "/audit/archive") as response:
                    for chunk in response.iter_bytes():
                        write(chunk)
                        progress("downloading", response.num_bytes_downloaded, 0)
        try:
            header = verify_archive(file, progress=progress)
        except IntegrityError as error:
            raise IntegrityError(
                f'"{file}" was written, but its event log fails verification: {error}'
            ) from None
    print(f"Wrote {_size(header.ends)} to {terminal_text(file)}.")


async def _export(
    settings: Settings, write: Callable[[bytes], None], progress: ProgressCallback
) -> None:
    async with open_stores(settings) as stores:
        async for chunk in write_archive(stores.database, progress):
            write(chunk)


@app.command
def verify(
    file: Path | None = None,
    /,
    *,
    against: Against = None,
    head: Several = None,
    ledger: bool = True,
    flags: SettingsFlags = None,
) -> None:
    """Check that the event log has not been altered, in an archive or in the live system.

    Parameters
    ----------
    file
        An archive from `audit export`, which is checked offline. Without one, the live Kafka topic,
        event table and ledger are checked.
    against
        Your saved copy of a statement or digest, in JSON. The log must match the hashes in it.
        Repeat the flag for several files.
    head
        One saved hash that the log must match, as PARTITION:SEQUENCE:HEAD.
    ledger
        In the live system, also recompute the ledger and compare every row. This is the slow part.
    """
    heads = [saved for path in against or () for saved in read_trusted_heads(path).heads]
    heads += map(parse_head, head or ())
    if file is None:
        ends = run_on_stores(_verify_live(settings_from(flags), heads, ledger))
    else:
        with progress_bar() as progress:
            ends = verify_archive(file, heads, progress).ends
        print(f"The hash chain is intact: {_size(ends)}.")
    if heads:
        print(_coverage(heads, ends))
    else:
        print_note(
            "Whoever edits the log can also recompute its chain. To rule that out, give a saved "
            "statement or digest with --against."
        )


def _coverage(heads: list[TrustedHead], ends: dict[int, Position]) -> str:
    """Say how much of a verified log the saved hashes cover, and how much they do not."""
    covered = {head.partition: head.sequence for head in sorted(heads)}
    count = sum(covered.values())
    rest = sum(end.sequence for end in ends.values()) - count
    if covered.keys() >= ends.keys():
        matched, others = f"events 1 to {count:,}", "later"
    else:
        ranges = (f"1 to {last:,} of partition {number}" for number, last in covered.items())
        matched, others = f"events {' and '.join(ranges)}", "other"
    verdict = f"PASS: {matched} match your copy." if count else "Your copy covers no events."
    if rest == 1:
        return f"{verdict} The 1 {others} event is not covered by it."
    return f"{verdict} The {rest:,} {others} events are not covered by it." if rest else verdict


async def _verify_live(
    settings: Settings, heads: list[TrustedHead], ledger: bool
) -> dict[int, Position]:
    async with open_stores(settings) as stores:
        with progress_bar() as progress:
            ends, problems = await verify_live(
                stores.database, stores.topic, heads, ledger=ledger, progress=progress
            )
    if problems:
        raise IntegrityError("\n".join(map(terminal_text, problems)))
    print(f"The hash chain is intact: {_size(ends)}.")
    print(
        "Kafka holds the same events."
        if stores.topic
        else "Kafka is not configured, so no topic was compared."
    )
    if ledger:
        print("Every row of the ledger follows from them.")
    return ends


def _size(ends: dict[int, Position]) -> str:
    return f"{sum(end.sequence for end in ends.values()):,} events in {len(ends)} partitions"


@app.command
def digest(
    *,
    known_at: str | None = None,
    at_cut: Path | None = None,
    output: Output = "table",
    via: Via = None,
    client: Client = DEFAULT_CLIENT,
    flags: SettingsFlags = None,
) -> None:
    """Print a hash of the whole ledger, and the log position (the cut) that it was computed at.

    Parameters
    ----------
    known_at
        Use only the events that had been recorded by this time. Default: now.
    at_cut
        Use the cut of a statement or digest that was saved as JSON. This reads the stores directly.
    """
    if known_at and at_cut:
        raise InputError("give --known-at or --at-cut, not both")
    settings = _store_settings("stores" if at_cut else via, flags, client)
    if settings:
        document = run_on_stores(_digest(settings, known_at, at_cut))
    else:
        document = client.get("audit/digest", {"known-at": known_at})
    columns = ["partition", "sequence", "next_offset", "head"]
    rows = [[point[name] for name in columns] for point in document["cut"]]
    if output == "json":
        print_json(document)
    elif output == "csv":
        print_csv(["digest", *columns], ([document["digest"], *row] for row in rows))
    else:
        print(f"{document['digest']}\n")
        print_table([name.upper().replace("_", " ") for name in columns], rows, range(3))
    note_if_not_final(document)


async def _digest(settings: Settings, known_at: str | None, at_cut: Path | None) -> dict[str, Any]:
    async with open_stores(settings) as stores:
        if known_at:
            instant = parse_instant(known_at, zone_named(settings.timezone))
            async with past.known_at(stores.database, instant, None) as (ledger, final):
                known = {"known_at": instant_text(instant), "final": final}
                return await digest_document(ledger) | known
        snapshot: AbstractAsyncContextManager[Connection] = stores.database.snapshot()
        if at_cut:
            cut = {saved.partition: saved.sequence for saved in read_trusted_heads(at_cut).heads}
            snapshot = past.at_cut(stores.database, cut)
        async with snapshot as ledger:
            return await digest_document(ledger)


@app.command
def quarantine(
    *,
    limit: int = 1000,
    output: Output = "table",
    via: Via = None,
    client: Client = DEFAULT_CLIENT,
    flags: SettingsFlags = None,
) -> None:
    """List the quarantined events, which could not be applied in full, with the cause of each.

    Parameters
    ----------
    limit
        Show only this many of the latest events.
    """

    async def read(settings: Settings) -> dict[str, Any]:
        async with open_stores(settings) as stores, stores.database.snapshot() as ledger:
            return await quarantine_document(ledger, limit)

    if limit < 1:
        raise InputError("--limit must be at least 1")
    settings = _store_settings(via, flags, client)
    document = (
        run_on_stores(read(settings))
        if settings
        else client.get("audit/quarantine", {"limit": limit})
    )
    columns = ["recorded", "partition", "offset", "object", "cause"]
    rows = [[event[name] for name in columns] for event in document["events"]]
    if output == "json":
        return print_json(document)
    if output == "csv":
        print_csv(columns, rows)
    elif rows:
        print_table([name.upper() for name in columns], rows, (1, 2))
    return print_note(f"Showing {len(rows):,} of {document['count']:,} quarantined events.")


@app.command
def retry(*, flags: SettingsFlags = None) -> None:
    """Apply the quarantined events again, for example after an upgrade.

    This rebuilds the ledger.
    """

    async def count(database: Database) -> int:
        async with database.snapshot() as ledger:
            return await quarantined_count(ledger)

    async def run(settings: Settings) -> str:
        async with open_stores(settings) as stores:
            if not (before := await count(stores.database)):
                return "No event is quarantined."
            with progress_bar() as progress:
                await rebuild(stores.database, progress=progress)
            return f"Quarantined events: {before:,} before, {await count(stores.database):,} now."

    print(run_on_stores(run(settings_from(flags)), "interrupted; the ledger was not changed"))
