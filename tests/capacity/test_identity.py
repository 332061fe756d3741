"""Capacity in any window, against a model that goes Node by Node and second by second."""

import random
from collections import Counter
from itertools import pairwise

import pytest

from queueledger.domain.instants import DAY
from queueledger.store.capacity_queries import CapacityFigure, capacity_figures
from tests.support.capacity import APRIL, RandomCluster
from tests.support.story import Story

FIGURES = CapacityFigure._fields[4:]


async def measure(ledger, story, boundaries):
    """For each period, in the shape of `RandomCluster.expected`."""
    async with ledger.database.snapshot() as connection:
        found = await capacity_figures(connection, boundaries, boundaries[-1], [story.cluster])
    periods = [{} for _ in boundaries[1:]]
    for each in found:
        assert each.capacity + each.overcommitted == each.allocated + each.idle + each.unavailable
        for name in FIGURES:
            if amount := getattr(each, name):
                periods[each.period][each.node_class, each.resource, name] = amount
    return periods


async def check(ledger, seed):
    story, chance = Story(f"cluster-{seed}"), random.Random(seed)
    cluster = RandomCluster(seed, story)
    messages = story.take()
    if seed % 2:  # Only the order within a kind is guaranteed.
        kind = chance.choice([b'"kind":"Pod"', b'"kind":"Node', b'"kind":"CapacityStart"'])
        messages.sort(key=lambda each: kind in each.payload)
    cuts = [0, *sorted(chance.sample(range(1, len(messages)), 4)), len(messages)]
    for first, last in pairwise(cuts):
        await ledger.log.append(messages[first:last])

    boundaries = sorted(chance.sample(range(cluster.start - 300, cluster.end + 300), 12))
    expected = [cluster.expected(*window) for window in pairwise(boundaries)]
    assert await measure(ledger, story, boundaries) == expected, f"seed {seed}"

    days = list(range(APRIL, APRIL + 31 * DAY, DAY))
    summed = Counter()
    for day in await measure(ledger, story, days):
        summed.update(day)
    [month] = await measure(ledger, story, [days[0], days[-1]])
    assert month == {key: amount for key, amount in summed.items() if amount}, f"seed {seed}"
    assert month == cluster.expected(days[0], days[-1]), f"seed {seed}"
    return {name for period in expected for _, _, name in period}


@pytest.mark.parametrize(
    "seeds", [range(6), pytest.param(range(6, 150), marks=pytest.mark.slow)], ids=["few", "many"]
)
async def test_every_window_matches_the_model_and_a_month_is_the_sum_of_its_days(ledger, seeds):
    seen = set()
    for seed in seeds:
        seen |= await check(ledger, seed)
    assert seen == set(FIGURES)
