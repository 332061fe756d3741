"""Each status here is what the named component writes, in Volcano 1.15 or Kubernetes 1.36."""

import pytest

from queueledger.domain.instants import instant_text
from tests.collector.test_pods import container, ended, fact_of

DELETED = {"deletionTimestamp": instant_text(130), "deletionGracePeriodSeconds": 30}


def target(reason, status="True"):
    return {"type": "DisruptionTarget", "status": status, "reason": reason}


def unready(reason="", message=""):
    return {"type": "Ready", "status": "False", "reason": reason, "message": message}


def volcano(action):
    note = unready("Evict", f"Pod is evicted, because of {action}")
    return {"conditions": [note, target("PreemptionByScheduler")]}


def kubelet(reason):
    return {"phase": "Failed", "reason": reason, "conditions": [target("TerminationByKubelet")]}


def tainted(*conditions):
    return {"conditions": [*conditions, target("DeletionByTaintManager")]}


def finished(phase, at):
    return {"phase": phase, "containerStatuses": [ended("main", at)]}


@pytest.mark.parametrize(
    ("status", "metadata", "reason"),
    [
        ({}, {}, ""),
        ({"phase": "Succeeded"}, {}, "completed"),
        ({"phase": "Failed"}, {}, "failed"),
        ({"phase": "Failed", "reason": "DeadlineExceeded"}, {}, "failed"),
        ({}, DELETED, "deleted"),
        (finished("Succeeded", 99), DELETED, "completed"),
        (finished("Succeeded", 101), DELETED, "deleted"),
        (finished("Failed", 100), DELETED, "deleted"),
        (volcano("reclaim"), {}, ""),
        (volcano("reclaim") | {"phase": "Succeeded"}, {}, "completed"),
        (volcano("reclaim"), DELETED, "reclaimed"),
        (volcano("gangreclaim"), DELETED, "reclaimed"),
        (volcano("preempt"), DELETED, "preempted"),
        (volcano("gangpreempt"), DELETED, "preempted"),
        (volcano("shuffle"), DELETED, "evicted"),
        ({"conditions": [target("PreemptionByScheduler")]}, DELETED, "preempted"),
        ({"conditions": [target("EvictionByEvictionAPI")]}, DELETED, "evicted"),
        ({"conditions": [target("EvictionByEvictionAPI", "False")]}, DELETED, "deleted"),
        ({"conditions": [target("DeletionByDeviceTaintManager")]}, DELETED, "evicted"),
        ({"phase": "Failed", "conditions": [target("DeletionByPodGC")]}, {}, "node-lost"),
        (tainted(unready()), DELETED, "node-lost"),
        (tainted(unready("ContainersNotReady")), DELETED, "evicted"),
        (tainted(), DELETED, "evicted"),
        (kubelet("Evicted"), {}, "evicted"),
        (kubelet("Preempting"), {}, "preempted"),
        (kubelet("Terminated"), {}, "node-lost"),
    ],
)
def test_the_reason_that_one_version_of_a_pod_shows(status, metadata, reason):
    spec = {"containers": [container(cpu="1")], "nodeName": "node-1"}
    assert fact_of(spec, {"phase": "Running", **status}, metadata).end_reason == reason


def test_a_pod_that_never_ran_has_none():
    assert fact_of({"containers": [container(cpu="1")]}, {}, DELETED).end_reason == ""
