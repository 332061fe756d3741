"""Weights, guarantees and reclaim, before and after `queueledger plan`.

Each test runs on the stand-in and, if its binaries are at hand, on Volcano. Both must agree.
"""

import logging

import pytest

from queueledger.kube.resources import NAMESPACE_QUEUES, NODES, POD_GROUPS, PODS, QUEUES
from queueledger.kube.workloads import try_submitting
from queueledger.sandbox.stand_ins import RUN_SECONDS, StandInKubelet
from queueledger.sandbox.volcano import volcano_bin_dir
from queueledger.telemetry.metrics import UNENFORCED
from tests.support.objects import GPU, pod
from tests.support.queue_checker import Checker
from tests.support.queues import ALLOWED, Site, gpus
from tests.support.scheduling import SHIPPED, SWAPPED, Scheduling, with_reclaim
from tests.support.waiting import eventually

REAL = pytest.param(
    "volcano",
    marks=pytest.mark.skipif(
        not volcano_bin_dir(), reason="VOLCANO_BIN_DIR names no Volcano binaries"
    ),
)


@pytest.fixture(scope="module", params=["stand-in", REAL])
async def shared(request, new_api_server, tmp_path_factory):
    async with (
        new_api_server() as server,
        Site(server, tmp_path_factory.mktemp("plan")) as site,
        Scheduling(site, request.param == "volcano") as scheduling,
        StandInKubelet(site.admin),
        Checker(site.admin),
    ):
        await site.start_roles()
        scheduling.teams = [await site.tenant() for _ in range(3)]
        yield scheduling


@pytest.fixture
async def lab(shared):
    yield shared
    await shared.reset()


def manifest(resource, name, namespace=None, **spec):
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
    typed = {"apiVersion": resource.api_version, "kind": resource.kind}
    return {**typed, "metadata": metadata, "spec": spec}


async def contend(lab, loads, **options):
    """Each team asks for the whole cluster at the same moment."""
    async with lab.paused():
        await lab.clear(*loads)
        for team, queue in loads.items():
            await lab.submit(team, queue, 8, **options)


async def enforcement(team, name, reason):
    async def current():
        return (await team.condition(name, "LimitsEnforced")).get("reason")

    await eventually(current, reason)
    return (await team.condition(name, "LimitsEnforced"))["message"]


async def says(team, name, reason, text):
    return text in await enforcement(team, name, reason)


async def granted(team, name):
    return (await team.get(name))["status"]["granted"]["guarantee"]


async def specs(lab):
    found = {each["metadata"]["name"]: each["spec"] for each in await lab.admin.list(QUEUES)}
    return found, await lab.config()


@pytest.mark.slow
async def test_the_plan_keeps_weights_and_running_pods_and_has_a_way_back(lab):
    big, small, _ = lab.teams
    await lab.configure(SHIPPED)
    loads = {
        big: await lab.site.queue("big", weight=3),
        small: await lab.site.queue("small", weight=1),
    }
    await contend(lab, loads, elastic=True)
    await lab.settles_at({big: 48, small: 16})
    running, original = (await lab.running()).keys(), await specs(lab)

    plan = await lab.plan("-o", "yaml")
    assert await specs(lab) == original
    await lab.follow(plan)
    await lab.settles_at({big: 48, small: 16})
    assert (await lab.running()).keys() == running
    assert await lab.faults() == ""

    for elastic in (True, False):
        await contend(lab, loads, elastic=elastic)
        await lab.settles_at({big: 48, small: 16})

    # A borrower gives back exactly what it borrowed, and keeps the pod that has no GPU.
    await lab.clear(big, small)
    await lab.submit(small, "small", 1, gpus=0)
    await lab.submit(small, "small", 8)
    await lab.settles_at({big: 0, small: 64})
    report = await lab.plan("-o", "json")
    assert report["steps"] == []
    assert [(each["queue"], each["resources"][GPU]) for each in report["evictable"]] == [
        ("small", "48")
    ]
    await lab.submit(big, "big", 8)
    await lab.settles_at({big: 48, small: 16})
    assert len(running := (await lab.running()).keys()) == 9

    await lab.follow(plan, back=True)
    assert await specs(lab) == original
    await lab.settles_at({big: 48, small: 16})
    assert (await lab.running()).keys() == running


