"""We and the real kubectl, given the same kubeconfigs, send the same request to the same server."""

import asyncio
import json
import os
import ssl
import subprocess
import sys
from base64 import b64encode
from dataclasses import dataclass, field

import pytest
from aiohttp import web

from queueledger.domain.errors import FatalError
from queueledger.embedded.process import LOOPBACK, free_port
from queueledger.embedded.programs import find
from queueledger.kube.client import Cluster
from queueledger.sandbox.certificates import loopback_certificate
from queueledger.sandbox.programs import KUBECTL

PLUGIN = f"""#!{sys.executable} -S
import json, os, sys
request = json.loads(os.environ["KUBERNETES_EXEC_INFO"])
with open(os.environ["REQUESTS"], "a") as requests:
    print(json.dumps([request, sys.argv[1:]]), file=requests)
print(json.dumps({{**request, "status": json.loads(os.environ["STATUS"])}}))
"""


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    return loopback_certificate(tmp_path_factory.mktemp("keys"), "both-ends")


@pytest.fixture(scope="module")
async def servers(keys):
    """By name, the URLs of servers that answer with who they are and who asked."""
    ports = {name: free_port() for name in ("staging", "production", "plain")}

    async def answer(request):
        port = request.transport.get_extra_info("sockname")[1]
        told = [request.headers.get("Authorization", "").removeprefix("Bearer ")]
        told += ["certificate"] if request.transport.get_extra_info("peercert") else []
        headers = ((name.lower(), value) for name, value in request.headers.items())
        told += sorted(f"{k[12:]}={v}" for k, v in headers if k.startswith("impersonate-"))
        server = next(name for name in ports if ports[name] == port)
        return web.json_response({"seen": " ".join([server, *filter(None, told)])})

    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=keys.certificate)
    tls.load_cert_chain(keys.certificate, keys.key)
    tls.verify_mode = ssl.CERT_OPTIONAL
    runner = web.ServerRunner(web.Server(answer))
    await runner.setup()
    urls = {}
    for name, port in ports.items():
        secure = name != "plain"
        await web.TCPSite(runner, LOOPBACK, port, ssl_context=tls if secure else None).start()
        urls[name] = f"{'https' if secure else 'http'}://{LOOPBACK}:{port}"
    yield urls
    await runner.cleanup()


def config(current=None, *, clusters=(), users=(), contexts=()):
    """Each section is pairs of a name and its content. A server is given by its name."""
    return {
        "apiVersion": "v1",
        "kind": "Config",
        **({} if current is None else {"current-context": current}),
        "clusters": [{"name": name, "cluster": {"server": at}} for name, at in clusters] or None,
        "users": [{"name": name, "user": user} for name, user in users] or None,
        "contexts": [{"name": n, "context": {"cluster": c, "user": u}} for n, c, u in contexts],
    }


def whole(server, user, name=None):
    name = name or server
    sections = {"clusters": [(name, server)], "users": [(name, user)]}
    return config(name, contexts=[(name, name, name)], **sections)


def plugin(status, **more):
    return {
        "apiVersion": "client.authentication.k8s.io/v1",
        "command": "./plugin",
        "interactiveMode": "IfAvailable",
        "env": [{"name": "STATUS", "value": json.dumps(status)}],
        **more,
    }


STAGING, PRODUCTION = whole("staging", {"token": "sam"}), whole("production", {"token": "pat"})
BOTH = {"a": STAGING, "b": PRODUCTION}
CERTIFICATE = {"client-certificate": "tls.crt", "client-key": "tls.key"}
TOKEN_PLUGIN = plugin({"token": "plugin"})


@dataclass
class Case:
    expected: str | None
    """The server and what it was told of the user. None if both must refuse."""
    files: dict
    variable: str = "a:b"
    flags: dict = field(default_factory=dict)


def user_case(expected, user):
    return Case(expected and f"staging {expected}", {"own/a": whole("staging", user)}, "own/a")


