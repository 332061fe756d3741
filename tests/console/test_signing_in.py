"""Links, tokens and the cookie."""

import asyncio

from playwright.async_api import expect

from queueledger.console import sessions
from queueledger.console.session_cookie import COOKIE
from queueledger.store.database import Database


async def test_the_command_opens_a_link_that_works_once(new_page, demo, tmp_path):
    opener = tmp_path / "browser"
    opener.write_text(f'#!/bin/sh\necho "$1" > {tmp_path}/opened\n')
    opener.chmod(0o700)
    link = await demo.cli("console", "--token", demo.tenant_token, BROWSER=str(opener))
    assert (tmp_path / "opened").read_text() == link
    async with new_page(link.strip()) as page:
        await expect(page.locator("#caller")).to_have_text("vision:member")
        (cookie,) = await page.context.cookies()
        assert (cookie["httpOnly"], cookie["sameSite"]) == (True, "Strict")
        sent = [str([each.url, each.headers]) for each in page.requested]
        log = (demo.env_file.parent / "queueledger.log").read_text()
        assert demo.tenant_token not in "".join([link, log, *sent])

        # From another site the cookie is withheld at first, and a shared link must still work.
        await page.goto(demo.url.replace("127.0.0.1", "localhost") + "/healthz")
        await page.evaluate("url => { location.href = url }", f"{demo.url}/console/queues")
        await expect(page.locator("#tree")).to_be_visible()

        await page.get_by_role("button", name="Sign out").click()
        await expect(page.locator("#sign-in")).to_be_visible()
        kept = {"Cookie": f"{COOKIE}={cookie['value']}"}
        assert (await demo.http.get("/console/", headers=kept)).status_code == 401

        await page.goto(link.strip())
        await expect(page.get_by_role("alert")).to_contain_text("has been used")
        assert "#" not in page.url


async def test_a_pasted_token_leads_to_the_page_that_was_asked_for(new_page, demo):
    async with new_page() as page:
        assert (await page.goto("usage?by=queue")).status == 401
        await page.get_by_label("Kubernetes token").fill("not a token")
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("alert")).to_contain_text("does not accept this token")
        token = demo.tenant_token
        await page.get_by_label("Kubernetes token").fill(f"Bearer {token[:80]} {token[80:]} ")
        await page.keyboard.press("Enter")
        await expect(page.locator("#usage")).to_contain_text("vision/train")
        assert page.url.endswith("/console/usage?by=queue")


async def test_the_cookie_is_secure_on_tls_and_opens_only_the_console(demo):
    headers = {"Authorization": f"Bearer {demo.token}", "Origin": "https://ledger.example"}
    answer = await demo.http.post("/console/session", headers=headers)
    demo.http.cookies.clear()
    cookie, *attributes = answer.headers["set-cookie"].split("; ")
    assert set(attributes) == {"HttpOnly", "Path=/console", "SameSite=strict", "Secure"}
    headers = {"Cookie": cookie}
    shown = await demo.http.get("/console/changes", headers=headers)
    assert (shown.status_code, shown.headers["cache-control"]) == (200, "no-store")
    policy = shown.headers["content-security-policy"]
    assert policy.startswith("default-src 'none'") and "unsafe" not in policy
    for path in (f"closes?month={demo.month}", "imports", "console/links"):
        assert (await demo.http.post(f"/api/v1/{path}", headers=headers)).status_code == 401


async def test_a_link_is_redeemed_once_among_replicas_whatever_the_tokens_length(ledger):
    token, first = "x" * 16_000, ledger.database
    secret = await sessions.deposit(first, "link", "ann", token)
    assert "x" * 20 not in str(await ledger.query("SELECT * FROM sessions"))
    assert await sessions.look_up(first, "cookie", secret) is None
    async with Database.open(first.url) as second:
        tries = (sessions.withdraw(replica, "link", secret) for replica in (first, second) * 2)
        assert [found for found in await asyncio.gather(*tries) if found] == [token]


async def test_an_expired_sign_in_is_refused_and_then_removed(ledger):
    secret = await sessions.deposit(ledger.database, "cookie", "ann", "token", seconds=0)
    assert await sessions.look_up(ledger.database, "cookie", secret) is None
    await sessions.deposit(ledger.database, "cookie", "bob", "token")
    assert [tuple(row) for row in await ledger.query("SELECT caller FROM sessions")] == [("bob",)]
