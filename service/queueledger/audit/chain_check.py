"""Checking a copy of the log against its own chain, and against heads that were kept elsewhere."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from queueledger.domain.accounting.facts import CutPoint
from queueledger.domain.accounting.hash_chain import GENESIS, link
from queueledger.domain.errors import IntegrityError
from queueledger.store.event_blocks import StoredEvent
from queueledger.store.partitions import Position

FIRST = Position(0, 0, GENESIS)
"""Where a partition stands before its first event."""

ProgressCallback = Callable[[str, int, int], None]
"""Called with a stage's name, how much of it is done, and its size."""
PageCallback = Callable[[list[StoredEvent]], None]
"""Called with each page of a partition's events, once their links have been checked."""


def no_progress(_stage: str, _done: int, _total: int) -> None:
    pass


class TrustedHead(NamedTuple):
    """A partition's head after some event, from a source that the log's keeper cannot edit."""

    partition: int
    sequence: int
    head: bytes
    source: str


def heads_of(cut: Iterable[CutPoint], source: str) -> list[TrustedHead]:
    return [TrustedHead(p.partition, p.sequence, bytes.fromhex(p.head), source) for p in cut]


def place(partition: int, offset: int, sequence: int) -> str:
    return f"partition {partition}, offset {offset} (event {sequence})"


class Chain:
    """Takes one partition's events in order, and raises at the first that is wrong."""

    def __init__(
        self, partition: int, heads: Iterable[TrustedHead] = (), start: Position = FIRST
    ) -> None:
        """Heads from before `start` cannot be compared, and are left out."""
        self.partition = partition
        self.next_offset, self.sequence, self.head = start
        self._proved_offset = start.next_offset
        first = max(start.sequence, 1)
        self._heads = sorted(
            (each for each in heads if each.partition == partition and each.sequence >= first),
            reverse=True,
        )
        self._compare_reached()

    def take(self, row: StoredEvent) -> None:
        _, sequence, offset, recorded_ms, payload, chain, _ = row
        if sequence != self.sequence + 1:
            raise self.error(
                f"the event is missing or out of order; event {sequence} is in its place"
            )
        head = link(self.head, recorded_ms, payload)
        if head != chain:
            raise IntegrityError(
                f"{place(self.partition, offset, sequence)}: the event does not match its link in "
                "the chain; it was edited, moved, or follows one that was removed"
            )
        self.sequence, self.next_offset, self.head = sequence, offset + 1, head
        self._compare_reached()

    def _compare_reached(self) -> None:
        while self._heads and self._heads[-1].sequence == self.sequence:
            self._compare(self._heads.pop())

    def finish(self, end: Position) -> None:
        if self.sequence != end.sequence:
            raise self.error(f"the log ends here, but it should have {end.sequence} events")
        self._compare(
            TrustedHead(self.partition, end.sequence, end.head, "the log's own record of its end")
        )
        if self._heads:
            furthest = self._heads[0]
            raise self.error(
                f"the log ends here, but {furthest.source} rests on {furthest.sequence} events"
            )

    def error(self, cause: str) -> IntegrityError:
        """An error located at the event that should come next."""
        return IntegrityError(
            f"{place(self.partition, self.next_offset, self.sequence + 1)}: {cause}"
        )

    def _compare(self, trusted: TrustedHead) -> None:
        if trusted.head != self.head:
            raise IntegrityError(
                f"{place(self.partition, self.next_offset - 1, self.sequence)}: the chain's head "
                f"differs from that in {trusted.source}; an event from offset "
                f"{self._proved_offset} to here was changed and the chain recomputed"
            )
        self._proved_offset = self.next_offset


def check_partitions(heads: Iterable[TrustedHead], count: int) -> None:
    for trusted in heads:
        if trusted.partition >= count:
            raise IntegrityError(
                f"partition {trusted.partition}, offset 0: {trusted.source} rests on this "
                f"partition, but the log has only {count}"
            )
