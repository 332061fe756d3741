"""Adopting tenants' queues while work runs: on the stand-ins, and on Volcano if it is there."""

import asyncio
import itertools
import json
from contextlib import AsyncExitStack
from functools import partial

import pytest

from queueledger.domain.queues.namespace_limits import NAMESPACE_LIMITS
from queueledger.installation.seal_policy import SEAL_POLICY, sealed_in
from queueledger.kube.resources import (
    BATCH_JOBS,
    CRON_JOBS,
    JOB_FLOWS,
    JOB_TEMPLATES,
    JOBS,
    NAMESPACES,
    POD_GROUPS,
    PODS,
    POLICIES,
    QUEUE_TREES,
    QUEUES,
    Resource,
)
from queueledger.sandbox.initial_objects import add_nodes
from queueledger.sandbox.stand_ins import RUN_SECONDS, StandInKubelet, StandInScheduler
from queueledger.sandbox.stand_ins.jobs import JOB_NAME, RESTART_ON_EVICTION, StandInJobController
from queueledger.sandbox.volcano import Volcano, volcano_bin_dir
from tests.support.objects import GPU, owned_by, pod
from tests.support.queue_checker import Checker
from tests.support.queues import ALLOWED, QUEUE_ANNOTATION, Site, gpus, job, refusal
from tests.support.waiting import eventually

NO_VOLCANO = pytest.mark.skipif(
    not volcano_bin_dir(), reason="VOLCANO_BIN_DIR names no Volcano binaries"
)


@pytest.fixture(scope="module", params=["stand-ins", pytest.param("volcano", marks=NO_VOLCANO)])
async def site(request, new_api_server, tmp_path_factory):
    """The checker fails the module if a PodGroup was ever on a Queue with children."""
    folder = tmp_path_factory.mktemp("adoption")
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        server = await enter(new_api_server())
        site = await enter(Site(server, folder))
        site.is_real = request.param == "volcano"
        await site.start_roles()
        if site.is_real:
            await enter(Volcano(folder, server.kubeconfig, volcano_bin_dir()))
        else:
            await add_nodes(site.admin)
            await enter(StandInScheduler(site.admin))
            await enter(StandInJobController(site.admin))
        await enter(StandInKubelet(site.admin))
        await enter(Checker(site.admin))
        yield site


@pytest.fixture
async def team(site):
    tenant = await site.tenant()
    yield tenant
    await clear(tenant)


async def clear(team):
    async def is_clear():
        kinds = JOBS, PODS, POD_GROUPS
        deleted = [await team.site.admin.request("DELETE", kind.path(team.name)) for kind in kinds]
        return not any(each.get("items") for each in deleted)

    await eventually(is_clear)


async def accepted(request):
    """Volcano's webhook may not have seen a Queue open that the API server shows as Open."""

    async def answer():
        return await refusal(request())

    await eventually(answer, "")


async def running(team, name):
    """The UIDs of a Job's running pods."""
    pods = await team.site.admin.list(PODS, team.name, labelSelector=f"{JOB_NAME}={name}")
    return {
        each["metadata"]["uid"]
        for each in pods
        if each["status"]["phase"] == "Running" and "deletionTimestamp" not in each["metadata"]
    }


async def runs(team, name, count=1, *, other_than=frozenset()):
    async def pods():
        found = await running(team, name) - other_than
        return len(found) == count and found

    return await eventually(pods)


async def start_training(team, queue):
    manifest = job(team.name, "train", queue, 2, policies=RESTART_ON_EVICTION, maxRetry=10)
    await accepted(lambda: team.client.create(JOBS, manifest))
    return await runs(team, "train", 2)


async def phase_of(team, kind, name):
    return (await team.site.admin.get(kind, name, team.name)).get("status", {}).get("phase")


async def restart(team, pods):
    await team.site.admin.delete(PODS, "train-worker-0", team.name)
    return await runs(team, "train", 2, other_than=pods)


async def tree_status(site, queue):
    return (await site.admin.get(QUEUE_TREES, queue) or {}).get("status", {})


async def used_by(site, queue):
    return (await tree_status(site, queue)).get("usedBy")


