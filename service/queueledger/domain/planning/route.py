"""The steps from a cluster as it is to one in which tenants' queues do what they promise."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from queueledger.domain.errors import InputError
from queueledger.domain.planning.diagnosis import named, unprotected
from queueledger.domain.planning.effects import Outcome, effects_of
from queueledger.domain.planning.queue_sizing import (
    DEFAULT_PARENT,
    shared_resources,
    sized_parent,
    sized_queues,
)
from queueledger.domain.planning.queue_writes import write_order
from queueledger.domain.planning.report import Report, report_of
from queueledger.domain.planning.scheduler_setup import (
    config_map_with,
    with_hierarchy,
    with_reclaim,
)
from queueledger.domain.planning.snapshot import SHARE_PARENT, Snapshot
from queueledger.domain.planning.steps import Edit
from queueledger.domain.quantities import NANO, quantity_text
from queueledger.domain.queues.converters import Json
from queueledger.domain.queues.model import ALLOWED_NAMESPACES, ROOT
from queueledger.domain.queues.references import REDIRECT_LABEL
from queueledger.domain.scheduling.queue_policy import halt_cause
from queueledger.domain.scheduling.state import PODS

_RELOAD = "Wait two minutes, until the scheduler has loaded it."


def route(
    now: Snapshot, *, parent: str = "", resources: Sequence[str] = (), allow_evictions: bool = False
) -> Report:
    size = now.state.size
    resources = resources or shared_resources(size)
    if lacking := [name for name in resources if size.get(name, 0) < NANO or name == PODS]:
        offered = ", ".join(name for name in sorted(size) if size[name] and name != PODS)
        raise InputError(f"cannot share {named(lacking)}; the Nodes have {offered or 'nothing'}")
    if not resources:
        return Report(["the cluster has no Nodes, so there is nothing to share; add them first"])
    if halt := halt_cause(now.state):
        return Report([f"with the hierarchy on, the scheduler starts nothing while {halt}"])
    parent = parent or sized_parent(now) or DEFAULT_PARENT
    objects = sized_queues(now, parent, resources)
    detours = _detours(now, objects)
    ready = now.with_queues(detours)
    order, refusals = write_order(ready, objects)
    if refusals:
        return Report(refusals)

    def configured(reclaims: bool) -> Snapshot:
        config = with_reclaim(with_hierarchy(now.state.config), reclaims)
        return replace(now.with_queues(objects), config_map=config_map_with(now.config_map, config))

    after, notes = configured(reclaims=True), []
    if not allow_evictions and (harm := _harm_of_reclaim(now, after)):
        after = configured(reclaims=False)
        notes.append(
            f"Reclaim is left off, because {harm}. Until it is on, shares are reached only as jobs "
            "end, and guarantees may not be granted. Run `queueledger plan` again later, or with "
            "--allow-evictions."
        )
    writes = [(ready.queue_objects.get(name), objects[name]) for name in order]
    edits = _edits(now, after, detours, writes, parent)
    notes += _notes(now, after, parent, resources)
    return report_of(now, after, edits, notes, _opt_ins(after))


def _detours(now: Snapshot, objects: Mapping[str, Json]) -> dict[str, Json]:
    """A parent has no room for the share of a Queue and that of its new sibling, soon its parent.

    So the Queue first moves to the root, where it keeps its share.
    """
    return {
        name: {**old, "spec": {**old["spec"], "parent": ROOT}}
        for name, new in objects.items()
        if (old := now.queue_objects.get(name))
        and now.state.queues[name].parent not in (ROOT, new["spec"]["parent"])
        and now.state.queues[name].limits.deserved
    }


def _harm_of_reclaim(now: Snapshot, after: Snapshot) -> str:
    if evicted := [each.job for each in effects_of(now, after) if each.outcome is Outcome.EVICTED]:
        return f"it would at once evict pods of {named(evicted)}"
    if not now.state.config.reclaims:
        for problem in unprotected(after):
            return f"{problem.cause}; {problem.fix}"
    return ""


def _edits(
    now: Snapshot,
    after: Snapshot,
    detours: Mapping[str, Json],
    writes: list[tuple[Json | None, Json]],
    parent: str,
) -> list[Edit]:
    """The Queues go first: the proportion plugin ignores shares, and capacity ignores weights."""
    edits, config_map = [], now.config_map
    if writes and now.state.config.reclaims and after.config_map != config_map:
        config_map = config_map_with(config_map, with_reclaim(now.state.config, reclaims=False))
        summary = f"Turn reclaim off while the Queues change. {_RELOAD}"
        edits.append(Edit(summary, "Turn reclaim on again.", [(now.config_map, config_map)]))
    # Volcano's webhook needs a moment to learn of a new parent, so each level is a step.
    is_top = [after.state.queues[new["metadata"]["name"]].parent == ROOT for _, new in writes]
    first = next((at for at, each in enumerate(is_top) if not each), len(writes))
    second = next((at for at in range(first, len(writes)) if writes[at][0]), len(writes))
    edits += [
        Edit(
            "Move these Queues under root for a moment, so that no share is counted twice.",
            "Move these Queues back under their parents.",
            [(now.queue_objects[name], moved) for name, moved in detours.items()],
        ),
        Edit(
            f'Size the Queue "{parent}" to the cluster.',
            f'Take the new limits off "{parent}".',
            writes[:first],
        ),
        Edit(
            "Create a parent for each Queue, to hold the share that its weight gave it.",
            "Take the limits off the Queues' own parents.",
            writes[first:second],
        ),
        Edit(
            "Give the Queues their parents and limits. Their workloads keep running.",
            "Restore the Queues' parents and limits.",
            writes[second:],
        ),
    ]
    if after.config_map != config_map:
        reclaim = ", and let it reclaim" if after.state.config.reclaims else ""
        summary = f"Have the scheduler enforce the hierarchy{reclaim}."
        undoing = f"Restore the scheduler's configuration. {_RELOAD}"
        edits.append(Edit(summary, undoing, [(config_map, after.config_map)]))
    return edits


def _notes(now: Snapshot, after: Snapshot, parent: str, resources: Sequence[str]) -> Iterator[str]:
    config, queues, size = now.state.config, after.cluster_queues, now.state.size
    if after.config_map != now.config_map:
        yield (
            "If Helm installed Volcano, put the new configuration in its value "
            "custom.scheduler_config_override too. Otherwise its next upgrade resets it."
        )
    if any(queues[name] != queue for name, queue in now.cluster_queues.items()):
        yield "If you keep manifests of these Queues, update them. An old one would undo this."
    if config.enqueue_gates:
        priced = ", and your RateCard's `reserved` rates apply to it" * now.prices_reserved
        yield (
            "A Pending job can reclaim nothing, so the new configuration admits every job at once. "
            f"A waiting job is then Inqueue and has its pods{priced}."
        )
    if not config.plugin("capacity") and queues[parent].limits.guarantee:
        yield (
            "The proportion plugin counts a guarantee once for each Queue that has it, parents "
            "included. Fewer jobs start until the last step, so do not pause between the steps."
        )
    if "gang" in after.state.config.starving_plugins:
        yield (
            "An elastic job reclaims only for its minimum. To let it reclaim its queue's whole "
            "share, have the priority plugin, and set enableJobStarving: false on gang. The "
            "preempt action then works for all of a job's pods too."
        )
    if not now.has_reclaim_level:
        yield "Before Volcano 1.15, a queue is safe from reclaim only with a `deserved` of its own."
    for resource in resources:
        if (deserved := queues[parent].limits.deserved[resource]) > size[resource]:
            yield (
                f"The Queues deserve {quantity_text(deserved)} {resource} in all, but the Nodes "
                f"have {quantity_text(size[resource])}. Lower their shares."
            )
    tree = after.tree
    if outside := [name for name in tree.children(ROOT) if name != parent]:
        yield f"Closed Queues stay where they are: {named(outside)}. Plan again if they reopen."
    without = [
        name
        for name in tree.subtree(parent)
        if name in queues
        and not (tree.children(name) or after.planned_as(name))
        and not any(queues[each].limits.deserved for each in tree.path(name)[:-2])
    ]
    if without:
        yield (
            f"No share is left for {named(without)}, whose jobs use only what others leave idle. "
            "To give it one, lower another's `deserved`, and check that with `queueledger plan -f`."
        )


def _opt_ins(after: Snapshot) -> Iterator[str]:
    for name, queue in after.cluster_queues.items():
        parent, namespaces = queue.parent, sorted(after.users.get(name, ()))
        if after.planned_as(parent) != SHARE_PARENT or after.cluster_queues[parent].allowed:
            continue
        if namespaces:
            yield f"kubectl annotate queue {parent} {ALLOWED_NAMESPACES}={','.join(namespaces)}"
        for namespace in namespaces:
            manifest = (
                "{apiVersion: scheduling.volcano.sh/v1beta1, kind: NamespaceQueue, "
                f'metadata: {{name: "{name}"}}, spec: {{parent: cluster/{parent}}}}}'
            )
            yield f"printf -- '---\\n{manifest}' | kubectl -n {namespace} apply -f -"
            yield f"kubectl -n {namespace} wait --for=condition=Ready --timeout=3m nq/{name}"
            yield f"kubectl label --overwrite namespace {namespace} {REDIRECT_LABEL}=true"
