"""Headless Chromium, as the tests and the benchmark drive it."""

import os
import re
import shutil
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright

# The shell is the same engine without the browser's own windows, at under half the CPU.
CHROMIUM = (
    os.environ.get("CHROMIUM")
    or shutil.which("chromium-headless-shell")
    or shutil.which("chromium")
)
ABSENT = "install chromium-headless-shell or chromium, or set CHROMIUM to a Chrome"

# Without these it keeps calling its maker's servers.
_QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
]


@asynccontextmanager
async def chromium():
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=CHROMIUM, args=_QUIET) as browser,
    ):
        yield browser


async def follow_link(page, link):
    await page.goto(link)
    await page.wait_for_url("**/console/")


@asynccontextmanager
async def profile(browser, url, link=None):
    """A browser profile of its own. Any error, policy violation or outside request fails it."""
    async with await browser.new_context(base_url=f"{url}/console/") as context:
        context.set_default_timeout(30_000)
        page = await context.new_page()
        faults, page.requested = [], []

        def logged(message):
            # A refusal is logged too. The tests check those by their status.
            if not re.search(r"status of (40[0134]|503)", message.text):
                faults.append(message.text)

        def answered(response):
            if "/static/" in response.url and response.status >= 400:
                faults.append(response.url)

        page.on("console", logged)
        page.on("response", answered)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: page.requested.append(request))
        if link:
            await follow_link(page, link)
        yield page
    port = url.rpartition(":")[2]
    own = (f"{url}/", f"http://localhost:{port}/")
    faults += [each.url for each in page.requested if not each.url.startswith(own)]
    assert not faults, faults


@asynccontextmanager
async def signed_in(browser, service, token=None):
    """At a `tests.support.service.Service`, by default as its administrator."""
    answer = await service.request("POST", "/api/v1/console/links", token=token)
    async with profile(browser, service.url, service.url + answer.json()["path"]) as page:
        yield page
