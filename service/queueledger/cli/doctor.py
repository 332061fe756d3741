"""`queueledger doctor`."""

import asyncio
import logging

from queueledger.cli.output import Output, print_csv, print_json, print_table
from queueledger.cli.settings_flags import SettingsFlags, settings_from
from queueledger.doctor.findings import CheckResult
from queueledger.doctor.runner import Doctor
from queueledger.domain.errors import QueueledgerError

_COLUMNS = ("check", "result", "detail", "fix")


def doctor(*, output: Output = "table", flags: SettingsFlags = None) -> None:
    """Check the cluster and the stores, and say how to mend what is wrong. It changes nothing.

    Give it the service's settings. The exit status is 1 if a check fails.
    """
    logging.disable()  # Whatever the libraries would log is among the findings.
    examination = Doctor(settings_from(flags))
    asyncio.run(examination.run())
    rows = [(name, *finding) for name, finding in examination.findings]
    if output == "json":
        print_json([dict(zip(_COLUMNS, row, strict=True)) for row in rows])
    elif output == "csv":
        print_csv(_COLUMNS, rows)
    else:
        lines = []
        for *finding, fix in rows:
            lines += [finding, *([["", "", f"fix: {fix}"]] if fix else [])]
        print_table(["CHECK", "RESULT", "DETAIL"], lines)
    if failed := dict.fromkeys(name for name, result, *_ in rows if result is CheckResult.FAILED):
        raise QueueledgerError(f"failed: {', '.join(failed)}")
