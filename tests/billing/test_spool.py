"""The external sort, and rounding without a list of the costs, against their definitions."""

import random

from queueledger.billing import spool
from queueledger.billing.spool import Spool
from queueledger.domain.pricing.money import share_out


def test_a_spool_sorts_itself_through_a_file(monkeypatch):
    monkeypatch.setattr(spool, "RUN_ITEMS", 777)
    chance = random.Random(1)
    items = [(chance.randrange(50), chance.getrandbits(200), "é" * 100) for _ in range(20_000)]
    with Spool() as kept:
        kept.extend(items[:5])
        kept.extend(items[5:])
        assert list(kept.sorted(kept)) == sorted(items)
        assert list(kept) == items


def test_the_largest_remainders_go_up_and_among_equals_the_first():
    chance = random.Random(2)
    for _ in range(2000):
        denominator = chance.randint(1, 6)
        costs = [chance.randint(-20, 20) for _ in range(chance.randrange(12))]
        shares = [cost // denominator for cost in costs]
        short = (2 * sum(costs) + denominator) // (2 * denominator) - sum(shares)
        for index in sorted(range(len(costs)), key=lambda at: -(costs[at] % denominator))[:short]:
            shares[index] += 1
        assert share_out(costs, denominator) == shares
