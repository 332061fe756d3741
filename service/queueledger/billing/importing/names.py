"""Names of jobs, namespaces and queues, each in one normal form."""

import re
import unicodedata
from collections.abc import Collection

from queueledger.billing.importing.cells import plain, quoted, required
from queueledger.domain.errors import InputError
from queueledger.domain.queues.references import DEFAULT_QUEUE, NO_QUEUE, QueueRef

_NAMESPACE = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")
_QUEUE = re.compile(r"[a-z0-9]([a-z0-9._-]{0,251}[a-z0-9])?")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_MAX_NAME = 253


def read_text(text: str, limit: int) -> str:
    text = unicodedata.normalize("NFC", text)
    if _CONTROL.search(text):
        raise InputError(f"{quoted(text)} holds a line break, tab or other control character")
    if len(text) > limit:
        raise InputError(f"{quoted(text)} is longer than the limit of {limit} characters")
    return text


def read_name(text: str) -> str:
    return read_text(required(text), _MAX_NAME)


def read_namespace(text: str) -> str:
    namespace = plain(required(text)).lower()
    if not _NAMESPACE.fullmatch(namespace):
        raise InputError(f"{quoted(text)} is not a namespace's name (up to 63 of a-z, 0-9 and -)")
    return namespace


def read_queue(text: str, namespace: str, known: Collection[QueueRef]) -> str:
    """Any spelling of a queue that the namespace can use. Empty is Volcano's `default`."""
    queue = plain(text).lower() or DEFAULT_QUEUE
    if not queue.startswith(f"{namespace}/"):
        named = QueueRef.from_user(queue, namespace, known)
        # Another namespace's mirror keeps its name, as when the collector records it.
        queue = str(named) if named.namespace in ("", namespace) else queue
    if queue != NO_QUEUE and not _QUEUE.fullmatch(queue.removeprefix(f"{namespace}/")):
        raise InputError(
            f"{quoted(text)} is neither a Queue's name nor {namespace}/<a NamespaceQueue's name>"
        )
    return queue
