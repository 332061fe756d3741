"""The size of the backlog, and which checkpoints it may be written after."""

import json
import random
import uuid
from datetime import UTC, datetime

import pytest

from benchmarks.recording import GROUP, NAME, NAMESPACE, NODE, record_life
from queueledger.collector.change_tracker import Tracker, WatchPosition
from queueledger.collector.checkpoint import BacklogStart, Checkpoint
from queueledger.collector.invented_names import InventedNames, NameState
from queueledger.collector.kinds import WatchedKinds
from queueledger.collector.outbox import BATCH_BYTES, Outbox
from queueledger.domain.accounting.events import Unreadable
from queueledger.domain.instants import HOUR, instant_text
from queueledger.kube.client import Cluster
from queueledger.kube.list_watch import CaughtUp, read_lines
from queueledger.settings import Settings
from tests.support.objects import GPU
from tests.support.story import MARCH


async def drained(outbox):
    while outbox.events:
        batch = await outbox.oldest()
        outbox.acknowledge()
        yield batch.messages()


def group_life(pod_line):
    """The watch's lines for a PodGroup of the pod's own."""
    spec = {"minMember": 1, "queue": "default", "minResources": {"cpu": "8", GPU: "1"}}
    metadata = json.loads(pod_line)["object"]["metadata"] | {"name": GROUP, "annotations": {}}
    steps = ("ADDED", "Pending"), ("MODIFIED", "Inqueue"), ("MODIFIED", "Running")
    return [
        {"type": type, "object": {"metadata": metadata, "spec": spec, "status": {"phase": phase}}}
        for type, phase in (*steps, ("DELETED", "Completed"))
    ]


def template_of(line, number):
    """The line, with a place for each value that differs from pod to pod."""
    metadata = line["object"]["metadata"]
    metadata |= {"uid": "%(uid)s", "resourceVersion": f"%(version)s{number}"}
    text = json.dumps(line).replace(metadata["creationTimestamp"], "%(time)s")
    names = {NAMESPACE: "namespace", NAME: "pod", GROUP: "job", NODE: "node"}
    for recorded, key in names.items():
        text = text.replace(recorded, f"%({key})s")
    return text


@pytest.mark.slow
async def test_an_hour_of_ten_pods_a_second_takes_under_half_of_the_bound(new_api_server):
    """Each pod is as a real API server tells it, with random names and a PodGroup of its own."""
    async with new_api_server(crds=()) as server, Cluster.connect(server.kubeconfig) as cluster:
        lines = await record_life(cluster)
        kinds = WatchedKinds(cluster, Settings(), InventedNames(NameState({GPU}), print))
    outbox, rng, watches = Outbox("test", 4, MARCH * 1000), random.Random(1), []
    for name, life in ("Pod", map(json.loads, lines)), ("PodGroup", group_life(lines[0])):
        kind = kinds.kinds()[name]
        tracker = Tracker(kind, kinds, outbox, WatchPosition(scope=kind.scope), 5)
        watches.append((tracker, "\n".join(map(template_of, life, range(9), strict=False))))

    for number in range(10 * HOUR):
        now, job = MARCH + number / 10, f"train-{rng.getrandbits(40):x}"
        values = {"job": job, "pod": f"{job}-worker-0", "time": instant_text(int(now))}
        values |= {"namespace": f"team-{rng.randrange(500)}", "node": f"gpu-{rng.randrange(5000)}"}
        for tracker, template in watches:
            values |= {"uid": uuid.UUID(int=rng.getrandbits(128)), "version": 10**8 + number}
            [changes] = read_lines(tracker.kind.source, (template % values).encode())
            tracker.handle(CaughtUp(now), now)
            for item in changes.items:
                tracker.handle(type(changes)([item], changes.version), now + rng.random())

    print(f"{outbox.events:,} events in {outbox.size / 2**20:.1f} MiB")
    assert outbox.events == 9 * 10 * HOUR
    assert outbox.used < 0.5
    sizes = [[len(each.payload) for each in messages] async for messages in drained(outbox)]
    assert sum(map(len, sizes)) == 9 * 10 * HOUR
    assert max(map(sum, sizes)) <= BATCH_BYTES
    assert outbox.size == 0


async def test_a_batch_is_bounded_by_bytes_and_a_larger_event_goes_alone():
    outbox = Outbox("test", 1, 1)
    for tenths in (4, 4, 4, 15, 1):
        outbox.put(Unreadable("x" * (BATCH_BYTES * tenths // 10)), "", datetime.now(UTC))
    assert [len(messages) async for messages in drained(outbox)] == [2, 1, 1, 1]


def at(version, listing=1, through=100):
    return WatchPosition(version and str(version), listing, through)


NEVER_LISTED = WatchPosition()


@pytest.mark.parametrize(
    ("stored", "start", "listed", "follows"),
    [
        pytest.param(at(60), at(50), None, True, id="the copy was a little old"),
        pytest.param(at(40), at(50), None, False, id="the log has lost changes"),
        pytest.param(at(50, through=90), at(50), None, False, id="the log has lost a heartbeat"),
        pytest.param(at(60, 2), at(50), None, False, id="the log has a later list"),
        pytest.param(at(None), at(50), None, False, id="the log asks for a list"),
        pytest.param(NEVER_LISTED, at(50), None, False, id="the log is new"),
        pytest.param(at(60), at(50), at(70, 2), True, id="our list is newer"),
        pytest.param(at(80), at(50), at(70, 2), False, id="our list is older"),
        pytest.param(at(60), NEVER_LISTED, at(70, 2), True, id="no copy"),
        pytest.param(at(60, 3), NEVER_LISTED, at(70, 2), False, id="our list has a lower number"),
        pytest.param(at(60), NEVER_LISTED, at(None, 2), False, id="our list is unfinished"),
    ],
)
def test_a_backlog_follows_only_a_checkpoint_that_it_continues(stored, start, listed, follows):
    ours = BacklogStart(Checkpoint(2, {"Pod": start}), {"Pod": listed} if listed else {})
    assert ours.follows(Checkpoint(1, {"Pod": stored})) == follows


@pytest.mark.parametrize("other", [{"epoch": 3}, {"identity": "theirs"}, {"witnessed": 8}])
def test_nor_a_later_leaders_another_clusters_or_one_from_before_an_etcd_restore(other):
    ours = BacklogStart(Checkpoint(2, {"Pod": at(50)}, "ours", 7))
    stored = {"epoch": 1, "watches": {"Pod": at(50)}, "identity": "ours", "witnessed": 7}
    assert ours.follows(Checkpoint(**stored))
    assert not ours.follows(Checkpoint(**stored | other))
