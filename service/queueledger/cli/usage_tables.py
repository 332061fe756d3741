"""Usage and capacity as tables, in hours and GiB-hours."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

from queueledger.cli.gpu_activity import note_sampled, with_sampled
from queueledger.cli.output import print_note, print_table
from queueledger.domain.activity.columns import SampledColumns
from queueledger.domain.capacity_table import FIGURES, figure_hours, resource_lines
from queueledger.domain.gap_notes import BEFORE_RECORDING, loss_note
from queueledger.domain.units import units_of
from queueledger.domain.usage_table import (
    INTERVAL_FIGURES,
    ROUNDING,
    WAITS,
    Document,
    hours_in,
    interval_figures,
    names_of,
    rounding_of,
    titled_columns,
)

_TIMES = ("from", "to", "started", "ended")
_PARTS = {
    "unpriced": "Unpriced, and not in the cost",
    "estimated": "Estimated, because an end was lost in a gap",
    "imported": "Imported",
}


def show_usage(document: Document) -> None:
    total, names, columns = (
        document["total"],
        names_of(document),
        titled_columns(document, ["usage"]),
    )
    units, sampled = units_of(document), SampledColumns(document)
    hours = with_sampled(sampled, columns)

    def figures(row: Document) -> list[object]:
        flags = ", ".join(part for part in _PARTS if row[part])
        cells = dict(zip(columns, hours_in(row, columns, units), strict=True))
        return [*with_sampled(sampled, cells, row), row["cost"] or "-", flags]

    rows = [[*_cells(document, row, names), *figures(row)] for row in document["rows"]]
    if rounding := rounding_of(document):
        rows.append([ROUNDING, *[""] * (len(names) + len(hours) - 1), rounding, ""])
    if len(rows) > 1:
        rows.append(["TOTAL", *[""] * (len(names) - 1), *figures(total)])
    if rows:
        flagged = "INCLUDES" if any(total[part] for part in _PARTS) else ""
        titles = [*map(_title, names), *hours, _cost_title(document), flagged]
        print_table(titles, rows, range(len(names), len(titles) - 1))
    if sampled.resources:
        note_sampled()


def show_intervals(document: Document) -> None:
    names = ["from", "to", "namespace", "queue", "job", "pod", "node_class", "origin", "resource"]
    units, header = units_of(document), [*names, *INTERVAL_FIGURES]
    rows = [
        [*_cells(document, row, names), *interval_figures(row, units, 2), row["cost"] or "unpriced"]
        for row in document["rows"]
    ]
    if rows:
        rows.append(["TOTAL", *[""] * (len(header) - 1), document["total"]["cost"] or "-"])
        right = range(len(names), len(header) + 1)
        print_table([*map(_title, header), _cost_title(document)], rows, right)


def show_pods(document: Document) -> None:
    names = ["namespace", "job", "pod", "user", "started", "ended", "end_reason"]
    rows = [
        [*_cells(document, row, names), timedelta(seconds=row["seconds"])]
        for row in document["rows"]
    ]
    if rows:
        print_table([*map(_title, names), "RAN"], rows, [len(names)])


def show_waits(document: Document) -> None:
    names = names_of(document)
    rows = [
        [
            *_cells(document, row, names),
            row["jobs"],
            *(timedelta(seconds=row[name]) for name in WAITS),
        ]
        for row in document["rows"]
    ]
    if rows:
        header = [*names, "jobs", *WAITS]
        print_table(list(map(_title, header)), rows, range(len(names), len(header)))


def show_capacity(document: Document) -> None:
    names, units, total = names_of(document), units_of(document), document["total"]
    figures = FIGURES if any(map(Decimal, total["overcommitted"].values())) else FIGURES[:-1]

    def line(lead: list[str], row: Document, resource: str) -> list[str]:
        size, idle = (Decimal(row[name][resource]) for name in ("capacity", "idle"))
        return [
            *(*lead, units.hours_unit(resource)),
            *figure_hours(row, resource, units)[: len(figures)],
            f"{idle / size:.0%}" if size > 0 else "-",
            row["idle_costs"].get(resource, "-"),
        ]

    lines = [
        line(_cells(document, row, names), row, resource)
        for row, resource in resource_lines(document["rows"])
    ]
    if len(document["rows"]) > 1:
        lead = ["TOTAL", *[""] * (len(names) - 1)]
        lines += (line(lead, *each) for each in resource_lines([total]))
    header = [*map(_title, (*names, "resource", *figures)), "IDLE %"]
    header.append(f"IDLE {_cost_title(document)}")
    print_table(header, lines, range(len(names) + 1, len(header)))
    if total["idle_cost"]:
        print_note(
            f"Idle capacity cost {total['idle_cost']} {document['currency']} at the rates in "
            "force. It is billed to nobody unless a RateCard shares it out."
        )


def note_capacity_since(document: Document) -> None:
    since = document["capacity_since"]
    for cluster, time in since.items():
        whose = f" of {cluster}" * (len(since) > 1)
        earlier = "; earlier time is in no figure" * (time > document["from"])
        print_note(f"Capacity{whose} is known since {_local(document, time)}{earlier}.")
    if not since:
        print_note("No capacity is known: a collector of version 0.3 or later must list the Nodes.")


def show_notes(document: Document, costed: bool) -> None:
    through = document["complete_through"]
    span = f"{_local(document, document['from'])} to {_local(document, document['to'])}"
    reach = f"complete through {_local(document, through)}" if through else "nothing recorded yet"
    print_note(
        f"{'From' if document['rows'] else 'Nothing from'} {span} {document['tz']}; {reach}."
    )
    if document["from"] < (since := document["recording_since"] or ""):
        print_note(f"Recording began at {_local(document, since)}. {BEFORE_RECORDING}")
    if (closed := document["closed_months"]) and document.get("currency"):
        print_note(
            f"Closed: {', '.join(closed)}. These costs follow today's ledger and prices; "
            f"`queueledger statement {closed[-1]}` shows what was billed."
        )
    units = units_of(document)
    for part, title in _PARTS.items():
        if (amounts := document.get("total", {}).get(part)) and (costed or part != "unpriced"):
            hours = (
                f"{units.hours_of(name, n)} {units.hours_unit(name)}" for name, n in amounts.items()
            )
            print_note(f"{title}: {', '.join(hours)}.")
    if gaps := document["gaps"]:
        first, last = (_local(document, gaps[-1][edge]) for edge in ("from", "to"))
        print_note(f"Gaps in the record: {len(gaps)}, the last from {first} to {last}.")
    if note := loss_note(gaps):
        print_note(note)
    if count := document["quarantined"]:
        print_note(f"Quarantined events, whose usage may be missing: {count}.")


def _cells(document: Document, row: Document, names: Sequence[str]) -> list[str]:
    return [_local(document, row[n]) if n in _TIMES and row[n] else row[n] or "-" for n in names]


def _local(document: Document, time: str) -> str:
    return f"{datetime.fromisoformat(time).astimezone(ZoneInfo(document['tz'])):%Y-%m-%d %H:%M:%S}"


def _title(name: str) -> str:
    return name.upper().replace("_", "-")


def _cost_title(document: Document) -> str:
    return f"COST ({document['currency']})" if document["currency"] else "COST"
