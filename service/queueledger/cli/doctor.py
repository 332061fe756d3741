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
    """Check the cluster, Kafka and PostgreSQL, and suggest a fix for each problem.

    Use the same settings as for `run`. Nothing is changed. The exit status is 1 if a check fails.
    """
    logging.disable()  # The findings already report every error that a library would log.
    checks = Doctor(settings_from(flags))
    asyncio.run(checks.run())
    rows = [(name, *finding) for name, finding in checks.findings]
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
        raise QueueledgerError(f"these checks failed: {', '.join(failed)}")