CASES = {
    "the first current context": Case("staging sam", BOTH),
    "the same files reversed": Case("production pat", BOTH, "b:a"),
    "an empty current context": Case(
        "production pat", BOTH | {"a": STAGING | {"current-context": ""}}
    ),
    "missing, empty and repeated files": Case("production pat", BOTH | {"e": ""}, "no::e:b:a:b"),
    "a file with only a current context": Case(
        "production pat", BOTH | {"c": {"current-context": "production"}}, "c:a:b"
    ),
    "the same names in both files": Case(
        "staging sam",
        {"a": whole("staging", {"token": "sam"}, "x"), "b": whole("production", CERTIFICATE, "x")},
    ),
    "a context that spans files": Case(
        "production sam",
        BOTH | {"c": config("mix", contexts=[("mix", "production", "staging")])},
        "c:a:b",
    ),
    "--context": Case("production pat", BOTH, flags={"context": "production"}),
    "--kubeconfig": Case("production pat", BOTH, flags={"kubeconfig": "b"}),
    "--kubeconfig is not merged": Case(None, BOTH, flags={"kubeconfig": "b", "context": "staging"}),
    "--kubeconfig is not a list": Case(None, BOTH, flags={"kubeconfig": "a:b"}),
    "an unknown --context": Case(None, BOTH, flags={"context": "stagin"}),
    "an unknown current context": Case(None, BOTH | {"a": STAGING | {"current-context": "gone"}}),
    "a broken file": Case(None, BOTH | {"b": "users: ["}),
    "a name defined twice": Case(None, {"a": STAGING | {"users": STAGING["users"] * 2}}),
    "the home folder": Case("production pat", {".kube/config": PRODUCTION}, ""),
    "KUBECONFIG before the home folder": Case(
        "staging sam", {"a": STAGING, ".kube/config": PRODUCTION}
    ),
    "paths beside their own file": Case(
        "staging from-own certificate",
        {
            "a": STAGING | {"users": None},
            "own/b": config(users=[("staging", {"tokenFile": "token", **CERTIFICATE})]),
        },
        "a:own/b",
    ),
    "plain HTTP": Case("plain", {"a": whole("plain", {"token": "sam"})}),
    "a token file before a token": user_case("from-own", {"token": "sam", "tokenFile": "token"}),
    "null fields": user_case("plugin", {"token": None, "exec": TOKEN_PLUGIN | {"args": None}}),
    "a token before a plugin": user_case("sam", {"token": "sam", "exec": TOKEN_PLUGIN}),
    "a certificate before a plugin": user_case("certificate", CERTIFICATE | {"exec": TOKEN_PLUGIN}),
    "a plugin": user_case("plugin", {"exec": TOKEN_PLUGIN | {"args": ["--for", "a b"]}}),
    "a plugin that is told the cluster": user_case(
        "plugin", {"exec": TOKEN_PLUGIN | {"provideClusterInfo": True}}
    ),
    "a plugin's certificate": user_case(
        "certificate", {"exec": plugin({"clientCertificateData": "CRT", "clientKeyData": "KEY"})}
    ),
    "a plugin that gives nothing": user_case(None, {"exec": plugin({})}),
    "a plugin that needs a terminal": user_case(
        None, {"exec": TOKEN_PLUGIN | {"interactiveMode": "Always"}}
    ),
    "impersonation": user_case(
        "sam extra-example.com%2fwhy=test group=a group=b uid=7 user=viewer",
        {"token": "sam", "as": "viewer", "as-uid": "7", "as-groups": ["a", "b"]}
        | {"as-user-extra": {"example.com/why": ["test"]}},
    ),
}


def write(path, content, servers, keys):
    """With a token file, a certificate and a plugin beside it."""
    folder = path.parent
    folder.mkdir(exist_ok=True)
    beside = {"token": f"from-{folder.name}\n", "plugin": PLUGIN}
    beside |= {"tls.crt": keys.certificate.read_text(), "tls.key": keys.key.read_text()}
    for name, text in beside.items():
        (folder / name).write_text(text)
    (folder / "plugin").chmod(0o700)
    if isinstance(content, dict):
        content = json.loads(json.dumps(content))
        for entry in content.get("clusters") or ():
            entry["cluster"] = {
                "server": servers[entry["cluster"]["server"]],
                "certificate-authority": "tls.crt",
                "extensions": [
                    {"name": "client.authentication.k8s.io/exec", "extension": {"a": 1}}
                ],
            }
        content = json.dumps(content)
        for mark, name in (("CRT", "tls.crt"), ("KEY", "tls.key")):
            content = content.replace(mark, beside[name].replace("\n", r"\\n"))
    path.write_text(content)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
async def test_we_choose_as_kubectl_does(case, servers, keys, tmp_path, monkeypatch):
    kubectl = await find(KUBECTL)
    for name, content in case.files.items():
        write(tmp_path / name, content, servers, keys)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setattr(os, "isatty", lambda _: False)
    for name, value in {"HOME": tmp_path, "KUBECONFIG": case.variable, "no_proxy": "*"}.items():
        monkeypatch.setenv(name, str(value))
    requests = {who: tmp_path / f"requests-of-{who}" for who in ("kubectl", "us")}

    monkeypatch.setenv("REQUESTS", str(requests["kubectl"]))
    command = [kubectl, "get", "--raw=/who", *(f"--{k}={v}" for k, v in case.flags.items())]
    done = await asyncio.to_thread(subprocess.run, command, input=b"", capture_output=True)
    theirs = None if done.returncode else json.loads(done.stdout)["seen"]

    monkeypatch.setenv("REQUESTS", str(requests["us"]))
    try:
        async with Cluster.connect(**case.flags) as cluster:
            ours = (await cluster.request("GET", "/who"))["seen"]
    except FatalError:
        ours = None

    assert ours == theirs == case.expected, done.stderr
    asked = [
        path.exists() and json.loads(path.read_text().split("\n")[0]) for path in requests.values()
    ]
    assert asked[0] == asked[1]
    if "provideClusterInfo" in json.dumps(case.files):
        authority = b64encode(keys.certificate.read_bytes()).decode()
        assert asked[1][0]["spec"]["cluster"]["certificate-authority-data"] == authority


async def test_in_a_pod_a_kubeconfig_comes_before_the_service_account(
    servers, keys, tmp_path, monkeypatch
):
    write(tmp_path / ".kube" / "config", STAGING, servers, keys)
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", LOOPBACK)
    async with Cluster.connect() as cluster:
        assert await cluster.request("GET", "/who") == {"seen": "staging sam"}
