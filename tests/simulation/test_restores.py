"""Rare histories that long runs of the simulation found. Each is also held to the checker."""

from dataclasses import replace

import pytest

from queueledger.domain.accounting.events import ObjectEvent, read_event
from queueledger.domain.quantities import NANO
from tests.simulation.accounting import Scenario
from tests.simulation.loop import START
from tests.simulation.world import DEVICE


@pytest.fixture
def run():
    return Scenario()


def restore_at(run, second, *, away=3, hidden=False):
    run.at(second, run.api_outage, away)
    run.at(second, lambda: run.world.restore(bump=False, hidden=hidden))


def running_pod(run):
    return run.world.create("pods", "a", "pod", gpus=1, node="node-1", phase="Running")


def test_a_restore_that_unbinds_a_terminating_pod_ends_it_before_its_deadline(run):
    world = run.world
    pod = world.create("pods", "a", "pod", gpus=1)
    bound = replace(pod, node="node-1", scheduled=20, phase="Running")
    run.at(15, world.back_up)
    run.at(20.2, world.write, bound)
    run.at(25.2, world.terminate, bound, 30)
    restore_at(run, 50.2, away=6)
    run.play()
    [(start, end, _)] = run.billed(pod)
    assert start == 20
    assert 40 <= end <= 50


@pytest.mark.parametrize(
    ("away", "finishes"), [("crash", False), ("pause", False), ("crash", True)]
)
def test_a_pod_that_a_restore_brings_back_after_its_deadline_is_not_charged_until_then(
    run, away, finishes
):
    """It was removed early, unseen. A paused collector lists just what it saw last."""
    world, pod = run.world, running_pod(run)
    run.at(10.2, world.terminate, pod, 30)
    run.at(12, world.back_up)
    run.at(19, run.api.break_watches, "silent")
    run.at(19, getattr(run, away), 30)
    run.at(19, run.api_outage, 10)
    run.at(32.2, run.api.break_watches, "silent")
    run.at(32.3, lambda: world.write(world.things[pod.uid], remove=True))
    restore_at(run, 41.2)
    if finishes:
        ending = {"phase": "Succeeded", "finished": 46}
        run.at(46.2, lambda: world.write(replace(world.things[pod.uid], **ending)))
    run.play()
    [(start, end, _)] = run.billed(pod)
    assert start == 0
    assert 10 <= end <= 19


@pytest.mark.parametrize(("first", "second"), [(30, 30), (60, 20), (10**10, 30)])
def test_a_pod_that_is_deleted_again_after_a_restore_gets_the_new_deadline(run, first, second):
    world, pod = run.world, running_pod(run)
    run.at(10, world.back_up)
    run.at(30.2, world.terminate, pod, first)
    run.at(39, run.kill_collector)
    restore_at(run, 40.2)
    run.at(45.2, world.terminate, pod, second)
    run.at(50, run.start_collector)
    run.play()
    assert run.billed(pod)[-1][1] == 45 + second


@pytest.mark.parametrize("last_page", [b'"first"', b'"second"'])
def test_a_gap_covers_the_part_of_a_list_that_a_leader_with_a_faster_clock_wrote(run, last_page):
    def create_unseen():
        for name in ("first", "second", "third"):
            run.world.create("podgroups", "a", name, gpus=3, owner="q1", phase="Inqueue")
        run.api.compact()
        run.api.page_size, run.api.delays["podgroups"] = 1, 1

    def replace_after_a_page():
        if any(last_page in entry.payload for each in run.log.entries for entry in each):
            run.kill_collector()
            run.api.delays.clear()
            run.start_collector(-3)
        else:
            run.at(run.loop.now + 0.05, replace_after_a_page)

    run.skew = 3
    run.at(20, run.kill_collector)
    run.at(25.2, create_unseen)
    run.at(40, run.start_collector, 3)
    run.at(40, replace_after_a_page)
    run.play()
    assert max(held.start for _, held in run.books.holdings) <= max(b for _, b in run.books.gaps)


def test_lost_history_is_a_gap_even_if_the_next_leader_s_clock_is_behind(run):
    world = run.world
    group = world.create("podgroups", "a", "job", gpus=3, owner="q1", phase="Inqueue")

    def replace_the_leader():
        run.kill_collector()
        world.write(replace(group, owner="q2"))
        run.api.compact()
        run.start_collector(skew=-3)

    run.skew = 3
    run.at(1, run.kill_collector)
    run.at(1, run.start_collector, 3)
    run.at(20.9, replace_the_leader)
    run.play()
    assert any(start <= START + 20 < end for start, end in run.books.gaps)


@pytest.mark.parametrize("away", [None, "crash", "pause"])
def test_a_restore_is_noticed_although_versions_have_passed_their_earlier_values(run, away):
    run.at(10, run.world.back_up)
    run.at(20.2, running_pod, run)
    if away:
        run.at(31, getattr(run, away), 20)
    restore_at(run, 40.2, hidden=True)
    run.play()
    [(_, held)] = run.books.holdings
    assert START + 20 == held.start < held.end <= START + 40


def test_a_deposed_leader_that_wakes_after_a_restore_does_not_hide_it(run):
    """The restore brings back the Lease as that leader left it, so its renewal succeeds."""
    run.at(11, run.pause_collector, 30)
    run.at(16, run.world.back_up)
    run.at(17, run.start_collector)
    run.at(20.2, running_pod, run)
    run.at(31, run.kill_collector)
    restore_at(run, 35.2, hidden=True)
    run.at(60, run.start_collector)
    run.play()
    [(_, held)] = run.books.holdings
    assert held.end <= START + 35


