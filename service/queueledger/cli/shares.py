"""`queueledger shares`."""

from collections.abc import Iterator

from queueledger.cli.client import DEFAULT_CLIENT, Client
from queueledger.cli.flags import Several
from queueledger.cli.output import Output, print_csv, print_json, print_note, print_table
from queueledger.cli.queues import Namespace, Row, print_page_notes
from queueledger.domain.gap_notes import loss_note
from queueledger.domain.units import Units, by_interest, duration_text, units_of

_FIELDS = ("name", "parent", "partial", "standing", "ratio", "resource", "deserved_from")
_WAITS = [
    (kind, figure)
    for kind in ("started", "waiting")
    for figure in ("jobs", "mean", "median", "p95", "longest")
]
_HEADER = (
    *("QUEUE", "STANDING", "RESOURCE", "USED", "DESERVED", "RATIO"),
    *("STARTED", "MEDIAN WAIT", "P95 WAIT", "WAITING", "LONGEST"),
)
_NOTES = {
    "children": "(children): it sets no `deserved`, so its share is the sum of its children's.",
    "weight": "(weight): it sets no `deserved`, so its share is its weight's part of all usage.",
}
_GIB = 2**30


def shares(
    queue: str | None = None,
    *,
    half_life: str | None = None,
    namespace: Namespace = None,
    resource: Several = None,
    offset: int | None = None,
    limit: int | None = None,
    output: Output = "table",
    client: Client = DEFAULT_CLIENT,
) -> None:
    """Show each queue's recent usage against its deserved share, and how long its jobs waited.

    Parameters
    ----------
    queue
        Show only this queue and its descendants, such as research or vision/team.
    half_life
        The age at which usage counts half, from 6h to 90d. Default: 7d, or the service's setting.
    namespace
        Show only the queues that this namespace has or uses, and their ancestors.
    resource
        A resource to show in the table. Repeat the flag for several. Default: those in each
        queue's share.
    offset
        Skip this many queues.
    limit
        Show at most this many queues. Default and maximum: 10000.
    """
    wanted = {"queue": queue, "half-life": half_life, "namespace": namespace}
    report = client.get("/shares", {**wanted, "offset": offset, "limit": limit})
    if output == "json":
        print_json(report)
    elif output == "csv":
        _print_csv(report["rows"])
    elif report["rows"]:
        _print_table(report, resource)
    if report["gaps"] and output != "json":
        print_note(f"Gaps in the record: {len(report['gaps'])}. {loss_note(report['gaps'])}")
    print_page_notes(report)


def _print_csv(rows: list[Row]) -> None:
    names = sorted({name for row in rows for name in (*row["used"], *row["deserved"])})
    amounts = [(kind, name) for name in names for kind in ("used", "deserved")]
    print_csv(
        [*_FIELDS, *(f"{kind}:{name}" for kind, name in (*_WAITS, *amounts))],
        (
            [*map(row.get, _FIELDS), *((row[k] or {}).get(name) for k, name in (*_WAITS, *amounts))]
            for row in rows
        ),
    )


def _print_table(report: Row, resources: list[str] | None) -> None:
    rows, units = report["rows"], units_of(report)
    lines = (line for row in rows for line in _lines(row, rows[0]["depth"], resources, units))
    print_table(_HEADER, lines, range(3, len(_HEADER)))
    print_note(
        f"USED is the mean from {report['used_from']} to {report['complete_through']}, with a "
        f"half-life of {duration_text(report['half_life_seconds'])}. STARTED counts the jobs since "
        f"{report['started_from']}."
    )
    for source, note in _NOTES.items():
        if any(row["deserved_from"] == source for row in rows):
            print_note(note)
    if any(row["partial"] for row in rows):
        print_note("* Other tenants also use this queue. The usage and waits are only yours.")


def _lines(row: Row, top: int, resources: list[str] | None, units: Units) -> Iterator[list[object]]:
    standing = row["standing"] or ("-" if row["partial"] else "no share")
    if row["deserved_from"] in _NOTES:
        standing += f" ({row['deserved_from']})"
    lead = ["  " * max(row["depth"] - top, 0) + row["name"] + " *" * row["partial"], standing]
    waits = [*_waits(row["started"], "median", "p95"), *_waits(row["waiting"], "longest")]
    for name in resources or by_interest(row["deserved"]) or by_interest(row["used"])[:1]:
        used, deserved = float(row["used"].get(name, 0)), float(row["deserved"].get(name, 0))
        amounts = [
            f"{each / _GIB:.2f}Gi" if units.is_bytes(name) else f"{each:.2f}"
            for each in (used, deserved)
        ]
        ratio = f"{used / deserved:.0%}" if deserved and not row["partial"] else "-"
        yield [*lead, name, amounts[0], amounts[1] if deserved else "-", ratio, *waits]
        lead, waits = [""] * len(lead), [""] * len(waits)
    if lead[0]:
        yield [*lead, *["-"] * 4, *waits]


def _waits(figures: Row | None, *names: str) -> list[object]:
    if figures is None:
        return [0, *("-" for _ in names)]
    return [figures["jobs"], *(duration_text(figures[name]) for name in names)]
