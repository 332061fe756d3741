"""Asking before a command destroys something."""

import sys
from typing import Annotated

from cyclopts import Parameter

from queueledger.cli.output import print_note
from queueledger.domain.errors import QueueledgerError

Yes = Annotated[
    bool, Parameter(name=["--yes", "-y"], negative=(), help="Do not ask for confirmation.")
]


def will_ask(*, yes: bool) -> bool:
    return not yes and sys.stdin is not None and sys.stdin.isatty()


def confirm(action: str, *, yes: bool) -> None:
    """Say what is about to be done to which cluster. At a terminal, raise unless it is agreed."""
    print_note(f"About to {action}.")
    if not will_ask(yes=yes):
        return
    print("Continue? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise QueueledgerError("cancelled; nothing was changed")
