"""What is written for an hour, when, and what that does to the ledger."""

import itertools
import random
import ssl

import pytest
from aiohttp import web

from queueledger.audit.known_at import at_cut
from queueledger.domain.accounting.facts import AccountActivity, GpuActivityFact
from queueledger.domain.activity import hourly_sums
from queueledger.domain.activity.hourly_sums import GpuAccount, GpuHolding, HourlySums, PodSamples
from queueledger.domain.activity.split import Sampled, split
from queueledger.domain.errors import QueueledgerError
from queueledger.domain.instants import DAY, HOUR
from queueledger.domain.quantities import NANO
from queueledger.gpu_activity import prometheus
from queueledger.gpu_activity.prometheus import PrometheusClient, PrometheusError
from queueledger.gpu_activity.report import ActivityReport
from queueledger.gpu_activity.sampler import Sampler
from queueledger.runtime.activity_metrics import activity_readings
from queueledger.sandbox.certificates import loopback_certificate
from queueledger.settings import Settings
from queueledger.store.activity_queries import gpu_holdings
from queueledger.store.events import cut_of, positions
from queueledger.store.usage_queries import UsageQuery
from tests.gpu_activity.support import Answers, record
from tests.support.books import Books
from tests.support.gpu_activity import record_activity
from tests.support.money import card, rate
from tests.support.objects import GPU
from tests.support.story import Story, at

EVENTS = "SELECT count(*) FROM events WHERE subject LIKE 'GpuActivity/%'"
ACCOUNT = GpuAccount("t", "a", "uid", "q", "")


@pytest.fixture
async def answers():
    async with Answers().serving() as server:
        yield server


def sampler(ledger, answers, **settings):
    given = {"cluster_name": "test", "prometheus_history_days": 1, **settings}
    return Sampler(Settings(prometheus_url=answers.url, **given), ledger.database, ledger.log)


async def hours(connection, start=0, end=24):
    report = await ActivityReport.load(connection, UsageQuery([at(start), at(end)]))
    used, idle, _ = report.total({GPU: 1000 * HOUR * NANO})
    return used.get(GPU, 0) / NANO / HOUR, idle.get(GPU, 0) / NANO / HOUR


async def used_and_idle(ledger, *window):
    async with ledger.database.snapshot() as connection:
        return await hours(connection, *window)


async def pods_ran(ledger, *names, cluster="test", through=3):
    story = Story(cluster)
    for name in names:
        story.ran(at(0), at(2), "a", name)
    story.ran(at(2), at(3), "a", "no-gpu", requests={"cpu": "1"})
    story.heartbeat(at(through))
    await ledger.tell(story)


async def test_an_idle_cluster_causes_no_query_and_no_event(ledger, answers):
    await pods_ran(ledger)
    await sampler(ledger, answers).read_due_hours(at(4))
    assert (answers.requests, await ledger.query(EVENTS)) == ([], [(0,)])


async def test_restarts_and_rivals_write_each_hour_once(ledger, answers):
    await pods_ran(ledger, "p")
    answers.activity = {("a", "p"): 0.25, ("a", "not-in-the-ledger"): 1}
    first = sampler(ledger, answers)
    await first.read_due_hours(at(2) + 60)
    assert await used_and_idle(ledger) == (0.25, 0.75)
    for each in (
        first,
        sampler(ledger, answers),
        sampler(ledger, answers, timezone="Asia/Kolkata"),
    ):
        for now in (at(4), at(20)):
            await each.read_due_hours(now)
    assert await used_and_idle(ledger) == (0.5, 1.5)
    assert await ledger.query(EVENTS) == [(2,)]
    answers.requests.clear()
    await first.read_due_hours(at(23))
    assert not answers.requests


async def test_an_hour_waits_for_the_watermark_and_late_samples_fill_in(ledger, answers):
    await pods_ran(ledger, "p", "late", through=1.9)
    answers.activity = {("a", "p"): 1}
    reader = sampler(ledger, answers)
    await reader.read_due_hours(at(3))
    assert await used_and_idle(ledger) == (1, 0)
    answers.activity["a", "late"] = 0
    await reader.read_due_hours(at(4))
    assert await used_and_idle(ledger) == (1, 0)
    await reader.read_due_hours(at(10))
    assert await used_and_idle(ledger) == (1, 1)


