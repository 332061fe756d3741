"""History, state and known-at, as callers with different rights get them from the API."""

import asyncio
import os
import time

import pytest

from queueledger.audit.history import Subject, history
from queueledger.billing.close_publisher import close_month
from queueledger.domain.accounting.facts import GrantFact, NamespaceQueueFact, QueueFact
from queueledger.domain.instants import instant_text
from queueledger.domain.queues.references import MIRROR_OF, mirror_name
from queueledger.kube.resources import NAMESPACES
from queueledger.store import subject_events
from tests.audit.support import record
from tests.support.money import adjustment, card, rate, served_ledger
from tests.support.objects import GPU, create_namespace, tenant_token, unique
from tests.support.service import PROGRAM
from tests.support.story import Story, at

LONG = "x" * 60
"""Its mirror has a shortened name."""


def text(hours):
    return instant_text(at(hours))


@pytest.fixture(scope="module")
async def space(cluster):
    return await create_namespace(cluster, unique("ns"), tenant="now")


@pytest.fixture(scope="module")
async def service(postgres, api_server, cluster, space, tmp_path_factory):
    """The namespace had an earlier namesake until hour 10, and an earlier tenant until hour 20."""
    story = Story()
    card(story, "standard", rate(per_hour="2"))
    adjustment(story, "goodwill", "now", "2026-03", "-1")
    small, large = (QueueFact(capability={GPU: n, "memory": str(2**34)}) for n in ("8", "16"))
    story.see(at(0), "", "research", small, manager="helm")
    story.see(at(25), "", "research", large, manager="kubectl-edit")
    story.messages += story.messages[-2:]
    story.see(at(26), "", "research", large)
    story.epoch = 0
    story.see(at(27), "", "research", QueueFact(), manager="deposed")
    story.epoch = 1

    uid = (await cluster.get(NAMESPACES, space))["metadata"]["uid"]
    story.namespace(at(0), space, "now", uid="earlier")
    story.ran(at(1), at(2), space, "worker", 5, uid="first")
    story.see(at(1), space, "old", NamespaceQueueFact("research"))
    story.namespace(at(9), space, "now", uid="earlier", removed=True)
    story.namespace(at(10), space, "before", uid=uid)
    story.ran(at(11), at(12), space, "worker", 6, uid="second")
    story.pod(at(13), space, "inherited", 0, scheduled_at=at(13), manager="predecessor")
    story.group(at(13), space, "inherited")
    story.group(at(13), space, "waiting", phase="Pending")
    story.namespace(at(20), space, "now", uid=uid)
    team = NamespaceQueueFact("research", granted=GrantFact("research"), deserved={GPU: "4"})
    story.see(at(21), space, "team", team)
    story.pod(at(21), space, "inherited", 0, scheduled_at=at(13), removed=True)
    story.group(at(21), space, "train", f"{space}/team")
    story.pod(at(22), space, "worker", 2, uid="third", group="train", scheduled_at=at(22))
    story.ran(at(22), at(30), space, "helper", 2, group="train")
    story.ran(at(22), at(30), "elsewhere", "pod", 7)
    story.heartbeat(at(30))
    story.listing = 2
    story.relisted(at(31), "Pod", [], since=at(30))
    mirror, owner = mirror_name(space, LONG), {MIRROR_OF: f"{space}/{LONG}"}
    request = {"parent": "research", "capability": {GPU: "40"}, "deserved": {GPU: "30"}}
    story.see(at(50), space, LONG, NamespaceQueueFact(**request), uid="long")
    granted = NamespaceQueueFact(**request, granted=GrantFact("research"), mirror=mirror)
    story.see(at(51), space, LONG, granted, uid="long")
    for hours, gpus in (51, "15"), (52, "20"):
        limits = {"capability": {GPU: gpus}, "deserved": {GPU: "5"}}
        fact = QueueFact("research", **limits, annotations=owner)
        story.see(at(hours), "", mirror, fact, uid="mirror")
    story.heartbeat(at(745))

    folder = tmp_path_factory.mktemp("history")
    async with served_ledger(postgres, api_server, folder, log_level="ERROR") as (ledger, service):
        await record(ledger, story.take(), at(745))
        await close_month(ledger.database, ledger.log, "2026-03", "UTC", "pat")
        service.tell_late = lambda: _tell_late(ledger, story, space)
        yield service


