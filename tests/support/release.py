"""A Helm release on a real API server, with its pods run from the image or as processes.

There is no kubelet, so this does its part: it reads the workloads back, and starts each replica.
"""

import asyncio
import base64
import json
import os
import ssl
from collections import Counter
from contextlib import suppress
from functools import partial

import httpx

from queueledger.embedded.process import LOOPBACK, free_port
from queueledger.embedded.programs import find
from queueledger.kube.resources import (
    MUTATING_WEBHOOKS,
    SECRETS,
    VALIDATING_WEBHOOKS,
    Resource,
)
from queueledger.sandbox.programs import HELM
from queueledger.supervision import together
from tests.support.commands import ROOT, run
from tests.support.objects import SERVICE_ACCOUNTS
from tests.support.pods import NAMESPACE, POSTGRES, ImagePod, Pod
from tests.support.service import Service

CHART = ROOT / "deploy" / "helm" / "queueledger"
DEPLOYMENTS = Resource("apps/v1", "Deployment", "deployments")
STATEFUL_SETS = Resource("apps/v1", "StatefulSet", "statefulsets")
SERVICES = Resource("v1", "Service", "services")
OTHER_HOST = "127.0.0.2"
"""The source address of connections through a Service, so that a pod sees them as remote."""


async def helm(*arguments, values=None, kubeconfig=os.devnull, check=True):
    given = [] if values is None else ["--values=-"]
    env = {**os.environ, "KUBECONFIG": str(kubeconfig)}
    command = [await find(HELM), *arguments, *given]
    return await run(*command, env=env, stdin=json.dumps(values), check=check)


async def create_secret(cluster, name, **files):
    data = {key.replace("_", "."): text for key, text in files.items()}
    body = {"metadata": {"namespace": NAMESPACE, "name": name}, "stringData": data}
    await cluster.create(SECRETS, body)
    return name


