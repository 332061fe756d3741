"""No event blocks a partition, and no tenant can make a batch's cost grow without end."""

import random

import pytest

from queueledger.domain.accounting.events import RULES, Message, route
from queueledger.domain.accounting.facts import GrantFact, NamespaceQueueFact, RateCardFact
from queueledger.domain.accounting.object_lifecycle import MAX_QUEUE_CHANGES
from queueledger.domain.instants import HOUR
from tests.bad_input.support import WIDEST, every_kind, spoiled
from tests.support.objects import GPU
from tests.support.story import PARTITIONS, Story, at


async def causes(ledger):
    return [cause for (cause,) in await ledger.query("SELECT cause FROM quarantine")]


async def test_spoiled_events_of_every_kind_leave_a_bystanders_usage_exact(ledger):
    chance, count = random.Random(1), 0
    for batch in range(4):
        messages = []
        for world in range(25):
            sound = every_kind(f"c{batch % 2}-{world}")
            messages += [spoiled(each, chance) if chance.random() < 0.5 else each for each in sound]
        story = Story("bystander")
        story.ran(at(batch), at(batch + 1), "ns", f"pod-{batch}", 2)
        messages += story.take()
        await ledger.log.append(messages)
        count += len(messages)
    assert await ledger.gpu_hours(cluster="bystander") == {"ns": 8}
    assert await ledger.query("SELECT sum(sequence) FROM partitions") == [(count,)]
    assert 100 < len(await causes(ledger)) < count / 2


async def test_the_widest_names_fit_every_index(ledger):
    cluster, space, uid, tenant, node_class = (WIDEST[n * 63 :][:63] for n in range(5))
    story = Story(cluster)
    story.namespace(at(0), space, tenant, uid=uid)
    story.group(at(0), space, WIDEST, WIDEST[::-1], uid="group")
    pod = {"group": WIDEST, "node_class": node_class, "requests": {GPU: "1", WIDEST: "1e30"}}
    story.ran(at(0), at(1), space, WIDEST, uid=WIDEST[5:68], **pod)
    grant = GrantFact(WIDEST, {GPU: "1"})
    story.see(at(0), space, WIDEST, NamespaceQueueFact(granted=grant), uid="queue")
    await ledger.tell(story)
    assert (await ledger.gpu_hours("queue"), await causes(ledger)) == ({WIDEST[::-1]: 1}, [])


@pytest.mark.parametrize(
    ("old", "new"),
    [(b"object.v1", b"object.v2"), (b'"1.0"', b'"2.0"'), (b'"kind":"Pod"', b'"kind":"Tent"')],
)
async def test_an_event_of_an_unknown_version_is_kept_and_set_aside(ledger, old, new):
    story = Story()
    story.pod(at(0), "ns", "future")
    [(partition, key, payload)] = story.take()
    story.ran(at(0), at(1), "ns", "known")
    await ledger.log.append([Message(partition, key, payload.replace(old, new)), *story.take()])
    [cause] = await causes(ledger)
    assert "not an event that this version can read" in cause
    assert await ledger.gpu_hours("pod") == {"known": 1}
    assert (payload.replace(old, new),) in await ledger.query("SELECT payload FROM events")


async def test_a_spec_of_any_depth_is_set_aside(ledger):
    """Near the interpreter's own limit, what could be decoded once might not be again."""
    story, depths = Story(), [17, *range(800, 1000, 3), 100_000]
    for depth in depths:
        story.see(at(0), "", f"card-{depth}", RateCardFact({"rates": "HERE"}))
    await ledger.log.append(
        [
            each._replace(payload=each.payload.replace(b'"HERE"', b"[" * depth + b"]" * depth))
            for each, depth in zip(story.take(), depths, strict=True)
        ]
    )
    assert len(await causes(ledger)) == len(depths)


async def flap(ledger, rules, pods=20):
    story = Story()
    story.rules = rules
    assert route("test", "noisy", PARTITIONS)[0] == route("test", "calm", PARTITIONS)[0]
    story.group(at(0), "noisy", "job", "a")
    for number in range(pods):
        story.pod(at(0), "noisy", f"pod-{number}", group="job", scheduled_at=at(0))
    for second in range(1, 3000):
        story.group(at(0) + second, "noisy", "job", "ab"[second % 2])
        if second % 1000 == 0:
            await ledger.tell(story)
    story.ran(at(0), at(1), "calm", "pod")
    await ledger.tell(story)
    assert await ledger.gpu_hours(end=at(1)) == {"noisy": pods, "calm": 1}
    by_queue = await ledger.gpu_hours("queue", end=at(1), tenant="noisy")
    [(holdings,)] = await ledger.query("SELECT count(*) FROM holdings")
    seconds = {queue: round(hours * HOUR / pods) for queue, hours in by_queue.items()}
    return seconds, (holdings - 1) / pods


async def test_a_group_that_keeps_changing_queue_stays_in_a_real_one_at_little_cost(ledger):
    """After 32 changes, one takes effect every ten minutes: at 632 s, 1,232 s and so on."""
    seconds, holdings = await flap(ledger, RULES)
    assert seconds == {"a": 16 + 3 * 600, "b": 16 + 2 * 600 + 568}
    assert holdings == MAX_QUEUE_CHANGES + 6
    assert await causes(ledger) == []


async def test_what_version_0_1_recorded_of_such_a_group_is_charged_as_it_was(ledger):
    seconds, holdings = await flap(ledger, rules=1)
    assert seconds == {"a": 17, "b": 16, "(none)": HOUR - 33}
    assert holdings == MAX_QUEUE_CHANGES + 2
    [cause] = await causes(ledger)
    assert cause.startswith("PodGroup noisy/job: its queue changed more than 32 times")


async def test_thousands_of_short_lived_queues_leave_their_parents_guarantee_exact(ledger):
    story = Story()
    story.see(at(0), "ns", "top", NamespaceQueueFact(granted=GrantFact("q", {GPU: "8"})))
    child = NamespaceQueueFact(granted=GrantFact("ns/top", {GPU: "2"}))
    for second in range(0, HOUR, 2):
        story.see(at(0) + second, "ns", f"child-{second}", child)
        story.see(at(0) + second + 1, "ns", f"child-{second}", child, removed=True)
    await ledger.tell(story)
    assert await ledger.gpu_hours(end=at(1), basis="guaranteed") == {"ns": 8}
    assert await ledger.gpu_hours(end=at(1), basis="guaranteed", queue="ns/top") == {"ns": 7}
