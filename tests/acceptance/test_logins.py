"""Tenants with nothing but a kubeconfig, through a real API server, against the chart's objects.

The API runs under the chart's service account and serves TLS. kube-controller-manager is real too.
"""

import asyncio
import json
import os
import subprocess
import sys
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace

import asyncpg
import httpx
import pytest
import yaml

from queueledger.api import logins as checking
from queueledger.cli import console_proxy
from queueledger.cli.api_server import ApiServer
from queueledger.cli.cluster_route import route_in
from queueledger.cli.routes import Route
from queueledger.doctor.findings import findings_of
from queueledger.doctor.logins import logins
from queueledger.embedded.process import LOOPBACK, Process, free_port
from queueledger.embedded.programs import find
from queueledger.installation.certificates import self_signed
from queueledger.installation.install import install
from queueledger.installation.login_access import API_SERVICE, in_cluster, login_objects
from queueledger.installation.manifest_files import place_of, resource_of
from queueledger.installation.uninstall import uninstall
from queueledger.kube.client import Cluster
from queueledger.kube.credentials import load_credentials
from queueledger.kube.logins import LIFETIME_SECONDS, POLICY, LoginToken
from queueledger.kube.resources import (
    CLUSTER_ROLES,
    CONFIG_MAPS,
    CRDS,
    LOGINS,
    NAMESPACES,
    POLICY_BINDINGS,
    ROLE_BINDINGS,
    SELF_REVIEWS,
)
from queueledger.sandbox.pod_network import PodNetwork
from queueledger.sandbox.programs import KUBE_APISERVER, KUBECTL
from queueledger.settings import Settings
from tests.console.browser import ABSENT, CHROMIUM, chromium, follow_link
from tests.support.money import card, rate
from tests.support.objects import SERVICE_ACCOUNTS, create_namespace, token_of, unique
from tests.support.queues import refusal
from tests.support.release import CHART, helm
from tests.support.service import Service
from tests.support.story import Ledger, Story, at
from tests.support.waiting import eventually

HOME = "ledger"
CONSOLE_URL = "https://ledger.example.com"
PLUGIN = """
import json, sys
status = json.loads(open(sys.argv[1]).read())
print(json.dumps({"apiVersion": "client.authentication.k8s.io/v1beta1", "status": status}))
"""
# The default address is a port that is closed, since tests may not use 8470.
KUBECTL_PLUGIN = f"""#!{sys.executable}
from queueledger.cli import client, main
client.LOCAL_SERVER = "http://{LOOPBACK}:{free_port()}"
main.main()
"""


def ledger_story(uids):
    story = Story()
    card(story, "standard", rate(per_hour="3"))
    for name, uid in uids.items():
        story.namespace(at(0), name, name, uid=uid)
        story.ran(at(6), at(6) + 3600, name, "pod")
        story.group(at(7), name, "waits", phase="Pending", gpus=1)
    story.heartbeat(at(2000))
    return story


@pytest.fixture(scope="module")
async def world(new_api_server, postgres, tmp_path_factory):
    folder = tmp_path_factory.mktemp("logins")
    certificate, key = self_signed(LOOPBACK, name="ada")
    (folder / "ada.crt").write_bytes(certificate)
    (folder / "ada.key").write_bytes(key)
    for name, pem in zip(("tls.crt", "tls.key"), self_signed(LOOPBACK), strict=True):
        (folder / name).write_bytes(pem)
    (folder / "kubectl-queueledger").write_text(KUBECTL_PLUGIN)
    (folder / "kubectl-queueledger").chmod(0o755)
    database = unique("logins").replace("-", "")
    connection = await asyncpg.connect(postgres.url)
    await connection.execute(f"CREATE DATABASE {database}")
    await connection.close()
    async with (
        PodNetwork(folder) as network,
        new_api_server(flags=[network.flag, f"--client-ca-file={folder / 'ada.crt'}"]) as server,
        Cluster.connect(server.kubeconfig) as admin,
        Ledger.open(postgres.url_of(database)) as ledger,
        controller_manager(server, folder),
    ):
        names = [await create_namespace(admin, name, name) for name in ("vision", "speech")]
        uids = {n: (await admin.get(NAMESPACES, n))["metadata"]["uid"] for n in names}
        await ledger.tell(story := ledger_story(uids))
        place = f"--kubeconfig={server.kubeconfig}", f"--namespace={HOME}", "--create-namespace"
        await helm("install", "queueledger", CHART, *place, values={})
        path = SERVICE_ACCOUNTS.path(HOME, "queueledger-api", "token")
        account = (await admin.request("POST", path, {"spec": {}}))["status"]["token"]
        settings = {"database_url": postgres.url_of(database), "cert_dir": folder}
        # Single sign-on is on beside Logins, and its provider is down.
        settings |= {"oidc_issuer_url": f"https://{LOOPBACK}:{free_port()}", "oidc_client_id": "c"}
        settings["console_url"] = CONSOLE_URL
        service = Service(server, folder, roles=["api"], namespace=HOME, **settings)
        service.url = service.url.replace("http:", "https:")
        service.env["KUBECONFIG"] = str(server.write_kubeconfig(folder / "api", account))
        await network.expose(admin, HOME, API_SERVICE, service.port)
        world = SimpleNamespace(server=server, admin=admin, service=service, folder=folder)
        world.ledger, world.story = ledger, story
        await add_users(world)
        async with service:
            await queueledger(world, "admin", "close", "2026-03")
            yield world


