"""`shares`, against a calculation that knows only the list of jobs."""

import csv
import math
import random
import statistics
import time
from collections import namedtuple

import pytest

from queueledger.domain.accounting.facts import GrantFact, NamespaceQueueFact, QueueFact
from queueledger.domain.instants import DAY, HOUR, instant_text
from queueledger.domain.quantities import NANO
from queueledger.domain.queues.fair_share import Activity, queue_shares
from queueledger.domain.queues.load_tree import LoadTree
from queueledger.domain.queues.queue_nodes import QueueDefinition, QueueRecord
from queueledger.domain.queues.scheduler_plugins import SchedulerPlugins
from queueledger.kube.client import Cluster
from queueledger.kube.resources import NAMESPACES
from queueledger.runtime.share_metrics import share_readings
from queueledger.settings import Settings
from queueledger.store import queue_activity
from queueledger.telemetry import metrics
from tests.support.money import served_ledger
from tests.support.objects import GPU, tenant_token, unique
from tests.support.story import Ledger, Story, at

Job = namedtuple("Job", "namespace queue created start end gpus")

OURS, THEIRS = unique("ours"), unique("theirs")
NOW = int(time.time()) - 60
BEGAN = NOW - 50 * DAY
# Each queue's parent and deserved GPUs. `old` is deleted.
QUEUES = {
    "root": ("", 0),
    "research": ("root", 30),
    "spot": ("root", 0),
    f"{OURS}/team": ("research", 0),
    f"{OURS}/train": (f"{OURS}/team", 2),
    f"{OURS}/dev": (f"{OURS}/team", 20),
    f"{OURS}/old": (f"{OURS}/team", 1),
    f"{THEIRS}/secret": ("research", 4),
}
PLACES = [(OURS, f"{OURS}/{name}") for name in ("train", "dev", "old")]
PLACES += [(THEIRS, f"{THEIRS}/secret"), (OURS, "spot"), (THEIRS, "spot")]


def random_jobs():
    rng = random.Random(6)
    for place in PLACES:
        for number in range(60):
            start = NOW - rng.randint(1, rng.choice((DAY, 8 * DAY, 45 * DAY)))
            end = min(start + rng.randint(60, 2 * DAY), NOW + 1)
            created = start - rng.randint(0, 5 * HOUR)
            waits = number < 3 and not place[1].endswith("old")
            yield Job(*place, created, None if waits else start, end, rng.randint(1, 4))


JOBS = list(random_jobs())


def tell_jobs(story, jobs):
    for number, job in enumerate(jobs):
        name, phase = f"job-{number}", "Running" if job.start else "Pending"
        story.group(job.created, job.namespace, name, job.queue, phase)
        # The second pod must not count as another job.
        for pod in ("a", "b") if job.start else ():
            story.ran(job.start, job.end, job.namespace, name + pod, job.gpus / 2, group=name)


@pytest.fixture(scope="module")
async def served(postgres, api_server, tmp_path_factory):
    story = Story()
    story.heartbeat(BEGAN)
    async with Cluster.connect(api_server.kubeconfig) as cluster:
        for name in (OURS, THEIRS):
            made = await cluster.create(NAMESPACES, {"metadata": {"name": name}})
            story.namespace(BEGAN, name, uid=made["metadata"]["uid"])
        token = await tenant_token(cluster, OURS)
    for queue, (parent, gpus) in QUEUES.items():
        namespace, _, name = queue.rpartition("/")
        spec = {"parent": parent, "deserved": {GPU: str(gpus)} if gpus else {}}
        granted = NamespaceQueueFact(**spec, granted=GrantFact(parent))
        story.see(BEGAN, namespace, name, granted if namespace else QueueFact(**spec))
        if name == "old":
            story.see(NOW, namespace, name, granted, removed=True)
    tell_jobs(story, JOBS)
    story.heartbeat(NOW)
    folder = tmp_path_factory.mktemp("shares")
    async with served_ledger(postgres, api_server, folder) as (ledger, service):
        await ledger.tell(story)
        yield ledger, service, token


def jobs_under(queue, namespace=None):
    def is_under(name):
        return name == queue or (name in QUEUES and is_under(QUEUES[name][0]))

    return [job for job in JOBS if is_under(job.queue) and namespace in (None, job.namespace)]