async def _tell_late(ledger, story, space):
    over = {"phase": "Succeeded", "scheduled_at": at(40), "finished_at": at(42)}
    story.pod(at(800), space, "late", 3, **over)
    story.heartbeat(at(801))
    await ledger.tell(story)


async def changes(service, name, **options):
    found = (await service.get("history", object=name, **options))["objects"]
    return {each["uid"]: each["changes"] for each in found}


async def test_changes_are_field_diffs_without_repeats_or_a_deposed_collectors(service):
    [(created, changed)] = (await changes(service, "queue/research")).values()
    assert (created["action"], created["author"]) == ("created", "unknown")
    assert {"field": "capability.memory", "before": None, "after": "16Gi"} in created["fields"]
    assert changed["fields"] == [{"field": f"capability.{GPU}", "before": "8", "after": "16"}]
    assert (changed["time"], changed["recorded"]) == (text(25), text(745))
    _, printed, note = await service.cli("history", "Queues/research", "--limit=1")
    assert f"unknown   ~ capability.{GPU}: 8 -> 16" in printed
    assert "1 earlier changes are not shown" in note


async def test_namesakes_are_told_apart_and_a_vanished_pod_has_an_end(service, space):
    found = await changes(service, "pod/worker", namespace=space)
    assert list(found) == ["first", "second", "third"]
    end = found["third"][-1]
    assert (end["action"], end["author"]) == ("found missing", "unknown")
    assert (end["earliest"], end["time"]) == (text(30), text(31))


async def test_money_has_a_history_with_authors(service):
    for name, author in {
        "ratecard": ("unknown", "none"),
        "adjustment/goodwill": ("pat", "admission"),
        "close/2026-03": ("pat", "api"),
    }.items():
        [[change]] = (await changes(service, name)).values()
        assert (change["author"], change["author_source"]) == author


async def test_state_has_the_limits_and_the_jobs_of_the_time(service, space):
    for hours, limit in ((24, "8"), (25, "16")):
        state = await service.get("state", at=text(hours))
        queues = {queue["name"]: queue for queue in state["queues"]}
        assert queues["research"]["capability"][GPU] == limit
        assert queues["research"]["allocated"] == queues[f"{space}/team"]["allocated"] == {GPU: "4"}
        assert [(job["job"], job["pods"]) for job in state["jobs"]] == [("(none)", 1), ("train", 2)]
    assert (await service.get("state", at=text(30)))["jobs"] == []
    latest = await service.get("state", at=text(900))
    assert (latest["at"] <= text(801), latest["requested_at"]) == (True, text(900))
    _, printed, _ = await service.cli("state", f"--at={text(24)}", "-n", space)
    assert f"now       {space}  {space}/team  train  {text(22)}" in printed


async def test_state_has_a_namespace_queues_grant_and_not_its_request(service, cluster, space):
    for caller in {}, {"namespace": space}, {"token": await tenant_token(cluster, space)}:
        for hours, limits in {
            50: (None, None),
            51: ({GPU: "15"}, {GPU: "5"}),
            52: ({GPU: "20"}, {GPU: "5"}),
        }.items():
            state = await service.get("state", at=text(hours), **caller)
            queues = {q["name"]: (q["capability"], q["deserved"]) for q in state["queues"]}
            assert queues[f"{space}/{LONG}"] == limits
            assert mirror_name(space, LONG) not in queues


async def test_history_takes_every_spelling_of_a_queue(service, cluster, space):
    token = await tenant_token(cluster, space)
    team = f"NamespaceQueue-{space}-team"
    for name, options, uid in [
        (f"queue/{space}/team", {}, team),
        ("queue/namespace/team", {"namespace": space}, team),
        ("nq/namespace/team", {"namespace": space}, team),
        (f"nq/nq.{space}.team", {}, team),
        (f"nq/{mirror_name(space, LONG)}", {}, "long"),
    ]:
        found = await changes(service, name, token=token, **options)
        assert list(found) == [uid]
    assert list(await changes(service, "queue/cluster/research")) == ["Queue--research"]
    mirror = mirror_name(space, LONG)
    assert list(await changes(service, f"queue/{mirror}")) == ["mirror"]


