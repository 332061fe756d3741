"""Hiding other namespaces' queues in messages, which the scheduler writes for administrators.

A message outlives the queues that it names, and may be cut short within a name. So what is hidden
is decided by a name's namespace, and not by whether that queue exists.
"""

import re
from collections.abc import Collection, Iterable
from typing import Protocol

from queueledger.domain.queues.references import MIRROR_PREFIXES, QueueRef, mirror_name

_HIDDEN = "another queue"
# `cluster/research`, `namespace/team` and "0/8 nodes" name no namespace.
_LEDGER_NAME = re.compile(
    r"(?<![a-z0-9.-])(?!cluster/|namespace/|[0-9]+/[0-9]+\b)([a-z0-9-]+)/[a-z0-9.-]*[a-z0-9]"
)
_MIRROR = re.compile(r"(?<![a-z0-9.-])nqp?\.[a-z0-9.-]*[a-z0-9]")


class QueueNames(Protocol):
    def has_queues(self, namespace: str) -> bool: ...

    def owner_of(self, mirror: str) -> str | None: ...


class RecordedQueues:
    """The `QueueNames` of a list of NamespaceQueues."""

    def __init__(self, queues: Collection[QueueRef]) -> None:
        self._namespaces = {queue.namespace for queue in queues}
        self._owners = {
            mirror_name(*queue, parent=role): str(queue)
            for queue in queues
            for role in (False, True)
        }

    def has_queues(self, namespace: str) -> bool:
        return namespace in self._namespaces

    def owner_of(self, mirror: str) -> str | None:
        return self._owners.get(mirror)


def redact(message: str, names: QueueNames, namespace: str | None) -> str:
    """Replace mirrors' names with their NamespaceQueues', and hide those outside `namespace`."""

    def ledger_name(word: re.Match[str]) -> str:
        is_foreign = namespace not in (None, word[1]) and names.has_queues(word[1])
        return _HIDDEN if is_foreign else word[0]

    def mirror(word: re.Match[str]) -> str:
        name = names.owner_of(word[0]) or word[0]
        own = f"{namespace}/", *(f"{prefix}{namespace}." for prefix in MIRROR_PREFIXES)
        return name if namespace is None or name.startswith(own) else _HIDDEN

    return _MIRROR.sub(mirror, _LEDGER_NAME.sub(ledger_name, message))


def namespaces_named(messages: Iterable[str]) -> set[str]:
    """Those that `redact` will ask about."""
    return {namespace for message in messages for namespace in _LEDGER_NAME.findall(message)}