async def test_after_the_plan_a_guarantee_starts_in_a_full_cluster(lab):
    big, small, guest = lab.teams
    await lab.configure(SHIPPED)
    await lab.site.queue("big", weight=3)
    await lab.site.queue("small", weight=1)
    await lab.submit(small, "small", 2)
    await lab.settles_at({small: 16})
    await lab.shell(f"kubectl apply -f - <<'END'\n{await lab.plan('-o', 'yaml')}\nEND")
    await lab.configure(await lab.config())

    # The guest's guarantee comes out of the big team's share.
    shrunk = manifest(QUEUES, "big-share", **(await lab.admin.get(QUEUES, "big-share"))["spec"])
    shrunk["metadata"]["annotations"] = {"queueledger.io/planned": "share"}
    shrunk["spec"]["deserved"][GPU] = "40"
    pool = manifest(QUEUES, "guests", parent="all-queues", **gpus(None, 8, 8))
    pool["metadata"]["annotations"] = {ALLOWED: "*"}
    queue = manifest(NAMESPACE_QUEUES, "main", guest.name, parent="cluster/guests", **gpus(8, 8, 8))
    await lab.follow(await lab.plan("-f", lab.write("f.yaml", queue, pool, shrunk), "-o", "yaml"))
    await guest.reaches("main", "Ready")
    await enforcement(guest, "main", "Enforced")
    assert await granted(guest, "main") == {GPU: "8"}
    assert await lab.faults() == ""

    # Two teams together can fill the room that is kept free from either alone.
    within_share = (await lab.running()).keys()
    await lab.submit(big, "big", 8)
    await lab.settles_at({big: 48, small: 16})
    await lab.submit(guest, "namespace/main", 1)
    await lab.settles_at({big: 40, small: 16, guest: 8})
    assert (await lab.running()).keys() >= within_share

    await lab.clear(small, guest)
    await lab.settles_at({big: 56})
    running = (await lab.running()).keys()
    await lab.submit(guest, "namespace/main", 1)
    await lab.settles_at({big: 56, guest: 8})
    assert (await lab.running()).keys() > running


async def test_swapping_the_plugin_alone_loses_the_weights_and_doctor_fails(lab):
    big, small, _ = lab.teams
    await lab.configure(SWAPPED)
    loads = {
        small: await lab.site.queue("a-small", weight=1),
        big: await lab.site.queue("big", weight=3),
    }
    await contend(lab, loads, elastic=True)
    await lab.settles_at({big: 0, small: 64})
    assert 'ignores the weight of Queue "big"' in await lab.faults()

    # Reclaim would evict at once, so the plan leaves it off unless told otherwise.
    plan = await lab.plan("-o", "yaml")
    assert "Reclaim is left off" in plan
    await lab.follow(plan)
    await lab.settles_at({big: 0, small: 64})
    assert await lab.faults() == ""
    # Within one cycle, the first branch of the tree takes all that is free.
    await contend(lab, loads, elastic=True)
    await lab.settles_at({big: 0, small: 64})
    await lab.follow(await lab.plan("--allow-evictions", "-o", "yaml"))
    await lab.settles_at({big: 48, small: 16})


async def test_a_guarantee_that_keeps_nothing_free_is_not_granted_until_it_does(lab):
    greedy, owner, _ = lab.teams
    await lab.configure(SWAPPED)
    for team in (greedy, owner):
        parent = await lab.site.parent(team.name, **gpus(None, 32, 8))
        await team.ready("main", parent, **gpus(None, 32, 8))
    await lab.submit(greedy, "namespace/main", 8)
    await lab.settles_at({greedy: 64})
    await lab.submit(owner, "namespace/main", 1)
    await lab.settles_at({greedy: 64, owner: 0})
    message = await enforcement(owner, "main", "GuaranteeNotEnforced")
    assert "neither granted nor charged" in message
    assert "queueledger plan" in message
    assert await granted(owner, "main") == {}
    assert f"guarantee[{GPU}] of" in await lab.faults()

    plan = await lab.plan("--allow-evictions", "-o", "yaml")
    assert plan.count("EVICTS") == 1
    await lab.follow(plan)
    await lab.settles_at({greedy: 56, owner: 8})
    await enforcement(owner, "main", "Enforced")
    assert await granted(owner, "main") == {GPU: "8"}
    assert await lab.faults() == ""


