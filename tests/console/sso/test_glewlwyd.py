"""A browser signs in at a real provider: Glewlwyd, as Debian packages it."""

import json
import mimetypes
import shutil
import sqlite3
import ssl
from contextlib import closing
from pathlib import Path

import httpx
import pytest
from playwright.async_api import expect

from queueledger.embedded.process import LOOPBACK, Process, free_port
from queueledger.sandbox.probes import answers
from tests.console.sso.stand_in import CLIENT_ID, CLIENT_SECRET, new_key
from tests.console.sso.support import deployed, https_proxy

GLEWLWYD = shutil.which("glewlwyd")
PASSWORD = "a password"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not GLEWLWYD, reason="Debian's package glewlwyd is not installed"),
]


def write_config(folder, port, url):
    with closing(sqlite3.connect(folder / "glewlwyd.db")) as database:
        schema = Path("/usr/share/dbconfig-common/data/glewlwyd/install/sqlite3")
        database.executescript(schema.read_text())
    # The package's files are links, which the server does not follow.
    webapp = folder / "webapp"
    shutil.copytree(
        "/usr/share/glewlwyd/webapp", webapp, ignore=shutil.ignore_patterns("config.json", "fonts")
    )
    shutil.copy("/usr/share/glewlwyd/templates/config.json", webapp)
    modules = {"user": "user", "client": "client", "user_auth_scheme": "scheme", "plugin": "plugin"}
    options = {
        "port": port,
        "bind_address": LOOPBACK,
        "external_url": url,
        "login_url": "login.html",
        "api_prefix": "api",
        "static_files_path": f"{webapp}/",
        "log_mode": "console",
        "cookie_secure": 1,
        "user_middleware_module_path": str(webapp / "css"),
        **{f"{kind}_module_path": f"/usr/lib/glewlwyd/{name}" for kind, name in modules.items()},
    }
    types = {each: mimetypes.types_map[each] for each in (".html", ".css", ".js", ".json")}
    listed = ",".join(f'{{extension="{e}" mime_type="{t}"}}' for e, t in types.items())
    config = folder / "glewlwyd.conf"
    config.write_text(
        "".join(f"{name}={json.dumps(value)}\n" for name, value in options.items())
        + f'database={{type="sqlite3" path="{folder}/glewlwyd.db"}}\n'
        + f"static_files_mime_types=({listed})\n"
    )
    return config


async def register(admin, issuer, console_url):
    """Turn on OpenID Connect, and add the console and one user."""

    async def send(path, body=None, method="POST"):
        answer = await admin.request(method, path, json=body)
        assert answer.is_success, (path, answer.text)
        return answer

    # What a new database's administrator has, according to the package's documentation.
    await send("auth/", {"username": "admin", "password": "password"})
    users = (await send("mod/user/database", method="GET")).json()
    users["parameters"]["data-format"]["groups"] = {"multiple": True, "read": True, "write": True}
    await send("mod/user/database", users, "PUT")
    await send("mod/user/database/reset", method="PUT")
    key = new_key("only").as_dict(private=True) | {"alg": "RS256"}
    parameters = {
        "iss": issuer,
        "jwks-private": json.dumps({"keys": [key]}),
        "default-kid": "only",
        "jwks-show": True,
        "auth-type-code-enabled": True,
        "pkce-allowed": True,
        "pkce-required": True,
        "allowed-scope": ["openid"],
        "email-claim": "mandatory",
        "claims": [{"name": "groups", "user-property": "groups", "mandatory": True}],
    }
    await send("mod/plugin/", {"module": "oidc", "name": "oidc", "parameters": parameters})
    client = {
        "client_id": CLIENT_ID,
        "name": "queueledger",
        "confidential": True,
        "client_secret": CLIENT_SECRET,
        "redirect_uri": [f"{console_url}/console/oidc/callback"],
        "authorization_type": ["code"],
        "token_endpoint_auth_method": ["client_secret_basic"],
        "scope": [],
    }
    await send("client/", client)
    user = {"username": "ann", "password": PASSWORD, "email": "ann@example.com"}
    await send("user/", user | {"scope": ["openid", "g_profile"], "groups": ["vision", "staff"]})


@pytest.fixture(scope="module")
async def console(postgres, api_server, folder, tls):
    port, public_port, console_port = free_port(), free_port(), free_port()
    url, upstream = f"https://localhost:{public_port}", f"http://{LOOPBACK}:{port}"
    issuer = f"{url}/api/oidc"
    command = [GLEWLWYD, f"--config-file={write_config(folder, port, url)}"]
    server = Process("glewlwyd", command, folder / "glewlwyd.log")
    await server.start(lambda: answers(f"{upstream}/config"))
    trust = ssl.create_default_context(cafile=tls.certificate)
    client = {"oidc_client_id": CLIENT_ID, "oidc_client_secret": CLIENT_SECRET}
    try:
        async with (
            https_proxy(folder, tls, public_port, [upstream], "/config"),
            httpx.AsyncClient(base_url=f"{url}/api/", verify=trust, trust_env=False) as admin,
        ):
            await register(admin, issuer, f"https://{LOOPBACK}:{console_port}")
            settings = {**client, "oidc_issuer_url": issuer, "oidc_scopes": "openid"}
            async with deployed(
                postgres, api_server, folder, tls, console_port, **settings
            ) as running:
                yield running
    finally:
        await server.stop()


async def test_a_browser_signs_in_and_its_code_does_not_work_twice(console, page):
    usage = f"{console.url}/console/usage?month=2026-03&by=tenant"
    await page.goto(usage)
    await page.get_by_role("link", name="single sign-on").click()
    await page.locator("#username").fill("ann")
    await page.locator("#password").fill(PASSWORD)
    attempt = await page.context.cookies(console.url)
    await page.keyboard.press("Enter")
    async with page.expect_request("**/console/oidc/callback?*") as callback:
        await page.get_by_role("button", name="Continue").click()
    await page.wait_for_url(usage)
    await expect(page.locator("#caller")).to_have_text("ann@example.com")
    await expect(page.locator("#usage")).to_contain_text("vision")
    assert "speech" not in await page.content()

    await page.get_by_role("button", name="Sign out").click()
    await expect(page.locator("#sign-in")).to_be_visible()
    await page.context.add_cookies(attempt)
    assert (await page.goto((await callback.value).url)).status == 401
    await expect(page.get_by_role("alert")).to_contain_text("provider refused the sign-in")
