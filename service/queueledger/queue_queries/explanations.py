"""Puts together, for one caller, whether a PodGroup fits and what is in its way."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from queueledger.domain.accounting.facts import PodFact, ResourceClaimFact
from queueledger.domain.queues import waiting_reasons as reasons
from queueledger.domain.queues.claimed_devices import with_claims
from queueledger.domain.queues.pending_order import PodGroupEntry, PodGroupView, Stage
from queueledger.domain.queues.redaction import redact
from queueledger.domain.queues.waiting_reasons import Cause
from queueledger.queue_queries.holders import holders_of
from queueledger.queue_queries.responses import WaitingRow
from queueledger.queue_queries.views import IndexView

# The scheduler tests a Node's room first, and words every later refusal with this.
_REFUSED_NODES = "node(s)"


class Explainer:
    """Valid until the index changes."""

    def __init__(self, view: IndexView, now: int) -> None:
        self._view, self._index, self._tree, self._now = view, view.index, view.index.tree, now
        self._finder = self._index.shortages()
        self._misused = self._tree.misused_parents()
        self._has_room: dict[tuple[str, int], bool] = {}

    def row(self, entry: PodGroupEntry, group: PodGroupView) -> WaitingRow:
        lines, fits = self._index.lines, False
        if (ticket := lines.ticket(entry)) and ticket.stage is not Stage.BLOCKED:
            demand = ticket.demand
            if (key := (ticket.known_queue, id(demand))) not in self._has_room:
                node = self._tree.nodes[ticket.known_queue]
                self._has_room[key] = not any(self._finder.find(node, demand))
            fits = self._has_room[key] and not (
                self._misused
                or any(reasons.gang_problems(group, demand))
                or _REFUSED_NODES in reasons.scheduler_message(group, demand)
            )
        since = self._index.pods_of(entry).waiting_since
        return WaitingRow.of(group, lines.position(entry), ticket, fits, since, self._now)

    def causes(
        self,
        entry: PodGroupEntry,
        group: PodGroupView,
        pods: Sequence[PodFact],
        claims: Mapping[str, ResourceClaimFact],
    ) -> list[Cause]:
        """Those that the index shows. `pods` are needed only if they have claims."""
        tree, demand = self._tree, self._index.demand(entry)
        node = tree.queue_of(group.namespace, group.fact.queue)
        causes = list(reasons.queue_problems(tree, group))
        if others := [name for name in self._misused if not node or name != node.name]:
            causes.append(reasons.scheduler_stopped(() if self._view.tenant else others))
        claiming, own_needs = with_claims(demand, group, pods, claims) if pods else (demand, None)
        shortages = self._finder.find(node, claiming, own_needs) if node else ()
        causes += (
            reasons.shortage_cause(each, node, demand, holders_of(self._view, entry, each))
            for each in sorted(shortages, key=lambda each: not each.too_large)
        )
        causes += reasons.gang_problems(group, demand)
        # The tenant wrote a missing queue's name. Redacting it would reveal that it exists.
        return [
            cause
            if cause.reason is reasons.WaitingReason.NOT_FOUND
            else replace(cause, message=self.redacted(cause.message, group))
            for cause in causes
        ]

    def redacted(self, message: str, group: PodGroupView) -> str:
        return redact(message, self._tree, group.namespace if self._view.tenant else None)
