"""Usage by end reason and by user, from events written by hand."""

import pytest

from queueledger.domain.accounting.facts import ImportFact
from queueledger.domain.accounting.pod_runs import run_of
from queueledger.runtime.end_metrics import end_readings
from queueledger.store.pod_queries import stopped_pods
from queueledger.telemetry.metrics import END_REASON_USAGE, ENDED_PODS
from tests.support.objects import GPU
from tests.support.story import Story, at

DELETING = {"deletion_at": at(1) + 30, "grace_seconds": 30}


@pytest.fixture
def story():
    story = Story()
    story.namespace(at(-1), "ns", "vision")
    story.group(at(0), "ns", "job")
    return story


def live(story, name, gpus, *facts):
    """A pod that runs from hour 0, shows these facts at hour 1, and is then removed."""
    story.pod(at(0), "ns", name, gpus)
    for fact in facts:
        story.pod(at(1), "ns", name, gpus, **fact)
    story.pod(at(1), "ns", name, gpus, removed=True, **facts[-1])


async def test_the_first_reason_stays(ledger, story):
    generic = {"disruption": "preempted", "end_reason": "preempted", **DELETING}
    deleted = {"end_reason": "deleted", **DELETING}
    live(story, "note-overwritten", 1, {"disruption": "reclaimed"}, generic)
    live(story, "eviction-given-up", 2, {"disruption": "evicted"}, {}, deleted)
    live(story, "cleaned-up", 4, {"phase": "Succeeded", "end_reason": "completed"}, deleted)
    live(story, "killed", 8, deleted, {"phase": "Failed", "end_reason": "failed", **DELETING})
    live(story, "ended-before-the-upgrade", 16, {"phase": "Failed"}, deleted)
    await ledger.tell(story)
    by_reason = {"reclaimed": 1, "deleted": 10, "completed": 4, "(unknown)": 16}
    assert await ledger.gpu_hours("end_reason") == by_reason
    assert await ledger.gpu_hours() == {"vision": 31}


async def test_the_reason_covers_the_whole_run_and_changes_no_total(ledger, story):
    story.pod(at(0), "ns", "pod", group="job", user="alice")
    story.group(at(1), "ns", "job", "other")
    await ledger.tell(story)
    assert await ledger.gpu_hours("end_reason", end=at(2)) == {"(running)": 2}
    story.pod(at(2), "ns", "pod", group="job", user="bob", phase="Failed", end_reason="evicted")
    await ledger.tell(story)
    assert await ledger.gpu_hours("end_reason") == {"evicted": 2}
    assert await ledger.gpu_hours("user") == {"alice": 2}
    assert await ledger.gpu_hours("queue") == {"default": 1, "other": 1}


async def test_gaps_restores_and_imports(ledger, story):
    story.pod(at(0), "ns", "vanished")
    story.pod(at(0), "ns", "doomed", 2, disruption="reclaimed")
    live(story, "restored", 4, {"end_reason": "deleted", **DELETING})
    story.see(at(1), "ns", "old", ImportFact("default", at(0), at(1), {GPU: "8"}))
    story.listing += 1
    story.pod(at(2), "ns", "restored", 4, since=at(1))
    story.relisted(at(2), "Pod", ["Pod-ns-restored"], at(1))
    await ledger.tell(story)
    by_reason = {"(unknown)": 1, "reclaimed": 2, "(running)": 8, "(imported)": 8}
    assert await ledger.gpu_hours("end_reason", end=at(3)) == by_reason
    assert await ledger.gpu_hours("user", end=at(3)) == {"(unknown)": 19}


async def test_labels_cannot_imitate_either(ledger, story):
    labels = {"user": "alice", "end": "reclaimed", "end_reason": "reclaimed"}
    story.ran(at(0), at(1), "ns", "pod", labels=labels)
    story.group(at(0), "ns", "gang", gpus=2)
    await ledger.tell(story)
    assert await ledger.gpu_hours("user") == {"(unknown)": 1}
    assert await ledger.gpu_hours("end_reason") == {"(unknown)": 1}
    assert await ledger.gpu_hours("end_reason", end=at(1), basis="reserved") == {"(none)": 2}


async def test_the_gauges_cover_the_last_day(ledger, story):
    story.ran(at(0), at(1), "ns", "too-early", end_reason="completed")
    for name in ("one", "two"):
        story.pod(at(23), "ns", name, 4)
        story.pod(at(27), "ns", name, 4, phase="Failed", end_reason="node-lost")
    await ledger.tell(story)
    async with ledger.database.snapshot() as connection:
        readings = await end_readings(connection, at(48))
    labels = {"cluster": "test", "workload_namespace": "ns", "reason": "node-lost"}
    assert readings[ENDED_PODS] == [(2, labels)]
    assert readings[END_REASON_USAGE] == [(8 * 3 * 3600, {**labels, "resource": GPU})]


async def test_the_stopped_pods_of_a_group_in_words(ledger, story):
    for name in ("gone", "stopping", "unseen", "done", "running"):
        story.pod(at(0), "ns", name, group="job", disruption="evicted" * (name == "unseen"))
    story.pod(at(0) + 59, "ns", "gone", group="job", end_reason="reclaimed", removed=True)
    story.pod(at(1), "ns", "stopping", group="job", end_reason="preempted", **DELETING)
    story.pod(at(1), "ns", "done", group="job", phase="Succeeded", end_reason="completed")
    story.listing += 1
    story.relisted(at(1), "Pod", ["Pod-ns-stopping", "Pod-ns-running"], at(0) + 90)
    await ledger.tell(story)
    async with ledger.database.snapshot() as connection:
        pods = await stopped_pods(connection, "ns", [("test", "job")], 10)
    assert [run_of(pod, at(1)).summary for pod in pods] == [
        "preempted and still stopping, after running 1 h",
        "evicted at or after 2026-03-01T00:01:30Z, after running at least 1 min 30 s",
        "reclaimed at 2026-03-01T00:00:59Z, after running 59 s",
    ]