async def test_a_refused_query_holds_up_no_other_hour(ledger, answers):
    await pods_ran(ledger, "p")
    answers.activity = {("a", "p"): 1}
    answers.failure = lambda instant: web.Response(status=422) if instant > at(1.5) else None
    reader = sampler(ledger, answers)
    await reader.read_due_hours(at(3))
    assert (await used_and_idle(ledger), reader.unread) == ((1, 0), {"test": 1})
    answers.failure = lambda instant: None
    await reader.read_due_hours(at(7))
    assert (await used_and_idle(ledger), reader.unread) == ((2, 0), {"test": 0})


async def test_further_clusters_are_read_only_by_their_label(ledger, answers):
    await pods_ran(ledger, "p", cluster="east")
    answers.activity = {("a", "p"): 1}
    await sampler(ledger, answers).read_due_hours(at(4))
    assert not answers.requests
    labels = {"prometheus_cluster_label": "site", "prometheus_selector": 'job="dcgm"'}
    await sampler(ledger, answers, **labels).read_due_hours(at(4))
    query = answers.requests[0][1]
    assert query.count('{job="dcgm",site="east"') == query.count("DCGM_FI")
    assert await used_and_idle(ledger) == (2, 0)


async def test_the_fullest_reading_wins_in_any_order_and_no_bill_changes(ledger):
    books = Books(ledger)
    card(books, "standard", rate())
    books.ran(at(0), at(6), "a", "p")
    await books.settle()
    async with ledger.database.writing() as driver:
        before = cut_of(await positions(driver))
    async with ledger.database.snapshot() as connection:
        [held] = await gpu_holdings(connection, "test", at(0), at(6))
    for hour, order in enumerate(itertools.permutations([(900, 1), (3600, 0.5), (1800, 0)])):
        for covered, value in order:
            sums = HourlySums(at(hour), at(hour + 1))
            sums.add([held], {("a", "p"): PodSamples(covered, value)}, sums.start, sums.end)
            books.put(*sums.observations(), at(7))
    assert await books.close("2026-03") == {"a": [("usage", "6.00")]}
    assert await used_and_idle(ledger) == (3, 3)
    async with at_cut(ledger.database, before) as connection:
        assert await hours(connection) == (0, 0)


async def test_sums_that_contradict_themselves_are_quarantined(ledger):
    story = Story()
    for name, used in ("short", []), ("over", [2]):
        account = AccountActivity(*ACCOUNT, GPU, ["j"], ["j"], [1], used)
        story.see(at(1), "", name, GpuActivityFact(at(0), at(1), [account]))
    await ledger.tell(story)
    causes = [cause for (cause,) in await ledger.query("SELECT cause FROM quarantine")]
    assert [cause.partition(": ")[2] for cause in causes] == [
        "its lists differ in length",
        "a job has used more than was sampled",
    ]


def test_a_pod_is_split_as_the_ledger_has_it():
    def held(queue, start, end):
        return GpuHolding(
            ACCOUNT._replace(queue=queue), "j", "Job/j", "p", start, end, {GPU: 4 * NANO}
        )

    sums = HourlySums(0, HOUR)
    # It changes queue and ends, and half of its four cards have no series.
    sums.add(
        [held("x", -50, 100), held("y", 100, 200)], {("a", "p"): PodSamples(400, 0.25)}, 0, 300
    )
    [seen] = sums.observations()
    assert [(e.queue, e.workloads, e.sampled, e.used) for e in seen.fact.accounts] == [
        (queue, ["Job/"], [200], [50]) for queue in "xy"
    ]


def test_a_flood_of_jobs_is_bounded_and_loses_no_time(monkeypatch):
    monkeypatch.setattr(hourly_sums, "MAX_NAMESPACE_JOBS", 2)
    holdings = [
        GpuHolding(ACCOUNT, name, name, name, 0, 10 * n, {GPU: NANO})
        for n, name in enumerate("abcde", 1)
    ]
    sums = HourlySums(0, HOUR)
    sums.add(holdings, {("a", name): PodSamples(HOUR, 1) for name in "abcde"}, 0, HOUR)
    [account] = sums.observations()[0].fact.accounts
    assert (account.jobs, account.used) == (["(other)", "d", "e"], [60, 40, 50])


