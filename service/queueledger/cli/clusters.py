"""`queueledger clusters`."""

from cyclopts import App

from queueledger.cli.client import DEFAULT_CLIENT, Client
from queueledger.cli.flags import add_lazy_command
from queueledger.cli.output import Output, print_csv, print_json, print_table

_COLUMNS = ("cluster", "recording_since", "complete_through", "retired")

clusters = App(name="clusters")
add_lazy_command(clusters, "retire", "retire:retire", "Retire a cluster that no longer exists.")


@clusters.default
def listing(*, output: Output = "table", client: Client = DEFAULT_CLIENT) -> None:
    """List the clusters in the ledger, and the time up to which each one's data is complete."""
    found = client.get("/status")["clusters"]
    rows = [[cluster[column] for column in _COLUMNS] for cluster in found]
    if output == "json":
        print_json(found)
    elif output == "csv":
        print_csv(_COLUMNS, rows)
    else:
        header = [column.replace("_", " ").upper() for column in _COLUMNS]
        print_table(header, [[*row, "yes" if retired else "no"] for *row, retired in rows])
