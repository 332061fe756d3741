"""A tenant's queues from creation to deletion. The first six are Volcano's own scenarios."""

import asyncio

import pytest

from queueledger.kube.client import ApiError
from queueledger.kube.resources import (
    CONFIG_MAPS,
    EVENTS,
    JOBS,
    NAMESPACE_QUEUES,
    NAMESPACES,
    POD_GROUPS,
    PODS,
    QUEUE_GRANTS,
    QUEUE_TREES,
    QUEUES,
)
from queueledger.sandbox.initial_objects import SCHEDULER_CONFIG, add_nodes
from queueledger.sandbox.stand_ins import StandInScheduler
from tests.support.objects import GPU, pod
from tests.support.queues import gpus, group_of, job, refusal
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
async def parent(site):
    return await site.parent(**gpus(64, 64, 64))


async def runs(site, team, queue):
    """Submit a Job, make its group and pod as Volcano's controller would, and see it bound."""
    admitted = await team.client.create(JOBS, job(team.name, "train", queue))
    await add_nodes(site.admin)
    group = await team.submit(admitted["spec"]["queue"], "train")
    await site.admin.create(PODS, pod(team.name, "worker", {GPU: "1"}, group="train", node=""))

    async def node():
        return (await site.admin.get(PODS, "worker", team.name))["spec"].get("nodeName")

    async with StandInScheduler(site.admin, namespace=team.name):
        await eventually(node)
    return group


async def test_a_job_runs_on_a_queue_under_an_allowed_parent(site, parent):
    team = await site.tenant()
    status = await team.ready("main", parent, **gpus(8, 4, 2))
    assert status["state"] == "Open"
    assert status["mirror"] == f"nq.{team.name}.main"
    assert status["granted"]["guarantee"] == {GPU: "2"}
    assert (await team.condition("main", "Authorized"))["reason"] == "NamespaceAllowed"
    group = await runs(site, team, "namespace/main")
    assert group["spec"]["queue"] == status["mirror"]


async def test_a_parent_that_allows_only_another_namespace_refuses(site):
    team, parent = await site.tenant(), await site.parent("someone-else")
    assert "not allowed" in await refusal(team.create("main", parent))
    assert "not allowed" in await refusal(team.create("main", "cluster/default"))


async def test_a_parent_and_its_child_are_ready_and_a_job_runs_on_the_child(site, parent):
    team = await site.tenant()
    await team.create("top", parent, **gpus(8, 4))
    await team.create("leaf", "top", **gpus(4, 2))
    await runs(site, team, "namespace/leaf")
    await team.reaches("leaf", "Ready")
    assert (await team.reaches("top", "Ready"))["mirror"] == f"nqp.{team.name}.top"
    assert {name: spec["parent"] for name, spec in (await team.mirrors()).items()} == {
        f"nqp.{team.name}.top": parent.removeprefix("cluster/"),
        f"nq.{team.name}.leaf": f"nqp.{team.name}.top",
    }


async def test_closing_a_parent_leaves_its_child_open_but_not_ready(site, parent):
    team = await site.tenant()
    await team.ready("top", parent)
    await team.ready("leaf", "top")
    await team.edit("top", state="Closed")
    assert (await team.reaches("leaf", "ParentNotReady"))["state"] == "Open"
    assert "ParentNotReady" in await refusal(team.submit("namespace/leaf"))
    await team.edit("top", state="Open")
    await team.reaches("leaf", "Ready")


async def test_a_queue_moves_only_once_closed_and_takes_its_children_along(site, parent):
    team, other = await site.tenant(), await site.parent(**gpus(deserved=4))
    await team.ready("top", parent, **gpus(deserved=4))
    await team.ready("leaf", "top", **gpus(deserved=1))
    assert "ParentChangeRequiresDrain" in await refusal(team.edit("top", parent=other))
    await team.edit("top", state="Closed")
    await team.reaches("top", "QueueClosed")
    await team.edit("top", parent=other, state="Open")
    assert (await team.reaches("top", "Ready"))["granted"]["parent"] == other
    await team.reaches("leaf", "Ready")
    assert f"cluster/{(await team.mirrors())[f'nqp.{team.name}.top']['parent']}" == other
    left = await site.admin.get(QUEUE_TREES, parent.removeprefix("cluster/"))
    assert team.name not in left["status"]["shares"]


