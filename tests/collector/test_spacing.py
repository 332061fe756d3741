"""Steady changes share a few writes to the log. A lone change and a large batch do not wait."""

import asyncio
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from itertools import pairwise
from types import SimpleNamespace

from queueledger.collector.outbox import Outbox
from queueledger.collector.publisher import Publisher
from queueledger.domain.accounting.events import Heartbeat, Unreadable
from tests.simulation.loop import Loop

BEAT = Heartbeat(1)


def publications(times, event=BEAT):
    """For events at these times: when each batch was written, and how many events it had."""
    written = []

    async def main():
        clock, outbox = asyncio.get_running_loop().time, Outbox("test", 1, 1)
        began = clock()

        async def publish(messages, _):
            written.append((round(clock() - began, 3), len(messages)))

        @asynccontextmanager
        async def term(_):
            yield SimpleNamespace(checkpoint=None, publish=publish)

        publisher = Publisher(SimpleNamespace(term=term), "test")
        await publisher.first_term(None)
        running = asyncio.create_task(publisher.run(outbox, None))
        for before, at in pairwise([0, *times]):
            if at > before:
                await asyncio.sleep(at - before)
            outbox.put_in(0, event, datetime.now(UTC))
        await asyncio.sleep(2)
        running.cancel()
        await asyncio.wait([running])

    asyncio.run(main(), loop_factory=Loop)
    return written


STEADY = [number / 50 for number in range(500)]


def test_steady_changes_are_written_about_once_a_second():
    written = publications(STEADY)
    assert sum(count for _, count in written) == 500
    assert len(written) < 20
    assert max(b - a for (a, _), (b, _) in pairwise(written)) <= 1.001


def test_changes_after_a_pause_are_written_at_once():
    assert publications([*STEADY, 15, 15.25, 15.5])[-3:] == [(15, 1), (15.25, 1), (15.5, 1)]


def test_a_large_batch_does_not_wait():
    assert publications([*STEADY, *[10.001] * 600])[-1][0] == 10.001


def test_batches_that_a_few_large_events_have_filled_do_not_wait():
    written = publications([1] * 40, Unreadable("x" * 500_000))
    assert [at for at, _ in written[:-1]] == [1] * 9
