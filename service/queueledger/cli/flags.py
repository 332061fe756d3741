"""Flag types and command registration that several commands share."""

import sys
from typing import Annotated

from cyclopts import App, Parameter

Switch = Annotated[bool, Parameter(negative=())]
Several = Annotated[list[str] | None, Parameter(negative=())]


def add_lazy_command(parent: App, name: str, target: str, summary: str) -> None:
    """Register `module:attribute` of this package, to be imported when it is used.

    Lists of commands show `summary`, which needs no import. A summary would also replace the
    docstring in the command's own --help, so the command that is being run gets none.
    """
    is_invoked = name in sys.argv[1:3]
    parent.command(f"queueledger.cli.{target}", name=name, help=None if is_invoked else summary)
