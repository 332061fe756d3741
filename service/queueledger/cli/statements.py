"""`queueledger close` and `queueledger statement`."""

import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import Annotated, Any, Literal
from urllib.parse import quote

from cyclopts import Parameter

from queueledger.cli.client import DEFAULT_CLIENT, Client
from queueledger.cli.confirmation import Yes, confirm, will_ask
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
from queueledger.domain.share_notes import gap_effect, share_title, share_working
from queueledger.domain.units import units_of
from queueledger.domain.usage_table import change_text

Document = Mapping[str, Any]
Format = Annotated[
    Literal["table", "json", "csv", "html", "focus"], Parameter(name=["--output", "-o"])
]


def close(
    month: str,
    /,
    *,
    dry_run: Switch = False,
    draft: str | None = None,
    allow_skip: Switch = False,
    yes: Yes = False,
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
    draft
        The id of the draft that you reviewed. The month is closed only if it has not changed.
    allow_skip
        Close it even though an earlier month that has something to bill is still open.
    """

    def request(*, dry_run: bool, draft: str | None) -> Any:
        params = {"month": month, "dry_run": dry_run, "draft": draft}
        with client.open("POST", "closes", params | {"allow-skip": allow_skip or None}) as response:
            response.read()
            return response.json()

    if not dry_run and will_ask(yes=yes):
        draft = _confirmed(request(dry_run=True, draft=draft))
    document = request(dry_run=dry_run, draft=draft)
    if output == "json":
        print_json(document)
        return
    _show_totals(document, output == "csv")
    _show_notes(document)


def _confirmed(preview: Document) -> str:
    """The id of the draft that was agreed to. Standard output is kept for the result."""
    with redirect_stdout(sys.stderr):
        _show_totals(preview, as_csv=False)
    _show_notes(preview)
    confirm(f"close {preview['month']}, which cannot be undone", yes=False)
    return str(preview["draft"]["id"])


def _show_totals(document: Document, as_csv: bool) -> None:
    rows = [[each["tenant"], each["total"]] for each in document["statements"]]
    currency = document["currency"]
    if as_csv:
        print_csv(["tenant", "total", "currency"], ([*row, currency] for row in rows))
    else:
        print_table(["TENANT", f"AMOUNT ({currency})"], [*rows, ["TOTAL", document["total"]]], [1])


def statement(
    month: str,
    /,
    *,
    tenant: Several = None,
    draft: Switch = False,
    output: Format = "table",
    client: Client = DEFAULT_CLIENT,
) -> None:
    """Show a closed month's statements, or an open month's draft.

    Parameters
    ----------
    month
        A month, such as 2026-03.
    tenant
        Show only this tenant's statement. Repeat the flag for several.
    draft
        Show an open month as it would be closed now, with its adjustments and corrections.
    output
        The output format. html is for printing, and focus is FOCUS 1.2 CSV for FinOps tools.
    """
    path = f"statements/{quote(month, safe='')}"
    params = {"tenant": tenant, "draft": draft or None}
    if output == "json":
        print_json(client.get(path, params))
    elif output == "table":
        document = client.get(path, params)
        for each in document["statements"]:
            _show_statement(document, each)
        _show_notes(document)
    else:
        with client.open("GET", path, {**params, "output": output}) as response:
            sys.stdout.buffer.write(response.read())


def _show_statement(document: Document, statement: Document) -> None:
    kind = "draft statement" if "draft" in document else "statement"
    title = [f"{statement['tenant']}: {kind} for {document['month']}"]
    if cost_center := statement.get("cost_center"):
        title.append(f"cost centre {cost_center}")
    if issuer := document.get("issuer"):
        title.append(f"issued by {issuer}")
    print(terminal_text("; ".join(title)))
    rows = []
    for line in statement["lines"]:
        rows.append(_row(document, line))
        changes = line.get("changes", ())
        rows += ([*[""] * 6, change_text(each, units_of(document))] for each in changes)
    header = ["NAMESPACE", "QUEUE", "ITEM", "USAGE", "RATE", f"AMOUNT ({document['currency']})"]
    total = ["TOTAL", "", "", "", "", statement["total"], ""]
    print_table([*header, "NOTE"], [*rows, total], range(3, 6))
    print()


def _row(document: Document, line: Document) -> list[str]:
    if "share" in line:
        return _share_row(document, line)
    if line["type"] != "usage":
        note = line["reason"] + (f" (by {line['author']})" if "author" in line else "")
        return ["-", "-", f"{line['type']} for {line['month']}", "", "", line["amount"], note]
    resource, units = line["resource"], units_of(document)
    notes = [
        f"{units.hours_of(resource, line[part])} {part}"
        for part in ("estimated", "imported")
        if line[part] != "0"
    ]
    notes += filter(None, [*_edges(document, line), line.get("reason")])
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


def _share_row(document: Document, line: Document) -> list[str]:
    item = f"share of {share_title(line['share'])}"
    if line["type"] == "correction":
        item = f"correction for {line['month']}: {item}"
    where = " ".join([f"in {line['cluster']}", *_edges(document, line)])
    notes = [f"{share_working(line['share'])}, {where}", line.get("reason")]
    return ["-", "-", item, "", "", line["amount"], "; ".join(filter(None, notes))]


def _edges(document: Document, line: Document) -> list[str]:
    """Where a line begins or ends, if that is not where the statement does."""
    edges = {
        "from": document["from"],
        "to": document.get("draft", {}).get("through", document["to"]),
    }
    return [f"{edge} {line[edge]}" for edge, time in edges.items() if line[edge] != time]


def _show_notes(document: Document) -> None:
    print_note(f"{document['month']} ({document['tz']}) {_state(document)}.")
    draft = document.get("draft", {})
    if draft.get("obstacles") == []:
        pinned = f"queueledger close {document['month']} --draft {draft['id']}"
        print_note(f"To close exactly this draft: {pinned}")
    for obstacle in draft.get("obstacles") or ():
        print_note(f"Obstacle: {obstacle}")
    for warning in document.get("warnings", ()):
        print_note(f"Warning: {warning}")
    if gaps := document["gaps"]:
        print_note(f"Gaps in the record: {len(gaps)}. {gap_effect(document)}")
    if note := loss_note(gaps):
        print_note(note)
    if count := document["quarantined"]:
        print_note(f"Quarantined events, whose usage may be missing: {count}.")


def _state(document: Document) -> str:
    if document["closed_at"]:
        return f"was closed at {document['closed_at']} by {document['closed_by']}"
    draft = document["draft"]
    if draft["obstacles"] == []:
        return "can be closed; nothing was written"
    name = f"draft {draft['id']}" if draft["id"] else "draft"
    return f"is open. This {name} has its usage through {draft['through']}"
