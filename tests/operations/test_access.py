"""Which cluster a command acts on, and who gets to see a token or a tenant's metrics."""

import asyncio
import inspect
import json
import os
import socket
import subprocess
import sys
import threading
import time
from functools import partial

import httpx
import psutil
import pytest
import yaml

from queueledger.cli import client as client_module
from queueledger.cli import routes
from queueledger.cli.client import Client
from queueledger.cli.local_peer import peer_uid
from queueledger.cli.main import app
from queueledger.domain.errors import QueueledgerError
from queueledger.embedded.process import LOOPBACK, free_port
from queueledger.installation.crds import install_crds
from queueledger.kube.client import Cluster
from queueledger.kube.resources import CRDS, NAMESPACE_QUEUES
from queueledger.runtime import probes
from queueledger.runtime.listening import listen
from queueledger.supervision import Supervisor
from tests.support.commands import ROOT
from tests.support.objects import GPU, create_namespace, run_pod, unique
from tests.support.service import PROGRAM, Service
from tests.support.waiting import eventually

# As `queueledger`, but with another default address, since tests may not take port 8470.
WITH_DEFAULT = (
    "import sys; from queueledger.cli import client, main; "
    "client.LOCAL_SERVER = sys.argv.pop(1); main.main()"
)
DEVICE_CODE = """
import json, pathlib, sys, time
print("Enter the code ABCD", file=sys.stderr, flush=True)
while not (token := pathlib.Path(sys.argv[1])).exists():
    time.sleep(0.05)
status = {"token": token.read_text()}
print(json.dumps({"apiVersion": "client.authentication.k8s.io/v1beta1", "status": status}))
"""


