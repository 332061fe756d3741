"""`queueledger history` and `queueledger state`."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from cyclopts import Parameter

from queueledger.cli.client import DEFAULT_CLIENT, Client
from queueledger.cli.flags import Several
from queueledger.cli.output import (
    Output,
    print_csv,
    print_json,
    print_note,
    print_table,
    terminal_text,
)
from queueledger.domain.expiry_notes import expiry_note
from queueledger.domain.gap_notes import loss_note
from queueledger.domain.quantities import parse_resources, quantity_texts
from queueledger.domain.queues.display import PARTIAL_NOTE
from queueledger.domain.state_notes import state_notes

_OBJECT = ("cluster", "kind", "namespace", "name", "uid")
_CHANGE = ("time", "earliest", "recorded", "action", "author", "author_source")
_FIELD = ("field", "before", "after")
_LIMITS = ("allocated", "guarantee", "deserved", "capability")


def history(
    object: str,
    /,
    *,
    namespace: Annotated[str | None, Parameter(alias="-n")] = None,
    cluster: Several = None,
    limit: int | None = None,
    output: Output = "table",
    client: Client = DEFAULT_CLIENT,
) -> None:
    """Show every recorded change to an object: what changed, when, and who changed it.

    Parameters
    ----------
    object
        KIND/NAME or KIND/NAMESPACE/NAME, such as queue/research or job/vision/train. Give only a
        kind to see all objects of that kind.
    namespace
        The object's namespace.
    cluster
        Show only objects in this cluster. Repeat the flag for several.
    limit
        Show only this many of the latest changes. Default: 1000.
    """
    params = {"object": object, "namespace": namespace, "cluster": cluster, "limit": limit}
    document = client.get("history", params)
    if output == "json":
        return print_json(document)
    if output == "csv":
        print_csv([*_OBJECT, *_CHANGE, *_FIELD], _history_rows(document))
    else:
        for number, found in enumerate(document["objects"]):
            title = "/".join(found[part] for part in ("kind", "namespace", "name") if found[part])
            identity = f'uid {found["uid"]}, created {found["created"]}, in "{found["cluster"]}"'
            print("\n" * bool(number) + terminal_text(f"{title} ({identity})"))
            print_table(["TIME", "RECORDED", "AUTHOR", "CHANGE"], _change_lines(found))
            if run := found.get("run"):
                print(terminal_text(f"{title}: {run['summary']}."))
        print_stopped(document.get("stopped", ()))
    if note := expiry_note(document, "The changes"):
        print_note(note)
    if document["omitted"]:
        print_note(f"{document['omitted']} earlier changes are not shown; raise --limit.")
    elif not document["objects"]:
        print_note(f'No changes are recorded for "{object}".')
    return None


def print_stopped(runs: Sequence[Any]) -> None:
    if runs:
        print()
        print_table(["POD", "ENDED"], ([run["pod"], run["summary"]] for run in runs))


def _history_rows(document: Any) -> Iterator[list[object]]:
    for found in document["objects"]:
        for change in found["changes"]:
            start = [*(found[name] for name in _OBJECT), *(change[name] for name in _CHANGE)]
            for field in change["fields"] or [{}]:
                yield [*start, *(field.get(name) for name in _FIELD)]
        if (run := found.get("run")) and run["ended"]:
            end = {"time": run["ended"], "action": "ended"}
            end |= {"field": "endReason", "after": run["end_reason"]}
            yield [*(found[name] for name in _OBJECT), *map(end.get, (*_CHANGE, *_FIELD))]


def _change_lines(found: Any) -> Iterator[list[str]]:
    for change in found["changes"]:
        lines = [_field_line(**field) for field in change["fields"]]
        if change["earliest"]:
            lines.insert(0, f"{change['action']}, at some time after {change['earliest']}")
        elif change["action"] != "changed":
            lines.insert(0, change["action"])
        yield [change["time"], change["recorded"], change["author"], lines[0]]
        yield from (["", "", "", line] for line in lines[1:])


def _field_line(field: str, before: str | None, after: str | None) -> str:
    if before is None:
        return f"+ {field}: {after}"
    return f"- {field}: {before}" if after is None else f"~ {field}: {before} -> {after}"


def state(
    *,
    at: str | None = None,
    known_at: str | None = None,
    tz: str | None = None,
    namespace: Annotated[Several, Parameter(alias="-n")] = None,
    cluster: Several = None,
    output: Output = "table",
    client: Client = DEFAULT_CLIENT,
) -> None:
    """Show the queues, their limits and allocation, and the running jobs at a point in time.

    Parameters
    ----------
    at
        A date or time, such as 2026-03-01T09:30Z. Default: the latest time for which the ledger is
        complete.
    known_at
        Use only the events that had been recorded by this time.
    tz
        The time zone for times without an offset, such as Europe/Paris. Default: the service's.
    namespace
        Show only this namespace's jobs, and the queues that it had or used. Repeat the flag for
        several.
    cluster
        Show only this cluster's queues and jobs. Repeat the flag for several.
    """
    params = {"at": at, "known-at": known_at, "tz": tz, "namespace": namespace, "cluster": cluster}
    document = client.get("state", params)
    if output == "json":
        return print_json(document)
    queue_columns = ["cluster", "name", "parent", "state", "jobs", *_LIMITS]
    job_columns = ["cluster", "tenant", "namespace", "queue", "job", "since", "pods", "allocated"]
    if output == "csv":
        columns = list(dict.fromkeys([*queue_columns, *job_columns]))
        columns.append("partial")
        rows = [["queue", *_cells(row, columns)] for row in document["queues"]]
        rows += [["job", *_cells(row, columns)] for row in document["jobs"]]
        print_csv(["type", *columns], rows)
    else:
        # Leave out the cluster column if there is only one cluster.
        first = len({row["cluster"] for row in document["queues"]}) < 2
        queues = [
            {**row, "name": row["name"] + " *" * row["partial"], "state": row["display_state"]}
            for row in document["queues"]
        ]
        for listed, columns in (
            (queues, queue_columns[first:]),
            (document["jobs"], job_columns[first:]),
        ):
            header = ["QUEUE" if column == "name" else column.upper() for column in columns]
            print_table(header, (_cells(row, columns) for row in listed))
            print()
        if any(row["partial"] for row in queues):
            print_note(PARTIAL_NOTE)
    print_note(
        f"At {document['at']}. The ledger is complete through {document['complete_through']}."
    )
    for note in state_notes(document):
        print_note(note)
    for gap in document["gaps"]:
        print_note(f'Changes in "{gap["cluster"]}" were missed from {gap["from"]} to {gap["to"]}.')
    if note := loss_note(document["gaps"]):
        print_note(note)
    note_if_not_final(document)
    return None


def note_if_not_final(document: Any) -> None:
    if document.get("final") is False:
        print_note(
            "This answer is not final: some partitions have no event after "
            f"{document['known_at']}, "
            "so earlier events may still arrive. Ask again shortly."
        )


def _cells(row: Any, columns: list[str]) -> list[object]:
    return [_amounts(row.get(name)) if name in _LIMITS else row.get(name) for name in columns]


def _amounts(amounts: dict[str, str] | None) -> str:
    texts = quantity_texts(parse_resources(amounts, "amounts"))
    return ", ".join(f"{name}={text}" for name, text in texts.items())
