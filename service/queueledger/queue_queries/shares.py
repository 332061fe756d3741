"""`shares` for one caller: the ledger's recent activity, laid over the queues that it may see."""

from collections import defaultdict
from typing import Self

from pydantic import BaseModel, ConfigDict

from queueledger.domain.instants import Instant
from queueledger.domain.quantities import decimal_texts
from queueledger.domain.queues.fair_share import (
    Activity,
    Place,
    QueueShare,
    ShareSource,
    Standing,
    WaitSummary,
    queue_shares,
    standing_of,
)
from queueledger.domain.queues.load_tree import display_order
from queueledger.domain.queues.pending_order import NOT_STARTED
from queueledger.domain.queues.queue_nodes import QueueNode
from queueledger.domain.queues.visibility import with_ancestors
from queueledger.queue_queries.responses import Amounts
from queueledger.queue_queries.views import IndexView


class ShareRow(BaseModel):
    """The figures include the queue's descendants."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    name: str
    parent: str | None
    depth: int
    partial: bool
    """Whether others may use it too, so that usage and waits are only the caller's part."""
    used: Amounts
    """The mean of what its pods held, with a weight that halves in each half-life."""
    deserved: Amounts
    """Its share. Empty if it has none."""
    deserved_from: ShareSource | None
    resource: str | None
    """The resource of which it used the largest part of its share."""
    ratio: float | None
    """That part; 1 is exactly its share. Null if it has no share, or the row is partial."""
    standing: Standing | None
    started: WaitSummary | None
    """Of the jobs whose first pod was bound since `started_from`. Null if there is none."""
    waiting: WaitSummary | None
    """Of the jobs that have yet to start. Null if there is none."""

    @classmethod
    def of(cls, node: QueueNode, depth: int, share: QueueShare, *, partial: bool) -> Self:
        resource, ratio = (not partial and share.dominant()) or (None, None)
        return cls(
            name=node.name,
            parent=node.parent or None,
            depth=depth,
            partial=partial,
            used=decimal_texts(share.used),
            deserved=decimal_texts(share.deserved),
            deserved_from=share.source,
            resource=resource,
            ratio=ratio,
            standing=None if ratio is None else standing_of(ratio),
            started=WaitSummary.of(share.started),
            waiting=WaitSummary.of(share.waiting),
        )


def share_rows(
    view: IndexView, activity: Activity, now: Instant, queue: str, page: slice
) -> tuple[int, list[ShareRow]]:
    """The number of rows, and one page of them."""
    tree, tenant = view.index.tree, view.tenant
    waiting = _not_started(view, now)
    part = None
    if tenant or view.namespace:
        places = (p for p in (*activity.used, *waiting) if view.namespace in ("", p[0]))
        named = {node.name for place in places if (node := tree.queue_of(*place))}
        if tenant:
            own = tenant.own_queues(tree) | {n for n in named if not tree.nodes[n].namespace}
        else:
            own = named | {node.name for node in tree.in_namespace(view.namespace)}
        part = with_ancestors(tree, own)
    depths = display_order(part) if part else tree.depths()
    counted = depths if tenant else tree.depths()
    shares = queue_shares(tree, counted, activity, waiting, whole=not tenant)
    names = view.subtree(part or tree, queue) if queue else list(depths)
    return len(names), [
        ShareRow.of(
            node, depths[node.name], shares[node.name], partial=bool(tenant and not node.namespace)
        )
        for node in map(tree.nodes.__getitem__, names[page])
    ]


def _not_started(view: IndexView, now: Instant) -> dict[Place, list[int]]:
    index, waits = view.index, defaultdict(list)
    for namespace in view.tenant.tenant_since if view.tenant else index.stats:
        for group in index.groups_in(namespace):
            if group.phase in NOT_STARTED and (not view.tenant or view.sees(group)):
                waits[namespace, group.queue].append(max(now - group.created, 0))
    return waits
