"""Budgets on a real API server and ledger, with the shipped roles. The tests supply the time."""

import asyncio
import json
import re
import subprocess
import time
from contextlib import AsyncExitStack

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from queueledger.admission.budgets import BudgetGate
from queueledger.billing.budget_spend import Assessor
from queueledger.domain.accounting.facts import (
    GrantFact,
    NamespaceQueueFact,
    QueueFact,
    ResourceUnitFact,
)
from queueledger.domain.accounting.holdings import TenantScope
from queueledger.domain.conditions import condition_of
from queueledger.domain.instants import instant_text
from queueledger.domain.pricing.budgets import BLOCKS, summary_for
from queueledger.embedded.programs import find
from queueledger.kube.cache import ClusterCache
from queueledger.kube.client import ApiError
from queueledger.kube.resources import (
    BATCH_JOBS,
    BUDGET_BLOCKS,
    BUDGETS,
    EVENTS,
    JOBS,
    NAMESPACES,
    POD_GROUPS,
    PODS,
    Resource,
)
from queueledger.reconciler.budgets import controller
from queueledger.reconciler.budgets.controller import Budgets
from queueledger.reconciler.budgets.dispatcher import Dispatcher
from queueledger.sandbox.programs import KUBECTL
from queueledger.store.database import Database
from queueledger.supervision import Supervisor
from tests.support.invented_names import invented
from tests.support.money import card, rate
from tests.support.objects import GPU, pod, unique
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
        leaders = leaders or [self.current]
        for leader in leaders:
            for budget in await self.site.admin.list(BUDGETS):
                leader.budgets.remember(budget)
        await asyncio.gather(*(leader.reconcile(now) for leader in leaders))
        await eventually(self._owed, [])

    async def _owed(self):
        budgets = await self.site.admin.list(BUDGETS)
        return [alert for each in budgets for alert in each.get("status", {}).get("outbox", ())]

    async def status(self, name):
        return (await self.site.admin.get(BUDGETS, name))["status"]

    async def events(self, name, namespace="default", client=None):
        selector = f"involvedObject.name={name}"
        found = await (client or self.site.admin).list(EVENTS, namespace, fieldSelector=selector)
        return sorted(re.sub(r" of the Budget \S+ of \S+ \S+", "", e["message"]) for e in found)

    def running(self, start, namespace, gpus, queue="default", **fields):
        name = unique("job")
        self.story.group(start, namespace, name, queue, gpus=gpus)
        self.story.pod(start, namespace, name, gpus, group=name, **fields)


@pytest.fixture
async def scene(site, ledger):
    namespace = {"metadata": {"name": site.settings.namespace}}
    await refusal(site.admin.create(NAMESPACES, namespace))
    async with AsyncExitStack() as stack:
        scene = Scene(site, ledger, stack)
        scene.background(Dispatcher(await scene.cache(site.settings)).run(lambda: None))
        yield scene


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
    monkeypatch.setattr(controller, "BUDGET_ALERTS", meter.create_counter("alerts"))
    name, admin = await scene.budget(tenant="vision", period="Day"), scene.site.admin
    scene.running(at(0), "vision", 8)
    await scene.advance(at(11), await scene.leader(), await scene.leader())
    assert await scene.events(name) == ["80% was used at 2026-03-01T10:00:00Z"]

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


async def test_a_queues_budget_reads_blocking_only_where_it_has_a_mirrored_queue_to_guard(scene):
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
    assert await shown(at(1)) == [blocking, idle]
    story.see(at(1), team.name, "own", granted("research"))
    assert await shown(at(2)) == [blocking, idle]
    story.see(at(2), team.name, "own", granted("default"))
    assert await shown(at(3)) == [blocking, blocking]
    story.see(at(3), team.name, "own", granted("default"), removed=True)
    assert await shown(at(4)) == [blocking, idle]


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

    async def blocks():
        return (await scene.site.admin.get(BUDGET_BLOCKS, BLOCKS))["spec"]

    await scene.leader()
    measured = [("OK", ""), ("Blocking", ""), ("Blocking", ""), ("OK", "")]
    assert await shown(at(2)) == measured
    before = await blocks()
    await scene.site.admin.delete(BUDGET_BLOCKS, BLOCKS)
    with monkeypatch.context() as patch:
        patch.setattr("queueledger.reconciler.budgets.controller._LARGE_TENANTS_SECONDS", 0)
        cause = (
            f'the spend of the tenant "{padded.name}" cannot be measured: '
            "it has too many queues or resource names to read in time"
        )
        failed = [("OK", ""), ("Blocking", cause), ("Blocking", cause), ("Unknown", cause)]
        assert [await shown(at(3)), await shown(at(4))] == [failed, failed]
        assert await blocks() == before
    assert await shown(at(5)) == measured


