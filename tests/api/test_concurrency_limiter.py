"""One caller's requests cannot starve another's. A locked table makes them as slow as needed."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager

import httpx
import pytest

from tests.support.money import served_ledger
from tests.support.objects import create_namespace, tenant_token, unique
from tests.support.story import Story, at
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
async def served(postgres, api_server, cluster, tmp_path_factory):
    """The ledger, and a client for each of two tenants."""
    story, tokens = Story(), []
    for name in unique("noisy"), unique("quiet"):
        await create_namespace(cluster, name)
        tokens.append({"Authorization": f"Bearer {await tenant_token(cluster, name)}"})
    story.heartbeat(at(2000))
    async with served_ledger(postgres, api_server, tmp_path_factory.mktemp("turns")) as both:
        ledger, service = both
        await ledger.tell(story)
        options = {"base_url": f"{service.url}/api/v1", "trust_env": False, "timeout": 60}
        async with (
            httpx.AsyncClient(headers=tokens[0], **options) as noisy,
            httpx.AsyncClient(headers=tokens[1], **options) as quiet,
        ):
            yield ledger, noisy, quiet


@asynccontextmanager
async def locked(ledger, table):
    """Gives a function that counts the queries that wait for it."""
    async with ledger.database.writing() as driver:
        await driver.execute(f"LOCK {table}")
        query = "SELECT count(*) FROM pg_locks WHERE relation = $1::text::regclass AND NOT granted"
        yield lambda: driver.fetchval(query, table)


async def flood(client, url, count, refused):
    requests = [asyncio.create_task(client.get(url)) for _ in range(count)]
    await eventually(lambda: sum(each.done() for each in requests), refused, seconds=20)
    for answer in (each.result() for each in requests if each.done()):
        assert (answer.status_code, answer.headers["Retry-After"]) == (429, "1")
        assert f"has {count - refused} " in answer.json()["detail"]
    return requests


async def statuses(requests):
    return Counter(answer.status_code for answer in await asyncio.gather(*requests))


async def test_a_flood_of_questions_leaves_connections_for_another_tenant(served):
    ledger, noisy, quiet = served
    async with locked(ledger, "accounts") as waiting:
        requests = await flood(noisy, "usage?month=2026-03", 40, refused=8)
        await eventually(waiting, 8)
        assert (await quiet.get("closes")).is_success
    assert await statuses(requests) == {200: 32, 429: 8}
    assert (await noisy.get("closes")).is_success


async def test_a_flood_of_known_at_leaves_a_turn_for_another_tenant(served):
    ledger, noisy, quiet = served
    url = "usage?month=2026-03&known-at=2026-05-01"
    async with locked(ledger, "events") as waiting:
        requests = await flood(noisy, url, 8, refused=2)
        await eventually(waiting, 1)
        assert (await noisy.get("usage")).is_success
        other = asyncio.create_task(quiet.get(url))
        await eventually(waiting, 2)
    assert (await other).is_success
    assert await statuses(requests) == {200: 6, 429: 2}
