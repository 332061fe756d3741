"""Reads the manifests that `plan -f` is given."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
import yaml

from queueledger.domain.errors import InputError
from queueledger.domain.queues.converters import Json

MAX_FILE_BYTES = 16 * 2**20
MAX_FILE_NODES = 2_000_000

_GROUP = "scheduling.volcano.sh/"
_Amounts = dict[str, str | int | float | None] | None
_NAME = r"^[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?$"


class _Guarantee(msgspec.Struct, forbid_unknown_fields=True):
    resource: _Amounts = None


class _Spec(msgspec.Struct, forbid_unknown_fields=True, rename="camel"):
    parent: str | None = None
    capability: _Amounts = None
    deserved: _Amounts = None
    guarantee: _Guarantee | None = None
    priority: Annotated[int, msgspec.Meta(ge=0)] | None = None
    reclaimable: bool | None = None
    dequeue_strategy: Literal["fifo", "traverse"] | None = None


class _QueueSpec(_Spec):
    weight: Annotated[int, msgspec.Meta(ge=1, le=65535)] | None = None
    affinity: dict[str, Any] | None = None
    extend_clusters: list[Any] | None = None
    allowed_namespaces: list[str] | None = None
    type: str | None = None


class _NamespaceQueueSpec(_Spec):
    state: Literal["Open", "Closed"] | None = None


class _Metadata(msgspec.Struct):
    name: str
    namespace: str | None = None
    labels: dict[str, str | None] | None = None
    annotations: dict[str, str | None] | None = None

    def __post_init__(self) -> None:
        for field, name in (("name", self.name), ("namespace", self.namespace)):
            if name is not None and not is_name(name):
                raise ValueError(
                    f"metadata.{field} {name[:80]!r} is not a Kubernetes name; use lower-case "
                    'letters, digits, "-" and "."'
                )


class _Object(msgspec.Struct, forbid_unknown_fields=True, rename="camel"):
    api_version: str
    kind: str
    metadata: _Metadata
    status: Any = None


class _Queue(_Object):
    spec: _QueueSpec | None = None


class _NamespaceQueue(_Object):
    spec: _NamespaceQueueSpec | None = None


class _ConfigMap(_Object):
    data: dict[str, str | None] | None = None
    binary_data: Any = None
    immutable: bool | None = None


_SHAPES = {"Queue": _Queue, "NamespaceQueue": _NamespaceQueue, "ConfigMap": _ConfigMap}


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Two objects with no `---` between them would otherwise be read as the second alone."""
        seen = set()
        for key, _ in node.value:
            if (text := str(key.value)) in seen:
                line = key.start_mark.line + 1
                raise yaml.YAMLError(f'at line {line}, it has "{text}" twice; is a --- missing?')
            seen.add(text)
        return super().construct_mapping(node, deep)


def is_name(text: str) -> bool:
    return bool(re.fullmatch(_NAME, text))


def read_manifests(content: bytes, source: str) -> tuple[list[Json], list[str]]:
    """The Queues, NamespaceQueues and ConfigMaps in YAML or JSON, and the other kinds in it."""
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{source} is larger than {MAX_FILE_BYTES >> 20} MiB; split it")
    objects, others = [], []
    try:
        for number, document in enumerate(_documents(content), 1):
            for each in _items(document, f"{source}, document {number}"):
                kind, version = each["kind"], str(each.get("apiVersion", _GROUP))
                if kind == "ConfigMap" or (kind in _SHAPES and version.startswith(_GROUP)):
                    objects.append(_checked(each, f"{source}, document {number}"))
                elif each.get("apiVersion") and version.startswith(_GROUP) and kind != "PodGroup":
                    raise InputError(
                        f'{source}, document {number}: Volcano has no kind "{kind[:80]}"; write '
                        "Queue or NamespaceQueue"
                    )
                else:
                    others.append(kind)
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:  # An impossible date is a ValueError.
        cause = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        raise InputError(f"{source} is not YAML or JSON: {cause}") from None
    except RecursionError:
        raise InputError(f"{source} is nested too deeply") from None
    return objects, others


def _documents(content: bytes) -> list[Any]:
    try:  # JSON may be indented with tabs, which YAML forbids.
        return [msgspec.json.decode(content.removeprefix(b"\xef\xbb\xbf"))]
    except msgspec.DecodeError, UnicodeDecodeError:
        documents = list(yaml.load_all(content, _Loader))
    # Aliases can make a small file stand for a huge one.
    unvisited, count = list(documents), 0
    while unvisited:
        each = unvisited.pop()
        unvisited += (
            each.values() if isinstance(each, dict) else each if isinstance(each, list) else ()
        )
        if (count := count + 1) + len(unvisited) > MAX_FILE_NODES:
            raise yaml.YAMLError(f"it has more than {MAX_FILE_NODES:,} values")
    return documents


def _items(document: Any, place: str) -> Iterator[Json]:
    if isinstance(document, list):
        for each in document:
            yield from _items(each, place)
    elif isinstance(document, dict) and isinstance(kind := document.get("kind"), str):
        if not kind.endswith("List"):
            yield document
            return
        # The API server leaves the type out of the items of a typed list.
        typed = {"apiVersion": document.get("apiVersion"), "kind": kind.removesuffix("List")}
        items = document.get("items") or []
        for each in items if isinstance(items, list) else [items]:
            yield from _items(
                typed | each if kind != "List" and isinstance(each, dict) else each, place
            )
    elif document is not None:
        raise InputError(f"{place} is not a Kubernetes object: it has no kind")


def _checked(manifest: Json, place: str) -> Json:
    """Without the status and the metadata that the API server owns."""
    try:
        msgspec.convert(manifest, _SHAPES[manifest["kind"]])
    except msgspec.ValidationError as error:
        raise InputError(f"{place}, {manifest['kind']}: {error}") from None
    fields = ("name", "labels", "annotations", *(["namespace"] * (manifest["kind"] != "Queue")))
    metadata = {key: each for key in fields if (each := manifest["metadata"].get(key))}
    return {key: each for key, each in manifest.items() if key != "status"} | {"metadata": metadata}
