"""`queueledger audit`: export, keys, verify, digest, quarantine and retry."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import App, Parameter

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
from queueledger.cli.verdicts import Files, print_verdict
from queueledger.domain.errors import InputError, IntegrityError
from queueledger.domain.instants import instant_text, zone_named
from queueledger.domain.periods import parse_instant
from queueledger.settings import Settings
lazy from queueledger.audit import known_at as past
lazy from queueledger.audit.archive import Archive, joined_pages, verify_archive, write_archive
lazy from queueledger.audit.attestation import attest
lazy from queueledger.audit.chain_check import ProgressCallback
lazy from queueledger.audit.extents import extent_for
lazy from queueledger.audit.logged_closes import LoggedCloses
lazy from queueledger.audit.summaries import digest_document, quarantine_document
lazy from queueledger.audit.trusted_heads import read_trusted_heads
lazy from queueledger.audit.verdict import Evidence, Verdict, judge, judge_archive
lazy from queueledger.audit.verification import verify_live
lazy from queueledger.cli.store_jobs import run_on_stores
lazy from queueledger.recovery.rebuild import rebuild
lazy from queueledger.runtime.store_access import has_private_ledger, open_stores
lazy from queueledger.signing.key_stores import read_keyring
lazy from queueledger.store.completeness import quarantined_count
lazy from queueledger.store.database import Connection, Database
lazy from queueledger.store.events import cut_of
lazy from queueledger.store.partitions import Position

app = App(name="audit", help="Export, verify and replay the event log.")
add_lazy_command(app, "replay", "replay:replay", "Replay an archive, and recompute its statements.")

Via = Annotated[
    Literal["api", "stores"] | None,
    Parameter(
        help="Read through the API, or directly from the stores. Default: the stores if a "
        "database or data folder is set, otherwise the API."
    ),
]
KeysOutput = Annotated[Literal["table", "json", "csv", "pem"], Parameter(name=["--output", "-o"])]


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
    file: Path,
    /,
    *,
    month: str | None = None,
    via: Via = None,
    client: Client = DEFAULT_CLIENT,
    flags: SettingsFlags = None,
) -> None:
    """Export the event log to an archive file, and verify its hash chain.

    Parameters
    ----------
    file
        The archive to create, such as ledger.jsonl.gz. It must not exist yet.
    month
        Export only what proves this closed month, such as 2026-03: an earlier close's snapshot, and
        the events since. Default: the whole log.
    """
    settings = _store_settings(via, flags, client)
    with progress_bar() as progress:
        with new_file(file) as write:
            if settings:
                run_on_stores(_export(settings, month, write, progress))
            else:
                with client.open("GET", "/audit/archive", {"month": month}) as response:
                    for chunk in response.iter_bytes():
                        write(chunk)
                        progress("downloading", response.num_bytes_downloaded, 0)
        try:
            header = verify_archive(file, progress=progress)
        except IntegrityError as error:
            raise IntegrityError(
                f'"{file}" was written, but its event log fails verification: {error}'
            ) from None
    if month is not None and header.month != month:
        print_note("The service is too old to export one month, so this is the whole log.")
    print(f"Wrote {_size(header.ends, header.starts)} to {terminal_text(file)}.")
    if base := header.base:
        print(terminal_text(f"It begins with the snapshot of {base.month}."))
    elif header.month:
        print("It begins with the first event, since no snapshot has all that the month rests on.")
    if header.attestation is None:
        use = "" if header.scope and not header.opening_lines else "It can restore the ledger, but "
        print_note(
            f"The export is not signed, because the service's key was out of reach. {use}"
            "`audit verify --key` needs an export through the API (--via api)."
        )


async def _export(
    settings: Settings,
    month: str | None,
    write: Callable[[bytes], None],
    progress: ProgressCallback,
) -> None:
    found = await read_keyring(settings)
    keyring = None if isinstance(found, str) else found
    async with open_stores(settings) as stores:
        extent = await extent_for(stores.database, month, progress)
        async for chunk in write_archive(stores.database, progress, keyring, extent):
            write(chunk)


@app.command
def keys(
    *,
    output: KeysOutput = "table",
    via: Via = None,
    client: Client = DEFAULT_CLIENT,
    flags: SettingsFlags = None,
) -> None:
    """List the public keys that closes are signed with.

    Parameters
    ----------
    output
        The output format. Save pem for the --key of `audit verify` and `audit replay`.
    """
    if settings := _store_settings(via, flags, client):
        if isinstance(keyring := run_on_stores(read_keyring(settings)), str):
            raise InputError(f"{keyring}; try --via api")
        document = keyring.document()
    else:
        document = client.get("audit/keys")
    rows = [[key["id"], key["state"]] for key in document["keys"]]
    if output == "json":
        print_json(document)
    elif output == "csv":
        print_csv(["id", "state"], rows)
    elif output == "pem":
        sys.stdout.writelines(key["pem"] for key in document["keys"])
    else:
        print_table(["ID", "STATE"], rows)


@app.command
def verify(
    *files: Path,
    key: Files = None,
    against: Files = None,
    head: Several = None,
    ledger: bool = True,
    flags: SettingsFlags = None,
) -> None:
    """Check that the log and its statements are unaltered, in an archive or the live system.

    Parameters
    ----------
    files
        An archive from `audit export`, which is checked offline, or several consecutive ones,
        oldest first, which must join. Without one, the live Kafka topic, event table and ledger
        are checked.
    key
        A file with the service's public keys, from `audit keys -o pem`. The closes must be signed
        with them. Repeat the flag for several files. In the live system, the default is the
        service's own keys.
    against
        Your saved copy of a statement or digest, in JSON. The log must match its hashes and its
        lines. Repeat the flag for several files.
    head
        One saved hash that the log must match, as PARTITION:SEQUENCE:HEAD.
    ledger
        In the live system, also recompute the ledger and compare every row. This is the slow part.
    """
    evidence = Evidence.read(key or (), against or (), head or ())
    try:
        with LoggedCloses.open(evidence.copies) as logged:
            if not files:
                settings = settings_from(flags)
                verdict = run_on_stores(_verify_live(settings, evidence, logged, ledger))
            else:
                verdict = _verify_archives(files, evidence, logged)
    except IntegrityError as error:
        verdict = Verdict([str(error)])
    verdict.not_covered.append("whether the amounts are right, which `audit replay` checks")
    print_verdict(verdict, sys.stderr, sys.stdout)
    if verdict.problems:
        sys.exit(1)


def _verify_archives(files: Sequence[Path], evidence: Evidence, logged: LoggedCloses) -> Verdict:
    with ExitStack() as stack:
        archives = [stack.enter_context(Archive.open(file)) for file in files]
        first, last = archives[0].header, archives[-1].header
        logged.begin_with(archives[0])
        progress = stack.enter_context(progress_bar())
        for _ in joined_pages(archives, evidence.heads, progress, logged.add):
            pass
    print(f"The hash chain is intact: {_size(last.ends, first.starts)}.")
    verdict = judge_archive(last, logged, evidence)
    if len(files) > 1:
        verdict.covered.append(f"the {len(files):,} archives join")
    return verdict


async def _verify_live(
    settings: Settings, evidence: Evidence, logged: LoggedCloses, ledger: bool
) -> Verdict:
    keyring, now = await read_keyring(settings), int(time.time())
    async with open_stores(settings) as stores:
        with progress_bar() as progress:
            ends, problems = await verify_live(
                stores.database,
                stores.topic,
                evidence.heads,
                ledger=ledger,
                progress=progress,
                on_page=logged.add,
                on_opening=logged.add_opening,
            )
    if problems:
        return Verdict(problems)
    print(f"The hash chain is intact: {_size(ends, dict(logged.starts))}.")
    print(
        "Kafka holds the same events."
        if stores.topic
        else "Kafka is not configured, so no topic was compared."
    )
    if ledger:
        print("Every row of the ledger follows from them.")
    attestation, whose = None, "your key" if evidence.keys else "the service's key"
    if isinstance(keyring, str):
        print_note(f"The service's keys were not used: {keyring}.")
    else:
        attestation = attest(keyring, now, ends)
        evidence = evidence._replace(keys=evidence.keys or keyring.public)
    verdict = judge(logged, evidence, cut_of(ends), attestation, instant_text(now), whose)
    if not ledger:
        verdict.not_covered.append("the ledger's rows, because of --no-ledger")
    return verdict


def _size(ends: dict[int, Position], starts: dict[int, Position] | None = None) -> str:
    count = sum(cut_of(ends).values()) - sum(cut_of(starts or {}).values())
    return f"{count:,} events in {len(ends)} partitions"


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
            async with past.known_at(stores.database, instant, whole=True, limit=None) as (
                ledger,
                final,
            ):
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