def mean_gpus(jobs, half_life, weight=None):
    """Integrates each job under the weight: by default, that of the middle of each period."""
    size = DAY if half_life >= 7 * DAY else HOUR
    first = max((NOW - 5 * half_life) // size * size, BEGAN)
    held = whole = 0
    for period in range(first // size * size, NOW, size):
        start, end = max(period, first), min(period + size, NOW)
        middle = 0.5 ** ((NOW - (start + end) / 2) / half_life)
        integral = weight or (lambda a, b, middle=middle: (b - a) * middle)
        whole += integral(start, end)
        for job in jobs:
            if job.start and job.start < end and job.end > start:
                held += job.gpus * integral(max(job.start, start), min(job.end, end))
    return held / whole


def check_waits(row, jobs, half_life, asked):
    waits = sorted(j.start - j.created for j in jobs if (j.start or 0) >= NOW - half_life)
    assert row["started"] == {
        "jobs": len(waits),
        "mean": pytest.approx(statistics.mean(waits), abs=0.5),
        "median": statistics.median_low(waits),
        "p95": waits[math.ceil(0.95 * len(waits)) - 1],
        "longest": waits[-1],
    }
    created = [job.created for job in jobs if job.start is None]
    assert row["waiting"]["jobs"] == len(created)
    assert asked <= min(created) + row["waiting"]["longest"] <= time.time()


@pytest.mark.parametrize(("text", "seconds"), [("", 7 * DAY), ("1d", DAY), ("2w", 14 * DAY)])
async def test_each_queue_has_its_subtrees_decayed_usage_and_waits(served, text, seconds):
    asked = int(time.time())
    report = await served[1].get("shares", **{"half-life": text})
    assert (report["half_life_seconds"], report["complete_through"]) == (seconds, instant_text(NOW))
    rows = {row["name"]: row for row in report["rows"]}
    assert rows.keys() == QUEUES.keys() - {f"{OURS}/old"}

    def exponential(start, end):
        return 0.5 ** ((NOW - end) / seconds) - 0.5 ** ((NOW - start) / seconds)

    for name, row in rows.items():
        jobs, used = jobs_under(name), float(row["used"][GPU])
        assert used == pytest.approx(mean_gpus(jobs, seconds), abs=0.001)
        assert used == pytest.approx(mean_gpus(jobs, seconds, exponential), rel=0.02)
        check_waits(row, jobs, seconds, asked)
        if row["deserved"]:
            assert row["ratio"] == pytest.approx(used / int(row["deserved"][GPU]))
    shares = {name: (row["deserved"].get(GPU), row["deserved_from"]) for name, row in rows.items()}
    assert shares[f"{OURS}/train"] == ("2", "deserved")
    assert shares[f"{OURS}/team"] == ("22", "children")
    assert shares["spot"] == (None, None)
    standings = [rows[name]["standing"] for name in (f"{OURS}/train", "spot")]
    assert standings == ["over", None]


async def test_a_tenant_sees_only_its_own_part(served):
    _, service, token = served
    asked = int(time.time())
    answer = await service.request("GET", "/api/v1/shares", token=token)
    assert THEIRS not in answer.text
    rows = {row["name"]: row for row in answer.json()["rows"]}
    assert {name for name, row in rows.items() if row["partial"]} == {"root", "research", "spot"}
    for name, row in rows.items():
        jobs = jobs_under(name, OURS)
        assert float(row["used"][GPU]) == pytest.approx(mean_gpus(jobs, 7 * DAY), abs=0.001)
        assert (row["ratio"] is None) == row["partial"]
        check_waits(row, jobs, 7 * DAY, asked)
    assert rows["root"]["deserved"] == {}
    for query, status in ((f"namespace={THEIRS}", 403), (f"queue={THEIRS}/secret", 404)):
        refused = await service.request("GET", f"/api/v1/shares?{query}", token=token)
        assert refused.status_code == status


async def test_the_command_prints_a_table_and_csv(served):
    _, service, _ = served
    _, table, notes = await service.cli("shares", f"{OURS}/team")
    print(table, notes)
    used = mean_gpus(jobs_under(f"{OURS}/train"), 7 * DAY)
    *_, train = (line.split() for line in table.splitlines())
    assert train[:3] == [f"{OURS}/train", "over", GPU]
    assert [float(cell) for cell in train[3:5]] == pytest.approx([used, 2], abs=0.006)
    assert "half-life of 7d" in notes
    _, sheet, _ = await service.cli("shares", "-n", THEIRS, "--half-life", "1d", "-o", "csv")
    rows = {row["name"]: row for row in csv.DictReader(sheet.lstrip("\ufeff").splitlines())}
    assert list(rows) == ["root", "research", f"{THEIRS}/secret", "spot"]
    expected = mean_gpus(jobs_under("spot"), DAY)
    assert float(rows["spot"][f"used:{GPU}"]) == pytest.approx(expected, abs=0.001)


@pytest.mark.parametrize("text", ["soon", "7", "-7d", "1h", "91d", "nan", "1e999", "9" * 39 + "d"])
async def test_a_bad_half_life_is_refused(served, text):
    answer = await served[1].request("GET", "/api/v1/shares", params={"half-life": text})
    assert (answer.status_code, "from 6h to 90d" in answer.text) == (400, True)


async def test_the_window_of_waits_shrinks_on_a_busy_cluster(served, monkeypatch):
    monkeypatch.setattr(queue_activity, "MAX_STARTS", 100)
    async with served[0].database.snapshot() as connection:
        recent = await queue_activity.recent_activity(connection, "test", 7 * DAY)
        waiting = await queue_activity.not_started(connection, "test", NOW)

    def started_within(seconds):
        return sum((job.start or 0) >= NOW - seconds for job in JOBS)

    seconds = NOW - recent.started_since
    assert sum(map(len, recent.activity.started.values())) == started_within(seconds) <= 50
    assert started_within(2 * seconds + 1) > 50
    ages = sorted(NOW - job.created for job in JOBS if job.start is None)
    assert sorted(age for each in waiting.values() for age in each) == ages


async def test_time_before_recording_began_does_not_count_as_idle(database_url):
    story = Story()
    story.heartbeat(at(0))
    tell_jobs(story, [Job("lab", "default", at(0), at(0), at(3), 4)])
    story.heartbeat(at(2.5))
    async with Ledger.open(database_url) as ledger:
        await ledger.tell(story)
        async with ledger.database.snapshot() as connection:
            recent = await queue_activity.recent_activity(connection, "test", 7 * DAY)
    assert recent.activity.used == {("lab", "default"): {GPU: 4 * NANO}}


def test_under_the_proportion_plugin_weights_divide_what_was_used():
    tree = LoadTree()
    tree.plugins = SchedulerPlugins("proportion", hierarchical=False)
    weights = {"root": 1, "heavy": 1, "light": 2, "starved": 1, "unused": 9}
    tree.update(
        {
            name: QueueDefinition.of(QueueRecord("", name, 0, QueueFact(weight=weight)))
            for name, weight in weights.items()
        }
    )
    used = {("a", "heavy"): {GPU: 6 * NANO}, ("b", "light"): {GPU: 2 * NANO}}
    figures = tree, tree.depths(), Activity(used, {}, {}), {("c", "starved"): [60]}
    ratios = {name: share.dominant() for name, share in queue_shares(*figures).items()}
    assert ratios == {
        "root": (GPU, 1),
        "heavy": (GPU, 3),
        "light": (GPU, 0.5),
        "starved": (GPU, 0),
        "unused": None,
    }
    assert not any(share.deserved for share in queue_shares(*figures, whole=False).values())


async def test_the_metrics_have_the_same_figures(served):
    ledger, service, _ = served
    settings = Settings.model_construct(cluster_name="test")
    gauges = await share_readings(ledger.database, settings, SchedulerPlugins())
    name = f"{OURS}/team"
    row = (await service.get("shares", queue=name))["rows"][0]

    def values(gauge):
        return [value for value, labels in gauges[gauge] if labels["queue"] == name]

    assert values(metrics.SHARE_USED) == [float(row["used"][GPU])]
    assert (values(metrics.SHARE_DESERVED), values(metrics.SHARE_RATIO)) == ([22], [row["ratio"]])
    assert values(metrics.WAIT) == [row["started"]["median"], row["started"]["p95"]]
    assert values(metrics.LONGEST_WAITING) == [pytest.approx(row["waiting"]["longest"], abs=60)]
