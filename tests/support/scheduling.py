"""A cluster of 64 GPUs whose scheduler is Volcano's own or the stand-in."""

import asyncio
import json
import os
from collections import Counter
from contextlib import asynccontextmanager

import yaml

from queueledger.doctor.findings import CheckResult
from queueledger.doctor.queues import queues
from queueledger.domain.queues.mirrors import mirror_of
from queueledger.domain.scheduling.config import CONFIG_KEY
from queueledger.embedded.programs import find
from queueledger.kube.resources import CONFIG_MAPS, NAMESPACE_QUEUES, POD_GROUPS, PODS, QUEUES
from queueledger.sandbox.initial_objects import SCHEDULER_CONFIG_MAP, VOLCANO_NAMESPACE, add_nodes
from queueledger.sandbox.programs import KUBECTL
from queueledger.sandbox.stand_ins import StandInScheduler
from queueledger.sandbox.volcano import Volcano, volcano_bin_dir
from tests.support.objects import GPU, create_group, pod, unique
from tests.support.queues import ALLOWED, refusal
from tests.support.service import PROGRAM
from tests.support.waiting import eventually

# The plugins and switches that Volcano's chart installs.
SHIPPED = """
actions: enqueue, allocate, backfill
tiers:
- plugins: [{name: priority}, {name: gang, enablePreemptable: false}, {name: conformance}]
- plugins: [{name: overcommit}, {name: drf, enablePreemptable: false}, {name: predicates},
            {name: proportion}, {name: nodeorder}, {name: binpack}]
"""
SWAPPED = SHIPPED.replace("name: proportion", "name: capacity, enableHierarchy: true")


def with_reclaim(config):
    return config.replace("allocate,", "allocate, reclaim,")


