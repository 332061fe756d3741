"""`queueledger audit replay`."""

import asyncio
import secrets
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from queueledger.api.offline import offline_app
from queueledger.audit import replay as archive_replay
from queueledger.audit.archive import Archive, Base
from queueledger.audit.logged_closes import LoggedCloses
from queueledger.audit.verdict import Evidence, Verdict, judge_replay
from queueledger.cli.flags import Switch
from queueledger.cli.output import print_note, terminal_text
from queueledger.cli.progress import progress_bar
from queueledger.cli.settings_flags import settings_from
from queueledger.cli.store_jobs import run_on_stores
from queueledger.cli.verdicts import Files, print_verdict
from queueledger.domain.errors import InputError, IntegrityError, QueueledgerError
from queueledger.embedded.postgres import Postgres
from queueledger.embedded.programs import Program, cache_dir
from queueledger.runtime import http
from queueledger.runtime.listening import listen
from queueledger.runtime.probes import Probes
from queueledger.settings import Settings
from queueledger.signing.key_stores import FixedKeyStore, KeyStore
from queueledger.signing.keyring import Keyring
from queueledger.store.database import Database
from queueledger.supervision import Supervisor
lazy from queueledger.cli.main import app

_QUERY_COMMANDS = ("usage", "capacity", "statement", "history", "state", "imports")
# The temporary database needs no replication or vacuuming.
_SCRATCH = {"wal_level": "minimal", "max_wal_senders": "0", "autovacuum": "off"}


def replay(
    file: Path,
    /,
    *command: str,
    key: Files = None,
    against: Files = None,
    download: bool = True,
    serve: Switch = False,
    scratch: Path | None = None,
    workers: Annotated[int | None, Parameter(validator=validators.Number(gte=1))] = None,
) -> None:
    """Replay an archive in a temporary database, and recompute each closed month's statements.

    Parameters
    ----------
    file
        An archive from `audit export`.
    command
        After `--`, a usage, capacity, statement, history, state or imports command to run on
        the result.
    key
        A file with the service's public keys, from `audit keys -o pem`. The closes must be signed
        with them. Repeat the flag for several files.
    against
        Your saved copy of a statement or digest, in JSON. The archive must match it. Repeat the
        flag for several files.
    download
        If this machine has no PostgreSQL, say so and download one from conda-forge.
    serve
        After the replay, serve those commands on a loopback port until Ctrl-C.
    scratch
        The folder for the temporary database, which is removed at the end. Default: TMPDIR.
    workers
        The number of processes that replay partitions. Default: one for each core, up to 8.
    """
    if command and (serve or command[0] not in _QUERY_COMMANDS):
        raise InputError(f"give --serve, or after `--` one of {', '.join(_QUERY_COMMANDS)}")
    evidence = Evidence.read(key or (), against or ())
    try:
        folder = tempfile.TemporaryDirectory(prefix="queueledger-replay-", dir=scratch)
    except OSError as error:
        raise InputError(f"cannot use {scratch or 'TMPDIR'}: {error.strerror}") from None
    server = Postgres(Path(folder.name), durable=False, settings=_SCRATCH)
    server.before_download = partial(_announce_download, download)
    with folder, Archive.open(file) as archive:
        verdict = run_on_stores(_replay(archive, server, workers, evidence, command, serve))
    if verdict.problems:
        sys.exit(1)


def _announce_download(is_allowed: bool, program: Program) -> None:
    need = f"a replay needs PostgreSQL {program.at_least[0]} or later, and none is on PATH"
    if not is_allowed:
        raise InputError(f"{need}; install it, or leave out --no-download")
    print_note(
        f"Downloading PostgreSQL {program.version} from conda-forge into {cache_dir()}, because "
        f"{need}. Nothing of the archive is sent. --no-download forbids this."
    )


async def _replay(
    archive: Archive,
    server: Postgres,
    workers: int | None,
    evidence: Evidence,
    command: Sequence[str],
    serve: bool,
) -> Verdict:
    report = sys.stderr if command or serve else sys.stdout
    async with server, Database.open(server.url) as database:
        try:
            with progress_bar() as progress, LoggedCloses.open(evidence.copies) as logged:
                logged.begin_with(archive)
                replayed = await archive_replay.replay(
                    archive,
                    database,
                    evidence.heads,
                    progress,
                    server.directory,
                    workers,
                    logged.add,
                )
                verdict = judge_replay(archive.header, logged, evidence, replayed)
        except IntegrityError as error:
            print_verdict(verdict := Verdict([str(error)]), report, report)
            return verdict
        for line in _summary(archive, replayed):
            print(terminal_text(line), file=report)
        if not verdict.problems:
            for copy in evidence.copies:
                print(terminal_text(f"{copy.name} agrees with the archive."), file=report)
        print_verdict(verdict, report, report)
        if command or serve:
            settings = settings_from(None)
            if replayed.proofs and "timezone" not in settings.model_fields_set:
                settings.timezone = replayed.proofs[-1].stated.close.zone
            keys = FixedKeyStore(Keyring(public=tuple(evidence.keys)))
            # With an opening it is a whole ledger, which itself refuses what has expired.
            base = None if archive.opening else archive.header.base
            await _serve_queries(settings, database, keys, command, base)
    return verdict


def _summary(archive: Archive, replayed: archive_replay.Replayed) -> Iterator[str]:
    if base := archive.header.base:
        yield f"Replayed {archive.size:,} events, from the snapshot of {base.month}."
    else:
        yield f"Replayed {archive.size:,} events. The ledger's digest is {replayed.digest}."
    for stated, differences in replayed.proofs:
        if not differences:
            count = sum(len(statement.lines) for statement in stated.statements)
            yield (
                f"{stated.close.month}: all {count:,} lines of {len(stated.statements):,} "
                f"statements follow from the log; {stated.total()} {stated.close.currency} in all."
            )


async def _serve_queries(
    settings: Settings,
    database: Database,
    keys: KeyStore,
    command: Sequence[str],
    base: Base | None,
) -> None:
    if base and (not command or command[0] == "history"):
        print_note(terminal_text(f"`history` has only the events since the close of {base.month}."))
    token = secrets.token_urlsafe(32)
    probes = Probes(Supervisor(exit_on_fatal=True))
    with listen("127.0.0.1", 0, "--serve") as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        serving = asyncio.create_task(
            http.serve(offline_app(settings, database, token, keys, probes.answer, base), listener)
        )
        try:
            if command:
                await asyncio.to_thread(
                    _run_command, [*command, f"--server={url}", f"--token={token}"]
                )
            else:
                print(f"export QUEUELEDGER_SERVER={url} QUEUELEDGER_TOKEN={token}", flush=True)
                print_note(
                    "Set those variables in another shell, and run any of: "
                    f"{', '.join(_QUERY_COMMANDS)}. Press Ctrl-C to stop."
                )
                # Ctrl-C is the normal way to end --serve.
                with suppress(asyncio.CancelledError):
                    await asyncio.shield(serving)
        finally:
            serving.cancel()
            await asyncio.wait([serving])


def _run_command(arguments: list[str]) -> None:
    try:
        app(arguments)
    except SystemExit as exit:
        if exit.code:
            raise QueueledgerError(f"`{arguments[0]}` failed") from None
