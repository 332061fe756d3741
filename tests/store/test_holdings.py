import asyncio
import random
from collections import Counter
from itertools import pairwise, permutations

import pytest

from benchmarks.large_ledger import Shape, fill
from queueledger.billing.pricing import load_prices
from queueledger.billing.spool import Spool
from queueledger.billing.usage_report import UsageReport
from queueledger.domain.accounting.holdings import Account, Holding, Origin
from queueledger.domain.accounting.records import Record
from queueledger.domain.instants import DAY, FOREVER, HOUR
from queueledger.domain.quantities import NANO
from queueledger.store import result_size, rollup_sums, usage_figures
from queueledger.store.holdings import HoldingChanges, save_holdings
from queueledger.store.usage_figures import figures
from queueledger.store.usage_queries import UsageQuery
from tests.support.objects import GPU
from tests.support.story import MARCH

HELD = """
SELECT holder, end_at, resources, labels FROM holdings
LEFT JOIN resource_sets ON resource_sets.id = resource_set
LEFT JOIN label_sets ON label_sets.id = label_set ORDER BY holder
"""
ROWS_READ = """
SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = 'holdings'
"""


def pod(name):
    return Record("test", name, "Pod", "ns", name, MARCH, None)


def holding(
    end=FOREVER, resources=None, labels=None, *, start=MARCH, tenant="a", queue="q", job="j"
):
    account = Account("test", tenant, tenant, tenant, queue, "", "allocated", Origin.OBSERVED)
    return Holding(account, start, end, job, resources or {"cpu": NANO}, labels or {})


async def save(driver, *pairs):
    changes = HoldingChanges()
    for record, holdings in pairs:
        changes.replace(record, holdings)
    await save_holdings(driver, changes)


async def write(ledger, *pairs):
    async with ledger.database.writing() as driver:
        await save(driver, *pairs)


async def test_sets_of_any_size_are_stored_once(ledger):
    rng = random.Random(1)
    large = {f"example.com/{rng.getrandbits(128):x}": number + 1 for number in range(500)}
    first, second = pod("first"), pod("second")
    await write(ledger, (first, [holding(resources=large)]))
    shuffled = dict(reversed(large.items()))
    await write(ledger, (second, [holding(resources=shuffled)]))
    await write(ledger, (first, [holding(MARCH + 9, large, {":end": "evicted"})]))
    assert await ledger.query(HELD) == [
        ("first", MARCH + 9, large, {":end": "evicted"}),
        ("second", FOREVER, large, {}),
    ]
    assert await ledger.query("SELECT count(*) FROM resource_sets") == [(1,)]
    assert await ledger.query("SELECT holder FROM holdings WHERE evicted") == [("first",)]


async def test_a_writer_does_not_wait_for_another_that_adds_the_same_set(ledger):
    async with ledger.database.writing() as slow:
        await save(slow, (pod("a"), [holding(tenant="a")]))
        await asyncio.wait_for(write(ledger, (pod("b"), [holding(tenant="b")])), 20)
    assert [row[2] for row in await ledger.query(HELD)] == [{"cpu": NANO}] * 2


@pytest.mark.parametrize("cuts", [(1000, 9000), (1000, 2000, 7200, 9000)])
async def test_any_order_of_dimensions_gives_the_sorted_sums(ledger, monkeypatch, cuts):
    monkeypatch.setattr(result_size, "BATCH_ROWS", 70)
    rng, cuts, held = random.Random(2), [MARCH + at for at in cuts], []
    for _ in range(200):
        names = {name: rng.choice("aBé") for name in ("tenant", "queue", "job", "label:team")}
        start = MARCH + 200 * rng.randrange(50)
        end = rng.choice([FOREVER, start + 200 * rng.randrange(1, 20)])
        resources = {name: rng.choice([1, 2**70]) for name in rng.sample(["a", "B", "c"], 2)}
        labels = {"team": names["label:team"]}
        place = {name: names[name] for name in ("tenant", "queue", "job")}
        held.append((names, holding(end, resources, labels, start=start, **place)))
    await write(ledger, *((pod(f"pod-{at}"), [each]) for at, (_, each) in enumerate(held)))
    for by in list(permutations(held[0][0]))[::3]:
        sums = Counter()
        for names, each in held:
            for period, (start, end) in enumerate(pairwise(cuts)):
                seconds = max(min(end, each.end) - max(start, each.start), 0)
                for resource, amount in each.resources.items():
                    sums[tuple(map(names.get, by)), resource, period] += amount * seconds
        async with ledger.database.snapshot() as connection:
            batches = figures(connection, UsageQuery(cuts, by), cuts[-1])
            found = [figure async for batch in batches for figure in batch]
        assert found == sorted((*key, amount) for key, amount in sums.items() if amount)


