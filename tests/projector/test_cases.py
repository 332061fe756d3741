"""Faults that users of quota and cost tools have met, each with its right answer."""

import pytest

from queueledger.domain.accounting.events import Message
from queueledger.domain.accounting.facts import GrantFact, NamespaceQueueFact, QueueFact
from queueledger.domain.instants import DAY
from queueledger.domain.quantities import NANO
from queueledger.store.completeness import complete_through, gaps_within
from queueledger.store.queue_stats import queue_stats
from tests.support.objects import GPU
from tests.support.story import Story, at


@pytest.fixture
def story():
    story = Story()
    story.namespace(at(-1), "ns", "vision")
    story.group(at(0), "ns", "job")
    return story


async def standing(ledger, queue="default"):
    async with ledger.database.snapshot() as connection:
        return (await queue_stats(connection, "test")).get("ns", {}).get(queue)


async def test_pod_groups_are_counted_by_phase(ledger, story):
    story.group(at(0), "ns", "second")
    story.group(at(0), "ns", "third", phase="Pending")
    story.group(at(0), "ns", "new", phase="")
    story.group(at(0), "ns", "gone", removed=True)
    await ledger.tell(story)
    assert (await standing(ledger)).counts == {"running": 2, "pending": 1, "unknown": 1}


async def test_usage_stays_and_allocation_goes_when_a_pod_ends(ledger, story):
    story.pod(at(0), "ns", "pod", 4, group="job")
    await ledger.tell(story)
    assert (await standing(ledger)).allocated == {GPU: 4 * NANO}
    story.ran(at(0), at(1), "ns", "pod", 4, group="job")
    await ledger.tell(story)
    assert (await standing(ledger)).allocated == {}
    assert await ledger.gpu_hours(end=at(25)) == {"vision": 4}


async def test_charged_from_binding_not_from_creation_or_start(ledger, story):
    story.pod(at(9), "ns", "pod", 8, node="", phase="Pending")
    story.pod(at(10), "ns", "pod", 8, phase="Pending", scheduled_at=at(10))
    story.pod(at(10.5), "ns", "pod", 8, scheduled_at=at(10))
    story.pod(at(11), "ns", "pod", 8, phase="Succeeded", scheduled_at=at(10), finished_at=at(11))
    await ledger.tell(story)
    assert await ledger.gpu_hours() == {"vision": 8}


async def test_a_completed_group_that_returns_allocates_nothing(ledger, story):
    story.ran(at(0), at(1), "ns", "pod", group="job")
    story.group(at(1), "ns", "job", phase="Completed", gpus=1)
    story.group(at(2), "ns", "job", phase="Inqueue", gpus=1)
    await ledger.tell(story)
    history = await ledger.query(
        "SELECT convert_from(payload, 'utf8')::jsonb #>> '{data,fact,phase}' FROM events"
        " WHERE subject = 'PodGroup/ns/job' ORDER BY sequence"
    )
    assert history == [("Running",), ("Completed",), ("Inqueue",)]
    assert await ledger.gpu_hours() == {"vision": 1}
    assert await ledger.gpu_hours(end=at(5), basis="reserved") == {"vision": 3}


async def test_a_failed_pod_that_lingers_is_not_charged(ledger, story):
    story.pod(at(0), "ns", "pod", 2)
    story.pod(at(1) + 30, "ns", "pod", 2, phase="Failed", finished_at=at(1))
    story.pod(at(73), "ns", "pod", 2, phase="Failed", finished_at=at(1), removed=True)
    await ledger.tell(story)
    assert await ledger.gpu_hours() == {"vision": 2}


async def test_repeated_events_change_nothing(ledger, story):
    story.ran(at(0), at(1), "ns", "pod", 3, group="job")
    story.pod(at(2), "ns", "pod", 3, phase="Succeeded", removed=True)
    messages = story.take()
    await ledger.log.append([twice for message in messages for twice in (message, message)])
    await ledger.log.append(messages[:3])
    assert await ledger.gpu_hours() == {"vision": 3}


async def test_the_wait_after_preemption_is_free(ledger, story):
    story.pod(at(0), "ns", "first", 8, group="job")
    story.pod(at(1), "ns", "first", 8, group="job", removed=True)
    story.pod(at(1), "ns", "second", 8, group="job", node="", phase="Pending")
    story.ran(at(1.5), at(3.5), "ns", "second", 8, group="job")
    await ledger.tell(story)
    assert await ledger.gpu_hours("job") == {"job": 24}


@pytest.mark.parametrize("queue_first", [True, False])
async def test_deleting_a_queue_keeps_its_history(ledger, story, queue_first):
    story.see(at(0), "", "default", QueueFact())
    story.pod(at(0), "ns", "pod", 2, group="job")
    endings = [
        lambda: story.see(at(1), "", "default", QueueFact(), removed=True),
        lambda: story.group(at(1), "ns", "job", removed=True),
        lambda: story.pod(at(1), "ns", "pod", 2, group="job", removed=True),
    ]
    for ending in endings if queue_first else reversed(endings):
        ending()
        await ledger.tell(story)
    assert await standing(ledger) is None
    assert await ledger.gpu_hours("queue") == {"default": 2}


