"""Gauges that show the result of a query, which is repeated at an interval."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack
from functools import partial

from queueledger.telemetry.metrics import Gauge, Reading

Readings = dict[Gauge, list[Reading]]


async def poll_gauges(
    gauges: Iterable[Gauge],
    read: Callable[[], Awaitable[Readings | None]],
    seconds: float,
    pause: float = 0,
) -> None:
    """Wait for `pause` before each read, and for `seconds` after each that has a result."""
    readings: Readings = {gauge: [] for gauge in gauges}
    with ExitStack() as shown:
        for gauge in readings:
            shown.enter_context(gauge.showing(partial(readings.__getitem__, gauge)))
        while True:
            await asyncio.sleep(pause)
            if fresh := await read():
                readings.update(fresh)
                await asyncio.sleep(seconds)
