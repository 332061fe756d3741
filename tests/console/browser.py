"""Headless Chromium, as the tests and the benchmark drive it."""

import os
import shutil
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium")
ABSENT = "there is no `chromium` on PATH; install it, or set CHROMIUM to a Chrome"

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