@asynccontextmanager
async def controller_manager(server, folder):
    program = (await find(KUBE_APISERVER)).with_name("kube-controller-manager")
    flags = ["--controllers=namespace,garbagecollector,clusterrole-aggregation", "--secure-port=0"]
    command = [program, f"--kubeconfig={server.kubeconfig}", "--leader-elect=false", *flags]
    process = Process(program.name, command, folder / "controllers.log", env={})
    await process.start(lambda: asyncio.sleep(0, True))
    try:
        yield
    finally:
        await process.kill()


async def add_users(world):
    """A kubeconfig for each kind of user. All but `admin` and `stranger` can view `vision`."""
    folder, admin = world.folder, world.admin

    def plugin(name, **status):
        (folder / f"{name}.json").write_text(json.dumps(status))
        config = {"apiVersion": "client.authentication.k8s.io/v1beta1", "command": sys.executable}
        return {"exec": config | {"args": ["-S", "-c", PLUGIN, str(folder / f"{name}.json")]}}

    world.token = await token_of(admin, "bob", "vision")
    pems = [(folder / name).read_text() for name in ("ada.crt", "ada.key")]
    users = {
        "admin": {"token": world.server.token},
        "stranger": {"token": await token_of(admin, "stranger")},
        "certificate": {"client-certificate": "ada.crt", "client-key": "ada.key"},
        "plugin": plugin("token", token=world.token),
        "plugin-certificate": plugin("pem", clientCertificateData=pems[0], clientKeyData=pems[1]),
        "impersonated": {"token": world.server.token, "as": "zoë" * 50, "as-groups": ["lab"]},
    }
    for name, user in users.items():
        config = yaml.safe_load(world.server.kubeconfig.read_text())
        config["users"][0]["user"] = user
        if name == "plugin-certificate":
            config["clusters"][0]["cluster"]["tls-server-name"] = "localhost"
        (folder / name).write_text(yaml.safe_dump(config))
    subjects = [{"kind": "User", "name": "ada"}, {"kind": "Group", "name": "lab"}]
    subjects.append({"kind": "ServiceAccount", "namespace": "vision", "name": "bob"})
    binding = {"roleRef": {"kind": "ClusterRole", "name": "view"}, "subjects": subjects}
    await admin.create(ROLE_BINDINGS, {"metadata": {"namespace": "vision", "name": "v"}, **binding})

    async def aggregated():
        return "namespaceusages" in str((await admin.get(CLUSTER_ROLES, "view"))["rules"])

    await eventually(aggregated)


async def start(world, user, *arguments):
    env = {"PATH": str(world.folder), "HOME": str(world.folder)}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return await asyncio.create_subprocess_exec(
        await find(KUBECTL), *arguments, env=env | {"KUBECONFIG": str(world.folder / user)}, **pipes
    )


async def kubectl(world, user, *arguments, status=0):
    """Its output, or if it must fail its error output."""
    child = await start(world, user, *arguments)
    out, err = await child.communicate()
    assert child.returncode == status, err.decode()
    return (err if status else out).decode()


async def queueledger(world, user, *arguments, status=0):
    return await kubectl(world, user, "queueledger", *arguments, status=status)


@asynccontextmanager
async def console(world, user):
    child = await start(world, user, "queueledger", "console", "--no-browser")
    try:
        link = (await asyncio.wait_for(child.stdout.readline(), 120)).decode().strip()
        assert link, await child.stderr.read()
        yield link, child
    finally:
        if child.returncode is None:
            child.terminate()
        await child.communicate()
    assert child.returncode == 0


