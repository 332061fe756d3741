"""Rates that name a tenant, or a queue with its subtree."""

from fractions import Fraction

import pytest

from queueledger.audit.archive import Archive
from queueledger.audit.replay import replay
from queueledger.billing.close_computation import Terms
from queueledger.billing.intervals import interval_charges
from queueledger.billing.pricing import Rater, load_prices, priced
from queueledger.domain.accounting.facts import (
    GrantFact,
    NamespaceFact,
    NamespaceQueueFact,
    QueueFact,
)
from queueledger.domain.pricing.queue_paths import MAX_EXACT_MOVES, QueuePaths
from queueledger.domain.pricing.rate_cards import read_card
from queueledger.store import interval_queries
from queueledger.store.usage_queries import UsageQuery
from tests.audit.support import export, new_database
from tests.support.books import Books
from tests.support.money import card, card_spec, rate
from tests.support.objects import GPU
from tests.support.story import at

APRIL = 31 * 24


@pytest.mark.parametrize(
    ("tenant", "path", "node_class", "price"),
    [
        ("other", ["default"], "", "1"),
        ("other", ["research"], "", "3"),
        ("other", ["ns/team", "research"], "", "2"),
        ("other", ["ns/team", "nlp", "research"], "", "4"),
        ("other", ["ns/team", "nlp", "research"], "H100", "5"),
        ("other", ["ns/team", "spot"], "", "1"),
    ],
)
def test_the_rate_that_names_most_and_then_the_nearest_applies(tenant, path, node_class, price):
    spec = card_spec(
        rate(),
        rate(per_hour="2", queue="research", subtree=True),
        rate(per_hour="3", queue="research"),
        rate(per_hour="4", queue="nlp", subtree=True),
        rate(per_hour="5", queue="research", subtree=True, nodeClass="H100"),
        rate(per_hour="6", queue="spot"),
    )
    found = read_card("c", spec).rate(
        GPU, "allocated", path[0], node_class, tenant=tenant, path=path
    )
    assert found.per_hour == price


@pytest.mark.parametrize(
    ("rates", "cause"),
    [
        ([rate(tenant="acme"), rate(GPU, "2", nodeClass="H100")], "of the tenant acme on the node"),
        ([rate(tenant="acme"), rate(GPU, "2", queue="q", subtree=True)], "with subtree: true"),
        ([rate(tenant="a", queue="q"), rate(GPU, "2", nodeClass="H100")], "all three"),
        ([rate(subtree=True)], "needs a queue"),
        ([rate(per_hour="1,6")], "'1,6', but must be a price in quotes, such as \"1.60\""),
        ([rate(per_hour=1.6)], "1.6, but must be a price in quotes"),
    ],
)
def test_a_card_that_gives_no_single_price_says_why(rates, cause):
    assert cause in read_card("c", card_spec(*rates)).problem


def test_a_rate_that_names_both_settles_an_overlap():
    both = rate(GPU, "3", tenant="acme", nodeClass="H100")
    spec = card_spec(rate(tenant="acme"), rate(GPU, "2", nodeClass="H100"), both)
    rates = [
        read_card("c", spec).rate(GPU, "allocated", "q", node_class, tenant=tenant).per_hour
        for tenant, node_class in [("acme", ""), ("other", "H100"), ("acme", "H100")]
    ]
    assert rates == ["1", "2", "3"]


def test_a_namespace_that_keeps_moving_its_queues_splits_few_periods():
    flapping = [(at(0) + 60 * n, "ab"[n % 2]) for n in range(1000)]
    paths = QueuePaths({"ns/q": flapping, "other/q": flapping[:3]}, {"a"})
    assert paths.moves("ns/q", 0, at(APRIL))[MAX_EXACT_MOVES - 1 :] == [
        at(0) + 60 * MAX_EXACT_MOVES,
        at(24),
    ]
    assert (paths.path("ns/q", at(24)), len(paths.moves("other/q", 0, at(APRIL)))) == ((), 2)


async def test_usage_follows_a_queue_as_it_moves_and_no_closed_month_does(
    ledger, postgres, tmp_path
):
    books = Books(ledger)
    rates = rate(GPU, "10"), rate(GPU, "1", queue="research", subtree=True)
    card(books, "standard", *rates, rate("cpu", "2"), rate("cpu", "0.5", tenant="b"))

    def move(hours, parent):
        books.see(at(hours), "a", "team", NamespaceQueueFact(granted=GrantFact(parent)))

    books.see(at(0), "", "nlp", QueueFact("research"))
    move(0, "nlp")
    books.see(at(0), "a", "dev", NamespaceQueueFact(granted=GrantFact("a/team")))
    # Asking for a parent is not being granted it.
    books.see(at(0), "b", "dev", NamespaceQueueFact("research"))
    for name in "ab":
        books.group(at(0), name, "job", f"{name}/dev")
        books.ran(at(0), at(10), name, "pod", group="job", requests={GPU: "1", "cpu": "1"})
    move(4.5, "default")
    assert await books.close("2026-03") == {
        "a": [("usage", "20.00"), ("usage", "4.50"), ("usage", "55.00")],
        "b": [("usage", "5.00"), ("usage", "100.00")],
    }
    query = UsageQuery([at(0), at(APRIL)], filters={"basis": ["allocated"]})
    async with ledger.database.snapshot() as connection:
        [[spend]] = (await priced(connection, query, at(APRIL))).spends.values()
        rater = Rater(await load_prices(connection))
        held = [each async for batch in interval_queries.held(connection, query) for each in batch]
    itemized = sum(
        each.amount * each.rate.price for each in interval_charges(held, "allocated", rater)
    )
    assert spend.cost == itemized == Fraction("184.5")
    move(APRIL + 1, "research")
    assert await books.close("2026-04") == {}

    books.see(at(APRIL), "b", "b", NamespaceFact("b", {"unit": "B-7"}))
    card(books, "cheaper", rate(GPU, "9"), rates[1], rate("cpu", "2"), valid_from=at(8))
    amounts = await books.close("2026-05", terms=Terms("Example Corp", "unit"))
    assert amounts == {"a": [("correction", "-2.00")], "b": [("correction", "1.00")]}
    path = await export(ledger.database, tmp_path / "ledger.jsonl.gz")
    async with new_database(postgres) as scratch:
        with Archive.open(path) as archive:
            replayed = await replay(archive, scratch, workers=1)
    assert (replayed.problems, len(replayed.proofs)) == ([], 3)