async def test_a_recreated_namespace_bills_its_new_tenant_even_if_seen_after_its_pod(ledger, story):
    story.ran(at(0), at(10), "ns", "pod", group="job")
    story.group(at(11), "ns", "job", removed=True)
    story.namespace(at(11), "ns", "vision", removed=True)
    story.ran(at(13), at(16), "ns", "pod", group="job", uid="second-pod")
    await ledger.tell(story)
    story.namespace(at(16), "ns", "speech", uid="second-ns", created=at(12))
    story.group(at(16), "ns", "job", "other", uid="second-job", created=at(13))
    await ledger.tell(story)
    assert await ledger.gpu_hours() == {"vision": 10, "speech": 3}
    assert await ledger.gpu_hours("queue") == {"default": 10, "other": 3}


async def test_replicas_beyond_the_gang_are_charged(ledger, story):
    story.group(at(0), "ns", "job", gpus=2)
    for replica in range(5):
        story.ran(at(0), at(1), "ns", f"pod-{replica}", group="job")
    story.group(at(1), "ns", "job", removed=True)
    await ledger.tell(story)
    assert await ledger.gpu_hours() == {"vision": 5}
    assert await ledger.gpu_hours(basis="reserved") == {"vision": 2}


async def test_a_pod_stuck_terminating_is_charged_until_its_first_deadline(ledger, story):
    story.pod(at(0), "ns", "pod")
    story.pod(at(1), "ns", "pod", deletion_at=at(2), grace_seconds=3600)
    story.pod(at(1.5), "ns", "pod", deletion_at=at(1), grace_seconds=0)
    await ledger.tell(story)
    assert await ledger.gpu_hours() == {"vision": 2}
    story.pod(at(170), "ns", "pod", phase="Failed", deletion_at=at(1), removed=True)
    await ledger.tell(story)
    assert await ledger.gpu_hours() == {"vision": 2}


@pytest.mark.parametrize(
    ("deletion_at", "grace"), [(0, 10**10), (at(1) + 1, 18_446_744_074)], ids=["1759", "wraps"]
)
async def test_an_overflowed_deadline_is_not_believed(ledger, story, deletion_at, grace):
    story.pod(at(0), "ns", "pod")
    story.pod(at(1), "ns", "pod", deletion_at=deletion_at, grace_seconds=grace)
    story.pod(at(3), "ns", "pod", deletion_at=deletion_at, grace_seconds=grace, removed=True)
    await ledger.tell(story)
    assert await ledger.gpu_hours() == {"vision": 3}


async def test_after_lost_history_the_vanished_pod_ends_at_the_last_heartbeat(ledger, story):
    story.pod(at(0), "ns", "steady", uid="steady")
    story.pod(at(0), "ns", "vanished")
    story.heartbeat(at(10))
    await ledger.tell(story)
    story.listing += 1
    story.relisted(at(12), "Pod", ["steady"], since=at(10))
    story.heartbeat(at(720))
    await ledger.tell(story)
    assert await ledger.gpu_hours("pod", end=at(720)) == {"steady": 720, "vanished": 10}
    assert await ledger.gpu_hours("origin", end=at(720)) == {"observed": 720, "estimated": 10}
    async with ledger.database.snapshot() as connection:
        assert await gaps_within(connection, at(0), at(720)) == [("test", at(10), at(12), True)]
        assert await complete_through(connection) == at(720)


async def test_the_pods_own_end_replaces_an_estimate(ledger, story):
    story.pod(at(0), "ns", "pod")
    story.pod(at(5), "ns", "pod", phase="Failed", since=at(1))
    await ledger.tell(story)
    assert await ledger.gpu_hours("origin") == {"estimated": 1}
    story.pod(at(6), "ns", "pod", phase="Failed", finished_at=at(4))
    await ledger.tell(story)
    assert await ledger.gpu_hours("origin") == {"observed": 4}


async def test_an_adopted_pod_that_ended_at_an_unknown_time_costs_nothing(ledger, story):
    story.pod(at(500), "ns", "pod", phase="Failed", scheduled_at=at(0), created=at(0), since=0)
    await ledger.tell(story)
    assert await ledger.gpu_hours() == {}


async def test_a_parent_is_not_charged_for_its_childrens_guarantees(ledger, story):
    def grant(hours, name, parent, gpus, **fields):
        fact = NamespaceQueueFact(granted=GrantFact(parent, {GPU: str(gpus)}))
        story.see(at(hours), "ns", name, fact, **fields)

    grant(0, "team", "research", 8)
    await ledger.tell(story)
    grant(0, "a", "ns/team", 4)
    grant(0, "b", "ns/team", 4)
    await ledger.tell(story)
    assert await ledger.gpu_hours(end=at(1), basis="guaranteed") == {"vision": 8}
    grant(1, "b", "ns/team", 4, removed=True)
    await ledger.tell(story)
    by_queue = await ledger.gpu_hours("queue", end=at(2), basis="guaranteed")
    assert by_queue == {"ns/a": 8, "ns/b": 4, "ns/team": 4}