def browser_at(link):
    return httpx.AsyncClient(base_url=link.partition("/sign-in")[0], trust_env=False, timeout=120)


def redeem(http, link, **headers):
    return http.post("/session", headers={"Authorization": f"Link {link.split('#')[1]}", **headers})


async def logged_in(cluster):
    user = (await cluster.create(SELF_REVIEWS, {}))["status"]["userInfo"]
    token = LoginToken.new(user["username"])
    await cluster.create(LOGINS, token.login(user))
    return token, user


@pytest.mark.parametrize("user", ["certificate", "plugin"])
async def test_a_viewer_sees_their_own_tenant_and_no_other(world, user):
    usage = await queueledger(world, user, "usage", "--month=2026-03")
    assert [line.split() for line in usage.splitlines()[1:2]] == [["vision", "1.00", "3.00"]]
    statement = await queueledger(world, user, "statement", "2026-03", "-o", "html")
    direct = await world.service.request(
        "GET", "/api/v1/statements/2026-03?output=html", token=world.token
    )
    assert statement == direct.text
    assert "waits" in await queueledger(world, user, "why", "vision/waits")
    assert "may not get" in await queueledger(world, user, "why", "speech/waits", status=1)
    async with console(world, user) as (link, _), browser_at(link) as http:
        await redeem(http, link)
        page = await http.get("/usage?month=2026-03")
    assert page.headers["Content-Type"].startswith("text/html")
    assert 'href="/console/queues"' in page.text
    for text in (usage, statement, page.text):
        assert ("vision" in text, "speech" in text) == (True, False)
    assert await world.admin.list(LOGINS) == []


async def test_other_kubeconfigs_and_a_token(world):
    month = "usage", "--month=2026-03", "-o", "csv"
    for arguments in (
        ("plugin-certificate", *month),
        ("impersonated", *month),
        ("admin", *month, f"--token={world.token}"),
    ):
        rows = (await queueledger(world, *arguments)).splitlines()[1:]
        assert [row.split(",")[0] for row in rows] == ["vision"]
    assert "in any namespace" in await queueledger(world, "stranger", *month, status=1)


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason=ABSENT)
async def test_a_browser_signs_in_and_out(world):
    async with console(world, "certificate") as (link, child), chromium() as browser:
        page, failed = await browser.new_page(), []
        page.on("response", lambda answer: answer.status >= 400 and failed.append(answer.url))
        await follow_link(page, link)
        assert (await page.inner_text("#caller"), failed) == ("ada", [])
        await page.click("#sign-out")
        await page.wait_for_selector("#sign-in")
        await follow_link(page, (await child.stdout.readline()).decode())
        assert await page.inner_text("#caller") == "ada"


async def test_the_local_console_needs_its_link_and_its_own_address(world):
    async with console(world, "certificate") as (link, _), browser_at(link) as http:
        form = await http.get("/usage")
        assert form.status_code == 401
        assert f'href="{CONSOLE_URL}/console/oidc/start' in form.text
        assert (await redeem(http, "#wrong")).status_code == 401
        assert (await redeem(http, link, Origin="http://127.0.0.1:1")).status_code == 403
        assert (await redeem(http, link)).is_success
        assert (await redeem(http, link)).status_code == 401
        assert (await http.get("/usage")).is_success
        assert (await http.get("/usage", headers={"Host": "site.example:80"})).status_code == 403
        assert (await http.get("/%2e%2e/api/v1/usage")).status_code == 404


async def test_the_local_console_outlives_its_logins(world):
    def pages():
        credentials = asyncio.run(load_credentials(world.folder / "certificate"))
        route = route_in(ApiServer(credentials, None))
        with console_proxy.ConsoleProxy(route, 0, print) as proxy:
            for _ in range(4):
                proxy.remote.expire()
                cookie = proxy.remote.cookie()
                with route.send("GET", "/console/queues", None, headers={"Cookie": cookie}) as page:
                    yield cookie, page.status_code

    answers = dict(await asyncio.to_thread(lambda: list(pages())))
    assert list(answers.values()) == [200] * 4
    assert await world.admin.list(LOGINS) == []


