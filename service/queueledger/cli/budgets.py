"""`queueledger budgets`."""

from queueledger.cli.client import DEFAULT_CLIENT, Client
from queueledger.cli.output import Output, print_csv, print_json, print_note, print_table

_BUDGET = ("name", "tenant", "queue", "period", "action", "state")
_LIMIT = ("limit", "spent", "forecast", "unit", "exhausted_at")
_HEADER = (*_BUDGET, *_LIMIT, "through")


def budgets(*, output: Output = "table", client: Client = DEFAULT_CLIENT) -> None:
    """Show each Budget's limits, with the spend so far and the forecast for the period."""
    listing = client.get("/budgets")
    if output == "json":
        return print_json(listing)
    rows = [
        [*map(row.get, _BUDGET), *map(limit.get, _LIMIT), row["through"]]
        for row in listing["rows"]
        for limit in row["limits"] or [{}]
    ]
    if output == "csv":
        return print_csv(_HEADER, rows)
    if not rows:
        return print_note("No Budget applies to the namespaces that you can read.")
    print_table([name.upper().replace("_", " ") for name in _HEADER], rows, right=(6, 7, 8))
    for row in listing["rows"]:
        name = row["name"]
        if row["unpriced"]:
            unpriced = ", ".join(row["unpriced"])
            print_note(f'The cost of Budget "{name}" leaves out {unpriced}, which no rate covers.')
        if row.get("problem"):
            print_note(f'Budget "{name}": {row["problem"]}')
        elif row["state"] == "Unknown":
            print_note(f'Budget "{name}" is out of date; see `kubectl describe budget {name}`')
    return None