@pytest.mark.parametrize("broken", ["ledger", "status", "block"])
async def test_a_controller_that_cannot_block_is_not_working(scene, monkeypatch, broken):
    team, supervisor = await scene.site.tenant(), Supervisor(exit_on_fatal=False)
    scene.story.see(at(0), team.name, "own", granted("default"))
    scene.running(at(0), team.name, 8)
    await scene.budget(1, tenant=team.name, action="Block")
    await scene.leader()

    async def fail(*_, **__):
        raise TimeoutError if broken == "ledger" else ApiError(500, "a webhook is down")

    calls = {
        "ledger": (scene.current, "_read"),
        "status": (scene.site.writer, "replace"),
        "block": (scene.site.writer, "apply"),
    }
    with supervisor.part("budgets") as health:
        health.working()
        with monkeypatch.context() as patch:
            patch.setattr(*calls[broken], fail)
            await scene.advance(at(2))
        assert supervisor.working() == {"budgets": False}
        await scene.advance(at(3))
        assert supervisor.working() == {"budgets": True}


@pytest.mark.parametrize(
    ("spec", "reason", "meant"),
    [
        ({"tenant": "visoin"}, "UnknownTenant", '"visoin" is unknown; did you mean "vision"?'),
        ({"tenant": "lab-prod"}, "UnknownTenant", 'did you mean its tenant "optics"?'),
        ({"queue": "sopt"}, "UnknownQueue", 'did you mean "spot"?'),
        ({"queue": "vision/trian"}, "UnknownQueue", 'did you mean "vision/train"?'),
        (
            {"tenant": "vision", "limits": {"hours": {f"{GPU}s": 5}}},
            "UnknownResource",
            f'did you mean "{GPU}"?',
        ),
    ],
)
async def test_a_misspelt_name_does_not_read_ok(scene, spec, reason, meant):
    for name, tenant in ("vision", ""), ("lab-prod", "optics"):
        metadata = {"name": name, "labels": {"queueledger.io/tenant": tenant}}
        await refusal(scene.site.admin.create(NAMESPACES, {"metadata": metadata}))
    scene.story.see(at(0), "", "spot", QueueFact(parent="root"))
    scene.story.see(at(0), "vision", "train", granted("spot"))
    name = await scene.budget(**spec)
    unused = [await scene.budget(tenant="optics"), await scene.budget(queue="vision/train")]
    await scene.advance(at(1), await scene.leader())
    budget = await scene.site.admin.get(BUDGETS, name)
    ready = condition_of(budget["status"], "Ready")
    assert (budget["status"]["state"], ready["reason"]) == ("Unknown", reason)
    assert meant in summary_for(budget, None, at(1))["problem"]
    scope = TenantScope("default", "uid", spec.get("tenant", ""))
    assert "problem" not in (summary_for(budget, [scope], at(1)) or {})
    assert [(await scene.status(each))["state"] for each in unused] == ["OK", "OK"]


async def test_kubectl_warns_of_a_misspelt_name(site, tmp_path):
    await refusal(site.admin.create(NAMESPACES, {"metadata": {"name": "vision"}}))
    kubectl = (
        await find(KUBECTL),
        f"--kubeconfig={site.server.kubeconfig}",
        f"--cache-dir={tmp_path}",
    )

    async def warning(**spec):
        kind = {"apiVersion": BUDGETS.api_version, "kind": BUDGETS.kind}
        budget = {**kind, "metadata": {"name": "b"}, "spec": {"limits": {"cost": 1}, **spec}}
        (path := tmp_path / "budget.json").write_text(json.dumps(budget))
        command = *kubectl, "create", "--dry-run=server", "--validate=false", f"--filename={path}"
        return (
            await asyncio.to_thread(subprocess.run, command, capture_output=True)
        ).stderr.decode()

    await eventually(lambda: warning(tenant="vision"), "")
    assert 'did you mean "vision"?' in await warning(tenant="visoin")
    assert 'did you mean "default"?' in await warning(queue="defualt")


