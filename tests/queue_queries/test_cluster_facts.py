"""What `why` reads from the API server, with only the rules of the API role."""

from contextlib import aclosing

import pytest

from queueledger.api.node_watch import NodeWatch
from queueledger.domain.quantities import NANO
from queueledger.domain.queues.waiting_reasons import closing_causes
from queueledger.installation.manifest_files import manifests
from queueledger.kube.client import Cluster
from queueledger.kube.resources import CLUSTER_ROLES, NODES, PODS
from queueledger.queue_queries.waiting_pod import read_waiting_pod
from queueledger.sandbox.initial_objects import gpu_node
from tests.support.objects import GPU, create_namespace, pod, set_pod_status, token_of
from tests.support.queues import CLUSTER_BINDINGS, refusal
from tests.support.waiting import eventually

ROLE = "queueledger-api"


@pytest.fixture(scope="module")
async def clients(new_api_server, tmp_path_factory):
    """An administrator's and the API role's."""
    async with new_api_server() as server, Cluster.connect(server.kubeconfig) as admin:
        await create_namespace(admin, "team")
        await admin.create(NODES, gpu_node("node-1", "H100"))
        (role,) = (each for each in manifests("roles") if each["metadata"]["name"] == ROLE)
        await admin.create(CLUSTER_ROLES, role)
        binding = {
            "metadata": {"name": ROLE},
            "roleRef": {"apiGroup": CLUSTER_ROLES.group, "kind": "ClusterRole", "name": ROLE},
            "subjects": [{"kind": "ServiceAccount", "namespace": "default", "name": "api"}],
        }
        await admin.create(CLUSTER_BINDINGS, binding)
        path = tmp_path_factory.mktemp("api") / "kubeconfig"
        async with Cluster.connect(
            server.write_kubeconfig(path, await token_of(admin, "api"))
        ) as api:
            await eventually(lambda: refusal(api.list(NODES)), "")
            yield admin, api


async def test_nodes_and_the_pods_that_the_ledger_does_not_record(clients):
    admin, api = clients
    await admin.create(PODS, pod("team", "recorded", {GPU: "1"}))
    await admin.create(PODS, pod("team", "foreign", {GPU: "2"}, schedulerName="default-scheduler"))
    async with aclosing(NodeWatch(api, ["volcano"], f"{GPU}.product")) as watch:

        async def seen():
            return {
                name: (each.allocatable[GPU], each.foreign.get(GPU, 0), each.is_schedulable)
                for name, each in (await watch.states()).items()
            }

        await eventually(seen, {"node-1": (8 * NANO, 2 * NANO, True)})
        await set_pod_status(admin, "team", "foreign", {"phase": "Succeeded"})
        await admin.patch(NODES, "node-1", {"spec": {"unschedulable": True}})
        await admin.create(NODES, gpu_node("node-2", "H100", 4))
        await eventually(seen, {"node-1": (8 * NANO, 0, False), "node-2": (4 * NANO, 0, True)})
        await admin.delete(NODES, "node-2")
        await eventually(seen, {"node-1": (8 * NANO, 0, False)})


async def test_gates_selectors_and_the_schedulers_message(clients):
    admin, api = clients

    async def causes(name, **spec):
        await admin.create(PODS, pod("team", name, {GPU: "1"}, node="", **spec))
        if name == "tainted":
            said = {"type": "PodScheduled", "status": "False", "message": "0/1 nodes: taint"}
            await set_pod_status(admin, "team", name, {"conditions": [said]})
        found = closing_causes([], "", await read_waiting_pod(api, "team", name))
        return [(each.reason, each.message.rpartition(" ")[2]) for each in found]

    product = "nvidia.com/gpu.product"
    assert await causes("gated", schedulingGates=[{"name": "a.io/b"}]) == [
        ("SchedulingGated", "a.io/b.")
    ]
    assert await causes("typo", nodeSelector={product: "H1OO"}) == [
        ("NoMatchingNode", f"{product}=H1OO.")
    ]
    assert await causes("tainted", nodeSelector={product: "H100"}) == [
        ("SchedulerMessage", "taint")
    ]
    assert await read_waiting_pod(api, "team", "absent") is None
