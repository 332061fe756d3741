"""Clusters for the pure reasoning of `plan` and `doctor`."""

from dataclasses import replace

from queueledger.domain.planning.snapshot import Snapshot
from queueledger.domain.planning.steps import applied
from queueledger.domain.quantities import NANO
from queueledger.domain.scheduling.config import CONFIG_KEY
from queueledger.domain.scheduling.state import Group, Node, Pod
from queueledger.sandbox.initial_objects import GPU_NODES
from tests.support.objects import GPU
from tests.support.queues import ALLOWED
from tests.support.scheduling import SHIPPED

TYPE = {"apiVersion": "scheduling.volcano.sh/v1beta1"}
NODES = [Node.of(each) for each in GPU_NODES]


def queue(name, allowed="", **spec):
    metadata = {"name": name} | ({"annotations": {ALLOWED: allowed}} if allowed else {})
    return {**TYPE, "kind": "Queue", "metadata": metadata, "spec": {"parent": "root", **spec}}


def namespace_queue(name, parent, **spec):
    metadata = {"name": name, "namespace": "team"}
    return {
        **TYPE,
        "kind": "NamespaceQueue",
        "metadata": metadata,
        "spec": {"parent": parent, **spec},
    }


def config_map(text):
    metadata = {"name": "scheduler", "namespace": "volcano-system"}
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": metadata,
        "data": {CONFIG_KEY: text},
    }


def cluster(*queues, config=SHIPPED, running=(), waiting=(), **more):
    """`running` and `waiting` name the queue of each job. A job needs a whole Node."""
    groups, pods, users = [], [], {}
    for at, name in enumerate([*running, *waiting]):
        node = NODES[at].name if at < len(running) else ""
        key, request = ("team", f"{name}-{at}"), {GPU: 8 * NANO}
        phase = "Running" if node else "Pending"
        groups.append(Group(key, name, 1, request, phase, job=key[1]))
        pods += [Pod(key, "", key[1], request | {"pods": NANO}, node, {}, phase, False)] * bool(
            node
        )
        users[name] = {"team"}
    objects = {
        each["metadata"]["name"]: {"status": {"state": "Open"}, **each}
        for each in (queue("default"), *queues)
    }
    return Snapshot(config_map(config), objects, NODES, groups, pods, users=users, **more)


def states_along(snapshot, steps):
    """The cluster after each write that kubectl would make."""
    for manifest in (each for step in steps for each in step.objects):
        name = manifest["metadata"]["name"]
        if manifest["kind"] == "ConfigMap":
            snapshot = replace(snapshot, config_map=applied(snapshot.config_map, {}, manifest))
        else:
            live = snapshot.queue_objects.get(name, {"status": {"state": "Open"}})
            snapshot = snapshot.with_queues({name: applied(live, {}, manifest)})
        yield snapshot


def after(snapshot, report):
    assert not report.blockers
    return [snapshot, *states_along(snapshot, report.steps)][-1]