async def test_a_resize_a_queue_change_and_a_tenant_change_leave_the_past_put(ledger, story):
    story.pod(at(0), "ns", "pod", 1, group="job")
    for change in (
        lambda: story.pod(at(1), "ns", "pod", 2, group="job"),
        lambda: story.group(at(2), "ns", "job", "other"),
        lambda: story.namespace(at(3), "ns", "speech"),
    ):
        await ledger.tell(story)
        change()
    await ledger.tell(story)
    assert await ledger.gpu_hours(end=at(4)) == {"vision": 5, "speech": 2}
    assert await ledger.gpu_hours("queue", end=at(4)) == {"default": 3, "other": 4}


async def test_a_pod_keeps_its_first_group_whatever_the_tenant_edits(ledger, story):
    story.group(at(0), "ns", "cheap", "free")
    story.pod(at(0), "ns", "pod", group="job")
    story.pod(at(1), "ns", "pod", group="cheap")
    story.group(at(1), "ns", "job", removed=True)
    story.group(at(2), "ns", "job", "free", uid="again")
    await ledger.tell(story)
    assert await ledger.gpu_hours("queue", end=at(4)) == {"default": 4}


async def test_the_group_that_a_pod_was_bound_in_counts_not_one_it_named_before(ledger, story):
    story.group(at(0), "ns", "cheap", "free")
    story.pod(at(0), "ns", "pod", group="cheap", node="", phase="Pending")
    story.ran(at(1), at(2), "ns", "pod", group="job")
    await ledger.tell(story)
    assert await ledger.gpu_hours("queue") == {"default": 1}


async def test_a_pod_has_no_queue_until_its_group_arrives(ledger, story):
    story.ran(at(1), at(2), "ns", "pod", group="later")
    await ledger.tell(story)
    assert await ledger.gpu_hours("queue") == {"(none)": 1}
    story.group(at(3), "ns", "later", "research", created=at(1))
    await ledger.tell(story)
    assert await ledger.gpu_hours("queue") == {"research": 1}


async def test_a_deposed_collector_is_ignored(ledger, story):
    story.epoch = 2
    story.heartbeat(at(1))
    story.epoch = 1
    story.pod(at(0), "ns", "ghost")
    await ledger.tell(story)
    assert await ledger.gpu_hours() == {}


async def test_versions_that_an_etcd_restore_rewound_still_count(ledger, story):
    story.pod(at(0), "ns", "pod")
    await ledger.tell(story)
    restored = Story()
    restored.listing = 2
    restored.pod(at(2), "ns", "pod", created=at(0), phase="Succeeded", finished_at=at(2))
    await ledger.tell(restored)
    assert await ledger.gpu_hours() == {"vision": 2}


async def test_a_flapping_group_is_exact_and_its_record_stays_small(ledger, story):
    for second in range(0, 2000, 2):
        story.group(at(0) + second, "ns", "job", phase="Inqueue", gpus=18)
        story.group(at(0) + second + 1, "ns", "job", phase="Pending", gpus=18)
        if second % 300 == 0:
            await ledger.tell(story)
    await ledger.tell(story)
    assert await ledger.gpu_hours("job", basis="reserved") == {"job": 5}
    assert await ledger.gpu_hours(basis="reserved") == {"vision": 5}
    assert (await ledger.query("SELECT max(length(record)) < 20000 FROM records")) == [(True,)]


async def test_huge_and_tiny_amounts_are_exact(ledger, story):
    story.pod(at(0), "ns", "pod", requests={"memory": "1000000000000000000", "cpu": "0.000000005"})
    await ledger.tell(story)
    usage = await ledger.measure([at(0) + 7, at(0) + 400 * DAY])
    seconds = 400 * DAY - 7
    assert usage == {(): {"memory": [10**27 * seconds], "cpu": [5 * seconds]}}


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda event: b"\xff not json", "not an event"),
        (lambda event: b"", "not an event"),
        (lambda event: event.replace(b"object.v1", b"object.v9"), "object.v9"),
        (lambda event: event.replace(b'"bad"', b'"b\\u0000d"'), "NUL"),
        (lambda event: event.replace(b'"bad"', b'"b\\ud800d"'), "not an event"),
        (lambda event: event.replace(b'"bad"', b'"%s"' % (b"x" * 9000)), "$.data.name"),
        (lambda event: event.replace(b'gpu":"1"', b'gpu":"1K"'), "requests[nvidia.com/gpu]: '1K'"),
        (lambda event: event.replace(b'"created":', b'"created":99999999999999'), "created"),
    ],
)
async def test_a_bad_event_is_quarantined_and_the_next_is_applied(ledger, story, spoil, cause):
    story.pod(at(0), "ns", "bad")
    partition, key, payload = story.messages.pop()
    story.messages.append(Message(partition, key, spoil(payload)))
    story.ran(at(0), at(1), "ns", "good")
    await ledger.tell(story)
    [(recorded,)] = await ledger.query("SELECT cause FROM quarantine")
    assert cause in recorded
    assert await ledger.gpu_hours("pod") == {"good": 1}
