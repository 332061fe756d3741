"""Claims, node classes, labels and times, in any order of arrival and any size of batch."""

import itertools
import time

import pytest

from queueledger.domain.accounting.events import Observation
from queueledger.domain.accounting.facts import NodeClassFact, PodGroupFact, ResourceClaimFact
from queueledger.domain.accounting.held_resources import MAX_LABEL_CHANGES
from queueledger.domain.instants import HOUR
from queueledger.domain.quantities import NANO
from tests.support.objects import DEVICE, GPU
from tests.support.story import Story, at


@pytest.fixture
def story():
    story = Story()
    story.namespace(at(-1), "ns", "vision")
    return story


async def device_hours(ledger, by="pod"):
    usage = await ledger.measure([at(0), at(100)], [by])
    return {key: each[DEVICE][0] / NANO / HOUR for (key,), each in usage.items() if DEVICE in each}


async def tell_singly(ledger, messages):
    for message in messages:
        await ledger.log.append([message])


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
async def test_a_shared_claim_passes_from_pod_to_pod_in_any_order_of_news(ledger, story, order):
    for queue in ("first", "second"):
        story.group(at(0), "ns", queue, queue)
    await ledger.tell(story)
    story.ran(at(0), at(2), "ns", "a", group="first", claims=["shared"])
    parts = [story.take()]
    story.ran(at(1), at(3), "ns", "b", group="second", claims=["shared"])
    parts.append(story.take())
    for hours, pods in ((0, "a"), (1, "ab"), (2, "b"), (3, "")):
        story.claim(at(hours), "ns", "shared", 2, pods)
    parts.append(story.take())
    await tell_singly(ledger, [message for index in order for message in parts[index]])
    assert await device_hours(ledger, "queue") == {"first": 4, "second": 2}


async def test_each_pod_is_charged_the_allocation_that_was_reserved_for_it(ledger, story):
    for hours, name, count in ((0, "a", 4), (1, "b", 1)):
        story.claim(at(hours) + 5, "ns", "reused", count, name)
        story.ran(at(hours), at(hours + 1), "ns", name, claims=["reused"])
        story.claim(at(hours + 1) + 4, "ns", "reused", 0, "")
    await ledger.tell(story)
    assert await device_hours(ledger) == {"a": 4, "b": 1}


async def test_a_pod_created_with_its_node_pays_for_devices_once_it_has_them(ledger, story):
    story.ran(at(0), at(3), "ns", "a", claims=["claim"])
    await ledger.tell(story)
    assert await device_hours(ledger) == {}
    story.claim(at(2), "ns", "claim", 1, "a")
    await ledger.tell(story)
    assert await device_hours(ledger) == {"a": 1}


async def test_a_claim_reserved_for_a_whole_group_is_charged_to_its_pods(ledger, story):
    story.see(at(0), "ns", "claim", ResourceClaimFact(allocated={DEVICE: "2"}))
    for name in "ab":
        story.ran(at(0), at(1), "ns", name, claims=["claim"])
    await ledger.tell(story)
    assert await device_hours(ledger) == {"a": 2}


async def test_the_claim_behind_an_extended_resource_is_charged_to_no_pod_again(ledger, story):
    story.claim(at(0), "ns", "extended", 1, "ab")
    story.ran(at(0), at(1), "ns", "a", claims=["extended"], extended_claim="extended")
    story.ran(at(0.5), at(2), "ns", "b", 0, claims=["extended"])
    await ledger.tell(story)
    assert (await ledger.gpu_hours("pod"), await device_hours(ledger)) == ({"a": 1}, {"b": 1})


@pytest.mark.parametrize("singly", [True, False])
async def test_a_pod_that_loses_its_claim_to_a_restore_keeps_its_past(ledger, story, singly):
    story.claim(at(0), "ns", "generated", 2, "a")
    story.pod(at(0), "ns", "a", 0, claims=["generated"])
    story.pod(at(3), "ns", "a", 0, node="", phase="Pending", since=at(2))
    await (tell_singly(ledger, story.take()) if singly else ledger.tell(story))
    usage = await ledger.measure([at(0), at(100)], ["pod"])
    assert usage == {("a",): {DEVICE: [4 * HOUR * NANO]}}


