"""`queueledger audit replay`."""

import asyncio
import secrets
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from queueledger.api.offline import offline_app
from queueledger.audit import replay as archive_replay
from queueledger.audit.archive import Archive
from queueledger.audit.chain_check import IntegrityError
from queueledger.audit.trusted_heads import TrustedHeads, read_trusted_heads
from queueledger.cli.flags import Switch
from queueledger.cli.output import print_note, terminal_text
from queueledger.cli.progress import progress_bar
from queueledger.cli.settings_flags import settings_from
from queueledger.cli.store_jobs import run_on_stores
from queueledger.domain.errors import InputError, QueueledgerError
from queueledger.embedded.postgres import Postgres
from queueledger.runtime import http
from queueledger.runtime.listening import listen
from queueledger.runtime.probes import Probes
from queueledger.settings import Settings
from queueledger.store.database import Database
from queueledger.supervision import Supervisor
lazy from queueledger.cli.main import app

_QUERY_COMMANDS = ("usage", "statement", "history", "state")
# The temporary database needs no replication or vacuuming.
_SCRATCH = {"wal_level": "minimal", "max_wal_senders": "0", "autovacuum": "off"}


def replay(
    file: Path,
    /,
    *command: str,
    against: Annotated[list[Path] | None, Parameter(negative=())] = None,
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
        After `--`, a usage, statement, history or state command to run on the replayed ledger.
    against
        Your saved copy of a statement or digest, in JSON. The archive must match it. Repeat the
        flag for several files.
    serve
        After the replay, serve those commands on a loopback port until Ctrl-C.
    scratch
        The folder for the temporary database, which is removed at the end. Default: TMPDIR.
    workers
        The number of processes that replay partitions. Default: one for each core, up to 8.
    """
    if command and (serve or command[0] not in _QUERY_COMMANDS):
        raise InputError(f"give --serve, or after `--` one of {', '.join(_QUERY_COMMANDS)}")
    copies = [read_trusted_heads(path) for path in against or ()]
    try:
        folder = tempfile.TemporaryDirectory(prefix="queueledger-replay-", dir=scratch)
    except OSError as error:
        raise InputError(f"cannot use {scratch or 'TMPDIR'}: {error.strerror}") from None
    with folder, Archive.open(file) as archive:
        problems = run_on_stores(
            _replay(archive, Path(folder.name), workers, copies, command, serve)
        )
    if problems:
        raise IntegrityError("the archive failed verification; see the FAILED lines above")


async def _replay(
    archive: Archive,
    folder: Path,
    workers: int | None,
    copies: list[TrustedHeads],
    command: Sequence[str],
    serve: bool,
) -> bool:
    heads = [head for copy in copies for head in copy.heads]
    async with (
        Postgres(folder, durable=False, settings=_SCRATCH) as server,
        Database.open(server.url) as database,
    ):
        with progress_bar() as progress:
            replayed = await archive_replay.replay(
                archive, database, heads, progress, folder, workers
            )
        lines, problems = _report(archive, replayed, copies)
        for line in (*lines, *(f"FAILED: {problem}" for problem in problems)):
            print(terminal_text(line), file=sys.stderr if command or serve else sys.stdout)
        if command or serve:
            settings = settings_from(None)
            if replayed.proofs and "timezone" not in settings.model_fields_set:
                settings.timezone = replayed.proofs[-1].stated.close.zone
            await _serve_queries(settings, database, command)
    return bool(problems)


def _report(
    archive: Archive, replayed: archive_replay.Replayed, copies: list[TrustedHeads]
) -> tuple[list[str], list[str]]:
    lines = [f"Replayed {archive.size:,} events. The ledger's digest is {replayed.digest}."]
    problems = list(replayed.problems)
    for stated, differences in replayed.proofs:
        if not differences:
            count = sum(len(statement.lines) for statement in stated.statements)
            lines.append(
                f"{stated.close.month}: all {count:,} lines of {len(stated.statements):,} "
                f"statements follow from the log; {stated.total()} {stated.close.currency} in all."
            )
    for name, _, statement in copies:
        differences = archive_replay.check_copy(statement, replayed.proofs) if statement else []
        problems += [f"{name}: {difference}" for difference in differences]
        if not differences:
            lines.append(f"{name} agrees with the archive.")
    return lines, problems


async def _serve_queries(settings: Settings, database: Database, command: Sequence[str]) -> None:
    token = secrets.token_urlsafe(32)
    probes = Probes(Supervisor(exit_on_fatal=True))
    with listen("127.0.0.1", 0, "--serve") as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        serving = asyncio.create_task(
            http.serve(offline_app(settings, database, token, probes.answer), listener)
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