async def test_a_tenant_sees_nothing_of_others_or_of_its_predecessors(service, cluster, space):
    token = await tenant_token(cluster, space)
    assert list(await changes(service, f"pod/{space}/worker", token=token)) == ["third"]
    for hours in (1.5, 11.5):
        state = await service.get("state", at=text(hours), token=token)
        assert (state["queues"], state["jobs"]) == ([], [])
    state = await service.get("state", at=text(24), token=token)
    assert [job["job"] for job in state["jobs"]] == ["train"]
    limits = {queue["name"]: queue["deserved"] for queue in state["queues"]}
    assert limits == {f"{space}/team": {GPU: "4"}, "research": None}

    for path, status in {
        f"history?object=nq/{space}/old": 404,
        "history?object=pod/elsewhere/pod": 403,
        "history?object=pod": 403,
        f"history?object=namespace/{space}": 403,
        "history?object=statement": 403,
        "audit/archive": 403,
        "audit/digest": 403,
        "audit/quarantine": 403,
        "history?object=secret/x": 400,
        "history?object=pod/worker": 400,
        "state?at=yesterday": 400,
    }.items():
        response = await service.request("GET", f"/api/v1/{path}", token=token)
        assert response.status_code == status, path
    assert "asked for 'the history of Pod/elsewhere/pod'" in service.log.read_text()


async def test_a_tenant_sees_what_it_began_to_pay_for_at_the_handover(service, cluster, space):
    token = await tenant_token(cluster, space)
    [pod] = (await changes(service, f"pod/{space}/inherited", token=token)).values()
    assert [(each["action"], each["time"], each["author"]) for each in pod] == [
        ("handed over", text(20), "unknown"),
        ("removed", text(21), "unknown"),
    ]
    assert {"field": "phase", "before": None, "after": "Running"} in pod[0]["fields"]
    groups = (await service.get("history", object="podgroup", namespace=space, token=token))[
        "objects"
    ]
    assert [each["name"] for each in groups] == ["inherited", "train"]


async def test_a_late_event_changes_at_but_not_known_at_or_a_statement(service):
    then = {"known-at": instant_text(int(time.time()))}

    async def answers(**known):
        state = await service.get("state", at=text(41), **known)
        usage = await service.get("usage", month="2026-03", tenant="now", **known)
        return len(state["jobs"]), usage["total"]["cost"], usage["complete_through"]

    statement, before = await service.get("statements/2026-03"), await answers(**then)
    assert before == await answers() == (0, "74.00", text(745))
    await service.tell_late()
    assert await answers() == (1, "86.00", text(801))
    assert await answers(**then) == before
    assert await service.get("statements/2026-03") == statement
    printed = await service.cli_json("usage", "--month=2026-03", f"--known-at={then['known-at']}")
    assert (printed["final"], printed["complete_through"]) == (True, text(745))


async def test_a_history_is_the_same_however_it_is_paged(ledger, monkeypatch):
    story = Story()
    for hour in range(6):
        for name in "lost", "kept":
            story.group(at(hour), "a", name, phase=["Pending", "Running"][hour % 2])
    story.listing += 1
    story.relisted(at(7), "PodGroup", ["PodGroup-a-kept"], at(6))
    story.group(at(8), "a", "lost", uid="namesake")
    await ledger.tell(story)

    async def changes():
        async with ledger.database.snapshot() as connection:
            batches = history(connection, Subject.parse("podgroup"))
            found = [change async for batch in batches for change in batch]
        return sorted(
            (c.transition.record.uid, c.transition.version.time, c.transition.action, c.fields)
            for c in found
        )

    whole = await changes()
    assert [action for uid, _, action, _ in whole if uid == "PodGroup-a-lost"] == [
        "created",
        *["changed"] * 5,
        "found missing",
    ]
    for size in 1, 1500:
        monkeypatch.setattr(subject_events, "PAGE_BYTES", size)
        assert await changes() == whole


@pytest.mark.parametrize(
    "command",
    [["history", "queue/research"], ["usage", "-o", "csv"], ["audit", "digest"], ["--help"]],
    ids=" ".join,
)
async def test_a_command_ends_quietly_when_its_reader_has_left(service, command):
    reader, writer = os.pipe()
    os.close(reader)
    env = {**service.env, "QUEUELEDGER_TOKEN": service.api_server.token}
    child = await asyncio.create_subprocess_exec(
        PROGRAM, *command, env=env, stdout=writer, stderr=asyncio.subprocess.PIPE
    )
    os.close(writer)
    _, err = await child.communicate()
    assert (child.returncode, b"Error" in err) == (0, False), err
