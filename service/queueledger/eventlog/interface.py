"""What writers need from a log, whether it is Kafka or the database's own event table."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from queueledger.domain.accounting.events import Message
from queueledger.domain.errors import QueueledgerError

MAX_MESSAGE_BYTES = 8 * 2**20
"""The most that some managed Kafkas allow for a batch."""
MAX_EVENT_BYTES = MAX_MESSAGE_BYTES - 2**16
"""It leaves room for the key, the batch's header and the framing of what does not compress."""


class LogError(QueueledgerError):
    """The log is unavailable, or this writer was fenced. A write may or may not have landed."""


class Term(Protocol):
    """One collector's exclusive right to write for its cluster. It ends at its first error."""

    @property
    def checkpoint(self) -> bytes | None:
        """The last one saved, if the log still holds everything that was written before it."""

    async def publish(self, messages: Sequence[Message], checkpoint: bytes | None) -> None:
        """Return once the messages are durable. The checkpoint is never saved without them."""


class Log(Protocol):
    @property
    def partitions(self) -> int: ...

    def term(self, cluster: str) -> AbstractAsyncContextManager[Term]:
        """Fence every earlier term of this cluster, and begin a new one."""

    async def append(self, messages: Sequence[Message]) -> dict[int, int]:
        """Write all of the messages or none. Returns the last offset in each partition."""


def by_partition(messages: Sequence[Message]) -> dict[int, list[Message]]:
    """In order of partition, which is also the order in which locks are taken."""
    grouped: dict[int, list[Message]] = {}
    for message in messages:
        grouped.setdefault(message.partition, []).append(message)
    return dict(sorted(grouped.items()))
