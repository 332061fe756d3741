"""Which buckets a query reads."""

import random
from collections import Counter

from queueledger.domain.accounting.rollups import Range, Tier, cover
from queueledger.domain.instants import DAY, HOUR
from tests.support.story import MARCH, at


def test_each_day_of_a_month_reads_only_its_own_bucket():
    days = [MARCH + number * DAY for number in range(32)]
    assert [each for each in cover(days, at(9000)) if each.slot] == [
        Range(slot, Tier.DAY, days[slot - 1], days[slot], 1) for slot in range(1, 32)
    ]


def test_the_running_month_reads_its_monthly_bucket():
    now = MARCH + 10 * DAY
    read = [each for each in cover([MARCH, now], now) if each.slot and each.start < now]
    assert [each.tier for each in read] == [Tier.MONTH]


def test_a_slots_ranges_add_up_to_its_period():
    draw = random.Random(0)
    for _ in range(500):
        reach, grain = draw.choice([HOUR, DAY, 40 * DAY, 800 * DAY]), draw.choice([1, 900, HOUR])
        start = MARCH + draw.randrange(400) * DAY
        cuts = sorted({start + draw.randrange(reach) // grain * grain for _ in range(6)})
        edges = Counter()
        for each in cover(cuts, start + draw.randrange(2 * reach)):
            edges[each.slot, each.start] += each.weight
            edges[each.slot, each.end] -= each.weight
        assert +edges == dict.fromkeys(enumerate([0, *cuts[:-1]]), 1)
        assert -edges == dict.fromkeys(enumerate(cuts), 1)
