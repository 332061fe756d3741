"""Large requests take bounded memory, and hold up neither small ones nor each other for long."""

import asyncio
import json
import time
from collections import Counter
from contextlib import asynccontextmanager

import httpx
import pytest

from queueledger.api import buffered_answers
from queueledger.api.buffered_answers import BufferedAnswer, UnsentAnswers
from queueledger.store.result_size import SMALL_ROWS
from tests.api.support import flood, locked
from tests.support import heavy_queries
from tests.support.heavy_queries import MONTH, QUERY, ask_in_parallel, import_rows, memory_mb
from tests.support.money import card, rate, served_ledger
from tests.support.service import PROGRAM
from tests.support.story import Story, at
from tests.support.waiting import eventually

ROWS = SMALL_ROWS + 1000
HOURLY = f"/api/v1/usage?month={MONTH}&step=hour&limit=1"
"""Large, and it shows that before it reads the rollups."""
CLOSE = "/api/v1/closes?month=2999-01&dry_run=true"
"""It needs the slot for large work, and is then refused without reading the rollups."""


@asynccontextmanager
async def serving(postgres, api_server, folder, rows):
    story = Story()
    card(story, "standard", rate(per_hour="2.37"), rate("*", "0.031"))
    story.heartbeat(at(0))
    story.heartbeat(int(time.time()))
    async with served_ledger(postgres, api_server, folder, behind_seconds=3600) as both:
        await both[0].tell(story)
        await import_rows(both[1], rows)
        yield both


@pytest.fixture(scope="module")
async def served(postgres, api_server, tmp_path_factory):
    async with serving(postgres, api_server, tmp_path_factory.mktemp("large"), ROWS) as both:
        yield both


@pytest.fixture(scope="module")
async def tokens(cluster):
    return await heavy_queries.reader_tokens(cluster, 3)


def client(service, token):
    headers = {"Authorization": f"Bearer {token}"}
    return httpx.AsyncClient(base_url=service.url, headers=headers, trust_env=False, timeout=300)


async def test_small_requests_pass_a_backlog_of_large_ones(served, tokens):
    ledger, service = served
    async with client(service, tokens[0]) as noisy, client(service, tokens[1]) as other:
        async with locked(ledger, "rollups") as waiting:
            backlog = [asyncio.create_task(http.get(HOURLY)) for http in [noisy, other] * 5]
            await eventually(waiting, 1)
            small = f"usage/waits?month={MONTH}&tenant=past-1"
            for path in "status", "closes", small:
                assert (await noisy.get(f"/api/v1/{path}")).is_success
            assert await service.answers("/readyz")
            assert await waiting() == 1
        answers = await asyncio.gather(*backlog)
    assert {answer.status_code for answer in answers} == {200}
    assert len({answer.text for answer in answers}) == 1


async def test_a_console_page_waits_as_a_large_request_does(served, tokens):
    ledger, service = served
    async with client(service, tokens[0]) as noisy, client(service, tokens[1]) as browser:
        assert (await browser.post("/console/session")).is_success
        async with locked(ledger, "rollups") as waiting:
            first = asyncio.create_task(noisy.get(HOURLY))
            await eventually(waiting, 1)
            sheet = asyncio.create_task(browser.get(f"/console/usage.csv?month={MONTH}&by=pod"))
            assert (await browser.get("/console/changes")).is_success
            assert not sheet.done()
        assert (await first).is_success
        assert (await sheet).text.count(",imported-") == ROWS
        assert (await browser.get(f"/console/usage?month={MONTH}&by=pod&offset=9000")).is_success


async def test_a_client_that_hangs_up_gives_up_its_slot_and_its_places(served, tokens):
    ledger, service = served
    async with (
        client(service, tokens[0]) as leaver,
        locked(ledger, "rollups") as waiting,
    ):
        requests = await flood(leaver, HOURLY, 33, refused=1)
        await eventually(waiting, 1)
        for request in requests:
            request.cancel()
        await eventually(waiting, 0)
        assert (await service.request("POST", CLOSE)).status_code == 400