async def test_a_closed_queue_drains_before_it_can_be_deleted(site, parent):
    team = await site.tenant()
    await team.ready("main", parent)
    group = await team.submit("namespace/main")
    await team.edit("main", state="Closed")
    assert (await team.reaches("main", "QueueClosing"))["state"] == "Closing"
    assert "must be closed and drained" in await refusal(team.delete("main"))
    for reference in ("namespace/main", group["spec"]["queue"]):
        assert "is closed" in await refusal(team.submit(reference))
    await team.withdraw(group)
    assert (await team.reaches("main", "QueueClosed"))["state"] == "Closed"

    async def reasons():
        events = await site.admin.list(EVENTS, team.name)
        # That one is announced only where the mirror is slow to open.
        return {event["reason"] for event in events} - {"MirrorPending"}

    await eventually(reasons, {"Ready", "QueueClosing", "QueueClosed", "LifecycleStateChanged"})
    await team.delete("main")
    await team.vanishes("main")
    assert await team.mirrors() == {}
    assert not (await site.admin.get(QUEUE_GRANTS, team.name))["status"].get("grants")


async def test_the_finalizer_drains_and_never_evicts(site, parent):
    team = await site.tenant()
    await team.ready("main", parent)
    await team.submit("namespace/main", "train")
    async with site.admission.stopped():
        await team.delete("main")
    await team.reaches("main", "QueueClosing")
    assert list(await team.mirrors()) == [f"nq.{team.name}.main"]
    done = {"status": {"phase": "Completed"}}
    await site.admin.patch(POD_GROUPS, "train", done, namespace=team.name)
    await team.vanishes("main")
    assert await team.mirrors() == {}


async def test_a_job_that_restarts_keeps_its_queue_and_gets_its_pod_group_back(site, parent):
    team = await site.tenant()
    mirror = (await team.ready("main", parent))["mirror"]
    admitted = await team.client.create(JOBS, job(team.name, "train", "namespace/main"))
    group = group_of(admitted)
    await team.edit("main", state="Closed")
    await team.reaches("main", "QueueClosing")
    assert "must be closed and drained" in await refusal(team.delete("main"))
    await team.withdraw(await site.admin.create(POD_GROUPS, group))
    second = {**group, "metadata": group["metadata"] | {"name": "second"}}
    imagined = group_of({**admitted, "metadata": admitted["metadata"] | {"uid": "other"}})
    for forged in (second, imagined):
        assert "is closed" in await refusal(site.admin.create(POD_GROUPS, forged))
    async with site.admission.stopped():
        await team.delete("main")
    await (await site.tenant()).ready("later", parent)
    assert list(await team.mirrors()) == [mirror]
    await team.withdraw(await site.admin.create(POD_GROUPS, group))
    done = {"status": {"state": {"phase": "Completed"}}}
    await site.admin.patch(JOBS, "train", done, namespace=team.name, subresource="status")
    await team.vanishes("main")
    assert await team.mirrors() == {}


async def test_a_revoked_namespace_drains_and_then_loses_its_grant(site):
    team = await site.tenant()
    parent = await site.parent(f"other, {team.name}", **gpus(4, 4, 4))
    await team.ready("top", parent, **gpus(4, 4, 4))
    await team.ready("leaf", "top")
    group = await team.submit("namespace/leaf")
    await site.allow(parent, None)
    assert "granted" in await team.reaches("top", "NamespaceNotAllowed")
    await team.reaches("leaf", "ParentNotAuthorized")
    assert (await team.condition("leaf", "Authorized"))["status"] == "False"
    assert "not allowed" in await refusal(team.submit("namespace/leaf"))
    assert len(await team.mirrors()) == 2
    await team.withdraw(group)

    async def granted():
        return (await team.get("top"))["status"].keys() & {"granted", "mirror"}

    await eventually(granted, set())
    assert await team.mirrors() == {}
    # With its last child gone it is an ordinary Queue again.
    await eventually(lambda: refusal(team.submit(parent.removeprefix("cluster/"))), "")


async def test_deleting_a_namespace_frees_its_share_for_whoever_waits(site):
    first, second = await site.tenant(), await site.tenant()
    parent = await site.parent(**gpus(deserved=8))
    await first.ready("top", parent, **gpus(deserved=8))
    await first.ready("zz-leaf", "top")
    await first.submit("namespace/zz-leaf")
    async with site.admission.stopped():
        await second.create("main", parent, **gpus(deserved=8))
    await second.reaches("main", "ParentConstraintViolation")
    await site.admin.delete(NAMESPACES, first.name)
    await second.reaches("main", "Ready")
    await eventually(lambda: site.admin.get(NAMESPACES, first.name), None)
    assert await first.mirrors() == {}


async def test_an_edit_that_does_not_fit_leaves_the_last_grant_serving(site, parent):
    team = await site.tenant()
    await team.ready("main", parent, **gpus(deserved=2))
    before = await team.mirrors()
    async with site.admission.stopped():
        await team.edit("main", **gpus(deserved=65))
    status = await team.reaches("main", "ParentConstraintViolation")
    assert status["granted"]["deserved"] == {GPU: "2"}
    assert await team.mirrors() == before
    await team.submit("namespace/main")
    await team.edit("main", state="Closed")


