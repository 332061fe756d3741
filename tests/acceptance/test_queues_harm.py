"""Each way in which one tenant could harm the others. The site's checker watches throughout."""

import asyncio

import pytest

from queueledger.domain.queues.references import mirror_name
from queueledger.kube.resources import (
    CLUSTER_ROLES,
    COMMANDS,
    CRON_JOBS,
    JOBS,
    NAMESPACE_QUEUES,
    POD_GROUPS,
    PODS,
    QUEUE_GRANTS,
    QUEUES,
)
from queueledger.reconciler.tree.creation_fence import PLANNED_FROM
from tests.support.objects import GPU, pod, unique
from tests.support.queues import QUEUE_ANNOTATION, gpus, job, refusal
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
async def parent(site):
    return await site.parent(priority=5, **gpus(64, 64, 16))


def bare(parent):
    return parent.removeprefix("cluster/")


def cron_job(namespace, queue):
    template = {"spec": job("", "", queue)["spec"]}
    spec = {"schedule": "0 0 * * *", "jobTemplate": template}
    return {"metadata": {"namespace": namespace, "name": unique("cron")}, "spec": spec}


async def test_no_workload_reaches_a_queue_with_children_even_while_we_are_down(site, parent):
    team = await site.tenant()
    await team.ready("top", parent)
    await team.ready("leaf", "top")
    await team.submit("default", "moved")
    assert "has children" in await refusal(team.submit("namespace/top"))
    async with site.admission.stopped(), site.reconciler.stopped():
        for queue in (f"nqp.{team.name}.top", bare(parent), "root"):
            change = {"spec": {"queue": queue}}
            for request in (
                team.submit(queue),
                team.client.create(JOBS, job(team.name, "train", queue)),
                team.client.create(CRON_JOBS, cron_job(team.name, queue)),
                team.client.patch(POD_GROUPS, "moved", change, namespace=team.name),
            ):
                assert "takes no workloads" in await refusal(request)


async def test_a_used_cluster_queue_gets_no_child_until_it_is_empty(site):
    team, queue = await site.tenant(), await site.queue()
    await team.submit(queue, "old")
    await site.allow(queue, "*")
    await team.create("main", f"cluster/{queue}")

    async def explained():
        return "opted in while in use" in (await team.condition("main")).get("message", "")

    await eventually(explained)
    await team.withdraw(await team.submit(queue))
    done = {"status": {"phase": "Completed"}}
    group = await site.admin.patch(POD_GROUPS, "old", done, namespace=team.name)
    await asyncio.sleep(0.6)
    assert await team.mirrors() == {}
    await team.withdraw(group)
    await team.reaches("main", "Ready")


async def test_a_used_namespace_queue_gets_no_child_until_it_has_drained(site, parent):
    team = await site.tenant()
    await team.ready("top", parent)
    group = await team.submit("namespace/top")
    assert "ParentHasWorkloads" in await refusal(team.create("leaf", "top"))
    async with site.admission.stopped():
        await team.create("leaf", "top")
    await team.reaches("leaf", "ParentHasWorkloads")
    await team.withdraw(group)
    await team.reaches("leaf", "Ready")


async def test_a_missing_parent_or_a_cycle_is_never_mirrored(site, parent):
    team = await site.tenant()
    assert "ParentNotFound" in await refusal(team.create("a", "absent"))
    assert "ParentNotFound" in await refusal(team.create("a", "cluster/absent"))
    assert "HierarchyCycle" in await refusal(team.create("a", "a"))
    assert "InvalidParentReference" in await refusal(team.create("a", "cluster/root"))
    async with site.admission.stopped():
        for name, above in (("a", "b"), ("b", "a"), ("c", "absent")):
            await team.create(name, above)
        assert "let them drain" in await refusal(site.admin.delete(QUEUES, bare(parent)))
    await team.reaches("a", "HierarchyCycle")
    await team.reaches("c", "ParentNotFound")
    assert (await team.condition("c", "Authorized"))["status"] == "Unknown"
    assert await team.mirrors() == {}


async def test_of_two_that_ask_at_once_for_5_of_8_exactly_one_is_granted(site):
    """With a second reconciler at work, as when a Lease has been lost unnoticed."""
    parent = await site.parent(**gpus(deserved=8))
    teams = [await site.tenant(), await site.tenant()]
    rival = site.new_reconciler()
    await rival.start()

    async def reasons():
        return sorted([(await team.condition("main")).get("reason", "") for team in teams])

    try:
        async with site.admission.stopped():
            for _ in range(5):
                await asyncio.gather(*(t.create("main", parent, **gpus(deserved=5)) for t in teams))
                await eventually(reasons, ["ParentConstraintViolation", "Ready"])
                assert sum([len(await team.mirrors()) for team in teams]) == 1
                await asyncio.gather(*(team.delete("main") for team in teams))
                await asyncio.gather(*(team.vanishes("main") for team in teams))
    finally:
        await rival.stop()


