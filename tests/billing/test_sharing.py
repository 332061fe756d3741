"""Sharing a cluster's costs, on a real ledger."""

import pytest

from queueledger.audit.archive import Archive
from queueledger.audit.known_at import at_cut
from queueledger.audit.replay import replay
from queueledger.billing.close_computation import DEFAULT_TERMS, compute_closing, compute_draft
from queueledger.billing.close_review import review
from queueledger.domain.accounting.events import Heartbeat
from queueledger.domain.accounting.facts import GrantFact, ImportFact, NamespaceQueueFact, Share
from queueledger.domain.errors import InputError
from queueledger.domain.pricing.rate_cards import read_card
from queueledger.store import capacity_queries
from tests.audit.support import export, new_database
from tests.support.books import Books
from tests.support.money import card, card_spec, rate
from tests.support.objects import GPU
from tests.support.story import PARTITIONS, Story, at

APRIL = 31 * 24
FULL = {"idle": {}, "unavailable": {}}
SYSTEM = {"system": {"namespaces": ["kube-system"], "by": "evenly"}}


def rent(per_month="744", **method):
    return {"fixed": [{"name": "rent", "perMonth": per_month, **method}]}


@pytest.fixture
def books(ledger):
    """In March, 100 GPU-hours: 30 are a's, 10 are b's, 4 kube-system's and 8 unavailable."""
    books = Books(ledger)
    books.capacity_known(at(0))
    books.node(at(0), "node-1", 4)
    books.ran(at(0), at(10), "a", "pod", 3)
    books.ran(at(0), at(10), "b", "pod")
    books.ran(at(10), at(14), "kube-system", "pod")
    books.node(at(23), "node-1", 4, cordoned=True)
    books.node(at(25), "node-1", 4, cordoned=True, removed=True)
    return books


def summary(closing):
    return {
        each.tenant: [
            (line.share.cost if line.share else line.type, line.amount) for line in each.lines
        ]
        for each in closing.statements
    }


async def closed(books, month="2026-03"):
    await books.close(month)
    return (await books.stored())[month]


async def drafted(books, through=9000, **options):
    await books.settle(through)
    async with books.ledger.database.snapshot() as connection:
        draft = await compute_draft(connection, "2026-03", "UTC", DEFAULT_TERMS, **options)
        return draft.closing, await review(connection, draft)


async def test_by_default_idle_capacity_is_billed_to_nobody(books):
    card(books, "standard", rate())
    assert summary(await closed(books)) == {
        "a": [("usage", "30.00")],
        "b": [("usage", "10.00")],
        "kube-system": [("usage", "4.00")],
    }


async def test_each_cost_is_a_line_with_its_working(books):
    card(books, "full", rate(), sharing=FULL | SYSTEM | rent("100", resource=GPU))
    march = await closed(books)
    costs = "usage", "idle", "unavailable", "system", "fixed"
    assert summary(march) == {
        "a": list(zip(costs, ["30.00", "36.00", "6.00", "2.00", "75.00"], strict=True)),
        "b": list(zip(costs, ["10.00", "12.00", "2.00", "2.00", "25.00"], strict=True)),
    }
    assert march.total() == "200.00"
    assert [line.share for line in march.statements[1].lines[1:]] == [
        Share("idle", "48.00", "allocation", "10", "40", "USD"),
        Share("unavailable", "8.00", "allocation", "10", "40", "USD"),
        Share("system", "4.00", "evenly", "1", "2", "tenants"),
        Share("fixed", "100.00", "allocation", "10", "40", "GPU-hours", "rent"),
    ]


async def test_a_discount_is_recovered_only_with_full_sharing(books):
    rates = rate(), rate(per_hour="0.6", tenant="b")
    card(books, "idle", *rates, sharing=SYSTEM | {"idle": {}})
    closing, _ = await drafted(books)
    assert closing.total() == "88.00"
    card(books, "idle", *rates, sharing=SYSTEM | {"idle": {}}, time=at(9001), removed=True)
    card(books, "full", *rates, sharing=SYSTEM | FULL)
    march = await closed(books)
    assert march.total() == "100.00"
    assert ("true-up", "3.00") in summary(march)["a"]


