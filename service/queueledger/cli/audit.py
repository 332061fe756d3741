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
from queueledger.cli.flags import Several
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
from queueledger.cli.store_jobs import work
from queueledger.domain.errors import InputError
from queueledger.domain.instants import instant_text, zone_named
from queueledger.domain.periods import parse_instant
from queueledger.runtime.store_access import has_private_ledger, open_stores
from queueledger.settings import Settings
from queueledger.store.completeness import quarantined_count
from queueledger.store.database import Connection, Database
from queueledger.store.partitions import Position

app = App(name="audit", help="Export, verify and replay the log.")
app.command(
    "queueledger.cli.replay:replay",
    name="replay",
    help="Rebuild an archive in a scratch database, and recompute its statements.",
)

Via = Annotated[
    Literal["api", "stores"] | None,
    Parameter(help="Default: the stores if a database or data folder is set, else the API."),
]
Against = Annotated[list[Path] | None, Parameter(negative=())]


def _stores_if_meant(via: str | None, flags: Settings | None, client: Client) -> Settings | None:
    """None for the API. A ledger left in the default folder must not stand in for a server's."""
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
    """Write the whole log to an archive, and check it.

    Parameters
    ----------
    file
        A new file, such as ledger.jsonl.gz.
    """
    settings = _stores_if_meant(via, flags, client)
    with progress_bar() as progress:
        with new_file(file) as write:
            if settings:
                work(_export(settings, write, progress))
            else:
                with client.open("GET", "/audit/archive") as response:
                    for chunk in response.iter_bytes():
                        write(chunk)
                        progress("downloading", response.num_bytes_downloaded, 0)
        try:
            header = verify_archive(file, progress=progress)
        except IntegrityError as flaw:
            raise IntegrityError(
                f"{file} is written, but the log in it is not sound: {flaw}"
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
    """Check an archive offline or, without one, the live Kafka topic, event table and ledger.

    Parameters
    ----------
    file
        An archive from `audit export`.
    against
        A statement or digest saved as JSON, whose heads the chain must pass; may be repeated.
    head
        The same for one partition, as PARTITION:SEQUENCE:HEAD.
    ledger
        On the live system, also derive the ledger again and compare it. This takes the longest.
    """
    anchors = [anchor for path in against or () for anchor in read_trusted_heads(path).heads]
    anchors += map(parse_head, head or ())
    if file is None:
        ends = work(_verify_live(settings_from(flags), anchors, ledger))
    else:
        with progress_bar() as progress:
            ends = verify_archive(file, anchors, progress).ends
        print(f"The chain holds over {_size(ends)}.")
    if anchors:
        vouched = {a.partition: a.sequence for a in sorted(anchors)}
        print(f"The heads given vouch for {sum(vouched.values()):,} of them.")
    else:
        print_note("A chain can be recomputed after an edit; --against shows that it was not.")


async def _verify_live(
    settings: Settings, anchors: list[TrustedHead], ledger: bool
) -> dict[int, Position]:
    from queueledger.audit.verification import verify_live  # Checking a file needs none of it.

    async with open_stores(settings) as stores:
        with progress_bar() as progress:
            ends, flaws = await verify_live(
                stores.database, stores.topic, anchors, ledger=ledger, progress=progress
            )
    if flaws:
        raise IntegrityError("\n".join(map(terminal_text, flaws)))
    print(f"The chain holds over {_size(ends)}.")
    print(
        "Kafka holds the same events." if stores.topic else "No Kafka is set, so none was compared."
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
    """Print the ledger's digest and the cut of the log that it follows from.

    Parameters
    ----------
    known_at
        At the cut of what had been recorded by this time. Default: now.
    at_cut
        At the cut of a statement or digest saved as JSON. This needs the stores.
    """
    if known_at and at_cut:
        raise InputError("give --known-at or --at-cut, not both")
    settings = _stores_if_meant("stores" if at_cut else via, flags, client)
    if settings:
        document = work(_digest(settings, known_at, at_cut))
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
            cut = {anchor.partition: anchor.sequence for anchor in read_trusted_heads(at_cut).heads}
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
    """List the events that could not be used, or not in full, and why.

    Parameters
    ----------
    limit
        The most to show; the latest are kept.
    """

    async def read(settings: Settings) -> dict[str, Any]:
        async with open_stores(settings) as stores, stores.database.snapshot() as ledger:
            return await quarantine_document(ledger, limit)

    if limit < 1:
        raise InputError("--limit must be at least 1")
    settings = _stores_if_meant(via, flags, client)
    document = (
        work(read(settings)) if settings else client.get("audit/quarantine", {"limit": limit})
    )
    columns = ["recorded", "partition", "offset", "object", "cause"]
    rows = [[event[name] for name in columns] for event in document["events"]]
    if output == "json":
        return print_json(document)
    if output == "csv":
        print_csv(columns, rows)
    elif rows:
        print_table([name.upper() for name in columns], rows, (1, 2))
    return print_note(f"{len(rows):,} of {document['count']:,} quarantined events.")


@app.command
def retry(*, flags: SettingsFlags = None) -> None:
    """Try the quarantined events again with this version, by rebuilding the ledger."""
    from queueledger.recovery.rebuild import rebuild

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

    print(work(run(settings_from(flags)), "stopped; the ledger is as it was"))