async def test_a_claim_seen_only_after_its_pod_ended_is_charged_despite_a_restore(ledger, story):
    own = {"claims": ["own"], "scheduled_at": at(0)}
    story.pod(at(0), "ns", "a", 0, **own)
    story.pod(at(0) + 30, "ns", "a", 0, phase="Succeeded", finished_at=at(0) + 30, **own)
    story.claim(at(0) + 30, "ns", "own", 2, "a")
    story.claim(at(0) + 31, "ns", "own", 0, "")
    story.claim(at(3), "ns", "own", 2, "a", since=at(2))
    story.pod(at(3), "ns", "a", 0, since=at(2), **own)
    await ledger.tell(story)
    usage = await ledger.measure([at(0), at(1)], ["pod"])
    assert usage == {("a",): {DEVICE: [2 * 30 * NANO]}}


@pytest.mark.parametrize("pods", ["", ["0"]], ids=["for any pod", "for the first"])
async def test_thousands_of_pods_on_one_claim_do_not_stall_the_projector(ledger, story, pods):
    story.claim(at(0), "ns", "claim", 1, pods)
    for number in range(3000):
        story.pod(at(0) + number, "ns", str(number), claims=["claim"])
    began = time.process_time()
    await ledger.tell(story)
    assert time.process_time() - began < 3
    assert await device_hours(ledger) == {"0": 100}


def node(story, hours, node_class, uid="old", created=0):
    for partition in range(4):
        fact, version = NodeClassFact(node_class), str(round(hours * HOUR))
        seen = Observation(f"{uid}/{partition}", "node-1", at(created), fact, "", 1, version)
        story.put(seen, at(hours), partition=partition)


@pytest.mark.parametrize("nodes_first", [True, False])
async def test_a_pod_gets_the_class_of_the_node_that_had_the_name_then(ledger, story, nodes_first):
    for hours, node_class in ((0, ""), (2, "H100"), (3, ""), (5, "A100")):
        node(story, hours, node_class)
    node(story, 8, "", uid="new", created=8)
    nodes = story.take()
    for hours, gpus in ((0, 1), (3, 2), (6, 4), (9, 8)):
        story.pod(at(hours), "ns", f"pod-{hours}", gpus)
        story.pod(at(hours + 1), "ns", f"pod-{hours}", gpus, node_class="L4", removed=True)
    pods = story.take()
    await tell_singly(ledger, nodes + pods if nodes_first else pods + nodes)
    assert await ledger.gpu_hours("node_class") == {"H100": 3, "A100": 4, "": 8}


async def test_labels_count_from_each_change_up_to_a_limit(ledger, story):
    story.pod(at(0), "ns", "pod")
    for hours in range(1, 20):
        story.pod(at(hours), "ns", "pod", labels={"team": str(hours)})
    await ledger.tell(story)
    expected = {"": 1, **{str(n): 1 for n in range(1, MAX_LABEL_CHANGES)}, "8": 12}
    assert await ledger.gpu_hours("label:team", end=at(20)) == expected


async def test_a_label_added_to_a_pod_group_reaches_its_running_pods(ledger, story):
    story.group(at(0), "ns", "job")
    story.pod(at(0), "ns", "pod", group="job")
    await ledger.tell(story)
    story.see(at(1), "ns", "job", PodGroupFact("default", labels={"team": "eyes"}))
    await ledger.tell(story)
    assert await ledger.gpu_hours("label:team", end=at(3)) == {"": 1, "eyes": 2}


