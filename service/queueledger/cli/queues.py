"""`queueledger queues`, `pending` and `why`."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from queueledger.cli.client import DEFAULT_CLIENT, Client
from queueledger.cli.flags import Several
from queueledger.cli.history import print_stopped
from queueledger.cli.output import (
    Output,
    print_csv,
    print_json,
    print_note,
    print_table,
    terminal_text,
)
from queueledger.domain.errors import InputError
from queueledger.domain.queues.display import PARTIAL_NOTE
from queueledger.domain.queues.holders_text import holders_text
from queueledger.domain.queues.model import PHASES
from queueledger.domain.units import duration_text, readable_quantity

Row = Mapping[str, Any]
Namespace = Annotated[str | None, Parameter(name=["--namespace", "-n"])]

_AMOUNTS = ("allocated", "guarantee", "deserved", "capability", "headroom")
_COLUMNS = (*_AMOUNTS, "free")
_WAITING_FIELDS = (
    *("line", "position", "line_length", "namespace", "name", "job", "queue", "phase"),
    *("priority", "priority_class", "min_member", "created", "waited_seconds"),
    *("sla_seconds", "sla_breached", "fits", "blocked", "waiting_pods"),
)


def queues(
    queue: str | None = None,
    *,
    namespace: Namespace = None,
    search: str | None = None,
    sort: Literal["tree", "fullness"] = "tree",
    resource: Several = None,
    offset: int | None = None,
    limit: int | None = None,
    output: Output = "table",
    client: Client = DEFAULT_CLIENT,
) -> None:
    """Show the queue tree, with each queue's allocation, limits and headroom, and what is free.

    Parameters
    ----------
    queue
        Show only this queue and its descendants, such as research or vision/team.
    namespace
        Show only the queues that this namespace has or uses, and their ancestors.
    search
        Show only the queues that have this text in their name, or in that of one of their jobs.
    sort
        With fullness, the queue that holds the largest share of its capability comes first.
    resource
        A resource to show in the table, and to sort by. Repeat the flag for several. Default: every
        resource that a queue limits.
    offset
        Skip this many queues.
    limit
        Show at most this many queues. Default and maximum: 10000.
    """
    part = {"queue": queue, "namespace": namespace, "search": search}
    order = {"sort": sort, "resource": resource}
    report = client.get("/queues", {**part, **order, "offset": offset, "limit": limit})
    rows = report["rows"]
    if output == "json":
        print_json(report)
    elif output == "csv":
        fields = ("name", "kind", "parent", "state", "in_force", "priority", "weight", "partial")
        amounts = [(kind, name) for name in _resources(rows, _AMOUNTS) for kind in _AMOUNTS]
        amounts += [("free", name) for name in _resources(rows, ["free"])]
        print_csv(
            [*fields, "ready", *PHASES, *(f"{kind}:{name}" for kind, name in amounts)],
            (
                [row[field] for field in fields]
                + [_ready(row).get("reason"), *(row["counts"][phase] for phase in PHASES)]
                + [(row[kind] or {}).get(name) for kind, name in amounts]
                for row in rows
            ),
        )
    else:
        limited = _resources(rows, _AMOUNTS[1:])
        shown = resource or limited or _resources(rows, _COLUMNS)
        _print_tree(report, shown, indent=sort == "tree")
        _print_free([row for row in report["free"] if not resource or row["resource"] in resource])
    print_page_notes(report)


def pending(
    queue: str | None = None,
    *,
    namespace: Namespace = None,
    search: str | None = None,
    offset: int | None = None,
    limit: int | None = None,
    output: Output = "table",
    client: Client = DEFAULT_CLIENT,
) -> None:
    """List the PodGroups that have pods to start, in the order in which the scheduler tries them.

    Parameters
    ----------
    queue
        Show only the PodGroups of this queue and its descendants.
    namespace
        Show only this namespace's PodGroups.
    search
        Show only those that have this text in the name of their job, namespace or queue.
    offset
        Skip this many PodGroups.
    limit
        Show at most this many PodGroups. Default: 1000. Maximum: 10000.
    """
    part = {"queue": queue, "namespace": namespace, "search": search}
    report = client.get("/pending", {**part, "offset": offset, "limit": limit})
    rows = report["rows"]
    if output == "json":
        print_json(report)
    elif output == "csv":
        needs = _resources(rows, ["needs"])
        print_csv(
            [*_WAITING_FIELDS, *(f"needs:{name}" for name in needs)],
            ([*map(row.get, _WAITING_FIELDS), *map(row["needs"].get, needs)] for row in rows),
        )
    elif rows:
        header = ["LINE", "POSITION", "PODGROUP", "QUEUE", "PHASE", "PRIORITY", "WAITED", "SLA"]
        print_table([*header, "FITS", "NEEDS"], map(_waiting_cells, rows), right=(1, 5, 6))
        print_note(
            "The first job that fits starts next. The order changes as jobs start and finish. "
            "For details, run `queueledger why`."
        )
    elif not report["total"]:
        print_note("Nothing is waiting.")
    print_page_notes(report)


def why(
    podgroup: str,
    *,
    namespace: Namespace = None,
    output: Output = "table",
    client: Client = DEFAULT_CLIENT,
) -> None:
    """Explain why a PodGroup, Job or pod is waiting, and what to do about it.

    It also lists the pods that were stopped, for example by a reclaim.

    Parameters
    ----------
    podgroup
        A PodGroup, a Volcano Job or a pod, as NAME or NAMESPACE/NAME.
    namespace
        The PodGroup's namespace. Default: search all namespaces that you can read.
    """
    given, _, name = podgroup.rpartition("/")
    if given and namespace not in (None, given):
        raise InputError(
            f'"{podgroup}" and --namespace "{namespace}" name different namespaces; give only one '
            "of them"
        )
    report = client.get("/why", {"podgroup": name, "namespace": given or namespace})
    group, causes = report["podgroup"], report["causes"]
    if output == "json":
        print_json(report)
    elif output == "csv":
        fields = ("reason", "queue", "resource", "message", "needed", "available", "next_step")
        where = [group["namespace"], group["name"]]
        print_csv(
            ["namespace", "name", *fields, "held_by"],
            ([*where, *map(cause.get, fields), holders_text(cause)] for cause in causes),
        )
    else:
        summary = f"{group['namespace']}/{group['name']} is {group['phase']} in {group['queue']}"
        if group["waited_seconds"] is not None:
            if group["phase"] not in ("Pending", "Inqueue") and (count := group["waiting_pods"]):
                summary += f", with {count} pod{'s' * (count != 1)} still to start,"
            summary += f" and has waited {duration_text(group['waited_seconds'])}"
        if group["sla_breached"]:
            summary += f", past its SLA of {duration_text(group['sla_seconds'])}"
        if group["line"]:
            summary += f". It is number {group['position']} of {group['line_length']}"
            summary += f" in the line for {group['line']}"
            if group["position"] > 1 and not group["blocked"]:
                summary += ", and those ahead get freed room first"
        print(terminal_text(f"{summary}.") + "\n")
        print_table(["REASON", "DETAIL"], (line for c in causes for line in _cause_lines(c)))
        _print_free(report["free"])
        print_stopped(report["stopped"])


def _print_free(rows: list[Row]) -> None:
    if rows:
        kinds = [kind for kind in ("free", "unavailable", "capacity") if rows[0][kind] is not None]
        lines = (
            [row["node_class"] or "-", row["resource"], *(readable_quantity(row[k]) for k in kinds)]
            for row in rows
        )
        print()
        print_table(["NODE-CLASS", "RESOURCE", *map(str.upper, kinds)], lines, range(2, 5))


def _cause_lines(cause: Row) -> Iterator[list[str]]:
    yield [cause["reason"], cause["message"]]
    if cause["held_by"]:
        yield ["", f"Held by: {holders_text(cause)}."]
    yield ["", f"Next: {cause['next_step']}"]


def _print_tree(report: Row, resources: list[str], *, indent: bool) -> None:
    rows = report["rows"]
    header = ["QUEUE", "STATE", "WEIGHT", "RUNNING", "WAITING", "RESOURCE"]
    header += [*map(str.upper, _COLUMNS), "LIMITED BY"]
    depths = (max(row["depth"] - rows[0]["depth"], 0) * indent for row in rows)
    lines = [
        line for each in zip(rows, depths, strict=True) for line in _tree_lines(*each, resources)
    ]
    if not any(row["free"] for row in rows):
        for line in lines:
            del line[-2]
        del header[-2]
    if {row["weight"] for row in rows} <= {None, "1"}:
        del header[2]
        for line in lines:
            del line[2]
    words = ("QUEUE", "STATE", "RESOURCE", "LIMITED BY")
    print_table(header, lines, [at for at, name in enumerate(header) if name not in words])
    for row in rows:
        if (ready := _ready(row)) and ready["status"] != "True":
            print_note(f"{row['name']}: {ready['reason']}: {ready['message']}")
        if over := row["over_capability"]:
            print_note(f"{row['name']} holds more than its capability of {', '.join(over)}.")
    if any(row["partial"] for row in rows):
        print_note(PARTIAL_NOTE)
    if not report["hierarchical"]:
        print_note("The scheduler does not enforce parents' limits, so headroom ignores them.")


def _tree_lines(row: Row, depth: int, resources: list[str]) -> Iterator[list[object]]:
    counts = row["counts"]
    name = "  " * depth + row["name"] + " *" * row["partial"]
    waiting = counts["pending"] + counts["inqueue"]
    lead = [name, row["display_state"], row["weight"], counts["running"], waiting]
    shown = [each for each in resources if any(each in (row[kind] or ()) for kind in _COLUMNS)]
    for resource in shown:
        amounts = [readable_quantity((row[kind] or {}).get(resource)) for kind in _COLUMNS]
        amounts[0] = amounts[0] or "0"
        if row["headroom"] is not None:
            amounts[-2] = amounts[-2] or "no limit"
        limiter = row["limited_by"].get(resource)
        ancestor = "" if limiter == row["name"] else limiter
        yield [*lead, resource, *(amount or "-" for amount in amounts), ancestor]
        lead = [""] * len(lead)
    if not shown:
        yield lead + [""] * 8


def _waiting_cells(row: Row) -> list[object]:
    sla = "" if row["sla_seconds"] is None else duration_text(row["sla_seconds"])
    return [
        row["line"] or "-",
        f"{row['position']}/{row['line_length']}" if row["line"] else "-",
        f"{row['namespace']}/{row['name']}",
        row["queue"],
        row["phase"],
        row["priority"],
        duration_text(row["waited_seconds"]),
        f"{sla} BREACHED" if row["sla_breached"] else sla,
        "never" if row["blocked"] else "yes" if row["fits"] else "no",
        ", ".join(f"{name}={readable_quantity(amount)}" for name, amount in row["needs"].items()),
    ]


def print_page_notes(report: Row) -> None:
    if report["next_offset"] is not None:
        print_note(
            f"There are {report['total']} rows. For the next page, use --offset "
            f"{report['next_offset']}."
        )
    if report["complete_through"] is None:
        print_note("The ledger is still catching up with the cluster.")


def _resources(rows: list[Row], kinds: tuple[str, ...] | list[str]) -> list[str]:
    return sorted({name for row in rows for kind in kinds for name in row[kind] or ()})


def _ready(row: Row) -> Row:
    return next((each for each in row["conditions"] if each["type"] == "Ready"), {})