@pytest.fixture(scope="module")
async def service(new_api_server, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("access"), free_port()
    settings = {"metrics_port": port, "metrics_token_file": folder / "token"}
    async with new_api_server() as server, Service(server, folder, **settings) as running:
        running.metrics_url = f"http://{LOOPBACK}:{port}"
        yield running


@pytest.fixture
def kubeconfig(service, tmp_path):
    """Its current context is a cluster that does not answer."""
    config = yaml.safe_load(service.api_server.kubeconfig.read_text())
    plugin = {"apiVersion": "client.authentication.k8s.io/v1beta1", "command": sys.executable}
    plugin["args"] = ["-S", "-c", DEVICE_CODE, str(tmp_path / "signed-in")]
    users = {"device": {"exec": plugin}, "acting": {"token": "t", "as": "viewer"}}
    other = {"server": f"https://{LOOPBACK}:{free_port()}"}
    config["clusters"].append({"name": "other", "cluster": other})
    config["contexts"].append({"name": "other", "context": {"cluster": "other", "user": "sandbox"}})
    for name, user in users.items():
        config["users"].append({"name": name, "user": user})
        config["contexts"].append({"name": name, "context": {"cluster": "sandbox", "user": name}})
    (tmp_path / "kubeconfig").write_text(json.dumps(config | {"current-context": "other"}))
    return tmp_path / "kubeconfig"


def commands(parent=app, path=()):
    for name in parent:
        if not name.startswith("-"):
            if parent[name].default_command:
                yield " ".join((*path, name)), parent[name]
            yield from commands(parent[name], (*path, name))


def test_every_command_that_connects_takes_kubeconfig_and_context():
    connecting = {
        name: {flag for each in command.assemble_argument_collection() for flag in each.names}
        for name, command in commands()
        if name == "plan"
        or {"client", "flags"} & set(inspect.signature(command.default_command).parameters)
    }
    assert {"pending", "run", "uninstall", "audit export", "clusters retire"} <= set(connecting)
    assert not [
        name for name in connecting if not {"--kubeconfig", "--context"} <= connecting[name]
    ]
    sources = (ROOT / "service").rglob("*.py")
    assert not [path for path in sources if "settings.kubeconfig)" in path.read_text()]


def test_a_command_that_reads_the_api_or_the_stores_has_one_cluster(monkeypatch):
    monkeypatch.setenv("QUEUELEDGER_CONTEXT", "overridden")
    given = app.parse_args(["audit", "export", "f", "--context=c", "--kubeconfig=k"])[1].arguments
    for each in (given["client"], given["flags"]):
        assert (str(each.kubeconfig), each.context) == ("k", "c")


async def test_a_plugins_prompt_shows_while_it_waits(service, kubeconfig, tmp_path):
    env = {k: v for k, v in service.env.items() if k != "QUEUELEDGER_SERVER"}
    command = [sys.executable, "-c", WITH_DEFAULT, service.url, "clusters", "-o", "csv"]
    command += [f"--kubeconfig={kubeconfig}", "--context=device"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    child = await asyncio.create_subprocess_exec(*command, env=env, **pipes)
    try:
        assert await asyncio.wait_for(child.stderr.readline(), 120) == b"Enter the code ABCD\n"
    finally:
        (tmp_path / "draft").write_text(service.api_server.token)
        (tmp_path / "draft").rename(tmp_path / "signed-in")
        out, err = await child.communicate()
    assert (child.returncode, err) == (0, b"")
    assert out.startswith(b"cluster,")


async def test_the_default_service_answers_only_for_its_own_cluster(
    service, kubeconfig, monkeypatch
):
    def status(**flags):
        return asyncio.to_thread(Client(kubeconfig=str(kubeconfig), **flags).get, "/status")

    monkeypatch.setattr(client_module, "LOCAL_SERVER", service.url)
    assert "clusters" in await status(context="sandbox")
    with pytest.raises(QueueledgerError, match="does not run on the cluster at https://"):
        await status()
    with pytest.raises(QueueledgerError, match="impersonates"):
        await status(context="acting")
    assert "clusters" in await status(server=service.url)


def test_a_token_is_not_sent_to_a_plain_http_api_server(monkeypatch, tmp_path):
    monkeypatch.setattr(client_module, "LOCAL_SERVER", f"http://{LOOPBACK}:{free_port()}")
    with listen(LOOPBACK, 0, "") as listener:
        cluster = {"server": f"http://{LOOPBACK}:{listener.getsockname()[1]}"}
        config = {
            "clusters": [{"name": "plain", "cluster": cluster}],
            "contexts": [{"name": "plain", "context": {"cluster": "plain"}}],
        }
        (path := tmp_path / "kubeconfig").write_text(json.dumps(config))
        with pytest.raises(QueueledgerError, match="plain HTTP, so your token was not sent"):
            Client(token="secret", kubeconfig=str(path), context="plain").get("/status")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_another_users_listener_is_sent_nothing(monkeypatch, tmp_path):
    """root's own sockets are trusted, so root gives this one away. Others change the client."""
    owner, accepted = os.geteuid() or 65534, []

    def once_accepted(*arguments):
        accepted.append(listener.accept()[0])
        os.fchown(accepted[0].fileno(), owner, -1)
        return peer_uid(*arguments)

    with listen(LOOPBACK, 0, "") as listener:
        url = f"http://{LOOPBACK}:{listener.getsockname()[1]}"
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "none"))
        monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
        monkeypatch.setattr(client_module, "LOCAL_SERVER", url)
        monkeypatch.setattr(routes, "peer_uid", once_accepted)
        monkeypatch.setattr(os, "geteuid", lambda: owner + 1)
        with pytest.raises(QueueledgerError, match=rf"\(uid {owner}\), so your token was not sent"):
            Client(token="secret").get("/status")
    with accepted[0] as connection:
        assert connection.recv(1024) == b""


@pytest.mark.parametrize("host", [LOOPBACK, f"::ffff:{LOOPBACK}"])
def test_a_connection_has_no_owner_until_it_is_accepted(host):
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        listener.bind((host, 0))
        listener.listen()
        with socket.create_connection((LOOPBACK, listener.getsockname()[1])) as connection:
            assert peer_uid(connection, 0.1) is None
            with listener.accept()[0]:
                assert peer_uid(connection, 60) == os.geteuid()


def test_another_users_listener_is_not_waited_for(monkeypatch):
    owner = os.geteuid() or 65534
    with listen(LOOPBACK, 0, "") as listener:
        os.fchown(listener.fileno(), owner, -1)
        monkeypatch.setattr(os, "geteuid", lambda: owner + 1)
        with socket.create_connection(listener.getsockname()) as connection:
            assert peer_uid(connection, 5) == owner