def test_a_holding_that_was_shortened_later_leaves_no_negative_figure():
    parts = split({GPU: 50 * NANO, "cpu": NANO}, {GPU: Sampled(100, 20)})
    assert parts == ({GPU: 10 * NANO}, {GPU: 40 * NANO}, {GPU: 0})


async def test_a_job_hour_takes_few_bytes(ledger):
    story, rng, activity = Story(), random.Random(1), {}
    for number in range(1000):
        namespace, name = f"team-{number % 20}", f"train-resnet-{rng.getrandbits(24):06x}"
        story.ran(at(0), at(1), namespace, name, controller=name, workload=f"Job/{name}")
        activity[namespace, name] = rng.random()
    await ledger.tell(story)
    await record(ledger, "test", at(0), activity)
    [(events, size)] = await ledger.query(EVENTS.replace("(*)", "(*), sum(length(payload))"))
    [(stored,)] = await ledger.query(
        "SELECT (SELECT sum(pg_column_size(record)) FROM records WHERE kind = 'GpuActivity')"
        " + sum(pg_column_size(payload)) FROM events WHERE subject LIKE 'GpuActivity/%'"
    )
    print(f"a job-hour: {size / 1000} bytes on the log, {stored / 1000} in the database")
    assert events <= 16
    assert size < 50 * 1000


async def test_the_gauge_shows_the_last_recorded_hour(ledger):
    await pods_ran(ledger, "busy", "lazy", "unseen", through=2.5)
    async with ledger.database.snapshot() as connection:
        assert await activity_readings(connection, "UTC") == []
    settings = Settings(cluster_name="test", database_url=ledger.database.url)
    activity = {"busy": 1, "lazy": 0.25}
    await record_activity(settings, at(0) - DAY, at(2.5), lambda held: activity.get(held.pod))
    assert await used_and_idle(ledger) == (2.5, 1.5)
    async with ledger.database.snapshot() as connection:
        readings = await activity_readings(connection, "UTC")
    by_state = {labels["state"]: value for value, labels in readings}
    assert by_state == {"used": 1.25, "idle": 0.75, "unknown": 1}


async def test_the_token_goes_only_to_a_server_that_the_ca_vouches_for(tmp_path):
    files, token = loopback_certificate(tmp_path, "prometheus"), tmp_path / "token"
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(files.certificate, files.key)
    token.write_text("first\n")
    async with Answers().serving(tls) as server:
        async with PrometheusClient.open(server.url, token) as client:
            with pytest.raises(PrometheusError, match="CERTIFICATE_VERIFY_FAILED"):
                await client.query("up", 0)
        async with PrometheusClient.open(server.url, token, files.certificate) as client:
            await client.query("up", 0)
            token.write_text("second")
            await client.query("up", 0)
            token.write_text("two\nlines")
            with pytest.raises(PrometheusError, match="must hold one line"):
                await client.query("up", 0)
    assert [header for header, _ in server.requests] == ["Bearer first", "Bearer second"]


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        ({"status": 403, "text": "no"}, "answered 403: 'no'"),
        ({"text": "<html>Sign in"}, "not that of a query"),
        ({"text": " " * 2000}, "exceeds"),
    ],
)
async def test_a_bad_answer_names_its_cause(answers, monkeypatch, response, cause):
    monkeypatch.setattr(prometheus, "MAX_ANSWER_BYTES", 1000)
    answers.failure = lambda instant: web.Response(**response)
    async with PrometheusClient.open(answers.url) as client:
        with pytest.raises(PrometheusError, match=cause):
            await client.query("up", 0)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"prometheus_url": "prometheus:9090"}, "must look like"),
        ({"prometheus_url": "https://me:hunter@example.com"}, "no user"),
        ({"prometheus_url": "http://example.com", "prometheus_token_file": "t"}, "https://"),
        ({"prometheus_selector": '{job="dcgm"}'}, "without braces"),
    ],
)
def test_bad_settings_are_refused(settings, cause):
    with pytest.raises((QueueledgerError, ValueError), match=cause) as refusal:
        Settings(**settings)
    assert "hunter" not in str(refusal.value)
