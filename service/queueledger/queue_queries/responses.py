"""The answers, as the API sends them. Amounts are decimal strings in cores, bytes and devices."""

from typing import Self

from pydantic import BaseModel, ConfigDict

from queueledger.domain.accounting.pod_runs import PodRun
from queueledger.domain.instants import Instant, instant_text
from queueledger.domain.quantities import Resources, decimal_texts
from queueledger.domain.queues.display import display_state, exceeded
from queueledger.domain.queues.group_pods import PODS, needs_of
from queueledger.domain.queues.headroom import Headroom
from queueledger.domain.queues.load_tree import LoadTree, QueueLoad
from queueledger.domain.queues.model import PHASES
from queueledger.domain.queues.pending_order import (
    NOT_STARTED,
    PodGroupView,
    QueuePosition,
    Stage,
    Ticket,
)
from queueledger.domain.queues.queue_nodes import Kind, QueueNode
from queueledger.domain.queues.redaction import redact
from queueledger.domain.queues.waiting_reasons import Cause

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
    display_state: str
    """The state, or NotReady, or EditRefused while it keeps its earlier limits."""
    in_force: bool
    """False for a NamespaceQueue that was never granted. Its limits are then only requested."""
    conditions: list[QueueCondition]
    priority: int
    weight: str | None
    partial: bool
    """Whether others may use it too, so that counts and amounts are only the caller's part."""
    counts: Counts
    """PodGroups by phase. This and the amounts include descendants."""
    allocated: Amounts
    admitted: Amounts
    """Reserved for PodGroups that are Inqueue."""
    guarantee: Amounts
    deserved: Amounts
    capability: Amounts
    over_capability: list[str]
    """The resources of which it holds more than its capability, as after that was lowered."""
    headroom: Amounts | None
    """What a new PodGroup could get; a resource left out has no limit. Null if not in force, and
    for a tenant's view of an ancestor."""
    limited_by: dict[str, str]
    """For each resource in `headroom`, the queue that has the least room: itself or an ancestor."""
    free: Amounts = {}
    """The part of `headroom` that is free on the Nodes now. It has devices without a limit too."""

    @classmethod
    def of(
        cls,
        tree: LoadTree,
        node: QueueNode,
        depth: int,
        headroom: Headroom | None,
        free: Resources,
        own_load: QueueLoad | None = None,
    ) -> Self:
        """`free` is that of all Nodes. Give `own_load` for a tenant's view."""
        load = own_load or tree.loads[node.name]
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
            depth=depth,
            state=node.state,
            display_state=display_state(node.state, node.conditions, in_force=node.in_force),
            in_force=node.in_force,
            conditions=conditions,
            priority=node.priority,
            weight=node.weight or None,
            partial=own_load is not None and not node.namespace,
            counts=Counts(**{phase: load.counts.get(phase, 0) for phase in PHASES}),
            allocated=decimal_texts(load.allocated),
            admitted=decimal_texts(load.admitted),
            guarantee=decimal_texts(node.limits.guarantee),
            deserved=decimal_texts(node.limits.deserved),
            capability=decimal_texts(node.limits.capability),
            over_capability=exceeded(load.allocated, node.limits.capability),
            headroom=decimal_texts(headroom.available) if headroom else None,
            limited_by=headroom.limited_by if headroom else {},
            free=decimal_texts(headroom.within(free)) if headroom else {},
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
    """From 1, in the order in which the scheduler now tries everyone's PodGroups in the line."""
    line_length: int | None
    fits: bool
    """Whether its queues and the Nodes have room for it now, if no other job takes it first."""
    blocked: bool
    """Whether it would not start even if nothing else ran. It is then at the end of the line."""
    waiting_pods: int
    priority: int
    priority_class: str | None
    min_member: int
    needs: Amounts
    """Its minResources, else its gang's requests. Once it has started, those of its next pod."""
    created: str
    waited_seconds: int | None
    """Null if it is not waiting. Once it has started, the age of its oldest waiting pod."""
    sla_seconds: float | None
    sla_breached: bool

    @classmethod
    def of(
        cls,
        group: PodGroupView,
        place: QueuePosition,
        ticket: Ticket | None,
        fits: bool,
        oldest_waiting_pod: Instant,
        now: Instant,
    ) -> Self:
        """`ticket` is None if it is not waiting."""
        fact, sla = group.fact, group.sla_seconds
        needs, since = (
            dict(ticket.group.gang.minimum) if ticket else needs_of(fact.min_resources),
            group.created,
        )
        if ticket and ticket.demand.waiting:
            if fact.phase not in NOT_STARTED:
                needs, since = {}, oldest_waiting_pod
            needs = needs or {k: v for k, v in ticket.demand.needs.items() if k != PODS}
        waited = max(now - since, 0)
        return cls(
            namespace=group.namespace,
            name=group.name,
            job=fact.job or group.name,
            queue=place.queue,
            phase=fact.phase or "Pending",
            line=place.line or None,
            position=place.position,
            line_length=place.length,
            fits=fits,
            blocked=ticket is not None and ticket.stage is Stage.BLOCKED,
            waiting_pods=ticket.demand.waiting if ticket else 0,
            priority=place.priority,
            priority_class=fact.priority_class or None,
            min_member=fact.min_member,
            needs=decimal_texts(needs),
            created=instant_text(group.created),
            waited_seconds=waited if ticket else None,
            sla_seconds=sla,
            sla_breached=fact.phase in NOT_STARTED and sla is not None and waited > sla,
        )


class FreeRow(_QueueModel):
    """One kind of device on the Nodes of one class."""

    node_class: str
    resource: str
    free: str
    """For a tenant, no more than its queues' headroom or, in `why`, than the job needs."""
    capacity: str | None = None
    """Null unless the caller reads cluster-wide, like `unavailable`."""
    unavailable: str | None = None
    """Held by no pod, but on Nodes that are cordoned or not ready."""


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
    """Depth first, or the fullest first."""
    free: list[FreeRow]


class PendingReport(_QueuePage):
    rows: list[WaitingRow]
    """In the order in which the scheduler tries them, across all lines."""


class WhyReport(_QueueReport):
    podgroup: WaitingRow
    causes: list[Cause]
    """The most decisive first."""
    free: list[FreeRow] = []
    """Of the devices that it waits for."""
    stopped: list[PodRun] = []
    """Up to 10 of its pods that ended without completing, the latest first."""
