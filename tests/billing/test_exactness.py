"""The rollups against a naive sum, for random windows, steps and zones."""

import random
from collections import Counter
from datetime import datetime
from fractions import Fraction
from itertools import pairwise

import pytest

from benchmarks.large_ledger import Shape, fill
from queueledger.billing import usage_report
from queueledger.billing.pricing import load_prices, priced
from queueledger.billing.spool import Spool
from queueledger.billing.usage_report import UsageReport
from queueledger.domain.accounting.holdings import Account, Holding, span_class
from queueledger.domain.accounting.records import Record
from queueledger.domain.errors import InputError
from queueledger.domain.instants import DAY, FOREVER, HOUR, zone_named
from queueledger.domain.periods import boundaries, month_of, month_window
from queueledger.domain.quantities import NANO
from queueledger.store import rollup_sums, usage_figures, usage_queries
from queueledger.store.holdings import HoldingChanges, save_holdings
from queueledger.store.usage_queries import UsageQuery
from tests.support.money import card, rate
from tests.support.objects import GPU
from tests.support.story import MARCH, Story

ZONES = [
    *("UTC", "America/New_York", "Europe/London", "America/Santiago", "America/St_Johns"),
    *("Asia/Kolkata", "Asia/Kathmandu", "Australia/Lord_Howe", "Pacific/Chatham"),
]
BEGIN, END = MARCH - 200 * DAY, MARCH + 400 * DAY
REPRICED = MARCH + 40 * DAY + 1234


def instant(rng):
    """Often on the edge of a bucket, or next to one."""
    at = rng.randrange(BEGIN, END)
    if rng.random() < 0.2:
        at = month_window(month_of(at, zone_named("UTC")), zone_named("UTC"))[0]
    return at - at % rng.choice([1, 900, HOUR, DAY]) + rng.choice([0, 0, -1, 1])


def random_cuts(rng):
    zone, start = zone_named(rng.choice(ZONES)), instant(rng)
    step, days = rng.choice([(None, 400), (None, 1), ("hour", 2), ("day", 40), ("month", 400)])
    if step in (None, "day") and rng.random() < 0.5:
        return boundaries(*month_window(month_of(start, zone), zone), step, zone)
    return boundaries(start, start + rng.randrange(1, days * DAY), step, zone)


async def test_rollups_and_costs_equal_a_naive_sum(ledger, monkeypatch):
    monkeypatch.setattr(rollup_sums, "BATCH_ROWS", 50)
    rng, story, pods = random.Random(4), Story(), []
    card(story, "old", rate(per_hour="0.7"))
    card(story, "new", rate(per_hour="1.1"), valid_from=REPRICED)
    for number in range(600):
        start, gpus = instant(rng), rng.randint(1, 8)
        # Tenants with one pod each make too many accounts to read one by one.
        tenant = f"t{number % 5}" if number % 2 else f"alone{number}"
        if rng.random() < 0.05:
            story.pod(start, tenant, f"pod-{number}", gpus, scheduled_at=start)
            end = FOREVER
        else:
            end = start + int(10 ** rng.uniform(0, 7.5))
            story.ran(start, end, tenant, f"pod-{number}", gpus)
        pods.append((tenant, f"pod-{number}", start, end, gpus))
    await ledger.tell(story)

    for _ in range(80):
        cuts, column = random_cuts(rng), rng.choice([0, 0, 0, 1])
        only = rng.choice([None, None, "t1"])
        seconds, costs = Counter(), Counter()
        for pod in (pod for pod in pods if only in (None, pod[0])):
            for period, (first, last) in enumerate(pairwise(cuts)):
                first, last = max(first, pod[2]), min(last, pod[3])
                if first < last:
                    old = max(min(last, REPRICED) - first, 0)
                    tenths = 7 * old + 11 * (last - first - old)
                    seconds[pod[column], period] += (last - first) * pod[4] * NANO
                    costs[pod[column], period] += Fraction(tenths * pod[4], 10 * HOUR)
        question = UsageQuery(cuts, [("tenant", "pod")[column]], {"tenant": [only]} if only else {})
        async with ledger.database.snapshot() as connection:
            found = await priced(connection, question, rng.choice([cuts[-1], END, instant(rng)]))
        assert {
            (key, period): (spend.usage[GPU], spend.cost)
            for (key,), spends in found.spends.items()
            for period, spend in enumerate(spends)
            if spend.usage
        } == {key: (seconds[key], costs[key]) for key in seconds}, cuts


