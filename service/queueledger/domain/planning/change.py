"""What applying some manifests would do."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from queueledger.domain.errors import InputError
from queueledger.domain.planning.queue_sizing import QUEUE_TYPE, with_limits
from queueledger.domain.planning.queue_writes import write_order
from queueledger.domain.planning.report import Report, report_of
from queueledger.domain.planning.snapshot import SHARE_PARENT, Snapshot
from queueledger.domain.planning.steps import LAST_APPLIED, Edit, applied
from queueledger.domain.queues.converters import Json, request_of
from queueledger.domain.queues.grants import decide
from queueledger.domain.queues.limits import summed, widest
from queueledger.domain.queues.mirrors import grants_in, mirrors_for, plan
from queueledger.domain.queues.model import OPEN, ROOT, ClusterParent, Decision, QuotaContext
from queueledger.domain.queues.references import CLUSTER_PREFIX, MIRROR_OF, mirror_name
from queueledger.domain.scheduling.config import SchedulerConfig
from queueledger.domain.scheduling.queue_policy import halt_cause

_Write = tuple[Json | None, Json]
_NEWEST = {"creationTimestamp": "~"}


def change(now: Snapshot, manifests: Sequence[Json], namespace: str = "") -> Report:
    queues: dict[str, Json] = {}
    tenants: dict[tuple[str, str], _Write] = {}
    after, notes = now, []
    live = {_key(each): each for each in now.namespace_queues}
    for manifest in manifests:
        name = manifest["metadata"]["name"]
        if manifest["kind"] == "NamespaceQueue":
            if not manifest["metadata"].get("namespace", namespace):
                raise InputError(f'NamespaceQueue "{name}" has no namespace; give one with -n')
            manifest = {**manifest, "metadata": {"namespace": namespace, **manifest["metadata"]}}
            old = live.get(_key(manifest))
            tenants[_key(manifest)] = old, _applied(old, manifest)
        elif manifest["kind"] == "Queue":
            queues[name] = _applied(now.queue_objects.get(name), manifest)
        elif name == now.config_map["metadata"]["name"]:
            after = replace(now, config_map=_applied(now.config_map, manifest))
            if SchedulerConfig.of_config_map(after.config_map) is None:
                raise InputError(f'ConfigMap "{name}" holds no configuration that Volcano can read')
        else:
            notes.append(f'ConfigMap "{name}" is not the scheduler\'s, and was left out.')
    queues = {n: each for n, each in queues.items() if _differs(now.queue_objects.get(n), each)}
    tenants = {key: write for key, write in tenants.items() if _differs(*write)}
    if mirrors := sorted(queues.keys() & now.mirrors.keys()):
        shown = now.shown(mirrors[0])
        return Report(
            [f'Queue "{mirrors[0]}" is a mirror; change NamespaceQueue "{shown}" instead']
        )
    parents = _resized_parents(now.with_queues(queues), queues)
    notes += [f'Queue "{name}" is resized too, to hold its children\'s limits.' for name in parents]
    queues |= parents
    order, blockers = write_order(now, queues)
    after = after.with_queues(queues)
    if not blockers:
        after, blockers = _with_mirrors(after, tenants)
    if after.state.config.hierarchical and not blockers and (halt := halt_cause(after.state)):
        blockers = [f"the scheduler would start nothing while {halt}"]
    if blockers:
        return Report(blockers)
    depth = {key: len(after.tree.path(_mirror_of(after, key))) for key in tenants}
    configs = [(now.config_map, after.config_map)] * _differs(now.config_map, after.config_map)
    edits = [
        Edit(
            "Change the Queues.",
            "Restore the Queues.",
            [(now.queue_objects.get(name), queues[name]) for name in order],
        ),
        Edit("Change the scheduler's configuration.", "Restore its configuration.", configs),
        Edit(
            "Change the NamespaceQueues.",
            "Restore the NamespaceQueues.",
            [tenants[key] for key in _tenant_order(tenants, depth)],
        ),
    ]
    return report_of(now, after, edits, notes)


def _key(obj: Json) -> tuple[str, str]:
    return obj["metadata"]["namespace"], obj["metadata"]["name"]


def _applied(live: Json | None, manifest: Json) -> Json:
    try:
        last = json.loads((live or {})["metadata"]["annotations"][LAST_APPLIED])
    except KeyError, ValueError:
        last = {}
    last = last if isinstance(last, dict) else {}
    # A file made by `kubectl get` was applied with fields that only the API server writes.
    owned = {key: (last.get("metadata") or {}).get(key) for key in ("labels", "annotations")}
    last = {key: last[key] for key in ("spec", "data") if key in last} | {"metadata": owned}
    new = {"metadata": _NEWEST, "status": {"state": OPEN}}
    metadata = {"labels": {}, "annotations": {}, **manifest["metadata"]}
    return applied(live or new, last, {**manifest, "metadata": metadata})


def _differs(old: Json | None, new: Json) -> bool:
    def meaning(obj: Json) -> object:
        annotations = {**(obj["metadata"].get("annotations") or {}), LAST_APPLIED: ""}
        return obj.get("spec") or {}, obj.get("data"), annotations

    return old is None or meaning(old) != meaning(new)


def _resized_parents(after: Snapshot, changed: Mapping[str, Json]) -> dict[str, Json]:
    """Grow the parents that an earlier plan made, where their children now need more."""
    resized: dict[str, Json] = {}
    tree = after.tree
    limits = {name: queue.limits for name, queue in after.state.queues.items()}
    above = {parent for name in changed for parent in tree.path(name)[1:]} - changed.keys()
    for name in sorted(above, key=lambda name: (-len(tree.path(name)), name)):
        if not after.planned_as(name):
            continue
        own, below = limits[name], summed(limits[child] for child in tree.children(name))
        wide = widest(own, below)
        # What a share parent guarantees beyond its children is there for tenants to ask for.
        is_pool = after.planned_as(name) == SHARE_PARENT or after.state.queues[name].allowed
        guarantee = wide.guarantee if is_pool else below.guarantee
        # Shares cannot grow beyond the cluster. The check of the writes then names the excess.
        deserved = {n: min(a, own.capability.get(n, a)) for n, a in wide.deserved.items()}
        limits[name] = replace(own, deserved=deserved, guarantee=guarantee)
        if limits[name] != own:
            resized[name] = with_limits(after.queue_objects[name], limits[name])
    return resized


def _with_mirrors(
    after: Snapshot, tenants: Mapping[tuple[str, str], _Write]
) -> tuple[Snapshot, list[str]]:
    """Do what the reconciler would, one namespace after the other."""
    objects: defaultdict[str, dict[str, Json]] = defaultdict(dict)
    for each in (*after.namespace_queues, *(new for _, new in tenants.values())):
        objects[each["metadata"]["namespace"]][each["metadata"]["name"]] = each
    blockers: list[str] = []
    for namespace in dict.fromkeys(namespace for namespace, _ in tenants):
        actual = {name: each for name, each in after.mirrors.items() if each.namespace == namespace}
        requests = {name: request_of(each) for name, each in objects[namespace].items()}
        decision = decide(requests, grants_in(actual), _context(after, namespace, requests))
        blockers += _refusals(namespace, decision, tenants)
        writes = plan(actual, target := mirrors_for(namespace, decision.grants))
        queues = dict(after.queue_objects)
        for mirror in writes.remove:
            del queues[mirror.name]
        for name in {mirror.name for mirror in (*writes.shrink, *writes.grow)}:
            owner = {MIRROR_OF: f"{namespace}/{target[name].owner}"}
            metadata = {"name": name, "annotations": owner, **_NEWEST}
            new = {**QUEUE_TYPE, "metadata": metadata, "status": {"state": OPEN}}
            queues[name] = {**queues.get(name, new), "spec": target[name].spec()}
        after = replace(after, queue_objects=queues)
    return after, blockers


def _refusals(
    namespace: str, decision: Decision, tenants: Mapping[tuple[str, str], _Write]
) -> Iterator[str]:
    for name, verdict in decision.verdicts.items():
        if (namespace, name) in tenants and (refusal := verdict.refusal):
            yield f'NamespaceQueue "{namespace}/{name}": {refusal.reason}: {refusal.message}'


def _context(after: Snapshot, namespace: str, names: Mapping[str, object]) -> QuotaContext:
    queues, tree, mirrors = after.cluster_queues, after.tree, after.mirrors

    def parent(name: str) -> ClusterParent:
        others = (
            after.state.queues[child].limits
            for child in tree.children(name)
            if child not in mirrors or mirrors[child].namespace != namespace
        )
        ancestors = tuple(queues[each] for each in tree.path(name)[1:] if each in queues)
        in_use = f"Queue {name} has workloads, so it takes no children" * (name in after.users)
        return ClusterParent(queues[name], ancestors, summed(others), in_use)

    unsupported = "the scheduler enforces no hierarchy; run `queueledger plan` without -f first"
    return QuotaContext(
        namespace,
        {CLUSTER_PREFIX + name: parent(name) for name in queues if name != ROOT},
        {name for name in names if mirror_name(namespace, name) in after.users},
        queues,
        "" if after.state.config.hierarchical else unsupported,
        after.max_depth,
        after.max_queues,
    )


def _mirror_of(after: Snapshot, key: tuple[str, str]) -> str:
    leaf = mirror_name(*key)
    return leaf if leaf in after.mirrors else mirror_name(*key, parent=True)


def _tenant_order(
    tenants: Mapping[tuple[str, str], _Write], depth: Mapping[tuple[str, str], int]
) -> list[tuple[str, str]]:
    """Shrink from the leaves up, then grow from the top down, as admission requires."""

    def rank(key: tuple[str, str]) -> tuple[bool, int]:
        old, new = tenants[key]
        grows = old is None or not request_of(old).limits.covers(request_of(new).limits)
        return grows, depth[key] if grows else -depth[key]

    return sorted(tenants, key=rank)
