"""The closes in a log, gathered in the one pass that checks its chain. It needs no database."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from hashlib import sha256
from tempfile import TemporaryFile
from typing import IO, TYPE_CHECKING, Self

import msgspec

from queueledger.audit.archive import Archive, Base
from queueledger.audit.chain_check import FIRST, place
from queueledger.audit.trusted_heads import TrustedHeads
from queueledger.billing.close_publisher import SOURCE, close_uid
from queueledger.billing.statements import PARTITION, Closing
from queueledger.domain.accounting.events import ObjectEvent, Observation
from queueledger.domain.accounting.facts import CloseFact, CutPoint, StatementFact
from queueledger.domain.accounting.hash_chain import GENESIS
from queueledger.domain.accounting.validation import check_fact
from queueledger.domain.errors import InputError
from queueledger.opening.format import KeptEventLine, Opening
from queueledger.projector.object_replay import event_of
from queueledger.signing.close_signature import ForgeryError, StatementHashes, manifest_of
from queueledger.signing.keyring import Receipt
from queueledger.snapshots.format import SnapshotError, check_hash
from queueledger.snapshots.loading import start_of, stored_event
from queueledger.snapshots.parts import SnapshotParts
from queueledger.store.event_blocks import StoredEvent
from queueledger.store.partitions import Position

if TYPE_CHECKING:
    from _hashlib import HASH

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
    opening: str | None = None
    """As in its manifest."""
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
        self.starts: Mapping[int, Position] = {}
        self.base: Base | None = None
        self.expiry_key: bytes | None = None
        """If the log's early events have expired, the key that signed what stands for them."""
        self.expiry_event = b""
        self.expiry_sequence: int | None = None
        """Where that signed event is in the partition of the closes, once it has been seen."""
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
        self._snapshots: dict[str, HASH] = defaultdict(sha256)
        self._snapshot_parts = SnapshotParts(lambda id, part: self._snapshots[id].update(part))

    @classmethod
    @contextmanager
    def open(cls, copies: Sequence[TrustedHeads] = ()) -> Iterator[Self]:
        with TemporaryFile(prefix="queueledger-") as heads:
            yield cls(heads, copies)

    def begin_at(self, starts: Mapping[int, Position], base: Base | None) -> None:
        """For a log that starts at the cut of the close `base`. Call it before the first page."""
        self.starts, self.base = starts, base

    def begin_with(self, archive: Archive) -> None:
        """Before the archive's first page."""
        if archive.opening and archive.header.base:
            self.add_opening(archive.opening, archive.header.base)
        else:
            self.begin_at(archive.header.starts, archive.header.base)

    def add_opening(self, opening: Opening, base: Base) -> None:
        """For a log whose early events have expired, with the closes that were kept of them."""
        self.begin_at(start_of(opening.expiry.cut), base)
        for line in opening.lines():
            if type(line) is KeptEventLine:
                self._take(stored_event(line.partition, line.event))
        self.expiry_key, self.expiry_event = opening.key, opening.event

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
            if partition == PARTITION:
                self._snapshot_parts.add(text)
                if self.expiry_key and text == self.expiry_event:
                    self.expiry_sequence = self.expiry_sequence or row.sequence

    def problems(self) -> list[str]:
        """What is wrong whoever's keys signed. Call it once, after the last page."""
        found = [*self._problems, *self._base_problems()]
        for close in self.closes.values():
            found += (
                f"{close.fact.month}: partition {point.partition} differs from the close's cut; "
                f"an event up to event {point.sequence} was changed and the chain recomputed"
                for point in close.fact.cut
                if not self._has_head(point)
            )
        return found

    def in_order(self) -> list[LoggedClose]:
        return sorted(self.closes.values(), key=lambda close: close.sequence)

    def _base_problems(self) -> Iterator[str]:
        if not (base := self.base):
            return
        close = self.closes.get(base.number)
        starts = [(at, start.sequence, start.head.hex()) for at, start in self.starts.items()]
        if not (close and close.fact.snapshot and Base.of(close.fact) == base):
            yield f"{base.month}: the log lacks this close, whose snapshot it should begin with"
        elif [(at.partition, at.sequence, at.head) for at in close.fact.cut] != starts:
            yield f"{base.month}: the log does not begin at this close's cut, as its snapshot does"

    def _has_head(self, point: CutPoint) -> bool:
        start = self.starts.get(point.partition, FIRST)
        index = point.sequence - start.sequence - 1
        if index < -1:
            return self.base is not None  # A restored database had yet to catch up.
        if index == -1:
            return start.head.hex() == point.head
        if point.partition != PARTITION:
            return (self._awaited[point.partition][point.sequence] or b"").hex() == point.head
        if index >= self._heads.seek(0, 2) // _HASH_BYTES:
            return False
        self._heads.seek(index * _HASH_BYTES)
        return self._heads.read(_HASH_BYTES).hex() == point.head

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
        is_kept = row.sequence <= self.starts.get(PARTITION, FIRST).sequence
        is_earlier = self.base is not None and fact.number < self.base.number
        if fact.number in self.closes or (is_earlier and not is_kept):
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
                close.key, close.opening = manifest.key, manifest.opening
                for difference in self._hashes[fact.id].differences(manifest):
                    self._note(f"{fact.month}: {difference}")
        except ForgeryError as error:
            self._note(f"{fact.month}: {error}")
        try:
            if fact.snapshot and not is_kept:
                check_hash(fact.month, fact.snapshot, self._snapshots[fact.id].hexdigest())
        except SnapshotError as error:
            self._note(str(error))

    def _note(self, problem: str) -> None:
        if len(self._problems) < _MAX_PROBLEMS:
            self._problems.append(problem)


def _is_regular(row: StoredEvent, event: ObjectEvent) -> bool:
    """Of regular events, the fold keeps the first of each UID. Another could replace that one."""
    seen = event.data
    uid = close_uid(seen.fact) if isinstance(seen.fact, CloseFact) else seen.uid
    plain = Observation(uid, seen.name, seen.created, seen.fact, rules=seen.rules)
    return (row.partition, event.source, event.epoch, seen) == (PARTITION, SOURCE, "", plain)
