"""Waiting for a system that converges."""

import asyncio
import inspect
import time


async def eventually(read, expected=..., *, seconds=90):
    """Poll `read` until it gives `expected`, or anything true, and return that."""
    deadline = time.monotonic() + seconds
    while True:
        value = read()
        if inspect.isawaitable(value):
            value = await value
        if value if expected is ... else value == expected:
            return value
        assert time.monotonic() < deadline, f"after {seconds} s: {value!r}, expected {expected!r}"
        await asyncio.sleep(0.1)
