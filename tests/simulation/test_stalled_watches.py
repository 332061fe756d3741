"""An overloaded API server ends watches on time without sending the changes that wait."""

from dataclasses import replace

import pytest

from queueledger.collector.unverified_watches import MAX_STALL_SECONDS, UnverifiedWatch, with_watch
from tests.simulation.accounting import Scenario
from tests.simulation.loop import START


def stalled_from_10_to_40(bookmarks):
    """`play` fails if anything is overcharged, or undercharged outside a gap."""
    run = Scenario()
    run.api.bookmarks, run.api.pace = bookmarks, 0
    run.earliest_check = 60  # The ledger is put right only once the stall is over.
    run.at(10, run.api.stalled.add, "pods")
    run.at(40, run.api.stalled.clear)
    return run


def running_pod(run, name="pod"):
    return run.world.create("pods", "a", name, gpus=1, node="node-1", phase="Running")


def is_in_a_gap(run, second):
    return any(start <= START + second < end for start, end in run.books.gaps)


@pytest.mark.parametrize("bookmarks", [True, False])
@pytest.mark.parametrize("loses_history", [True, False])
@pytest.mark.parametrize("crashes", [True, False])
def test_a_pod_deleted_in_a_stall_is_not_charged_until_its_end(bookmarks, loses_history, crashes):
    run = stalled_from_10_to_40(bookmarks)
    pod = running_pod(run)
    run.at(18.2, lambda: run.world.write(pod, remove=True))
    if crashes:
        run.at(35, run.crash, 2)
    if loses_history:
        run.at(39, run.api.compact)
    run.play()
    # Without a bookmark, nothing shows that the watches before the stall were sound.
    earliest = 0 if loses_history and not bookmarks else 8
    assert earliest <= max((end for _, end, _ in run.billed(pod)), default=0) <= 18
    assert is_in_a_gap(run, 18)


@pytest.mark.parametrize("loses_history", [True, False])
def test_a_pod_that_shrinks_in_a_stall_is_in_a_gap_from_then(loses_history):
    run = stalled_from_10_to_40(bookmarks=False)
    pod = run.world.create("pods", "a", "pod", gpus=4, node="node-1", phase="Running")
    run.at(18.2, run.world.write, replace(pod, gpus=1))
    if loses_history:
        run.at(39, run.api.compact)
    run.play()
    assert is_in_a_gap(run, 18)


def test_quiet_watches_without_bookmarks_cause_no_gap():
    run = Scenario()
    run.api.bookmarks = False
    pod = running_pod(run)
    run.at(90.2, lambda: run.world.write(pod, remove=True))
    run.play()
    assert [end for _, end, _ in run.billed(pod)] == [90]
    assert not run.books.gaps


def test_a_list_that_finds_no_change_does_not_doubt_the_quiet_time_before_it():
    run = Scenario()
    run.api.bookmarks = False
    running_pod(run)
    run.at(80, run.api_restart, 3)
    run.play()
    assert min(start for start, _ in run.books.gaps) >= START + 70


def test_a_quiet_day_takes_little_room_and_only_its_end_is_in_doubt():
    watches = ()
    for second in range(0, 86400, 5):
        watches = with_watch(watches, UnverifiedWatch(100, 101 + second, second))
    assert len(watches) == 8
    assert watches[0].through == 86395 - MAX_STALL_SECONDS