async def test_the_local_console_hangs_up_on_another_user(monkeypatch):
    with console_proxy.ConsoleProxy(Route(url="", token=None), 0, print) as proxy:
        url = f"http://{LOOPBACK}:{proxy.server_port}/"

        async def ask():
            async with httpx.AsyncClient(trust_env=False) as http:
                serving = asyncio.to_thread(proxy.handle_request)
                return (await asyncio.gather(http.get(url), serving))[0]

        assert (await ask()).status_code == 302
        monkeypatch.setattr(console_proxy, "peer_uid", lambda *_: os.geteuid() + 1)
        with pytest.raises(httpx.TransportError):
            await ask()


async def test_a_login_names_only_its_creator(world, monkeypatch):
    async def status(token, **headers):
        async with httpx.AsyncClient(verify=False, trust_env=False, timeout=60) as http:
            headers |= {"Queueledger-Authorization": f"Bearer {token}"}
            answer = await http.get(f"{world.service.url}/api/v1/budgets", headers=headers)
        return answer.status_code

    async with Cluster.connect(world.folder / "plugin") as bob:
        token, user = await logged_in(bob)
        for change in (
            {"username": "ada"},
            {"groups": [*user["groups"], "system:masters"]},
            {"groups": []},
            {"uid": "other"},
            {"extra": {}},
        ):
            forged = LoginToken.new(user["username"]).login(user | change)
            assert "must describe the user" in await refusal(bob.create(LOGINS, forged))
        assert "not one of" in await refusal(bob.create(LOGINS, LoginToken.new("ada").login(user)))
        large = LoginToken.new(user["username"]).login(user)
        large["metadata"]["annotations"] = {"a": "x" * 2000}
        assert "large metadata" in await refusal(bob.create(LOGINS, large))
        entry = {"operation": "Update", "apiVersion": LOGINS.api_version, "fieldsType": "FieldsV1"}
        entry["fieldsV1"] = {"f:metadata": {"f:labels": {"f:" + "x" * 100_000: {}}}}
        for manager in ("own", "other"):
            large["metadata"] |= {
                "annotations": {},
                "managedFields": [entry | {"manager": manager}],
            }
            creating = bob.request("POST", LOGINS.path(), large, params={"fieldManager": "own"})
            assert "own managedFields" in await refusal(creating)
        small = LoginToken.new(user["username"]).login(user)
        small["metadata"] |= {"labels": {"a": "b"}, "annotations": {"a": "b"}}
        small["metadata"]["name"] = token.name[:-1] + ("1" if token.name[-1] == "0" else "0")
        await bob.request("POST", LOGINS.path(), small, params={"dryRun": "All"})
        assert "forbidden" in await refusal(bob.list(LOGINS))
    async with Cluster.connect(world.folder / "certificate") as ada:
        assert "not one of" in await refusal(ada.delete(LOGINS, token.name))
    change = {"spec": {"user": {"username": "ada"}}}
    assert "cannot change" in await refusal(world.admin.patch(LOGINS, token.name, change))

    assert await status(token.text) == 200
    assert await status(LoginToken(token.name, "x" * 43).text) == 401
    assert await status("none", **{"X-Remote-User": "ada"}) == 401
    assert await checking.user_of(world.admin, token) == user
    later = time.time() + LIFETIME_SECONDS + 1
    monkeypatch.setattr(checking, "time", SimpleNamespace(time=lambda: later))
    assert await checking.user_of(world.admin, token) is None
    await world.admin.delete(LOGINS, token.name)


async def test_logins_that_were_left_behind_do_not_lock_their_user_out(world):
    async with Cluster.connect(world.folder / "certificate") as ada:
        user = (await ada.create(SELF_REVIEWS, {}))["status"]["userInfo"]
        for number in range(64):
            await ada.create(LOGINS, LoginToken(f"{b'ada'.hex()}-{number:02o}", "").login(user))
    assert "vision" in await queueledger(world, "certificate", "usage", "--month=2026-03")
    await world.admin.request("DELETE", LOGINS.path())


async def test_the_api_deletes_expired_logins_and_no_others(world, monkeypatch):
    monkeypatch.setattr(checking, "_PAGE_SIZE", 2)
    async with (
        Cluster.connect(world.folder / "certificate") as ada,
        Cluster.connect(world.folder / "api") as api,
    ):
        user = (await ada.create(SELF_REVIEWS, {}))["status"]["userInfo"]
        for number in range(5):
            await ada.create(LOGINS, LoginToken(f"{b'ada'.hex()}-{number:02o}", "").login(user))
        await checking.delete_expired(api)
        assert len(await world.admin.list(LOGINS)) == 5
        later = time.time() + LIFETIME_SECONDS + 1
        monkeypatch.setattr(checking, "time", SimpleNamespace(time=lambda: later))
        await checking.delete_expired(api)
    assert await world.admin.list(LOGINS) == []


