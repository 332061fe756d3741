"""Asking before a command destroys something."""

import sys
from typing import Annotated

from cyclopts import Parameter

from queueledger.cli.output import print_note
from queueledger.domain.errors import QueueledgerError

Yes = Annotated[
    bool, Parameter(name=["--yes", "-y"], negative=(), help="Do not ask for confirmation.")
]


def confirm(action: str, *, yes: bool) -> None:
    """Say what is about to be done to which cluster. At a terminal, raise unless it is agreed."""
    print_note(f"About to {action}.")
    if yes or not (sys.stdin and sys.stdin.isatty()):
        return
    print("Continue? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise QueueledgerError("cancelled; nothing was changed")