async def label(team, name):
    change = {"metadata": {"labels": {f"queueledger.io/{name}": "true"}}}
    await team.site.admin.patch(NAMESPACES, team.name, change)


async def admitted_to(team, queue):
    """Where a Job that names this queue would go, or why it would be refused."""
    body = {"apiVersion": JOBS.api_version, "kind": JOBS.kind, **job(team.name, "probe", queue)}
    found = {}

    async def submit():
        path = JOBS.path(team.name)
        found.update(await team.client.request("POST", path, body, params={"dryRun": "All"}))

    return await refusal(submit()) or found["spec"]["queue"]


async def confine(team):
    async def is_confined():
        return "must use one of its NamespaceQueues" in await admitted_to(team, "default")

    await label(team, "require-namespace-queue")
    await eventually(is_confined)


async def test_opting_in_a_busy_queue_warns_and_disturbs_nothing(site, team):
    queue, newcomer = await site.queue(), await site.tenant()
    pods = await start_training(team, queue)
    change = {"metadata": {"annotations": {ALLOWED: "*"}}}
    merge = {"Content-Type": "application/merge-patch+json"}
    async with await site.admin.open("PATCH", QUEUES.path("", queue), change, headers=merge) as got:
        warnings = " ".join(got.headers.getall("Warning"))
    assert f'is in use by namespace \\"{team.name}\\"' in warnings
    await eventually(lambda: used_by(site, queue), [team.name])
    await newcomer.create("main", f"cluster/{queue}")
    await newcomer.reaches("main", "ParentNotReady")

    async def explanation():
        message = (await newcomer.condition("main"))["message"]
        return "opted in while in use" in message and message

    assert team.name not in await eventually(explanation)

    await restart(team, pods)
    await team.client.create(JOBS, job(team.name, "next", queue))
    await runs(team, "next")

    # A pause between two jobs is no reason to lock the team out.
    await clear(team)
    await site.parent()
    assert await used_by(site, queue) == [team.name]
    assert await admitted_to(team, queue) == queue

    await team.ready("main", f"cluster/{queue}")
    await newcomer.reaches("main", "Ready")
    assert queue in sealed_in(await site.admin.get(POLICIES, SEAL_POLICY))


async def test_a_team_moves_off_its_busy_queue_with_no_downtime_and_the_same_manifests(site, team):
    old, parent = await site.queue(), await site.parent(**gpus(64, 32))
    mirror = f"nq.{team.name}.{old}"
    pods = await start_training(team, old)
    await team.submit(old, "service")
    await site.admin.create(PODS, pod(team.name, "service", {GPU: "1"}, group="service", node=""))
    went_to, moving = [], True

    async def keep_submitting():
        """Any refusal fails the test, and each Job must run."""
        for number in itertools.takewhile(lambda _: moving, itertools.count()):
            name = f"short-{number}"
            admitted = await team.client.create(JOBS, job(team.name, name, old))
            await runs(team, name)
            went_to.append(admitted["spec"]["queue"])
            await team.client.delete(JOBS, name, team.name)

    async def next_goes_to(queue):
        count = len(went_to)
        await eventually(lambda: queue in went_to[count:] or submitting.done())

    submitting = asyncio.create_task(keep_submitting())
    try:
        await next_goes_to(old)
        await team.ready("team", parent, **gpus(64, 32))
        await team.ready(old, "team", **gpus(deserved=32))
        if site.is_real:
            await eventually(lambda: admitted_to(team, mirror), mirror)
        await label(team, "redirect")
        await next_goes_to(mirror)
        assert await running(team, "train") == pods

        await confine(team)
        await restart(team, pods)
        moved = {"spec": {"queue": f"namespace/{old}"}}
        await site.admin.patch(POD_GROUPS, "service", moved, namespace=team.name)
        await team.client.delete(JOBS, "train", team.name)

        async def queues():
            return {g["spec"]["queue"] for g in await site.admin.list(POD_GROUPS, team.name)}

        await eventually(queues, {mirror})
        await site.admin.delete(QUEUES, old)
        await next_goes_to(mirror)
    finally:
        moving = False
        await submitting
    assert (await site.admin.get(PODS, "service", team.name))["status"]["phase"] == "Running"
    assert [queue for queue, _ in itertools.groupby(went_to)] == [old, mirror]