async def test_a_leader_frozen_after_recording_a_grant_does_not_bring_it_back(site, monkeypatch):
    team, parent = await site.tenant(), await site.parent(**gpus(deserved=8))
    mirror = (await team.ready("main", parent, **gpus(deserved=2)))["mirror"]
    frozen, thawed, replace = asyncio.Event(), asyncio.Event(), site.writer.replace

    async def freezing(resource, body, *subresource, **options):
        written = await replace(resource, body, *subresource, **options)
        ours = resource == QUEUE_GRANTS and body["metadata"]["name"] == team.name
        if ours and not frozen.is_set():
            frozen.set()
            await thawed.wait()
        return written

    async def generation():
        return (await site.admin.get(QUEUES, mirror))["metadata"]["generation"]

    monkeypatch.setattr(site.writer, "replace", freezing)
    await team.edit("main", **gpus(deserved=5))
    await eventually(frozen.is_set)
    await team.edit("main", **gpus(deserved=1))
    successor = site.new_reconciler()
    await successor.start()
    try:
        await team.reaches("main", "Ready")
    finally:
        await successor.stop()
    before = await generation()
    thawed.set()
    await team.edit("main", state="Closed")
    await team.reaches("main", "QueueClosed")
    assert await generation() == before


async def test_the_sum_counts_the_administrators_children_and_omitted_means_none(site):
    team, parent = await site.tenant(), await site.parent(**gpus(16, 8))
    await site.queue(parent=bare(parent), **gpus(deserved=6))
    message = await refusal(team.create("main", parent, **gpus(deserved=3)))
    assert f"deserved[{GPU}] is 3 but {parent} has 2 left of its 8" in message
    assert "0 left of its 0" in await refusal(team.create("main", parent, deserved={"cpu": "1"}))
    assert "above the 16" in await refusal(team.create("main", parent, **gpus(17)))
    await team.ready("main", parent, **gpus(16, 2))


async def test_a_guarantee_is_bounded_by_the_administrators(site, parent):
    team = await site.tenant()
    message = await refusal(team.create("main", parent, **gpus(64, 17, 17)))
    assert f"guarantee[{GPU}] is 17" in message
    assert "InvalidResources" in await refusal(team.create("main", parent, **gpus(guarantee=1)))


async def test_priority_and_reclaimability_are_bounded_by_the_parent(site, parent):
    team = await site.tenant()
    mirror = (await team.ready("main", parent, priority=1000, reclaimable=False))["mirror"]

    async def terms():
        spec = (await team.mirrors())[mirror]
        return spec["priority"], spec["reclaimable"]

    assert await terms() == (5, True)
    assert "priority is 5" in (await team.condition("main"))["message"]
    await site.admin.patch(QUEUES, bare(parent), {"spec": {"priority": 2, "reclaimable": False}})
    await eventually(terms, (2, False))
    await site.admin.patch(QUEUES, bare(parent), {"spec": {"priority": 5, "reclaimable": True}})
    await eventually(terms, (5, True))


async def test_more_queues_give_no_more_share(site, parent, monkeypatch):
    monkeypatch.setattr(site.settings, "max_namespace_queues", 3)
    team = await site.tenant()
    await team.ready("top", parent)
    assert "DuplicateClusterAttachment" in await refusal(team.create("second", parent))
    await team.ready("a", "top")
    await team.ready("b", "top")
    assert "QueueLimitExceeded" in await refusal(team.create("c", "top"))
    async with site.admission.stopped():
        await team.create("c", "top")
    await team.reaches("c", "QueueLimitExceeded")
    assert [spec["weight"] for spec in (await team.mirrors()).values()] == [1, 1, 1]


