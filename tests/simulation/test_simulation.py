"""The guarantees hold for a few hundred seeds, and the checkers notice when a safeguard is gone."""

import logging
import subprocess
import sys
from collections import defaultdict
from contextlib import asynccontextmanager
from functools import partial
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from queueledger.domain.accounting.events import ObjectEvent
from queueledger.domain.accounting.fold import Fold
from queueledger.projector.folding import Folding, decode_all, project, subjects_of
from queueledger.reconciler.tree import namespace_reconciler
from queueledger.reconciler.tree.grant_records import NamespaceRecord
from queueledger.store.partition_tables import PartitionTables
from tests.simulation import accounting, queues
from tests.simulation.api import Client
from tests.simulation.checker import ViolationError
from tests.simulation.loop import START
from tests.simulation.stores import project_batch
from tests.simulation.world import GPU, stamp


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


@pytest.mark.parametrize(("subject", "seeds"), [("ledger", 250), ("queues", 40)])
def test_the_guarantees_hold(subject, seeds):
    command = [sys.executable, "-m", "tests.simulation", subject, f"--seeds={seeds}"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


class QueueScenario(queues.Run):
    """No random edits or faults. `written` has the objects by action, such as "wrote queues"."""

    def __init__(self):
        self.written = defaultdict(list)
        super().__init__(0, lambda what, obj: self.written[what.split(maxsplit=1)[1]].append(obj))

    def _act(self):
        pass

    _strike = _act


def test_a_leader_whose_watches_are_behind_brings_no_withdrawn_grant_back():
    """A paused leader wakes, and still sees the queue and mirror that its successor has deleted."""
    run = QueueScenario()
    api, spec = run.api, {"parent": "cluster/research", "deserved": {GPU: "4"}}

    def delete_unseen():
        for plural in ("queues", "namespacequeues"):
            api.break_watches("silent", plural)
        queue = api.objects["namespacequeues"]["a", "p"]
        metadata = queue["metadata"] | {"deletionTimestamp": stamp(20)}
        api.store("namespacequeues", {**queue, "metadata": metadata})
        run._leaders[0].pause(2)
        run._lead()

    metadata = {"namespace": "a", "name": "p"}
    run.loop.at(1, api.store, "namespacequeues", {"metadata": metadata, "spec": spec})
    run.loop.at(20, delete_unseen)
    run.loop.at(30, lambda: run._leaders[0].kill())
    run.play()
    is_granted = (bool(each["status"]["grants"]) for each in run.written["wrote queuegrants"])
    assert [granted for granted, _ in groupby(is_granted)] == [True, False]
    trees = (
        each for each in run.written["wrote queuetrees"] if each["metadata"]["name"] == "research"
    )
    has_share = (bool(each["status"].get("shares")) for each in trees)
    assert [held for held, _ in groupby(has_share)] == [False, True, False]
    assert [each["metadata"]["name"] for each in run.written["removed queues"]] == ["nq.a.p"]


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
    assert is_caught(
        partial(accounting.Run, projector=projector, wrap_log=UnfencedLog), 500, "billed"
    )


def test_removing_the_record_of_shares_is_caught(monkeypatch):
    class RecordWithoutShares(NamespaceRecord):
        async def advance(self, grants):
            if grants != self.grants:
                await self.rewrite(grants)

    monkeypatch.setattr(namespace_reconciler, "NamespaceRecord", RecordWithoutShares)
    assert is_caught(queues.Run, 30, "oversubscribed")


def test_removing_compare_and_swap_is_caught(monkeypatch):
    class UnconditionalClient(Client):
        async def open(self, method, path, body=None, **options):
            for part in {"metadata", "preconditions"}.intersection(body or ()):
                kept = {key: value for key, value in body[part].items() if key != "resourceVersion"}
                body = {**body, part: kept}
            return await super().open(method, path, body, **options)

    monkeypatch.setattr(queues, "Client", UnconditionalClient)
    assert is_caught(queues.Run, 400)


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
    assert gaps == played.books.gaps
    holdings = sorted((uid, held.start, held.end) for uid, held in played.books.holdings)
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
