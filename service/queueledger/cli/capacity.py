"""`queueledger capacity`."""

from typing import Annotated

from cyclopts import Parameter

from queueledger.cli import usage_tables
from queueledger.cli.client import DEFAULT_CLIENT, Client
from queueledger.cli.flags import Several
from queueledger.cli.history import note_if_not_final
from queueledger.cli.output import Output, print_csv, print_json
from queueledger.cli.usage import all_pages
from queueledger.domain.capacity_table import capacity_sheet
from queueledger.domain.periods import Step


def capacity(
    *,
    start: Annotated[str | None, Parameter(name="--from")] = None,
    to: str | None = None,
    month: str | None = None,
    tz: str | None = None,
    known_at: str | None = None,
    by: Several = None,
    step: Step | None = None,
    cluster: Several = None,
    node_class: Several = None,
    resource: Several = None,
    cost: bool = True,
    output: Output = "table",
    client: Client = DEFAULT_CLIENT,
) -> None:
    """Show how much of the Nodes' capacity was allocated, idle or unavailable. Default: this month.

    Parameters
    ----------
    start
        The start of the period, such as 2026-03-01 or 2026-03-01T09:30Z.
    to
        The end of the period, which is not included. Default: now.
    month
        A calendar month, such as 2026-03, instead of --from and --to.
    tz
        The time zone for months, steps and times without an offset. Default: the service's.
    known_at
        Use only the events that had been recorded by this time.
    by
        Group by node-class, cluster, or both with a comma between.
    step
        Show each local hour, day, week or month.
    cluster
        Only this cluster. Repeat this flag, or the next two, for several values.
    node_class
        Only this node class, such as NVIDIA-H100.
    resource
        Only this resource, such as nvidia.com/gpu.
    cost
        Price the idle time with the RateCards.
    """
    params = {
        **{"from": start, "to": to, "month": month, "tz": tz, "known-at": known_at},
        **{"by": by, "step": step, "cluster": cluster, "node-class": node_class},
        **{"resource": resource, "cost": cost},
    }
    document = all_pages(client, "capacity", params)
    if output == "json":
        print_json(document)
        return
    if output == "csv":
        rows = capacity_sheet(document)
        print_csv(next(rows), rows)
    elif document["rows"]:
        usage_tables.show_capacity(document)
    usage_tables.show_notes(document, cost and bool(document["currency"]))
    usage_tables.note_capacity_since(document)
    note_if_not_final(document)
