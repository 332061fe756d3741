"""The closes in a log, gathered in the one pass that checks its chain. It needs no database."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from tempfile import TemporaryFile
from typing import IO, Self

import msgspec

from queueledger.audit.chain_check import place
from queueledger.audit.trusted_heads import TrustedHeads
from queueledger.billing.close_publisher import PARTITION, SOURCE, close_uid
from queueledger.billing.statements import Closing
from queueledger.domain.accounting.events import ObjectEvent, Observation
from queueledger.domain.accounting.facts import CloseFact, StatementFact
from queueledger.domain.accounting.hash_chain import GENESIS
from queueledger.domain.accounting.validation import check_fact
from queueledger.domain.errors import InputError
from queueledger.projector.object_replay import event_of
from queueledger.signing.close_signature import ForgeryError, StatementHashes, manifest_of
from queueledger.signing.keyring import Receipt
from queueledger.store.events import StoredEvent

MAX_CLOSES = 10_000

_MAX_PROBLEMS = 100
_HASH_BYTES = len(GENESIS)


@dataclass
class LoggedClose:
    fact: CloseFact
    sequence: int
    receipt: Receipt
    key: bytes | None = None
    """The key whose signature holds, whoever it belongs to."""
    parts: list[StatementFact] = field(default_factory=list)
    """Only those that a kept copy is to be compared with."""

    def closing(self) -> Closing:
        whole: dict[str, StatementFact] = {}
        for part in sorted(self.parts, key=lambda part: (part.tenant, part.part)):
            empty = msgspec.structs.replace(part, lines=[], tenures=[])
            whole.setdefault(part.tenant, empty).lines += part.lines
        return Closing(self.fact, list(whole.values()))


class LoggedCloses:
    """Takes each partition's pages in order, beginning with the partition of the closes."""

    def __init__(self, heads: IO[bytes], copies: Sequence[TrustedHeads]) -> None:
        self.closes: dict[int, LoggedClose] = {}
        """By number, the close that won."""
        self._heads = heads
        """A close follows its cut, so the heads of its own partition are kept, on disk."""
        self._copies = [copy for copy in copies if copy.statement]
        self._hashes: dict[str, StatementHashes] = defaultdict(StatementHashes)
        self._parts: dict[str, list[StatementFact]] = defaultdict(list)
        self._months: dict[str, str] = {}
        """By id, of the closes that won."""
        self._awaited: dict[int, dict[int, bytes | None]] = defaultdict(dict)
        """By partition and sequence, the heads that the cuts name, once they have been seen."""
        self._problems: list[str] = []
        heads.write(GENESIS)

    @classmethod
    @contextmanager
    def open(cls, copies: Sequence[TrustedHeads] = ()) -> Iterator[Self]:
        with TemporaryFile(prefix="queueledger-") as heads:
            yield cls(heads, copies)

    def add(self, page: Sequence[StoredEvent]) -> None:
        partition, first = page[0].partition, page[0].sequence
        if partition == PARTITION:
            self._heads.write(b"".join(row.chain for row in page))
        awaited = self._awaited[partition]
        for sequence in awaited:
            if 0 <= sequence - first < len(page):
                awaited[sequence] = page[sequence - first].chain
        for row in page:
            # JSON can spell a kind with escapes, which would hide it from a plain search.
            text = row.payload
            if b'"Close"' in text or b'"Statement"' in text or b"\\u00" in text:
                self._take(row)

    def problems(self) -> list[str]:
        """What is wrong whoever's keys signed. Call it once, after the last page."""
        found = list(self._problems)
        for close in self.closes.values():
            found += (
                f"{close.fact.month}: partition {point.partition} differs from the close's cut; "
                f"an event up to event {point.sequence} was changed and the chain recomputed"
                for point in close.fact.cut
                if self._head(point.partition, point.sequence).hex() != point.head
            )
        return found

    def in_order(self) -> list[LoggedClose]:
        return sorted(self.closes.values(), key=lambda close: close.sequence)

    def _head(self, partition: int, sequence: int) -> bytes:
        if partition != PARTITION and sequence:
            return self._awaited[partition][sequence] or b""
        if not 0 <= sequence < self._heads.seek(0, 2) // _HASH_BYTES:
            return b""
        self._heads.seek(sequence * _HASH_BYTES)
        return self._heads.read(_HASH_BYTES)

    def _take(self, row: StoredEvent) -> None:
        event = event_of(row)
        if type(event) is not ObjectEvent:
            return
        if not isinstance(fact := event.data.fact, CloseFact | StatementFact):
            return
        if not _is_regular(row, event):
            where = place(row.partition, row.offset, row.sequence)
            self._note(f"{where}: this {fact.kind} event was not written by a close")
        elif isinstance(fact, CloseFact):
            self._take_close(row, fact)
        else:
            self._take_part(row, event.data.name.partition("/")[0], fact)

    def _take_part(self, row: StoredEvent, close_id: str, part: StatementFact) -> None:
        if not self._hashes[close_id].add(part.tenant, row.payload):
            return
        if month := self._months.get(close_id):
            self._note(f'{month}: the statement of "{part.tenant}" was added to after its close')
        elif any(copy.covers(part.tenant) for copy in self._copies):
            self._parts[close_id].append(part)

    def _take_close(self, row: StoredEvent, fact: CloseFact) -> None:
        parts = self._parts.pop(fact.id, [])
        try:
            check_fact(fact)
        except InputError:
            return  # The fold quarantines it, so it is no close.
        if fact.number in self.closes:
            return
        if len(self.closes) == MAX_CLOSES:
            raise InputError(f"the log has more than {MAX_CLOSES:,} closes")
        if fact.month in self._months.values():
            self._note(f"{fact.month}: it is closed twice")
        close = LoggedClose(fact, row.sequence, Receipt.of(fact, row.payload))
        self.closes[fact.number], self._months[fact.id] = close, fact.month
        if any(copy.month == fact.month for copy in self._copies):
            close.parts = parts
        for point in fact.cut:
            self._awaited[point.partition].setdefault(point.sequence, None)
        try:
            if manifest := manifest_of(row.payload):
                close.key = manifest.key
                for difference in self._hashes[fact.id].differences(manifest):
                    self._note(f"{fact.month}: {difference}")
        except ForgeryError as error:
            self._note(f"{fact.month}: {error}")

    def _note(self, problem: str) -> None:
        if len(self._problems) < _MAX_PROBLEMS:
            self._problems.append(problem)


def _is_regular(row: StoredEvent, event: ObjectEvent) -> bool:
    """Of regular events, the fold keeps the first of each UID. Another could replace that one."""
    seen = event.data
    uid = close_uid(seen.fact) if isinstance(seen.fact, CloseFact) else seen.uid
    plain = Observation(uid, seen.name, seen.created, seen.fact, rules=seen.rules)
    return (row.partition, event.source, event.epoch, seen) == (PARTITION, SOURCE, "", plain)
