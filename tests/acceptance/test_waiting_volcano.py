"""`pending` and `why` against Volcano's own scheduler and controllers, with 64 GPUs.

tests/queue_queries/test_scheduler_states.py has the states seen here, and runs without Volcano.
"""

import pytest

from benchmarks.waiting.rig import configuration
from queueledger.embedded.postgres import Postgres
from queueledger.kube.resources import CONFIG_MAPS, JOBS, POD_GROUPS, PODS, QUEUES
from queueledger.sandbox.initial_objects import VOLCANO_NAMESPACE
from queueledger.sandbox.stand_ins import StandInKubelet
from queueledger.sandbox.stand_ins.kubelet import RUN_SECONDS
from queueledger.sandbox.volcano import Volcano, volcano_bin_dir
from tests.support.objects import GPU, pod
from tests.support.queues import QUEUE_ANNOTATION, Site, gpus, job
from tests.support.waiting import eventually

pytestmark = pytest.mark.skipif(
    not volcano_bin_dir(), reason="VOLCANO_BIN_DIR names no Volcano binaries"
)


@pytest.fixture(scope="module")
async def site(new_api_server, tmp_path_factory):
    folder, config = tmp_path_factory.mktemp("volcano"), configuration("hierarchy", 1.2)
    async with (
        new_api_server() as server,
        Volcano(folder, server.kubeconfig, volcano_bin_dir(), scheduler_config=config),
        Postgres(folder / "postgres", durable=False) as postgres,
        Site(server, folder) as site,
        StandInKubelet(site.admin),
    ):
        data, name = {"data": {"volcano-scheduler.conf": config}}, "volcano-scheduler-configmap"
        await site.admin.patch(CONFIG_MAPS, name, data, namespace=VOLCANO_NAMESPACE)
        # With this scope, other schedulers' pods are known only to the API's own watch.
        async with site.service(
            database_url=postgres.url, scheduler_names="volcano"
        ) as site.running:
            yield site


@pytest.fixture
async def team(site):
    tenant = await site.tenant()
    yield tenant
    for kind in (JOBS, PODS, POD_GROUPS):
        await site.admin.request("DELETE", kind.path(tenant.name))
    await eventually(lambda: site.admin.list(PODS, tenant.name), [])


async def submit(team, name, queue, pods=1, **spec):
    body = job(team.name, name, f"namespace/{queue}", pods, **spec)
    # Volcano takes a Job's minResources from its requests alone.
    resources = body["spec"]["tasks"][0]["template"]["spec"]["containers"][0]["resources"]
    resources["requests"] = resources["limits"]
    await team.client.create(JOBS, body)


async def bound(team):
    """The Job, or else the name, of each pod that holds a Node."""
    return sorted(
        each["metadata"].get("labels", {}).get("volcano.sh/job-name", each["metadata"]["name"])
        for each in await team.site.admin.list(PODS, team.name)
        if each["spec"].get("nodeName") and each["status"]["phase"] != "Succeeded"
    )


async def explained(team, name, phase, *expected):
    """Wait until `why` gives this phase, and these reasons and queues."""
    report = {}

    async def answer():
        query = {"podgroup": name, "namespace": team.name}
        report.update((await team.site.running.request("GET", "/api/v1/why", params=query)).json())
        causes = [(each["reason"], each["queue"]) for each in report.get("causes", ())]
        return report.get("podgroup", {}).get("phase"), causes

    await eventually(answer, (phase, list(expected)))
    return report


async def listed(team):
    return [row["job"] for row in (await team.site.running.get("pending"))["rows"]]


