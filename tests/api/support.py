"""Holding requests in progress for as long as a test needs."""

import asyncio
from contextlib import asynccontextmanager

from tests.support.waiting import eventually


@asynccontextmanager
async def locked(ledger, table):
    """Gives a function that counts the queries that wait for it."""
    async with ledger.database.writing() as driver:
        await driver.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
        await driver.execute(f"LOCK {table}")
        query = "SELECT count(*) FROM pg_locks WHERE relation = $1::text::regclass AND NOT granted"
        yield lambda: driver.fetchval(query, table)


async def flood(client, url, count, refused):
    requests = [asyncio.create_task(client.get(url)) for _ in range(count)]
    await eventually(lambda: sum(each.done() for each in requests), refused)
    for answer in (each.result() for each in requests if each.done()):
        assert (answer.status_code, answer.headers["Retry-After"]) == (429, "1")
        assert f"has {count - refused} " in answer.json()["detail"]
    return requests
