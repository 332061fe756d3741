"""Usage and cost through the real API and CLI. Each test has a cluster name of its own."""

import csv
import io
from fractions import Fraction

import pytest

from queueledger.api.usage_models import IntervalPage, UsagePage, WaitPage
from queueledger.domain.accounting.facts import GrantFact, NamespaceQueueFact, QueueFact
from queueledger.domain.instants import instant_text
from queueledger.domain.queues.references import mirror_name
from queueledger.kube.resources import NAMESPACES
from tests.support.money import card, rate, served_ledger
from tests.support.objects import GPU, create_namespace, remove_namespace, tenant_token, unique
from tests.support.story import Story, at

MIG = "nvidia.com/mig-1g.10gb"


@pytest.fixture(scope="module")
async def served(postgres, api_server, tmp_path_factory):
    async with served_ledger(postgres, api_server, tmp_path_factory.mktemp("usage")) as both:
        yield both


class Scene(Story):
    def __init__(self, ledger, service):
        super().__init__(unique("cluster"))
        self.ledger, self.service = ledger, service

    async def tell(self, through=7000):
        self.heartbeat(at(through))
        await self.ledger.tell(self)

    def _params(self, params):
        window = {} if "from_" in params else {"month": "2026-03"}
        return {"cluster": self.cluster, **window, **params}

    async def get(self, path="usage", **params):
        page = await self.service.get(path, **self._params(params))
        model = {"usage": UsagePage, "usage/waits": WaitPage}.get(path, IntervalPage)
        model.model_validate(page)
        return page

    async def costs(self, by="tenant", **params):
        return {row[by]: row["cost"] for row in (await self.get(by=by, **params))["rows"]}

    async def refusal(self, **params):
        params = {name.rstrip("_"): value for name, value in self._params(params).items()}
        response = await self.service.request("GET", "/api/v1/usage", params=params)
        assert response.status_code == 400, response.text
        return response.json()["detail"]

    async def cli(self, *arguments):
        command = "usage", "--cluster", self.cluster, "--month", "2026-03", *arguments
        return (await self.service.cli(*command))[1:]


@pytest.fixture
def scene(served):
    return Scene(*served)