async def test_the_youngest_job_is_first_if_its_queue_has_the_lowest_share(site, team):
    await team.ready("top", await site.parent(**gpus(24, 24)), **gpus(24, 24))
    for name, deserved in (("busy", 8), ("idle", 8), ("filler", 8)):
        await team.ready(name, "top", **gpus(deserved=deserved))
    await submit(team, "holder", "busy", 2, each=8)
    await submit(team, "filler", "filler", each=8)
    await eventually(lambda: bound(team), ["filler", "holder", "holder"])
    await submit(team, "giant", "idle", 4, each=8)
    for name, queue in (("a", "busy"), ("b", "busy"), ("c", "idle")):
        await submit(team, name, queue, each=8)
    await eventually(lambda: listed(team), ["c", "a", "b", "giant"])
    await team.client.delete(JOBS, "filler", team.name)
    await eventually(lambda: bound(team), ["c", "holder", "holder"])


async def test_the_waiting_pods_of_running_and_completed_groups(site, team):
    await team.ready("main", await site.parent(), **gpus(4))
    queue = f"{team.name}/main"
    await team.submit("namespace/main", "steps")
    first = pod(team.name, "step-1", {GPU: "1"}, group="steps", node="")
    first["metadata"]["annotations"][RUN_SECONDS] = "0"
    await site.admin.create(PODS, first)
    await explained(team, "steps", "Completed", ("NotWaiting", None))

    await submit(team, "elastic", "main", 3, each=2, minAvailable=1)
    report = await explained(team, "elastic", "Running", ("QueueFull", queue))
    await eventually(lambda: bound(team), ["elastic", "elastic"])
    assert report["podgroup"]["needs"] == {GPU: "2"}
    await site.admin.create(PODS, pod(team.name, "step-2", {GPU: "1"}, group="steps", node=""))
    await explained(team, "steps", "Completed", ("QueueFull", queue))
    assert sorted(await listed(team)) == ["elastic", "steps"]

    # A closed NamespaceQueue still starts the pods that it has.
    await team.edit("main", state="Closed")
    await team.reaches("main", "QueueClosing")
    await site.running.caught_up()
    await explained(team, "step-2", "Completed", ("QueueFull", queue))
    await team.client.delete(JOBS, "elastic", team.name)
    await eventually(lambda: bound(team), ["step-2"])


async def test_overcommit_and_a_bare_pod_behind_another_schedulers_pods(site, team):
    await team.ready("main", await site.parent())
    nodes = [f"{model}-{number}" for model in ("a100", "h100") for number in range(1, 5)]
    for node in nodes:
        body = pod(team.name, node, {GPU: "8"}, node=node, schedulerName="default-scheduler")
        await site.admin.create(PODS, body)
    bare = pod(team.name, "bare", {GPU: "8"}, node="")
    bare["metadata"]["annotations"][QUEUE_ANNOTATION] = "namespace/main"
    await site.admin.create(PODS, bare)
    await explained(team, "bare", "Inqueue", ("NodesFull", None), ("SchedulerMessage", None))
    await submit(team, "held", "main", each=8)
    await explained(team, "held", "Pending", ("OvercommitLimit", None), ("NodesFull", None))
    for node in nodes[:2]:
        await site.admin.delete(PODS, node, team.name)
    await eventually(lambda: bound(team), sorted([*nodes[2:], "bare", "held"]))


async def test_each_full_queue_is_named_and_all_must_be_raised(site, team):
    parent = await site.parent(**gpus(8))
    await team.ready("top", parent)
    await team.ready("leaf", "top", **gpus(8))
    await submit(team, "first", "leaf", each=8)
    await eventually(lambda: bound(team), ["first"])
    await submit(team, "second", "leaf", each=2)
    pool = ("AncestorFull", parent.removeprefix("cluster/"))
    await explained(team, "second", "Pending", ("QueueFull", f"{team.name}/leaf"), pool)
    await site.admin.patch(QUEUES, pool[1], {"spec": gpus(10)})
    await explained(team, "second", "Pending", ("QueueFull", f"{team.name}/leaf"))
    await team.edit("leaf", **gpus(10))
    await eventually(lambda: bound(team), ["first", "second"])
