"""The ledger as known at a time is exactly the ledger that there was then."""

import time
from itertools import pairwise

import pytest

from queueledger.audit import known_at as past
from queueledger.audit.known_at import known_at
from queueledger.domain.accounting.object_lifecycle import MAX_LEVELS
from queueledger.domain.accounting.supply import MAX_SUPPLY_CHANGES
from queueledger.domain.errors import FatalError, InputError
from queueledger.store.database import driver_of
from queueledger.store.digest import table_digests
from queueledger.store.events import positions
from queueledger.store.usage_queries import UsageQuery
from tests.audit.support import execute, record, unruly
from tests.support.capacity import RandomCluster
from tests.support.story import Story, at, measure

QUESTIONS = [UsageQuery([at(0.5), at(30.1), at(999)], by) for by in (["tenant", "basis"], ["pod"])]


async def everything(connection):
    return [
        await table_digests(connection),
        await positions(await driver_of(connection)),
        *[await measure(connection, question, at(999)) for question in QUESTIONS],
    ]


async def assert_every_past_returns(ledger, batches):
    pasts = {}
    for second, batch in enumerate([[], *batches], at(1000)):
        await record(ledger, batch, second)
        async with ledger.database.snapshot() as connection:
            pasts[second] = await everything(connection)
    for second, expected in pasts.items():
        async with known_at(ledger.database, second) as known:
            assert await everything(known.ledger) == expected
    async with ledger.database.snapshot() as connection:
        assert await everything(connection) == pasts[max(pasts)]


@pytest.mark.parametrize(("seed", "undo_cost"), [(1, 0), (2, 0), (3, 0), (4, 10**6)])
async def test_undoing_and_folding_both_give_the_ledger_of_the_time(
    ledger, monkeypatch, seed, undo_cost
):
    monkeypatch.setattr(past, "_UNDO_COST", undo_cost)
    messages = unruly(seed, 330)
    await assert_every_past_returns(ledger, [messages[n : n + 130] for n in range(0, 780, 130)])


async def test_a_flapping_group_is_undone_with_its_archives(ledger, monkeypatch):
    monkeypatch.setattr(past, "_UNDO_COST", 0)
    story, batches = Story(), []
    for part in range(3):
        for step in range(MAX_LEVELS):
            story.group(at(part) + step, "ns", "job", gpus=1 + step % 2)
        batches.append(story.take())
    await assert_every_past_returns(ledger, batches)


async def test_a_later_event_with_an_earlier_stamp_does_not_move_the_cut(ledger):
    story = Story()
    for name, second in (("first", 10), ("second", 30), ("slow-clock", 15)):
        story.pod(at(0), "ns", name)
        story.heartbeat(at(0) + second)
        await record(ledger, story.take(), at(0) + second)
    async with known_at(ledger.database, at(0) + 20) as known:
        assert list(await measure(known.ledger, QUESTIONS[1], at(999))) == [("first",)]
        assert known.is_final
    async with known_at(ledger.database, at(0) + 30) as known:
        assert not known.is_final


async def test_the_future_too_much_work_and_an_edited_record_are_refused(ledger):
    story = Story()
    for second in range(9):
        story.pod(at(second), "ns", "pod", second + 1)
        await record(ledger, story.take(), at(second))

    async def ask(instant, **options):
        async with known_at(ledger.database, instant, **options):
            pass

    with pytest.raises(InputError, match="in the future"):
        await ask(int(time.time()) + 60)
    with pytest.raises(InputError, match="refolds at most 2"):
        await ask(at(4), limit=2)
    await execute(
        ledger.database,
        "UPDATE records SET record = convert_to("
        """(convert_from(record, 'UTF8')::jsonb || '{"group": "x"}')::text, 'UTF8')""",
    )
    with pytest.raises(FatalError, match='"Pod/ns/pod" does not follow from its events'):
        await ask(at(7))


async def test_undoing_gives_the_capacity_of_the_time(ledger, monkeypatch):
    monkeypatch.setattr(past, "_UNDO_COST", 0)
    story = Story()
    cluster = RandomCluster(1, story)
    story.pod(cluster.end, "vision", "steady", node="flapping")
    for second in range(MAX_SUPPLY_CHANGES + 9):
        story.node(cluster.end + second, "flapping", not_ready=bool(second % 2))
    messages = story.take()
    cuts = [0, 10, 100, len(messages) - 200, len(messages)]
    await assert_every_past_returns(ledger, [messages[a:b] for a, b in pairwise(cuts)])