async def sums_of(connection, query):
    return [each async for batch in figures(connection, query, MARCH + DAY) for each in batch]


@pytest.mark.parametrize("named", [None, {GPU, "memory"}, {"cpu"}])
@pytest.mark.parametrize("cuts", [(1000, 90_000), (HOUR, 3 * HOUR), (1000, 2000, 7200, 90_000)])
async def test_resources_that_share_a_row_are_summed_apart(ledger, monkeypatch, cuts, named):
    monkeypatch.setattr(rollup_sums, "BATCH_ROWS", 13)
    rng, cuts, held = random.Random(3), [MARCH + at for at in cuts], []
    for _ in range(200):
        names = rng.sample(["cpu", "memory", GPU, "amd.com/gpu", "z.io/z"], rng.randint(1, 4))
        start = MARCH + 200 * rng.randrange(500)
        end = rng.choice([FOREVER, start + 200 * rng.randrange(1, 200)])
        resources = {name: rng.choice([1, 2**70]) for name in names}
        held.append(holding(end, resources, start=start, tenant=rng.choice("abcdefgh")))
    pods = [pod(f"pod-{at}") for at in range(len(held))]
    await write(ledger, *((record, [each]) for record, each in zip(pods, held, strict=True)))
    await write(ledger, *((record, []) for record in pods[150:]))
    sums = Counter()
    for each in held[:150]:
        for period, (start, end) in enumerate(pairwise(cuts)):
            seconds = max(min(end, each.end) - max(start, each.start), 0)
            for resource, amount in each.resources.items():
                name = resource if named is None or resource in named else "(other)"
                sums[(each.account.tenant,), name, period] += amount * seconds
    async with ledger.database.snapshot() as connection:
        found = await sums_of(connection, UsageQuery(cuts, ["tenant"], named_resources=named))
    assert found == sorted((*key, amount) for key, amount in sums.items() if amount)
    rows = await ledger.query("SELECT DISTINCT resource FROM rollups ORDER BY 1")
    assert rows == [("amd.com/gpu",), (GPU,), ("z.io/z",)]


async def test_each_snapshot_is_grouped_by_the_accounts_that_it_has(ledger):
    async def tenants(connection):
        found = await sums_of(connection, UsageQuery([MARCH, MARCH + HOUR], ["tenant"]))
        return "".join(names[0] for names, *_ in found)

    async def now():
        async with ledger.database.snapshot() as connection:
            return await tenants(connection)

    await write(ledger, (pod("first"), [holding(tenant="b")]))
    async with ledger.database.snapshot() as earlier:
        assert await tenants(earlier) == "b"
        await write(ledger, (pod("second"), [holding(tenant="a")]))
        assert (await now(), await tenants(earlier), await now()) == ("ab", "b", "ab")
    await ledger.query("UPDATE accounts SET tenant = 'c' WHERE tenant = 'a'")
    assert await now() == "bc"
    # As many accounts again, with the same ids and in the same places.
    for names in ("xy", "zy"):
        await ledger.query("TRUNCATE accounts, holdings, rollups RESTART IDENTITY")
        await write(ledger, *((pod(name), [holding(tenant=name)]) for name in names))
        assert await now() == "".join(sorted(names))


async def test_the_size_of_batches_moves_no_cent(ledger, monkeypatch):
    await fill(ledger, Shape(holdings=400, months=2, tenants=3, queues=6, nodes=0, now=MARCH))
    query, answers = UsageQuery([MARCH - 40 * DAY, MARCH - HOUR], ["label:project"]), []
    for size in (1, 2000):
        monkeypatch.setattr(usage_figures, "BATCH_ROWS", size)
        async with ledger.database.snapshot() as connection:
            with Spool() as parts:
                report = UsageReport(parts, query)
                await report.load(connection, MARCH, await load_prices(connection))
                answers.append(list(report.rows()))
    assert len(answers[0]) > 20
    assert answers[0] == answers[1]


@pytest.mark.parametrize("filters", [{}, {"tenant": ["team-000", "team-001"]}])
async def test_a_month_by_label_reads_no_other_months_holdings(ledger, filters):
    shape = Shape(holdings=72_000, months=36, tenants=3, queues=6, nodes=0, now=MARCH)
    await fill(ledger, shape)
    start = MARCH - 400 * DAY
    query = UsageQuery([start, start + 30 * DAY], ["label:project"], filters)
    async with ledger.database.snapshot() as connection:
        before = (await connection.exec_driver_sql(ROWS_READ)).scalar()
        found = [each async for batch in figures(connection, query, MARCH) for each in batch]
        read = (await connection.exec_driver_sql(ROWS_READ)).scalar() - before
    assert len({names for names, *_ in found}) == 40
    assert 0 < read < 3 * shape.holdings / shape.months