async def test_a_redirected_workload_stays_put_and_the_old_queue_is_the_fallback(site, team):
    old, other = await site.queue(), await site.queue()
    mirror = (await team.ready(old, await site.parent()))["mirror"]
    await eventually(lambda: admitted_to(team, old), old)
    await team.client.apply(JOBS, job(team.name, "before", old), manager="gitops")
    await label(team, "redirect")
    await eventually(lambda: admitted_to(team, old), mirror)
    await eventually(lambda: admitted_to(team, other), other)
    await team.client.apply(JOBS, job(team.name, "after", old), manager="gitops")
    assert (await team.submit(old))["spec"]["queue"] == mirror
    if site.is_real:
        plain = pod(team.name, "plain", {GPU: "1"}, node="")
        plain["metadata"]["annotations"][QUEUE_ANNOTATION] = old
        group = f"podgroup-{(await site.admin.create(PODS, plain))['metadata']['uid']}"
        made = await eventually(lambda: site.admin.get(POD_GROUPS, group, team.name))
        assert made["spec"]["queue"] == mirror

    site.gates.append(lambda *_: "over budget")
    try:
        assert "over budget" in await admitted_to(team, old)
    finally:
        site.gates.clear()
    async with site.admission.stopped():
        assert await admitted_to(team, old) == old
    # The API server may first try a connection to the stopped webhook.
    await eventually(lambda: admitted_to(team, old), mirror)
    await team.edit(old, state="Closed")
    await eventually(lambda: admitted_to(team, old), old)
    for name, queue in (("before", old), ("after", mirror)):
        again = {"spec": {"queue": old}}
        patched = await team.client.patch(JOBS, name, again, namespace=team.name)
        assert patched["spec"]["queue"] == queue

    await confine(team)
    spec = {"schedule": "0 0 1 1 *", "jobTemplate": {"spec": job("", "", old)["spec"]}}
    metadata = {"namespace": team.name, "name": "yearly"}
    await team.client.create(CRON_JOBS, {"metadata": metadata, "spec": spec})


async def test_a_completed_pod_group_with_a_waiting_pod_keeps_its_mirror(site, team):
    mirror = (await team.ready("main", await site.parent(), **gpus(1)))["mirror"]
    await accepted(lambda: team.submit("namespace/main", "sweep"))
    for name, count in (("first", 1), ("second", 2)):
        body = pod(team.name, name, {GPU: str(count)}, group="sweep", node="")
        body["metadata"]["annotations"][RUN_SECONDS] = "0"
        await site.admin.create(PODS, body)

    phase = partial(phase_of, team)
    await eventually(lambda: phase(POD_GROUPS, "sweep"), "Completed")
    assert await phase(PODS, "second") == "Pending"
    assert "ParentHasWorkloads" in await refusal(team.create("child", "main"))
    await team.edit("main", state="Closed")
    await team.reaches("main", "QueueClosing")
    assert "must be closed and drained" in await refusal(team.delete("main"))
    async with site.admission.stopped():
        await team.create("child", "main")
    await team.edit("main", state="Open")
    await team.reaches("child", "ParentHasWorkloads")
    assert list(await team.mirrors()) == [mirror]

    await eventually(lambda: admitted_to(team, "namespace/main"), mirror)
    await team.edit("main", **gpus(2))
    await eventually(lambda: phase(PODS, "second"), "Succeeded")
    await team.reaches("child", "Ready")


