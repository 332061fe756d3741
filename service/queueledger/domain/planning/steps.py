"""Steps that kubectl can apply, and the steps that undo them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from queueledger.domain.authors import without_authors
from queueledger.domain.planning.queue_sizing import with_limits
from queueledger.domain.queues.converters import Json
from queueledger.domain.queues.limits import Limits
from queueledger.domain.queues.model import ALLOWED_NAMESPACES

STEP_LABEL = "queueledger.io/plan-step"
LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


@dataclass(frozen=True)
class Edit:
    """Writes that belong together, each from an object as it is, or None, to what it becomes."""

    summary: str
    undoing: str
    writes: Sequence[tuple[Json | None, Json]]


@dataclass(frozen=True)
class Step:
    name: str
    """The value of STEP_LABEL on its objects."""
    summary: str
    objects: list[dict[str, Any]]


def steps_of(edits: Sequence[Edit]) -> list[Step]:
    edits = [edit for edit in edits if edit.writes]
    return [
        Step(str(at), edit.summary, [_manifest(old, new, str(at)) for old, new in edit.writes])
        for at, edit in enumerate(edits, 1)
    ]


def way_back(edits: Sequence[Edit]) -> list[Step]:
    """It passes through the same states in reverse, so each is valid.

    `kubectl apply` cannot delete. A new Queue loses its limits instead, and then has no effect.
    """
    steps: list[Step] = []
    for edit in reversed(edits):
        name = f"back-{len(steps) + 1}"
        objects = [
            _manifest(new, old, name) if old else _emptied(new, name)
            for old, new in reversed(edit.writes)
        ]
        steps += [Step(name, edit.undoing, objects)] if objects else []
    return steps


def _emptied(new: Json, step: str) -> dict[str, Any]:
    manifest = _manifest(new, with_limits(new, Limits()), step)
    if new["kind"] == "Queue":  # If it has been opted in since, it could not be deleted.
        manifest["metadata"].setdefault("annotations", {})[ALLOWED_NAMESPACES] = None
    return manifest


def deletions(edits: Sequence[Edit]) -> list[str]:
    """The commands that remove what the steps created, once the way back has been taken."""
    commands = []
    for edit in reversed(edits):
        for old, new in reversed(edit.writes):
            metadata = new["metadata"]
            place = f" -n {metadata['namespace']}" if "namespace" in metadata else ""
            kind = f"{new['kind'].lower()}.{new['apiVersion'].partition('/')[0]}"
            commands += [] if old else [f"kubectl delete {kind} {metadata['name']}{place}"]
    return commands


def _manifest(old: Json | None, new: Json, step: str) -> dict[str, Any]:
    """The whole object, since kubectl removes what an earlier apply had and this one lacks."""
    manifest = _with_removals(_written(old) if old else {}, _written(new))
    manifest["metadata"]["labels"] = {
        **(manifest["metadata"].get("labels") or {}),
        STEP_LABEL: step,
    }
    return manifest


def _written(obj: Json) -> Json:
    metadata = obj["metadata"]
    annotations = without_authors(metadata.get("annotations") or {})
    annotations.pop(LAST_APPLIED, None)
    kept = {key: metadata[key] for key in ("name", "namespace", "labels") if metadata.get(key)}
    return {
        "apiVersion": obj["apiVersion"],
        "kind": obj["kind"],
        "metadata": kept | ({"annotations": annotations} if annotations else {}),
        **{key: obj[key] for key in ("spec", "data") if key in obj},
    }


def _with_removals(old: Json, new: Json) -> dict[str, Any]:
    """A null makes kubectl remove a field, whoever has set it."""
    merged: dict[str, Any] = {}
    for key in {**new, **old}:
        before, after = old.get(key), new.get(key)
        is_nested = isinstance(after, Mapping) or (
            after is None and key in ("labels", "annotations")
        )
        if is_nested:
            after = _with_removals(before if isinstance(before, Mapping) else {}, after or {})
        merged[key] = after
    return merged


def applied(live: Json | None, last: Json, manifest: Json) -> dict[str, Any]:
    """What `kubectl apply` makes of an object. `last` is what was applied before."""
    result = {key: each for key, each in (live or {}).items() if key in manifest or key not in last}
    for key, value in manifest.items():
        if value is None:
            result.pop(key, None)
        elif isinstance(value, Mapping):
            inner = (
                each if isinstance(each, Mapping) else {}
                for each in (result.get(key), last.get(key))
            )
            result[key] = applied(next(inner), next(inner), value)
        else:
            result[key] = value
    return result