async def test_a_parent_is_a_leaf_again_when_its_last_child_goes(site, parent):
    team = await site.tenant()
    await team.ready("top", parent)
    await team.ready("leaf", "top")
    assert "has children" in await refusal(team.delete("top"))
    await team.delete("leaf")
    await team.vanishes("leaf")
    await eventually(lambda: refusal(team.submit("namespace/top")), "")
    assert list(await team.mirrors()) == [f"nq.{team.name}.top"]


async def test_drift_is_repaired_and_a_settled_tree_is_not_written(site, parent):
    team = await site.tenant()
    mirror = (await team.ready("main", parent, **gpus(4, 2)))["mirror"]
    wanted = await team.mirrors()
    for drift in ({"capability": {GPU: "9"}}, {"weight": 7}, {"type": "other"}, {"priority": 3}):
        await site.admin.patch(QUEUES, mirror, {"spec": drift})
        await eventually(team.mirrors, wanted)
    await site.admin.delete(QUEUES, mirror)
    await eventually(team.mirrors, wanted)

    async def is_open():
        return (await site.admin.get(QUEUES, mirror)).get("status", {}).get("state") == "Open"

    await eventually(is_open)
    await eventually(lambda: refusal(team.submit("namespace/main")), "")

    async def versions():
        objects = [await team.get("main"), await site.admin.get(QUEUE_GRANTS, team.name)]
        objects.append(await site.admin.get(QUEUES, mirror))
        return [each["metadata"]["resourceVersion"] for each in objects]

    async def counted():
        return (await team.reaches("main", "Ready"))["unknown"]

    await eventually(counted, 1)
    before = await versions()
    async with site.reconciler.stopped():
        pass
    await (await site.tenant()).ready("later", parent)
    assert await versions() == before


async def test_lost_records_are_rebuilt_from_the_mirrors(site, monkeypatch):
    holder, newcomer = await site.tenant(), await site.tenant()
    parent = await site.parent(**gpus(deserved=8))
    mirror = (await holder.ready("main", parent, **gpus(deserved=5)))["mirror"]
    uid = (await site.admin.get(QUEUES, mirror))["metadata"]["uid"]
    replace = site.writer.replace

    async def slow_to_restore(resource, body, *subresource, **options):
        status = body["status"] if resource == QUEUE_TREES else {}
        if holder.name in status.get("shares", {}):
            await asyncio.sleep(0.5)
        return await replace(resource, body, *subresource, **options)

    monkeypatch.setattr(site.writer, "replace", slow_to_restore)
    async with site.reconciler.stopped(), site.admission.stopped():
        await site.admin.delete(QUEUE_GRANTS, holder.name)
        await site.admin.delete(QUEUE_TREES, parent.removeprefix("cluster/"))
        await newcomer.create("main", parent, **gpus(deserved=5))
    await newcomer.reaches("main", "ParentConstraintViolation")
    await eventually(lambda: site.admin.get(QUEUE_GRANTS, holder.name))
    assert (await site.admin.get(QUEUES, mirror))["metadata"]["uid"] == uid


async def test_a_workload_that_beats_a_recorded_withdrawal_keeps_its_mirror(site, parent):
    team = await site.tenant()
    mirror = (await team.ready("main", parent))["mirror"]
    uid = (await site.admin.get(QUEUES, mirror))["metadata"]["uid"]
    async with site.reconciler.stopped(), site.admission.stopped():
        group = await team.submit(mirror)
        await team.delete("main")
        # As a reconciler leaves things that dies between the record and the mirror.
        await site.admin.patch(QUEUE_GRANTS, team.name, {"status": {"grants": {"main": None}}})
    await team.reaches("main", "QueueClosing")
    assert (await site.admin.get(QUEUES, mirror))["metadata"]["uid"] == uid
    await team.withdraw(group)
    await team.vanishes("main")


async def test_without_hierarchy_nothing_is_mirrored_and_the_fix_is_named(site, parent):
    async def configure(text):
        change = {"data": {"volcano-scheduler.conf": text}}
        name, namespace = "volcano-scheduler-configmap", "volcano-system"
        await site.admin.patch(CONFIG_MAPS, name, change, namespace=namespace)

    team = await site.tenant()
    async with site.reconciler.stopped():
        await configure("tiers: [{plugins: [{name: proportion}]}]")
    try:
        await team.create("main", parent)
        await team.reaches("main", "HierarchyUnsupported")
        assert "enableHierarchy: true" in (await team.condition("main"))["message"]
        assert await team.mirrors() == {}
    finally:
        await configure(SCHEDULER_CONFIG)
    await team.reaches("main", "Ready")


async def test_a_tenant_cannot_write_its_own_status(site, parent):
    team = await site.tenant()
    await team.ready("main", parent)
    with pytest.raises(ApiError, match="403"):
        await team.client.patch(
            NAMESPACE_QUEUES, "main", {"status": {}}, namespace=team.name, subresource="status"
        )
