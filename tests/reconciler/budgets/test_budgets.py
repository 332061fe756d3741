"""Budgets on a real API server and ledger, with the shipped roles. The tests supply the time."""

import asyncio
import time
from contextlib import AsyncExitStack

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from queueledger.admission.budgets import BudgetGate
from queueledger.domain.accounting.facts import (
    GrantFact,
    NamespaceQueueFact,
    QueueFact,
    ResourceUnitFact,
)
from queueledger.domain.conditions import condition_of
from queueledger.domain.instants import instant_text
from queueledger.domain.pricing.budgets import LEASE
from queueledger.kube.cache import ClusterCache
from queueledger.kube.resources import BUDGETS, EVENTS, JOBS, LEASES, NAMESPACES, POD_GROUPS
from queueledger.reconciler.budgets import alerts
from queueledger.reconciler.budgets.controller import Budgets
from queueledger.store.database import Database
from tests.support.invented_names import invented
from tests.support.money import card, rate
from tests.support.objects import GPU, unique
from tests.support.queues import group_of, job, refusal
from tests.support.story import MARCH, Story, at
from tests.support.waiting import eventually
from tests.support.writes import writes


class Scene:
    def __init__(self, site, ledger, stack):
        self.site, self.ledger, self._stack = site, ledger, stack
        self.story = Story(site.settings.cluster_name)

    def background(self, work):
        self._stack.callback(asyncio.create_task(work).cancel)

    async def cache(self, settings):
        return await self._stack.enter_async_context(ClusterCache.open(self.site.writer, settings))

    async def budget(self, hours=100, **spec):
        name = unique("budget")
        spec = {"limits": {"hours": {GPU: hours}}, **spec}
        await self.site.admin.create(BUDGETS, {"metadata": {"name": name}, "spec": spec})
        self._stack.push_async_callback(self.site.admin.delete, BUDGETS, name)
        return name

    async def leader(self, database=None, **settings):
        settings = self.site.settings.model_copy(update=settings)
        self.current = Budgets(await self.cache(settings), database or self.ledger.database)
        for informer in (self.current.budgets, self.current.namespaces):
            await informer.synced.wait()
        return self.current

    async def advance(self, now, *leaders):
        """Let time pass with no event but the heartbeat."""
        self.story.heartbeat(now)
        await self.ledger.tell(self.story)
        await asyncio.gather(*(leader.reconcile(now) for leader in leaders or [self.current]))

    async def status(self, name):
        return (await self.site.admin.get(BUDGETS, name))["status"]

    async def events(self, name):
        selector = f"involvedObject.name={name}"
        found = await self.site.admin.list(EVENTS, "default", fieldSelector=selector)
        return sorted(event["message"].replace(f" of the Budget {name}", "") for event in found)

    def running(self, start, namespace, gpus, queue="default", **fields):
        name = unique("job")
        self.story.group(start, namespace, name, queue, gpus=gpus)
        self.story.pod(start, namespace, name, gpus, group=name, **fields)


@pytest.fixture
async def scene(site, ledger):
    namespace = {"metadata": {"name": site.settings.namespace}}
    await refusal(site.admin.create(NAMESPACES, namespace))
    async with AsyncExitStack() as stack:
        yield Scene(site, ledger, stack)


def figures(status):
    return [(each["spent"], each["forecast"], each["unit"]) for each in status["limits"]]


async def test_a_limit_on_bytes_is_in_gib_hours(scene):
    scratch = "example.com/scratch"
    name = await scene.budget(tenant="vision", limits={"hours": {scratch: 100}})
    scene.story.see(at(0), "", scratch, ResourceUnitFact())
    scene.story.ran(at(0), at(1), "vision", "pod", requests={scratch: "16Gi"})
    await scene.leader()
    await scene.advance(at(2))
    status = await scene.status(name)
    assert (status["state"], status["usedPercent"]) == ("OK", 16)
    assert figures(status) == [("16.00", "16.00", f"{scratch} GiB-hours")]


