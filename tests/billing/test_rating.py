"""Cards and rounding, without a ledger."""

import math
import random
from fractions import Fraction

import pytest

from queueledger.domain.instants import FOREVER
from queueledger.domain.pricing.money import minor_text, money_text, share_out
from queueledger.domain.pricing.rate_cards import Prices, PricingError, read_card
from tests.support.money import card_spec, rate


def dated(name, valid_from, removed=FOREVER, per_hour="1"):
    return read_card(name, card_spec(rate(per_hour=per_hour), valid_from=valid_from), 0, removed)


def names(cards, times):
    found = (Prices({"c": cards}).card_at("c", at) for at in times)
    return [card and card.name for card in found]


def test_a_deleted_card_ends_then_and_the_one_before_it_applies_again():
    cards = [dated("base", 10), dated("offer", 20, removed=30), dated("never", 50, removed=40)]
    assert names(cards, [9, 10, 20, 29, 30, 50]) == [None, "base", "offer", "offer", "base", "base"]


def test_a_card_with_the_same_start_replaces_a_deleted_one():
    assert names([dated("typo", 10, 30, "100"), dated("fixed", 10)], [10, 30]) == ["fixed"] * 2


def test_cards_that_begin_together_conflict_only_if_they_differ():
    assert names([dated("a", 10), dated("b", 10, per_hour="1.0")], [10]) == ["a"]
    rivals = [dated("old", 0), dated("a", 10), dated("b", 10, per_hour="2"), dated("new", 20)]
    assert names(rivals, [9, 20]) == ["old", "new"]
    with pytest.raises(PricingError, match="a and b both begin"):
        names(rivals, [10])


@pytest.mark.parametrize(
    ("rates", "cause"),
    [
        ([rate(), rate(per_hour="2")], "match the same usage"),
        ([rate(queue="q"), rate(per_hour="2", nodeClass="n")], "equally well"),
        ([rate("memory")], "needs a unit"),
        ([rate(unit="0")], "is zero"),
        ([rate(per_hour="1e3")], "perHour"),
        ([rate(team="a")], "unknown field `team`"),
    ],
)
def test_an_unsound_card_gives_an_error_and_not_an_older_price(rates, cause):
    cards = [dated("old", 0), read_card("bad", card_spec(*rates, valid_from=10))]
    assert names(cards, [9]) == ["old"]
    with pytest.raises(PricingError, match=cause):
        names(cards, [10])


def test_shares_add_up_to_the_rounded_total_and_each_is_within_a_unit():
    rng = random.Random(1)
    for _ in range(500):
        denominator = rng.choice([1, 2, 7, 3600])
        costs = [rng.randrange(3 * denominator) for _ in range(rng.randrange(30))]
        shares = share_out(costs, denominator)
        assert sum(shares) == math.floor(Fraction(sum(costs), denominator) + Fraction(1, 2))
        assert all(
            abs(s * denominator - c) < denominator for s, c in zip(shares, costs, strict=True)
        )


def test_money_has_its_currencys_decimals():
    half = Fraction("2.0005") + Fraction("0.5045")
    assert [money_text(half, code) for code in ("USD", "JPY", "KWD")] == ["2.51", "3", "2.505"]
    assert minor_text(-5, "USD") == "-0.05"


def test_the_catch_all_is_the_last_resort_and_counts_bytes_in_gib():
    rates = rate("cpu", "1"), rate("*", "2"), rate("*", "3", queue="spot")
    card = read_card("c", card_spec(*rates))
    asked = [("cpu", "spot"), ("x.io/y", "spot"), ("x.io/y", "q"), ("memory", "q")]
    found = [card.rate(resource, "allocated", queue, "") for resource, queue in asked]
    assert [f"{r.per_hour}/{r.unit}" for r in found] == ["1/1", "3/1", "2/1", "2/1Gi"]
    assert found[3].price * 2**30 == found[2].price
    assert card.rate("x.io/y", "reserved", "q", "") is None
    assert "takes no unit" in read_card("c", card_spec(rate("*", unit="2"))).problem