@pytest.mark.parametrize(
    ("finished", "hours"),
    [
        (at(2) - 30, {"observed": 2 - 30 / HOUR}),
        (at(1), {"estimated": 2}),
        (1, {"estimated": 2}),
    ],
    ids=["reported late", "slow clock", "before its start"],
)
async def test_a_pods_own_end_erases_no_time_that_was_seen(ledger, story, finished, hours):
    story.pod(at(0), "ns", "pod", scheduled_at=at(0))
    for removed in (False, True):
        story.pod(
            at(2 + removed), "ns", "pod", phase="Failed", finished_at=finished, removed=removed
        )
    await ledger.tell(story)
    assert await ledger.gpu_hours("origin") == pytest.approx(hours)


async def test_a_clock_that_is_wrong_for_both_start_and_end_gives_the_right_length(ledger, story):
    story.pod(at(10), "ns", "pod", scheduled_at=at(5))
    story.pod(at(12), "ns", "pod", phase="Failed", scheduled_at=at(5), finished_at=at(7))
    await ledger.tell(story)
    assert await ledger.gpu_hours("origin") == {"observed": 2}


async def test_a_pod_that_comes_into_scope_is_charged_from_then(ledger, story):
    story.heartbeat(at(10))
    story.pod(at(11), "ns", "old", created=at(0), scheduled_at=at(0), since=0)
    over = {"phase": "Succeeded", "scheduled_at": at(1), "finished_at": at(2)}
    story.pod(at(11), "ns", "ended", created=at(0), since=at(10), **over)
    story.pod(at(11), "ns", "new", created=at(10.5), scheduled_at=at(10.5), since=at(10))
    await ledger.tell(story)
    assert await ledger.gpu_hours("pod", end=at(12)) == {"old": 1, "new": 1.5}


async def test_a_pod_that_runs_through_the_upgrade_gets_its_share_from_then(ledger, story):
    story.pod(at(0), "ns", "pod", rules=1)
    story.claim(at(4), "ns", "claim", 1, ["pod"], created=at(0), since=at(4))
    story.pod(at(4), "ns", "pod", shares={GPU: "0.25"}, claims=["claim"], since=at(4))
    story.pod(at(8), "ns", "pod", claims=["claim"], removed=True)
    await ledger.tell(story)
    assert (await ledger.gpu_hours(), await device_hours(ledger)) == ({"vision": 5}, {"pod": 4})


async def test_after_many_moves_a_new_pod_still_pays_the_queue_that_it_is_in(ledger, story):
    for second in range(40):
        story.group(at(0) + second, "ns", "job", ["dear", "cheap"][second % 2])
    story.group(at(0) + 41, "ns", "job", "cheap")
    story.group(at(1), "ns", "job", "dear")
    story.ran(at(2), at(3), "ns", "pod", group="job")
    await ledger.tell(story)
    assert await ledger.gpu_hours("queue") == {"dear": 1}


async def test_a_reservation_stays_on_the_last_real_queue_too(ledger, story):
    story.group(at(0), "ns", "job", "dear", gpus=1)
    moved = PodGroupFact("absent", "Running", min_resources={GPU: "1"}, queue_is_missing=True)
    story.see(at(1), "ns", "job", moved, since=at(0.5))
    await ledger.tell(story)
    assert await ledger.gpu_hours("queue", end=at(2), basis="reserved") == {"dear": 2}


@pytest.mark.parametrize(("rules", "queue"), [(1, "absent"), (2, "dear")])
async def test_a_pod_pays_the_queue_of_the_pod_group_that_admitted_it(ledger, story, rules, queue):
    story.rules = rules
    story.group(at(0), "ns", "job", "absent", uid="first")
    story.pod(at(1), "ns", "pod", group="job", node="", phase="Pending")
    story.group(at(2), "ns", "job", "absent", uid="first", removed=True)
    story.group(at(3), "ns", "job", "dear", uid="second")
    story.ran(at(4), at(7), "ns", "pod", group="job")
    story.group(at(5), "ns", "job", "dear", uid="second", removed=True)
    story.group(at(6), "ns", "job", "cheap", uid="third")
    await tell_singly(ledger, story.take())
    assert await ledger.gpu_hours("queue") == {queue: 3}