async def test_a_running_job_alerts_once_at_each_threshold_without_any_event(scene):
    name = await scene.budget(tenant="vision")
    scene.running(at(0), "vision", 8)
    scene.running(at(0), "other", 64)
    await scene.leader()

    await scene.advance(at(10) - 1)
    status = await scene.status(name)
    assert (status["state"], status["usedPercent"], status["alerts"]) == ("OK", 79, [])
    assert status["exhaustedAt"] == "2026-03-01T12:30:00Z"
    assert figures(status) == [("80.00", "5952.00", "GPU-hours")]

    await scene.advance(at(10))
    first = "80% was used at 2026-03-01T10:00:00Z"
    assert await scene.events(name) == [first]
    await scene.advance(at(12.5) - 1)
    status = await scene.status(name)
    assert status["state"] == "Warning"
    assert condition_of(status, "ThresholdReached")["status"] == "True"
    assert condition_of(status, "Exhausted")["status"] == "False"

    await scene.advance(at(12.5))
    status = await scene.status(name)
    assert (status["state"], status["usedPercent"]) == ("Exhausted", 100)
    assert condition_of(status, "Exhausted")["status"] == "True"
    assert await scene.events(name) == ["100% was used at 2026-03-01T12:30:00Z", first]


async def test_no_restart_rival_or_expired_event_repeats_an_alert(scene, monkeypatch):
    metrics = InMemoryMetricReader()
    meter = MeterProvider([metrics]).get_meter("test")
    monkeypatch.setattr(alerts, "BUDGET_ALERTS", meter.create_counter("alerts"))
    name, admin = await scene.budget(tenant="vision", period="Day"), scene.site.admin
    scene.running(at(0), "vision", 8)
    await scene.advance(at(11), await scene.leader(), await scene.leader())
    assert await scene.events(name) == ["80% was used at 2026-03-01T10:00:00Z"]

    # As if the leader had died between the Event and the status.
    await admin.patch(BUDGETS, name, {"status": None}, subresource="status")
    await scene.advance(at(11.5), await scene.leader())
    assert len(await scene.events(name)) == 1
    assert (await scene.status(name))["alerts"] == [{"threshold": 80, "at": instant_text(at(10))}]

    await admin.request("DELETE", EVENTS.path("default"))
    await scene.advance(at(12), await scene.leader())
    assert await scene.events(name) == []

    # The service is down while the day ends; that day's last alert is still owed.
    await scene.advance(at(24 + 11), await scene.leader())
    assert await scene.events(name) == [
        "100% was used at 2026-03-01T12:30:00Z",
        "80% was used at 2026-03-02T10:00:00Z",
    ]
    assert figures(await scene.status(name)) == [("88.00", "192.00", "GPU-hours")]
    [counter] = metrics.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    counts = {point.attributes["threshold"]: point.value for point in counter.data.data_points}
    assert counts == {"80": 2, "100": 1}


async def test_figures_are_written_once_a_refresh_and_not_at_all_when_idle(scene):
    busy, idle = await scene.budget(tenant="busy"), await scene.budget(tenant="idle")
    scene.running(at(0), "busy", 8)
    scene.story.ran(at(0), at(1), "idle", "pod", 90)
    await scene.advance(at(2), await scene.leader())
    before = await writes(scene.site.server)
    await scene.advance(at(2) + 299)
    await scene.advance(at(2) + 299, await scene.leader())
    assert await writes(scene.site.server) == before
    await scene.advance(at(3))
    assert await writes(scene.site.server) == before + 1
    assert figures(await scene.status(busy))[0][0] == "24.00"
    assert figures(await scene.status(idle)) == [("90.00", "90.00", "GPU-hours")]


