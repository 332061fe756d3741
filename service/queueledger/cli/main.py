"""The `queueledger` command. Each subcommand is imported on first use, to keep startup fast."""

import sys
from importlib.util import find_spec
from typing import Literal
lazy from importlib.metadata import version

from cyclopts import App

from queueledger.cli.flags import add_lazy_command, share_cluster_flags
from queueledger.cli.pipes import discard_output_to_closed_pipes
from queueledger.domain.errors import QueueledgerError
from queueledger.garbage_collection import collect_garbage_seldom


def _version() -> str:
    return version("queueledger")


app = App(
    name="queueledger",
    help="Tenant-owned queues and an exact usage ledger for Volcano clusters.",
    version=_version,
    config=share_cluster_flags,
    # Markdown rewraps a command's docstring to fit the terminal. The list of commands has no need
    # for that, and loading the renderer would double its time.
    help_format="plaintext" if sys.argv[1:] in ([], ["--help"], ["-h"]) else "markdown",
)

# Name, "module:attribute" under queueledger.cli, and the line shown by --help.
_COMMANDS = [
    ("demo", "demo:demo", "Try queueledger on a local cluster with generated jobs."),
    ("sandbox", "sandbox:sandbox", "Run an empty local cluster and database, without Docker."),
    ("console", "console:console", "Open the web console, signed in as you."),
    ("run", "run:run", "Run the queueledger service."),
    ("plan", "plan:plan", "Show the steps to tenants' queues, or what a change would do."),
    ("postgres", "postgres:postgres", "Run the Helm chart's own PostgreSQL."),
    ("install", "install:install", "Install queueledger's CRDs and webhooks, without Helm."),
    (
        "uninstall",
        "install:uninstall",
        "Remove queueledger from a cluster; workloads keep running.",
    ),
    ("import", "imports:import_", "Import past usage from CSV, a workbook or sacct."),
    ("imports", "imports:app", "List the imports, or void one."),
    ("queues", "queues:queues", "Show the queue tree, with allocation, limits and headroom."),
    ("shares", "shares:shares", "Show who is over or under their share, and how long jobs wait."),
    ("parents", "parents:parents", "List the Queues that a namespace may create queues under."),
    ("pending", "queues:pending", "List the waiting PodGroups in their expected order."),
    ("why", "queues:why", "Explain why a PodGroup or Job is waiting."),
    ("history", "history:history", "Show every recorded change to an object."),
    ("state", "history:state", "Show the queues and running jobs at a point in time."),
    ("audit", "audit:app", "Export, verify and replay the event log."),
    ("signing", "signing:app", "Rotate the key that signs closes, or recover from a loss."),
    ("rebuild", "rebuild:rebuild", "Rebuild the ledger, or restore its database or Kafka topic."),
    ("compact", "compact:compact", "Compress the stored events and finished pods now."),
    ("doctor", "doctor:doctor", "Check an installation, and suggest fixes."),
    ("clusters", "clusters:clusters", "List the clusters in the ledger, or retire one."),
    ("completion", "main:completion", "Print a shell completion script."),
    ("migrate", "migrate:migrate", "Upgrade the database schema."),
    ("usage", "usage:usage", "Show resource usage and its cost."),
    ("capacity", "capacity:capacity", "Show how much capacity was allocated, idle or unavailable."),
    ("budgets", "budgets:budgets", "Show budgets, with spend and forecast."),
    ("close", "statements:close", "Close a month, making each tenant's statement final."),
    ("statement", "statements:statement", "Show a closed month's statements."),
]
for _name, _target, _help in _COMMANDS:
    if _name in ("demo", "sandbox") and not find_spec(f"queueledger.{_name}"):
        _target, _help = "not_in_image:refuse", "Not in the container image."
    add_lazy_command(app, _name, _target, _help)


def completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
    """Print a shell completion script. Load it with `source <(queueledger completion bash)`."""
    print(app.generate_completion(shell=shell))


def main() -> None:
    # Stop httpx from importing its own CLI, which takes longer than the rest of httpx.
    sys.modules["httpx._main"] = None  # type: ignore[assignment]
    collect_garbage_seldom()
    discard_output_to_closed_pipes()
    try:
        app()
    except QueueledgerError as error:
        sys.exit(f"queueledger: {error}")
    except KeyboardInterrupt:  # While a command is being imported.
        sys.exit(130)
