"""`queueledger import`."""

import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal

from cyclopts import Parameter
from rich.progress import Progress

from queueledger.cli.client import DEFAULT_CLIENT, Client
from queueledger.cli.flags import Switch
from queueledger.cli.output import print_json, terminal_text
from queueledger.cli.progress import bars
from queueledger.domain.errors import InputError, QueueledgerError
from queueledger.domain.units import units_of

_CHUNK = 2**18


def import_(
    file: Annotated[Path, Parameter(allow_leading_hyphen=True)],
    /,
    *,
    dry_run: Switch = False,
    tz: str | None = None,
    date_order: Literal["dmy", "mdy", "ymd"] | None = None,
    decimal: Literal["point", "comma"] | None = None,
    dst: Literal["earlier", "later"] | None = None,
    encoding: str | None = None,
    output: Annotated[Literal["table", "json"], Parameter(name=["--output", "-o"])] = "table",
    client: Client = DEFAULT_CLIENT,
) -> None:
    """Import past usage from a CSV file. Rows that were imported before are skipped.

    Parameters
    ----------
    file
        The CSV file, or - for standard input. It needs the columns name, namespace, queue, start
        and end, and one for each resource, such as cpu or nvidia.com/gpu. The columns tenant and
        node_class are optional.
    dry_run
        Check the file and show its totals, but import nothing.
    tz
        The time zone for times without an offset, such as Europe/Paris. Default: the service's.
    date_order
        How to read a date such as 01/02/2026.
    decimal
        The decimal mark, for a number such as 1.234 or 1,234.
    dst
        How to read a local time that a daylight saving change repeats or skips.
    encoding
        The file's encoding, such as cp1252. Default: UTF-8, or what the file's byte-order mark
        says.
    """
    options = {"tz": tz, "date_order": date_order, "decimal": decimal, "dst": dst}
    params = {**options, "encoding": encoding, "dry_run": dry_run, "progress": True}
    with ExitStack() as stack:
        try:
            source = sys.stdin.buffer if str(file) == "-" else stack.enter_context(file.open("rb"))
        except OSError as error:
            raise InputError(f'cannot read "{file}": {error.strerror}') from None
        size = file.stat().st_size if str(file) != "-" and file.is_file() else None
        result = _send(client, source, size, params, stack.enter_context(bars()))
    if output == "json":
        print_json(result)
    else:
        print("\n".join(map(terminal_text, _summary(result))))


def _send(
    client: Client, source: BinaryIO, size: int | None, params: dict[str, Any], bar: Progress
) -> Any:
    stage, task = "sending", bar.add_task("sending", total=size)

    def chunks() -> Iterator[bytes]:
        while chunk := source.read(_CHUNK):
            yield chunk
            bar.advance(task, len(chunk))

    headers = {"Content-Type": "text/csv", **({"Content-Length": str(size)} if size else {})}
    with client.open("POST", "/imports", params, content=chunks(), headers=headers) as response:
        for report in map(json.loads, response.iter_lines()):
            if "result" in report:
                return report["result"]
            if "detail" in report:
                raise QueueledgerError("\n".join(map(terminal_text, report["detail"].split("\n"))))
            progress = report["progress"]
            if progress["stage"] != stage:
                bar.remove_task(task)
                stage, task = progress["stage"], bar.add_task(progress["stage"], total=None)
            bar.update(task, completed=progress["done"], total=progress["total"] or None)
    raise QueueledgerError(
        "the service stopped during the import; import the same file again to finish"
    )


def _summary(result: dict[str, Any]) -> Iterator[str]:
    done = "Would import" if result["dry_run"] else "Imported"
    span = f", from {result['from']} to {result['to']}" if result["new"] else ""
    yield f"{done} {result['new']:,} of {result['rows']:,} rows{span}."
    units = units_of(result)
    for resource, seconds in result["usage"].items():
        yield f"  {units.hours_of(resource, seconds)} {units.hours_unit(resource)}"
    for key, what in (
        ("present", "Already in the ledger"),
        ("repeated", "Repeats of another row, counted once"),
        ("empty", "Skipped for having no resources or no duration"),
    ):
        if result[key]:
            yield f"{what}: {result[key]:,}."
    if result["ignored_columns"]:
        yield f"Ignored columns: {', '.join(result['ignored_columns'])}."
    yield f"Any times without a zone were read in {result['tz']}."
