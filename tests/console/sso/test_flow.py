"""Single sign-on through an HTTPS proxy and two replicas, with a provider that can misbehave."""

import asyncio
import base64
import html
import json
import ssl
import time

import httpx
import pytest
from playwright.async_api import expect

from queueledger.api.authorization import UnauthenticatedError
from queueledger.console.oidc.claims import caller_of
from queueledger.console.oidc.provider import MAX_CALLS
from queueledger.console.session_cookie import COOKIE
from queueledger.embedded.process import free_port
from queueledger.kube.client import Cluster
from queueledger.kube.resources import TOKEN_REVIEWS
from queueledger.settings import Settings
from tests.console.sso.stand_in import CLIENT_ID, CLIENT_SECRET, StandInProvider, new_key
from tests.console.sso.support import deployed
from tests.support.waiting import eventually

USAGE = "/console/usage?month=2026-03&by=tenant"
MAPPING = {
    "oidc_client_id": CLIENT_ID,
    "oidc_username_claim": "email",
    "oidc_groups_claim": "groups",
    "oidc_groups_prefix": "oidc:",
}


@pytest.fixture(scope="module")
async def running_provider(tls):
    async with StandInProvider(tls) as running:
        yield running


@pytest.fixture
def provider(running_provider):
    yield running_provider
    running_provider.reset()


@pytest.fixture(scope="module")
async def api_server(new_api_server, running_provider, tls):
    """It trusts the same provider, by the same settings."""
    same = MAPPING | {"oidc_issuer_url": running_provider.issuer, "oidc_ca_file": tls.certificate}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in same.items()]
    async with new_api_server(flags=flags) as server:
        yield server


@pytest.fixture(scope="module")
async def console(postgres, api_server, folder, tls, running_provider):
    settings = {"oidc_issuer_url": running_provider.issuer, "oidc_client_secret": CLIENT_SECRET}
    async with deployed(
        postgres, api_server, folder, tls, free_port(), **MAPPING, **settings
    ) as running:
        yield running


@pytest.fixture
async def client(console, tls):
    trust = ssl.create_default_context(cafile=tls.certificate)
    async with httpx.AsyncClient(
        base_url=console.url, verify=trust, trust_env=False, timeout=60
    ) as http:
        yield http


async def callback_url(client, page=USAGE):
    """Go to the provider, and stop before coming back."""
    started = await client.get("/console/oidc/start", params={"page": page})
    return httpx.URL((await client.get(started.headers["location"])).headers["location"])


async def sign_in(client, page=USAGE):
    return await client.get(await callback_url(client, page))


def assert_refused(answer, cause, status=401):
    assert (answer.status_code, cause in html.unescape(answer.text)) == (status, True), answer.text
    assert COOKIE not in answer.headers.get("set-cookie", "")


async def test_a_browser_signs_in_downloads_and_signs_out(console, provider, page, client):
    provider.claims = {"groups": [*(f"department-{n:036}" for n in range(1500)), "vision"]}
    await page.goto(console.url + USAGE)
    await page.get_by_role("link", name="single sign-on").click()
    await page.wait_for_url(console.url + USAGE)
    await expect(page.locator("#caller")).to_have_text("ann@example.com")
    await expect(page.locator("#usage")).to_contain_text("vision")
    assert "speech" not in await page.content()
    (cookie,) = await page.context.cookies()
    assert (cookie["secure"], cookie["httpOnly"], cookie["sameSite"]) == (True, True, "Strict")
    assert len(cookie["value"]) < 100

    for path in (USAGE, "/console/statements?month=2026-03&tenant=vision"):
        await page.goto(console.url + path)
        async with page.expect_download() as download:
            await page.get_by_role("link", name="Download CSV").click()
        sheet = (await (await download.value).path()).read_text()
        assert "vision" in sheet and "3.00" in sheet and "speech" not in sheet

    kept = {"Cookie": f"{COOKIE}={cookie['value']}"}
    assert (await client.get("/api/v1/usage", headers=kept)).status_code == 401
    await page.get_by_role("button", name="Sign out").click()
    await expect(page.locator("#sign-in")).to_be_visible()
    for _ in console.replicas:
        assert_refused(await client.get(USAGE, headers=kept), "Your session has ended")


