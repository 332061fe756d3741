"""`queueledger close` and `queueledger statement`."""

import sys
from collections.abc import Mapping
from typing import Annotated, Any, Literal
from urllib.parse import quote

from cyclopts import Parameter

from queueledger.cli.client import DEFAULT_CLIENT, Client
from queueledger.cli.flags import Several, Switch
from queueledger.cli.output import (
    Output,
    print_csv,
    print_json,
    print_note,
    print_table,
    terminal_text,
)
from queueledger.domain.gap_notes import loss_note
from queueledger.domain.units import units_of

Document = Mapping[str, Any]
Format = Annotated[
    Literal["table", "json", "csv", "html", "focus"], Parameter(name=["--output", "-o"])
]


def close(
    month: str,
    /,
    *,
    dry_run: Switch = False,
    output: Output = "table",
    client: Client = DEFAULT_CLIENT,
) -> None:
    """Close a month, which makes each tenant's statement final. This cannot be undone.

    Parameters
    ----------
    month
        The month to close, such as 2026-03, in the service's time zone.
    dry_run
        Run all checks and show the totals, but do not close the month.
    """
    with client.open("POST", "closes", {"month": month, "dry_run": dry_run}) as response:
        response.read()
        document = response.json()
    if output == "json":
        print_json(document)
        return
    rows, currency = (
        [[s["tenant"], s["total"]] for s in document["statements"]],
        document["currency"],
    )
    if output == "csv":
        print_csv(["tenant", "total", "currency"], ([*row, currency] for row in rows))
    else:
        print_table(["TENANT", f"AMOUNT ({currency})"], [*rows, ["TOTAL", document["total"]]], [1])
    _show_notes(document)


def statement(
    month: str,
    /,
    *,
    tenant: Several = None,
    output: Format = "table",
    client: Client = DEFAULT_CLIENT,
) -> None:
    """Show a closed month's statements.

    Parameters
    ----------
    month
        A closed month, such as 2026-03.
    tenant
        Show only this tenant's statement. Repeat the flag for several.
    output
        The output format. html is for printing, and focus is FOCUS 1.2 CSV for FinOps tools.
    """
    path = f"statements/{quote(month, safe='')}"
    if output == "json":
        print_json(client.get(path, {"tenant": tenant}))
    elif output == "table":
        document = client.get(path, {"tenant": tenant})
        for each in document["statements"]:
            _show_statement(document, each)
        _show_notes(document)
    else:
        with client.open("GET", path, {"tenant": tenant, "output": output}) as response:
            sys.stdout.buffer.write(response.read())


def _show_statement(document: Document, statement: Document) -> None:
    print(terminal_text(f"{statement['tenant']}: statement for {document['month']}"))
    rows = [_row(document, line) for line in statement["lines"]]
    header = ["NAMESPACE", "QUEUE", "ITEM", "USAGE", "RATE", f"AMOUNT ({document['currency']})"]
    total = ["TOTAL", "", "", "", "", statement["total"], ""]
    print_table([*header, "NOTE"], [*rows, total], range(3, 6))
    print()


def _row(document: Document, line: Document) -> list[str]:
    if line["type"] != "usage":
        note = line["reason"] + (f" (by {line['author']})" if "author" in line else "")
        return ["-", "-", f"{line['type']} for {line['month']}", "", "", line["amount"], note]
    resource, units = line["resource"], units_of(document)
    notes = [
        f"{units.hours_of(resource, line[part])} {part}"
        for part in ("estimated", "imported")
        if line[part] != "0"
    ]
    notes += [f"{edge} {line[edge]}" for edge in ("from", "to") if line[edge] != document[edge]]
    return [
        line["namespace"],
        line["queue"],
        f"{line['basis']} {resource}"
        + (f" on {line['node_class']}" if "node_class" in line else ""),
        f"{units.hours_of(resource, line['usage'])} {units.hours_unit(resource)}",
        line["per_hour"] + ("" if line["unit"] == "1" else f"/{line['unit']}"),
        line["amount"],
        ", ".join(notes),
    ]


def _show_notes(document: Document) -> None:
    state = "can be closed; nothing was written"
    if document["closed_at"]:
        state = f"was closed at {document['closed_at']} by {document['closed_by']}"
    print_note(f"{document['month']} ({document['tz']}) {state}.")
    if gaps := document["gaps"]:
        print_note(f"Gaps in the record: {len(gaps)}. A gap can lower a charge but never raise it.")
    if note := loss_note(gaps):
        print_note(note)
    if count := document["quarantined"]:
        print_note(f"Quarantined events, whose usage may be missing: {count}.")
