"""The Budgets endpoint. It reads each Budget's status, so it needs no database."""

import time
from typing import Literal

from fastapi import APIRouter
from pydantic import AliasGenerator, BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from queueledger.api.backend import WithBackend, WithCaller
from queueledger.api.outages import asking_kubernetes
from queueledger.domain.pricing.budgets import BudgetState, Period, summary_for
from queueledger.kube.client import list_if_served
from queueledger.kube.resources import BUDGETS

router = APIRouter(tags=["budgets"])


class _BudgetModel(BaseModel):
    model_config = ConfigDict(
        alias_generator=AliasGenerator(validation_alias=to_camel), use_attribute_docstrings=True
    )


class BudgetLimit(_BudgetModel):
    name: str
    """The limited resource, or `cost`."""
    unit: str
    """The limit's unit: a currency, or resource-hours such as `GPU-hours`."""
    limit: str
    spent: str
    forecast: str
    """The spend at the end of the period, if the current allocation does not change."""
    exhausted_at: str | None = None
    """When this limit was reached. A time after `through` is a forecast."""


class BudgetAlert(_BudgetModel):
    threshold: int
    at: str
    blocking: bool = False
    """Whether new workloads are refused."""


class BudgetRow(_BudgetModel):
    """The figures are null for a tenant of a shared Queue, and before the first measurement."""

    name: str
    tenant: str | None = None
    queue: str | None = None
    period: Period
    action: Literal["Warn", "Block"]
    state: BudgetState
    problem: str | None = None
    """Why the Budget is not Ready. It is given only to callers who may see every namespace."""
    start: str | None = Field(None, alias="from")
    to: str | None = None
    through: str | None = None
    used_percent: int | None = None
    forecast_percent: int | None = None
    exhausted_at: str | None = None
    """When the first limit was reached. A time after `through` is a forecast."""
    limits: list[BudgetLimit] = []
    unpriced: list[str] = []
    """The resources that have no rate, and so are not included in the cost."""
    alerts: list[BudgetAlert] = []


class BudgetList(_BudgetModel):
    rows: list[BudgetRow]


@router.get("/budgets")
async def budgets(backend: WithBackend, caller: WithCaller) -> BudgetList:
    """The Budgets of the tenants and queues of the namespaces that the caller may see."""
    visible = await backend.access.visible(caller)
    scopes = None if visible is None else visible.values()
    async with asking_kubernetes():
        found = await list_if_served(backend.cluster, BUDGETS)
    summaries = (summary_for(budget, scopes, int(time.time())) for budget in found)
    return BudgetList(rows=[BudgetRow.model_validate(each) for each in summaries if each])