class Scheduling:
    def __init__(self, site, real):
        self.site, self.admin = site, site.admin
        self._volcano = real and Volcano(
            site.folder / "volcano", site.server.kubeconfig, volcano_bin_dir()
        )
        self._scheduler = self._volcano.scheduler if real else StandInScheduler(site.admin)

    async def __aenter__(self):
        await add_nodes(self.admin)
        await (self._volcano or self._scheduler).start()
        return self

    async def __aexit__(self, *_):
        await (self._volcano or self._scheduler).stop()

    @asynccontextmanager
    async def paused(self):
        """The scheduler then sees all that happened meanwhile at once, and its ConfigMap."""
        await self._scheduler.stop()
        try:
            yield
        finally:
            if self._volcano:
                file = self._volcano.directory / "scheduler" / CONFIG_KEY
                file.write_text(await self.config())
            else:
                self._scheduler = StandInScheduler(self.admin)
            await self._scheduler.start()

    async def config(self):
        config_map = await self.admin.get(CONFIG_MAPS, SCHEDULER_CONFIG_MAP, VOLCANO_NAMESPACE)
        return config_map["data"][CONFIG_KEY]

    async def configure(self, text):
        async with self.paused():
            change = {"data": {CONFIG_KEY: text}}
            await self.admin.patch(
                CONFIG_MAPS, SCHEDULER_CONFIG_MAP, change, namespace=VOLCANO_NAMESPACE
            )

    async def submit(self, team, queue, pods, *, elastic=False, gpus=8, model=None):
        """Pods of a whole Node each: in one elastic PodGroup, or each in its own."""
        requests = {GPU: str(gpus), "cpu": "1"} if gpus else {"cpu": "1"}
        for at in range(pods):
            if not (elastic and at):
                group = (await team.submit(queue, minResources=requests))["metadata"]["name"]
            body = pod(team.name, unique("pod"), requests, group=group, node="")
            body["spec"]["nodeSelector"] = {f"{GPU}.product": f"NVIDIA-{model}"} if model else {}
            await self.admin.create(PODS, body)

    async def clear(self, *teams):
        for team in teams:
            for kind in (PODS, POD_GROUPS):
                await self.admin.request("DELETE", kind.path(team.name), {"gracePeriodSeconds": 0})

    async def running(self):
        return {
            each["metadata"]["uid"]: each
            for each in await self.admin.list(PODS)
            if each["status"]["phase"] == "Running" and "deletionTimestamp" not in each["metadata"]
        }

    async def held(self, teams):
        found = Counter()
        for each in (await self.running()).values():
            limits = each["spec"]["containers"][0]["resources"]["limits"]
            found[each["metadata"]["namespace"]] += int(limits.get(GPU, 0))
        return [found[team.name] for team in teams]

    async def cycles_pass(self):
        """A new PodGroup is admitted only by a cycle that began after it was created."""
        for _ in range(3):
            name = (await create_group(self.admin, "default", unique("probe")))["metadata"]["name"]

            async def phase(name=name):
                group = await self.admin.get(POD_GROUPS, name, "default")
                return group.get("status", {}).get("phase")

            await eventually(phase, "Inqueue")
            await self.admin.delete(POD_GROUPS, name, "default")

    async def settles_at(self, gpus):
        """`gpus` is what each team holds."""
        await eventually(lambda: self.held(gpus), list(gpus.values()))
        await self.cycles_pass()
        assert await self.held(gpus) == list(gpus.values())

    async def faults(self):
        found = [each async for each in queues(self.admin, self.site.settings)]
        return " | ".join(each.detail for each in found if each.result is CheckResult.FAILED)

    async def _run(self, *command):
        env = {k: v for k, v in os.environ.items() if not k.startswith("QUEUELEDGER_")}
        env |= {
            "KUBECONFIG": str(self.site.server.kubeconfig),
            "KUBECACHEDIR": str(self.site.folder / "kubectl"),
        }
        pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
        child = await asyncio.create_subprocess_exec(
            *command, env=env, cwd=self.site.folder, **pipes
        )
        out, err = (stream.decode() for stream in await child.communicate())
        return child.returncode, out, err

    async def plan(self, *arguments, status=0):
        code, out, err = await self._run(PROGRAM, "plan", *arguments)
        assert code == status, err
        return json.loads(out) if "json" in arguments else out or err

    async def shell(self, command):
        """A command as `plan` prints it. It is repeated while a webhook's cache is behind."""
        script = f'kubectl() {{ "{await find(KUBECTL)}" "$@"; }}; {command}'

        async def errors():
            code, _, err = await self._run("sh", "-c", script)
            return err if code else ""

        await eventually(errors, "")

    async def follow(self, text, *, back=False):
        """Run the commands in the comments of `plan -o yaml`."""
        (self.site.folder / "plan.yaml").write_text(text)
        for line in text.partition("# The way back")[2 * back].splitlines():
            if line.startswith("#   "):
                await self.shell(line.removeprefix("#   "))
                if await self._is_stale():
                    await self.configure(await self.config())

    async def _is_stale(self):
        file = self._volcano and self._volcano.directory / "scheduler" / CONFIG_KEY
        return file and file.read_text() != await self.config()

    def write(self, name, *manifests):
        (self.site.folder / name).write_text(yaml.safe_dump_all(manifests))
        return name

    async def reset(self):
        """Leave only the Queues `root` and `default`."""
        for each in (*await self.admin.list(PODS), *await self.admin.list(POD_GROUPS)):
            kind = POD_GROUPS if "minMember" in each["spec"] else PODS
            metadata = each["metadata"]
            await self.admin.delete(
                kind, metadata["name"], metadata["namespace"], gracePeriodSeconds=0
            )
        blank = {"parent": "root", "deserved": None, "capability": None, "guarantee": None}
        await self.admin.patch(QUEUES, "default", {"spec": blank})

        async def left():
            for each in await self.admin.list(NAMESPACE_QUEUES):
                metadata = each["metadata"]
                await refusal(
                    self.admin.delete(NAMESPACE_QUEUES, metadata["name"], metadata["namespace"])
                )
            found = {each["metadata"]["name"]: each for each in await self.admin.list(QUEUES)}
            parents = {each["spec"].get("parent") for each in found.values()}
            for name in found.keys() - {"root", "default"} - parents:
                if not mirror_of(found[name]):
                    change = {"metadata": {"annotations": {ALLOWED: None}}}
                    await self.admin.patch(QUEUES, name, change)
                    await refusal(self.admin.delete(QUEUES, name))
            # A NamespaceQueue outlives its mirror, and the next test uses its name again.
            remaining = await self.admin.list(NAMESPACE_QUEUES)
            return {*found, *(each["metadata"]["uid"] for each in remaining)}

        await eventually(left, {"root", "default"})
