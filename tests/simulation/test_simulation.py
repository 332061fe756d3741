"""The guarantees hold for a few hundred seeds, and the checkers notice when a safeguard is gone."""

import logging
import subprocess
import sys
from collections import defaultdict
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from queueledger.collector.restore_detector import RestoreDetector
from queueledger.domain.accounting.events import ObjectEvent
from queueledger.domain.accounting.fold import Fold
from queueledger.projector.folding import Folding, decode_all, project, subjects_of
from queueledger.store.partition_tables import PartitionTables
from tests.simulation import accounting, queues
from tests.simulation.checker import ViolationError
from tests.simulation.loop import START
from tests.simulation.stores import project_batch


@pytest.fixture(autouse=True)
def quietly():
    logging.disable(logging.WARNING)
    yield
    logging.disable(logging.NOTSET)


def is_caught(make_run, seeds, complaint=""):
    """Whether some seed fails with this complaint. Others may fail in other ways first."""
    for seed in range(seeds):
        try:
            make_run(seed).play()
        except ViolationError as error:
            if complaint in str(error):
                return True
    return False


def with_projector(projector):
    return partial(accounting.Run, projector=projector)


@pytest.mark.parametrize(
    ("subject", "first", "seeds"),
    [
        ("ledger", 0, 100),
        ("queues", 0, 40),
        pytest.param("ledger", 100, 150, marks=pytest.mark.slow),
    ],
)
def test_the_guarantees_hold(subject, first, seeds):
    command = [sys.executable, "-m", "tests.simulation", subject]
    command += [f"--first={first}", f"--seeds={seeds}"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_seed_gives_the_same_log_again():
    first, second = accounting.Run(13), accounting.Run(13)
    assert first.play() == second.play()
    assert first.faults
    assert first.log.entries == second.log.entries


class FoldWithoutDeduplication(Fold):
    def apply(self, event):
        if type(event) is ObjectEvent and (old := self.records.get((event.source, event.data.uid))):
            old.listing = old.version = -1
        return super().apply(event)


class FoldWithoutEpochs(Fold):
    def apply(self, event):
        return super().apply(msgspec.structs.replace(event, epoch=""))


def test_removing_deduplication_is_caught():
    projector = partial(project_batch, fold_type=FoldWithoutDeduplication)
    assert is_caught(with_projector(projector), 100, "billed")


def test_committing_the_offset_before_its_effects_is_caught():
    async def projector(partition, entries):
        position = partition.position
        entries = [entry for entry in entries if entry.offset >= position.next_offset]
        decoded = decode_all(entries)
        with partition.transaction():
            await partition.append_events(position, entries, subjects_of(decoded))
        with partition.transaction():
            folding = Folding(partition, position.sequence)
            await folding.add(decoded)
            await folding.save()

    assert is_caught(with_projector(projector), 20, "billed")


def test_committing_the_offset_after_its_effects_is_caught():
    """As with offsets kept in Kafka: a crash between the two commits repeats a batch."""
    committed = defaultdict(int)

    async def projector(partition, entries):
        position = partition.position._replace(next_offset=committed[partition])
        with partition.transaction():
            await project(partition, position, entries)
        with partition.transaction():
            await partition.announce(())  # Any write is a point at which it may crash.
            committed[partition] = partition.position.next_offset

    assert is_caught(with_projector(projector), 100, "not the log")


def test_removing_the_offset_check_is_caught():
    async def projector(partition, entries):
        with partition.transaction():
            await project(partition, partition.position._replace(next_offset=0), entries)

    assert is_caught(with_projector(projector), 5, "not the log")


class UnfencedLog:
    """A collector that writes through this begins a new term for each write, so none stops it."""

    def __init__(self, log):
        self.partitions, self._log = log.partitions, log

    @asynccontextmanager
    async def term(self, cluster):
        async def publish(messages, checkpoint):
            async with self._log.term(cluster) as newest:
                await newest.publish(messages, checkpoint)

        async with self._log.term(cluster) as first:
            yield SimpleNamespace(checkpoint=first.checkpoint, publish=publish)


@pytest.mark.parametrize("fold_type", [Fold, FoldWithoutEpochs])
def test_removing_the_leader_fence_is_caught(fold_type):
    """The fold's epochs cannot be caught alone: behind the log's fence they have nothing to do."""
    projector = partial(project_batch, fold_type=fold_type)
    # The restore detector would stop a deposed leader too, though only after a while.
    run = partial(accounting.Run, wrap_log=UnfencedLog, detector=lambda *_: None)
    faults = [accounting.Run.depose, accounting.Run.lose_history]
    assert is_caught(partial(run, projector=projector, faults=faults), 500, "billed")


class BlindDetector(RestoreDetector):
    """It takes the Lease for its own, whatever has happened to it."""

    async def verify(self):
        await self.read()


def test_removing_the_restore_detector_is_caught():
    run = partial(accounting.Run, detector=BlindDetector, faults=[accounting.Run.restore_etcd])
    assert is_caught(run, 100, "billed")


class ApiWithoutShares(queues.WritableApi):
    def store(self, plural, obj, **options):
        if plural == "queuetrees":
            obj = {**obj, "status": {k: v for k, v in obj["status"].items() if k != "shares"}}
        return super().store(plural, obj, **options)


def test_removing_the_record_of_shares_is_caught():
    assert is_caught(partial(queues.Run, api=ApiWithoutShares), 30, "oversubscribed")


class ApiWithoutCompareAndSwap(queues.WritableApi):
    def conflicts(self, metadata, asked):
        return asked.get("uid", metadata["uid"]) != metadata["uid"]


@pytest.mark.slow
def test_removing_compare_and_swap_is_caught():
    assert is_caught(partial(queues.Run, api=ApiWithoutCompareAndSwap), 400)


@pytest.fixture(params=[13, 26, 78])
def played(request):
    run = accounting.Run(request.param)
    run.play()
    return run


async def test_the_real_database_agrees_with_its_stand_in(played, ledger):
    for number, entries in enumerate(played.log.entries):
        for start in range(0, len(entries), 20):
            async with ledger.database.writing() as driver:
                store = PartitionTables(driver, number)
                await project(store, await store.lock(), entries[start : start + 20])
    records = {row[-1] for each in played.partitions for row in each.records.values()}
    assert {record for (record,) in await ledger.query("SELECT record FROM records")} == records
    gaps = await ledger.query("SELECT DISTINCT start_at, end_at FROM gaps ORDER BY 1, 2")
    assert gaps == sorted({*played.books.gaps, *played.books.capacity_gaps})
    everything = (*played.books.holdings, *played.books.capacity)
    holdings = sorted((uid, held.start, held.end) for uid, held in everything)
    assert sorted(await ledger.query("SELECT holder, start_at, end_at FROM holdings")) == holdings
    end = played.books.through
    for basis in ("allocated", "reserved", "guaranteed"):
        expected = sum(
            sum(held.resources.values()) * max(min(held.end, end) - held.start, 0)
            for _, held in played.books.holdings
            if held.account.basis == basis
        )
        usage = await ledger.measure([START - 60, end], basis=basis)
        assert sum(total for each in usage.values() for [total] in each.values()) == expected