async def test_money_follows_the_cards_and_says_what_it_leaves_out(scene):
    name = await scene.budget(tenant="vision", period="Day", limits={"cost": "100.00"})
    hours = await scene.budget(tenant="vision")
    card(scene.story, "first", rate(per_hour="2"), rate(per_hour="0.5", basis="reserved"))
    card(scene.story, "second", rate(per_hour="10"), valid_from=at(20))
    scene.running(at(0), "vision", 1, requests={GPU: "1", "cpu": "4"})
    await scene.advance(at(4), await scene.leader())
    status = await scene.status(name)
    assert figures(status) == [("10.00", "90.00", "USD")]
    assert (status["unpriced"], "exhaustedAt" in status) == (["cpu"], False)

    card(scene.story, "euros", rate(), valid_from=at(22), currency="EUR")
    await scene.advance(at(5))
    status = await scene.status(name)
    assert condition_of(status, "Ready")["reason"] == "RateCardsConflict"
    assert (status["state"], (await scene.status(hours))["state"]) == ("Unknown", "OK")


async def test_a_queue_counts_its_subtree_but_no_earlier_tenant(scene):
    team, story = await scene.site.tenant(), scene.story
    uid = (await scene.site.admin.get(NAMESPACES, team.name))["metadata"]["uid"]
    story.namespace(at(0), team.name, "earlier", uid=uid)
    story.namespace(at(5), team.name, uid=uid)
    story.see(at(0), "", "research", QueueFact(parent="root"))
    story.see(at(0), team.name, "top", NamespaceQueueFact(parent="research"))
    story.see(at(0), team.name, "leaf", NamespaceQueueFact(parent=f"{team.name}/top"))
    scene.running(at(0), team.name, 2, f"{team.name}/leaf")
    scene.running(at(0), team.name, 100, "default")
    own, shared = (
        await scene.budget(10, queue=f"{team.name}/top"),
        await scene.budget(queue="research"),
    )
    await scene.advance(at(8), await scene.leader())
    status = await scene.status(own)
    assert (figures(status)[0][0], status["exhaustedAt"]) == ("6.00", instant_text(at(10)))
    status = await scene.status(shared)
    assert figures(status)[0][0] == "16.00"
    assert status["namespaces"] == [{"name": team.name, "uid": uid, "tenant": team.name}]


def granted(parent, mirror="nq.mirror"):
    return NamespaceQueueFact(parent=parent, granted=GrantFact(parent), mirror=mirror)


@pytest.mark.parametrize("move", ["edited", "created again", "parent edited"])
async def test_spend_stays_under_the_parent_that_it_was_made_under(scene, move):
    story, old, new = (
        scene.story,
        await scene.budget(10, queue="old"),
        await scene.budget(queue="new"),
    )
    story.see(at(0), "a", "top", granted("old"))
    story.see(at(0), "a", "leaf", granted("a/top"))
    first = list(story.messages)
    scene.running(at(0), "a", 2, "a/leaf")
    await scene.advance(at(2), await scene.leader())
    # Asking for another parent moves nothing, unless it is granted.
    story.see(at(3), "a", "top", NamespaceQueueFact(parent="new"))
    if move == "created again":
        story.see(at(6), "a", "leaf", granted("a/top"), removed=True)
        story.see(at(6), "a", "leaf", granted("new"), uid="again")
    else:
        story.see(at(6), "a", "leaf" if move == "edited" else "top", granted("new"))
    story.messages += first
    for now, spent in (at(8), "4.00"), (at(9), "6.00"):
        await scene.advance(now)
        before, after = await scene.status(old), await scene.status(new)
        assert figures(before) == [("12.00", "12.00", "GPU-hours")]
        assert figures(after) == [(spent, "1476.00", "GPU-hours")]
        assert [each["exhaustedAt"] for each in (before, after)] == [
            instant_text(at(hours)) for hours in (5, 56)
        ]
        await scene.leader()


async def test_a_queue_that_keeps_moving_counts_for_the_rest_of_the_period(scene):
    name = await scene.budget(1000, queue="even")
    for hour in range(200):
        scene.story.see(at(hour), "a", "leaf", granted("odd" if hour % 2 else "even"))
    scene.running(at(0), "a", 1, "a/leaf")
    await scene.advance(at(200), await scene.leader())
    assert figures(await scene.status(name))[0][0] == f"{32 + 200 - 64}.00"


