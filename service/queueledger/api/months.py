"""Where each month stands: closed or waiting to be billed, and what has amended it since."""

import time
from typing import Annotated, Any

from fastapi import APIRouter, Query

from queueledger.api.backend import WithBackend, WithCaller
from queueledger.api.signatures import check_signature, keyring_if_readable
from queueledger.api.statement_models import Amendments, Months
from queueledger.api.statements import closed_month, draft_of, readable, tenants_of
from queueledger.api.usage_models import UsageModel
from queueledger.api.usage_parameters import Name, Names
from queueledger.billing.amendments import adjusted_months
from queueledger.billing.close_review import open_with_usage
from queueledger.billing.statement_documents import line_document
from queueledger.billing.statements import Closing, closes, may_read
from queueledger.billing.touched_months import may_amend
from queueledger.domain.accounting.facts import StatementFact, StatementLineFact
from queueledger.domain.errors import InputError
from queueledger.domain.instants import zone_named
from queueledger.domain.periods import month_after, month_of, month_window

router = APIRouter(tags=["statements"])


class MonthOptions(UsageModel):
    month: Name | None = None
    """Only this one."""


class Selection(UsageModel):
    tenant: Names = []


@router.get("/months", response_model=Months)
async def months(
    backend: WithBackend, caller: WithCaller, wanted: Annotated[MonthOptions, Query()]
) -> dict[str, Any]:
    """The closed months, and the open ones in which the caller may see something to bill."""
    visible = await backend.access.visible(caller)
    scopes = None if visible is None else list(visible.values())
    zone, span = backend.settings.timezone, (0, int(time.time()))
    if wanted.month is not None:
        span = month_window(wanted.month, zone_named(zone))
    async with backend.database.snapshot() as ledger:
        found = await closes(ledger)
        used = await open_with_usage(ledger, zone, span, found, scopes)
        adjusted = await adjusted_months(ledger, tenants_of(caller, visible, []))
    closed = {close.month for close in found}
    rows = [
        {"month": month, "closed": month in closed, "adjustments": adjusted[month]}
        for month in sorted({*closed, *used, *adjusted})
        if wanted.month in (None, month)
    ]
    return {"rows": rows, "cluster_wide": visible is None}


@router.get(
    "/statements/{month}/amendments", response_model=Amendments, response_model_exclude_unset=True
)
async def amendments(
    backend: WithBackend, caller: WithCaller, month: str, wanted: Annotated[Selection, Query()]
) -> dict[str, Any]:
    """What a closed month was billed, and its corrections and adjustments, billed or pending."""
    zone = zone_named(backend.settings.timezone)
    month_window(month, zone)
    visible = await backend.access.visible(caller)
    tenants = tenants_of(caller, visible, wanted.tenant)
    keyring = await keyring_if_readable(backend)
    later: list[Closing] = []
    problem = None
    async with backend.database.snapshot() as ledger:
        await check_signature(ledger, keyring, month, tenants)
        own = await closed_month(ledger, month, tenants)
        own = own._replace(statements=readable(own.statements, caller, visible, wanted.tenant))
        found = await closes(ledger)
        for close in (each for each in found if each.number > own.close.number):
            if not may_amend(close, month):
                continue
            closing = await closed_month(ledger, close.month, tenants)
            if _lines_for(month, closing):
                await check_signature(ledger, keyring, close.month, tenants)
                later.append(closing)
        # A month that has not begun has no usage to price, only what is pending.
        coming = month_after(max(month_of(int(time.time()), zone), *(c.month for c in found)), zone)
        try:
            later.append(
                (await draft_of(backend, ledger, coming, tenants, visible is None)).closing
            )
        except InputError as error:
            problem = str(error)
    rows = [
        (closing, statement.tenant, line)
        for closing in later
        for statement, line in _lines_for(month, closing)
        if visible is None or may_read(statement, visible.values())
    ]
    return {
        "month": month,
        "currency": own.close.currency,
        "billed": own.total(),
        "amended": own.total(line for closing, _, line in rows if not closing.is_draft),
        "pending": None if problem else own.total(line for c, _, line in rows if c.is_draft),
        "problem": problem,
        "rows": [
            {"tenant": tenant, "billed_in": None if closing.is_draft else closing.close.month}
            | line_document(line)
            for closing, tenant, line in rows
        ],
    }


def _lines_for(month: str, closing: Closing) -> list[tuple[StatementFact, StatementLineFact]]:
    return [
        (each, line) for each in closing.statements for line in each.lines if line.month == month
    ]
