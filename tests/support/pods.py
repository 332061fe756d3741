"""One pod of a Helm release, with the chart's arguments, variables, volumes and probes.

Pods share the machine's network, so their ports and addresses differ from a cluster's.
"""

import asyncio
import os
import re
import shutil
from contextlib import suppress

import httpx

from queueledger.embedded.process import LOOPBACK, Process, free_port, is_listening
from tests.support.commands import run
from tests.support.container import Mount
from tests.support.objects import unique
from tests.support.service import PROGRAM
from tests.support.waiting import eventually

NAMESPACE = "ledger"
POSTGRES = "queueledger-postgres"
METRICS = "queueledger-metrics"


class Pod:
    """It runs this environment's program, with the volumes' paths replaced by their folders'.

    `env` gives a process on this machine the pod's settings and rights.
    """

    program = (PROGRAM,)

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
        self._volumes = []

    async def start(self):
        self.folder.mkdir()
        await eventually(self._has_its_secrets, seconds=180)
        self._token = await self.release.token_of(self.spec["serviceAccountName"])
        await self._mount()
        self._variables = await self._resolve_variables()
        self.env = self._environment()
        service, stand_in = f"{POSTGRES}.{NAMESPACE}.svc:5432", self.release.database_address
        arguments = (each.replace(service, stand_in) for each in self.container["args"])
        command, env = self._inside(*self.program, *arguments)
        self.process = Process("a pod", command, self.log, env, umask=0o022, stop_deadline_s=40)
        await self.process.start(lambda: self.passes("readinessProbe"))

    async def get(self, path, *, public=False, headers=None):
        port = self.env["QUEUELEDGER_PORT"] if public else self.ports["metrics"]
        async with httpx.AsyncClient(verify=False, trust_env=False, timeout=30) as http:
            return await http.get(f"http://{LOOPBACK}:{port}{path}", headers=headers)

    async def passes(self, probe):
        if action := self.container[probe].get("exec"):
            command, env = self._inside(*action["command"])
            quiet = asyncio.subprocess.DEVNULL
            child = await asyncio.create_subprocess_exec(*command, env=env, stdout=quiet)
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
        return await self.run(*self.program, *arguments, check=check)

    async def run(self, *command, check=True):
        command, env = self._inside(*command)
        return await run(*command, env=env, check=check)

    def copy_in(self, path):
        """The path at which the pod can read this machine's file."""
        return path

    def _inside(self, *command):
        """The command and environment that run `command` in the pod."""
        return command, self.env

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
            self._volumes.append(Mount(folder, mount["mountPath"], mount.get("readOnly", False)))
            if "emptyDir" not in volume:
                self.mounts[mount["mountPath"]] = folder

    async def _resolve_variables(self):
        env = {}
        for variable in self.container["env"]:
            value = variable.get("value")
            if key := variable.get("valueFrom", {}).get("secretKeyRef"):
                value = (await self.release.secret(key["name"]))[key["key"]].decode()
            env[variable["name"]] = value
        declared = {each["name"]: each["containerPort"] for each in self.container["ports"]}
        env["QUEUELEDGER_PORT"], listens_on = str(free_port()), env["QUEUELEDGER_PORT"]
        for name, port in self.ports.items():
            is_main = name in ("api", "postgres")
            setting = "QUEUELEDGER_PORT" if is_main else f"QUEUELEDGER_{name.upper()}_PORT"
            assert declared[name] == int(listens_on if is_main else env[setting])
            env[setting] = str(port)
        return env | {"QUEUELEDGER_HOST": LOOPBACK}

    def _environment(self):
        env = {k: v for k, v in os.environ.items() if k in ("PATH", "QUEUELEDGER_CACHE_DIR")}
        for name, value in self._variables.items():
            for path, folder in self.mounts.items():
                value = value.replace(path, str(folder))
            env[name] = value
        kubeconfig = self.folder / "kubeconfig"
        self.release.api_server.write_kubeconfig(kubeconfig, self._token)
        return env | {"KUBECONFIG": str(kubeconfig)}


class ImagePod(Pod):
    """It runs from the release's image, and finds the API server as a pod does."""

    def __init__(self, release, workload):
        super().__init__(release, workload)
        self.image = release.image
        security = self.spec["securityContext"]
        assert (security["runAsUser"], security["runAsGroup"]) == (self.image.uid, self.image.gid)
        assert security["fsGroup"] == self.image.gid
        self.program = self.image.entrypoint

    def copy_in(self, path):
        os.chown(shutil.copy(path, self.folder / "tmp"), self.image.uid, self.image.gid)
        return f"/tmp/{path.name}"

    def _inside(self, *command):
        address = {
            "KUBERNETES_SERVICE_HOST": LOOPBACK,
            "KUBERNETES_SERVICE_PORT": str(self.release.api_server.port),
        }
        env = self.image.env | address | self._variables
        return self.image.command(*command, mounts=self._volumes), env

    async def _mount(self):
        await super()._mount()
        account = self.folder / "account"
        account.mkdir()
        (account / "token").write_text(self._token)
        (account / "namespace").write_text(NAMESPACE)
        (account / "ca.crt").write_bytes(self.release.api_server.certificate.read_bytes())
        self._volumes.append(Mount(account, "/run/secrets/kubernetes.io/serviceaccount", True))
        for volume in self._volumes:  # As an fsGroup does.
            os.chown(volume.source, -1, self.image.gid)
            volume.source.chmod(0o2770)
