import asyncio
from datetime import datetime

from queueledger.installation.install import install
from queueledger.installation.seal_policy import SEAL_POLICY, sealed_in
from queueledger.kube.resources import JOBS, POLICIES, POLICY_BINDINGS, QUEUE_TREES, QUEUES
from tests.support.queues import job, refusal
from tests.support.waiting import eventually


async def test_no_child_is_made_until_the_seal_holds_and_the_wait_is_over(site, monkeypatch):
    monkeypatch.setattr(site.settings, "seal_seconds", 2)
    team, queue = await site.tenant(), await site.queue()
    assert await site.admin.get(POLICIES, SEAL_POLICY) is None
    before = await site.admin.get(QUEUES, queue)
    await site.admin.delete(POLICY_BINDINGS, SEAL_POLICY)
    await site.allow(queue, "*")
    await team.create("main", f"cluster/{queue}")
    await team.reaches("main", "ParentNotReady")

    async def explained():
        return "is not in force" in (await team.condition("main"))["message"]

    await eventually(explained)
    await asyncio.sleep(1.5)
    assert await explained()

    await install(site.admin, site.settings, url=site.url)
    mirror = await site.admin.get(QUEUES, (await team.reaches("main", "Ready"))["mirror"])
    sealed_at = (await site.admin.get(QUEUE_TREES, queue))["status"]["sealedAt"]
    created_at = mirror["metadata"]["creationTimestamp"]
    waited = datetime.fromisoformat(created_at) - datetime.fromisoformat(sealed_at)
    assert waited.total_seconds() >= 2
    after = await site.admin.get(QUEUES, queue)
    assert after["metadata"]["generation"] == before["metadata"]["generation"]


async def test_the_policy_covers_ancestors_and_is_put_back(site):
    team, above = await site.tenant(), await site.queue()
    queue = (await site.parent(parent=above)).removeprefix("cluster/")
    assert "takes no workloads" in await refusal(team.submit(above))

    async def covered():
        return {queue, above, "root"} <= sealed_in(
            await site.admin.get(POLICIES, SEAL_POLICY) or {}
        )

    await site.admin.delete(POLICIES, SEAL_POLICY)
    await eventually(covered)
    await team.ready("main", f"cluster/{queue}")


async def test_the_seal_is_lifted_for_a_job_that_got_in_ahead_of_it(site, monkeypatch):
    monkeypatch.setattr(site.settings, "seal_seconds", 3600)
    team, queue = await site.tenant(), await site.queue()

    async def status():
        return (await site.admin.get(QUEUE_TREES, queue) or {}).get("status", {})

    async def is_sealed():
        return queue in sealed_in(await site.admin.get(POLICIES, SEAL_POLICY) or {})

    await site.admin.delete(POLICY_BINDINGS, SEAL_POLICY)
    await site.allow(queue, "*")
    await eventually(is_sealed)
    # It has no PodGroup, as in the middle of a restart.
    await eventually(lambda: refusal(team.client.create(JOBS, job(team.name, "late", queue))), "")
    await install(site.admin, site.settings, url=site.url)
    await eventually(is_sealed, False)
    assert (await status())["usedBy"] == [team.name]
    await eventually(lambda: refusal(team.submit(queue)), "")