def test_a_service_that_dies_while_starting_is_not_waited_for():
    listener = listen(LOOPBACK, 0, "")
    with socket.create_connection(listener.getsockname()) as connection:
        threading.Timer(0.1, listener.close).start()
        assert peer_uid(connection, float("inf")) is None
        assert peer_uid(connection, float("inf")) is None


async def test_a_restarted_api_stays_with_its_cluster(service, kubeconfig):
    path = service.api_server.kubeconfig
    original = path.read_text()
    path.write_text(kubeconfig.read_text())
    try:
        children = psutil.Process(service.process.pid).children()
        [api] = [each for each in children if "api_role" in " ".join(each.cmdline())]
        api.kill()
        await eventually(lambda: service.answers("/api/v1/status"))
    finally:
        path.write_text(original)


async def test_only_the_token_opens_the_metrics_port(service):
    async def get(path, token=None):
        headers = {} if token is None else {"Authorization": f"Bearer {token}".strip()}
        async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
            return await http.get(service.metrics_url + path, headers=headers)

    async def names_the_tenant(token):
        return namespace in (await get("/metrics", token)).text

    async with Cluster.connect(service.api_server.kubeconfig) as admin:
        namespace = await create_namespace(admin, unique("tenant"))
        await run_pod(admin, namespace, "pod", {GPU: "1"}, int(time.time()) - 10)
    assert (await get("/metrics", "")).status_code == 401
    for token in ("first", "rotated"):
        (service.folder / "token").write_text(f"{token}\n")
        await eventually(partial(names_the_tenant, token))
    for wrong in (None, "", "first", service.api_server.token):
        assert (await get("/metrics", wrong)).status_code == 401
    assert (await get("/healthz")).is_success
    assert (await get("/readyz?part=admission")).is_success
    assert namespace not in (await service.request("GET", "/metrics", token="")).text


async def test_scrapes_share_one_rendering(monkeypatch):
    renderings = []
    monkeypatch.setattr(probes, "_REUSE_SECONDS", 600)
    monkeypatch.setattr(probes, "generate_latest", lambda: renderings.append(1) or b"text")
    answer = probes.Probes(Supervisor(exit_on_fatal=True)).answer
    answers = await asyncio.gather(*(answer("/metrics") for _ in range(50)))
    assert ({each.body for each in answers}, len(renderings)) == ({b"text"}, 1)


async def at_a_terminal(service, typed, *arguments):
    keyboard, terminal = os.openpty()
    os.write(keyboard, typed)
    try:
        options = {"env": service.env, "stdin": terminal, "capture_output": True, "text": True}
        return await asyncio.to_thread(subprocess.run, [PROGRAM, *arguments], **options)
    finally:
        os.close(keyboard)
        os.close(terminal)


async def test_retiring_asks_first(service):
    done = await at_a_terminal(service, b"\n", "clusters", "retire", "test")
    assert 'About to retire cluster "test"' in done.stderr
    assert done.stderr.endswith("cancelled; nothing was changed\n")


async def test_uninstall_names_the_cluster_and_asks_first(service, kubeconfig):
    command = "uninstall", f"--kubeconfig={kubeconfig}", "--context=sandbox"
    async with Cluster.connect(service.api_server.kubeconfig) as admin:
        await install_crds(admin)
        declined = await at_a_terminal(service, b"n\n", *command)
        assert f'cluster "sandbox" at {service.api_server.url}' in declined.stderr
        assert (declined.returncode, declined.stdout) == (1, "")
        assert await admin.get(CRDS, NAMESPACE_QUEUES.crd_name)
        agreed = await at_a_terminal(service, b"y\n", *command)
        assert agreed.stdout.endswith("Uninstalled.\n"), agreed.stderr
        assert await admin.get(CRDS, NAMESPACE_QUEUES.crd_name) is None
    unasked = await at_a_terminal(service, b"n\n", *command, "--yes")
    assert (unasked.stdout, "Continue?" in unasked.stderr) == ("Uninstalled.\n", False)
