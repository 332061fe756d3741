"""A Helm release on a real API server, with its pods run as processes.

There is no kubelet, so this does its part: it reads the workloads back, resolves their Secrets
and volumes, and starts each replica with the chart's arguments and its service account's token.
Only ports, addresses and the volumes' paths differ from a pod's.
"""

import asyncio
import base64
import json
import os
import re
import shutil
import signal
import ssl
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import httpx

from queueledger.embedded.process import LOOPBACK, Process, free_port, is_listening
from queueledger.embedded.programs import find
from queueledger.kube.resources import (
    MUTATING_WEBHOOKS,
    SECRETS,
    VALIDATING_WEBHOOKS,
    Resource,
)
from queueledger.sandbox.programs import HELM
from queueledger.supervision import together
from tests.support.objects import SERVICE_ACCOUNTS, unique
from tests.support.service import PROGRAM, Service
from tests.support.waiting import eventually

ROOT = Path(__file__).resolve().parents[2]
CHART = ROOT / "deploy" / "helm" / "queueledger"
NAMESPACE = "ledger"
DEPLOYMENTS = Resource("apps/v1", "Deployment", "deployments")
STATEFUL_SETS = Resource("apps/v1", "StatefulSet", "statefulsets")
SERVICES = Resource("v1", "Service", "services")
POSTGRES = "queueledger-postgres"
METRICS = "queueledger-metrics"
OTHER_HOST = "127.0.0.2"
"""The source address of connections through a Service, so that a pod sees them as remote."""


