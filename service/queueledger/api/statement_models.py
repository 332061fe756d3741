"""The shapes of the answers about closes and statements, for the OpenAPI document."""

from typing import Literal

from queueledger.api.usage_models import Decimal, Gap, Span, Time, UsageModel


class Change(UsageModel):
    """How much more of a resource a correction bills at one price; less, if negative."""

    cluster: str
    basis: str
    resource: str
    per_hour: Decimal
    unit: str
    usage: Decimal
    imported: Decimal


class ShareWorking(UsageModel):
    """The working of a part of a shared cost: `pool` x `weight` / `total_weight`."""

    cost: Literal["idle", "unavailable", "system", "fixed", "true-up"]
    name: str | None = None
    """Of a fixed amount."""
    pool: Decimal
    by: Literal["allocation", "guarantee", "evenly"]
    weight: Decimal
    total_weight: Decimal
    weight_unit: str


class DraftState(UsageModel):
    id: str | None
    """What a close can be pinned to. Null unless the answer is for every tenant."""
    through: Time
    """Where its usage ends."""
    obstacles: list[str] | None
    """Why the month cannot be closed now. Null unless the answer is for every tenant."""


class StatementLine(Span):
    """Has only the fields of its type. Usage is in base units x seconds."""

    type: Literal["usage", "shared", "correction", "adjustment"]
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
    tags: dict[str, str] | None = None
    """The recorded labels of its Namespace."""
    changes: list[Change] | None = None
    share: ShareWorking | None = None
    """On a shared line, and on a correction of one."""


class Statement(UsageModel):
    tenant: str
    reference: str
    cost_center: str | None = None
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
    """Null in a draft or a dry run."""
    closed_by: str | None
    issuer: str | None = None


class Closes(UsageModel):
    closes: list[Close]


class Month(UsageModel):
    month: str
    closed: bool
    adjustments: int
    """How many Adjustments name it."""


class Months(UsageModel):
    rows: list[Month]
    cluster_wide: bool
    """Whether the caller sees every tenant."""


class Amendment(StatementLine):
    tenant: str
    billed_in: str | None
    """The month whose statement has this line. Null while it is pending."""


class Amendments(UsageModel):
    month: str
    currency: str
    billed: Decimal
    """The total of the month's own statements."""
    amended: Decimal
    """What later statements have billed for it."""
    pending: Decimal | None
    """What the next close would bill for it. Null if there is a `problem`."""
    problem: str | None
    rows: list[Amendment]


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
    has_shares: bool | None = None
    """Present, and true, if one of these statements has a share of a cost or corrects one."""
    statements: list[Statement]
    draft: DraftState | None = None
    """Only in a draft or a dry run."""
    warnings: list[str] | None = None
    """What deserves a look but stops no close. Not part of a closed month's statements."""