class Release(Service):
    """It answers like a `Service`, through stand-ins for the chart's Services."""

    def __init__(self, api_server, cluster, folder, values, image=None):
        super().__init__(api_server, folder, namespace=NAMESPACE)
        self.url = self.env["QUEUELEDGER_SERVER"] = f"https://{LOOPBACK}:{self.port}"
        self.authority = self.folder / "ca.crt"
        self.env["QUEUELEDGER_CA_FILE"] = str(self.authority)
        self.cluster = cluster
        self.image = image
        quick = {"watch_seconds": 1, "refresh_seconds": 1, "seal_seconds": 0}
        self.values = {
            "clusterName": "test",
            **values,
            "settings": quick | values.get("settings", {}),
        }
        self.pods, self.past = [], []
        self._ports = {
            "queueledger-api": self.port,
            "queueledger-admission": free_port(),
            POSTGRES: free_port(),
        }
        self.database_address = f"{LOOPBACK}:{self._ports[POSTGRES]}"
        self._services, self._proxies = {}, []

    async def helm(self, *arguments, **options):
        kubeconfig = self.api_server.kubeconfig
        return await helm(*arguments, f"--namespace={NAMESPACE}", kubeconfig=kubeconfig, **options)

    async def install(self, *flags, chart=CHART):
        await self.helm("upgrade", "--install", "queueledger", chart, *flags, values=self.values)

    async def secret(self, name):
        stored = await self.cluster.get(SECRETS, name, NAMESPACE)
        return {key: base64.b64decode(value) for key, value in stored.get("data", {}).items()}

    async def token_of(self, account):
        path = SERVICE_ACCOUNTS.path(NAMESPACE, account, "token")
        return (await self.cluster.request("POST", path, {"spec": {}}))["status"]["token"]

    async def _fill_token_secrets(self):
        """As the controller manager does."""
        selector = "type=kubernetes.io/service-account-token"
        for secret in await self.cluster.list(SECRETS, NAMESPACE, fieldSelector=selector):
            if not secret.get("data"):
                account = secret["metadata"]["annotations"]["kubernetes.io/service-account.name"]
                secret["stringData"] = {"token": await self.token_of(account)}
                await self.cluster.replace(SECRETS, secret)

    async def start(self):
        self.authority.write_bytes((await self.secret("queueledger-api-tls"))["ca.crt"])
        for service, port in self._ports.items():
            self._proxies.append(
                await asyncio.start_server(partial(self._relay, service), LOOPBACK, port)
            )
        await self.follow_release()

    async def follow_release(self):
        """Read the Services and workloads again, and start the pods that are missing."""
        services = await self.cluster.list(SERVICES, NAMESPACE)
        self._services = {each["metadata"]["name"]: each["spec"] for each in services}
        await self._route_webhooks()
        await self._fill_token_secrets()
        specs = {
            each["metadata"]["name"]: each["spec"]
            for resource in (DEPLOYMENTS, STATEFUL_SETS)
            for each in await self.cluster.list(resource, NAMESPACE)
        }
        self.templates = {name: spec["template"] for name, spec in specs.items()}
        wanted = Counter({name: spec["replicas"] for name, spec in specs.items()})
        missing = wanted - Counter(pod.workload for pod in self.pods)
        await together(*map(self.add, missing.elements()))

    async def __aenter__(self):
        try:
            await self.start()
        except BaseException:
            await self.stop()
            raise
        return self

    async def __aexit__(self, kind, *_):
        await self.stop()
        if kind is not None:
            print(self.logs()[-20_000:])

    async def stop(self):
        await asyncio.gather(*(pod.process.stop() for pod in self.past if pod.process))
        for proxy in self._proxies:
            proxy.close()

    async def add(self, workload):
        pod = (ImagePod if self.image else Pod)(self, workload)
        self.past.append(pod)
        await pod.start()
        self.pods.append(pod)
        return pod

    async def remove(self, pod, *, crash=False):
        self.pods.remove(pod)
        if crash:
            await pod.process.kill()
        else:
            await pod.process.stop()
            assert await pod.process.wait() == 0

    def running(self, role):
        return [pod for pod in self.pods if role in pod.roles]

    @property
    def database(self):
        [pod] = [pod for pod in self.pods if pod.workload == POSTGRES]
        return pod

    async def leader(self, role):
        for pod in self.running(role):
            if f'queueledger_leading{{role="{role}"}} 1' in await pod.metrics():
                return pod
        return None

    def logs(self):
        return "".join(pod.log.read_text() for pod in self.past if pod.log.exists())

    async def request(self, method, path, *, token=None, **options):
        token = self.api_server.token if token is None else token
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        trusted = ssl.create_default_context(cafile=self.authority)
        async with httpx.AsyncClient(verify=trusted, trust_env=False, timeout=120) as http:
            return await http.request(method, self.url + path, headers=headers, **options)

    async def _route_webhooks(self):
        """The API server still checks the certificate against the Service's own name."""
        port = self._ports["queueledger-admission"]
        unset = dict.fromkeys(("clusterIP", "clusterIPs", "ipFamilies", "ipFamilyPolicy"))
        spec = {"type": "ExternalName", "externalName": LOOPBACK, **unset}
        await self.cluster.patch(
            SERVICES, "queueledger-admission", {"spec": spec}, namespace=NAMESPACE
        )
        for resource in (MUTATING_WEBHOOKS, VALIDATING_WEBHOOKS):
            for configuration in await self.cluster.list(resource):
                for webhook in configuration["webhooks"]:
                    webhook["clientConfig"]["service"]["port"] = port
                await self.cluster.replace(resource, configuration)

    async def _relay(self, service, reader, writer):
        spec = self._services[service]

        async def copy(source, target):
            with suppress(OSError):
                while chunk := await source.read(65536):
                    target.write(chunk)
                    await target.drain()
            target.close()

        for pod in self.pods:
            if spec["selector"].items() <= pod.labels.items():
                port = pod.ports[spec["ports"][0]["targetPort"]]
                with suppress(OSError):
                    back, forth = await asyncio.open_connection(
                        LOOPBACK, port, local_addr=(OTHER_HOST, 0)
                    )
                    await asyncio.gather(copy(reader, forth), copy(back, writer))
                break
        writer.close()
