"""Stopping a part, as a signal or the loss of a Lease does."""

import asyncio

from queueledger.supervision import Supervisor


async def test_a_part_whose_clean_up_fails_still_stops():
    starts, started = [], asyncio.Event()

    async def part(on_working):
        starts.append(on_working())
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            raise ConnectionResetError("rolling back on a database that is gone")

    supervisor = Supervisor(exit_on_fatal=False)
    kept = asyncio.create_task(supervisor.keep("part", part))
    await started.wait()
    kept.cancel()
    await asyncio.wait([kept], timeout=5)
    assert (kept.cancelled(), len(starts)) == (True, 1)
