"""Against Volcano's own scheduler, controllers and webhooks, with 64 GPUs."""

import asyncio
from collections import Counter

import pytest
import yaml

from queueledger.domain.quantities import parse_resources
from queueledger.embedded.postgres import Postgres
from queueledger.kube.resources import (
    COMMANDS,
    JOBS,
    POD_GROUPS,
    PODS,
    QUEUES,
    RESOURCE_CLAIMS,
    Resource,
)
from queueledger.sandbox.initial_objects import SCHEDULER_CONFIG
from queueledger.sandbox.stand_ins import StandInKubelet
from queueledger.sandbox.volcano import Volcano, volcano_bin_dir
from tests.support.objects import DEVICE, DEVICE_CLASS, GPU, claiming, create_claim, devices, pod
from tests.support.queue_checker import Checker
from tests.support.queues import QUEUE_ANNOTATION, Site, gpus, group_of, job
from tests.support.waiting import eventually

pytestmark = pytest.mark.skipif(
    not volcano_bin_dir(), reason="VOLCANO_BIN_DIR names no Volcano binaries"
)

BOTH = pytest.mark.parametrize("kind", ["NamespaceQueue", "Queue"])
# The scheduler works once a second.
STEADY_SECONDS = 3


@pytest.fixture(scope="module")
async def site(new_api_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("volcano")
    config = yaml.safe_load(SCHEDULER_CONFIG) | {"actions": "enqueue, allocate, reclaim, backfill"}
    async with (
        new_api_server() as server,
        Volcano(
            folder, server.kubeconfig, volcano_bin_dir(), scheduler_config=yaml.safe_dump(config)
        ),
        Postgres(folder / "postgres", durable=False) as postgres,
        Site(server, folder) as site,
        StandInKubelet(site.admin),
        Checker(site.admin),
        site.service(database_url=postgres.url) as site.running,
    ):
        yield site


@pytest.fixture
async def team(site):
    tenant = await site.tenant()
    yield tenant
    for kind in (JOBS, PODS, POD_GROUPS):
        await site.admin.request("DELETE", kind.path(tenant.name))
    await eventually(lambda: site.admin.list(PODS, tenant.name), [])


@pytest.fixture(scope="module")
async def parents(site):
    """Equal parents for the two kinds, with no guarantee between tests to skew the next one."""
    return {"NamespaceQueue": await site.parent(), "Queue": await site.queue()}


@pytest.fixture
async def build(site, team, parents, kind):
    """Makes a parent with leaves, of one kind or the other; gives the leaves' references."""
    pool = parents[kind].removeprefix("cluster/")
    made = []

    async def limit(spec):
        blank = dict.fromkeys(("capability", "deserved", "guarantee"))
        await site.admin.patch(QUEUES, pool, {"spec": blank | spec})

    async def build(top, **leaves):
        await limit(top)
        if kind == "Queue":
            made.append(await site.queue(parent=pool, **top))
            made.extend([await site.queue(parent=made[0], **spec) for spec in leaves.values()])
            return dict(zip(leaves, made[1:], strict=True))
        await team.ready("top", parents[kind], **top)
        for name, spec in leaves.items():
            await team.ready(name, "top", **spec)
        made.extend(["top", *leaves])
        return {name: f"namespace/{name}" for name in leaves}

    yield build
    await site.admin.request("DELETE", JOBS.path(team.name))
    await eventually(lambda: site.admin.list(POD_GROUPS, team.name), [])
    for name in reversed(made):
        if kind == "Queue":
            await asyncio.sleep(0.2)
            await site.admin.delete(QUEUES, name)
        else:
            await team.delete(name)
            await team.vanishes(name)
    await asyncio.sleep(0.2)
    await limit({})


async def submit(team, queues, name, pods, each, gang=1):
    """An elastic Job, so that the scheduler binds as many pods as the queue may have."""
    body = job(team.name, name, queues[name], pods, each=each, minAvailable=gang)
    await team.client.create(JOBS, body)


async def held(team):
    """GPUs bound, by Job."""
    found = Counter()
    for each in await team.site.admin.list(PODS, team.name):
        if each["spec"].get("nodeName") and "deletionTimestamp" not in each["metadata"]:
            limits = each["spec"]["containers"][0]["resources"]["limits"]
            found[each["metadata"]["labels"]["volcano.sh/job-name"]] += int(limits[GPU])
    return dict(found)


async def settles_at(team, **expected):
    await eventually(lambda: held(team), expected, seconds=60)
    await asyncio.sleep(STEADY_SECONDS)
    assert await held(team) == expected


async def test_a_tenant_makes_a_tree_and_a_job_and_our_numbers_are_the_schedulers(site, team):
    parent = await site.parent(**gpus(16, 16))
    await team.create("top", parent, **gpus(16, 8))
    await team.create("leaf", "top", **gpus(8, 4))
    body = job(team.name, "train", "namespace/leaf", 5, minAvailable=2)
    container = body["spec"]["tasks"][0]["template"]["spec"]["containers"][0]
    container["resources"]["requests"] = {"cpu": "1500m", "memory": "3Gi"}
    await team.client.create(JOBS, body)
    await eventually(lambda: held(team), {"train": 5})
    # What `kubectl apply` sends the second time, to a field that Volcano holds immutable.
    again = {"spec": {"queue": "namespace/leaf"}}
    await team.client.patch(JOBS, "train", again, namespace=team.name)

    async def allocations(name):
        status = (await team.get(name))["status"]
        theirs = (await site.admin.get(QUEUES, status["mirror"]))["status"].get("allocated", {})
        theirs.pop("pods", None)  # The scheduler's count of pods, which no pod requests.
        return [parse_resources(each, "") for each in (status.get("allocated"), theirs)]

    expected = parse_resources({GPU: 5, "cpu": "7500m", "memory": "15Gi"}, "")
    for name in ("leaf", "top"):
        await eventually(lambda name=name: allocations(name), [expected, expected], seconds=30)


async def test_a_plain_pod_reaches_its_queue_by_annotation(site, team):
    mirror = (await team.ready("main", await site.parent()))["mirror"]
    body = pod(team.name, "plain", {GPU: "1"}, node="")
    body["metadata"]["annotations"][QUEUE_ANNOTATION] = "namespace/main"
    await site.admin.create(PODS, body)

    async def bound():
        return (await site.admin.get(PODS, "plain", team.name))["spec"].get("nodeName")

    await eventually(bound)
    assert [g["spec"]["queue"] for g in await site.admin.list(POD_GROUPS, team.name)] == [mirror]


async def test_a_job_restarts_in_a_closing_queue(site, team):
    await team.ready("main", await site.parent())
    admitted = await team.client.create(JOBS, job(team.name, "train", "namespace/main"))
    await eventually(lambda: held(team), {"train": 1})
    await team.edit("main", state="Closed")
    await team.reaches("main", "QueueClosing")

    async def uids(kind):
        return {each["metadata"]["uid"] for each in await site.admin.list(kind, team.name)}

    groups, pods = await uids(POD_GROUPS), await uids(PODS)
    (target,) = group_of(admitted)["metadata"]["ownerReferences"]
    metadata = {"namespace": team.name, "name": "restart"}
    command = {"metadata": metadata, "action": "RestartJob", "target": target}
    await site.admin.create(COMMANDS, command)

    async def runs_anew():
        renewed = await uids(POD_GROUPS) - groups and await uids(PODS) - pods
        return renewed and await held(team) == {"train": 1}

    await eventually(runs_anew, seconds=45)
    assert (await team.condition("main"))["reason"] == "QueueClosing"


async def test_volcano_accepts_a_tree_being_resized_both_ways_at_once(site, team):
    def limits(cpu, count):
        return {kind: {"cpu": str(cpu), GPU: str(count)} for kind in ("capability", "deserved")}

    await team.ready("top", await site.parent(**limits(8, 8)), **limits(8, 2))
    await team.ready("leaf", "top", **limits(8, 2))
    await team.edit("top", **limits(8, 8))
    await team.edit("leaf", **limits(2, 8))
    await team.edit("top", **limits(2, 8))

    async def mirrored():
        return [spec["deserved"] for spec in (await team.mirrors()).values()]

    await eventually(mirrored, [limits(2, 8)["deserved"]] * 2)


@BOTH
async def test_capability(team, build):
    queues = await build(gpus(32), a=gpus(12))
    await submit(team, queues, "a", 5, 4)
    await settles_at(team, a=12)


@BOTH
async def test_parent_capability(team, build):
    queues = await build(gpus(16), a=gpus(12), b=gpus(12))
    await submit(team, queues, "a", 3, 4)
    await eventually(lambda: held(team), {"a": 12})
    await submit(team, queues, "b", 3, 4)
    await settles_at(team, a=12, b=4)


@BOTH
async def test_guarantee(team, build):
    queues = await build(gpus(32, 32, 8), a={}, b=gpus(None, 8, 8))
    await submit(team, queues, "a", 8, 4)
    await settles_at(team, a=24)
    await submit(team, queues, "b", 2, 4)
    await eventually(lambda: held(team), {"a": 24, "b": 8})


@BOTH
async def test_reclaim(team, build):
    queues = await build(gpus(64, 64), a=gpus(deserved=48), b=gpus(deserved=16))
    await submit(team, queues, "a", 8, 8)
    await eventually(lambda: held(team), {"a": 64})
    # Volcano reclaims only for a Job that is short of its gang.
    await submit(team, queues, "b", 2, 8, gang=2)
    await settles_at(team, a=48, b=16)


async def test_our_claimed_devices_are_the_schedulers_and_so_is_their_limit(site, team):
    def api(kind, plural):
        return Resource(RESOURCE_CLAIMS.api_version, kind, plural)

    device_class = {"metadata": {"name": DEVICE_CLASS}, "spec": {}}
    await site.admin.create(api("DeviceClass", "deviceclasses"), device_class)
    cards = {
        "driver": DEVICE_CLASS,
        "nodeName": "h100-1",
        "pool": {"name": "h100-1", "generation": 1, "resourceSliceCount": 1},
        "devices": [{"name": f"gpu-{number}"} for number in range(8)],
    }
    slices = api("ResourceSlice", "resourceslices")
    await site.admin.create(slices, {"metadata": {"name": "h100-1"}, "spec": cards})
    limit = {"capability": {DEVICE: "4"}}
    mirror = (await team.ready("main", await site.parent(**limit), **limit))["mirror"]
    for claim, count in (("shared", 2), ("own", 1), ("large", 2)):
        await create_claim(site.admin, team.name, claim, devices(count))

    async def start(name, claim):
        await team.submit("namespace/main", name)
        body = pod(team.name, name, {"cpu": "1"}, group=name, node="", **claiming(claim))
        await site.admin.create(PODS, body)

    async def allocated():
        theirs = (await site.admin.get(QUEUES, mirror))["status"].get("allocated", {})
        ours = (await team.get("main"))["status"].get("allocated", {})
        return theirs.get(DEVICE), ours.get(DEVICE), ours.get("cpu")

    for name, claim, expected in (
        ("a", "shared", "221"),
        ("b", "shared", "222"),
        ("c", "own", "333"),
    ):
        await start(name, claim)
        await eventually(allocated, tuple(expected))
    # Volcano wants room in the parent even for a claim that the queue already counts.
    for name, claim in (("d", "large"), ("e", "shared")):
        await start(name, claim)
        await asyncio.sleep(STEADY_SECONDS)
        assert await allocated() == ("3", "3", "3")
        causes = (await site.running.cli_json("why", name, "-n", team.name))["causes"]
        assert f"has 1 {DEVICE} left and the gang needs 2" in causes[0]["message"]

    for name, expected in (("e", "333"), ("a", "332"), ("c", "442")):
        await site.admin.delete(PODS, name, team.name)
        await eventually(allocated, tuple(expected))
