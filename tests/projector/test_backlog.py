"""What the projector has read ahead comes back whole, in order, and in bounded batches."""

import asyncio
import random

from queueledger.domain.accounting.events import Entry
from queueledger.projector import backlog
from queueledger.projector.backlog import Backlog


def entries(first, count, size=100):
    """Offsets have holes, and payloads cannot be compressed."""
    chance = random.Random(first)
    return [Entry(2 * n, n, chance.randbytes(size)) for n in range(first, first + count)]


async def test_a_long_backlog_is_taken_in_order_in_several_batches(monkeypatch):
    monkeypatch.setattr(backlog, "MAX_BATCH_BYTES", 2500)
    waiting, reads, taken = Backlog(), [entries(10 * n, 10) for n in range(5)], []
    for read in reads:
        waiting.add(1, read)
    waiting.add(0, entries(0, 15))
    assert await waiting.wait_for_entries(1) == 50
    while waiting.longest() == 1:
        with waiting.batch(1) as batch:
            taken.append(list(batch))
            assert (len(batch), batch.next_offset) == (20, taken[-1][-1].offset + 1)
    assert taken == [reads[0] + reads[1], reads[2] + reads[3]]
    assert (waiting.longest(), await waiting.wait_for_entries(1)) == (0, 10)


async def test_a_read_that_is_larger_than_a_batch_goes_alone(monkeypatch):
    monkeypatch.setattr(backlog, "MAX_BATCH_BYTES", 50)
    waiting = Backlog()
    waiting.add(0, large := entries(0, 3))
    waiting.add(0, entries(3, 1))
    with waiting.batch(0) as batch:
        assert list(batch) == large


async def test_reading_waits_until_a_full_backlog_has_been_projected(monkeypatch):
    monkeypatch.setattr(backlog, "MAX_BACKLOG_BYTES", 1000)
    waiting = Backlog()
    waiting.add(0, entries(0, 10))
    room = asyncio.create_task(waiting.wait_for_room())
    with waiting.batch(0):
        assert not (await asyncio.wait([room], timeout=0.05))[0]
    await asyncio.wait_for(room, 5)


async def test_draining_waits_until_everything_has_been_taken():
    waiting = Backlog()
    waiting.add(0, entries(0, 10))
    drained = asyncio.create_task(waiting.drain())
    assert not (await asyncio.wait([drained], timeout=0.05))[0]
    with waiting.batch(0) as batch:
        assert len(batch) == 10
    await asyncio.wait_for(drained, 5)


async def test_nothing_is_left_after_a_discard():
    waiting = Backlog()
    waiting.add(0, entries(0, 10))
    await waiting.discard()
    with waiting.batch(0) as batch:
        assert (list(batch), waiting.longest()) == ([], None)
