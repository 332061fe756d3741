"""Importing past usage from a file in the request's body, listing imports, and voiding them."""

import asyncio
import json
import logging
import tempfile
from collections.abc import AsyncIterator, Coroutine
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
from queueledger.api.import_documents import listed_import, result_document
from queueledger.api.known_at import snapshot_known_at
from queueledger.api.request_slots import current_slots
from queueledger.api.usage_parameters import Name
from queueledger.billing.importing.catalog import list_imports
from queueledger.billing.importing.cells import (
    ByteUnits,
    ClockChange,
    DateOrder,
    DecimalMark,
    Repeats,
    Spelling,
)
from queueledger.billing.importing.importer import Importer
from queueledger.billing.importing.publisher import UnfinishedError
from queueledger.billing.importing.unpacking import MAX_BYTES
from queueledger.billing.importing.voiding import Voider
from queueledger.domain.errors import InputError, NotFoundError
from queueledger.domain.expiry_notes import expiry_fields
from queueledger.domain.instants import zone_named
from queueledger.domain.quantities import total
from queueledger.kube.resources import NAMESPACE_USAGES
from queueledger.store.expiry import current_expiry
from queueledger.store.units import load_units
from queueledger.supervision import describe

logger = logging.getLogger(__name__)
router = APIRouter(tags=["import"])

IMPORTS = "imports"
"""The resource of `queueledger.io` that RBAC is asked about. No such objects exist."""
MAX_AT_ONCE = 4

_STALL_SECONDS = 60
_REPORT_SECONDS = 0.25
_CSV_BODY = {"requestBody": {"content": {"text/csv": {"schema": {"type": "string"}}}}}

_turns: set[ExitStack] = set()
_running: set[asyncio.Task[dict[str, Any]]] = set()


type _Text = Annotated[str, Field(pattern=r"^[^\x00-\x1f]*$", max_length=255)]


class _WriteOptions(BaseModel):
    # A misspelt dry_run must not write for real.
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    progress: bool = False
    """Answer with lines of JSON: `progress` as it goes, then `result` or `detail`."""


class ImportOptions(_WriteOptions):
    dry_run: bool = False
    """Check the file and add it up, but write nothing."""
    file: _Text = ""
    """The file's name, for the list of imports."""
    tz: str | None = None
    """The IANA zone of times that name none. Default: the service's."""
    date_order: DateOrder | None = None
    decimal: DecimalMark | None = None
    dst: ClockChange | None = None
    """Which instant a local time means if the clocks repeated or skipped it."""
    encoding: str | None = Field(None, pattern=r"^[\w -]{1,40}$")
    byte_units: ByteUnits | None = None
    """Whether GB and MB are powers of 1,024 or of 1,000."""
    repeats: Repeats | None = None
    """Whether equal rows without a job id are separate jobs, or copies."""
    sheet: _Text | None = None
    namespace: _Text | None = None
    """For rows that name none."""
    rename: list[_Text] = Field([], max_length=100)
    """OLD=NEW, for a column or a node class."""
    allow_name: list[_Text] = Field([], max_length=100)
    """A resource or node class that is right, although it looks like a slip for a known one."""

    def spelling(self, default_zone: str) -> Spelling:
        renames = {}
        for each in self.rename:
            old, _, new = each.rpartition("=")
            if not old:
                raise InputError(f"rename: {each!r} is not of the form OLD=NEW")
            renames[old.strip().casefold()] = new.strip()
        return Spelling(
            zone_named(self.tz or default_zone),
            *(self.date_order, self.decimal, self.dst, self.encoding, self.byte_units),
            *(self.repeats, self.sheet, self.namespace, renames),
        )


class VoidOptions(_WriteOptions):
    reason: str
    """Tenants see it on the corrections that follow."""


class ListOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    known_at: Name | None = Field(None, alias="known-at")
    """Answer from only what had been recorded by this time."""


