"""The same facts and usage on every version of Volcano's own schemas, installed while we run."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from queueledger.collector.watch_loop import run_collector
from queueledger.domain.accounting.facts import Condition, ExtendCluster
from queueledger.domain.accounting.records import decode_record
from queueledger.kube.client import Cluster
from queueledger.kube.resources import CRDS, POD_GROUPS, QUEUES
from queueledger.sandbox.initial_objects import install_crds
from queueledger.settings import Settings
from queueledger.store.completeness import complete_through
from tests.support.objects import GPU, create_group, create_namespace, run_pod, unique
from tests.support.story import at
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
async def bare(new_api_server):
    async with new_api_server(crds=()) as server, Cluster.connect(server.kubeconfig) as cluster:
        yield cluster


@asynccontextmanager
async def collecting(cluster, ledger):
    task = asyncio.create_task(run_collector(cluster, ledger.log, Settings(watch_seconds=1)))
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


@pytest.mark.parametrize("version", ["v1.7.0", "v1.9.0", "v1.12.4", "v1.15.1", "pr5590"])
async def test_facts_and_usage_on_volcanos_schema(shared_data, bare, ledger, version):
    folder = shared_data / "crds" / version
    crds = [json.loads((folder / f"{name}.json").read_text()) for name in ("queues", "podgroups")]
    namespace = await create_namespace(bare, unique("ns"))
    # Volcano's schema refuses a NamespaceQueue's short name from v1.14 on.
    reference = f"nq.{namespace}.train" if version == "v1.15.1" else "namespace/train"

    async def watermark():
        async with ledger.database.snapshot() as connection:
            return await complete_through(connection)

    async def facts():
        rows = await ledger.query("SELECT record FROM records WHERE link = 'subject'")
        return {record.kind: record for record in (decode_record(row[0]) for row in rows)}

    async with collecting(bare, ledger):
        await eventually(watermark)
        await install_crds(bare, crds)
        await create_queue(bare)
        await create_group(
            bare,
            namespace,
            "subject",
            reference,
            minMember=2,
            minTaskMember={"worker": 2},
            minResources={"cpu": "1500m"},
            priorityClassName="urgent",
        )
        condition = {"type": "Scheduled", "status": "True", "reason": "ready", "transitionID": "1"}
        status = {"status": {"phase": "Running", "conditions": [condition]}}
        await bare.patch(POD_GROUPS, "subject", status, namespace=namespace)
        await run_pod(bare, namespace, "pod", {GPU: "2"}, at(0), at(3), group="subject")

        async def complete():
            found = await facts()
            return len(found) == 3 and found["PodGroup"].fact.phase and found["Queue"].fact.state

        await eventually(complete)
        await eventually(
            lambda: ledger.gpu_hours("queue", namespace=namespace), {f"{namespace}/train": 6}
        )
        found = await facts()
        queue, group = found["Queue"].fact, found["PodGroup"].fact
        assert (queue.weight, queue.reclaimable) == (3, False)
        assert (queue.capability, queue.guarantee) == ({"memory": str(10**16)}, {"cpu": "2"})
        assert queue.extend_clusters == [ExtendCluster("east", 2, {"cpu": "8"})]
        assert (queue.reserved_nodes, queue.reservation) == (["node-1"], {"cpu": "1"})
        assert (group.min_member, group.min_task_member) == (2, {"worker": 2})
        assert (group.priority_class, group.min_resources) == ("urgent", {"cpu": "1.5"})
        assert group.conditions == [Condition("Scheduled", "True", "ready")]

        for crd in crds:
            await bare.delete(CRDS, crd["metadata"]["name"])

        async def ended():
            return all(record.removed for kind, record in (await facts()).items() if kind != "Pod")

        await eventually(ended)
        for crd in crds:
            await eventually(lambda crd=crd: bare.get(CRDS, crd["metadata"]["name"]), None)
    await bare.request("DELETE", f"/api/v1/namespaces/{namespace}/pods/pod")


async def test_a_shortened_mirror_name_without_the_crd_stops_nothing(cluster, ledger):
    namespace, queue = await create_namespace(cluster, unique("ns")), "nq." + "x" * 60
    await create_group(cluster, namespace, "odd", queue)
    await run_pod(cluster, namespace, "pod", {GPU: "1"}, at(0), at(1), group="odd")
    async with collecting(cluster, ledger):
        await eventually(lambda: ledger.gpu_hours("queue", namespace=namespace), {queue: 1})


async def create_queue(cluster):
    spec = {
        "weight": 3,
        "reclaimable": False,
        "capability": {"memory": "10P"},
        "guarantee": {"resource": {"cpu": 2}},
        "extendClusters": [{"name": "east", "weight": 2, "capacity": {"cpu": "8"}}],
    }
    await cluster.create(QUEUES, {"metadata": {"name": "subject"}, "spec": spec})
    reservation = {"nodes": ["node-1"], "resource": {"cpu": "1"}}
    status = {"state": "Open", "allocated": {}, "reservation": reservation}
    await cluster.patch(QUEUES, "subject", {"status": status}, subresource="status")
