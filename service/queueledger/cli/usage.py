"""`queueledger usage`."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from queueledger.cli import usage_tables
from queueledger.cli.client import DEFAULT_CLIENT, Client
from queueledger.cli.flags import Several, Switch
from queueledger.cli.gpu_activity import show_waste
from queueledger.cli.history import note_if_not_final
from queueledger.cli.output import Output, print_csv, print_json
from queueledger.domain.activity.waste_table import waste_sheet
from queueledger.domain.errors import InputError
from queueledger.domain.periods import Step
from queueledger.domain.usage_table import intervals_sheet, pods_sheet, usage_sheet, waits_sheet

_PAGE = 100_000


@Parameter(name="*", group="Filters (repeat a flag for several values)")
@dataclass(frozen=True, kw_only=True)
class Filters:
    cluster: Several = None
    """A cluster's name in the ledger."""
    tenant: Several = None
    """A Namespace's queueledger.io/tenant label, or its name if it has none."""
    namespace: Annotated[Several, Parameter(alias="-n")] = None
    """A namespace."""
    queue: Several = None
    """A queue, such as research, vision/team, or namespace/team with -n."""
    workload: Several = None
    """A top-level owner, such as CronJob/nightly."""
    job: Several = None
    """A job's name."""
    pod: Several = None
    """A pod's name."""
    node_class: Several = None
    """A node class, such as NVIDIA-H100."""
    user: Several = None
    """The user who submitted the workload, or (unknown)."""
    end_reason: Several = None
    """How the pod ended: completed, failed, preempted, reclaimed, evicted, node-lost or deleted."""
    label: Several = None
    """A label, as KEY=VALUE. The Namespace's value takes precedence over the pod's."""
    pod_label: Several = None
    """A label, as KEY=VALUE. The pod's value takes precedence over the Namespace's."""


_NO_FILTERS = Filters()


def usage(
    *,
    start: Annotated[str | None, Parameter(name="--from")] = None,
    to: str | None = None,
    month: str | None = None,
    tz: str | None = None,
    known_at: str | None = None,
    by: Several = None,
    step: Step | None = None,
    sort: str | None = None,
    basis: Literal["allocated", "reserved", "guaranteed"] | None = None,
    subtree: Switch = False,
    cost: bool = True,
    round_rows: Switch = False,
    sampled: bool = True,
    intervals: Switch = False,
    pods: Switch = False,
    waits: Switch = False,
    waste: Switch = False,
    top: int | None = None,
    output: Output = "table",
    filters: Filters = _NO_FILTERS,
    client: Client = DEFAULT_CLIENT,
) -> None:
    """Show resource usage and its cost. The default is this month, grouped by tenant.

    Parameters
    ----------
    start
        The start of the period, such as 2026-03-01 or 2026-03-01T09:30Z.
    to
        The end of the period, which is not included. Default: now.
    month
        A calendar month, such as 2026-03, instead of --from and --to.
    tz
        The time zone for months, steps and times without an offset, such as Europe/Paris. Default:
        the service's.
    known_at
        Use only the events that had been recorded by this time.
    by
        Group by cluster, tenant, namespace, queue, workload, job, pod, node-class, user,
        end-reason, label:KEY or pod-label:KEY. Separate several with commas.
    step
        Show a row for each local hour, day, week or month.
    sort
        Sort by cost or by a resource, largest first. Default: sort by name.
    basis
        What to measure: bound pods (allocated, the default), admitted PodGroups (reserved), or
        queues' guarantees (guaranteed).
    subtree
        Include each queue's descendants in its usage.
    cost
        Price the usage with the RateCards.
    round_rows
        Round each row alone, as the console does. By default the rows add up to the total.
    sampled
        Show used, idle and unknown GPU-hours, where GPU activity is recorded.
    intervals
        List each pod's intervals with their rates, instead of totals.
    pods
        List the pods, with who submitted each and how it ended, instead of totals.
    waits
        Show how long jobs waited to start, instead of usage.
    waste
        List the jobs whose allocated GPUs were idle the longest, instead of usage.
    top
        How many jobs --waste lists. Default: 20.
    """
    if waste and (intervals or pods or waits or by or step or sort or basis or not sampled):
        raise InputError("--waste can be combined only with a period, filters and --top")
    if round_rows and (intervals or pods or waits or waste):
        raise InputError(
            "--round-rows cannot be combined with --intervals, --pods, --waits or --waste"
        )
    if top is not None and not waste:
        raise InputError("--top needs --waste")
    if intervals and (waits or by or step or sort):
        raise InputError("--intervals cannot be combined with --waits, --by, --step or --sort")
    if pods and (intervals or waits or by or step or sort or basis):
        raise InputError(
            "--pods cannot be combined with --intervals, --waits, --by, --step, --sort or --basis"
        )
    if waits and (basis or sort):
        raise InputError("--waits cannot be combined with --basis or --sort")
    params = {
        **{name.replace("_", "-"): values for name, values in asdict(filters).items()},
        **{"from": start, "to": to, "month": month, "tz": tz, "by": by, "step": step},
        **{"basis": basis, "subtree": subtree, "cost": None if waits or pods else cost},
        **{"known-at": known_at, "sort": sort, "limit": _PAGE},
    }
    path, show, sheet = "usage", usage_tables.show_usage, usage_sheet
    if intervals:
        path, show, sheet = "usage/intervals", usage_tables.show_intervals, intervals_sheet
    elif pods:
        path, show, sheet = "usage/pods", usage_tables.show_pods, pods_sheet
    elif waits:
        path, show, sheet = "usage/waits", usage_tables.show_waits, waits_sheet
    elif waste:
        path, show, sheet = "usage/waste", show_waste, waste_sheet
        params |= {"cost": None, "top": top}
    else:
        params |= {"sampled": None if sampled else False, "round-rows": round_rows or None}
    document = all_pages(client, path, params)
    if output == "json":
        print_json(document)
        return
    if output == "csv":
        rows = sheet(document)
        print_csv(next(rows), rows)
    else:
        show(document)
    usage_tables.show_notes(document, cost)
    note_if_not_final(document)


def all_pages(client: Client, path: str, params: dict[str, Any]) -> Any:
    document = client.get(path, params)
    while document["next_page"]:
        page = client.get(path, {**params, "page": document["next_page"]})
        if (page["row_count"], page.get("total")) != (document["row_count"], document.get("total")):
            raise InputError(
                "the ledger changed while the result was being fetched; run the command again"
            )
        document["rows"] += page["rows"]
        document["next_page"] = page["next_page"]
    return document
