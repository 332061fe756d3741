"""Tenants' queues and the ledger together, with the service as a process."""

import asyncio
import json
import time

import pytest

from queueledger.domain.instants import HOUR, instant_text
from queueledger.embedded.process import free_port
from queueledger.kube.crd_mode import Mode
from queueledger.kube.resources import (
    BUDGETS,
    JOBS,
    MUTATING_WEBHOOKS,
    NAMESPACE_USAGES,
    POLICIES,
    QUEUES,
)
from queueledger.sandbox.stand_ins import StandInQueueController
from tests.support.objects import GPU, run_pod
from tests.support.queues import ALLOWED, Site, gpus, job
from tests.support.waiting import eventually


@pytest.mark.slow
async def test_a_childs_guarantee_is_not_charged_to_its_parent_again(
    new_api_server, database_url, tmp_path
):
    async with (
        new_api_server() as server,
        Site(server, tmp_path) as site,
        StandInQueueController(site.admin),
    ):
        async with site.service(database_url=database_url) as service:
            team, parent = await site.tenant(), await site.parent(**gpus(8, 8, 8))
            await team.ready("top", parent, **gpus(8, 8, 8))
            for name in ("a", "b"):
                await team.ready(name, "top", **gpus(8, 4, 4))
            await service.caught_up()
            start = int(time.time())
            await asyncio.sleep(2)
            await service.caught_up()
            window = {"from_": instant_text(start), "to": instant_text(start + 2)}
            report = await service.get("usage", basis="guaranteed", by="queue", **window)
            seconds = {row["queue"]: row["usage"][GPU] for row in report["rows"]}
            assert seconds == {f"{team.name}/a": "8", f"{team.name}/b": "8"}

        # Nothing listens on these ports: the stores are down from the start.
        down = site.service(
            database_url=f"postgresql://nobody@127.0.0.1:{free_port()}/ledger",
            kafka_bootstrap=f"127.0.0.1:{free_port()}",
        )
        await down.start(probe="/healthz")
        try:
            mirror = (await team.ready("c", "top"))["mirror"]
            admitted = await team.client.create(JOBS, job(team.name, "train", "namespace/c"))
            assert admitted["spec"]["queue"] == mirror
            assert not await down.answers("/readyz")
            await team.submit("namespace/c")
            await eventually(lambda: counted(team), (1, 1, 1))
        finally:
            await down.kill()

        async with site.service(roles=["reconciler", "admission"]):
            await team.submit("namespace/a")
            await eventually(lambda: counted(team), (1, 2, 2))


async def counted(team):
    """PodGroups without a phase: in one leaf, in its parent, and in the whole namespace."""
    usage = await team.site.admin.get(NAMESPACE_USAGES, "current", team.name)
    shown = await team.get("c"), await team.get("top"), usage or {"status": {}}
    return tuple(each["status"].get("unknown") for each in shown)


@pytest.mark.slow
async def test_the_default_process_watches_each_kind_once_beside_the_collector(
    new_api_server, database_url, tmp_path
):
    async def watches():
        async with await site.admin.open("GET", "/metrics") as response:
            lines = (await response.text()).splitlines()
        held = [line for line in lines if line.startswith("apiserver_longrunning_requests{")]
        return sum(int(line.rpartition(" ")[2]) for line in held if 'verb="WATCH"' in line)

    async def steady():
        """A watch that is being renewed is missed, or counted twice."""
        seen = set()
        for _ in range(4):
            seen.add(await watches())
            await asyncio.sleep(0.5)
        return len(seen) == 1 and seen.pop()

    async with new_api_server() as server, Site(server, tmp_path) as site:
        own = await eventually(steady)
        async with site.service(database_url=database_url, watch_seconds=30):
            # Eleven of the collector's, 12 of the shared cache's, and one in the API's process.
            await eventually(steady, own + 24)
            budget = {"tenant": "vision", "limits": {"hours": {"cpu": "1"}}}
            await site.admin.create(BUDGETS, {"metadata": {"name": "first"}, "spec": budget})
            await eventually(steady, own + 25)  # Admission now follows the BudgetBlock.


async def test_native_mode_keeps_the_same_ledger_and_writes_no_queue(
    new_api_server, shared_data, database_url, tmp_path
):
    crds = [json.loads(path.read_text()) for path in (shared_data / "crds/pr5590").glob("*.json")]
    async with (
        new_api_server(crds) as server,
        Site(server, tmp_path) as site,
        site.service(database_url=database_url) as service,
    ):
        assert site.mode is Mode.NATIVE
        team = await site.tenant()
        metadata = {"name": "pool", "annotations": {ALLOWED: "*"}}
        await site.admin.create(
            QUEUES, {"metadata": metadata, "spec": {"allowedNamespaces": ["*"]}}
        )
        created = await team.create("main", "cluster/pool", **gpus(8))
        queues = await site.admin.list(QUEUES)
        assert (await team.submit("namespace/main", "train"))["spec"]["queue"] == "namespace/main"
        start = int(time.time()) - 2 * HOUR
        await run_pod(site.admin, team.name, "w", {GPU: "2"}, start, start + HOUR, group="train")
        await service.caught_up()

        window = {"from_": instant_text(start), "to": instant_text(start + HOUR)}
        rows = (await service.get("usage", by="queue", **window))["rows"]
        assert [(row["queue"], row["usage"][GPU]) for row in rows] == [
            (f"{team.name}/main", "7200")
        ]
        await eventually(lambda: site.admin.get(NAMESPACE_USAGES, "current", team.name))
        assert await team.get("main") == created
        assert await site.admin.list(QUEUES) == queues
        assert await site.admin.get(POLICIES, "queueledger-sealed") is None
        assert await site.admin.get(MUTATING_WEBHOOKS, "workloads.queueledger.io") is None
