"""What a Pod's fact says, and what it never holds."""

import time

import msgspec
import pytest

from queueledger.collector.nodes import NodeInfo
from queueledger.collector.pod_schema import Pod
from queueledger.collector.pods import pod_fact
from queueledger.domain.accounting.pod_lifecycle import check_pod
from queueledger.domain.instants import instant_text
from queueledger.settings import Settings

SETTINGS = Settings(labels=["team"])
METADATA = {"name": "p", "uid": "u", "resourceVersion": "1", "creationTimestamp": instant_text(1)}


def container(name="main", sidecar=False, **requests):
    policy = {"restartPolicy": "Always"} if sidecar else {}
    return {"name": name, "resources": {"requests": requests}, **policy}


def ended(name, at, code=0):
    return {
        "name": name,
        "state": {"terminated": {"exitCode": code, "finishedAt": instant_text(at)}},
    }


def waiting(name):
    return {"name": name, "state": {"waiting": {}}}


def fact_of(spec, status=None, metadata=None):
    body = {"metadata": METADATA | (metadata or {}), "spec": spec, "status": status or {}}
    return pod_fact(msgspec.convert(body, Pod), NodeInfo(), "", SETTINGS, [])


@pytest.mark.parametrize(
    ("spec", "cpu"),
    [
        ({"containers": [container(cpu="500m"), container("b", cpu="1")]}, "1.5"),
        ({"initContainers": [container("init", cpu="4")]}, "4"),
        ({"initContainers": [container("side", True, cpu="2")]}, "3"),
        ({"initContainers": [container("side", True, cpu="2"), container("init", cpu="4")]}, "6"),
        ({"initContainers": [container("init", cpu="4"), container("side", True, cpu="2")]}, "4"),
        ({"overhead": {"cpu": "250m"}}, "1.25"),
        ({"resources": {"requests": {"cpu": "8"}}, "overhead": {"cpu": "1"}}, "9"),
    ],
)
def test_the_effective_request_is_the_schedulers(spec, cpu):
    assert fact_of({"containers": [container(cpu="1")], **spec}).requests == {"cpu": cpu}


@pytest.mark.parametrize(
    ("asked", "reason", "cpu"), [("1", "", "2"), ("4", "Deferred", "4"), ("400", "Infeasible", "2")]
)
def test_a_resize_counts_only_once_the_node_has_acted_or_can(asked, reason, cpu):
    status = {
        "conditions": [{"type": "PodResizePending", "status": "True", "reason": reason}],
        "containerStatuses": [{**waiting("main"), "resources": {"requests": {"cpu": "2"}}}],
    }
    assert fact_of({"containers": [container(cpu=asked)]}, status).requests == {"cpu": cpu}


@pytest.mark.parametrize(
    ("asked", "reason", "cpu"),
    [("1", "", "4"), ("8", "Deferred", "8"), ("1000", "Infeasible", "4")],
)
def test_so_does_a_resize_of_pod_level_requests(asked, reason, cpu):
    spec = {"containers": [container(memory="1")], "resources": {"requests": {"cpu": asked}}}
    status = {
        "conditions": [{"type": "PodResizePending", "status": "True", "reason": reason}],
        "resources": {"requests": {"cpu": "4", "memory": "1"}},
        "allocatedResources": {"cpu": "4", "memory": "1"},
    }
    assert fact_of(spec, status).requests == {"cpu": cpu, "memory": "1"}


def test_a_mirror_pod_is_charged_from_its_own_creation():
    scheduled = {"type": "PodScheduled", "status": "True", "lastTransitionTime": instant_text(9)}
    spec, status = {"containers": [container()]}, {"conditions": [scheduled]}
    node = {"ownerReferences": [{"kind": "Node", "name": "node-1", "controller": True}]}
    assert fact_of(spec, status).scheduled_at == 9
    assert fact_of(spec, status, node).scheduled_at is None


def test_vgpu_memory_is_held_on_each_vgpu():
    shares = {"volcano.sh/vgpu-number": "2", "volcano.sh/vgpu-memory": "3k"}
    requests = fact_of({"containers": [container(**shares)]}).requests
    assert requests == {"volcano.sh/vgpu-number": "2", "volcano.sh/vgpu-memory": "6000"}


@pytest.mark.parametrize(
    ("init", "main", "finished_at"),
    [
        ([ended("init", 10)], [ended("a", 50), ended("b", 90, 1)], 90),
        ([ended("init", 10, 1)], [waiting("a"), waiting("b")], 10),
        ([ended("init", 10)], [waiting("a"), waiting("b")], None),
        ([ended("init", 10)], [ended("a", 50), {"name": "b", "state": {"running": {}}}], None),
        ([ended("init", 10)], [ended("a", 50), ended("b", 0)], None),
        ([], [], None),
    ],
    ids=["last", "init failed", "no image", "still running", "unknown time", "rejected"],
)
def test_a_pod_has_its_own_end_only_when_every_container_is_accounted_for(init, main, finished_at):
    spec = {"initContainers": [container("init")], "containers": [container("a"), container("b")]}
    status = {"phase": "Failed", "initContainerStatuses": init, "containerStatuses": main}
    assert fact_of(spec, status).finished_at == finished_at


def test_only_allow_listed_text_is_kept():
    secret = {"env": [{"name": "KEY", "value": "hunter2"}], "args": ["hunter2"]}
    metadata = {
        "labels": {"team": "vision", "key": "hunter2"},
        "annotations": {
            "kubectl.kubernetes.io/last-applied-configuration": "hunter2",
            "volcano.sh/preemptable": "tr\0ue",
        },
    }
    fact = fact_of({"containers": [container() | secret]}, metadata=metadata)
    assert b"hunter2" not in msgspec.json.encode(fact)
    assert fact.labels == {"team": "vision"}
    assert fact.annotations == {"volcano.sh/preemptable": "tr\ufffdue"}


@pytest.mark.parametrize(
    "requests",
    [
        [{"example.com/x": "1e30"}] * 2,
        [{"volcano.sh/vgpu-number": "1e15", "volcano.sh/vgpu-memory": "1e18"}],
        [{"volcano.sh/vgpu-number": "1e30"}],
    ],
    ids=["sum", "product", "share"],
)
def test_a_total_over_the_limit_leaves_the_rest_of_the_pod_charged(requests):
    """A kubelet ignores an extended resource that its node lacks, so such a pod runs."""
    containers = [container(str(n), **each) for n, each in enumerate([*requests, {"cpu": "8"}])]
    body = {"metadata": METADATA, "spec": {"nodeName": "n", "containers": containers}, "status": {}}
    problems = []
    fact = pod_fact(msgspec.convert(body, Pod), NodeInfo(), "", SETTINGS, problems)
    check_pod(fact)
    assert (fact.requests | fact.shares)["cpu"] == "8"
    [problem] = problems
    assert "more than the limit of 1e30" in problem


def test_thousands_of_sidecars_do_not_stall_the_collector():
    sidecars = [container(str(n), True, **{f"example.com/r{n}": "1"}) for n in range(5000)]
    began = time.process_time()
    assert len(fact_of({"containers": [], "initContainers": sidecars}).requests) == 5000
    assert time.process_time() - began < 1