@pytest.mark.parametrize(
    ("claims", "cause"),
    [
        ({"iss": "https://other.example"}, "Invalid claim: 'iss'"),
        ({"aud": "another-client"}, "Invalid claim: 'aud'"),
        ({"aud": [CLIENT_ID, "another"], "azp": "another"}, "Invalid claim: 'azp'"),
        ({"nonce": "another"}, "Invalid claim: 'nonce'"),
        ({"nonce": None}, "Missing claim: 'nonce'"),
        ({"exp": None}, "Missing claim: 'exp'"),
        ({"exp": 1}, "token is expired"),
        ({"groups": ["x" * 100] * 1000}, "size exceeds"),
        ({"email_verified": False}, "has not verified your email"),
        ({"email": "system:kube-controller-manager"}, "Kubernetes reserves"),
    ],
)
async def test_a_wrong_token_is_refused(provider, client, claims, cause):
    provider.claims = claims
    assert_refused(await sign_in(client), cause)
    assert (await client.get(USAGE)).status_code == 401


async def test_a_token_that_has_only_just_expired_is_refused(provider, client):
    provider.claims = {"exp": int(time.time()) - 1}
    assert_refused(await sign_in(client), "token has expired")


async def test_only_the_providers_current_key_counts(provider, client):
    def unsigned(claims):
        parts = (json.dumps(part).encode() for part in ({"alg": "none"}, claims))
        return "".join(base64.urlsafe_b64encode(part).decode().rstrip("=") + "." for part in parts)

    assert (await sign_in(client)).status_code == 200
    retired, provider.key = provider.key, new_key("second")
    try:
        assert (await sign_in(client)).status_code == 200
        for sign in (
            unsigned,
            lambda claims: provider.signed(claims, retired),
            lambda claims: provider.signed(claims, new_key("second")),
        ):
            provider.sign = sign
            assert_refused(await sign_in(client), "token is not valid")
    finally:
        provider.key = retired


async def test_a_wrong_state_is_refused(client):
    url = await callback_url(client)
    for state in ("", "other", url.params["state"][:-1], 'é";\r\n'):
        assert_refused(await client.get(url.copy_set_param("state", state)), "another browser")
    assert_refused(await client.get(url, headers={"Cookie": ""}), "another browser")
    assert (await client.get(url)).status_code == 200


async def test_a_code_works_once_and_only_for_its_own_attempt(console, client):
    url = await callback_url(client)
    kept = {"Cookie": "; ".join(map("=".join, client.cookies.items()))}
    assert (await client.get(url)).status_code == 200
    assert_refused(await client.get(url), "has been used")
    assert_refused(await client.get(url, headers=kept), "invalid_grant")

    one, other = await callback_url(client), await callback_url(client)
    mixed = await client.get(one.copy_set_param("code", other.params["code"]))
    assert_refused(mixed, "invalid_grant")
    logs = "".join(replica.log.read_text() for replica in console.replicas)
    assert "with the secret ***" in logs
    assert CLIENT_SECRET not in logs + mixed.text and url.params["code"] not in logs


async def test_the_providers_refusal_is_shown_as_text(client):
    url = (await callback_url(client)).copy_remove_param("code")
    refusal = {"error": "access_denied", "error_description": "<b>not assigned</b>"}
    answer = await client.get(url.copy_merge_params(refusal))
    assert_refused(answer, "<b>not assigned</b>")
    assert "<b>" not in answer.text


async def test_tabs_sign_in_side_by_side_and_abandoned_ones_do_not_pile_up(client):
    urls = [await callback_url(client, f"/console/queues?queue={n}") for n in range(6)]
    assert len(client.cookies) == 3
    for n in (4, 5, 3):
        assert f"url=/console/queues?queue={n}" in (await client.get(urls[n])).text


