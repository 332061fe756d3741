"""Flag types and command registration that several commands share."""

import sys
from typing import Annotated

from cyclopts import App, ArgumentCollection, Parameter

Switch = Annotated[bool, Parameter(negative=())]
Several = Annotated[list[str] | None, Parameter(negative=())]


def share_cluster_flags(_app: App, _commands: tuple[str, ...], given: ArgumentCollection) -> None:
    """The API client and the settings both have these flags, and cyclopts fills only the first."""
    for flag in ("--kubeconfig", "--context"):
        takers = [argument for argument in given if flag in argument.names]
        for other in takers[1:]:
            other.tokens = [token for token in takers[0].tokens if token.source == "cli"]


def add_lazy_command(parent: App, name: str, target: str, summary: str) -> None:
    """Register `module:attribute` of this package, to be imported when it is used.

    Lists of commands show `summary`, which needs no import. A summary would also replace the
    docstring in the command's own --help, so the command that is being run gets none.
    """
    is_invoked = name in sys.argv[1:3]
    parent.command(f"queueledger.cli.{target}", name=name, help=None if is_invoked else summary)
