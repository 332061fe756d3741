from datetime import datetime, timedelta

import pytest

from queueledger.kube.client import Cluster
from queueledger.kube.resources import (
    COMMANDS,
    CONFIG_MAPS,
    JOBS,
    NAMESPACES,
    POD_GROUPS,
    PODS,
    QUEUES,
)
from queueledger.sandbox.initial_objects import add_nodes
from queueledger.sandbox.stand_ins import (
    EXIT_CODE,
    GROUP_NAME,
    RUN_SECONDS,
    StandInKubelet,
    StandInScheduler,
)
from tests.sandbox.support import GPU, pod, reaches, reference, vanishes


@pytest.fixture(scope="module")
async def own_cluster(new_api_server):
    """The stand-in scheduler writes to every Queue, so it stays off the shared cluster."""
    async with new_api_server() as server, Cluster.connect(server.kubeconfig) as cluster:
        await add_nodes(cluster)
        async with StandInKubelet(cluster), StandInScheduler(cluster):
            yield cluster


async def test_a_bound_pod_runs_for_its_seconds(cluster, namespace):
    annotations = {RUN_SECONDS: "1", EXIT_CODE: "7"}
    async with StandInKubelet(cluster, namespace=namespace):
        await cluster.create(PODS, pod(namespace, "unbound", annotations=annotations))
        await cluster.create(PODS, pod(namespace, "bound", annotations=annotations, nodeName="n"))
        ended = await reaches(cluster, PODS, "bound", namespace, phase="Failed")
        assert (await cluster.get(PODS, "unbound", namespace))["status"]["phase"] == "Pending"
    await cluster.request("DELETE", PODS.path(namespace))
    state = ended["status"]["containerStatuses"][0]["state"]["terminated"]
    start, end = (datetime.fromisoformat(state[key]) for key in ("startedAt", "finishedAt"))
    assert (end - start, state["exitCode"]) == (timedelta(seconds=1), 7)


@pytest.mark.parametrize("policy", ["Background", "Foreground"])
async def test_a_pod_goes_with_its_owner(cluster, namespace, policy):
    async with StandInKubelet(cluster, namespace=namespace):
        job = await cluster.create(JOBS, {"metadata": {"name": "job", "namespace": namespace}})
        await cluster.create(PODS, pod(namespace, "owned", owners=[job], nodeName="n"))
        await reaches(cluster, PODS, "owned", namespace, phase="Running")
        await cluster.delete(JOBS, "job", namespace, propagationPolicy=policy)
        assert await vanishes(cluster, PODS, "owned", namespace)


async def test_a_deleted_namespace_is_emptied_and_removed(cluster, namespace):
    async with StandInKubelet(cluster, namespace=namespace):
        await cluster.create(CONFIG_MAPS, {"metadata": {"name": "notes", "namespace": namespace}})
        await cluster.create(PODS, pod(namespace, "worker", nodeName="n"))
        await reaches(cluster, PODS, "worker", namespace, phase="Running")
        await cluster.delete(NAMESPACES, namespace)
        await vanishes(cluster, NAMESPACES, namespace)
    assert await cluster.list(CONFIG_MAPS, namespace) == await cluster.list(PODS, namespace) == []


async def add_queue(cluster, name, **spec):
    await cluster.create(QUEUES, {"metadata": {"name": name}, "spec": spec})
    return await reaches(cluster, QUEUES, name, state="Open")


async def submit(cluster, name, queue, pods, **pod_spec):
    spec = {"queue": queue, "minMember": pods, "minResources": {GPU: str(pods)}}
    metadata = {"name": name, "namespace": "default"}
    await cluster.create(POD_GROUPS, {"metadata": metadata, "spec": spec})
    for index in range(pods):
        body = pod("default", f"{name}-{index}", annotations={GROUP_NAME: name}, **pod_spec)
        await cluster.create(PODS, body)


async def test_a_parents_capability_holds_back_a_siblings_group(own_cluster):
    cluster = own_cluster
    await add_queue(cluster, "lab", capability={GPU: "3"})
    await add_queue(cluster, "left", parent="lab")
    await add_queue(cluster, "right", parent="lab")
    await submit(cluster, "first", "left", 2, nodeSelector={f"{GPU}.product": "NVIDIA-H100"})
    await reaches(cluster, POD_GROUPS, "first", "default", phase="Running", running=2)
    await reaches(cluster, QUEUES, "lab", allocated={GPU: "2", "pods": "2"})
    assert (await cluster.get(PODS, "first-0", "default"))["spec"]["nodeName"].startswith("h100")

    await submit(cluster, "second", "right", 2)
    await reaches(cluster, POD_GROUPS, "second", "default", phase="Pending")
    for name in ("first-0", "first-1"):
        finish = {"metadata": {"annotations": {RUN_SECONDS: "0"}}}
        await cluster.patch(PODS, name, finish, namespace="default")
    await reaches(cluster, POD_GROUPS, "first", "default", phase="Completed", succeeded=2)
    await reaches(cluster, POD_GROUPS, "second", "default", phase="Running", running=2)


async def test_commands_close_and_open_a_queue(own_cluster):
    cluster = own_cluster
    queue = await add_queue(cluster, "door")

    async def command(action):
        metadata = {"name": action.lower(), "namespace": "default"}
        body = {"metadata": metadata, "action": action, "target": reference(queue)}
        await cluster.create(COMMANDS, body)
        await vanishes(cluster, COMMANDS, **metadata)

    await submit(cluster, "tenant", "door", 0)
    await reaches(cluster, POD_GROUPS, "tenant", "default", phase="Completed")
    await command("CloseQueue")
    await reaches(cluster, QUEUES, "door", state="Closing")
    await cluster.delete(POD_GROUPS, "tenant", "default")
    await reaches(cluster, QUEUES, "door", state="Closed")
    await command("OpenQueue")
    assert (await cluster.get(QUEUES, "door"))["status"]["state"] == "Open"
