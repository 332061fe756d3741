"""`queueledger parents`."""

from typing import Annotated

from cyclopts import Parameter

from queueledger.cli.client import DEFAULT_CLIENT, Client
from queueledger.cli.output import Output, print_csv, print_json, print_note, print_table
from queueledger.domain.queues.model import ALLOWED_NAMESPACES
from queueledger.domain.units import readable_quantity

_SHARES = ("deserved", "deserved_left", "guarantee", "guarantee_left")
_AMOUNTS = ("capability", *_SHARES)
_HEADER = ("parent", "ready", "resource", *_AMOUNTS)


def parents(
    *,
    namespace: Annotated[str, Parameter(name=["--namespace", "-n"])],
    output: Output = "table",
    client: Client = DEFAULT_CLIENT,
) -> None:
    """List the cluster Queues that a namespace may create queues under, with the room in each.

    CAPABILITY is the most that the namespace may hold there. DESERVED and GUARANTEE are what it has
    now, and the LEFT columns say how much more it can get.

    Parameters
    ----------
    namespace
        Your namespace.
    """
    listing = client.get("/parents", {"namespace": namespace})
    if output == "json":
        return print_json(listing)
    rows = []
    for row in listing["rows"]:
        for resource in sorted({name for kind in _AMOUNTS for name in row[kind]}) or [""]:
            amounts = [row["capability"].get(resource)]
            amounts += (row[kind].get(resource, "0") for kind in _SHARES)
            if output == "table":
                amounts = [readable_quantity(amount) or "-" for amount in amounts]
            rows.append([row["parent"], row["ready"], resource, *amounts])
    if output == "csv":
        return print_csv(_HEADER, rows)
    if not rows:
        return print_note(
            f'No Queue allows namespace "{namespace}". An administrator can add it to a Queue\'s '
            f"annotation {ALLOWED_NAMESPACES}."
        )
    print_table([name.upper().replace("_", " ") for name in _HEADER], rows, right=range(3, 8))
    for row in listing["rows"]:
        if row["message"]:
            print_note(f"{row['message']}.")
    return None
