"""A tenant's blocking Budget against Volcano's own scheduler, controllers and webhooks."""

import pytest

from queueledger.kube.resources import BUDGETS, JOBS, PODS
from queueledger.sandbox.stand_ins import StandInKubelet
from queueledger.sandbox.volcano import Volcano, volcano_bin_dir
from tests.support.objects import GPU, pod, unique
from tests.support.queues import Site, job, refusal
from tests.support.waiting import eventually

pytestmark = pytest.mark.skipif(
    not volcano_bin_dir(), reason="VOLCANO_BIN_DIR names no Volcano binaries"
)


async def test_new_work_is_refused_on_default_and_admitted_work_runs(
    new_api_server, database_url, tmp_path
):
    async with (
        new_api_server() as server,
        Volcano(tmp_path, server.kubeconfig, volcano_bin_dir()) as volcano,
        Site(server, tmp_path) as site,
        StandInKubelet(site.admin),
        site.service(database_url=database_url),
    ):
        admin, team, neighbour = site.admin, await site.tenant(), await site.tenant()

        def submit(tenant, name=None):
            return tenant.client.create(JOBS, job(tenant.name, name or unique("job"), "default"))

        def bare(name):
            body = pod(team.name, name, {GPU: "1"}, node="")
            body["spec"]["schedulerName"] = "volcano"
            return admin.create(PODS, body)

        async def running(tenant):
            pods = await admin.list(PODS, tenant.name, fieldSelector="status.phase=Running")
            return sorted(each["metadata"]["name"] for each in pods)

        await submit(team, "first")
        await eventually(lambda: running(team), ["first-worker-0"])
        # These two are admitted now, and Volcano makes their PodGroups only during the block.
        await volcano.controllers.stop()
        await submit(team, "late")
        await bare("bare")
        spec = {"tenant": team.name, "limits": {"hours": {GPU: "0.0001"}}, "action": "Block"}
        await admin.create(BUDGETS, {"metadata": {"name": "team"}, "spec": spec})
        assert "is used up" in await eventually(lambda: refusal(team.submit("default")))
        await volcano.controllers.start()
        await eventually(lambda: running(team), ["bare", "first-worker-0", "late-worker-0"])

        assert "the Budget team of tenant" in await refusal(submit(team))
        assert "is used up" in await refusal(bare("new"))
        await submit(neighbour, "other")
        await eventually(lambda: running(neighbour), ["other-worker-0"])

        await admin.patch(BUDGETS, "team", {"spec": {"limits": {"hours": {GPU: 1000}}}})
        await eventually(lambda: refusal(submit(team, "again")), "")
        await eventually(lambda: admin.get(PODS, "again-worker-0", team.name))