@pytest.mark.parametrize("kind", [BATCH_JOBS, Resource("apps/v1", "ReplicaSet", "replicasets")])
async def test_a_completed_pod_group_keeps_its_queue_while_more_pods_may_come(site, team, kind):
    await team.ready("main", await site.parent())
    template = {"spec": pod("", "", {}, node="", restartPolicy="Never")["spec"]}
    body = {"metadata": {"namespace": team.name, "name": "steps"}, "spec": {"template": template}}
    batch_job = await site.admin.create(BATCH_JOBS, body)
    owner = batch_job | {"apiVersion": kind.api_version, "kind": kind.kind}
    metadata = {"namespace": team.name, "name": "steps", **owned_by(owner)}
    group = {"metadata": metadata, "spec": {"queue": "namespace/main", "minMember": 1}}
    await accepted(lambda: team.client.create(POD_GROUPS, group))
    first = pod(team.name, "first", {GPU: "1"}, group="steps", node="")
    first["metadata"]["annotations"][RUN_SECONDS] = "0"
    await site.admin.create(PODS, first)
    await eventually(lambda: phase_of(team, POD_GROUPS, "steps"), "Completed")
    await team.edit("main", state="Closed")
    await team.reaches("main", "QueueClosing")
    if kind == BATCH_JOBS:
        ends = [{"type": each, "status": "True"} for each in ("FailureTarget", "Failed")]
        ended = {
            "status": {"startTime": batch_job["metadata"]["creationTimestamp"], "conditions": ends}
        }
        await site.admin.patch(kind, "steps", ended, namespace=team.name, subresource="status")
    else:
        await team.client.delete(POD_GROUPS, "steps", team.name)
    await team.reaches("main", "QueueClosed")


async def test_a_cap_binds_a_namespace_that_sets_no_limits_and_follows_the_administrator(
    site, team
):
    parent = await site.parent(**gpus(64, 32))

    def cap(count):
        text = json.dumps({"*": gpus(count), "someone-else": gpus(40)})
        change = {"metadata": {"annotations": {NAMESPACE_LIMITS: text}}}
        return site.admin.patch(QUEUES, parent.removeprefix("cluster/"), change)

    async def capabilities():
        return [spec.get("capability", {}).get(GPU) for spec in (await team.mirrors()).values()]

    assert "not a Kubernetes quantity" in await refusal(cap("many"))
    await cap(4)
    await team.ready("top", parent)
    await team.ready("leaf", "top", **gpus(16))
    await eventually(capabilities, ["4", "4"])
    await cap(2)
    await eventually(capabilities, ["2", "2"])
    assert "caps this namespace at 2" in await refusal(team.edit("top", **gpus(deserved=3)))
    for name in ("a", "b"):
        manifest = job(team.name, name, "namespace/leaf", each=2)
        await accepted(lambda manifest=manifest: team.client.create(JOBS, manifest))
        await runs(team, "a")
    # The scheduler has been past "b" by the time that it runs a later Job.
    await team.client.create(JOBS, job(team.name, "later", "default"))
    await runs(team, "later")
    assert not await running(team, "b")
    await cap(20)
    await eventually(capabilities, ["16", "20"])
    await runs(team, "b")


async def test_a_job_flow_and_its_template_may_name_a_namespace_queue(site, team):
    spec, metadata = job("", "", "namespace/main")["spec"], {"namespace": team.name, "name": "step"}
    template = {"metadata": metadata, "spec": spec}
    assert "does not exist in namespace" in await refusal(
        team.client.create(JOB_TEMPLATES, template)
    )
    mirror = (await team.ready("main", await site.parent()))["mirror"]
    await eventually(lambda: admitted_to(team, mirror), mirror)
    flows = [
        {"name": "step", "patch": {"jobSpec": spec}},
        {"name": "plain"},
        {"name": "shared", "patch": {"jobSpec": spec | {"queue": "default"}}},
        {"name": "last", "patch": {"jobSpec": spec}},
    ]
    flow = {"metadata": metadata | {"name": "flow"}, "spec": {"flows": flows}}
    for _ in range(2):
        stored = await team.client.apply(JOB_TEMPLATES, template, manager="gitops")
        assert stored["spec"]["queue"] == mirror
        stored = await team.client.apply(JOB_FLOWS, flow, manager="gitops")
        queues = [f["patch"]["jobSpec"]["queue"] for f in stored["spec"]["flows"] if "patch" in f]
        assert queues == [mirror, "default", mirror]
    if site.is_real:
        await runs(team, "flow-step")
        assert (await site.admin.get(JOBS, "flow-step", team.name))["spec"]["queue"] == mirror
    await team.client.delete(JOB_FLOWS, "flow", team.name)
