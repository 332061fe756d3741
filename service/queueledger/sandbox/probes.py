"""Readiness checks."""

import ssl
from pathlib import Path

import aiohttp


async def answers(url: str, authority: Path | None = None) -> bool:
    """Whether `url` answers a GET with success."""
    trust = ssl.create_default_context(cafile=authority) if authority else True
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=10)) as session,
            session.get(url, ssl=trust) as response,
        ):
            return response.ok
    except aiohttp.ClientError, TimeoutError:
        return False
