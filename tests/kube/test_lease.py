import asyncio

from queueledger.kube.client import Cluster
from queueledger.kube.leader_election import Election
from tests.support.objects import unique
from tests.support.waiting import eventually


def candidate(election, name, history):
    async def work():
        history.append(f"{name} starts")
        try:
            await asyncio.Event().wait()
        finally:
            history.append(f"{name} stops")

    return asyncio.create_task(election.run(work))


async def hang(*_, **__):
    await asyncio.Event().wait()


async def test_a_leader_that_cannot_renew_stops_before_another_starts(api_server, cluster):
    namespace, history = unique("leases"), []

    async with Cluster.connect(api_server.kubeconfig) as failing:
        first = candidate(Election(failing, namespace, "lease", seconds=3), "first", history)
        await eventually(lambda: history)
        second = candidate(Election(cluster, namespace, "lease", seconds=3), "second", history)
        failing.open = hang
        await eventually(lambda: history, ["first starts", "first stops", "second starts"])
        for task in (first, second):
            task.cancel()
        await asyncio.wait([first, second])
    lease = await cluster.request(
        "GET", f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/lease"
    )
    assert not lease["spec"].get("holderIdentity")


async def test_a_fenced_leader_goes_on_until_it_sees_a_rival(api_server, cluster):
    namespace, history = unique("leases"), []

    async with Cluster.connect(api_server.kubeconfig) as failing:
        election = Election(failing, namespace, "lease", seconds=3, fenced=True)
        first = candidate(election, "first", history)
        await eventually(lambda: history)
        failing.open = hang
        rival = Election(cluster, namespace, "lease", seconds=3, fenced=True)
        second = candidate(rival, "second", history)
        await eventually(lambda: history, ["first starts", "second starts"])
        confirming = asyncio.create_task(election.confirmed())
        del failing.open
        await eventually(lambda: history, ["first starts", "second starts", "first stops"])
        assert not confirming.done()
        for task in (confirming, first, second):
            task.cancel()
        await asyncio.wait([confirming, first, second])
