"""Far from both ends of the log, `known-at` gives the answers of the time from less work."""

from unittest.mock import Mock

import pytest

from queueledger.audit import known_at as past
from queueledger.audit import partial_rollback, rollback
from queueledger.audit.known_at import known_at
from queueledger.billing.pricing import load_prices
from queueledger.domain.accounting.events import Gap, read_event
from queueledger.domain.accounting.facts import GpuActivityFact, ImportFact
from queueledger.domain.accounting.holdings import Basis, CapacityBasis
from queueledger.domain.activity.shards import Shard
from queueledger.domain.errors import InputError
from queueledger.domain.instants import instant_of
from queueledger.store import events
from queueledger.store.activity_queries import recorded_hours
from queueledger.store.completeness import complete_through, watermarks
from queueledger.store.job_waits import waits
from queueledger.store.usage_queries import UsageQuery
from tests.audit.support import record, unruly
from tests.support.money import card, rate
from tests.support.objects import GPU
from tests.support.story import PARTITIONS, Story, at, measure

BASES = {"basis": [*Basis, *CapacityBasis]}
GROUPINGS = [["tenant", "queue", "basis", "node_class", "origin"], ["pod", "job", "end_reason"]]


@pytest.fixture(autouse=True)
def always_far(monkeypatch):
    monkeypatch.setattr(past, "FEW_EVENTS", -1)


async def answers(connection):
    found = [await watermarks(connection), repr((await load_prices(connection)).cards)]
    for cluster in ("test", "edge"):
        if (through := await complete_through(connection, [cluster]) or 0) > at(0.5):
            cuts, filters = [at(-9), at(0.5), through], {**BASES, "cluster": [cluster]}
            for by in GROUPINGS:
                found.append(await measure(connection, UsageQuery(cuts, by, filters), through))
            query = UsageQuery(cuts, ["queue"], {"basis": ["allocated"], "cluster": [cluster]})
            found += [batch async for batch in waits(connection, query)]
    return found


def time_of(message):
    return instant_of(read_event(message.payload).time) if message.payload[:1] == b"{" else 0


async def assert_every_past_returns(ledger, batches, packed):
    pasts = {}
    for batch in batches:
        await record(ledger, batch, second := max(map(time_of, batch)))
        async with ledger.database.snapshot() as connection:
            pasts[second] = await answers(connection)
    if packed:
        await ledger.compact()
    for second, expected in pasts.items():
        async with known_at(ledger.database, second) as known:
            assert await answers(known.ledger) == expected
    assert len(expected) > 2


@pytest.mark.parametrize(
    "seed", [1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 12))]
)
async def test_every_answer_is_that_of_the_time(ledger, seed):
    messages = unruly(seed, 330)
    batches = [messages[n : n + 160] for n in range(0, len(messages), 160)]
    await assert_every_past_returns(ledger, batches, packed=seed % 2)


async def test_what_later_reached_back_is_left_out(ledger):
    story, row = Story(), ImportFact("q", at(-5), at(-4), {GPU: "1"})
    story.heartbeat(at(0))
    story.see(at(1), "old", "early-row", row)
    story.node(at(1), "bare", node_class="")
    story.ran(at(1), at(2), "ns", "on-a-bare-node", node="bare")
    story.pod(at(2), "ns", "on-a-bare-node", node="bare", phase="Succeeded", removed=True)
    story.heartbeat(at(9))
    first = story.take()
    story.namespace(at(20), "old", "vision", created=at(-8))
    story.see(at(20), "old", "late-row", row)
    story.node(at(20), "bare", node_class="H100")
    card(story, "backdated", rate(), valid_from=at(-8), time=at(20))
    story.heartbeat(at(30))
    await assert_every_past_returns(ledger, [first, story.take()], packed=True)


async def test_later_activity_and_control_events_are_hidden_unread(ledger, monkeypatch):
    def sample(time, hour):
        name = Shard(at(hour), at(hour + 1), 0).name
        story.see(time, "", name, GpuActivityFact(at(hour), at(hour + 1), []), created=at(hour + 1))

    story = Story()
    sample(at(2), 1)
    story.heartbeat(at(9))
    await record(ledger, story.take(), at(9))
    for hour in (3, 9, *range(10, 40)):
        sample(at(50), hour)
        story.put(Gap("Pod", at(hour), at(hour) + 1), at(50))
    await record(ledger, story.take(), at(50))
    records = Mock(wraps=partial_rollback.decode_record)
    controls = Mock(wraps=events.decode_control_event)
    monkeypatch.setattr(partial_rollback, "decode_record", records)
    monkeypatch.setattr(events, "decode_control_event", controls)
    async with known_at(ledger.database, at(9)) as known:
        assert await recorded_hours(known.ledger, "test", 0, at(99)) == {(at(1), at(2))}
    assert (records.call_count, controls.call_count) == (3, PARTITIONS + 1)


async def test_only_the_objects_of_the_time_are_folded_and_a_digest_is_refused(ledger, monkeypatch):
    story, folded, steps_of = Story(), [], rollback.PartitionRollback.steps_of
    never_reported = Story("edge")
    never_reported.namespace(at(0), "ns", "vision")
    await record(ledger, never_reported.take(), at(0))
    for day in range(9):
        story.ran(at(24 * day), at(24 * day + 1), "ns", f"pod-{day}")
        story.pod(at(24 * day + 1), "ns", f"pod-{day}", phase="Succeeded", removed=True)
        story.heartbeat(at(24 * day + 1))
        await record(ledger, story.take(), at(24 * day + 1))
    await ledger.compact()

    async def spy(self, records, through):
        folded.extend(each.name for each in records)
        return await steps_of(self, records, through)

    monkeypatch.setattr(rollback.PartitionRollback, "steps_of", spy)
    async with known_at(ledger.database, at(97), limit=1) as known:
        usage = await measure(known.ledger, UsageQuery([at(0), at(97)], ["pod"]), at(97))
    assert (len(usage), folded) == (5, ["pod-4"])
    with pytest.raises(InputError, match="at most 1 for a digest"):
        async with known_at(ledger.database, at(97), whole=True, limit=1):
            pass