async def test_a_card_that_starts_mid_month_shares_only_its_own_time(books):
    card(books, "standard", rate())
    card(books, "full", rate(), valid_from=at(12), sharing=FULL | SYSTEM | rent())
    books.ran(at(20), at(21), "b", "later")
    assert summary(await closed(books)) == {
        "a": [("usage", "30.00")],
        "b": [
            *(("usage", "10.00"), ("usage", "1.00"), ("idle", "41.00")),
            *(("unavailable", "8.00"), ("system", "2.00"), ("fixed", "732.00")),
        ],
        "kube-system": [("usage", "2.00")],
    }


async def test_a_fixed_amount_is_whole_across_cards_and_partial_in_a_running_month(books):
    books.pod(at(0), "a", "always", scheduled_at=at(0), node="elsewhere")
    for day in 0, 10, 20:
        sharing = rent("100", by="evenly")
        card(
            books,
            f"day-{day}",
            rate("*", "0"),
            valid_from=at(24 * day),
            sharing=sharing,
            currency="JPY",
        )
    assert (await drafted(books, through=APRIL / 2))[0].total() == "50"
    assert (await closed(books)).total() == "100"


async def test_without_weights_the_next_method_is_used_and_the_draft_says_so(books):
    card(books, "free", rate(per_hour="0"), sharing=rent("10", by="guarantee"))
    closing, found = await drafted(books)
    assert [own[-1] for own in summary(closing).values()] == [
        ("fixed", amount) for amount in ("3.34", "3.33", "3.33")
    ]
    assert found.warnings == [
        'In the cluster "test", under the RateCard "free", no tenant had any guarantee or '
        "allocation that has a price, so what it shares by guarantee is shared evenly"
    ]


async def test_a_guarantee_weighs_even_if_only_node_classes_have_rates(books):
    card(
        books, "classes", rate(nodeClass="H100"), rate("*", "0"), sharing=rent("10", by="guarantee")
    )
    for name, gpus in ("b", "1"), ("c", "4"):
        books.namespace(at(0), name)
        books.see(at(0), name, "own", NamespaceQueueFact(granted=GrantFact("root", {GPU: gpus})))
    march = await closed(books)
    assert (summary(march)["b"][-1], summary(march)["c"]) == (
        ("fixed", "2.00"),
        [("fixed", "8.00")],
    )
    assert march.statements[2].tenures == [("test", "Namespace-c-c")]


async def test_a_cost_with_nobody_to_share_among_waits_on_its_own_statement(books):
    card(books, "rent", rate(), valid_from=at(APRIL), sharing=rent("50"))
    card(books, "standard", rate())
    await books.close("2026-03")
    assert summary(await closed(books, "2026-04")) == {"(unshared)": [("fixed", "50.00")]}
    books.ran(at(APRIL + 1), at(APRIL + 2), "a", "late")
    assert summary(await closed(books, "2026-05")) == {
        "(unshared)": [("fixed", "50.00"), ("fixed", "-50.00")],
        "a": [("correction", "1.00"), ("fixed", "50.00")],
    }


async def test_each_cluster_shares_its_own_cost_until_it_is_retired(books):
    card(books, "standard", rate())
    edge = Story("edge")
    card(edge, "rent", rate(), sharing=rent())
    edge.ran(at(0), at(1), "b", "pod")
    for partition in range(PARTITIONS):
        edge.put(Heartbeat(at(100), retired=True), at(100), partition=partition)
    await books.ledger.tell(edge)
    march = summary(await closed(books))
    assert (march["a"], march["b"][2:]) == ([("usage", "30.00")], [("fixed", "100.00")])
    assert summary(await closed(books, "2026-04")) == {}


async def test_time_before_capacity_was_known_is_billed_as_ever(ledger):
    books = Books(ledger)
    card(books, "full", rate(), rate("x.io/unoffered", "1"), sharing=FULL)
    books.see(at(0), "a", "old", ImportFact("default", at(0), at(5), {GPU: "1"}))
    books.capacity_known(at(APRIL - 10))
    books.node(at(APRIL - 10), "node-1", 1)
    books.ran(at(APRIL - 2), at(APRIL), "a", "odd", requests={"x.io/unoffered": "1"})
    closing, found = await drafted(books)
    assert closing.total() == "17.00"
    assert any("is unknown before 2026-03-31T14:00:00Z" in each for each in found.warnings)


async def test_capacity_needs_a_rate_only_for_resources_that_the_card_names(ledger):
    books = Books(ledger)
    card(books, "classes", rate(nodeClass="H100"), sharing=FULL)
    books.capacity_known(at(0))
    books.node(
        at(0), "big", 1, node_class="H100", allocatable={GPU: "1", "ephemeral-storage": "1000000"}
    )
    assert (await drafted(books, through=APRIL))[0].total() == "744.00"
    books.node(at(1), "new", 1, node_class="B200")
    cause = 'capacity in 2026-03 is unpriced: nvidia.com/gpu on the node class "B200"'
    with pytest.raises(InputError, match=cause):
        await books.close("2026-03")


