"""A new release lists every kind again. That must cost no change that the API server still has."""

from dataclasses import replace

import pytest

from queueledger.domain.accounting.events import ObjectEvent, read_event
from tests.simulation.accounting import Scenario


def upgraded_at_30(*, bookmarks=True, **options):
    run = Scenario(**options)
    run.api.bookmarks, run.api.pace, run.api.page_size = bookmarks, 0, 2
    run.earliest_check = 100
    run.at(20, run.kill_collector)
    run.at(30, run.upgrade_collector)
    return run


def running_pod(run, name):
    return run.world.create("pods", "a", name, gpus=1, node="node-1", phase="Running")


def finish(run, pod):
    """The pod says when it ended, but only an observer who sees its last state learns that."""
    run.world.write(replace(pod, phase="Succeeded", finished=int(run.loop.now)), remove=True)


def seconds_billed(run, pod):
    return [second for start, end, _ in run.billed(pod) for second in range(start, end)]


def short_pods(run, seconds):
    """One pod for each of these seconds. Returns the check that each was billed for just that."""
    pods = {}

    def start(second):
        pods[second] = running_pod(run, f"short-{second}")
        run.at(second + 1.1, finish, run, pods[second])

    def require_exact():
        billed = {second: seconds_billed(run, pods[second]) for second in seconds}
        assert billed == {second: [second] for second in seconds}

    for second in seconds:
        run.at(second + 0.2, start, second)
    return require_exact


def at_the_list(run, action, *, page=1):
    """Call `action` as the new release's request for this page of pods arrives."""
    answer, pages = run.api._page, []

    def intercept(plural, wanted, params):
        if run.release and plural == "pods" and params["limit"] != "1":
            pages.append(params)
            if len(pages) == page:
                action()
        return answer(plural, wanted, params)

    run.api._page = intercept


@pytest.mark.parametrize("bookmarks", [True, False])
def test_a_pod_that_ends_between_the_watch_and_the_list_is_billed_to_its_end(bookmarks):
    run = upgraded_at_30(bookmarks=bookmarks)
    pod = running_pod(run, "pod")
    at_the_list(run, lambda: finish(run, pod))
    run.play()
    [removed] = run.world.lives[pod.uid].removals
    assert seconds_billed(run, pod) == [*range(int(removed))]


def test_pods_that_come_and_go_while_the_list_is_on_its_way_are_billed():
    run = upgraded_at_30()
    require_exact = short_pods(run, range(18, 60))
    run.at(29, run.api.delays.update, {"pods": 2})
    run.at(55, run.api.delays.clear)
    run.play()
    require_exact()


@pytest.mark.parametrize("fault", ["crash", "outage"])
def test_a_list_that_is_interrupted_loses_no_pod(fault):
    def interrupt():
        if fault == "crash":
            run.at(run.loop.now + 0.05, run.kill_collector)
            run.at(run.loop.now + 6, run.start_collector)
            run.api.delays["pods"] = 0.1  # So that the first page is written, and no other.
            run.at(run.loop.now + 1, run.api.delays.clear)
        else:
            run.api_outage(6)

    run = upgraded_at_30()
    lasting = [running_pod(run, f"lasting-{number}") for number in range(7)]
    require_exact = short_pods(run, range(18, 50))
    at_the_list(run, interrupt, page=2)
    run.play()
    require_exact()
    assert {seconds_billed(run, pod)[0] for pod in lasting} == {0}


def test_what_an_interrupted_list_has_recorded_is_in_a_gap():
    run = upgraded_at_30()
    run.relisted = {"Pod"}  # As for other schedulers' pods. Another kind's gap would cover it.
    for number in range(5):
        running_pod(run, f"pod-{number}")
    at_the_list(run, lambda: run.api_outage(6), page=2)
    run.play()
    events = [read_event(e.payload) for each in run.log.entries for e in each]
    late = {e.data.since for e in events if type(e) is ObjectEvent and e.data.fact.kind == "Pod"}
    assert len(late := late - {None, 0}) == 2
    assert all(any(start <= since < end for start, end in run.books.gaps) for since in late)


def test_a_quiet_kind_whose_version_etcd_has_compacted_is_listed_without_a_loss():
    run = upgraded_at_30(bookmarks=False)
    pod = running_pod(run, "pod")
    run.at(25, run.api.compact_etcd)
    at_the_list(run, lambda: finish(run, pod))
    run.play()
    [removed] = run.world.lives[pod.uid].removals
    assert seconds_billed(run, pod) == [*range(int(removed))]


def test_a_kind_is_listed_even_if_etcd_keeps_no_version_that_the_watch_reached():
    run = upgraded_at_30()
    pod = running_pod(run, "pod")
    at_the_list(run, lambda: (finish(run, pod), run.api.compact_etcd()))
    run.play()
    assert 15 <= seconds_billed(run, pod)[-1] < run.world.lives[pod.uid].removals[0]


def test_a_pod_that_ends_while_the_watch_stalls_before_the_list_is_billed_to_its_end():
    run = upgraded_at_30(bookmarks=False)
    pod = running_pod(run, "pod")
    run.at(25.2, finish, run, pod)
    run.at(29, run.api.stalled.add, "pods")
    run.at(50, run.api.stalled.clear)
    run.play()
    assert seconds_billed(run, pod) == [*range(25)]
