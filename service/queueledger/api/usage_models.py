"""The shapes of the answers about usage, for the OpenAPI document."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from queueledger.domain.accounting.holdings import Basis, Origin
from queueledger.domain.accounting.pod_runs import PodRun

Decimal = Annotated[str, Field(pattern=r"^-?[0-9]+(\.[0-9]+)?$")]
Time = Annotated[str, Field(json_schema_extra={"format": "date-time"})]
Amounts = dict[str, Decimal]


class UsageModel(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, extra="forbid")


class Span(UsageModel):
    start: Time = Field(alias="from")
    to: Time


class Gap(Span):
    """A time in which changes were lost or seen late."""

    cluster: str
    loss_unknown: bool | None = None
    """Whether pods or jobs may have come and gone in it unseen. An older close does not say."""


class Page(Span):
    tz: str
    complete_through: Time | None
    """The figures stop here. Null until the ledger has heard from the cluster."""
    recording_since: Time | None
    """Before this, the ledger has only imports and the pods that were still running."""
    closed_months: list[str]
    """Those that the window overlaps. Costs follow today's prices, not what was billed."""
    known_at: Time | None = None
    final: bool | None = None
    """With `known_at`: whether the ledger has moved past that time, so that this answer stays."""
    gaps: list[Gap]
    loss_unknown: bool
    """Whether usage of unknown size may be missing from every figure, `estimated` included."""
    quarantined: int | None
    """Events that could not be used. Null unless the caller reads cluster-wide."""
    row_count: int
    """On all pages together."""
    next_page: str | None


class SampledFigures(UsageModel):
    """From samples, and never billed. For each kind of GPU, the three add up to its `usage`."""

    used: Amounts
    idle: Amounts
    """Allocated, and seen not to be used. A kind that has no samples is absent here and above."""
    unknown: Amounts
    """Allocated, and without samples."""


class Figures(UsageModel):
    usage: Amounts
    """By resource, in base units (cores, bytes, devices) x seconds."""
    cost: Decimal | None
    """Of the usage that has a rate. Null if none has."""
    unpriced: Amounts
    """The part of the usage that has no rate."""
    estimated: Amounts
    """The part held by holders whose end was lost in a gap. It is not what the gap lost."""
    imported: Amounts
    """The part that was backfilled."""
    sampled: SampledFigures | None = None
    """Only where GPU activity is recorded, and for groups that are no finer than jobs."""


class Grouped(UsageModel):
    """Has the dimensions asked for, with `label:<key>` for a label; and its times, given a step."""

    model_config = ConfigDict(extra="allow")

    start: Time | None = Field(None, alias="from")
    to: Time | None = None
    cluster: str | None = None
    tenant: str | None = None
    namespace: str | None = None
    queue: str | None = None
    workload: str | None = None
    job: str | None = None
    pod: str | None = None
    node_class: str | None = None
    user: str | None = None
    end_reason: str | None = None


class UsageRow(Figures, Grouped):
    model_config = ConfigDict(extra="allow")


class UsagePage(Page):
    basis: Basis
    by: list[str]
    currency: str | None
    rows: list[UsageRow]
    total: Figures
    """Of all pages together."""
    rounding: Decimal | None
    """The total's cost less that of all rows. Null without a cost, or if rows are subtrees.

    It can also be null before the last page.
    """
    byte_resources: list[str]
    """The resources in `total` that are counted in bytes."""


class AppliedRate(UsageModel):
    card: str
    per_hour: Decimal
    unit: str
    """The Kubernetes quantity that costs `per_hour`."""


class IntervalRow(Span):
    """One resource, held by one holder at one price."""

    cluster: str
    tenant: str
    namespace: str
    queue: str
    job: str
    pod: str
    """The holder: on the other bases, a PodGroup or a NamespaceQueue."""
    node_class: str
    origin: Origin
    resource: str
    held: Decimal
    """In base units."""
    usage: Decimal
    rate: AppliedRate | None
    cost: Decimal | None


class IntervalPage(Page):
    basis: Basis
    currency: str | None
    rows: list[IntervalRow]
    total: Figures
    byte_resources: list[str]
    """The resources in `total` that are counted in bytes."""


@dataclass(frozen=True)
class PodRow(PodRun):
    """A pod or an imported row. If it changed tenant or queue, these are its last in the window."""

    cluster: str
    tenant: str
    namespace: str
    queue: str
    workload: str
    job: str
    node_class: str


class PodPage(Page):
    rows: list[PodRow]


class WaitRow(Grouped):
    """Seconds from a PodGroup's creation to the binding of its first pod."""

    jobs: int
    mean: int
    median: int
    p95: int
    longest: int


class WaitPage(Page):
    by: list[str]
    rows: list[WaitRow]