def test_a_lost_answer_to_the_detector_does_not_stop_the_collector(run):
    def write_unanswered():
        [lease] = run.api.objects["leases"].values()
        run.api.put("leases", lease)

    run.at(22, write_unanswered)
    run.play()
    assert run.log.terms == 1


def test_a_list_corrects_the_ledger_after_a_replay_that_was_cut_short(run):
    """The next leader reads the move to q2 again, but not the one to q3, which is then undone."""
    world, api = run.world, run.api
    group = world.create("podgroups", "a", "job", gpus=3, owner="q1", phase="Inqueue")

    def lose_the_rest():
        api.break_watches("reset")
        world.write(replace(group, owner="q2"))
        api.compact()

    api.pace = 2
    run.at(21.2, world.write, replace(group, owner="q2"))
    run.at(21.4, world.write, replace(group, owner="q3"))
    run.at(22, run.kill_collector)
    run.at(40, run.start_collector)
    run.at(41, lose_the_rest)
    run.play()
    assert max((held.start, held.account.queue) for _, held in run.books.holdings)[1] == "q2"


@pytest.mark.parametrize("bound", [20, 34])
def test_a_pod_that_is_bound_again_after_a_restore_pays_for_each_binding_s_devices(run, bound):
    world = run.world
    pod = world.create("pods", "a", "pod", gpus=1, claim="shared")
    world.create("resourceclaims", "a", "shared")
    run.at(10, world.back_up)
    run.at(bound + 0.2, world.bind, pod, "node-1", 1)
    run.at(35.1, world.write, replace(pod, node="node-1", scheduled=bound, phase="Running"))
    run.at(35.5, run.kill_collector)
    restore_at(run, 40.2)
    run.at(50.2, world.bind, pod, "node-1", 2)
    run.at(55, run.start_collector)
    run.play()
    first, second = sorted((held for _, held in run.books.holdings), key=lambda held: held.start)
    assert (first.start - START, first.resources[DEVICE]) == (bound, NANO)
    assert first.end - START <= 35
    assert second.start - START >= 50
    assert second.resources[DEVICE] == 2 * NANO


def test_a_binding_whose_claim_was_lost_does_not_pay_for_the_next_one(run):
    """The claims' watch is silent, so only the pod's first binding is seen before the restore."""
    world = run.world
    pod = world.create("pods", "a", "pod", gpus=1, claim="shared")
    run.at(10, world.back_up)
    run.at(19, run.api.break_watches, "silent", "resourceclaims")
    run.at(20.2, world.bind, pod, "node-1", 1)
    run.at(25.1, world.write, replace(pod, node="node-1", scheduled=20, phase="Running"))
    run.at(26, run.kill_collector)
    restore_at(run, 40.2)
    run.at(45, run.start_collector)
    run.at(60.2, world.bind, pod, "node-1", 2)
    run.play()
    first, second = sorted((held for _, held in run.books.holdings), key=lambda held: held.start)
    assert (first.start - START, DEVICE in first.resources) == (20, False)
    assert (second.start - START, second.resources[DEVICE]) == (60, 2 * NANO)


def test_a_pod_that_is_first_seen_after_a_restore_is_not_charged_for_its_absence(run):
    """It came and went in an earlier gap, and so was on no list before the restore."""
    world, pods = run.world, []
    run.at(11, run.kill_collector)
    run.at(20.2, lambda: pods.append(running_pod(run)))
    run.at(22, world.back_up)
    run.at(25.2, lambda: world.write(pods[0], remove=True))
    run.at(26, run.api.compact)
    run.at(30, run.start_collector)
    restore_at(run, 60.2)
    run.play()
    [(start, _, _)] = run.billed(pods[0])
    assert start >= 60


def test_a_pod_that_a_restore_brings_back_unseen_leaves_the_log_of_one_that_never_ended():
    """The proof in docs/reference/guarantees.md: no ledger can tell these two apart."""

    def observations(*, is_restored):
        run = Scenario()
        world, pods = run.world, []
        run.at(11, run.kill_collector)
        run.at(20.2, lambda: pods.append(running_pod(run)))
        if is_restored:
            run.at(22, world.back_up)
            run.at(25.2, lambda: world.write(pods[0], remove=True))
            run.at(40, lambda: world.restore(bump=False))
        run.at(41, run.api.compact)
        run.at(45, run.start_collector)
        run.play()
        events = (read_event(entry.payload) for each in run.log.entries for entry in each)
        return [(e.data.uid, e.data.fact, e.data.since) for e in events if type(e) is ObjectEvent]

    assert observations(is_restored=True) == observations(is_restored=False)


def test_a_restore_is_noticed_although_the_witness_answered_from_before_it(run):
    """The answer is slow, so the watch that follows opens on the restored etcd."""
    world = run.world
    pod = world.create("pods", "a", "pod", gpus=1)
    run.at(5, world.back_up)
    run.at(12.2, lambda: world.write(pod, remove=True))
    run.at(29, run.api.delays.__setitem__, "leases", 12)
    run.at(30, run.api_outage, 0.5)
    restore_at(run, 36.2, hidden=True)
    run.at(37, run.api.delays.clear)
    run.at(40.2, world.write, replace(pod, node="node-1", scheduled=40, phase="Running"))
    run.play()
    assert run.billed(pod)