async def test_only_allowed_fields_are_copied_and_the_parents_nodes_are_kept(site):
    affinity = {"nodeGroupAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": ["a100"]}}
    team, parent = await site.tenant(), await site.parent(affinity=affinity)
    marks = {"volcano.sh/hierarchy": "root/x", "volcano.sh/hierarchy-weights": "1/999"}
    metadata = {"namespace": team.name, "name": "main", "annotations": marks, "labels": {"a": "b"}}
    spec = {"parent": parent, "weight": 999, "affinity": {}, "extendClusters": [{"name": "x"}]}
    await team.client.create(NAMESPACE_QUEUES, {"metadata": metadata, "spec": spec})
    mirror = await site.admin.get(QUEUES, (await team.reaches("main", "Ready"))["mirror"])
    assert mirror["metadata"]["annotations"].pop(PLANNED_FROM).startswith(f"{team.name}/")
    assert mirror["metadata"]["annotations"] == {"queueledger.io/mirror-of": f"{team.name}/main"}
    assert mirror["metadata"]["labels"] == {"app.kubernetes.io/managed-by": "queueledger"}
    assert mirror["spec"] == {
        "parent": bare(parent),
        "weight": 1,
        "priority": 0,
        "reclaimable": True,
        "dequeueStrategy": "traverse",
        "affinity": affinity,
    }


@pytest.mark.parametrize("queue", ["main", "q" * 70])
async def test_another_tenants_mirror_cannot_be_named(site, parent, queue):
    # One name begins the other, and a shortened mirror name does not show where it ends.
    neighbour = await site.tenant()
    owner = await site.tenant(f"{neighbour.name}-b")
    mirror = (await owner.ready(queue, parent))["mirror"]
    assert len(mirror) <= 63
    assert (await owner.submit(f"namespace/{queue}"))["spec"]["queue"] == mirror
    assert await refusal(owner.submit(mirror)) == ""
    assert mirror in await refusal(neighbour.submit(mirror))
    stranger = await site.tenant()
    annotated = pod(stranger.name, "worker", {})
    annotated["metadata"]["annotations"][QUEUE_ANNOTATION] = mirror
    async with site.admission.stopped():
        assert await refusal(neighbour.submit(mirror))
        assert "another namespace" in await refusal(stranger.submit(mirror))
        assert "another namespace" in await refusal(site.admin.create(PODS, annotated))


async def test_a_queue_that_is_not_ours_is_never_adopted(site, parent):
    team = await site.tenant()
    name = await site.queue(mirror_name(team.name, "main"), weight=3)
    before = await site.admin.get(QUEUES, name)
    assert "MirrorConflict" in await refusal(team.create("main", parent))
    async with site.admission.stopped():
        await team.create("main", parent)
    await team.reaches("main", "MirrorConflict")
    assert "MirrorConflict" in await refusal(team.submit("namespace/main"))
    assert await site.admin.get(QUEUES, name) == before
    await site.admin.delete(QUEUES, name)
    await team.reaches("main", "Ready")


async def test_a_mirror_keeps_its_role_and_place(site, parent):
    team = await site.tenant()
    mirror = (await team.ready("main", parent))["mirror"]
    assert "add children as NamespaceQueues" in await refusal(site.queue(parent=mirror))
    moved = site.admin.patch(QUEUES, mirror, {"spec": {"parent": "default"}})
    assert "change spec.parent there" in await refusal(moved)


async def test_a_used_mirror_outlives_a_forced_deletion(site, parent):
    team = await site.tenant()
    mirror = (await team.ready("main", parent))["mirror"]
    group = await team.submit("namespace/main")
    async with site.admission.stopped(), site.reconciler.stopped():
        await team.delete("main")
        forced = {"metadata": {"finalizers": None}}
        await site.admin.patch(NAMESPACE_QUEUES, "main", forced, namespace=team.name)
    await (await site.tenant()).ready("later", parent)
    assert await team.get("main") is None
    assert list(await team.mirrors()) == [mirror]
    await team.withdraw(group)
    await eventually(team.mirrors, {})


async def test_a_tenants_command_cannot_close_a_managed_queue(site):
    rule = {"apiGroups": [COMMANDS.group], "resources": ["commands"], "verbs": ["create"]}
    await site.admin.create(CLUSTER_ROLES, {"metadata": {"name": "commander"}, "rules": [rule]})
    team, parent = await site.tenant(roles=["commander"]), await site.parent()
    mirror = (await team.ready("main", parent))["mirror"]

    def close(client, queue):
        target = {"apiVersion": QUEUES.api_version, "kind": "Queue", "name": queue, "uid": "any"}
        metadata = {"namespace": team.name, "name": unique("close")}
        body = {"metadata": metadata, "action": "CloseQueue", "target": target}
        return refusal(client.create(COMMANDS, body))

    assert "set spec.state" in await close(team.client, mirror)
    assert "only those who may update" in await close(team.client, bare(parent))
    assert await close(team.client, await site.queue()) == ""
    assert await close(site.admin, bare(parent)) == ""
    await team.reaches("main", "ParentNotReady")
