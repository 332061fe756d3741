"""Edits by which a tenant could shed a queue's charge, tried while the service is down."""

import pytest

from queueledger.domain.queues.model import FINALIZER
from queueledger.kube.resources import JOBS, NAMESPACE_QUEUES, POD_GROUPS
from tests.support.queues import group_of, job, refusal
from tests.support.waiting import eventually


@pytest.fixture(scope="module", autouse=True)
async def parent(site):
    """Once it is sealed, the policies that were installed before are in force too."""
    return await site.parent()


def move(client, group, queue):
    metadata, change = group["metadata"], {"spec": {"queue": queue}}
    return client.patch(POD_GROUPS, metadata["name"], change, namespace=metadata["namespace"])


@pytest.mark.parametrize("phase", ["Running", "Pending"])
async def test_a_pod_group_neither_leaves_nor_enters_a_mirror(site, parent, phase):
    """A tenant can write the phase, so a Pending PodGroup may well have running pods."""
    team, plain = await site.tenant(), await site.queue()
    await team.ready("top", parent)
    dear, cheap = [(await team.ready(name, "top"))["mirror"] for name in ("dear", "cheap")]
    inside, outside = await team.submit(dear, "in"), await team.submit(plain, "out")
    for name in ("in", "out"):
        change = {"status": {"phase": phase}}
        await team.client.patch(POD_GROUPS, name, change, namespace=team.name)
    assert "cannot change" in await refusal(move(team.client, inside, "namespace/cheap"))
    await move(team.client, inside, "namespace/dear")
    async with site.admission.stopped(), site.reconciler.stopped():
        for queue in (cheap, plain, "absent", None):
            assert "cannot change" in await refusal(move(team.client, inside, queue))
        assert "cannot change" in await refusal(move(team.client, outside, dear))
        await move(site.admin, inside, cheap)


async def test_between_ordinary_queues_it_moves_unless_its_namespace_is_labelled(site):
    first, second = await site.queue(), await site.queue()
    free = await site.tenant()
    await move(free.client, await free.submit(first), second)
    held = await site.tenant(labels={"queueledger.io/fixed-queues": "true"})
    assert "cannot change" in await refusal(move(held.client, await held.submit(first), second))


async def test_only_an_administrator_removes_the_finalizer(site, parent):
    team = await site.tenant()
    await team.ready("main", parent)
    await team.submit("namespace/main")

    def keep(client, finalizers):
        change = {"metadata": {"finalizers": finalizers}}
        return client.patch(NAMESPACE_QUEUES, "main", change, namespace=team.name)

    async with site.admission.stopped(), site.reconciler.stopped():
        await keep(team.client, [FINALIZER, "example.com/mine"])
        assert "finalizer" in await refusal(keep(team.client, ["example.com/mine"]))
        await team.delete("main")
        await keep(team.client, [FINALIZER])
        assert "finalizer" in await refusal(keep(team.client, None))
        await keep(site.admin, None)
    assert await team.get("main") is None


async def test_a_queue_has_its_finalizer_before_it_has_a_mirror(site, parent, monkeypatch):
    """Or a reconciler that died in between would leave a guarantee that nobody pays for."""
    team, create, had = await site.tenant(), site.writer.create, []

    async def watched(resource, body):
        if body["metadata"].get("name") == f"nq.{team.name}.main":
            had.append((await team.get("main"))["metadata"].get("finalizers"))
        return await create(resource, body)

    monkeypatch.setattr(site.writer, "create", watched)
    await team.ready("main", parent)
    assert had[0] == [FINALIZER]


@pytest.mark.parametrize("how", ["closed", "deleted", "revoked"])
async def test_a_queue_that_is_draining_takes_only_its_jobs_pod_groups(site, how):
    team, parent = await site.tenant(), await site.parent()
    mirror = (await team.ready("main", parent))["mirror"]
    other = (await team.ready("other", await site.parent()))["mirror"]
    admitted = await team.client.create(JOBS, job(team.name, "train", mirror))
    await team.submit(mirror)
    async with site.admission.stopped():
        if how == "revoked":
            await site.allow(parent, "someone-else")
            await team.reaches("main", "NamespaceNotAllowed")
        else:
            await (team.edit("main", state="Closed") if how == "closed" else team.delete("main"))
        # The API server may take half a minute to discover the kind of a policy's parameter.
        message = await eventually(lambda: refusal(team.submit(mirror)))
        assert ("not allowed" if how == "revoked" else "is closed") in message
        assert await refusal(team.client.create(JOBS, job(team.name, "new", mirror)))
        assert await refusal(team.client.create(POD_GROUPS, group_of(admitted)))
        await site.admin.create(POD_GROUPS, group_of(admitted))
        await team.submit(other)
        await team.submit("default")
