"""Projecting an archive on every core.

An archive holds one partition after another, but a close's cut runs across them all. So its pages
are first checked and laid out as files, from which processes project the partitions in parallel.
"""

import os
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Self

import msgspec

from queueledger.audit.chain_check import ProgressCallback
from queueledger.domain.accounting.events import Entry
from queueledger.domain.errors import InputError
from queueledger.projector.folding import WORKER_SCALE, project
from queueledger.projector.workers import WorkerKilledError, Workers
from queueledger.store.database import Database
from queueledger.store.disk_space import reuse_space
from queueledger.store.event_blocks import StoredEvent
from queueledger.store.events import Cut
from queueledger.store.finished_records import pack_behind
from queueledger.store.partition_tables import PartitionTables
from queueledger.supervision import together

_TASK_BYTES = 32 * 2**20
_MOST_WORKERS = 8

_decode = msgspec.msgpack.Decoder(list[Entry]).decode


class _SpooledPage(NamedTuple):
    path: Path
    first: int
    last: int
    size: int


class Spool:
    def __init__(self, folder: Path, workers: Workers, start: Cut) -> None:
        self.reached = dict(start)
        self._skipped = sum(start.values())
        self._pages: dict[int, deque[_SpooledPage]] = {at: deque() for at in self.reached}
        self._folder, self._workers = folder, workers

    @classmethod
    @contextmanager
    def open(
        cls, database: Database, start: Cut, scratch: Path | None, most: int | None
    ) -> Iterator[Self]:
        count = min(len(start), most or min(os.process_cpu_count() or 1, _MOST_WORKERS))
        with (
            tempfile.TemporaryDirectory(prefix="queueledger-spool-", dir=scratch) as folder,
            Workers.open(database, count) as workers,
        ):
            workers.start()  # They get ready while the archive is read.
            yield cls(Path(folder), workers, start)

    def add(self, page: Sequence[StoredEvent]) -> None:
        """The next events of a partition."""
        partition, first = page[0].partition, page[0].sequence
        path = self._folder / f"{partition}-{first}"
        try:
            size = path.write_bytes(msgspec.msgpack.encode([row[2:5] for row in page]))
        except OSError as error:
            raise InputError(
                f"cannot write to {self._folder}: {error.strerror}; --scratch chooses another disk"
            ) from None
        self._pages[partition].append(_SpooledPage(path, first, page[-1].sequence, size))

    async def project_to(self, cut: Cut, total: int, progress: ProgressCallback) -> None:
        def left(partition: int) -> int:
            return cut[partition] - self.reached[partition]

        idle = set(self.reached)

        async def work() -> None:
            # Take the longest partition first, so that it does not finish long after the rest.
            while idle and left(partition := max(idle, key=left)):
                idle.remove(partition)
                await self._project_some(partition, cut[partition])
                idle.add(partition)
                progress("folding", sum(self.reached.values()) - self._skipped, total)

        await together(*(work() for _ in range(self._workers.count)))

    async def _project_some(self, partition: int, through: int) -> None:
        waiting, pages, size = self._pages[partition], [], 0
        for page in waiting:
            if page.first > through or size > _TASK_BYTES:
                break
            pages.append(page)
            size += page.size
        through = min(through, pages[-1].last)
        try:
            await self._workers.run(_project, partition, pages, through)
        except WorkerKilledError as error:
            raise WorkerKilledError(f"{error}; if memory is short, try --workers 1") from None
        self.reached[partition] = through
        while waiting and waiting[0].last <= through:
            waiting.popleft().path.unlink()


async def _project(
    database: Database, partition: int, pages: Sequence[_SpooledPage], through: int
) -> None:
    entries = [entry for page in pages for entry in _decode(page.path.read_bytes())]
    del entries[through - pages[0].first + 1 :]
    async with database.writing() as driver:
        store = PartitionTables(driver, partition)
        await project(store, await store.lock(), entries, scale=WORKER_SCALE)
        await pack_behind(driver, partition)
    async with database.session() as driver:
        await reuse_space(driver, "records")