async def test_queues_past_the_limit_of_moves_count_for_the_whole_period(scene, monkeypatch):
    monkeypatch.setattr("queueledger.billing.budget_spend.MAX_MOVES", 2)
    name = await scene.budget(1000, queue="old")
    for hour in 1, 2, 3:
        scene.story.see(at(0), "a", f"leaf-{hour}", granted("old"))
        scene.story.see(at(hour), "a", f"leaf-{hour}", granted("new"))
        scene.running(at(0), "a", 1, f"a/leaf-{hour}")
    await scene.advance(at(10), await scene.leader())
    assert figures(await scene.status(name))[0][0] == f"{1 + 2 + 10}.00"


async def test_block_reads_blocking_only_where_it_has_a_mirrored_queue_to_guard(scene):
    team, story = await scene.site.tenant(), scene.story
    names = [
        await scene.budget(1, action="Block", **whose)
        for whose in ({"tenant": team.name}, {"queue": "default"})
    ]
    scene.running(at(0), team.name, 8)
    await scene.leader()

    async def shown(now):
        await scene.advance(now)
        found = [await scene.status(name) for name in names]
        return [(each["state"], condition_of(each, "Blocking")["reason"]) for each in found]

    idle, blocking = ("Exhausted", "NothingToBlock"), ("Blocking", "LimitReached")
    story.see(at(0), team.name, "native", granted("default", mirror=""))
    assert await shown(at(1)) == [idle, idle]
    story.see(at(1), team.name, "own", granted("research"))
    assert await shown(at(2)) == [blocking, idle]
    story.see(at(2), team.name, "own", granted("default"))
    assert await shown(at(3)) == [blocking, blocking]
    story.see(at(3), team.name, "own", granted("default"), removed=True)
    assert await shown(at(4)) == [idle, idle]


async def test_invented_resources_cannot_make_a_status_too_large_to_write(scene):
    name = await scene.budget(tenant="vision", limits={"cost": "1"})
    card(scene.story, "standard", rate())
    long = {f"{'x' * 240}.io/r{n}": "1" for n in range(200)}
    scene.running(at(0), "vision", 1, requests={GPU: "1"})
    scene.story.ran(at(0), at(1), "vision", "odd", requests=long)
    await scene.advance(at(2), await scene.leader())
    status = await scene.status(name)
    assert (status["state"], len(status["unpriced"])) == ("Exhausted", 20)


async def test_a_tenant_that_cannot_be_measured_fails_alone_and_lifts_no_block(scene, monkeypatch):
    story, padded = scene.story, await scene.site.tenant()
    story.see(at(0), padded.name, "own", granted("default"))
    scene.running(at(0), padded.name, 1, requests=invented("x", 1000) | {GPU: "1"})
    scene.running(at(0), "other", 8)
    names = [
        await scene.budget(tenant="other"),
        await scene.budget(10, queue="default", action="Block"),
        await scene.budget(1, tenant=padded.name, action="Block"),
        await scene.budget(tenant=padded.name),
    ]

    async def shown(now):
        await scene.advance(now)
        found = [await scene.status(name) for name in names]
        return [(each["state"], condition_of(each, "Ready")["message"]) for each in found]

    async def renewed():
        lease = await scene.site.admin.get(LEASES, LEASE, scene.site.settings.namespace)
        return lease["spec"]["renewTime"]

    await scene.leader()
    measured = [("OK", ""), ("Blocking", ""), ("Blocking", ""), ("OK", "")]
    assert await shown(at(2)) == measured
    before = await renewed()
    with monkeypatch.context() as patch:
        patch.setattr("queueledger.reconciler.budgets.controller._LARGE_TENANTS_SECONDS", 0)
        cause = (
            f'the spend of the tenant "{padded.name}" cannot be measured: '
            "it has too many queues or resource names to read in time"
        )
        failed = [("OK", ""), ("Blocking", cause), ("Blocking", cause), ("Unknown", cause)]
        assert [await shown(at(3)), await shown(at(4))] == [failed, failed]
        assert await renewed() > before
    assert await shown(at(5)) == measured


