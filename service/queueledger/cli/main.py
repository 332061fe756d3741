"""The `queueledger` command. Commands are imported on use, so that starting stays quick."""

import sys

from cyclopts import App

from queueledger.domain.errors import QueueledgerError


def _version() -> str:
    from importlib.metadata import version

    return version("queueledger")


app = App(
    name="queueledger",
    help="Tenant-owned queues and an exact usage ledger for Volcano clusters.",
    version=_version,
    help_format="plaintext",  # Loading a Markdown renderer would double the time.
)

# Name, "module:attribute" under queueledger.cli, and the line shown by --help.
_COMMANDS = [
    ("demo", "demo:demo", "Try everything on a local cluster, with a generated month of jobs."),
    ("sandbox", "sandbox:sandbox", "Run a local cluster and stores, without Docker."),
    ("console", "console:console", "Open the web console, signed in."),
    ("run", "run:run", "Run the service."),
    ("install", "install:install", "Install the CRDs and admission, for use without Helm."),
    ("uninstall", "install:uninstall", "Remove them, leaving running workloads alone."),
    ("import", "imports:import_", "Backfill history from a CSV file."),
    ("queues", "queues:queues", "Show the queue tree, with allocation, limits and headroom."),
    ("pending", "queues:pending", "Show who waits, in order."),
    ("why", "queues:why", "Say why a PodGroup waits."),
    ("history", "history:history", "Show each change to an object."),
    ("state", "history:state", "Show the queues and the running jobs at an instant."),
    ("audit", "audit:app", "Export, verify and replay the log."),
    ("rebuild", "rebuild:rebuild", "Rebuild the ledger, or restore the database or the topic."),
    ("doctor", "doctor:doctor", "Check an installation, and say how to mend it."),
    ("clusters", "clusters:clusters", "Show the clusters that feed the ledger, or retire one."),
    ("completion", "completion:completion", "Print a shell completion script."),
    ("migrate", "run:migrate", "Bring the database's schema up to date."),
    ("usage", "usage:usage", "Show usage and cost."),
    ("budgets", "budgets:budgets", "Show budgets, with spend and forecast."),
    ("close", "statements:close", "Close a month and write its statements."),
    ("statement", "statements:statement", "Show a closed month's statements."),
]
for _name, _target, _help in _COMMANDS:
    app.command(f"queueledger.cli.{_target}", name=_name, help=_help)


def main() -> None:
    # httpx would load its own command line, which costs more than the rest of it.
    sys.modules["httpx._main"] = None  # type: ignore[assignment]
    try:
        app()
    except QueueledgerError as error:
        sys.exit(f"queueledger: {error}")
    except KeyboardInterrupt:  # While a command is being imported.
        sys.exit(130)
