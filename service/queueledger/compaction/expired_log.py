"""Writing the events that are about to expire to an archive, and reading them back."""

from collections.abc import Sequence
from contextlib import aclosing
from pathlib import Path
from typing import NamedTuple

from queueledger.audit.archive import Archive, positions_of, write_archive
from queueledger.audit.chain_check import ProgressCallback, heads_of
from queueledger.audit.extents import through_close
from queueledger.domain.accounting.facts import CloseFact
from queueledger.domain.errors import IntegrityError
from queueledger.domain.instants import Instant
from queueledger.opening.files import ArchiveFolder
from queueledger.signing.keyring import Keyring
from queueledger.store.database import Database
from queueledger.store.events import cut_of
from queueledger.store.partitions import Position


class Archived(NamedTuple):
    name: str
    hash: str
    events: int
    """Up to the cut. The archive also has the close's own, which follow."""
    recorded: Instant
    """When the last of them was recorded."""


async def archive_log(
    database: Database,
    folder: ArchiveFolder,
    close: CloseFact,
    keyring: Keyring,
    progress: ProgressCallback,
) -> Archived:
    """The file is known to be whole, because its chain leads to the heads that `close` signed."""
    async with database.snapshot() as connection:
        extent = await through_close(connection, close)
    start, base = positions_of(extent.scope.start), extent.scope.base
    cut = {point.partition: point.sequence for point in close.cut}
    recorded = [0]

    def check(path: Path) -> None:
        with Archive.open(path) as archive:
            header = archive.header
            if (_heads(header.starts), _heads(header.ends)) != (_heads(start), _heads(extent.ends)):
                raise IntegrityError("it has another part of the log")
            for page in archive.pages(heads_of(close.cut, f"the close of {close.month}")):
                times = (row.recorded_ms for row in page if row.sequence <= cut[row.partition])
                recorded[0] = max(recorded[0], max(times, default=0) // 1000)

    name = f"{base.month if base else 'start'}-to-{close.month}-{close.id[:8]}.jsonl.gz"
    async with aclosing(write_archive(database, progress, keyring, extent)) as chunks:
        digest = await folder.keep(name, chunks, check)
    return Archived(name, digest, sum(cut.values()) - sum(cut_of(start).values()), recorded[0])


def _heads(positions: dict[int, Position]) -> Sequence[tuple[int, bytes]]:
    """Without the offsets, which change when the topic is restored."""
    return [(at.sequence, at.head) for at in positions.values()]
