"""Projecting an archive on every core.

An archive holds one partition after another, but a close's cut runs across them all. So its pages
are first checked and laid out as files, from which processes project the partitions in parallel.
"""

import asyncio
import logging
import multiprocessing
import os
import signal
import tempfile
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Self

import msgspec
import uvloop

from queueledger.audit.chain_check import ProgressCallback
from queueledger.domain.accounting.events import Entry
from queueledger.domain.errors import InputError, QueueledgerError
from queueledger.garbage_collection import collect_garbage_seldom
from queueledger.projector.folding import project
from queueledger.store.database import Database
from queueledger.store.disk_space import reuse_space
from queueledger.store.event_blocks import StoredEvent
from queueledger.store.events import Cut
from queueledger.store.finished_records import pack_behind
from queueledger.store.partition_tables import PartitionTables
from queueledger.supervision import together

_TASK_BYTES = 32 * 2**20
_TASK_RECORDS = 20_000
_MOST_WORKERS = 8

_decode = msgspec.msgpack.Decoder(list[Entry]).decode


class _SpooledPage(NamedTuple):
    path: Path
    first: int
    last: int
    size: int


class _Workers(NamedTuple):
    pool: ProcessPoolExecutor
    size: int


class Spool:
    def __init__(self, folder: Path, workers: _Workers, url: str, start: Cut) -> None:
        self.reached = dict(start)
        self._skipped = sum(start.values())
        self._pages: dict[int, deque[_SpooledPage]] = {at: deque() for at in self.reached}
        self._folder, self._workers, self._url = folder, workers, url

    @classmethod
    @contextmanager
    def open(
        cls, database: Database, start: Cut, scratch: Path | None, most: int | None
    ) -> Iterator[Self]:
        count = min(len(start), most or min(os.cpu_count() or 1, _MOST_WORKERS))
        with (
            tempfile.TemporaryDirectory(prefix="queueledger-spool-", dir=scratch) as folder,
            _workers(count) as workers,
        ):
            yield cls(Path(folder), workers, database.address, start)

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

        await together(*(work() for _ in range(self._workers.size)))

    async def _project_some(self, partition: int, through: int) -> None:
        waiting, pages, size = self._pages[partition], [], 0
        for page in waiting:
            if page.first > through or size > _TASK_BYTES:
                break
            pages.append(page)
            size += page.size
        through = min(through, pages[-1].last)
        task = self._workers.pool.submit(_project, self._url, partition, pages, through)
        await asyncio.wrap_future(task)
        self.reached[partition] = through
        while waiting and waiting[0].last <= through:
            waiting.popleft().path.unlink()


@contextmanager
def _workers(count: int) -> Iterator[_Workers]:
    others = set(multiprocessing.active_children())
    workers = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _serve)
    try:
        # Each starts a process, which inherits the mask and so leaves Ctrl-C to us.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        for _ in range(count):
            workers.submit(int)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield _Workers(workers, count)
    except BrokenProcessPool:
        raise QueueledgerError("a worker was killed; if memory is short, try --workers 1") from None
    finally:
        # After an error or Ctrl-C, their unfinished work is of no use.
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()
        workers.shutdown(cancel_futures=True)


def _serve() -> None:
    """A worker leaves all reporting to its parent, and does not outlive it."""

    def follow() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    logging.disable(logging.WARNING)
    threading.Thread(target=follow, daemon=True).start()
    collect_garbage_seldom()


def _project(url: str, partition: int, pages: Sequence[_SpooledPage], through: int) -> None:
    entries = [entry for page in pages for entry in _decode(page.path.read_bytes())]
    del entries[through - pages[0].first + 1 :]

    async def run() -> None:
        async with Database.open(url) as database:
            async with database.writing() as driver:
                store = PartitionTables(driver, partition)
                await project(store, await store.lock(), entries, most_records=_TASK_RECORDS)
                await pack_behind(driver, partition)
            async with database.session() as driver:
                await reuse_space(driver, "records")

    uvloop.run(run())
