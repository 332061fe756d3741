"""A tenant invents names, on a real API server and with the whole service as a process."""

import json
import time
from pathlib import Path

import pytest

from queueledger.domain.instants import instant_text
from queueledger.kube.resources import BUDGETS, NAMESPACE_USAGES, NAMESPACES, PODS, RATE_CARDS
from queueledger.sandbox.stand_ins import StandInQueueController
from tests.audit.support import new_database
from tests.support.invented_names import (
    create_padded_pods,
    delete_pods,
    invented,
    move_padded_pods,
)
from tests.support.money import card_spec, rate
from tests.support.objects import (
    DEVICE,
    GPU,
    claiming,
    create_claim,
    create_group,
    create_namespace,
    create_node,
    devices,
    pod,
    reserve_claim,
    run_pod,
    unique,
)
from tests.support.queues import Site, refusal
from tests.support.waiting import eventually

OTHER = "(other)"
SINCE = instant_text(int(time.time()) - 7200)


@pytest.fixture(scope="module")
async def site(new_api_server, postgres, tmp_path_factory):
    async with (
        new_api_server() as server,
        Site(server, tmp_path_factory.mktemp("site")) as site,
        StandInQueueController(site.admin),
        new_database(postgres) as database,
    ):
        await refusal(
            site.admin.create(NAMESPACES, {"metadata": {"name": site.settings.namespace}})
        )
        site.database = database
        async with site.service(database_url=database.url) as site.served:
            yield site


async def namespace(site):
    return await create_namespace(site.admin, unique("team"))


async def rows(site, team, **params):
    await site.served.caught_up()
    return await site.served.get("usage", from_=SINCE, namespace=team, **params)


async def used(site, team, **params):
    usage = (await rows(site, team, **params))["total"]["usage"]
    return {name: float(amount) for name, amount in usage.items()}


@pytest.mark.slow
async def test_padded_pods_cost_nobody_else_anything(site):
    admin, parent = site.admin, await site.parent()
    victim, team = await site.tenant(), await namespace(site)
    await victim.ready("train", parent)
    await run_pod(admin, victim.name, "large", {GPU: "1000000"}, int(time.time()) - 3600)
    limits = {"hours": {GPU: "1"}}
    spec = {"tenant": victim.name, "limits": limits, "period": "Year", "action": "Block"}
    await admin.create(BUDGETS, {"metadata": {"name": victim.name}, "spec": spec})
    spec = {"queue": "root", "limits": {"hours": {GPU: 10**14}}, "period": "Year"}
    await admin.create(BUDGETS, {"metadata": {"name": "everyone"}, "spec": spec})
    await eventually(lambda: refusal(victim.submit("namespace/train")))

    await create_group(admin, team, "job", phase="Running", minResources=invented("group"))
    pods = await create_padded_pods(admin, team, real={GPU: "2"}, group="job")
    await site.served.caught_up()
    await delete_pods(admin, team, pods)
    usage = await used(site, team)
    assert len(usage) == 2 and usage[OTHER] == 10_000 * usage[GPU] > 0
    assert list(await used(site, team, basis="reserved")) == [OTHER]

    async def shown():
        found = await admin.get(NAMESPACE_USAGES, "current", team)
        status = found.get("status", {}) if found else {}
        return status.get("usage", {}).get("hours", {}).keys() == {OTHER, GPU} and status

    async def has_measured_them():
        status = (await admin.get(BUDGETS, "everyone")).get("status", {})
        return team in [each["name"] for each in status.get("namespaces", ())] and status["state"]

    status = await eventually(shown)
    assert "more than 32 resource names" in status["warnings"][0]
    await eventually(has_measured_them, "OK")
    assert "is used up" in await refusal(victim.submit("namespace/train"))
    assert "20,000 of its resources" in json.dumps(await site.served.get("audit/quarantine"))
    told = json.dumps(await site.served.get("history", object=f"pod/{team}/{pods[0]}"))
    assert "invented" in told and "20000" in told and len(told) < 10_000
    async with site.database.writing() as driver:
        assert await driver.fetchval("SELECT max(length(payload)) FROM events") < 5000


async def test_real_resources_are_kept_whenever_they_appear_and_across_a_restart(site):
    admin, team = site.admin, await namespace(site)
    early, late, rated = (f"example.com/{unique(stem)}" for stem in ("early", "late", "rated"))
    await create_node(admin, capacity={early: "4"})
    for number in range(10):
        await admin.create(PODS, pod(team, f"few-{number}", invented(f"few{number}", 8)))
    await site.served.caught_up()
    await site.served.kill()

    real = {GPU: "1", early: "1", late: "1", rated: "1", "nvidia.com/gpumem": "1"}
    await admin.create(PODS, pod(team, "one-more", invented("more", 1)))
    [padded] = await create_padded_pods(admin, team, 1, names=100, real=real)
    await site.served.start()
    before = await used(site, team)
    assert {GPU, early, "nvidia.com/gpumem", OTHER} < before.keys()
    assert len(before) == 32 + 4

    await create_node(admin, capacity={late: "4"})
    await admin.create(RATE_CARDS, {"metadata": {"name": "late"}, "spec": card_spec(rate(rated))})

    async def own():
        usage = await used(site, team, pod=padded)
        return {name: amount / usage[GPU] for name, amount in usage.items()}

    await eventually(own, dict.fromkeys(real, 1) | {OTHER: 100})


async def test_invented_claims_do_not_push_out_a_claimed_device(site):
    admin, team = site.admin, await namespace(site)
    names = [f"absent-{number}" for number in range(500)]
    capacity = {"requests": invented("part", 500)}
    await create_claim(admin, team, "zz-real", devices(capacity=capacity))
    await reserve_claim(admin, team, "zz-real", [], ["gpus"])
    await site.served.caught_up()
    holder = await admin.create(PODS, pod(team, "holder", {}, **claiming(*names, "zz-real")))
    await reserve_claim(admin, team, "zz-real", [holder], ["gpus"])
    assert list(await eventually(lambda: used(site, team))) == [DEVICE]
    async with site.database.writing() as driver:
        query = "SELECT count(*), max(length(record)) FROM records WHERE namespace = $1"
        count, largest = await driver.fetchrow(query, team)
    assert count < 10 and largest < 5000


async def test_invented_queues_are_bounded_in_the_ledger_and_the_status(site):
    admin, team = site.admin, await namespace(site)
    for number in range(110):
        await create_group(
            admin, team, f"g{number}", f"q{number}", "Running", minResources={GPU: 1}
        )

    async def queues():
        """A group that the collector sees a second later has no usage yet."""
        found = (await rows(site, team, by="queue", basis="reserved"))["rows"]
        return {row["queue"] for row in found}

    await eventually(queues, {OTHER, *(f"q{number}" for number in range(100))})


@pytest.mark.slow
async def test_padded_pods_that_change_queue_take_little_memory(site):
    team = await namespace(site)
    await move_padded_pods(site.admin, team, ["default", await site.queue()], real={GPU: "1"})
    assert len(await used(site, team)) == 2
    # Without its checkpoint the collector lists them all again.
    await site.served.stop()
    async with site.database.writing() as driver:
        await driver.execute("UPDATE checkpoints SET checkpoint = NULL")
    await site.served.start()
    await site.served.caught_up()
    status = Path(f"/proc/{site.served.process.pid}/status").read_text()
    peak_kilobytes = int(status.partition("VmHWM:")[2].split()[0])
    assert peak_kilobytes < 350_000
