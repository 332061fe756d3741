"""Hiding other namespaces' queues in messages, which the scheduler writes for administrators."""

import re
from collections.abc import Callable, Iterable

from queueledger.domain.queues.references import MIRROR_PREFIXES, QueueRef, mirror_name

HIDDEN = "another queue"

_LEDGER_NAME = re.compile(r"(?<![a-z0-9.-])([a-z0-9-]+)/[a-z0-9.-]*[a-z0-9]")
_MIRROR = re.compile(r"(?<![a-z0-9.-])nqp?\.[a-z0-9.-]*[a-z0-9]")

type FindQueue = Callable[[str], QueueRef | None]
"""The NamespaceQueue with this ledger name or mirror."""


def redact(message: str, find: FindQueue, namespace: str | None) -> str:
    """Replace mirrors' names with their NamespaceQueues', and hide those outside `namespace`."""

    def rename(word: re.Match[str]) -> str:
        if queue := find(word[0]):
            return str(queue) if namespace in (None, queue.namespace) else HIDDEN
        # A message outlives the mirror that it names, and may be cut short within the name.
        own = tuple(f"{prefix}{namespace}." for prefix in MIRROR_PREFIXES)
        is_foreign = word.re is _MIRROR and namespace is not None and not word[0].startswith(own)
        return HIDDEN if is_foreign else word[0]

    return _MIRROR.sub(rename, _LEDGER_NAME.sub(rename, message))


def namespaces_named(messages: Iterable[str]) -> set[str]:
    """Those whose queues `redact` must be able to find, beside the reader's own."""
    return {namespace for message in messages for namespace in _LEDGER_NAME.findall(message)}


def finder(queues: Iterable[QueueRef]) -> FindQueue:
    return {
        name: queue
        for queue in queues
        for name in (str(queue), mirror_name(*queue), mirror_name(*queue, parent=True))
    }.get