@pytest.mark.parametrize(
    "page", ["https://other.example/console/", "//other.example", "/console/" + "x" * 5000]
)
async def test_signing_in_leads_only_to_the_console(client, page):
    assert 'url=/console/"' in (await sign_in(client, page)).text


async def test_rights_come_only_from_bindings(provider, client):
    provider.claims = {"groups": ["system:masters", "finance"]}
    assert (await sign_in(client)).status_code == 200
    assert_refused(await client.get(USAGE), "ann@example.com may not get", 403)


async def test_a_session_survives_a_restart_and_then_expires(console, client):
    began = time.time()
    await sign_in(client)
    await console.replicas[0].kill()
    await console.replicas[0].start()
    for _ in console.replicas:
        assert "vision" in (await client.get(USAGE)).text
    [(expires,)] = await console.ledger.query("SELECT max(expires) FROM sessions")
    assert began - 1 <= expires - 3600 <= time.time()
    await console.ledger.query("UPDATE sessions SET expires = expires - 3600 RETURNING 1")
    assert_refused(await client.get(USAGE), "Your session has ended")


@pytest.mark.parametrize(
    "metadata", [{"issuer": "https://other.example"}, {"token_endpoint": "ftp://localhost/token"}]
)
async def test_a_provider_with_wrong_metadata_is_not_used(provider, client, metadata):
    provider.metadata = metadata
    assert_refused(await client.get("/console/oidc/start"), "is unavailable", 503)


async def test_a_provider_that_is_down_harms_nothing_else(console, provider, client, api_server):
    replica = console.replicas[0]

    async def all_else_works():
        assert await replica.answers("/readyz")
        assert (await replica.get("usage", month="2026-03"))["total"]["cost"] == "6.00"
        assert (await replica.request("POST", "/console/session")).status_code == 204
        assert "vision" in (await client.get(USAGE)).text

    await sign_in(client)
    halfway = await callback_url(client)
    provider.answering.clear()
    start = f"{replica.url}/console/oidc/start"
    waiting = [asyncio.create_task(client.get(start)) for _ in range(MAX_CALLS + 1)]
    assert_refused(await next(asyncio.as_completed(waiting)), "Too many people", 429)
    await all_else_works()
    await provider.stop()
    try:
        statuses = sorted(answer.status_code for answer in await asyncio.gather(*waiting))
        assert statuses == [429] + [503] * MAX_CALLS
        assert_refused(await client.get(halfway), "is unavailable", 503)
        await replica.kill()
        await replica.start()
        await all_else_works()
    finally:
        provider.reset()
        await provider.start()
    assert (await sign_in(client)).status_code == 200


@pytest.mark.parametrize(
    "claims",
    [
        {},
        {"email": "Ann+Ö@example.com", "groups": ["a b", "/x/y", "system:masters"]},
        {"email": None},
        {"email": 17},
        {"email_verified": None},
        {"email_verified": False},
        {"email_verified": "true"},
        {"groups": "one,group"},
        {"groups": None},
        {"groups": []},
        {"groups": [1]},
        {"groups": {"a": "b"}},
    ],
)
async def test_kube_apiserver_takes_the_same_claims_for_the_same_user(provider, api_server, claims):
    async def review(claims):
        spec = {"token": provider.signed(claims)}
        user = (await cluster.create(TOKEN_REVIEWS, {"spec": spec}))["status"]["user"]
        return {name: user[name] for name in ("username", "groups")} if user else None

    claims = provider.token_claims(**claims)
    async with Cluster.connect(api_server.kubeconfig) as cluster:
        await eventually(lambda: review(provider.token_claims()))
        theirs = await review(claims)
    settings = Settings(**MAPPING, oidc_issuer_url=provider.issuer, console_url="https://ledger")
    try:
        ours = caller_of(claims, settings).user
    except UnauthenticatedError:
        ours = None
    assert ours == theirs