async def test_a_month_has_the_hours_of_its_zone(scene):
    scene.pod(at(-900), "a", "always", scheduled_at=at(-900))
    await scene.tell()
    for month, hours in ("2026-03", 743), ("2026-11", 721):
        page = await scene.get(month=month, tz="America/New_York")
        assert page["total"]["usage"] == {GPU: str(hours * 3600)}
    days = (await scene.get(tz="America/New_York", step="day"))["rows"]
    assert [int(day["usage"][GPU]) // 3600 for day in days] == [24] * 7 + [23] + [24] * 23
    assert (days[7]["from"], days[7]["to"]) == ("2026-03-08T05:00:00Z", "2026-03-09T04:00:00Z")
    assert "unknown time zone 'Mars/Olympus'" in await scene.refusal(tz="Mars/Olympus")


async def test_each_resource_is_priced_by_its_unit(scene):
    card(scene, "standard", rate("cpu", "1"), rate("memory", "2", unit="1Gi"), rate(GPU, "3"))
    scene.ran(at(0), at(1), "a", "pod", requests={"cpu": "1", "memory": "1Gi", GPU: "1"})
    await scene.tell()
    page = await scene.get()
    assert (page["currency"], page["rows"][0]["cost"]) == ("USD", "6.00")
    assert page["rows"][0]["usage"] == {"cpu": "3600", "memory": str(3600 * 2**30), GPU: "3600"}
    assert page == await scene.service.cli_json(
        "usage", "--cluster", scene.cluster, "--month", "2026-03"
    )
    table, notes = await scene.cli()
    assert [" ".join(line.split()) for line in table.splitlines()] == [
        "TENANT CPU-hours memory GiB-hours GPU-hours COST (USD)",
        "a 1.00 1.00 1.00 6.00",
    ]
    assert "complete through 2026-12-17 16:00:00" in notes


async def test_usage_without_a_rate_is_unpriced_and_not_free(scene):
    card(scene, "standard", rate(MIG, "0.40"))
    scene.ran(at(0), at(3), "a", "pod", requests={MIG: "2", "example.com/fpga": "1"})
    scene.ran(at(0), at(1), "b", "pod")
    await scene.tell()
    a, b = (await scene.get())["rows"]
    assert (a["cost"], a["unpriced"]) == ("2.40", {"example.com/fpga": "10800"})
    assert (b["cost"], b["unpriced"]) == (None, {GPU: "3600"})


async def test_a_running_job_splits_where_the_price_changes(scene):
    card(scene, "old", rate(per_hour="3600"))
    card(scene, "new", rate(per_hour="7200"), valid_from=at(1) + 7)
    scene.group(at(0), "a", "train")
    scene.pod(at(0), "a", "train-0", scheduled_at=at(0), group="train")
    await scene.tell(through=2)
    cost = f"{3607 + 2 * 3593}.00"
    assert await scene.costs() == {"a": cost}
    assert await scene.costs("job") == {"train": cost}
    page = await scene.get("usage/intervals", job="train")
    assert [(r["pod"], r["to"], r["rate"]["card"], r["cost"]) for r in page["rows"]] == [
        ("train-0", instant_text(at(1) + 7), "old", "3607.00"),
        ("train-0", instant_text(at(2)), "new", "7186.00"),
    ]
    assert (await scene.cli("--intervals"))[0].splitlines()[-1].split() == ["TOTAL", cost]


async def test_the_most_specific_rate_wins_on_each_basis(scene):
    rates = [
        rate(per_hour="2"),
        rate(per_hour="4", nodeClass="H100"),
        rate(per_hour="1", queue="spot"),
        rate(per_hour="3", queue="spot", nodeClass="H100"),
        rate(per_hour="0.25", basis="guaranteed"),
    ]
    card(scene, "standard", *rates)
    for queue in "default", "spot":
        for node_class in "A10", "H100":
            name = f"{queue}-{node_class}"
            scene.group(at(0), name.lower(), "job", queue, gpus=1)
            scene.ran(at(0), at(1), name.lower(), "pod", group="job", node_class=node_class)
    scene.see(at(0), "a", "own", NamespaceQueueFact(granted=GrantFact("default", {GPU: "4"})))
    await scene.tell(through=10)
    assert await scene.costs() == {
        "default-a10": "2.00",
        "default-h100": "4.00",
        "spot-a10": "1.00",
        "spot-h100": "3.00",
    }
    assert await scene.costs("queue", **{"node-class": "H100"}) == {
        "default": "4.00",
        "spot": "3.00",
    }
    assert await scene.costs(basis="guaranteed") == {"a": "10.00"}
    assert await scene.costs("queue", basis="reserved") == {"default": None, "spot": None}


async def test_conflicting_cards_are_refused_until_one_is_deleted(scene):
    card(scene, "one", rate(per_hour="1"))
    card(scene, "two", rate(per_hour="2"))
    scene.ran(at(0), at(1), "a", "pod")
    await scene.tell()
    assert "one and two both begin at" in await scene.refusal()
    assert (await scene.get(cost=False))["total"]["usage"] == {GPU: "3600"}
    card(scene, "one", rate(per_hour="1"), time=at(5), removed=True)
    await scene.tell()
    assert await scene.costs() == {"a": "2.00"}


async def test_each_cluster_has_its_own_prices_and_currencies_do_not_mix(scene, served):
    other = Scene(*served)
    for each, currency in (scene, "USD"), (other, "JPY"):
        card(each, "standard", rate(per_hour="100.5"), currency=currency)
        each.ran(at(0), at(1), "a", "pod")
        await each.tell()
    assert (await scene.costs(), await other.costs()) == ({"a": "100.50"}, {"a": "101"})
    assert "cannot be mixed" in await scene.refusal(cluster=[scene.cluster, other.cluster])


async def test_every_listing_of_a_window_adds_up_to_the_same(scene):
    card(scene, "old", rate(per_hour="0.07"), rate("cpu", "0.013"))
    card(scene, "new", rate(per_hour="0.11"), rate("cpu", "0.017"), valid_from=at(200) + 11)
    for n in range(60):
        place, start = f"team-{n % 3}", at(n * 11) + n * 37
        scene.group(at(0), place, f"job-{n % 12}", f"queue-{n % 4}")
        fields = {"group": f"job-{n % 12}", "labels": {"team": f"t{n % 5}"}}
        requests = {GPU: "1", "cpu": f"{n + 1}00m"}
        scene.ran(start, start + 101 * n**2 + 1, place, f"pod-{n}", requests=requests, **fields)
    await scene.tell()
    window = {"from_": "2026-03-02T07:13:05", "to": "2026-03-27", "tz": "Asia/Kathmandu"}
    total = (await scene.get(**window))["total"]
    assert Fraction(total["cost"]) > 100
    views = [{"by": by} for by in ("pod", "job", "queue,node-class", "label:team", "cluster")]
    views += [{"step": "day"}, {"step": "hour", "by": "job"}, {"path": "usage/intervals"}]
    for view in views:
        page = await scene.get(**view, **window)
        assert page["total"] == total
        assert sum(Fraction(row["cost"]) for row in page["rows"]) == Fraction(total["cost"])
        if "path" not in view:
            for resource, amount in total["usage"].items():
                assert sum(Fraction(r["usage"][resource]) for r in page["rows"]) == Fraction(amount)
    labelled = await scene.get(by="pod", label="team=t1")
    assert {row["pod"] for row in labelled["rows"]} == {f"pod-{n}" for n in range(1, 60, 5)}


async def test_namesakes_in_two_namespaces_are_two_rows(scene):
    card(scene, "standard", rate())
    for namespace, job, hours in ("a", "train", 2), ("b", "train", 2), ("b", "tune", 3):
        scene.group(at(0), namespace, job)
        scene.ran(at(0), at(hours), namespace, job, group=job)
    await scene.tell()
    for by in "job", "pod":
        rows = (await scene.get(by=by, sort="cost"))["rows"]
        assert [(row["namespace"], row[by], row["cost"]) for row in rows] == [
            ("b", "tune", "3.00"),
            ("a", "train", "2.00"),
            ("b", "train", "2.00"),
        ]
    assert len((await scene.get("usage/waits", by="job"))["rows"]) == 3
    assert (await scene.get(by="job,namespace"))["by"] == ["job", "namespace"]


async def test_rows_add_up_unless_they_are_rounded_alone(scene):
    card(scene, "standard", rate(per_hour="0.334"))
    for name in "abc":
        scene.ran(at(0), at(1), "team", name)
    await scene.tell()
    assert [row["cost"] for row in (await scene.get(by="pod"))["rows"]] == ["0.34", "0.33", "0.33"]
    page = await scene.get(by="pod", **{"round-rows": True})
    assert [row["cost"] for row in page["rows"]] == ["0.33"] * 3
    assert (page["rounding"], page["total"]["cost"]) == ("0.01", "1.00")
    assert await scene.costs(pod="a") == {"team": "0.33"}
    table, _ = await scene.cli("--by", "pod", "--round-rows")
    assert table.splitlines()[-2].split() == ["(rounding)", "0.01"]
    sheet, _ = await scene.cli("--by", "pod", "--round-rows", "-o", "csv")
    assert sheet.splitlines()[-1] == ",(rounding),,0.01,USD"


async def test_pages_keep_to_the_first_ones_watermark(scene):
    for n in range(5):
        scene.pod(at(0), "a", f"pod-{n}", scheduled_at=at(0))
    await scene.tell(through=1)
    page = await scene.get(by="pod", limit=2)
    await scene.tell(through=2)
    rows = page["rows"]
    while page["next_page"]:
        page = await scene.get(by="pod", limit=2, page=page["next_page"])
        rows += page["rows"]
    assert [(r["pod"], r["usage"][GPU]) for r in rows] == [(f"pod-{n}", "3600") for n in range(5)]


async def test_a_subtree_includes_its_deleted_queues(scene):
    card(scene, "standard", rate())
    scene.see(at(0), "", "research", QueueFact(parent="root"))
    for name, parent in ("top", "research"), ("left", "a/top"), ("right", "a/top"):
        scene.see(at(0), "a", name, NamespaceQueueFact(parent=parent))
    for hours, queue in (1, "a/left"), (2, "a/right"), (4, "default"):
        scene.group(at(0), "a", f"job-{hours}", queue)
        scene.ran(at(0), at(hours), "a", f"pod-{hours}", group=f"job-{hours}")
    scene.see(at(9), "a", "left", NamespaceQueueFact(parent="a/top"), removed=True)
    await scene.tell()
    below = {"a/left": "1.00", "a/right": "2.00", "a/top": "3.00"}
    assert await scene.costs("queue", subtree=True, queue="a/top") == below
    above = {"research": "3.00", "root": "3.00", "default": "4.00"}
    assert await scene.costs("queue", subtree=True) == below | above
    assert await scene.costs(subtree=True, queue="research") == {"a": "3.00"}


async def test_a_subtree_follows_each_clusters_own_tree(served):
    first, second = Scene(*served), Scene(*served)
    top, other, gpu = unique("research"), unique("prod"), unique("gpu")
    # Short, since a query of every cluster stops at the earliest of their watermarks.
    for scene, parent, hours in (first, top, 0.05), (second, other, 0.5):
        card(scene, "standard", rate(per_hour="20"))
        scene.see(at(0), "", gpu, QueueFact(parent=parent))
        for queue, length in (gpu, hours), (top, 2 * hours):
            scene.group(at(0), "a", queue, queue)
            scene.ran(at(0), at(length), "a", queue, group=queue)
        await scene.tell()
    subtree = {"queue": top, "subtree": True}
    assert await first.costs("queue", **subtree) == {top: "3.00", gpu: "1.00"}
    assert await second.costs("queue", **subtree) == {top: "20.00"}
    assert await second.costs("job", **subtree) == {top: "20.00"}
    assert [row["queue"] for row in (await second.get("usage/intervals", **subtree))["rows"]] == [
        top
    ]
    everywhere = await first.service.get("usage", month="2026-03", by="queue", **subtree)
    assert {row["queue"]: row["cost"] for row in everywhere["rows"]} == {top: "23.00", gpu: "1.00"}


async def test_a_queue_is_found_by_every_spelling(scene):
    card(scene, "standard", rate())
    long = "x" * 60
    for name, hours in ("team", 1), (long, 2), ("", 4):
        queue = f"vision/{name}" if name else "research"
        if name:
            scene.see(at(0), "vision", name, NamespaceQueueFact("research"), uid=name)
        scene.group(at(0), "vision", f"job-{hours}", queue)
        scene.ran(at(0), at(hours), "vision", f"pod-{hours}", group=f"job-{hours}")
    await scene.tell()
    for spelling, queue, cost in [
        *((each, "vision/team", "1.00") for each in ("namespace/team", "nq.vision.team")),
        ("nqp.vision.team", "vision/team", "1.00"),
        (mirror_name("vision", long), f"vision/{long}", "2.00"),
        ("cluster/research", "research", "4.00"),
    ]:
        wanted = {"queue": spelling, "namespace": "vision"}
        assert await scene.costs("queue", **wanted) == {queue: cost}
        for path, by in ("usage/intervals", {}), ("usage/waits", {"by": "queue"}):
            rows = (await scene.get(path, **wanted, **by))["rows"]
            assert [row["queue"] for row in rows] == [queue]
    assert await scene.costs(queue="nq.vision.team") == {"vision": "1.00"}
    assert await scene.costs(queue="cluster/research", subtree=True) == {"vision": "7.00"}
    assert "needs one --namespace" in await scene.refusal(queue="namespace/team")


async def test_gaps_and_estimates_are_shown(scene):
    scene.pod(at(0), "a", "lost", scheduled_at=at(0), labels={"team": "=1+1"})
    scene.heartbeat(at(2))
    scene.listing = 2
    scene.relisted(at(5), "Pod", [], since=at(2))
    await scene.tell()
    page = await scene.get()
    assert page["rows"][0]["estimated"] == page["total"]["usage"] == {GPU: "7200"}
    assert [(gap["from"], gap["to"]) for gap in page["gaps"]] == [
        (instant_text(at(2)), instant_text(at(5)))
    ]
    out, notes = await scene.cli("-o", "csv", "--by", "label:team")
    [row] = csv.DictReader(io.StringIO(out))
    assert (row["label:team"], row["estimated GPU-hours"]) == ("'=1+1", "2.000000")
    assert "Gaps in the record: 1" in notes


async def test_a_job_waits_from_its_creation_to_its_first_pod(scene):
    for name, created, starts in ("early", -9, (-5, 3)), ("over", -1, (2,)), ("in", 4, (5, 8)):
        scene.group(at(created), "a", name)
        for start in starts:
            scene.ran(at(start), at(start + 1), "a", f"{name}{start}", group=name)
    scene.group(at(10), "a", "in", removed=True)
    scene.group(at(30), "a", "in", uid="namesake")
    scene.ran(at(32), at(33), "a", "again", group="in")
    await scene.tell()
    assert (await scene.get("usage/waits"))["rows"] == [
        {"tenant": "a", "jobs": 3, "mean": 7200, "median": 7200, "p95": 10800, "longest": 10800}
    ]
    daily = (await scene.get("usage/waits", by="job", step="day"))["rows"]
    assert [(r["job"], r["mean"]) for r in daily] == [("in", 3600), ("over", 10800), ("in", 7200)]
    assert (await scene.cli("--waits"))[0].split()[-1] == "3:00:00"


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"month": "March"}, "not a month"),
        ({"from_": "yesterday"}, "not a date or time"),
        ({"from_": "2026-03-02", "to": "2026-03-01"}, "from must be before to"),
        ({"from_": "2026-03-02", "month": "2026-03"}, "not both"),
        ({"from_": "2026-11-01T01:30", "tz": "America/New_York"}, "the clocks change"),
        ({"from_": "2020-01-01", "step": "hour"}, "more than 10000 steps"),
        ({"by": "colour"}, "'colour' is not one of"),
        ({"by": "label:colour"}, "not recorded"),
        ({"label": "team"}, "not key=value"),
        ({"tennant": "a"}, "tennant"),
        ({"tenant": "a\0"}, "tenant"),
        ({"limit": 0}, "limit"),
    ],
)
async def test_bad_questions_are_refused_with_the_cause(scene, params, cause):
    await scene.tell()
    assert cause in await scene.refusal(**params)


