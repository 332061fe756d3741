"""Closing a month, and reading its statements."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from http import HTTPStatus
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, HTTPException, Query, Response
from pydantic import Field

from queueledger.api.authorization import Caller
from queueledger.api.backend import Backend, WithBackend, WithCaller
from queueledger.api.request_slots import current_slots
from queueledger.api.signatures import check_signature, keyring_if_readable
from queueledger.api.statement_models import Closes, Statements
from queueledger.api.streaming import JsonObject, csv_response, text_response
from queueledger.api.usage_models import UsageModel
from queueledger.api.usage_parameters import Name, Names
from queueledger.billing import statement_documents
from queueledger.billing.close_computation import Draft, Terms, compute_draft
from queueledger.billing.close_publisher import (
    UnconfirmedError,
    check_earlier_closes,
    checked_draft,
    close_month,
    with_final_months,
)
from queueledger.billing.close_review import Approval, Review, approved, close_warnings, review
from queueledger.billing.statements import Closing, closes, may_read, statements_of
from queueledger.domain.accounting.facts import StatementFact
from queueledger.domain.accounting.holdings import TenantScope
from queueledger.domain.errors import ForbiddenError, InputError, NotFoundError
from queueledger.domain.instants import instant_text, zone_named
from queueledger.domain.periods import month_window
from queueledger.kube.resources import NAMESPACE_USAGES
from queueledger.signing.close_signature import ForgeryError
from queueledger.store.database import Connection
from queueledger.supervision import in_thread

logger = logging.getLogger(__name__)
router = APIRouter(tags=["statements"])

Visible = Mapping[str, TenantScope] | None

CLOSES = "closes"
"""The resource of `queueledger.io` that RBAC is asked about. No such objects exist."""

_FORMATS: dict[str, tuple[Callable[[Closing], Iterator[str]], Callable[..., Response]]] = {
    "csv": (statement_documents.as_csv, csv_response),
    # FOCUS is for programs, some of which take a byte order mark for a part of a column's name.
    "focus": (statement_documents.as_focus, partial(text_response, media_type="text/csv")),
    "html": (statement_documents.as_html, partial(text_response, media_type="text/html")),
}


class CloseOptions(UsageModel):
    month: Name
    dry_run: bool = False
    """Make every check and give the totals, but close nothing."""
    draft: Name | None = None
    """The id of the draft that was reviewed. The close is refused if the statements differ."""
    allow_skip: bool = Field(False, alias="allow-skip")
    """Close it even though an earlier month that has something to bill is open."""


class StatementOptions(UsageModel):
    tenant: Names = []
    output: Literal["json", "csv", "html", "focus"] = "json"
    draft: bool = False
    """An open month, as it would be closed now."""


@router.post("/closes", response_model=Statements, response_model_exclude_unset=True)
async def create_close(
    backend: WithBackend, caller: WithCaller, options: Annotated[CloseOptions, Query()]
) -> dict[str, Any]:
    """Close a month for good. Needs `create` on `closes.queueledger.io`, and to read all usage."""
    await backend.access.require(caller, "create", CLOSES)
    await backend.access.require(caller, "get", NAMESPACE_USAGES.plural)
    slots = current_slots.get()
    await slots.take(slots.limiters.large)
    month, zone = options.month, backend.settings.timezone
    terms, approval = _terms(backend), Approval(options.draft, options.allow_skip)
    if options.dry_run:
        keyring = await backend.keys.load_or_create()
        async with backend.database.snapshot() as ledger:
            draft, _ = await checked_draft(ledger, keyring, month, zone, terms)
            notes = _draft_fields(draft, await approved(ledger, draft, approval))
        closing = draft.closing
    else:
        try:
            closing = await close_month(
                backend.database,
                backend.log,
                month,
                zone,
                caller.name,
                keys=backend.keys,
                terms=terms,
                approval=approval,
            )
        except UnconfirmedError as error:
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, str(error)) from error
        logger.info("%r closed %s", caller.name, month)
        async with backend.database.snapshot() as ledger:
            notes = {"warnings": await close_warnings(ledger, closing)}
    render = partial(statement_documents.document, closing, lines=False, overall=True)
    return await asyncio.to_thread(render) | notes


def _terms(backend: Backend) -> Terms:
    return Terms(backend.settings.issuer, backend.settings.cost_center_label)


def _draft_fields(draft: Draft, found: Review | None) -> dict[str, Any]:
    state: dict[str, Any] = {"id": None, "through": instant_text(draft.through), "obstacles": None}
    if found is None:
        return {"draft": state}
    state |= {"id": found.id, "obstacles": found.obstacles}
    return {"draft": state, "warnings": found.warnings}


@router.get("/closes", response_model=Closes, response_model_exclude_unset=True)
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
    """A month's statements. A tenant gets its own, if it can see every namespace on it."""
    month_window(month, zone_named("UTC"))
    visible = await backend.access.visible(caller)
    tenants = tenants_of(caller, visible, options.tenant)
    keyring = await keyring_if_readable(backend)
    async with backend.database.snapshot() as ledger:
        signature = await check_signature(ledger, keyring, month, tenants)
        if options.draft:
            draft = await draft_of(backend, ledger, month, tenants, visible is None)
            notes = _draft_fields(draft, await review(ledger, draft) if tenants is None else None)
            close, found = draft.closing
            if keyring and tenants is None:
                try:
                    await check_earlier_closes(ledger, keyring, month, draft.read)
                except ForgeryError as error:
                    notes["draft"]["obstacles"].append(str(error))
        else:
            (close, found), notes = await closed_month(ledger, month, tenants), {}
    if missing := set(options.tenant).difference(each.tenant for each in found):
        raise NotFoundError(f'"{min(missing)}" has no statement for {month}')
    found = readable(found, caller, visible, options.tenant)
    if visible is not None:
        gaps = [gap for gap in close.gaps if gap[0] == backend.settings.cluster_name]
        close = msgspec.structs.replace(close, gaps=gaps)
    closing = Closing(close, found)
    if options.output == "json":
        response = (
            await in_thread(lambda: _json(closing, notes, overall=tenants is None))
        ).response()
    else:
        render, respond = _FORMATS[options.output]
        response = respond(render(closing))
    response.headers["X-Content-Type-Options"] = "nosniff"
    response.headers.update(signature.headers() if signature else {})
    return response


