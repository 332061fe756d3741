"""The guarantees hold for a few hundred seeds, and the checkers notice when a safeguard is gone."""

import inspect
import logging
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from queueledger.domain.accounting.fold import Fold
from queueledger.projector import batches
from queueledger.reconciler.tree.grant_records import NamespaceRecord
from queueledger.store.partitions import lock_position
from tests.simulation import accounting, queues
from tests.simulation.checker import ViolationError
from tests.simulation.loop import START
from tests.simulation.stores import Log, Partition


@pytest.fixture(autouse=True)
def quietly():
    logging.disable(logging.WARNING)
    yield
    logging.disable(logging.NOTSET)


@pytest.fixture
def cut_out(monkeypatch):
    """Replace one piece of a production function's source, which must be there."""

    def cut(owner, name, old, new):
        function = getattr(owner, name)
        source = textwrap.dedent(inspect.getsource(function))
        assert source.count(old) == 1
        made = {}
        exec(source.replace(old, new), function.__globals__, made)
        monkeypatch.setattr(owner, name, made[name])

    return cut


def is_caught(subject, seeds, first=0, complaint=""):
    """Whether some seed fails with this complaint. Others may fail in other ways first."""
    for seed in range(first, first + seeds):
        try:
            subject.Run(seed).play()
        except ViolationError as error:
            if complaint in str(error):
                return True
    return False


@pytest.mark.parametrize(("subject", "seeds"), [("ledger", 250), ("queues", 40)])
def test_the_guarantees_hold(subject, seeds):
    command = [sys.executable, "-m", "tests.simulation", subject, f"--seeds={seeds}"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_pod_that_a_restore_brings_back_bound_is_not_charged_for_its_absence():
    assert accounting.Run(456).play()["in a gap"]


def test_nobody_pays_for_the_unseen_end_of_a_namespace_that_changed_hands():
    assert accounting.Run(1363).play()["in a gap"]


def test_a_pause_just_before_a_watch_does_not_hide_its_backlog():
    assert accounting.Run(8217).play()["in a gap"]


@pytest.mark.parametrize("seed", [95, 108])
def test_a_leader_whose_watches_are_behind_brings_no_withdrawn_grant_back(seed):
    assert queues.Run(seed).play()["mirror writes"]


def test_a_seed_gives_the_same_log_again():
    first, second = accounting.Run(13), accounting.Run(13)
    assert first.play() == second.play()
    assert first.faults
    assert first.log.entries == second.log.entries


def test_removing_deduplication_is_caught(cut_out):
    cut_out(
        Fold, "_observe", "(seen.listing, version) <= (record.listing, record.version)", "False"
    )
    assert is_caught(accounting, 100, complaint="billed")


@pytest.mark.parametrize("survives", [["position", "events"], ["events"]], ids=["early", "late"])
def test_removing_the_offset_transaction_is_caught(monkeypatch, survives):
    """An offset that commits before its effects loses them, and one that commits after repeats."""

    def roll_back(self, before):
        vars(self).update({name: rows for name, rows in before.items() if name not in survives})

    monkeypatch.setattr(Partition, "roll_back", roll_back)
    assert is_caught(accounting, 20)


def test_removing_the_offset_check_is_caught(cut_out):
    cut_out(batches, "project", "entry.offset >= position.next_offset", "True")
    assert is_caught(accounting, 5, complaint="not the log")


@pytest.mark.parametrize("epochs_too", [False, True])
def test_removing_the_leader_fence_is_caught(monkeypatch, cut_out, epochs_too):
    """The fold's epochs cannot be caught alone: behind the log's fence they have nothing to do."""
    monkeypatch.setattr(Log, "is_fenced", lambda *_: False)
    if epochs_too:
        cut_out(Fold, "_is_deposed", "return epoch < mark.epoch", "return False")
    assert is_caught(accounting, 500, first=55, complaint="billed")


def test_removing_the_record_of_shares_is_caught(cut_out):
    cut_out(NamespaceRecord, "advance", "in shares_of(grants).items()", "in ()")
    assert is_caught(queues, 30, complaint="oversubscribed")


def test_removing_compare_and_swap_is_caught(monkeypatch):
    monkeypatch.setattr(queues.WritableApi, "conflicts", lambda *_: False)
    assert is_caught(queues, 60)


@pytest.fixture(params=[13, 26, 78])
def played(request):
    run = accounting.Run(request.param)
    run.play()
    return run


async def test_the_real_database_agrees_with_its_stand_in(played, ledger):
    for number, entries in enumerate(played.log.entries):
        for start in range(0, len(entries), 20):
            async with ledger.database.writing() as driver:
                position = await lock_position(driver, number)
                await batches.project(driver, number, position, entries[start : start + 20])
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