async def results(world):
    return [each.result for each in await findings_of(logins(world.admin), "")]


async def test_no_login_counts_while_the_policy_only_warns(world):
    async def set_action(action):
        await world.admin.patch(POLICY_BINDINGS, POLICY, {"spec": {"validationActions": [action]}})
        await eventually(lambda: checking.is_policy_enforced(world.admin), action == "Deny")

    assert await results(world) == ["ok"]
    await set_action("Warn")
    try:
        assert "not in force" in await queueledger(world, "certificate", "usage", status=1)
        assert await results(world) == ["failed"]
        forged = LoginToken.new("root")
        async with Cluster.connect(world.folder / "certificate") as ada:
            await ada.create(LOGINS, forged.login({"username": "root"}))
    finally:
        await set_action("Deny")
    with pytest.raises(checking.UnguardedLoginError):
        await checking.user_of(world.admin, forged)
    await world.admin.delete(LOGINS, forged.name)
    assert "vision" in await queueledger(world, "certificate", "usage", "--month=2026-03")


@pytest.mark.slow
async def test_the_api_servers_limits_of_size_and_time_do_not_apply(world):
    """It gives other requests 3 MiB and 60 s."""
    child = await start(world, "admin", "queueledger", "import", "-", "--dry-run", "-o", "json")
    child.stdin.write(b"name,namespace,queue,start,end,cpu\n")
    for number in range(12_000):
        row = f"{number:0>250},vision,default,2025-03-01T09:00:00Z,2025-03-01T10:00:00Z,1\n"
        child.stdin.write(row.encode())
        if number % 1000 == 0:
            await child.stdin.drain()
            await asyncio.sleep(6)
    world.story.heartbeat(int(time.time()))
    await world.ledger.tell(world.story)
    out, err = await child.communicate(b"")
    assert child.returncode == 0, err
    assert json.loads(out)["rows"] == 12_000


async def test_an_export_arrives_whole(world, tmp_path):
    await queueledger(world, "admin", "audit", "export", str(tmp_path / "ledger.jsonl.gz"))
    assert (tmp_path / "ledger.jsonl.gz").stat().st_size


async def test_the_cluster_does_not_miss_a_stopped_service(world):
    admin, name = world.admin, await create_namespace(world.admin, "leaving")
    await admin.create(CONFIG_MAPS, {"metadata": {"namespace": name, "name": "content"}})
    await world.service.stop()
    try:
        assert "logins" in await kubectl(world, "certificate", "api-resources")
        await admin.delete(NAMESPACES, name)
        await eventually(lambda: admin.get(NAMESPACES, name), None)
        error = await queueledger(world, "certificate", "usage", status=1)
        assert "no answer from queueledger in cluster" in error
        assert await results(world) == ["warning"]
    finally:
        await world.service.start()


@pytest.mark.slow
async def test_install_and_uninstall_without_helm(world):
    """Last, since it takes the chart's objects apart."""
    admin, service = world.admin, world.service
    settings = Settings.model_construct(
        namespace=HOME, port=service.port, cert_dir=world.folder, data_dir=world.folder / "data"
    )
    bodies = login_objects(HOME, in_cluster(HOME))

    async def stored():
        return [await admin.get(resource_of(body), *place_of(body)) for body in bodies]

    def rights(objects):
        return [(each.get("rules"), each.get("subjects"), each.get("spec")) for each in objects]

    by_helm = rights(await stored())
    await uninstall(admin, Settings.model_construct(), backup=world.folder / "backup")
    assert not any(await stored())
    await eventually(lambda: admin.get(CRDS, LOGINS.crd_name), None)
    assert "is not installed in" in await queueledger(world, "certificate", "usage", status=1)

    await install(admin, settings)
    assert rights(await stored()) == by_helm
    assert "vision" in await queueledger(world, "certificate", "usage", "--month=2026-03")
    # A service outside the cluster is reached at its URL, under the certificate that is published.
    await install(admin, settings, url=f"https://{LOOPBACK}:{free_port()}")
    assert service.url in (await findings_of(logins(admin), ""))[0].detail
    assert "vision" in await queueledger(world, "certificate", "usage", "--month=2026-03")
