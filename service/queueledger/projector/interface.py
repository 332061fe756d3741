"""What the projector needs from a store. PostgreSQL's is `store.partition_tables`."""

from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from typing import Protocol

from queueledger.domain.accounting.control_events import ControlEvent
from queueledger.domain.accounting.events import Entry, Gap, Listing
from queueledger.domain.accounting.fold import PartitionWatermark
from queueledger.domain.accounting.records import Record, RecordKey, RecordSelector
from queueledger.store.holdings import HoldingChanges
from queueledger.store.partitions import Position


class PartitionStore(Protocol):
    """One partition, within one transaction: either all of the writes commit or none does."""

    @property
    def partition(self) -> int: ...

    async def append_events(
        self, position: Position, entries: Sequence[Entry], subjects: Sequence[str | None]
    ) -> Position:
        """Chain and store every entry, even duplicate or unreadable ones, and move the position."""

    async def load_records(self, keys: Collection[RecordKey]) -> list[Record]: ...

    async def load_within(
        self, keys: Collection[RecordKey], max_bytes: int
    ) -> tuple[list[Record], int, list[RecordKey]]:
        """At least one record, and more up to `max_bytes`; their size; and the stored rest."""

    async def load_selected(self, selectors: Sequence[RecordSelector]) -> list[Record]: ...

    async def keys_selected(self, selectors: Sequence[RecordSelector]) -> set[RecordKey]: ...

    async def keys_missing(self, cluster: str, listing: Listing) -> set[RecordKey]:
        """The live records that a listing leaves out."""

    async def save_records(self, records: Iterable[Record], new: Container[RecordKey] = ()) -> None:
        """The keys in `new` are known not to be stored yet."""

    async def save_holdings(self, changes: HoldingChanges) -> None: ...

    async def load_watermarks(self) -> dict[str, PartitionWatermark]: ...

    async def save_watermark(self, cluster: str, new: PartitionWatermark) -> None: ...

    async def save_gaps(self, gaps: Sequence[tuple[str, Gap]]) -> None: ...

    async def save_control_events(self, events: Mapping[int, ControlEvent]) -> None: ...

    async def save_quarantined(self, causes: Mapping[int, str]) -> None: ...

    async def announce(self, namespaces: Collection[tuple[str, str]]) -> None:
        """On commit, tell listeners that these namespaces changed. Each comes with its cluster."""
