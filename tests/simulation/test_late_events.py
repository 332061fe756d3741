"""Ways in which events that are late, lost or undone could give a wrong bill."""

import asyncio
import random
from contextlib import aclosing
from dataclasses import replace
from functools import partial

import pytest

from queueledger.collector import outbox
from queueledger.domain.accounting.events import Entry
from queueledger.domain.accounting.records import decode_record
from queueledger.domain.instants import FOREVER
from queueledger.domain.quantities import NANO
from queueledger.kube import list_watch
from queueledger.kube.client import ApiError
from queueledger.kube.list_watch import (
    CaughtUp,
    Changes,
    ListBegan,
    ListEnded,
    WatchSource,
    decode_object,
    follow,
)
from queueledger.kube.resources import PODS
from tests.simulation.accounting import Scenario
from tests.simulation.api import Api, Client
from tests.simulation.loop import START, Clock, Loop
from tests.simulation.stores import Partition
from tests.simulation.world import MISSING_QUEUE
from tests.support.objects import GPU
from tests.support.story import Story


@pytest.fixture
def story():
    story = Story()
    story.namespace(100, "ns", "vision")
    story.group(100, "ns", "job", "dear")
    return story


def billed(story, basis="allocated", by=None):
    """Each holding's start, end, and its GPUs or the named part of its account."""
    partition = Partition()
    for offset, message in enumerate(story.messages):
        partition.deliver([Entry(offset, 0, message.payload)])
    return sorted(
        (held.start, held.end, getattr(held.account, by) if by else held.resources[GPU] // NANO)
        for held in partition.holdings.values()
        if held.account.basis == basis
    )


def test_shortening_a_huge_grace_period_erases_nothing(story):
    story.pod(100, "ns", "pod")
    story.pod(200, "ns", "pod", deletion_at=0, grace_seconds=10**10)
    story.pod(9000, "ns", "pod", deletion_at=200, grace_seconds=0, removed=True)
    assert billed(story) == [(100, 9000, 1)]


def test_a_pod_created_with_its_node_keeps_its_start_when_the_kubelet_stamps_it(story):
    story.pod(100, "ns", "pod", phase="Pending")
    story.pod(160, "ns", "pod", scheduled_at=160)
    assert billed(story) == [(100, FOREVER, 1)]


def test_a_pod_that_failed_in_a_gap_is_not_charged_until_its_deletion(story):
    story.pod(100, "ns", "pod")
    story.pod(900, "ns", "pod", phase="Failed", deletion_at=830, grace_seconds=30, since=200)
    assert billed(story) == [(100, 200, 1)]


def test_nobody_pays_while_it_is_unknown_whose_a_namespace_was(story):
    story.pod(100, "ns", "pod")
    story.namespace(900, "ns", "speech", since=200)
    assert billed(story, by="tenant") == [(100, 200, "vision"), (900, FOREVER, "speech")]


def test_a_change_in_the_second_of_the_first_observation_leaves_the_past(story):
    story.namespace(900, "old", "vision", created=100)
    story.group(900, "old", "job", "dear", created=100)
    story.pod(900, "old", "pod", group="job", created=100, scheduled_at=100)
    story.namespace(900, "old", "speech", created=100)
    story.group(900, "old", "job", "cheap", created=100)
    assert billed(story, by="tenant") == [(100, 900, "vision"), (900, FOREVER, "speech")]
    assert billed(story, by="queue") == [(100, 900, "dear"), (900, FOREVER, "cheap")]


def test_no_queue_is_charged_while_it_is_unknown_which_one_a_job_was_in(story):
    story.group(100, "ns", "job", "dear", gpus=1)
    story.pod(100, "ns", "pod", group="job")
    story.group(900, "ns", "job", "cheap", gpus=1, since=200)
    for basis in ("allocated", "reserved"):
        assert billed(story, basis, "queue") == [(100, 200, "dear"), (900, FOREVER, "cheap")]


def test_the_least_of_several_changes_in_one_gap_is_charged(story):
    story.pod(100, "ns", "pod", 4)
    for at, gpus in ((900, 3), (901, 1), (902, 2)):
        story.pod(at, "ns", "pod", gpus, since=200)
    assert billed(story) == [(100, 200, 4), (200, 902, 1), (902, FOREVER, 2)]


def test_a_pod_that_was_bound_and_grew_in_one_gap_is_charged_its_old_size(story):
    story.pod(100, "ns", "pod", 1, node="", phase="Pending")
    story.pod(900, "ns", "pod", 4, scheduled_at=300, since=200)
    assert billed(story) == [(300, 900, 1), (900, FOREVER, 4)]


def test_a_lost_checkpoint_takes_nothing_from_before_the_last_heartbeat(story):
    story.pod(100, "ns", "pod")
    story.heartbeat(800)
    story.pod(900, "ns", "pod", phase="Failed", since=0)
    assert billed(story) == [(100, 800, 1)]


@pytest.mark.parametrize(
    "ending",
    [
        {"removed": True},
        {"phase": "Succeeded", "finished_at": 200},
        {"deletion_at": 200, "grace_seconds": 0},
    ],
)
def test_a_pod_that_an_etcd_restore_brings_back_is_charged_again(story, ending):
    story.pod(100, "ns", "pod")
    story.pod(200, "ns", "pod", **ending)
    story.pod(900, "ns", "pod", since=800)
    assert billed(story) == [(100, 200, 1), (900, FOREVER, 1)]


def test_a_pod_that_an_etcd_restore_unbinds_is_no_longer_charged(story):
    story.pod(100, "ns", "pod")
    story.pod(900, "ns", "pod", node="", phase="Pending", since=800)
    assert billed(story) == [(100, 800, 1)]


@pytest.fixture
def api(monkeypatch):
    monkeypatch.setattr(list_watch, "time", Clock)
    return Api(Loop(), random.Random(0))


def events_until(api, kind, version, selector=""):
    async def read():
        events = []
        source = WatchSource(PODS, decode_object, field_selector=selector)
        async with aclosing(follow(Client(api), source, seconds=5, version=version)) as stream:
            async with asyncio.timeout(600):
                while not (events and isinstance(events[-1], kind)):
                    events.append(await anext(stream))
        return events

    return api.loop.play(read())


def test_a_watch_that_times_out_within_a_backlog_is_no_evidence(api):
    for number in range(30):
        api.put("pods", {"metadata": {"name": str(number)}})
    api.loop.now, api.pace = 100, 1
    events = events_until(api, CaughtUp, "100")
    assert sum(len(each.items) for each in events if isinstance(each, Changes)) == 30


def test_a_pause_just_before_a_watch_does_not_hide_its_backlog(api):
    """The reader learns the newest version at 3 s, but acts on it only 30 s later."""
    api.pace = 1
    api.loop.at(2, api.delays.update, {"pods": 29})
    api.loop.at(4, api.delays.clear)
    for number in range(30):
        api.loop.at(5, api.put, "pods", {"metadata": {"name": str(number)}})

    async def changes_before_it_claims_to_have_all():
        count = 0
        async with aclosing(
            follow(Client(api), WatchSource(PODS, decode_object), seconds=5)
        ) as stream:
            async for event in stream:
                if isinstance(event, ListEnded):
                    await asyncio.sleep(3)
                elif isinstance(event, Changes):
                    count += len(event.items)
                elif isinstance(event, CaughtUp) and event.at > START + 5:
                    break
        return count

    assert api.loop.play(changes_before_it_claims_to_have_all()) == 30


def test_a_first_watch_that_reaches_the_newest_version_is_evidence_at_once(api):
    for number in range(3):
        api.put("pods", {"metadata": {"name": str(number)}})
    api.loop.now = 100
    events = events_until(api, CaughtUp, "100")
    assert sum(len(each.items) for each in events if isinstance(each, Changes)) == 3
    assert events[-1].at // 1 == START + 100
    assert api.loop.now < 102


def test_a_rewind_is_noticed_even_if_no_request_failed(api):
    def restore():
        api.break_watches("early")
        api.version = 150

    api.version = 200
    api.loop.at(7, restore)
    assert events_until(api, ListBegan, "200")[-1] == ListBegan()


def test_a_watch_of_one_name_resumes_without_the_right_to_list_the_others(api, monkeypatch):
    def page(plural, wanted, params):
        if params.get("fieldSelector") != "metadata.name=one":
            raise ApiError(403, "forbidden")
        return Api._page(api, plural, wanted, params)

    monkeypatch.setattr(api, "_page", page)
    assert events_until(api, CaughtUp, "100", "metadata.name=one")[-1].at // 1 == START + 3 + 5


def test_a_crd_that_appears_while_the_collector_is_away_leaves_a_gap():
    run = Scenario()
    run.loop.at(5, run.world.drop_crd, "podgroups")
    run.loop.at(30, run.crash, 60)
    run.loop.at(45, run.world.add_crd, "podgroups")
    run.play()
    gaps = [gap for each in run.partitions for gap in each.gaps]
    assert any(start <= START + 45 and end >= START + 90 for start, end in gaps)


@pytest.mark.parametrize("cause", ["crash", "full backlog"])
def test_a_crd_that_appears_in_a_short_absence_leaves_a_gap_too(cause, monkeypatch):
    run = Scenario()
    run.at(5, run.world.drop_crd, "podgroups")
    if cause == "crash":
        run.at(29, run.kill_collector)
        run.at(36, run.start_collector)
    else:
        run.at(28, monkeypatch.setattr, outbox, "MAX_BACKLOG_BYTES", 1)
        run.at(28, run.log_outage, 5)
        run.at(28.2, lambda: run.world.create("pods", "a", "filler", gpus=1))
    run.at(32, run.world.add_crd, "podgroups")
    run.at(32.2, lambda: run.world.create("podgroups", "a", "job", owner="q1", phase="Inqueue"))
    run.play()
    entries = (entry.payload for each in run.log.entries for entry in each)
    last = [each for each in entries if b"listing.v1" in each and b'"PodGroup"' in each][-1]
    assert b'"since"' in last


def test_a_pod_that_a_restore_brings_back_bound_is_not_charged_for_its_absence():
    """It is bound, backed up and deleted while the collector is away, so is last seen pending."""
    run = Scenario()
    world = run.world
    pod = world.create("pods", "a", "pod", gpus=1)
    bound = replace(pod, node="node-1", scheduled=20, phase="Running")
    run.at(11, run.crash, 20)
    run.at(20.2, world.write, bound)
    run.at(22, world.back_up)
    run.at(25.2, lambda: world.write(bound, remove=True))
    run.at(26, run.api.compact)
    run.at(60, run.api_outage, 3)
    run.at(60.2, lambda: world.restore(bump=False))
    run.play()
    [(start, end, _)] = run.billed(pod)
    assert 60 <= start < 70 < end


def test_nobody_pays_for_the_unseen_end_of_a_namespace_that_changed_hands():
    """The pod's end is seen, but neither the Namespace's new tenant nor its deletion."""
    run = Scenario()
    world = run.world
    pod = world.create("pods", "a", "pod", gpus=1, node="node-1", phase="Running")
    sold = replace(world.namespace("a"), owner="speech")
    run.at(16, run.api.break_watches, "silent", "namespaces")
    run.at(17.2, world.write, sold)
    run.at(24.2, lambda: world.write(pod, remove=True))
    run.at(24.3, lambda: world.write(sold, remove=True))
    run.at(25, run.api.compact)
    run.play()
    [(start, end, tenant)] = run.billed(pod)
    assert (start, tenant) == (0, "a")
    assert 10 <= end <= 17


def test_a_crd_that_appears_during_a_short_outage_of_the_api_server_leaves_a_gap():
    run = Scenario()
    run.loop.at(5, run.world.drop_crd, "podgroups")
    run.loop.at(44, run.api_outage, 6)
    run.loop.at(45, run.world.add_crd, "podgroups")
    run.play()
    gaps = [gap for each in run.partitions for gap in each.gaps]
    assert any(start <= START + 45 and end >= START + 50 for start, end in gaps)


class Burst(Scenario):
    """A Namespace changes hands every 20 ms for 2 s, with a slow log and a small backlog."""

    def _schedule(self):
        outbox.MAX_BACKLOG_BYTES, outbox.BATCH_BYTES = 3000, 1000
        home = self.world.namespace("a")
        self.at(30, setattr, self.log, "slow_until", 32)
        for number in range(100):
            self.at(30 + number / 50, self.world.write, replace(home, owner=f"tenant-{number}"))


class BurstWithoutFaults(Burst):
    def _schedule(self):
        super()._schedule()
        self._schedule_faults(0)


def test_a_burst_that_fills_the_backlog_leaves_a_gap():
    run = Burst()
    run.play()
    assert any(start <= START + 31 < end for start, end in run.books.gaps)


def test_a_burst_leaves_no_gap_in_a_run_without_faults():
    run = BurstWithoutFaults()
    run.play()
    assert run.books.gaps == []


@pytest.mark.parametrize("removed_at", [25.2, 35.2], ids=["before", "after"])
def test_a_pod_removed_in_a_gap_takes_no_pod_group_created_in_that_gap(removed_at):
    run = Scenario()
    world = run.world
    pod = world.create("pods", "a", "pod", gpus=1, node="node-1", phase="Running", owner="job")
    run.at(20, run.crash, 25)
    run.at(30.2, lambda: world.create("podgroups", "a", "job", gpus=1, owner="q1"))
    run.at(removed_at, lambda: world.write(pod, remove=True))
    run.play()
    [held] = [held for uid, held in run.books.holdings if uid == pod.uid]
    assert held.account.queue == "(none)"
    assert START < held.end <= START + 25


def test_a_pod_group_that_is_created_after_the_binding_does_not_change_the_past():
    run = Scenario()
    world = run.world
    pod = world.create("pods", "a", "pod", gpus=1, node="node-1", phase="Running", owner="job")
    run.at(30.2, lambda: world.create("podgroups", "a", "job", gpus=1, owner="q1"))
    run.play()
    held = [each for uid, each in run.books.holdings if uid == pod.uid]
    queues = sorted((each.start - START, each.account.queue) for each in held)
    assert queues == [(0, "(none)"), (30, "q1")]


def test_one_that_only_seems_later_by_a_slow_clock_gives_the_queue_from_the_start(story):
    story.pod(90, "ns", "pod", group="job", node="", phase="Pending")
    story.pod(98, "ns", "pod", group="job", scheduled_at=101)
    assert billed(story, by="queue") == [(98, FOREVER, "dear")]


def test_one_that_is_first_named_after_the_binding_gives_the_queue_from_then(story):
    story.pod(100, "ns", "pod")
    story.pod(500, "ns", "pod", group="job")
    assert billed(story, by="queue") == [(100, 500, "(none)"), (500, FOREVER, "dear")]


def test_a_crd_dropped_at_the_end_of_a_second_is_billed_exactly():
    """The collector looks up the missing queue, so it sees the removals milliseconds later."""
    run = Scenario()
    group = run.world.create("podgroups", "a", "job", gpus=1, owner="q1", phase="Inqueue")
    run.at(10.2, run.world.write, replace(group, owner=MISSING_QUEUE))
    run.at(20.999, run.drop_crd, 10, "podgroups")
    run.play()
    [removed_at] = run.world.lives[group.uid].removals
    assert run.billed(group) == [(0, int(removed_at), "a")]


def test_a_late_change_follows_its_gap_in_the_same_partition():
    run = Scenario()
    pods = [run.world.create("pods", name, "pod", gpus=1, node="node-1") for name in "abe"]
    run.at(20, run.crash, 25)
    for pod in pods:
        run.at(30.2, lambda pod=pod: run.world.write(pod, remove=True))
    run.play()
    assert len(run.log.entries) == 2
    for entries in run.log.entries:
        payloads = [entry.payload for entry in entries]
        late = next(n for n, payload in enumerate(payloads) if b'"removed":true' in payload)
        assert b"gap.v1" in payloads[late - 1]


def test_a_node_that_went_in_lost_history_ends_in_every_partition():
    run = Scenario()
    run.at(20, run.kill_collector)
    run.at(25, lambda: run.api.put("nodes", run.api.objects["nodes"]["", "slow"], remove=True))
    run.at(26, run.api.compact)
    run.at(30, run.start_collector)
    run.play()
    [held] = [each for uid, each in run.books.capacity if uid == "slow"]
    assert START + 5 < held.end <= START + 20
    copies = [each.records["test", f"slow/{each.partition}"] for each in run.partitions]
    assert [decode_record(row[-1]).supplies[-1][0] for row in copies] == [held.end] * 2
    assert any(start <= START + 25 < end for start, end in run.books.capacity_gaps)


def test_a_crd_that_returns_during_a_pause_is_looked_for_at_once():
    """The collector wakes to an answer from before the pause, which says that there is none."""
    run, queues = Scenario(), []
    world = run.world
    run.at(4.2, world.drop_crd, "namespacequeues")
    run.at(12, run.api.delays.__setitem__, "customresourcedefinitions", 0.8)
    run.at(14.6, run.pause_collector, 7)
    run.at(15, run.api.delays.clear)
    run.at(15, world.add_crd, "namespacequeues")
    create = partial(world.create, "namespacequeues", "a", "team", gpus=6, owner="cluster/research")
    run.at(21.2, lambda: queues.append(create()))
    run.play()
    [(start, _, _)] = run.billed(queues[0])
    assert start == 21
