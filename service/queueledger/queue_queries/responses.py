"""The answers, as the API sends them. Amounts are decimal strings in cores, bytes and devices."""

from typing import Self

from pydantic import BaseModel, ConfigDict

from queueledger.domain.instants import Instant, instant_text
from queueledger.domain.quantities import decimal_texts
from queueledger.domain.queues.headroom import HeadroomTree, Kind, QueueLoad, QueueNode
from queueledger.domain.queues.pending_order import QueuePosition, needs_of
from queueledger.domain.queues.visibility import redact
from queueledger.domain.queues.waiting_reasons import Cause
from queueledger.store.queue_stats import PHASES

Amounts = dict[str, str]


class _QueueModel(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class Counts(_QueueModel):
    pending: int
    inqueue: int
    running: int
    completed: int
    unknown: int


class QueueCondition(_QueueModel):
    type: str
    status: str
    reason: str
    message: str


class QueueRow(_QueueModel):
    name: str
    kind: Kind
    parent: str | None
    depth: int
    state: str
    in_force: bool
    """False for a NamespaceQueue that the scheduler does not know. Its limits are then wishes."""
    conditions: list[QueueCondition]
    priority: int
    weight: str | None
    partial: bool
    """Whether others may use it too, so that counts and amounts are only the caller's part."""
    counts: Counts
    """PodGroups by phase. This and the amounts include descendants."""
    allocated: Amounts
    admitted: Amounts
    """Kept for PodGroups that are Inqueue."""
    guarantee: Amounts
    deserved: Amounts
    capability: Amounts
    headroom: Amounts | None
    """What a new PodGroup could get; a resource left out has no limit. Null if not in force, and
    for a tenant's view of an ancestor."""
    limited_by: dict[str, str]
    """For each resource in `headroom`, the queue that has the least room: itself or an ancestor."""

    @classmethod
    def of(
        cls,
        tree: HeadroomTree,
        node: QueueNode,
        own_load: QueueLoad | None = None,
        *,
        with_headroom: bool = True,
    ) -> Self:
        """`own_load` makes it a tenant's view."""
        load = own_load or node.load
        with_headroom = with_headroom and node.in_force
        reader = node.namespace if own_load else None
        conditions = [
            QueueCondition(
                type=each.type,
                status=each.status,
                reason=each.reason,
                message=redact(each.message, tree, reader),
            )
            for each in node.conditions
        ]
        return cls(
            name=node.name,
            kind=node.kind,
            parent=node.parent or None,
            depth=node.depth,
            state=node.state,
            in_force=node.in_force,
            conditions=conditions,
            priority=node.priority,
            weight=node.weight or None,
            partial=own_load is not None and not node.namespace,
            counts=Counts(**{phase: load.counts[phase] for phase in PHASES}),
            allocated=decimal_texts(load.allocated),
            admitted=decimal_texts(load.admitted),
            # A group's guarantee is the sum of its queues', which may be other tenants'.
            guarantee={} if node.kind is Kind.GROUP else decimal_texts(node.limits.guarantee),
            deserved=decimal_texts(node.limits.deserved),
            capability=decimal_texts(node.limits.capability),
            headroom=decimal_texts(node.headroom) if with_headroom else None,
            limited_by=node.limited_by if with_headroom else {},
        )


class WaitingRow(_QueueModel):
    namespace: str
    name: str
    job: str
    queue: str
    phase: str
    line: str | None
    """The cluster Queue that it waits for. Null if it is in no line."""
    position: int | None
    """An estimate, from 1, among everyone's PodGroups in the line."""
    line_length: int | None
    priority: int
    priority_class: str | None
    min_member: int
    needs: Amounts
    created: str
    waited_seconds: int | None
    """Since it was created. Null if it is not waiting."""
    sla_seconds: float | None
    sla_breached: bool

    @classmethod
    def of(cls, place: QueuePosition, now: Instant, *, waiting: bool = True) -> Self:
        group, fact = place.group, place.group.fact
        waited, sla = max(now - group.created, 0), group.sla_seconds
        return cls(
            namespace=group.namespace,
            name=group.name,
            job=fact.job or group.name,
            queue=place.queue,
            phase=fact.phase or "Pending",
            line=place.line or None,
            position=place.position,
            line_length=place.length,
            priority=place.priority,
            priority_class=fact.priority_class or None,
            min_member=fact.min_member,
            needs=decimal_texts(needs_of(fact.min_resources)),
            created=instant_text(group.created),
            waited_seconds=waited if waiting else None,
            sla_seconds=sla,
            sla_breached=waiting and sla is not None and waited > sla,
        )


class _QueueReport(_QueueModel):
    cluster: str
    complete_through: str | None
    """The ledger has every change up to this time. Null before the first heartbeat."""


class _QueuePage(_QueueReport):
    total: int
    """How many rows there are on all pages."""
    next_offset: int | None


class QueuesReport(_QueuePage):
    hierarchical: bool
    """Whether the scheduler enforces parents' limits."""
    rows: list[QueueRow]
    """Depth first."""


class PendingReport(_QueuePage):
    rows: list[WaitingRow]
    """By line, then position."""


class WhyReport(_QueueReport):
    podgroup: WaitingRow
    causes: list[Cause]
    """The most decisive first."""
