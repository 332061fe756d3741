"""Staying authenticated, and being throttled, against a server of the test's own."""

import asyncio
import json
import ssl
import sys
from base64 import b64encode
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import pytest
import yaml
from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from kubernetes_asyncio.config import incluster_config

from queueledger.domain.errors import FatalError
from queueledger.embedded.process import LOOPBACK, free_port
from queueledger.kube import credentials
from queueledger.kube.client import ApiError, Cluster
from queueledger.kube.kubeconfig import select_context
from queueledger.sandbox.certificates import loopback_certificate
from tests.support.objects import token_of, unique

DAY = timedelta(days=1)
PLUGIN = """
import json, pathlib, sys
status = {"token": pathlib.Path(sys.argv[1]).read_text()}
status["expirationTimestamp"] = "2099-01-01T00:00:00Z"
version = "client.authentication.k8s.io/v1"
print(json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status}))
"""


async def whoami(client):
    path = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
    answer = await client.request("POST", path, {})
    return answer["status"]["userInfo"]["username"].rpartition(":")[2]


def kubeconfig_with(api_server, folder, user, server=None):
    config = yaml.safe_load(api_server.kubeconfig.read_text())
    config["users"][0]["user"] = user
    config["clusters"][0]["cluster"]["server"] = server or api_server.url
    (folder / "kubeconfig").write_text(json.dumps(config))
    return folder / "kubeconfig"


def plugin(token):
    version = "client.authentication.k8s.io/v1"
    arguments = ["-S", "-c", PLUGIN, str(token)]
    return {"exec": {"apiVersion": version, "command": sys.executable, "args": arguments}}


@pytest.mark.parametrize("source", ["pod", "file"])
async def test_a_rotated_token_is_taken_up(api_server, cluster, tmp_path, monkeypatch, source):
    monkeypatch.setattr(credentials, "_REFRESH_SECONDS", 0)
    token, kubeconfig = tmp_path / "token", None
    if source == "pod":
        monkeypatch.delenv("KUBECONFIG", raising=False)
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", LOOPBACK)
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(api_server.port))
        monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(token))
        monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(api_server.certificate))
    else:
        kubeconfig = kubeconfig_with(api_server, tmp_path, {"tokenFile": str(token)})
    first, second = unique("first"), unique("second")
    token.write_text(await token_of(cluster, first) + "\n")
    async with Cluster.connect(kubeconfig) as client:
        assert await whoami(client) == first
        token.write_text(await token_of(cluster, second))
        assert await whoami(client) == second
        token.unlink()
        assert await whoami(client) == second


async def test_a_plugin_runs_again_when_its_token_is_refused(api_server, cluster, tmp_path):
    token, account = tmp_path / "token", unique("account")
    token.write_text("revoked")
    async with Cluster.connect(kubeconfig_with(api_server, tmp_path, plugin(token))) as client:
        with pytest.raises(ApiError, match="401"):
            await whoami(client)
        token.write_text(await token_of(cluster, account))
        client.configuration.refresh_api_key_hook._loaded_at -= 2
        assert await whoami(client) == account


async def test_unusable_credentials_are_explained_without_being_quoted(api_server, tmp_path):
    missing = plugin("")
    missing["exec"]["command"] = str(tmp_path / "no-such-plugin")
    with pytest.raises(FatalError, match="no-such-plugin"):
        await credentials.load_credentials(kubeconfig_with(api_server, tmp_path, missing))
    (tmp_path / "broken").write_text("token: the-token: [")
    with pytest.raises(FatalError, match=r"\(it is not valid YAML\)"):
        await credentials.load_credentials(tmp_path / "broken")


async def test_a_throttled_request_is_sent_again_when_the_server_says(
    api_server, tmp_path, monkeypatch
):
    answers = [web.Response(status=429, headers={"Retry-After": str(n)}) for n in (7, 3600)]
    answers.append(web.json_response({"done": True}))

    async def answer(_request):
        return answers.pop(0)

    async def sleep(seconds, real_sleep=asyncio.sleep):
        if asyncio.current_task() is not requester:
            return await real_sleep(seconds)
        return waits.append(seconds)

    requester = asyncio.current_task()
    monkeypatch.setattr(asyncio, "sleep", sleep)
    runner, port, waits = web.ServerRunner(web.Server(answer)), free_port(), []
    await runner.setup()
    await web.TCPSite(runner, LOOPBACK, port).start()
    kubeconfig = kubeconfig_with(api_server, tmp_path, {}, f"http://{LOOPBACK}:{port}")
    try:
        async with Cluster.connect(kubeconfig) as client:
            response = await client.open("GET", "/")
            assert await response.json() == {"done": True}
    finally:
        await runner.cleanup()
    assert list(filter(None, waits)) == [7, 30]