async def test_a_team_within_its_share_is_evicted_only_without_the_plan(lab):
    team, idler, claimant = lab.teams
    await lab.configure(with_reclaim(SWAPPED))
    await team.ready("main", await lab.site.parent(**gpus(None, 32)))
    await lab.site.queue("nothing")
    await lab.site.queue("claimant", **gpus(None, 32))
    await lab.submit(team, "namespace/main", 4, elastic=True, model="H100")
    await lab.submit(idler, "nothing", 4, model="A100")
    await lab.settles_at({team: 32, idler: 32})
    await eventually(lambda: says(team, "main", "ShareNotEnforced", "within their share"))
    faults = await lab.faults()
    assert "gang and conformance can choose victims" in faults
    assert f'"{team.name}/main" while a parent is within its share' in faults
    # The scheduler takes the first Node that it can clear, so the claimant asks for the team's.
    await lab.submit(claimant, "claimant", 3, model="H100")
    await lab.settles_at({team: 8, idler: 32, claimant: 24})

    await lab.clear(team, claimant)
    await lab.submit(team, "namespace/main", 4, elastic=True)
    await lab.settles_at({team: 32, idler: 32})
    await lab.follow(await lab.plan("-o", "yaml"))
    await enforcement(team, "main", "Enforced")
    assert await lab.faults() == ""
    await lab.submit(claimant, "claimant", 3, model="H100")
    await lab.settles_at({team: 32, idler: 32, claimant: 0})
    await lab.submit(claimant, "claimant", 3)
    await lab.settles_at({team: 32, idler: 8, claimant: 24})


async def test_a_reset_config_map_refuses_no_workload_and_is_reported(lab, caplog):
    team, *_ = lab.teams
    await lab.configure(SWAPPED)
    await lab.admin.patch(QUEUES, "default", {"spec": gpus(8)})
    parent = await lab.site.parent(team.name, **gpus(64, 8, 8))
    await team.ready("main", parent, **gpus(None, 8, 8))
    await enforcement(team, "main", "Enforced")
    assert await granted(team, "main") == {GPU: "8"}
    await lab.submit(team, "namespace/main", 1)
    await lab.settles_at({team: 8})
    running, mirrors = (await lab.running()).keys(), await team.mirrors()

    await lab.configure(SHIPPED)
    assert "still accepted" in await enforcement(team, "main", "HierarchyUnsupported")
    assert await granted(team, "main") == {}
    assert (1, {"reason": "HierarchyUnsupported"}) in UNENFORCED.readings()
    await eventually(
        lambda: [
            each
            for each in caplog.records
            if each.levelno == logging.ERROR and "enableHierarchy" in each.getMessage()
        ]
    )
    await lab.submit(team, "namespace/main", 1)
    await lab.settles_at({team: 16})
    assert (await lab.running()).keys() > running
    assert await team.mirrors() == mirrors

    await lab.configure(SWAPPED)
    await enforcement(team, "main", "Enforced")
    assert await granted(team, "main") == {GPU: "8"}


async def test_doctor_fails_on_a_queue_that_was_opted_in_while_in_use(lab):
    team, *_ = lab.teams
    await lab.configure(SWAPPED)
    await team.submit(await lab.site.queue("busy"))
    assert await lab.faults() == ""
    await lab.site.allow("busy", team.name)
    assert f'Queue "busy" is in use by namespace "{team.name}"' in await lab.faults()


async def test_a_completed_pod_group_still_has_its_waiting_pod_scheduled(lab):
    team, *_ = lab.teams
    await lab.configure(SWAPPED)
    await team.submit("default", "two")
    first = pod(team.name, "first", {GPU: "1"}, group="two", node="")
    first["metadata"]["annotations"][RUN_SECONDS] = "0"
    await lab.admin.create(PODS, first)
    gated = {"nodeSelector": {"late": "true"}}
    await lab.admin.create(PODS, pod(team.name, "late", {GPU: "1"}, group="two", node="", **gated))

    async def phase():
        return (await lab.admin.get(POD_GROUPS, "two", team.name)).get("status", {}).get("phase")

    await eventually(phase, "Completed")
    await lab.admin.patch(NODES, "a100-1", {"metadata": {"labels": {"late": "true"}}})
    await eventually(phase, "Running")


@pytest.mark.slow
async def test_the_plans_commands_move_a_busy_team_to_its_own_queue_within_its_share(lab):
    rival, team = lab.teams[0], await lab.site.tenant()
    await lab.configure(SHIPPED)
    await lab.site.queue("big", weight=3)
    await lab.site.queue("small", weight=1)
    await lab.submit(team, "big", 2)
    await lab.settles_at({team: 16})
    running, report = (await lab.running()).keys(), await lab.plan("-o", "json")
    await lab.follow(await lab.plan("-o", "yaml"))
    for command in report["next"]:
        await lab.shell(command)

    async def queue():
        return (await try_submitting(team.client, team.name, "big"))["spec"]["queue"]

    await eventually(queue, f"nq.{team.name}.big")
    await lab.submit(rival, "small", 6)
    await lab.settles_at({team: 16, rival: 48})
    await lab.submit(team, "big", 8)
    await lab.settles_at({team: 48, rival: 16})
    assert (await lab.running()).keys() >= running
    assert await lab.faults() == ""
