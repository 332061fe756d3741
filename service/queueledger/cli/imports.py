"""`queueledger import`, and `queueledger imports`."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal
from urllib.parse import quote

import httpx
from cyclopts import App, Parameter
from rich.progress import Progress

from queueledger.cli.client import DEFAULT_CLIENT, Client
from queueledger.cli.confirmation import Yes, confirm
from queueledger.cli.flags import Several, Switch
from queueledger.cli.history import note_if_not_final
from queueledger.cli.import_output import show_imports, show_result, show_warnings
from queueledger.cli.output import Output, print_json, print_note, terminal_text
from queueledger.cli.progress import bars
from queueledger.domain.errors import InputError, QueueledgerError
from queueledger.domain.expiry_notes import expiry_note

app = App(name="imports", help="List the imports, or void one.")

_Summary = Annotated[Literal["table", "json"], Parameter(name=["--output", "-o"])]
_CHUNK = 2**18


def import_(
    file: Annotated[Path, Parameter(allow_leading_hyphen=True)],
    /,
    *,
    dry_run: Switch = False,
    yes: Yes = False,
    tz: str | None = None,
    date_order: Literal["dmy", "mdy", "ymd"] | None = None,
    decimal: Literal["point", "comma"] | None = None,
    dst: Literal["earlier", "later"] | None = None,
    encoding: str | None = None,
    byte_units: Literal["binary", "decimal"] | None = None,
    repeats: Literal["count", "skip"] | None = None,
    sheet: str | None = None,
    namespace: str | None = None,
    rename: Several = None,
    allow_name: Several = None,
    output: _Summary = "table",
    client: Client = DEFAULT_CLIENT,
) -> None:
    """Import past usage from CSV, a workbook or sacct. Rows that were imported before are skipped.

    Parameters
    ----------
    file
        The file, which may be gzipped, or - for standard input. It needs the columns name,
        namespace, start, end or duration, and one for each resource, such as cpu or GPUs. The
        columns queue, tenant, node_class and Job ID are optional.
    dry_run
        Check the file and show its totals, cost and warnings, but import nothing.
    tz
        The time zone for times without an offset, such as Europe/Paris. Default: the service's.
    date_order
        How to read a date such as 01/02/2026, if the other rows do not settle it.
    decimal
        The decimal mark, for a number such as 1.234 or 1,234.
    dst
        How to read a local time that a daylight saving change repeats or skips.
    encoding
        The file's encoding, such as cp1252. Default: UTF-8, or what the file's byte-order mark
        says.
    byte_units
        Whether GB and MB are powers of 1,024 or of 1,000.
    repeats
        For rows without a Job ID: count each as a job of its own, or skip copies of a row.
    sheet
        The workbook's sheet, if several have a table.
    namespace
        The namespace of rows that name none.
    rename
        OLD=NEW: read a column or a node class under another name. It can be repeated.
    allow_name
        Accept this resource or node class, although it looks like a slip for a known one.
    """
    is_piped = str(file) == "-"
    params = {
        **{"tz": tz, "date_order": date_order, "decimal": decimal, "dst": dst, "sheet": sheet},
        **{"encoding": encoding, "byte_units": byte_units, "repeats": repeats, "rename": rename},
        **{"namespace": namespace, "allow_name": allow_name},
        "file": None
        if is_piped
        else terminal_text(os.fsencode(file.name).decode(errors="replace")),
    }
    with ExitStack() as stack:
        try:
            source = sys.stdin.buffer if is_piped else stack.enter_context(file.open("rb"))
        except OSError as error:
            raise InputError(f'cannot read "{file}": {error.strerror}') from None
        size = file.stat().st_size if not is_piped and file.is_file() else None
        if size and not (dry_run or yes) and sys.stdin and sys.stdin.isatty():
            _confirm(_send(client, source, size, {**params, "dry_run": True}))
            source.seek(0)
        result = _send(client, source, size, {**params, "dry_run": dry_run})
    if output == "json":
        print_json(result)
    else:
        show_result(result, sys.stdout)
    show_warnings(result)


def _confirm(preview: Any) -> None:
    if preview["warnings"]:
        show_result(preview, sys.stderr)
        show_warnings(preview)
        confirm("import these rows despite the warnings", yes=False)


def _send(client: Client, source: BinaryIO, size: int | None, params: dict[str, Any]) -> Any:
    with bars() as bar:
        task = bar.add_task("sending", total=size)

        def chunks() -> Iterator[bytes]:
            while chunk := source.read(_CHUNK):
                yield chunk
                bar.advance(task, len(chunk))

        headers = {"Content-Length": str(size)} if size else {}
        params = {**params, "progress": True}
        with client.open("POST", "/imports", params, content=chunks(), headers=headers) as answer:
            return _follow(answer, bar)


def _follow(response: httpx.Response, bar: Progress) -> Any:
    """Show the progress that the service reports, and return its result."""
    for report in map(json.loads, response.iter_lines()):
        if "result" in report:
            return report["result"]
        if "detail" in report:
            raise QueueledgerError("\n".join(map(terminal_text, report["detail"].split("\n"))))
        progress = report["progress"]
        if [task.description for task in bar.tasks] != [progress["stage"]]:
            for task in bar.task_ids:
                bar.remove_task(task)
            bar.add_task(progress["stage"], total=None)
        bar.update(bar.task_ids[0], completed=progress["done"], total=progress["total"] or None)
    raise QueueledgerError("the service stopped before it had finished; run the command again")


@app.default
def list_imports(
    *, known_at: str | None = None, output: Output = "table", client: Client = DEFAULT_CLIENT
) -> None:
    """List the imports, oldest first.

    Parameters
    ----------
    known_at
        Use only the events that had been recorded by this time.
    """
    listing = client.get("/imports", {"known-at": known_at})
    show_imports(listing, output)
    note_if_not_final(listing)
    if note := expiry_note(listing, "Imports into the months"):
        print_note(note)


@app.command
def void(
    id: str, /, *, reason: str, output: _Summary = "table", client: Client = DEFAULT_CLIENT
) -> None:
    """Withdraw an import. Its rows no longer count, and can be imported again.

    Parameters
    ----------
    id
        As `queueledger imports` lists it.
    reason
        Why. Tenants see it on the corrections of closed months.
    """
    path, params = f"/imports/{quote(id, safe='')}/void", {"reason": reason, "progress": True}
    with bars() as bar, client.open("POST", path, params) as response:
        voided = _follow(response, bar)
    if output == "json":
        return print_json(voided)
    print(f"Voided {voided['id']}: {voided['rows']:,} rows, {voided['from']} to {voided['to']}.")
    print("A month that is closed already gets a correction on the next statement.")
    return None