@pytest.mark.parametrize(("exempt", "reached"), [("", "proxy"), (LOOPBACK, "server")])
async def test_the_proxy_variables_count_and_netrc_does_not(
    api_server, tmp_path, monkeypatch, exempt, reached
):
    ports = {"proxy": free_port(), "server": free_port()}

    async def answer(request):
        port = request.transport.get_extra_info("sockname")[1]
        return web.json_response({"port": port, "token": request.headers.get("Authorization")})

    (tmp_path / "netrc").write_text("default login somebody password something\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("http_proxy", f"http://{LOOPBACK}:{ports['proxy']}")
    monkeypatch.setenv("no_proxy", exempt)
    runner = web.ServerRunner(web.Server(answer))
    await runner.setup()
    for port in ports.values():
        await web.TCPSite(runner, LOOPBACK, port).start()
    url = f"http://{LOOPBACK}:{ports['server']}"
    try:
        async with Cluster.connect(
            kubeconfig_with(api_server, tmp_path, {"token": "t"}, url)
        ) as client:
            # Like kubectl, we send no credentials over plain HTTP.
            assert await client.request("GET", "/") == {"port": ports[reached], "token": None}
    finally:
        await runner.cleanup()


async def test_a_ca_without_a_key_identifier_is_accepted_as_kubectl_does(api_server, tmp_path):
    async def answer(_request):
        return web.json_response({"done": True})

    def signed(name, key, extension):
        subject = x509.Name.from_rfc4514_string(f"CN={name}")
        issuer, now = x509.Name.from_rfc4514_string("CN=ca"), datetime.now(UTC)
        builder = x509.CertificateBuilder(
            issuer, subject, key.public_key(), x509.random_serial_number(), now - DAY, now + DAY
        )
        certificate = builder.add_extension(extension, True).sign(ca_key, hashes.SHA256())
        return certificate.public_bytes(Encoding.PEM)

    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    names = x509.SubjectAlternativeName([x509.IPAddress(ip_address(LOOPBACK))])
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    (tmp_path / "server.pem").write_bytes(signed("server", key, names) + private)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.pem")
    runner, port = web.ServerRunner(web.Server(answer)), free_port()
    await runner.setup()
    await web.TCPSite(runner, LOOPBACK, port, ssl_context=context).start()
    kubeconfig = kubeconfig_with(api_server, tmp_path, {}, f"https://{LOOPBACK}:{port}")
    try:
        async with Cluster.connect(kubeconfig) as stranger:
            with pytest.raises(ssl.SSLCertVerificationError):
                await stranger.request("GET", "/")
        config = json.loads(kubeconfig.read_text())
        authority = b64encode(signed("ca", ca_key, x509.BasicConstraints(True, None))).decode()
        config["clusters"][0]["cluster"]["certificate-authority-data"] = authority
        kubeconfig.write_text(json.dumps(config))
        async with Cluster.connect(kubeconfig) as client:
            assert await client.request("GET", "/") == {"done": True}
    finally:
        await runner.cleanup()


async def test_a_refresh_token_goes_only_to_a_verified_issuer(api_server, tmp_path):
    files, port, received = loopback_certificate(tmp_path, "issuer"), free_port(), []
    issuer = f"https://{LOOPBACK}:{port}"

    async def answer(request):
        received.extend((await request.post()).getall("refresh_token", []))
        tokens = {"id_token": "renewed", "refresh_token": "next"}
        return web.json_response({"token_endpoint": f"{issuer}/token", **tokens})

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(files.certificate, files.key)
    runner = web.ServerRunner(web.Server(answer))
    await runner.setup()
    await web.TCPSite(runner, LOOPBACK, port, ssl_context=context).start()
    expired = f"e30.{b64encode(b'{"exp": 1}').decode().rstrip('=')}.e30"
    config = {"idp-issuer-url": issuer, "client-id": "c", "id-token": expired, "refresh-token": "r"}
    user = {"auth-provider": {"name": "oidc", "config": config}}
    try:
        with pytest.raises(FatalError, match="CERTIFICATE_VERIFY_FAILED"):
            await credentials.load_credentials(kubeconfig_with(api_server, tmp_path, user))
        assert not received
        config["idp-certificate-authority"] = str(files.certificate)
        path = kubeconfig_with(api_server, tmp_path, user)
        loaded = await credentials.load_credentials(path)
        assert (loaded.api_key["BearerToken"], received) == ("Bearer renewed", ["r"])
        saved = select_context(path, None).user.auth_provider["config"]
        assert saved == config | {"id-token": "renewed", "refresh-token": "next"}
        assert not list(tmp_path.glob("*.lock"))
    finally:
        await runner.cleanup()
