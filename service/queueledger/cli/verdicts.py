"""What `audit verify` and `audit replay` share: their evidence flags, and their last lines."""

import sys
from pathlib import Path
from typing import Annotated, TextIO

from cyclopts import Parameter

from queueledger.cli.output import terminal_text
lazy from queueledger.audit.verdict import Verdict

Files = Annotated[list[Path] | None, Parameter(negative=())]


def print_verdict(verdict: Verdict, problems_to: TextIO, verdict_to: TextIO) -> None:
    sys.stdout.flush()
    for problem in verdict.problems:
        print(terminal_text(f"FAILED: {problem}"), file=problems_to, flush=True)
    print(terminal_text(verdict), file=verdict_to, flush=True)