async def test_each_limit_runs_out_as_its_own_forecast_says(scene, monkeypatch):
    limits = {"hours": {GPU: 100, "cpu": 10}, "cost": "60"}
    name = await scene.budget(tenant="vision", period="Day", limits=limits)
    card(scene.story, "first", rate(per_hour="2"))
    card(scene.story, "second", rate(per_hour="10"), valid_from=at(20))
    scene.story.pod(at(0), "vision", "pod", requests={GPU: "1", "cpu": "4"}, scheduled_at=at(0))
    assess = Assessor.assess

    async def then_the_pod_ends(*arguments):
        found = await assess(*arguments)
        scene.story.ran(at(0), at(4) + 1, "vision", "pod", requests={GPU: "1", "cpu": "4"})
        await scene.ledger.tell(scene.story)
        return found

    monkeypatch.setattr(Assessor, "assess", then_the_pod_ends)
    await scene.advance(at(4), await scene.leader())
    status = await scene.status(name)
    assert [(each["forecast"], each.get("exhaustedAt")) for each in status["limits"]] == [
        ("96.00", instant_text(at(2.5))),
        ("24.00", None),
        ("80.00", instant_text(at(22))),
    ]
    assert status["exhaustedAt"] == instant_text(at(2.5))


async def test_every_block_alerts_where_its_tenant_and_finance_can_read(scene):
    site, tenant = scene.site, unique("lab")
    labels = {"queueledger.io/tenant": tenant}
    team, second = await site.tenant(labels=labels), await site.tenant(labels=labels)
    neighbour = await site.tenant()
    finance = await site._client(["queueledger-finance", "queueledger-queue-reader"])
    name = await scene.budget(8, tenant=tenant, thresholds=[50], action="Block")
    scene.story.namespace(at(0), team.name, tenant)
    scene.running(at(0), team.name, 8)

    async def edited(now, **spec):
        await site.admin.patch(BUDGETS, name, {"spec": spec})
        await scene.advance(now)
        return (await scene.status(name))["state"]

    await scene.advance(at(1), await scene.leader())
    assert await edited(at(1), limits={"hours": {GPU: 16}}) == "Warning"
    await scene.advance(at(2), await scene.leader())
    assert await edited(at(3), action="Warn") == "Exhausted"
    assert await edited(at(3), action="Block") == "Blocking"
    await scene.advance(at(4), await scene.leader())

    refused = "; new workloads are refused until 2026-04-01T00:00:00Z, or until it is raised"
    told = [f"100% was used at {instant_text(at(hours))}{refused}" for hours in (1, 2, 2)]
    told.append(f"50% was used at {instant_text(at(0.5))}")
    assert await scene.events(name, client=finance) == told
    for each in (team, second):
        assert await scene.events(name, each.name, each.client) == told
    assert await scene.events(name, neighbour.name) == []


async def test_an_alert_outlasts_a_broken_file_but_not_three_days_of_failure(
    site, tmp_path, caplog
):
    path, supervisor = tmp_path / "receivers.yaml", Supervisor(exit_on_fatal=False)
    path.write_text("- url: 'slak://hunter2'")
    settings = site.settings.model_copy(update={"alert_receivers_file": path, "watch_seconds": 1})
    name = unique("budget")
    spec = {"tenant": "gone", "limits": {"cost": 1}}
    alert = {"id": "a", "threshold": 80, "tenant": "gone", "message": "80%", "details": ""}
    status = {"state": "Warning", "outbox": [alert | {"raisedAt": instant_text(MARCH)}]}

    async def done():
        outbox = (await site.admin.get(BUDGETS, name))["status"]["outbox"]
        return [each.get("done") for each in outbox]

    async with AsyncExitStack() as stack:
        await site.admin.create(BUDGETS, {"metadata": {"name": name}, "spec": spec})
        stack.push_async_callback(site.admin.delete, BUDGETS, name)
        await site.admin.patch(BUDGETS, name, {"status": status}, subresource="status")
        cache = await stack.enter_async_context(ClusterCache.open(site.writer, settings))
        stack.callback(asyncio.create_task(supervisor.keep("alerts", Dispatcher(cache).run)).cancel)
        await eventually(done, [["(events)"]])
        assert supervisor.working() == {"alerts": False}
        path.write_text("- {name: chat, url: 'slak://hunter2'}")
        await eventually(done, [])
        path.write_text("[]")
        await eventually(supervisor.working, {"alerts": True})
    for line in (
        "receiver 1 is invalid",
        "chat: Apprise does not accept",
        "gave up sending to chat",
    ):
        assert line in caplog.text
    assert "hunter2" not in caplog.text