async def test_invented_resources_hold_up_no_close_and_change_no_share(books, monkeypatch):
    monkeypatch.setattr(capacity_queries, "MAX_CAPACITY_FIGURES", 10)
    card(books, "full", rate(), rate("*", "0"), sharing=FULL | SYSTEM)
    invented = {f"x.io/made-up-{number}": "1" for number in range(32)}
    books.ran(at(0), at(10), "b", "odd", requests=invented)
    march = await closed(books)
    assert (march.total(), summary(march)["a"][1]) == ("100.00", ("idle", "36.00"))


async def test_a_tenants_draft_is_its_part_of_the_whole(books):
    card(books, "full", rate(per_hour="0.333"), sharing=FULL | SYSTEM | rent())
    (whole, _), (own, _) = await drafted(books), await drafted(books, tenants=["b"])
    assert own.statements == whole.statements[1:]


async def test_late_usage_or_capacity_corrects_every_share_and_all_replays(
    books, postgres, tmp_path
):
    card(books, "idle", rate(), sharing=SYSTEM | {"idle": {}})
    await books.close("2026-03")
    books.see(
        at(APRIL), "a", "lost", ImportFact("default", at(15), at(20), {GPU: "2"}, author="ada")
    )
    april = await closed(books, "2026-04")
    assert summary(april) == {
        "a": [("correction", "10.00"), ("idle", "-5.60")],
        "b": [("idle", "-4.40")],
    }
    [line] = april.statements[1].lines
    assert line.share == Share("idle", "38.00", "allocation", "10", "50", "USD")
    assert (line.type, line.month, line.reason) == (
        "correction",
        "2026-03",
        "it was 48.00 x 10 / 40 USD, by allocation; recomputed as 7.60, of which 12.00 was billed",
    )
    assert await books.close("2026-05") == {}

    books.node(at(40), "late", 1)
    books.node(at(45), "late", 1, removed=True)
    assert summary(await closed(books, "2026-06")) == {
        "a": [("idle", "4.00")],
        "b": [("idle", "1.00")],
    }

    card(books, "plain", rate(), valid_from=1, time=at(9001))
    july = await closed(books, "2026-07")
    assert summary(july) == {
        "a": [("idle", "-34.40"), ("system", "-2.00")],
        "b": [("idle", "-8.60"), ("system", "-2.00")],
        "kube-system": [("correction", "4.00")],
    }
    assert july.statements[2].lines[0].reason.startswith('the RateCard "plain" changed')

    for close, statements in (await books.stored()).values():
        cut = {point.partition: point.sequence for point in close.cut}
        async with at_cut(books.ledger.database, cut) as connection:
            assert (await compute_closing(connection, close.month, "UTC")).statements == statements
    path = await export(books.ledger.database, tmp_path / "archive.jsonl.gz")
    async with new_database(postgres) as empty:
        with Archive.open(path) as archive:
            replayed = await replay(archive, empty, workers=1)
    assert (len(replayed.proofs), replayed.problems) == (5, [])


async def test_a_misspelt_system_namespace_is_reported(books):
    card(books, "typo", rate(), sharing={"system": {"namespaces": ["kube-sytem"]}})
    [warning] = (await drafted(books))[1].warnings
    assert warning.endswith('the namespace "kube-sytem" is unknown; did you mean "kube-system"?')


@pytest.mark.parametrize(
    ("sharing", "cause"),
    [
        ({"idle": {"by": "usage"}}, 'sharing.idle has by: "usage", which must be allocation, '),
        (rent(by="evenly", resource=GPU), '"rent" is shared evenly, so it takes no resource'),
        ({"system": {"namespaces": ["kube-*"]}}, "without patterns"),
        (rent(1200), 'must be an amount in quotes, such as "1200"'),
        (rent("0.005"), "0.005 has more decimals than USD has"),
        ({"fixed": rent()["fixed"] * 2}, 'two fixed amounts are named "rent"'),
        ({"idel": {}}, "unknown field `idel`"),
    ],
)
def test_unsound_sharing_is_explained(sharing, cause):
    assert cause in read_card("bad", card_spec(rate(), sharing=sharing)).problem
