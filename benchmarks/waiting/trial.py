"""One scenario on the real scheduler. Only what the scheduler does decides a hit or a miss."""

import asyncio
import itertools
from decimal import Decimal

from benchmarks.waiting.rig import MARKER, NAMESPACE, configuration, until
from benchmarks.waiting.scenario import NODE_CORES, NODE_GPUS, node_name
from benchmarks.waiting.scenario import NODES as NODE_COUNT
from queueledger.kube.resources import NODES, POD_GROUPS, PODS, QUEUES
from queueledger.sandbox.initial_objects import gpu_node
from tests.support.objects import GPU

GROUP = "scheduling.k8s.io/group-name"
_NEVER_ADMITTED = 1000


async def every(requests):
    return await asyncio.gather(*requests)


class Trial:
    def __init__(self, rig, scenario):
        self.rig, self.cluster, self.scenario = rig, rig.cluster, scenario
        self.jobs = {job.name: job for job in scenario.jobs}
        self.config = configuration(scenario.mode, scenario.overcommit)
        self.without_pods = {job.name for job in scenario.jobs if job.pods_after_admission}
        self.nodes = [node_name(number) for number in range(NODE_COUNT)]
        self._pod_numbers = itertools.count()

    async def set_up(self):
        scenario, cluster = self.scenario, self.cluster
        await self.rig.publish(self.config)
        await every(self._add_node(name, NODE_GPUS, NODE_CORES) for name in self.nodes)
        for name, spec in scenario.queues.items():
            await cluster.create(QUEUES, {"metadata": {"name": name}, "spec": spec})
        await every(self._submit(job) for job in scenario.jobs)
        await every(self._create_foreign_pod(*each) for each in scenario.foreign)

        async def opened():
            return all(each.get("status", {}).get("state") for each in await cluster.list(QUEUES))

        await until(opened)
        await every(self._set_state(name, "Closed") for name in scenario.closed)
        await self.run()

    async def tear_down(self):
        cluster = self.cluster
        others = {"fieldSelector": f"metadata.name!={MARKER}"}
        await cluster.request("DELETE", POD_GROUPS.path(NAMESPACE), params=others)
        await asyncio.gather(
            cluster.request("DELETE", PODS.path(NAMESPACE), {"gracePeriodSeconds": 0}),
            every(cluster.delete(NODES, name) for name in self.nodes),
            every(cluster.delete(QUEUES, name) for name in reversed(self.scenario.queues)),
        )

    async def run(self):
        """The jobs that start, in order. A Job's pods appear between two cycles, as they do when
        the cycle takes its usual second."""
        started = []
        while True:
            started += await self.rig.scheduler.run(self.config)
            phases = await self.phases() if self.without_pods else {}
            admitted = [name for name in self.without_pods if phases[name] != "Pending"]
            if not admitted:
                return started
            self.without_pods.difference_update(admitted)
            jobs = [self.jobs[name] for name in admitted]
            await every(self._create_pod(job) for job in jobs for _ in range(job.replicas))

    async def phases(self):
        groups = await self.cluster.list(POD_GROUPS, NAMESPACE)
        return {each["metadata"]["name"]: each.get("status", {}).get("phase") for each in groups}

    async def pods(self):
        """The job and Node of each pod that has not ended, by name."""
        return {
            each["metadata"]["name"]: (job, each["spec"].get("nodeName"))
            for each in await self.cluster.list(PODS, NAMESPACE)
            if (job := each["metadata"].get("annotations", {}).get(GROUP)) in self.jobs
            and each["status"]["phase"] == "Pending"
        }

    async def waiting(self):
        return sorted(
            {job for job, node in (await self.pods()).values() if not node} | self.without_pods
        )

    async def finish_a_job(self):
        """Returns whether one was running."""
        pods = await self.pods()
        if not (running := sorted({job for job, node in pods.values() if node})):
            return False
        name = self.scenario.random.choice(running)
        await self._delete_pods(pod for pod, (job, _) in pods.items() if job == name)
        await self.cluster.delete(POD_GROUPS, name, NAMESPACE)
        del self.jobs[name]
        return True

    async def compare_order(self):
        """Finish jobs until the scheduler starts one. None if it never does."""
        while await self.finish_a_job():
            before = await self.phases(), await self.pods(), set(self.without_pods)
            waiting = await self.waiting()
            await self.rig.caught_up()
            rows = [row for row in (await self.rig.ask("pending"))["rows"] if row["name"] != MARKER]
            if not (started := await self.run()):
                continue
            listed, first = [row["name"] for row in rows], started[0]
            result = {"rows": rows, "started": started, "all_listed": sorted(listed) == waiting}
            result["flagged"] = next((row["name"] for row in rows if row["fits"]), None) == first
            ahead = set(listed[: listed.index(first)]) if first in listed else None
            if ahead is None or ahead & set(started):
                return result | {"hit": False}
            fitting = ahead and await self._which_fit(ahead, *before)
            return result | {"hit": not fitting, "fitting": sorted(fitting)}
        return None

    async def _which_fit(self, candidates, phases, pods, without_pods):
        """Go back to before the last run, and let the scheduler start only these jobs."""
        now = await self.pods()
        await self._delete_pods(name for name in now if now[name] != pods.get(name))
        again = [self.jobs[job] for name, (job, node) in pods.items() if now[name] != (job, node)]
        await every(map(self._create_pod, again))
        self.without_pods = without_pods
        await every(self._patch(name, status={"phase": phases[name]}) for name in self.jobs)
        await self._hold_back(self.jobs.keys() - candidates, phases)
        started = await self.run()
        await self._hold_back((), phases)
        await self.run()
        return set(started)

    async def _hold_back(self, names, phases):
        """Their pods match no Node and they are not admitted. Room reserved for them stays so."""
        labels = {name: None if name in names else "yes" for name in self.jobs}
        change = {"metadata": {"labels": labels}}
        await every(self.cluster.patch(NODES, node, change) for node in self.nodes)
        await every(
            self._patch(
                name,
                spec={"minResources": job.requests(_NEVER_ADMITTED if name in names else job.gang)},
            )
            for name, job in self.jobs.items()
            if phases[name] == "Pending" and job.has_minimum
        )

    async def compare_causes(self):
        """Remove the causes of one waiting job. None if nothing waits."""
        if not (waiting := await self.waiting()):
            return None
        job = self.jobs[self.scenario.random.choice(waiting)]
        await self.rig.caught_up()
        report = await self.rig.ask("why", podgroup=job.name, namespace=NAMESPACE)
        await self._hold_back(self.jobs.keys() - {job.name}, await self.phases())
        for cause in report["causes"]:
            await self._remove(job, cause)
        return {"report": report, "hit": job.name in await self.run()}

    async def _remove(self, job, cause):
        """By no more than the cause says is missing, where it gives an amount that can be set."""
        queue, resource = cause["queue"], cause["resource"]
        missing = Decimal(cause["needed"] or 0) - Decimal(cause["available"] or 0)
        match cause["reason"], queue:
            case "QueueFull" | "AncestorFull" | "GangTooLarge", str():
                higher = Decimal(self.scenario.queues[queue]["capability"][resource]) + missing
                await self._edit(queue, capability={resource: str(higher)})
            case "GuaranteedToOthers" | "GangTooLarge", None if "guarantees" in cause["message"]:
                others = self.scenario.queues.keys() - {job.queue}
                await every(self._edit(name, guarantee=None) for name in others)
            case "NodesFull" | "GangTooLarge", None:
                self.nodes.append(name := node_name(len(self.nodes)))
                await self._add_node(name, job.gpus * job.gang, job.cores * job.gang, [job.name])
            case "OvercommitLimit", _:
                whole = NODE_COUNT * (NODE_GPUS if resource == GPU else NODE_CORES)
                factor = self.scenario.overcommit + float(missing / whole) + 1e-6
                self.config = configuration(self.scenario.mode, factor)
            case "QueueShareUsed", _:
                await self._edit(queue, weight=10_000)
            case "QueueClosed", _:
                await self._set_state(queue, "Open")
            case "GangIncomplete", _:
                await every(self._create_pod(job) for _ in range(job.absent))
            case "NoMatchingNode", _:
                label = {"metadata": {"labels": {"model": "rare"}}}
                await every(self.cluster.patch(NODES, node, label) for node in self.nodes)

    async def _edit(self, queue, **spec):
        await self.cluster.patch(QUEUES, queue, {"spec": spec})

    async def _set_state(self, queue, state):
        await self.cluster.patch(QUEUES, queue, {"status": {"state": state}}, subresource="status")

    async def _patch(self, group, **change):
        await self.cluster.patch(POD_GROUPS, group, change, namespace=NAMESPACE)

    async def _delete_pods(self, names):
        await every(
            self.cluster.delete(PODS, each, NAMESPACE, gracePeriodSeconds=0) for each in names
        )

    async def _add_node(self, name, gpus, cores, jobs=None):
        node = gpu_node(name, "any", gpus)
        node["status"]["allocatable"]["cpu"] = str(cores)
        node["metadata"]["labels"] |= dict.fromkeys(jobs or self.jobs, "yes")
        await self.cluster.create(NODES, node)

    async def _submit(self, job):
        spec = {"queue": job.queue, "minMember": job.gang, "priorityClassName": job.priority}
        if job.has_minimum:
            spec["minResources"] = job.requests(job.gang)
        phase = "Running" if job.nodes else "Completed" if job.finished else "Pending"
        metadata = {"namespace": NAMESPACE, "name": job.name}
        body = {"metadata": metadata, "spec": spec, "status": {"phase": phase}}
        await self.cluster.create(POD_GROUPS, body)
        for _ in range(job.finished):
            name = await self._create_pod(job, self.nodes[0])
            over = {"status": {"phase": "Succeeded"}}
            await self.cluster.patch(PODS, name, over, namespace=NAMESPACE, subresource="status")
        if not job.pods_after_admission:
            unbound = [""] * (job.replicas - len(job.nodes) - job.finished - job.absent)
            await every(self._create_pod(job, node) for node in [*job.nodes, *unbound])

    async def _create_pod(self, job, node=""):
        name = f"{job.name}-0-{next(self._pod_numbers)}"
        selector = {job.name: "yes"} | ({"model": "rare"} if job.has_wrong_selector else {})
        spec = {"schedulerName": "volcano", "nodeName": node, "nodeSelector": selector}
        await self._create(name, {GROUP: job.name}, job.requests(), spec)
        return name

    async def _create_foreign_pod(self, node, gpus):
        name = f"foreign-{next(self._pod_numbers)}"
        await self._create(name, {}, {GPU: str(gpus)}, {"nodeName": node})

    async def _create(self, name, annotations, requests, spec):
        container = {"name": "main", "image": "none", "resources": {"limits": requests}}
        metadata = {"namespace": NAMESPACE, "name": name, "annotations": annotations}
        body = {"metadata": metadata, "spec": {"containers": [container], **spec}}
        await self.cluster.create(PODS, body)
