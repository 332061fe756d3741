"""What the pages say while the database or the API server is down."""

import asyncio
import os
import signal
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from playwright.async_api import expect

from queueledger.api.authorization import CACHE_SECONDS
from queueledger.embedded.postgres import Postgres
from queueledger.kube.client import Cluster
from tests.console.browser import signed_in
from tests.console.crawl import crawl, route_of
from tests.console.scene import story_in
from tests.console.test_pages import show
from tests.support.money import served_ledger

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
async def scene(new_api_server, browser, tmp_path_factory):
    """It has servers of its own to stop. `urls` has one of each page."""
    folder = tmp_path_factory.mktemp("outages")
    async with (
        new_api_server() as server,
        Cluster.connect(server.kubeconfig) as cluster,
        Postgres(folder / "postgres", durable=False) as postgres,
        served_ledger(postgres, server, folder) as (ledger, service),
    ):
        await ledger.tell(await story_in(cluster))
        async with signed_in(browser, service) as page:
            urls = {route_of(url): url for url in await crawl(page, every_link=False)}
            yield SimpleNamespace(
                server=server, postgres=postgres, service=service, page=page, urls=urls.values()
            )


async def test_every_page_says_that_the_ledger_is_down_and_works_again_afterwards(scene):
    page = scene.page
    await scene.postgres.stop()
    try:
        for url in scene.urls:
            answer = await page.request.get(url)
            assert answer.status == 503, url
            assert "the ledger is unavailable" in await answer.text(), url
        await page.goto("queues?search=train")
        assert not await page.locator("[data-figure], #sign-in").count()
    finally:
        await scene.postgres.start()
    await page.get_by_role("link", name="Try again").click()
    await expect(page.locator("#tree")).to_contain_text("/train")
    assert page.url.endswith("queues?search=train")
    for url in scene.urls:
        assert (await page.request.get(url)).ok, url


@contextmanager
def frozen(process):
    os.kill(process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(process.pid, signal.SIGCONT)


async def test_a_frozen_api_server_is_named_as_the_cause(scene):
    page, said = scene.page, "Kubernetes is unavailable"
    with frozen(scene.server.process):
        # First while the token's review is remembered, and then when it has to be made again.
        for path, seconds in ("budgets", 0), ("usage", CACHE_SECONDS):
            await asyncio.sleep(seconds)
            answer = await scene.service.request("GET", f"/api/v1/{path}")
            assert (answer.status_code, said in answer.text) == (503, True), answer.text
        # Within the browser's 30 seconds, which the client's own deadline would exceed.
        assert (await page.goto("queues")).status == 503
        await expect(page.get_by_role("alert")).to_contain_text(said)
    await show(page, "queues")
