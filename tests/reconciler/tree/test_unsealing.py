from queueledger.installation.install import install
from queueledger.installation.seal_policy import SEAL_POLICY, sealed_in
from queueledger.kube.resources import JOBS, POLICIES, POLICY_BINDINGS, QUEUE_TREES
from tests.support.queues import job, refusal
from tests.support.waiting import eventually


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