async def run(*command, env=None, stdin="", check=True):
    """The output of a command, or with its error output if it fails and may."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    child = await asyncio.create_subprocess_exec(*command, env=env, **pipes)
    out, err = (stream.decode() for stream in await child.communicate(stdin.encode()))
    assert (child.returncode == 0) == check, out + err
    return out if check else out + err


async def helm(*arguments, values=None, kubeconfig=os.devnull, check=True):
    given = [] if values is None else ["--values=-"]
    env = {**os.environ, "KUBECONFIG": str(kubeconfig)}
    command = [await find(HELM), *arguments, *given]
    return await run(*command, env=env, stdin=json.dumps(values), check=check)


def one_pod_chart(folder):
    """The chart with the workload and the default values of version 0.1."""
    chart, saved = shutil.copytree(CHART, folder / "chart"), ROOT / "tests" / "deploy" / "one_pod"
    for name in ("accounts.yaml", "deployments.yaml", "network.yaml", "postgres.yaml", "NOTES.txt"):
        (chart / "templates" / name).unlink()
    shutil.copy(saved / "objects.yaml", chart / "templates")
    shutil.copy(saved / "values.yaml", chart)
    return chart


async def create_secret(cluster, name, **files):
    data = {key.replace("_", "."): text for key, text in files.items()}
    body = {"metadata": {"namespace": NAMESPACE, "name": name}, "stringData": data}
    await cluster.create(SECRETS, body)
    return name


class Pod:
    def __init__(self, release, workload):
        template = release.templates[workload]
        self.release = release
        self.workload = workload
        self.labels = template["metadata"]["labels"]
        self.spec = template["spec"]
        [self.container] = self.spec["containers"]
        self.roles = re.findall(r"--role=(\w+)", " ".join(self.container["args"]))
        self.folder = release.folder / unique(self.spec["serviceAccountName"])
        self.log = self.folder / "log"
        self.ports = {each["name"]: free_port() for each in self.container["ports"]}
        self.mounts = {}
        self.process = None

    async def start(self):
        self.folder.mkdir()
        await eventually(self._has_its_secrets, seconds=180)
        await self._mount()
        self.env = await self._environment()
        service, stand_in = f"{POSTGRES}.{NAMESPACE}.svc:5432", self.release.database_address
        command = [PROGRAM, *(each.replace(service, stand_in) for each in self.container["args"])]
        self.process = Process("a pod", command, self.log, self.env, stop_deadline_s=40)
        await self.process.start(lambda: self.passes("readinessProbe"))

    async def get(self, path, *, public=False, headers=None):
        port = self.env["QUEUELEDGER_PORT"] if public else self.ports["metrics"]
        async with httpx.AsyncClient(verify=False, trust_env=False, timeout=30) as http:
            return await http.get(f"http://{LOOPBACK}:{port}{path}", headers=headers)

    async def passes(self, probe):
        if action := self.container[probe].get("exec"):
            quiet = asyncio.subprocess.DEVNULL
            child = await asyncio.create_subprocess_exec(
                *action["command"], env=self.env, stdout=quiet
            )
            return await child.wait() == 0
        request = self.container[probe]["httpGet"]
        assert request["port"] == "metrics"
        if not await is_listening(self.ports["metrics"]):
            return False
        return (await self.get(request["path"])).is_success

    async def metrics(self):
        token = (await self.release.secret(METRICS))["token"].decode()
        return (await self.get("/metrics", headers={"Authorization": f"Bearer {token}"})).text

    async def exec(self, *arguments, check=True):
        return await run(PROGRAM, *arguments, env=self.env, check=check)

    async def _has_its_secrets(self):
        """A kubelet does not start a container until they exist."""
        keys = (each.get("valueFrom", {}).get("secretKeyRef") for each in self.container["env"])
        return all([key["key"] in await self.release.secret(key["name"]) for key in keys if key])

    async def _mount(self):
        volumes = {volume["name"]: volume for volume in self.spec["volumes"]}
        for mount in self.container["volumeMounts"]:
            volume, folder = volumes[mount["name"]], self.folder / mount["name"]
            if claim := volume.get("persistentVolumeClaim"):
                folder = self.release.folder / claim["claimName"]
            folder.mkdir(exist_ok=True)
            if secret := volume.get("secret"):
                for key, content in (await self.release.secret(secret["secretName"])).items():
                    (folder / key).write_bytes(content)
            elif claim and not any(folder in pod.mounts.values() for pod in self.release.pods):
                for path in folder.rglob("*"):  # As an fsGroup does.
                    with suppress(FileNotFoundError):  # A killed pod's server may be exiting.
                        path.chmod(path.stat().st_mode | (0o2770 if path.is_dir() else 0o660))
            if "emptyDir" not in volume:
                self.mounts[mount["mountPath"]] = folder

    async def _environment(self):
        env = {}
        for variable in self.container["env"]:
            value = variable.get("value")
            if key := variable.get("valueFrom", {}).get("secretKeyRef"):
                value = (await self.release.secret(key["name"]))[key["key"]].decode()
            for path, folder in self.mounts.items():
                value = value.replace(path, str(folder))
            env[variable["name"]] = value
        declared = {each["name"]: each["containerPort"] for each in self.container["ports"]}
        env["QUEUELEDGER_PORT"], listens_on = str(free_port()), env["QUEUELEDGER_PORT"]
        for name, port in self.ports.items():
            is_main = name in ("api", "postgres")
            setting = "QUEUELEDGER_PORT" if is_main else f"QUEUELEDGER_{name.upper()}_PORT"
            assert declared[name] == int(listens_on if is_main else env[setting])
            env[setting] = str(port)
        token = await self.release.token_of(self.spec["serviceAccountName"])
        kubeconfig = self.release.api_server.write_kubeconfig(self.folder / "kubeconfig", token)
        kept = {k: v for k, v in os.environ.items() if k in ("PATH", "QUEUELEDGER_CACHE_DIR")}
        return {**kept, **env, "QUEUELEDGER_HOST": LOOPBACK, "KUBECONFIG": str(kubeconfig)}


class Release(Service):
    """It answers like a `Service`, through stand-ins for the chart's Services."""

    def __init__(self, api_server, cluster, folder, values):
        super().__init__(api_server, folder, namespace=NAMESPACE)
        self.url = self.env["QUEUELEDGER_SERVER"] = f"https://{LOOPBACK}:{self.port}"
        self.authority = self.folder / "ca.crt"
        self.env["QUEUELEDGER_CA_FILE"] = str(self.authority)
        self.cluster = cluster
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
        pod = Pod(self, workload)
        self.past.append(pod)
        await pod.start()
        self.pods.append(pod)
        return pod

    async def remove(self, pod, *, crash=False):
        self.pods.remove(pod)
        if crash:
            os.kill(pod.process.pid, signal.SIGKILL)
            await pod.process.wait()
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
