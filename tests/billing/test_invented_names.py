"""A ledger that an earlier version filled with invented names, and tenants that are too large."""

from dataclasses import replace
from fractions import Fraction

import pytest

from queueledger.billing.close_computation import compute_closing
from queueledger.billing.close_publisher import messages
from queueledger.billing.pricing import load_prices, priced
from queueledger.domain.accounting.facts import ImportFact, ResourceOfferFact
from queueledger.domain.accounting.holdings import TenantScope
from queueledger.domain.errors import InputError
from queueledger.domain.quantities import NANO
from queueledger.reconciler.status.ledger_reader import month_to_date
from queueledger.store.interval_queries import held, held_by_job
from queueledger.store.usage_queries import UsageQuery
from tests.audit.support import export
from tests.audit.test_archive import replayed
from tests.billing.test_closing import Books
from tests.support.invented_names import invented
from tests.support.money import card, rate
from tests.support.objects import GPU
from tests.support.story import at

OTHER, HUGE = "(other)", "hugepages-(other)"
FPGA, LICENCE = "example.com/fpga", "example.com/licence"


@pytest.fixture
def books(ledger):
    """The tenant `a` used 100.00 of GPUs. Version 0.1 recorded all of the tenant `b`'s names."""
    books = Books(ledger)
    books.rules = 1
    books.ran(at(1), at(11), "a", "pod")
    real = {GPU: "1", FPGA: "1", LICENCE: "1", "hugepages-3": "1Gi", "hugepages-5": "1Gi"}
    books.ran(at(1), at(2), "b", "padded", requests=invented("x", 1000) | real)
    books.see(at(800), "", FPGA, ResourceOfferFact())
    return books


def rates(books, *more):
    card(books, "standard", rate(per_hour="10"), rate(LICENCE, "5"), *more)


async def test_queries_sum_the_invented_names_at_the_same_cost(books, ledger):
    rates(books, rate("*", "0.01"))
    books.ran(at(1), at(2), "a", "odd", requests={"example.com/rare": "1"})
    await books.settle()
    hourly = {GPU: 1, FPGA: 1, LICENCE: 1, OTHER: 1000, HUGE: 2**31}
    amounts = {name: amount * NANO for name, amount in hourly.items()}
    for by, key in ("tenant", "b"), ("pod", "padded"):
        for start, seconds in (at(0), 3600), (at(1.5), 1800):
            usage = await ledger.measure([start, at(20)], [by])
            assert usage[key,] == {name: [amount * seconds] for name, amount in amounts.items()}
    assert "example.com/rare" in (await ledger.measure([at(0), at(20)]))[()]
    query = UsageQuery([at(0), at(20)], ["tenant"], {"tenant": ["b"]})
    async with ledger.database.snapshot() as connection:
        assert [each.resources async for part in held(connection, query) for each in part] == [
            amounts
        ]
        assert [row[5] async for part in held_by_job(connection, query) for row in part] == [
            amounts
        ]
        prices = await load_prices(connection)
        costs = [
            (await priced(connection, each, at(20), prices)).spends["b",][0].cost
            for each in (query, replace(query, overfull=[]))
        ]
    assert costs == [Fraction("25.03")] * 2


async def test_a_close_sums_them_and_can_be_proved(books, ledger, postgres, tmp_path):
    rates(books, rate("*", "0.01"))
    await books.settle()
    # As version 0.1 closed it: a line for each name.
    async with ledger.database.snapshot() as connection:
        march = await compute_closing(connection, "2026-03", "UTC", overfull=[])
    march.close.id = "earlier"
    await ledger.log.append(list(messages(march)))
    books.ran(at(750), at(751), "b", "again", requests=invented("y", 1000))
    assert await books.close("2026-04") == {"b": [("usage", "10.00")]}
    assert len((await books.amounts("2026-03"))["b"]) == 1005
    _, proofs, problems, *_ = await replayed(
        postgres, await export(ledger.database, tmp_path / "a")
    )
    assert (len(proofs), problems) == (2, [])


async def test_unpriced_invented_names_do_not_hold_up_a_close_but_real_ones_do(books):
    rates(books)
    with pytest.raises(
        InputError, match=r'unpriced: 1\.00 example\.com/fpga-hours[^,]*, used by "b"'
    ):
        await books.close("2026-03")
    card(books, "more", rate(per_hour="10"), rate(LICENCE, "5"), rate(FPGA, "1"), valid_from=1)
    await books.close("2026-03")
    _, theirs = (await books.stored())["2026-03"].statements
    waived = [(line.resource, line.amount) for line in theirs.lines if line.card == "(none)"]
    assert waived == [(OTHER, "0.00"), (HUGE, "0.00")]

    # The Nodes' offers are on record in April, so even one name is known to be invented.
    books.ran(at(810), at(811), "c", "odd", requests={"x.io/one": "1", GPU: "1"})
    assert await books.close("2026-04") == {"c": [("usage", "10.00"), ("usage", "0.00")]}
    row = ImportFact("default", at(1500), at(1501), {"x.io/imported": "1"})
    books.see(at(1502), "c", "row", row)
    with pytest.raises(InputError, match=r"unpriced: 1\.00 x\.io/imported-hours"):
        await books.close("2026-05")


async def test_a_tenant_with_too_many_queues_is_billed_for_them_together(books, monkeypatch):
    monkeypatch.setattr("queueledger.store.usage_figures.MAX_FIGURES", 20)
    rates(books, rate("*", "0"), rate(per_hour="1", queue="q0"))
    for number in range(30):
        books.group(at(0), "c", f"g{number}", f"q{number}")
        books.ran(at(1), at(2), "c", f"p{number}", group=f"g{number}")
    amounts = await books.close("2026-03")
    assert amounts["a"] == [("usage", "100.00")]
    assert sorted(amounts["c"]) == [("usage", "1.00"), ("usage", "290.00")]


async def test_a_namespace_that_cannot_be_read_in_time_fails_alone(books, ledger, monkeypatch):
    rates(books)
    await books.settle()
    scopes = {name: TenantScope("test", "", name) for name in "ab"}
    months = await month_to_date(ledger.database, scopes, at(20), "UTC")
    assert [months[name].by_queue["(none)"].cost for name in "ab"] == [100, 15]
    assert len(months["b"].by_queue["(none)"].usage) == 5

    monkeypatch.setattr("queueledger.reconciler.status.ledger_reader._LARGE_SECONDS", 0)
    failed = await month_to_date(ledger.database, scopes, at(20), "UTC")
    assert failed["a"] == months["a"]
    assert (failed["b"].by_queue, "too many" in failed["b"].problem) == ({}, True)
