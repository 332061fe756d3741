"""Waiting lines: an estimate of the order in which a cluster Queue's PodGroups will start."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from queueledger.domain.accounting.facts import Data, PodGroupFact, Quantities
from queueledger.domain.instants import Instant
from queueledger.domain.quantities import Resources, parse_resources
from queueledger.domain.queues.headroom import HeadroomTree

INQUEUE = "Inqueue"
WAITING = ("", "Pending", INQUEUE)

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_TERM = re.compile(rf"([0-9]{{1,19}}(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_SECONDS)})")
_DURATION = re.compile(rf"\+?(?:{_TERM.pattern})+")
# A Job's minimum also carries the names that a ResourceQuota uses.
_QUOTA_NAMES = ("count/", "requests.", "limits.")


class PodGroupView(Data):
    """The part of a PodGroup's record that says how it waits."""

    namespace: str
    name: str
    created: Instant
    fact: PodGroupFact

    @property
    def sla_seconds(self) -> float | None:
        """Its longest wait. Like Volcano, ignores what is not a positive Go duration."""
        for key in ("volcano.sh/sla-waiting-time", "sla-waiting-time"):
            if _DURATION.fullmatch(text := self.fact.annotations.get(key, "")) and (
                seconds := sum(float(n) * _SECONDS[unit] for n, unit in _TERM.findall(text))
            ):
                return seconds
        return None


def needs_of(minimum: Quantities) -> Resources:
    return {
        name: amount
        for name, amount in parse_resources(minimum, "minResources").items()
        if amount and name != "pods" and not name.startswith(_QUOTA_NAMES)
    }


@dataclass(frozen=True)
class Priorities:
    """The cluster's PriorityClasses."""

    values: Mapping[str, int] = field(default_factory=dict)
    default: int = 0

    def of(self, group: PodGroupView) -> int:
        return self.values.get(group.fact.priority_class, self.default)


class QueuePosition(NamedTuple):
    group: PodGroupView
    queue: str
    priority: int
    line: str = ""
    """Empty if the scheduler does not know its queue: then it is in no line."""
    position: int | None = None
    length: int | None = None


def line_up(
    tree: HeadroomTree, groups: Iterable[PodGroupView], priorities: Priorities
) -> list[QueuePosition]:
    """By line, then the queue's priority, the PodGroup's own, and age; last, those in no line."""
    lines = defaultdict(list)
    for group in groups:
        node = tree.queue_of(group.namespace, group.fact.queue)
        line, rank = (node.line, node.priority) if node and node.in_force else ("", 0)
        order = -rank, -priorities.of(group), group.created, group.namespace, group.name
        lines[line].append((order, group, node.name if node else group.fact.queue))
    places = []
    for line in sorted(lines, key=lambda name: (not name, name)):
        members = sorted(lines[line], key=lambda member: member[0])
        for position, (order, group, queue) in enumerate(members, 1):
            where = (line, position, len(members)) if line else ("", None, None)
            places.append(QueuePosition(group, queue, -order[1], *where))
    return places
