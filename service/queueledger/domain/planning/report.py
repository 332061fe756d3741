"""The result of `queueledger plan`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from queueledger.domain.planning.diagnosis import Problem, diagnose
from queueledger.domain.planning.effects import Effect, Exposure, effects_of, exposures
from queueledger.domain.planning.snapshot import Snapshot
from queueledger.domain.planning.steps import Edit, Step, deletions, steps_of, way_back
from queueledger.domain.quantities import quantity_texts, remainder, total
from queueledger.domain.queues.model import ROOT
from queueledger.domain.scheduling.state import PODS


@dataclass(frozen=True)
class QueueRow:
    name: str
    parent: str
    depth: int
    change: str
    weight: int
    allocated: dict[str, str]
    guarantee: dict[str, str]
    deserved: dict[str, str]
    capability: dict[str, str]


@dataclass(frozen=True)
class Report:
    blockers: list[str] = field(default_factory=list)
    """Why there are no steps."""
    steps: list[Step] = field(default_factory=list)
    way_back: list[Step] = field(default_factory=list)
    deletions: list[str] = field(default_factory=list)
    queues: list[QueueRow] = field(default_factory=list)
    effects: list[Effect] = field(default_factory=list)
    evictable: list[Exposure] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    """What `doctor` would still find afterwards."""
    notes: list[str] = field(default_factory=list)
    next: list[str] = field(default_factory=list)
    """Commands that give teams their own queues, which are for the administrator to decide on."""


def report_of(
    before: Snapshot,
    after: Snapshot,
    edits: Sequence[Edit],
    notes: Iterable[str],
    commands: Iterable[str] = (),
) -> Report:
    return Report(
        steps=steps_of(edits),
        way_back=way_back(edits),
        deletions=deletions(edits),
        queues=_rows(before, after),
        effects=effects_of(before, after),
        evictable=exposures(after),
        problems=list(diagnose(after)),
        notes=list(notes),
        next=list(commands),
    )


def _rows(before: Snapshot, after: Snapshot) -> list[QueueRow]:
    """The administrators' Queues, and the NamespaceQueues that change."""
    queue_of = {group.key: group.queue for group in after.groups}
    held: dict[str, dict[str, int]] = {}
    for pod in after.pods:
        if pod.holds and not pod.deleted and (leaf := queue_of.get((pod.key[0], pod.group))):
            for name in after.tree.path(leaf):
                held[name] = total([held.get(name, {}), pod.request])
    rows = []
    for name, depth in after.tree.depth_first(after.tree.children(ROOT)):
        queue, old = after.state.queues[name], before.state.queues.get(name)
        is_same = before.queue_objects.get(name) == after.queue_objects[name]
        change = "new" if old is None else "" if is_same else "changed"
        if change or name in after.cluster_queues:
            limits = queue.limits
            allocated = {n: a for n, a in remainder(held.get(name, {}), {}).items() if n != PODS}
            amounts = (allocated, limits.guarantee, limits.deserved, limits.capability)
            shown = after.shown(name), after.shown(queue.parent)
            rows.append(
                QueueRow(*shown, depth, change, queue.weight, *map(quantity_texts, amounts))
            )
    return rows