@pytest.fixture
async def gate(scene):
    gate = BudgetGate(await scene.cache(scene.site.settings))
    scene.site.gates.append(gate)
    yield gate
    scene.site.gates.clear()


async def test_block_refuses_new_work_only_while_the_ledger_vouches_for_it(scene, gate, postgres):
    site, tenant = scene.site, unique("lab")
    parent = await site.parent()
    team = await site.tenant(labels={"queueledger.io/tenant": tenant})
    neighbour = await site.tenant()
    for each in (team, neighbour):
        await each.ready("train", parent)
    running = await team.submit("namespace/train")
    admitted = await team.client.create(JOBS, job(team.name, "old", "namespace/train"))
    name = await scene.budget(1, tenant=tenant, period="Year", action="Block")
    scene.story.namespace(MARCH, team.name, tenant)
    scene.running(MARCH, team.name, 10**6)

    async def is_blocked():
        message = await refusal(team.submit("namespace/train"))
        assert not message or f"the Budget {name} of tenant {tenant} is used up" in message
        return bool(message)

    async def measure(**settings):
        await scene.advance(int(time.time()), await scene.leader(**settings))

    await measure()
    await eventually(is_blocked)
    assert await refusal(team.client.create(JOBS, job(team.name, "new", "namespace/train")))
    await team.submit("default")
    await neighbour.submit("namespace/train")
    edit = {"spec": {"minMember": 2}}
    await team.client.patch(POD_GROUPS, running["metadata"]["name"], edit, namespace=team.name)

    await site.admin.create(POD_GROUPS, group_of(admitted))
    imagined = group_of({**admitted, "metadata": admitted["metadata"] | {"uid": "other"}})
    assert "is used up" in await refusal(site.admin.create(POD_GROUPS, imagined))

    # The reconciler dies: the status still says Blocking, but its Lease runs out.
    lapse = {"spec": {"renewTime": "2026-01-01T00:00:00.000000Z"}}
    await site.admin.patch(LEASES, LEASE, lapse, namespace=site.settings.namespace)
    await eventually(is_blocked, False)

    await measure()
    await eventually(is_blocked)
    await (await scene.leader(watch_seconds=0)).reconcile(int(time.time()) + 31)
    assert condition_of(await scene.status(name), "Ready")["reason"] == "LedgerBehind"
    await eventually(is_blocked, False)

    await measure()
    await eventually(is_blocked)
    async with Database.open(postgres.url_of("absent")) as absent:
        await measure(database=absent, watch_seconds=0)
    assert condition_of(await scene.status(name), "Ready")["reason"] == "LedgerUnavailable"
    await eventually(is_blocked, False)

    await measure()
    await eventually(is_blocked)
    await site.admin.patch(BUDGETS, name, {"spec": {"limits": {"hours": {GPU: 10**14}}}})
    await eventually(is_blocked, False)
    assert len(await scene.events(name)) == 2

    scene.story.see(MARCH, "", "default", QueueFact(parent="root"))
    await scene.budget(1, queue="root", period="Year", action="Block")
    await measure()
    assert "queue root" in await eventually(lambda: refusal(neighbour.submit("namespace/train")))


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"tenant": "a", "queue": "b"}, "either a tenant or a queue"),
        ({"queue": "namespace/train"}, "<namespace>/<name>"),
        ({"tenant": "a", "limits": {}}, "spec.limits"),
        ({"tenant": "a", "limits": {"cost": 0}}, "spec.limits.cost"),
        ({"tenant": "a", "limits": {"cost": "1,000"}}, "spec.limits.cost"),
        ({"tenant": "a", "limits": {"hours": {"gpu": "5"}}}, "such as nvidia.com/gpu"),
    ],
)
async def test_a_budget_that_would_never_alert_is_refused(site, spec, cause):
    body = {"metadata": {"name": "bad"}, "spec": {"limits": {"cost": "0.50"}, **spec}}
    assert cause in await refusal(site.admin.create(BUDGETS, body))
