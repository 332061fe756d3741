"""Printing what an import did, and the list of imports."""

from collections.abc import Iterator
from typing import Any, TextIO

from queueledger.cli.output import print_csv, print_json, print_note, print_table, terminal_text
from queueledger.domain.units import by_interest, units_of

_MAX_TENANTS = 10
_FIELDS = ("id", "cluster", "imported_at", "author", "file", "rows", "from", "to", "state")
_VOID_FIELDS = ("voided_at", "voided_by", "reason")
_SKIPPED = {
    "present": "Already in the ledger",
    "repeated": "Repeats of another row, counted once",
    "empty": "Skipped for having no resources or no duration",
    "steps": "Job steps, which their jobs' rows cover",
    "unfinished": "Skipped for not having started or ended",
}


def show_result(result: Any, stream: TextIO) -> None:
    print("\n".join(map(terminal_text, _summary(result))), file=stream, flush=True)


def show_warnings(result: Any) -> None:
    for warning in result["warnings"]:
        print_note(f"Warning: {warning}.")


def _summary(result: Any) -> Iterator[str]:
    done = "Would import" if result["dry_run"] else "Imported"
    span = f", from {result['from']} to {result['to']}" if result["new"] else ""
    yield f"{done} {result['new']:,} of {result['rows']:,} rows{span}."
    units = units_of(result)
    for resource, seconds in result["usage"].items():
        yield f"  {units.hours_of(resource, seconds)} {units.hours_unit(resource)}"
    if result["cost"]:
        yield f"Cost: {result['cost']} {result['currency']}"
        costs = sorted(result["cost_by_tenant"].items(), key=lambda each: -float(each[1]))
        yield from (f"  {cost} for {tenant}" for tenant, cost in costs[:_MAX_TENANTS])
        if len(costs) > _MAX_TENANTS:
            yield f"  and the rest for {len(costs) - _MAX_TENANTS:,} more tenants"
    for key, what in _SKIPPED.items():
        if result[key]:
            yield f"{what}: {result[key]:,}."
    if result["ignored_columns"]:
        yield f"Ignored columns: {', '.join(result['ignored_columns'])}."
    yield f"Any times without a zone were read in {result['tz']}."
    if result["id"]:
        yield f"To undo it: queueledger imports void {result['id']} --reason REASON"


def show_imports(listing: Any, output: str) -> None:
    if output == "json":
        return print_json(listing)
    units, found = units_of(listing), listing["rows"]
    resources = by_interest([name for row in found for name in row["usage"]])
    fields = list(_FIELDS)
    if output == "csv" or any(row["voided_at"] for row in found):
        fields += _VOID_FIELDS
    rows = [
        [*map(row.get, fields), *(units.hours_of(n, row["usage"].get(n, "0")) for n in resources)]
        for row in found
    ]
    hours = list(map(units.hours_unit, resources))
    if output == "csv":
        return print_csv([*fields, *hours], rows)
    if not rows:
        return print_note("Nothing has been imported.")
    header = [*(name.upper().replace("_", " ") for name in fields), *hours]
    return print_table(header, rows, right=[fields.index("rows"), *range(len(fields), len(header))])
