"""Sampled GPU activity: its figures in `/usage`, and the jobs that waste most."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from pydantic import Field

from queueledger.api.backend import Backend, WithBackend, WithCaller
from queueledger.api.usage_models import Amounts, Page, SampledFigures, UsageModel
from queueledger.api.usage_parameters import QueryContext, UsageParameters, query_context
from queueledger.domain.accounting.holdings import Basis
from queueledger.domain.activity.split import Split
from queueledger.domain.activity.waste_table import waste_sheet
from queueledger.domain.errors import InputError
from queueledger.domain.quantities import Resources, decimal_texts
from queueledger.gpu_activity.report import WASTE_BY, ActivityReport, most_wasteful, unsampled
from queueledger.store.activity_queries import has_activity
from queueledger.store.queue_parents import ClusterTrees

router = APIRouter(prefix="/usage", tags=["usage"])


class WasteParameters(UsageParameters):
    top: int = Field(20, ge=1, le=1000)
    """How many jobs to list."""


class WasteRow(UsageModel):
    cluster: str
    tenant: str
    namespace: str
    job: str
    usage: Amounts
    """The GPUs that it was allocated, in devices x seconds."""
    sampled: SampledFigures


class WastePage(Page):
    by: list[str]
    rows: list[WasteRow]
    """The most idle GPU time first. A job that is not known to have been idle is left out."""


@router.get("/waste", response_model=WastePage)
async def waste(
    backend: WithBackend, caller: WithCaller, wanted: Annotated[WasteParameters, Query()]
) -> Response:
    """The jobs whose allocated GPUs were idle the longest, as far as samples show."""
    async with query_context(backend, caller, wanted, Basis.ALLOCATED, WASTE_BY) as context:
        if names := unsampled(context.query):
            raise InputError(f"GPU activity is recorded for each job, and not by {names[0]}")
        if not await _is_recorded(backend, context):
            raise InputError("no GPU activity is recorded; set QUEUELEDGER_PROMETHEUS_URL")
        rows = await most_wasteful(context.ledger, context.query, context.through, wanted.top)

    def show(row: tuple[tuple[str, ...], Resources, Split]) -> dict[str, Any]:
        names = dict(zip(WASTE_BY, row[0], strict=True))
        return {**names, "usage": decimal_texts(row[1]), **_fields(row[2])}

    return context.answer({"by": WASTE_BY}, rows, show, waste_sheet)


class SampledFields:
    """The field `sampled` of `/usage`, or nothing where there are no such figures."""

    _report: ActivityReport | None = None

    async def load(
        self, backend: Backend, context: QueryContext, trees: ClusterTrees | None
    ) -> None:
        if not unsampled(context.query) and await _is_recorded(backend, context):
            self._report = await ActivityReport.load(context.ledger, context.query, trees)

    def row(self, period: int, names: tuple[str, ...], usage: Resources) -> dict[str, Any]:
        return _fields(self._report.row(period, names, usage)) if self._report else {}

    def total(self, usage: Resources) -> dict[str, Any]:
        return _fields(self._report.total(usage)) if self._report else {}


async def _is_recorded(backend: Backend, context: QueryContext) -> bool:
    return backend.settings.prometheus_url is not None or await has_activity(context.ledger)


def _fields(parts: Split) -> dict[str, Any]:
    return {"sampled": {name: decimal_texts(part) for name, part in parts._asdict().items()}}
