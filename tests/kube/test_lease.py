import asyncio

from queueledger.kube.client import Cluster
from queueledger.kube.leader_election import Election
from tests.support.objects import unique
from tests.support.waiting import eventually


async def test_a_leader_that_cannot_renew_stops_before_another_starts(api_server, cluster):
    namespace, history = unique("leases"), []

    def candidate(client, name):
        async def work():
            history.append(f"{name} starts")
            try:
                await asyncio.Event().wait()
            finally:
                history.append(f"{name} stops")

        return asyncio.create_task(Election(client, namespace, "lease", seconds=3).run(work))

    async def hang(*_, **__):
        await asyncio.Event().wait()

    async with Cluster.connect(api_server.kubeconfig) as failing:
        first = candidate(failing, "first")
        await eventually(lambda: history)
        second = candidate(cluster, "second")
        failing.open = hang
        await eventually(lambda: history, ["first starts", "first stops", "second starts"])
        for task in (first, second):
            task.cancel()
        await asyncio.wait([first, second])
    lease = await cluster.request(
        "GET", f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/lease"
    )
    assert not lease["spec"].get("holderIdentity")
