"""Sampled figures and the list of waste, through the API."""

import csv
import io

import pytest

from queueledger.domain.accounting.facts import NamespaceFact, QueueFact
from queueledger.domain.instants import HOUR, instant_text
from queueledger.kube.resources import NAMESPACES
from tests.gpu_activity.support import record
from tests.support.money import served_ledger
from tests.support.objects import GPU, create_namespace, tenant_token, unique
from tests.support.story import Story, at

MINE, THEIRS = unique("mine"), unique("theirs")
MARCH = {"month": "2026-03"}


@pytest.fixture(scope="module")
async def service(postgres, api_server, cluster, tmp_path_factory):
    """Both namespaces have a job `train`. MINE belonged to another tenant in the first hour."""
    story = Story()
    await create_namespace(cluster, MINE)
    uid = (await cluster.get(NAMESPACES, MINE))["metadata"]["uid"]
    story.see(at(-1), MINE, MINE, NamespaceFact("former"), uid=uid)
    story.see(at(1), MINE, MINE, NamespaceFact(MINE), uid=uid)
    story.see(at(0), "", "child", QueueFact("parent"))
    for namespace, job, queue, gpus, node_class in [
        (MINE, "train", "child", 2, "H100"),
        (MINE, "busy", "parent", 1, "A100"),
        (THEIRS, "train", "other", 8, "H100"),
    ]:
        story.group(at(0), namespace, job, queue)
        owner = {"controller": job, "workload": f"Job/{job}", "node_class": node_class}
        story.ran(at(0), at(3), namespace, job, gpus, group=job, **owner)
    story.heartbeat(at(4))
    async with served_ledger(postgres, api_server, tmp_path_factory.mktemp("activity")) as both:
        ledger, service = both
        await ledger.tell(story)
        assert "sampled" not in (await service.get("usage", **MARCH))["total"]
        refusal = await service.request("GET", "/api/v1/usage/waste")
        assert "set QUEUELEDGER_PROMETHEUS_URL" in refusal.json()["detail"]
        activity = {(MINE, "train"): 0.25, (MINE, "busy"): 1, (THEIRS, "train"): 0.5}
        for hour in 0, 1:
            await record(ledger, "test", at(hour), activity)
        yield service


def hours(row):
    """Used, idle and unknown."""
    return [part.get(GPU) and int(part[GPU]) / HOUR for part in row["sampled"].values()]


async def rows(service, by, **params):
    page = await service.get("usage", by=by, **MARCH, **params)
    return {row[by.replace("-", "_")]: hours(row) for row in page["rows"]} | {
        "": hours(page["total"])
    }


async def test_groups_and_filters(service):
    total = {"": [11, 11, 11]}
    assert await rows(service, "node-class") == {"A100": [2, 0, 1], "H100": [9, 11, 10]} | total
    assert await rows(service, "queue", queue="parent", subtree=True) == {
        "child": [1, 3, 2],
        "parent": [3, 3, 3],
        "": [3, 3, 3],
    }
    assert await rows(service, "namespace", workload="Job/train") == {
        MINE: [1, 3, 2],
        THEIRS: [8, 8, 8],
        "": [9, 11, 10],
    }


async def test_time_without_samples_is_unknown_and_never_idle(service):
    window = {"from": instant_text(at(0.5)), "to": instant_text(at(3))}
    page = await service.get("usage", by="node-class", step="hour", job="busy", **window)
    assert list(map(hours, page["rows"])) == [[None, None, 0.5], [1, 0, 0], [None, None, 1]]
    params = {"step": "hour", "job": "busy", "output": "csv", **window}
    text = (await service.request("GET", "/api/v1/usage", params=params)).text
    idle = [row["sampled idle GPU-hours"] for row in csv.DictReader(io.StringIO(text))]
    assert idle == ["", "0.000000", ""]


async def test_what_job_sums_cannot_answer_has_no_sampled_figures(service):
    for params in {"by": "pod"}, {"label": "team=a"}, {"basis": "reserved"}, {"sampled": False}:
        assert "sampled" not in (await service.get("usage", **MARCH, **params))["total"]
    refusal = await service.request("GET", "/api/v1/usage/waste?pod=train")
    assert refusal.json()["detail"] == "GPU activity is recorded for each job, and not by pod"


async def test_waste_is_ranked_and_a_tenant_sees_only_its_own(service, cluster):
    async def waste(**params):
        page = await service.get("usage/waste", **MARCH, **params)
        return [(row["tenant"], row["job"], *hours(row)) for row in page["rows"]]

    mine = (MINE, "train", 0.5, 1.5, 2)
    assert await waste() == [(THEIRS, "train", 8, 8, 8), ("former", "train", 0.5, 1.5, 0), mine]
    assert await waste(top=1) == [(THEIRS, "train", 8, 8, 8)]
    assert await waste(queue="child", tenant=MINE) == [mine]
    token = await tenant_token(cluster, MINE)
    assert await waste(token=token) == [mine]
    assert await waste(token=token, tenant="former") == []
    assert await rows(service, "tenant", token=token) == {MINE: [1.5, 1.5, 3], "": [1.5, 1.5, 3]}