async def test_a_tenant_sees_neither_others_nor_its_namespaces_past(scene, cluster):
    scene.cluster, name = "test", unique("shared")
    for tenant, start, hours in ("first", 0, 10), ("second", 20, 3):
        if start:
            await remove_namespace(cluster, name)
        await create_namespace(cluster, name, tenant)
        uid = (await cluster.get(NAMESPACES, name))["metadata"]["uid"]
        scene.namespace(at(start), name, tenant, uid=uid)
        scene.group(at(start), name, tenant, f"{name}/main")
        scene.ran(at(start), at(start + hours), name, tenant, group=tenant)
        if not start:
            scene.namespace(at(15), name, tenant, uid=uid, removed=True)
    scene.ran(at(0), at(1), "elsewhere", "pod")
    await scene.tell()
    rows = (await scene.get(namespace=name))["rows"]
    assert {row["tenant"]: row["usage"][GPU] for row in rows} == {
        "first": "36000",
        "second": "10800",
    }

    token = await tenant_token(cluster, name)
    for path in "usage", "usage/intervals", "usage/waits":
        page = await scene.get(path, token=token)
        assert ([row["tenant"] for row in page["rows"]], page["quarantined"]) == (["second"], None)
        assert (await scene.get(path, token=token, tenant="first"))["rows"] == []
        assert (await scene.get(path, token=token, pod="first"))["rows"] == []
        for given, params, status in (token, {"namespace": "default"}, 403), ("", {}, 401):
            url = f"/api/v1/{path}"
            response = await scene.service.request("GET", url, token=given, params=params)
            assert response.status_code == status
    assert (await scene.get(token=token, by="queue"))["total"]["usage"] == {GPU: "10800"}