def tenants_of(caller: Caller, visible: Visible, asked: list[str]) -> list[str] | None:
    """Whose statements to read. None is everyone's."""
    if visible is None:
        return asked or None
    own = sorted({scope.tenant for scope in visible.values()})
    if others := set(asked).difference(own):
        raise ForbiddenError(f'"{caller.name}" may not read the statement of "{min(others)}"')
    return asked or own


def readable(
    found: list[StatementFact], caller: Caller, visible: Visible, asked: list[str]
) -> list[StatementFact]:
    """Refuses if the caller may not read one that it asked for, or may read none."""
    if visible is None:
        return found
    hidden = [each for each in found if not may_read(each, visible.values())]
    if hidden and (asked or hidden == found):
        raise ForbiddenError(
            f'the statement of "{hidden[0].tenant}" covers a namespace that "{caller.name}" '
            "cannot see, or one that no longer exists; ask a cluster-wide reader for it"
        )
    return [each for each in found if each not in hidden]


async def closed_month(ledger: Connection, month: str, tenants: list[str] | None) -> Closing:
    for close in await closes(ledger):
        if close.month == month:
            return Closing(close, await statements_of(ledger, close, tenants))
    raise NotFoundError(
        f"{month} is not closed; `queueledger statement {month} --draft` shows it so far"
    )


async def draft_of(
    backend: Backend, ledger: Connection, month: str, tenants: list[str] | None, sees_all: bool
) -> Draft:
    zone = backend.settings.timezone
    try:
        terms = await with_final_months(ledger, month, _terms(backend))
        return await compute_draft(ledger, month, zone, terms, tenants=tenants)
    except InputError as error:
        # The cause may name other tenants, queues and clusters.
        if sees_all or any(close.month == month for close in await closes(ledger)):
            raise
        raise InputError(f"there is no draft of {month} now; finance can see why") from error


def _json(closing: Closing, notes: dict[str, Any], *, overall: bool) -> JsonObject:
    document = statement_documents.document(closing, lines=False, overall=overall)
    statements = (
        JsonObject(head | {"lines": map(statement_documents.line_document, statement.lines)})
        for head, statement in zip(document["statements"], closing.statements, strict=True)
    )
    return JsonObject(document | {"statements": statements}, notes)
