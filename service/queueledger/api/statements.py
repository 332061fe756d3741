"""Closing a month, and reading its statements."""

import asyncio
import logging
from http import HTTPStatus
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, HTTPException, Query, Response

from queueledger.api.backend import WithBackend, WithCaller
from queueledger.api.request_slots import current_slots
from queueledger.api.signatures import check_signature, keyring_if_readable
from queueledger.api.streaming import JsonObject, text_response
from queueledger.api.usage_models import Decimal, Gap, Span, Time, UsageModel
from queueledger.api.usage_parameters import Name, Names
from queueledger.billing import statement_documents
from queueledger.billing.close_computation import compute_closing
from queueledger.billing.close_publisher import UnconfirmedError, check_earlier_closes, close_month
from queueledger.billing.statements import Closing, closes, may_read, statements_of
from queueledger.domain.errors import ForbiddenError, NotFoundError
from queueledger.domain.instants import zone_named
from queueledger.domain.periods import month_window
from queueledger.kube.resources import NAMESPACE_USAGES
from queueledger.supervision import in_thread

logger = logging.getLogger(__name__)
router = APIRouter(tags=["statements"])

CLOSES = "closes"
"""The resource of `queueledger.io` that RBAC is asked about. No such objects exist."""

_FORMATS = {
    "csv": (statement_documents.as_csv, "text/csv"),
    "focus": (statement_documents.as_focus, "text/csv"),
    "html": (statement_documents.as_html, "text/html"),
}


class StatementLine(Span):
    """Has only the fields of its type. Usage is in base units x seconds."""

    type: Literal["usage", "correction", "adjustment"]
    month: str
    amount: Decimal
    cluster: str | None = None
    namespace: str | None = None
    queue: str | None = None
    node_class: str | None = None
    basis: str | None = None
    resource: str | None = None
    usage: Decimal | None = None
    estimated: Decimal | None = None
    imported: Decimal | None = None
    card: str | None = None
    per_hour: Decimal | None = None
    unit: str | None = None
    adjustment: str | None = None
    author: str | None = None
    reason: str | None = None


class Statement(UsageModel):
    tenant: str
    reference: str
    total: Decimal
    lines: list[StatementLine] | None
    """Null in the answer to a close."""


class Cut(UsageModel):
    """How much of one partition of the log the figures rest on."""

    partition: int
    sequence: int
    next_offset: int
    head: str


class Close(Span):
    month: str
    tz: str
    currency: str
    closed_at: Time | None
    """Null in a dry run."""
    closed_by: str | None


class Closes(UsageModel):
    closes: list[Close]


class Statements(Close):
    gaps: list[Gap]
    loss_unknown: bool | None = None
    """Whether usage of unknown size may be unbilled. An older close has no such field."""
    quarantined: int | None
    """Null unless the answer is for every tenant."""
    cut: list[Cut]
    total: Decimal
    """Of the statements in this answer."""
    byte_resources: list[str] | None = None
    """Their resources that are counted in bytes. A close by version 0.1 has no such field."""
    statements: list[Statement]


class CloseOptions(UsageModel):
    month: Name
    dry_run: bool = False
    """Make every check and give the totals, but close nothing."""


class StatementOptions(UsageModel):
    tenant: Names = []
    output: Literal["json", "csv", "html", "focus"] = "json"


@router.post("/closes", response_model=Statements)
async def create_close(
    backend: WithBackend, caller: WithCaller, options: Annotated[CloseOptions, Query()]
) -> dict[str, Any]:
    """Close a month for good. Needs `create` on `closes.queueledger.io`, and to read all usage."""
    await backend.access.require(caller, "create", CLOSES)
    await backend.access.require(caller, "get", NAMESPACE_USAGES.plural)
    slots = current_slots.get()
    await slots.take(slots.limiters.large)
    month, zone = options.month, backend.settings.timezone
    if options.dry_run:
        keyring = await backend.keys.load_or_create()
        async with backend.database.snapshot() as ledger:
            await check_earlier_closes(ledger, keyring, month)
            closing = await compute_closing(ledger, month, zone)
    else:
        try:
            closing = await close_month(
                backend.database, backend.log, month, zone, caller.name, keys=backend.keys
            )
        except UnconfirmedError as error:
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, str(error)) from error
        logger.info("%r closed %s", caller.name, month)
    return await asyncio.to_thread(statement_documents.document, closing, lines=False, overall=True)


@router.get("/closes", response_model=Closes)
async def list_closes(backend: WithBackend, caller: WithCaller) -> dict[str, Any]:
    """The closed months, in order."""
    await backend.access.visible(caller)
    async with backend.database.snapshot() as ledger:
        found = sorted(await closes(ledger), key=lambda close: close.month)
    return {"closes": list(map(statement_documents.close_document, found))}


@router.get("/statements/{month}", response_model=Statements)
async def statements(
    backend: WithBackend,
    caller: WithCaller,
    month: str,
    options: Annotated[StatementOptions, Query()],
) -> Response:
    """A closed month's statements. A tenant gets its own, if it can see every namespace on it."""
    month_window(month, zone_named("UTC"))
    visible = await backend.access.visible(caller)
    tenants = options.tenant or None
    if visible is not None:
        own = sorted({scope.tenant for scope in visible.values()})
        if others := set(options.tenant).difference(own):
            raise ForbiddenError(f'"{caller.name}" may not read the statement of "{min(others)}"')
        tenants = tenants or own
    keyring = await keyring_if_readable(backend)
    async with backend.database.snapshot() as ledger:
        signature = await check_signature(ledger, keyring, month, tenants)
        close = next((each for each in await closes(ledger) if each.month == month), None)
        if close is None:
            raise NotFoundError(
                f"{month} is not closed; `queueledger usage --month {month}` shows it so far"
            )
        found = await statements_of(ledger, close, tenants)
    if missing := set(options.tenant).difference(each.tenant for each in found):
        raise NotFoundError(f'"{min(missing)}" has no statement for {month}')
    if visible is not None:
        hidden = [each for each in found if not may_read(each, visible.values())]
        if hidden and (options.tenant or hidden == found):
            raise ForbiddenError(
                f'the statement of "{hidden[0].tenant}" covers a namespace that "{caller.name}" '
                "cannot see, or one that no longer exists; ask a cluster-wide reader for it"
            )
        found = [each for each in found if each not in hidden]
        gaps = [gap for gap in close.gaps if gap[0] == backend.settings.cluster_name]
        close = msgspec.structs.replace(close, gaps=gaps)
    closing = Closing(close, found)
    if options.output == "json":
        response = (await in_thread(lambda: _json(closing, overall=tenants is None))).response()
    else:
        render, media_type = _FORMATS[options.output]
        response = text_response(render(closing), media_type)
    response.headers["X-Content-Type-Options"] = "nosniff"
    response.headers.update(signature.headers() if signature else {})
    return response


def _json(closing: Closing, *, overall: bool) -> JsonObject:
    document = statement_documents.document(closing, lines=False, overall=overall)
    statements = (
        JsonObject(head | {"lines": map(statement_documents.line_document, statement.lines)})
        for head, statement in zip(document["statements"], closing.statements, strict=True)
    )
    return JsonObject(document | {"statements": statements})