async def test_the_cli_waits_while_the_service_is_busy(served, tokens):
    ledger, service = served
    env = {**service.env, "QUEUELEDGER_TOKEN": tokens[2]}
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
    async with client(service, tokens[2]) as noisy:
        async with locked(ledger, "rollups"):
            requests = await flood(noisy, f"/api/v1/usage?month={MONTH}", 33, refused=1)
            command = "usage", f"--month={MONTH}", "-o", "json"
            child = await asyncio.create_subprocess_exec(PROGRAM, *command, env=env, **pipes)
            assert b"has 32 requests in progress" in await child.stderr.readline()
        out, _ = await child.communicate()
        await asyncio.gather(*requests)
    assert (child.returncode, json.loads(out)["row_count"]) == (0, 20)


async def test_a_reader_that_stalls_holds_no_slot(served, tokens):
    _, service = served
    larger_than_socket_buffers = f"/api/v1/usage/intervals?month={MONTH}&limit=100000"
    async with (
        client(service, tokens[0]) as slow,
        slow.stream("GET", larger_than_socket_buffers) as unread,
    ):
        assert int(unread.headers["Content-Length"]) > 10**7
        assert (await service.request("POST", CLOSE)).status_code == 400
        assert len(json.loads(await unread.aread())["rows"]) == 3 * ROWS


async def test_unsent_answers_make_room_at_the_cost_of_the_caller_with_most(monkeypatch):
    monkeypatch.setattr(buffered_answers, "MAX_UNSENT_BYTES", 30)
    unsent, reading, sending = UnsentAnswers(), asyncio.Event(), {}
    received = Counter()

    async def send(name):
        async def reader(message):
            await reading.wait()
            received[name] += len(message.get("body", b""))

        answer = BufferedAnswer()
        answer.add({"type": "http.response.start", "status": 200, "headers": []})
        answer.add({"type": "http.response.body", "body": b"x" * 10})
        await unsent.send(name[0], answer, reader)
        answer.close()

    for name in "a1", "b1", "b2", "c1":
        sending[name] = asyncio.create_task(send(name))
    await sending["b1"]
    reading.set()
    await asyncio.gather(*sending.values())
    assert received == {"a1": 10, "b2": 10, "c1": 10}


async def test_large_listings_add_up_in_any_order_and_over_pages(served):
    _, service = served
    whole = await service.get("usage", month=MONTH, by="pod", limit=100_000)
    assert whole["total"] == (await service.get("usage", month=MONTH))["total"]
    names = [(row["namespace"], row["pod"]) for row in whole["rows"]]
    assert names == sorted(names)
    assert sorted(pod for _, pod in names) == sorted(f"imported-{n}" for n in range(ROWS))
    cents = [int(row["cost"].replace(".", "")) for row in whole["rows"]]
    assert sum(cents) == int(whole["total"]["cost"].replace(".", ""))
    first = await service.get("usage", month=MONTH, by="pod", sort="cpu")
    rest = await service.get("usage", month=MONTH, by="pod", sort="cpu", page=first["next_page"])
    ranked = sorted(whole["rows"], key=lambda row: (-int(row["usage"]["cpu"]), -float(row["cost"])))
    assert first["rows"] + rest["rows"] == ranked
    top = await service.get("usage", month=MONTH, by="pod", sort="cpu", limit=5)
    assert (top["rows"], top["total"], top["row_count"]) == (ranked[:5], whole["total"], ROWS)
    assert top["next_page"]


@pytest.mark.slow
async def test_memory_stays_bounded_and_comes_back(postgres, api_server, tokens, tmp_path):
    async with serving(postgres, api_server, tmp_path, 60_000) as (_, service):
        pid = service.process.pid
        before = memory_mb(pid)
        assert await ask_in_parallel(service.url, tokens) == {(200, 60_000): 24}
        for other in f"{QUERY}&sort=cost", QUERY.replace("by=pod", "by=queue,pod&subtree=true"):
            assert await ask_in_parallel(service.url, tokens, 1, other) == {(200, 60_000): 3}
        history = "/api/v1/history?object=import&limit=200000"
        assert await ask_in_parallel(service.url, tokens, 1, history) == {(200, None): 3}
        assert memory_mb(pid, "VmHWM") < 400
        await eventually(lambda: memory_mb(pid) < before + 100)
