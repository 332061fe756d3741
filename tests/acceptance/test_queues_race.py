"""Tenants act at random while reconcilers are killed and overlap, with no webhook to help."""

import asyncio
import os
import random

import pytest

from queueledger.domain.queues.references import mirror_name
from queueledger.kube.resources import NAMESPACE_QUEUES, POD_GROUPS, QUEUE_GRANTS, QUEUE_TREES
from tests.support.objects import GPU
from tests.support.queue_checker import Checker
from tests.support.queues import gpus, random_limits, refusal
from tests.support.waiting import eventually

SEED = int(os.environ.get("RACE_SEED", "1"))
CHANGES = int(os.environ.get("RACE_CHANGES", "150"))
"""The race lasts until mirrors have changed this often, however slow the machine."""
NAMES = ["a", "b", "c", "d"]


async def act(rng, team, parents):
    name, draw = rng.choice(NAMES), rng.random()
    parent = rng.choice([*parents, *NAMES[: NAMES.index(name)], rng.choice(NAMES)])
    limits = random_limits(rng, [GPU])
    whole = {
        "capability": {GPU: limits["capability"].get(GPU)},
        "deserved": {GPU: limits["deserved"].get(GPU)},
        "guarantee": {"resource": {GPU: limits["guarantee"]["resource"].get(GPU)}},
    }
    wrong = rng.choice([mirror_name(team.name, name, parent=True), parents[0].partition("/")[2]])
    group = f"group-{rng.randrange(2)}"
    if draw < 0.25:
        await team.create(name, parent, **limits)
    elif draw < 0.50:
        await team.edit(name, **whole)
    elif draw < 0.60:
        await team.edit(name, parent=parent)
    elif draw < 0.65:
        await team.edit(name, state="Closed" if draw < 0.62 else "Open")
    elif draw < 0.75:
        await team.delete(name)
    elif draw < 0.85:
        await team.submit(mirror_name(team.name, name), group)
    elif draw < 0.90:
        await team.submit(wrong, group)
    else:
        await team.client.delete(POD_GROUPS, group, team.name)


@pytest.mark.slow
async def test_no_race_or_crash_ever_makes_an_invalid_tree(site):
    parents = [await site.parent(**gpus(12, 8, 4)) for _ in range(2)]
    teams = [await site.tenant() for _ in range(4)]
    rival = site.new_reconciler()

    async def tenant(number, team):
        rng = random.Random(f"{SEED}/{number}")
        while checker.mirror_writes < CHANGES:
            await refusal(act(rng, team, parents))
            await asyncio.sleep(rng.random() * 0.04)

    async def kill():
        """Each kill follows a change to a mirror, which is when a pass is under way."""
        rng, kills = random.Random(f"{SEED}/kills"), 0
        while (seen := checker.mirror_writes) < CHANGES:
            due = min(seen + rng.randint(1, 12), CHANGES)
            while checker.mirror_writes < due:
                await asyncio.sleep(0.005)
            async with rng.choice([site.reconciler, rival]).stopped():
                kills += 1
        return kills

    await rival.start()
    async with Checker(site.admin) as checker:
        async with site.admission.stopped():
            kills, *_ = await asyncio.gather(kill(), *(tenant(*each) for each in enumerate(teams)))
            await rival.stop()
            for team in teams:
                await eventually(lambda team=team: status_matches_mirrors(site, team))
                for kind in (POD_GROUPS, NAMESPACE_QUEUES):
                    await site.admin.request("DELETE", kind.path(team.name))
        await eventually(lambda: leftovers(site, teams), [])
    print(f"seed {SEED}: {kills} kills, {checker.mirror_writes} mirror changes")
    assert kills >= 2


async def status_matches_mirrors(site, team):
    queues = await site.admin.list(NAMESPACE_QUEUES, team.name)
    statuses = [queue.get("status", {}) for queue in queues]
    reported = {
        s["mirror"]: s.get("granted", {}).get("deserved") for s in statuses if "mirror" in s
    }
    actual = {name: spec.get("deserved") for name, spec in (await team.mirrors()).items()}
    return reported == actual


async def leftovers(site, teams):
    found = await site.admin.list(NAMESPACE_QUEUES)
    found += [each for each in await site.admin.list(QUEUE_GRANTS) if each["status"].get("grants")]
    found += [tree for tree in await site.admin.list(QUEUE_TREES) if tree["status"].get("shares")]
    return found + [name for team in teams for name in await team.mirrors()]