@router.get("/imports")
async def imports(
    backend: WithBackend, caller: WithCaller, options: Annotated[ListOptions, Query()]
) -> dict[str, Any]:
    """Every import, oldest first. Needs `get` on `namespaceusages.queueledger.io`, cluster-wide."""
    await backend.access.require(caller, "get", NAMESPACE_USAGES.plural)
    zone = zone_named(backend.settings.timezone)
    async with snapshot_known_at(backend, caller, options.known_at, zone) as (ledger, knowledge):
        found, units = await list_imports(ledger), await load_units(ledger)
        knowledge |= expiry_fields(await current_expiry(ledger))
    in_bytes = units.bytes_among(name for each in found for name in each.group.usage)
    return {"rows": list(map(listed_import, found)), "byte_resources": in_bytes, **knowledge}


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
    settings, dry_run = backend.settings, options.dry_run
    spelling = options.spelling(settings.timezone)
    importer = Importer(
        backend.database, backend.log, settings.cluster_name, caller.name, settings.behind_seconds
    )
    file, closing = await _receive(request)

    async def work() -> dict[str, Any]:
        with closing:
            nodes = await backend.nodes.states() if backend.nodes else {}
            importer.capacity = total(node.allocatable for node in nodes.values())
            result = await importer.run(
                file,
                spelling,
                dry_run=dry_run,
                file_name=options.file,
                allowed_names=options.allow_name,
            )
        if result.id:
            logger.info("%r imported %d rows as %s", caller.name, result.counts.new, result.id)
        return {"dry_run": dry_run, "tz": spelling.zone.key, **result_document(result)}

    return await _answer(work(), importer, options)


@router.post("/imports/{id}/void")
async def void_import(
    id: str, backend: WithBackend, caller: WithCaller, options: Annotated[VoidOptions, Query()]
) -> Response:
    """Withdraw an import's rows, and answer once queries no longer count them.

    Needs `delete` on `imports.queueledger.io`.
    """
    await backend.access.require(caller, "delete", IMPORTS)
    current_slots.get().release()
    voider = Voider(backend.database, backend.log, caller.name)
    turn = _take_turn()

    async def work() -> dict[str, Any]:
        with turn:
            voided = await voider.run(id, options.reason)
        logger.info("%r voided the import %s", caller.name, voided.id)
        return listed_import(voided)

    return await _answer(work(), voider, options)


async def _answer(
    work: Coroutine[None, None, dict[str, Any]], worker: Importer | Voider, options: _WriteOptions
) -> Response:
    # A task of its own, so that a caller who hangs up does not leave the work half done.
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_finished)
    if options.progress:
        return StreamingResponse(_reports(worker, task), media_type="application/x-ndjson")
    try:
        return JSONResponse(await asyncio.shield(task))
    except UnfinishedError as error:
        raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, str(error)) from error


def _take_turn() -> ExitStack:
    """Closing the result ends the turn."""
    if len(_turns) >= MAX_AT_ONCE:
        raise BusyError(f"{MAX_AT_ONCE} imports or voids are running; try again after them")
    turn = ExitStack()
    _turns.add(turn)
    turn.callback(_turns.discard, turn)
    return turn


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
    with ExitStack() as stack:
        stack.enter_context(_take_turn())
        try:
            file: BinaryIO = stack.enter_context(tempfile.TemporaryFile())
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
    if error and not isinstance(error, InputError | NotFoundError):
        logger.warning("an import or a void failed: %s", describe(error.__cause__ or error))


async def _reports(
    worker: Importer | Voider, task: asyncio.Task[dict[str, Any]]
) -> AsyncIterator[str]:
    while not (await asyncio.wait([task], timeout=_REPORT_SECONDS))[0]:
        yield json.dumps({"progress": asdict(worker.progress)}) + "\n"
    last: dict[str, Any]
    match task.exception():
        case None:
            last = {"result": task.result()}
        case InputError() | NotFoundError() | UnfinishedError() as error:
            last = {"detail": str(error)}
        case _:
            last = {"detail": "the request failed; see the service's log. It is safe to try again"}
    yield json.dumps(last) + "\n"
