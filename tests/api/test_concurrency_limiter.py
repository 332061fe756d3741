"""One caller's requests cannot starve another's. A locked table makes them as slow as needed."""

import asyncio
from collections import Counter

import httpx
import pytest

from queueledger.api import concurrency_limiter
from queueledger.api.authorization import BusyError
from queueledger.api.concurrency_limiter import ConcurrencyLimiter
from tests.api.support import flood, locked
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


async def statuses(requests):
    return Counter(answer.status_code for answer in await asyncio.gather(*requests))


async def test_a_flood_of_questions_leaves_connections_for_another_tenant(served):
    ledger, noisy, quiet = served
    async with locked(ledger, "accounts") as waiting:
        requests = await flood(noisy, "usage?month=2026-03", 40, refused=8)
        await eventually(waiting, 3)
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


class Requests:
    """Requests named by their caller and a number, such as "a1", which run until finished."""

    def __init__(self, **limits):
        self.limiter = ConcurrencyLimiter("requests", most=100, **limits)
        self.started, self.tasks = [], {}

    async def send(self, names):
        for name in names.split():
            self.tasks[name] = asyncio.create_task(self._run(name))
        await self.settle()

    async def finish(self, names):
        for name in names.split():
            self.tasks[name].cancel()
        await self.settle()

    async def settle(self):
        for _ in range(10):
            await asyncio.sleep(0)

    async def _run(self, name):
        async with self.limiter.take(name[0]):
            self.started.append(name)
            await asyncio.Event().wait()


async def test_callers_take_turns_whatever_their_backlogs():
    requests = Requests(total=1, each=1)
    await requests.send("a1 a2 a3 a4 b1 b2 c1")
    for _ in range(7):
        await requests.finish(requests.started[-1])
    assert " ".join(requests.started) == "a1 b1 c1 a2 b2 a3 a4"


async def test_a_free_slot_goes_to_the_caller_who_has_fewest():
    requests = Requests(total=3, each=3)
    await requests.send("a1 a2 b1 a3 c1")
    await requests.finish("b1")
    assert requests.started[3:] == ["c1"]
    await requests.finish("a1 a2 a3 c1")


async def test_a_request_that_leaves_as_its_turn_comes_passes_it_on():
    requests = Requests(total=1, each=1)
    await requests.send("a1 b1 c1 d1")
    await requests.finish("c1 a1 b1")
    assert requests.started == ["a1", "d1"]
    await requests.finish("d1")
    assert requests.limiter.is_free("a")


async def test_a_full_queue_refuses_the_longest_backlog(monkeypatch):
    monkeypatch.setattr(concurrency_limiter, "MAX_WAITING", 3)
    requests = Requests(total=1, each=1)
    await requests.send("a1 a2 a3 a4 b1 a5")
    refused = {name: task.exception() for name, task in requests.tasks.items() if task.done()}
    assert {name: type(error) for name, error in refused.items()} == dict.fromkeys(
        ("a4", "a5"), BusyError
    )
    await requests.finish("a2 a3 b1 a1")


async def test_a_wait_ends(monkeypatch):
    monkeypatch.setattr(concurrency_limiter, "MAX_WAIT_SECONDS", 0)
    requests = Requests(total=1, each=1)
    await requests.send("a1")
    with pytest.raises(BusyError, match="more requests than it can answer"):
        await requests.limiter.acquire("b")
    await requests.finish("a1")
    assert requests.limiter.is_free("b")
