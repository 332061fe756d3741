"""The results of checks."""

import asyncio
from collections.abc import AsyncIterator
from enum import StrEnum
from http import HTTPStatus
from typing import NamedTuple

from queueledger.domain.errors import FatalError, QueueledgerError
from queueledger.kube.client import CLUSTER_ERRORS, ApiError
from queueledger.store.database import DATABASE_ERRORS
from queueledger.supervision import describe

_CHECK_SECONDS = 40


class CheckResult(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILED = "failed"
    SKIPPED = "skipped"


class Finding(NamedTuple):
    result: CheckResult
    detail: str
    fix: str = ""


Check = AsyncIterator[Finding]


async def findings_of(check: Check, fix: str) -> list[Finding]:
    """Run a check. `fix` is the remedy to suggest if it cannot reach the server."""
    found = []
    try:
        async with asyncio.timeout(_CHECK_SECONDS):
            async for finding in check:
                found.append(finding)
    except (QueueledgerError, *CLUSTER_ERRORS, *DATABASE_ERRORS) as error:
        if isinstance(error, ApiError) and error.status == HTTPStatus.FORBIDDEN:
            found.append(
                Finding(CheckResult.SKIPPED, error.message, "run doctor as a cluster administrator")
            )
        else:
            detail = "no answer" if type(error) is TimeoutError else describe(error)
            found.append(
                Finding(CheckResult.FAILED, detail, "" if type(error) is FatalError else fix)
            )
    return found
