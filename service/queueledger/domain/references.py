"""How queues are named: by workloads, by their mirrors and in the ledger.

The ledger calls a cluster Queue by its name and a NamespaceQueue `<namespace>/<name>`.
"""

import hashlib
from collections.abc import Iterable

NO_QUEUE = "(none)"
DEFAULT_QUEUE = "default"
NAMESPACE_PREFIX = "namespace/"
CLUSTER_PREFIX = "cluster/"
LEAF_PREFIX = "nq."
PARENT_PREFIX = "nqp."
MIRROR_PREFIXES = (LEAF_PREFIX, PARENT_PREFIX)

DEVICE_CLASS_PREFIX = "deviceclass/"

TENANT_LABEL = "queueledger.io/tenant"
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


def ledger_queue(namespace: str, reference: str, namespace_queues: Iterable[str] = ()) -> str:
    """The ledger's name for the queue that a workload in `namespace` names.

    A shortened mirror name is looked for among `namespace_queues`, the namespace's own.
    """
    for prefix in (NAMESPACE_PREFIX, f"{LEAF_PREFIX}{namespace}."):
        if reference.startswith(prefix):
            return f"{namespace}/{reference.removeprefix(prefix)}"
    for name in namespace_queues:
        if mirror_name(namespace, name) == reference:
            return f"{namespace}/{name}"
    return reference or DEFAULT_QUEUE


def ledger_parent(namespace: str, parent: str) -> str:
    """The ledger's name for a NamespaceQueue's `spec.parent`."""
    if parent.startswith(CLUSTER_PREFIX):
        return parent.removeprefix(CLUSTER_PREFIX)
    return f"{namespace}/{parent}" if parent else DEFAULT_QUEUE


def tenant_of(namespace: str, labels: dict[str, str] | None) -> str:
    return (labels or {}).get(TENANT_LABEL) or namespace