async def test_the_openapi_document_describes_the_question_and_the_answer(scene):
    document = (await scene.service.request("GET", "/openapi.json")).json()
    operation = document["paths"]["/api/v1/usage"]["get"]
    assert {"from", "by", "node-class", "page"} <= {
        each["name"] for each in operation["parameters"]
    }
    assert "cost" in document["components"]["schemas"]["UsageRow"]["properties"]


async def test_rows_sort_by_cost_or_a_resource_across_pages(scene):
    card(scene, "card", rate(per_hour="1"), rate("cpu", "1"))
    for name, gpus, cpus in ("a", 1, 1), ("b", 3, 1), ("c", 2, 9):
        scene.namespace(at(0), name)
        scene.pod(at(0), name, "pod", gpus, requests={GPU: str(gpus), "cpu": str(cpus)})
    await scene.tell(1)
    assert list(await scene.costs(sort="cost")) == ["c", "b", "a"]
    assert list(await scene.costs(sort=GPU)) == ["b", "c", "a"]
    assert list(await scene.costs(sort="cost", cost=False)) == ["b", "c", "a"]
    assert "nvidia.com/gpu" in await scene.refusal(sort="gpu")
    first = await scene.get(sort="cost", limit=2)
    assert await scene.costs(sort="cost", page=first["next_page"]) == {"a": "2.00"}
    assert (await scene.cli("--sort", "cpu"))[0].splitlines()[1].startswith("c ")


async def test_ungrouped_rows_are_the_totals_of_their_steps(scene):
    card(scene, "standard", rate(per_hour="1.005"))
    for tenant in "a", "b":
        scene.ran(at(23), at(26), tenant, "pod")
    await scene.tell()
    question = {"grouped": False, "by": "job", "step": "day", "sort": "cost", "round-rows": True}
    rows = (await scene.get(**question))["rows"]
    assert [(row["cost"], row["usage"][GPU]) for row in rows] == [
        ("2.02", "7200"),
        ("4.02", "14400"),
    ]
    params = {**question, "cluster": scene.cluster, "month": "2026-03", "output": "csv"}
    sheet = (await scene.service.request("GET", "/api/v1/usage", params=params)).text
    assert sheet.splitlines()[1] == "2026-03-01T00:00:00Z,2026-03-02T00:00:00Z,2.000000,2.02,USD"