@pytest.mark.parametrize("name", ZONES)
def test_steps_begin_when_the_local_clock_says(name):
    zone = zone_named(name)
    quarters = range(MARCH, MARCH + 280 * DAY, 900)
    local = [datetime.fromtimestamp(at, zone) for at in quarters]
    for step, period in ("day", "%F"), ("week", "%G-%V"), ("month", "%Y-%m"):
        names = pairwise(f"{moment:{period}}" for moment in local)
        changes = [at for at, (a, b) in zip(quarters[1:], names, strict=True) if a != b]
        assert boundaries(quarters.start, quarters.stop, step, zone)[1:-1] == changes
    on_the_hour = {at for at, moment in zip(quarters, local, strict=True) if not moment.minute}
    hours = boundaries(quarters.start, quarters.stop, "hour", zone)
    assert on_the_hour <= set(hours)
    assert all(0 < end - start <= HOUR for start, end in pairwise(hours))


async def test_too_large_an_answer_is_refused(ledger, monkeypatch):
    story = Story()
    for number in range(5):
        story.ran(MARCH, MARCH + DAY, f"t{number}", "pod")
    await ledger.tell(story)
    monkeypatch.setattr(usage_queries, "MAX_PODS", 4)
    monkeypatch.setattr(usage_figures, "MAX_FIGURES", 100)
    hours = range(MARCH, MARCH + DAY + 1, HOUR)
    with pytest.raises(InputError, match="more than 4 holdings"):
        await ledger.measure([MARCH, MARCH + DAY], ["pod"])
    for by in ["tenant"], ["tenant", "job"]:
        with pytest.raises(InputError, match="more than 100 figures"):
            await ledger.measure(hours, by)
    assert len(await ledger.measure(hours, ["pod"], tenant="t1")) == 1


async def test_ranking_a_few_of_many_gives_the_same_as_pricing_all(ledger, monkeypatch):
    await fill(ledger, Shape(holdings=600, months=2, tenants=3, queues=6, nodes=0, now=MARCH))
    monkeypatch.setattr(usage_report, "SMALL_ROWS", 10)
    window, count = [MARCH - 40 * DAY + 7, MARCH], 12
    async with ledger.database.snapshot() as connection:
        prices = await load_prices(connection)
        for name, measure in ("job", "cost"), ("pod", "cost"), ("workload", "cpu"):
            query = UsageQuery(window, ["namespace", name])
            with Spool() as some, Spool() as every:
                few, full = (UsageReport(each, query, round_rows=True) for each in (some, every))
                await few.load_largest(connection, MARCH, prices, measure, count)
                await full.load(connection, MARCH, prices)
                kept, ranked = list(few.ranked(measure)), list(full.ranked(measure))
            assert kept[:count] == ranked[:count]
            assert count <= len(kept) < few.row_count == len(ranked)
            assert (few.total, few.currency, few.rounding) == (full.total, "USD", None)


async def test_the_benchmarks_ledger_is_what_the_projector_would_write(ledger):
    await fill(ledger, Shape(holdings=400, tenants=3, queues=6, nodes=0, now=MARCH))
    holdings = (
        "SELECT start_at, end_at, account, span, holder, name, job, resources, labels, holdings.*"
        " FROM holdings JOIN resource_sets ON resource_sets.id = resource_set"
        " JOIN label_sets ON label_sets.id = label_set ORDER BY 5"
    )
    tables = holdings, "SELECT * FROM rollups ORDER BY 1, 2, 3, 4"
    made = [await ledger.query(query) for query in tables]
    accounts = {id: Account(*rest) for id, *rest in await ledger.query("SELECT * FROM accounts")}
    changes = HoldingChanges()
    for start, end, account, span, holder, name, job, resources, labels, *_ in made[0]:
        assert span == span_class(start, end)
        record = Record("test", holder, "Pod", "", name, start, None)
        held = Holding(accounts[account], start, end, job, resources, labels)
        changes.replace(record, [held])
    async with ledger.database.writing() as driver:
        await driver.execute("TRUNCATE holdings, rollups")
        await save_holdings(driver, changes)
    assert [await ledger.query(query) for query in tables] == made
