"""End reasons and submitters under Volcano's own scheduler, controllers and webhooks."""

import asyncio

import pytest
import yaml

from queueledger.collector.authors import POLICY_DELAY_SECONDS
from queueledger.kube.resources import JOBS, PODS, PRIORITY_CLASSES
from queueledger.sandbox.stand_ins import StandInKubelet
from queueledger.sandbox.volcano import Volcano, volcano_bin_dir
from tests.support.objects import GPU
from tests.support.queues import Site, gpus, job
from tests.support.waiting import eventually

pytestmark = pytest.mark.skipif(
    not volcano_bin_dir(), reason="VOLCANO_BIN_DIR names no Volcano binaries"
)

CONFIG = {
    "actions": "enqueue, allocate, preempt, reclaim, backfill",
    "tiers": [
        {"plugins": [{"name": "priority"}, {"name": "gang", "enablePreemptable": False}]},
        {"plugins": [{"name": "predicates"}, {"name": "capacity"}, {"name": "nodeorder"}]},
    ],
}


@pytest.fixture(scope="module")
async def site(new_api_server, tmp_path_factory):
    folder, config = tmp_path_factory.mktemp("volcano"), yaml.safe_dump(CONFIG)
    async with (
        new_api_server() as server,
        Volcano(folder, server.kubeconfig, volcano_bin_dir(), scheduler_config=config),
        Site(server, folder) as site,
        StandInKubelet(site.admin),
        site.service() as site.running,
    ):
        await site.admin.create(PRIORITY_CLASSES, {"metadata": {"name": "urgent"}, "value": 1000})
        await asyncio.sleep(POLICY_DELAY_SECONDS)
        yield site


@pytest.mark.parametrize("reason", ["preempted", "reclaimed"])
async def test_a_job_that_fills_the_cluster_loses_a_pod(site, reason):
    team = await site.tenant(labels={"queueledger.io/record-users": "true"})
    service, borrower = site.running, await site.queue(**gpus(deserved=32))

    async def submit(name, queue, pods, **spec):
        body = job(team.name, name, queue, pods, each=8, minAvailable=1, **spec)
        await team.client.create(JOBS, body)

    async def running():
        pods = await site.admin.list(PODS, team.name)
        return sum(each["status"]["phase"] == "Running" for each in pods)

    async def ends():
        rows = (await service.get("usage/pods", namespace=team.name))["rows"]
        return sorted((row["job"], row["end_reason"]) for row in rows)

    await submit("filler", borrower, 8)
    await eventually(running, 8)
    await asyncio.sleep(1)
    if reason == "preempted":
        await submit("newcomer", borrower, 1, priorityClassName="urgent")
    else:
        await submit("newcomer", await site.queue(**gpus(deserved=32)), 1)
    expected = [*[("filler", "(running)")] * 7, ("filler", reason), ("newcomer", "(running)")]
    await eventually(ends, expected)

    query = {"namespace": team.name, "end-reason": reason}
    [run] = (await service.get("usage/pods", **query))["rows"]
    usage = await service.cli_json("usage", "-n", team.name, "--by", "end-reason")
    used = {row["end_reason"]: int(row["usage"][GPU]) for row in usage["rows"]}
    assert used[reason] == 8 * run["seconds"] > 0
    said = f"{reason} at {run['ended']}, after running {run['seconds']} s"
    _, shown, _ = await service.cli("history", f"pod/{team.name}/{run['pod']}")
    assert said in shown
    assert shown.count("preempted") + shown.count("reclaimed") == 1
    assert said in (await service.cli("history", f"job/{team.name}/filler"))[1]
    assert said in (await service.cli("why", f"{team.name}/filler"))[1]
    for basis in ("allocated", "reserved"):
        [row] = (await service.get("usage", namespace=team.name, by="user", basis=basis))["rows"]
        assert row["user"].startswith("system:serviceaccount:default:user-")

    await site.admin.request("DELETE", JOBS.path(team.name))
    await eventually(lambda: site.admin.list(PODS, team.name), [])
