"""A queue's name, in each of its spellings.

| who writes it                    | a cluster Queue    | the NamespaceQueue `team` in `vision` |
|----------------------------------|--------------------|---------------------------------------|
| the ledger, and so every answer  | `research`         | `vision/team`                         |
| a workload's `spec.queue`        | `research`         | `namespace/team`                      |
| a NamespaceQueue's `spec.parent` | `cluster/research` | `team`                                |
| its mirror                       |                    | `nq.vision.team` or `nqp.vision.team` |
"""

import hashlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

from queueledger.domain.errors import InputError

NO_QUEUE = "(none)"
DEFAULT_QUEUE = "default"
NAMESPACE_PREFIX = "namespace/"
CLUSTER_PREFIX = "cluster/"
LEAF_PREFIX = "nq."
PARENT_PREFIX = "nqp."
MIRROR_PREFIXES = (LEAF_PREFIX, PARENT_PREFIX)

DEVICE_CLASS_PREFIX = "deviceclass/"

MIRROR_OF = "queueledger.io/mirror-of"
TENANT_LABEL = "queueledger.io/tenant"
REDIRECT_LABEL = "queueledger.io/redirect"
AUTHOR_ANNOTATION = "queueledger.io/author"

# Volcano's job controller puts the queue's name in a pod label.
_MAX_NAME = 63
_HASH_LENGTH = 20


def mirror_name(namespace: str, name: str, *, parent: bool = False) -> str:
    """The cluster Queue that stands for a NamespaceQueue in one role.

    A namespace has no dot, so a full name has two or more and a shortened one has exactly one:
    no tenant can choose a name that equals another's shortened one.
    """
    prefix = PARENT_PREFIX if parent else LEAF_PREFIX
    full = f"{prefix}{namespace}.{name}"
    if len(full) <= _MAX_NAME:
        return full
    digest = hashlib.sha256(f"{namespace}/{name}".encode()).hexdigest()[:_HASH_LENGTH]
    stem = f"{prefix}{namespace}-{name.replace('.', '-')}"
    return f"{stem[: _MAX_NAME - _HASH_LENGTH - 1]}-{digest}"


def is_shortened_leaf(queue: str) -> bool:
    return queue.startswith(LEAF_PREFIX) and len(queue) == _MAX_NAME and queue.count(".") == 1


class QueueRef(NamedTuple):
    """A cluster Queue, which has no namespace, or a NamespaceQueue. `str` is its ledger name."""

    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name

    @classmethod
    def from_ledger(cls, text: str) -> Self:
        namespace, _, name = text.rpartition("/")
        return cls(namespace, name)

    @classmethod
    def from_workload(cls, namespace: str, text: str, known: Iterable[str] = ()) -> Self:
        """A shortened mirror name is looked for among `known`, the namespace's NamespaceQueues."""
        for prefix in (NAMESPACE_PREFIX, f"{LEAF_PREFIX}{namespace}."):
            if text.startswith(prefix):
                return cls(namespace, text.removeprefix(prefix))
        for name in known if is_shortened_leaf(text) else ():
            if mirror_name(namespace, name) == text:
                return cls(namespace, name)
        return cls("", text or DEFAULT_QUEUE)

    @classmethod
    def from_parent(cls, namespace: str, text: str) -> Self:
        if text.startswith(CLUSTER_PREFIX):
            return cls("", text.removeprefix(CLUSTER_PREFIX))
        return cls(namespace, text) if text else cls("", DEFAULT_QUEUE)

    @classmethod
    def from_mirror(cls, name: str, annotations: Mapping[str, str]) -> Self | None:
        """The owner of the Queue `name`, if it has both our annotation and the name that fits."""
        namespace, _, own = annotations.get(MIRROR_OF, "").partition("/")
        names = (mirror_name(namespace, own, parent=role) for role in (False, True))
        return cls(namespace, own) if own and name in names else None

    @classmethod
    def from_user(cls, text: str, namespace: str = "", known: Iterable[QueueRef] = ()) -> Self:
        """Any spelling, as given to a command along with `--namespace`.

        A shortened mirror name is looked for among `known`, which is read for nothing else.
        """
        if text.startswith(NAMESPACE_PREFIX):
            if not namespace:
                raise InputError(
                    f'the queue "{text[:317]}" needs one --namespace to say whose it is'
                )
            return cls.from_workload(namespace, text)
        if text.startswith(CLUSTER_PREFIX):
            return cls.from_parent(namespace, text)
        if text.startswith(MIRROR_PREFIXES):
            if text.count(".") > 1:
                return cls(*text.split(".", 2)[1:])
            for each in known:
                if text in (mirror_name(*each), mirror_name(*each, parent=True)):
                    return cls(*each)
        return cls.from_ledger(text)


def tenant_of(namespace: str, labels: dict[str, str] | None) -> str:
    return (labels or {}).get(TENANT_LABEL) or namespace
