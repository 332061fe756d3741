"""Backfilling history from a CSV file in the request's body."""

import asyncio
import json
import logging
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack
from dataclasses import asdict
from http import HTTPStatus
from typing import Annotated, Any, BinaryIO

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import ClientDisconnect

from queueledger.api.authorization import BusyError
from queueledger.api.backend import WithBackend, WithCaller
from queueledger.api.request_slots import current_slots
from queueledger.billing.importing.cells import ClockChange, DateOrder, DecimalMark, Spelling
from queueledger.billing.importing.importer import Importer, ImportResult, UnfinishedError
from queueledger.domain.errors import InputError
from queueledger.domain.instants import instant_text, zone_named
from queueledger.domain.quantities import decimal_texts
from queueledger.supervision import describe

logger = logging.getLogger(__name__)
router = APIRouter(tags=["import"])

IMPORTS = "imports"
"""The resource of `queueledger.io` that RBAC is asked about. No such objects exist."""
MAX_BYTES = 2**30
MAX_AT_ONCE = 4

_STALL_SECONDS = 60
_REPORT_SECONDS = 0.25
_CSV_BODY = {"requestBody": {"content": {"text/csv": {"schema": {"type": "string"}}}}}

_files: set[BinaryIO] = set()
_running: set[asyncio.Task[dict[str, Any]]] = set()


class ImportOptions(BaseModel):
    # A misspelt dry_run must not import for real.
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    dry_run: bool = False
    """Check the file and add it up, but write nothing."""
    tz: str | None = None
    """The IANA zone of times that name none. Default: the service's."""
    date_order: DateOrder | None = None
    decimal: DecimalMark | None = None
    dst: ClockChange | None = None
    """Which instant a local time means if the clocks repeated or skipped it."""
    encoding: str | None = Field(None, pattern=r"^[\w -]{1,40}$")
    progress: bool = False
    """Answer with lines of JSON: `progress` as it goes, then `result` or `detail`."""


@router.post("/imports", openapi_extra=_CSV_BODY)
async def create_import(
    request: Request,
    backend: WithBackend,
    caller: WithCaller,
    options: Annotated[ImportOptions, Query()],
) -> Response:
    """Check a whole file of up to 1 GiB, append its new rows, and answer once they can be queried.

    Needs `create` on `imports.queueledger.io`.
    """
    await backend.access.require(caller, "create", IMPORTS)
    # An upload may be slow, and imports have a limit of their own.
    current_slots.get().release()
    settings = backend.settings
    zone = zone_named(options.tz or settings.timezone)
    spelling = Spelling(zone, options.date_order, options.decimal, options.dst, options.encoding)
    importer = Importer(
        backend.database, backend.log, settings.cluster_name, caller.name, settings.behind_seconds
    )
    file, closing = await _receive(request)

    async def work() -> dict[str, Any]:
        with closing:
            outcome = await importer.run(file, spelling, dry_run=options.dry_run)
        if not options.dry_run:
            logger.info("%r imported %d of %d rows", caller.name, outcome.new, outcome.rows)
        return {"dry_run": options.dry_run, "tz": zone.key, **_document(outcome)}

    # A task of its own, so that a caller who hangs up does not leave the file half imported.
    task = asyncio.create_task(work())
    _running.add(task)
    task.add_done_callback(_finished)
    if options.progress:
        return StreamingResponse(_reports(importer, task), media_type="application/x-ndjson")
    try:
        return JSONResponse(await asyncio.shield(task))
    except UnfinishedError as error:
        raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, str(error)) from error


async def _receive(request: Request) -> tuple[BinaryIO, ExitStack]:
    """The body in a nameless file, and what closes it."""
    too_large = HTTPException(
        HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
        f"the file is larger than the limit of {MAX_BYTES // 2**20:,} MiB; import it in parts",
    )
    if int(request.headers.get("content-length", 0)) > MAX_BYTES:
        raise too_large
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise InputError("send the file itself as the body, not a form (curl --data-binary @FILE)")
    if len(_files) >= MAX_AT_ONCE:
        raise BusyError(f"{MAX_AT_ONCE} imports are running; try again after them")
    with ExitStack() as stack:
        try:
            file: BinaryIO = stack.enter_context(tempfile.TemporaryFile())
            _files.add(file)
            stack.callback(_files.discard, file)
            async with asyncio.timeout(_STALL_SECONDS) as stall:
                async for chunk in request.stream():
                    stall.reschedule(asyncio.get_running_loop().time() + _STALL_SECONDS)
                    if file.tell() + len(chunk) > MAX_BYTES:
                        raise too_large
                    await asyncio.to_thread(file.write, chunk)
        except ClientDisconnect, TimeoutError:
            raise InputError("nothing was imported: the file stopped arriving") from None
        except OSError as error:
            raise HTTPException(
                HTTPStatus.INSUFFICIENT_STORAGE,
                f"the service cannot keep the file in its temporary folder: {error.strerror}",
            ) from error
        return file, stack.pop_all()


def _finished(task: asyncio.Task[dict[str, Any]]) -> None:
    _running.discard(task)
    error = None if task.cancelled() else task.exception()
    if error and not isinstance(error, InputError):
        logger.warning("an import failed: %s", describe(error.__cause__ or error))


async def _reports(importer: Importer, task: asyncio.Task[dict[str, Any]]) -> AsyncIterator[str]:
    while not (await asyncio.wait([task], timeout=_REPORT_SECONDS))[0]:
        yield json.dumps({"progress": asdict(importer.progress)}) + "\n"
    last: dict[str, Any]
    match task.exception():
        case None:
            last = {"result": task.result()}
        case InputError() | UnfinishedError() as error:
            last = {"detail": str(error)}
        case _:
            last = {"detail": "the import failed; see the service's log. It is safe to try again"}
    yield json.dumps(last) + "\n"


def _document(outcome: ImportResult) -> dict[str, Any]:
    return {
        "rows": outcome.rows,
        "new": outcome.new,
        "present": outcome.present,
        "repeated": outcome.repeated,
        "empty": outcome.empty,
        "from": outcome.start and instant_text(outcome.start),
        "to": outcome.end and instant_text(outcome.end),
        "usage": decimal_texts(dict(outcome.usage)),
        "byte_resources": outcome.byte_resources,
        "ignored_columns": outcome.ignored_columns,
    }