async def test_the_users_of_a_shared_queue_hear_only_that_it_is_used_up(scene):
    team, neighbour = await scene.site.tenant(), await scene.site.tenant()
    uid = (await scene.site.admin.get(NAMESPACES, team.name))["metadata"]["uid"]
    scene.story.namespace(at(0), team.name, uid=uid)
    scene.running(at(0), team.name, 8)
    name = await scene.budget(8, queue="default")
    await scene.advance(at(2), await scene.leader())
    assert await scene.events(name, team.name) == ["100% was used at 2026-03-01T01:00:00Z"]
    assert await scene.events(name, neighbour.name) == []


async def test_a_tenants_block_covers_new_work_on_any_queue_and_nothing_else(scene):
    site, tenant = scene.site, unique("lab")
    team = await site.tenant(labels={"queueledger.io/tenant": tenant})
    unlabelled, neighbour = await site.tenant(), await site.tenant()
    for whose, each in (tenant, team), (unlabelled.name, unlabelled):
        await scene.budget(1, tenant=whose, period="Year", action="Block")
        scene.story.namespace(MARCH, each.name, whose)
        scene.running(MARCH, each.name, 10**6)
    await scene.leader()

    async def is_blocked():
        await scene.advance(int(time.time()))
        return bool(await refusal(team.submit("default")))

    async def is_refused(resource, body, owner=None, client=site.admin):
        metadata = {**body.get("metadata", {}), "namespace": team.name, "name": unique("work")}
        if owner:
            reference = {"apiVersion": owner[0], "kind": owner[1], "name": "old", "uid": "uid"}
            metadata["ownerReferences"] = [{**reference, "controller": True}]
        message = await refusal(client.create(resource, {**body, "metadata": metadata}))
        assert not message or f"of tenant {tenant} is used up" in message
        return bool(message)

    await eventually(is_blocked)
    bare = pod(team.name, "", {GPU: "1"}, node="")
    bare["spec"]["schedulerName"] = "volcano"
    member = {**bare, "metadata": {"annotations": {"scheduling.k8s.io/group-name": "admitted"}}}
    template = {"metadata": {"labels": {"a": "b"}}, "spec": bare["spec"]}
    once = {"spec": {"template": {"spec": bare["spec"] | {"restartPolicy": "Never"}}}}
    always = template | {"spec": bare["spec"] | {"restartPolicy": "Always"}}
    service = {"spec": {"selector": {"matchLabels": {"a": "b"}}, "template": always}}
    group = {"spec": {"minMember": 1}}
    # The policy needs no webhook.
    async with site.admission.stopped():
        assert "is used up" in await refusal(unlabelled.submit("default"))
        await neighbour.submit("default")
        for queue in ("default", ""):
            assert await is_refused(JOBS, job("", "", queue))
        assert await is_refused(PODS, bare)
        assert await is_refused(BATCH_JOBS, once)
        assert await is_refused(BATCH_JOBS, once, ("batch/v1", "CronJob"))
        assert await is_refused(Resource("apps/v1", "Deployment", "deployments"), service)
        assert await is_refused(POD_GROUPS, group, ("kubeflow.org/v1", "PyTorchJob"))
        assert await is_refused(POD_GROUPS, group, ("v1", "Pod"), team.client)

        assert not await is_refused(PODS, member)
        for owner in ("v1", "Pod"), ("batch/v1", "Job"), ("apps/v1", "ReplicaSet"):
            assert not await is_refused(PODS, bare, owner)
            assert not await is_refused(POD_GROUPS, group, owner)
        replica_sets = Resource("apps/v1", "ReplicaSet", "replicasets")
        assert not await is_refused(replica_sets, service, ("apps/v1", "Deployment"))
        other = {"spec": bare["spec"] | {"schedulerName": "default-scheduler"}}
        assert not await is_refused(PODS, other)


@pytest.fixture
async def gate(scene):
    gate = BudgetGate(await scene.cache(scene.site.settings), follows_budgets=True)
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
    await eventually(lambda: refusal(team.submit("default")))
    await neighbour.submit("namespace/train")
    edit = {"spec": {"minMember": 2}}
    await team.client.patch(POD_GROUPS, running["metadata"]["name"], edit, namespace=team.name)

    await site.admin.create(POD_GROUPS, group_of(admitted))
    imagined = group_of({**admitted, "metadata": admitted["metadata"] | {"uid": "other"}})
    assert "is used up" in await refusal(team.client.create(POD_GROUPS, imagined))

    # The reconciler dies: the status still says Blocking, but nobody renews the block.
    lapse = {"spec": {"tenants": {tenant: {"until": instant_text(int(time.time()) + 1)}}}}
    await site.admin.patch(BUDGET_BLOCKS, BLOCKS, lapse)
    await eventually(is_blocked, False)
    await team.submit("default")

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
