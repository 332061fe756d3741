"""Tenants at work. What they write to the cluster they first write to the truth."""

import asyncio
import itertools
import math
import random
import time
from contextlib import suppress
from datetime import datetime
from functools import partial
from http import HTTPStatus

from queueledger.embedded.process import Service
from queueledger.kube.client import CLUSTER_ERRORS, ApiError
from queueledger.kube.resources import NAMESPACE_QUEUES, POD_GROUPS, PODS
from queueledger.sandbox.initial_objects import ensure
from tests.faults.truth import Change, Held, Holder
from tests.support.objects import GPU, create_group, pod, pod_status, set_pod_status
from tests.support.queues import gpus, random_limits

TENANTS = ("audio", "speech", "vision")
NOISY = "noisy"
_LIFETIMES = [(1, 4)] * 3 + [(4, 12)] * 3 + [(15, 40)] * 3
_CALM_FLAP_SECONDS = 0.5
_FLAPPING = "reserved", NOISY, "flapping"
_HOLDERS = {"allocated": (PODS, ("Pending", "Running")), "reserved": (POD_GROUPS, ("Inqueue",))}


async def insist(write):
    """Repeat a write until it is answered. Each is safe to repeat."""
    while True:
        try:
            return await write()
        except CLUSTER_ERRORS:
            await asyncio.sleep(0.5)


class Workload(Service):
    def __init__(self, cluster, truth, parents, seed):
        self.flaps = 0
        self.flat_out = False
        self._cluster = cluster
        self._truth = truth
        self._parent, self._lab_parent = parents
        self._random = random.Random(seed)
        self._numbers = itertools.count()
        self._kept = []
        self._tasks = []
        # It changes too often to say more than that it holds one GPU or none.
        flapping = Change(Held("default", 1), time.time())
        truth[_FLAPPING] = Holder([flapping])

    async def start(self):
        parts = [*map(self._submit, _LIFETIMES), *map(self._edit, TENANTS), self._flap()]
        self._tasks += map(asyncio.create_task, parts)

    async def stop(self):
        tasks, self._tasks = self._tasks, []
        for task in tasks:
            task.cancel()
        for result in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(result, Exception):
                raise result

    def take_kept(self):
        """The finished pods that are left lying about until they have been checked."""
        kept, self._kept = self._kept, []
        return kept

    def discard(self, pods):
        self._tasks.append(asyncio.create_task(self._remove(pods)))

    async def _remove(self, pods):
        for namespace, name in pods:
            await insist(partial(self._cluster.delete, PODS, name, namespace))

    def lost(self, bases, earliest, latest, *, observed):
        """Something other than a tenant has ended every holder of these bases."""
        for (basis, namespace, _), holder in self._truth.items():
            if basis in bases and namespace != NOISY:
                last = holder.changes[-1]
                if last.held or last.latest > latest:
                    holder.changes.append(Change(None, earliest, latest, observed))

    async def adopt(self, since):
        """After a stop, take what the cluster holds as true, perhaps ever `since`, and end it."""
        unfinished = {key for key, h in self._truth.items() if h.changes[-1].latest == math.inf}
        for basis, (resource, holding_phases) in _HOLDERS.items():
            for item in await insist(partial(self._cluster.list, resource)):
                key = basis, item["metadata"]["namespace"], item["metadata"]["name"]
                if key[1] == NOISY or key not in self._truth:
                    continue
                if item["status"]["phase"] in holding_phases:
                    changes = self._truth[key].changes
                    changes.append(Change(changes[0].held, since, time.time()))
                    unfinished.discard(key)
                elif resource is PODS:
                    self._kept.append(key[1:])
                    continue
                self._tasks.append(asyncio.create_task(self._wind_up(resource, key)))
        for key in unfinished - {_FLAPPING}:
            self._truth[key].changes.append(Change(None, time.time(), time.time()))

    async def _wind_up(self, resource, key):
        await asyncio.sleep(self._random.uniform(3, 15))
        await self._delete(resource, key)

    async def _write(self, key, held, write, *, observed=True):
        change = Change(held, time.time(), observed=observed)
        self._truth.setdefault(key, Holder()).changes.append(change)
        answer = await insist(write)
        change.latest = time.time()
        return change, answer

    async def _delete(self, resource, key):
        _, namespace, name = key
        await self._write(
            key, None, lambda: self._cluster.delete(resource, name, namespace, gracePeriodSeconds=0)
        )

    async def _created(self, resource, body):
        await ensure(self._cluster, resource, body)
        return await self._cluster.get(resource, *map(body["metadata"].get, ("name", "namespace")))

    async def _submit(self, lifetime):
        while True:
            await self._job(self._random.uniform(*lifetime))

    async def _job(self, seconds):
        choice, cluster = self._random.choice, self._cluster
        namespace, name, count = choice(TENANTS), f"job-{next(self._numbers)}", choice([1, 2, 4])
        reference, queue = choice([("default",) * 2, ("namespace/main", f"{namespace}/main")])
        group, held = ("reserved", namespace, name), Held(queue, count)
        body = {
            "metadata": {"namespace": namespace, "name": name},
            "spec": {"minMember": 1, "queue": reference, "minResources": {GPU: str(count)}},
            "status": {"phase": "Pending"},
        }

        def phase(value):
            change = {"status": {"phase": value}}
            return lambda: cluster.patch(POD_GROUPS, name, change, namespace=namespace)

        await insist(lambda: self._created(POD_GROUPS, body))
        await self._write(group, held, phase("Inqueue"))
        await self._pod(namespace, name, held, seconds)
        if choice([True, False]):
            await self._write(group, None, phase("Completed"))
        await self._delete(POD_GROUPS, group)

    async def _pod(self, namespace, name, held, seconds):
        key, cluster = ("allocated", namespace, name), self._cluster
        body = pod(namespace, name, {GPU: str(held.gpus)}, group=name)
        began, created = await self._write(
            key, held, lambda: self._created(PODS, body), observed=False
        )
        start = int(datetime.fromisoformat(created["metadata"]["creationTimestamp"]).timestamp())
        began.earliest = began.latest = start

        def status(value):
            return lambda: set_pod_status(cluster, namespace, name, value)

        await insist(status(pod_status(start)))
        await asyncio.sleep(seconds)
        ending = self._random.choice(["kept", "kept", "finished", "evicted", "forced"])
        if ending == "forced":
            return await self._delete(PODS, key)
        if ending == "evicted":
            await self._write(key, None, status({"phase": "Failed"}))
        else:
            end = int(time.time())
            ended, _ = await self._write(key, None, status(pod_status(start, end)), observed=False)
            ended.earliest = ended.latest = end
        if ending == "kept":
            self._truth[key].exact = True
            return self._kept.append((namespace, name))
        return await self._remove([(namespace, name)])

    async def _edit(self, namespace):
        """Edits that may well be refused: the tree must stay valid whatever is tried."""
        main = {
            "metadata": {"namespace": namespace, "name": "main"},
            "spec": {"parent": self._parent, **gpus(8, 2, 1)},
        }
        while True:
            with suppress(*CLUSTER_ERRORS):
                await ensure(self._cluster, NAMESPACE_QUEUES, main)
                await self._one_edit(namespace)
            await asyncio.sleep(self._random.uniform(0.5, 2))

    async def _one_edit(self, namespace):
        cluster, rng = self._cluster, self._random
        name, parent = rng.choice([("lab", self._lab_parent), ("lab-a", "lab"), ("lab-b", "lab")])
        action = rng.choice(["apply"] * 4 + ["delete"] * 2 + ["submit", "withdraw", "withdraw"])
        if action == "apply":
            spec = {"parent": parent, **random_limits(rng, [GPU])}
            body = {"metadata": {"namespace": namespace, "name": name}, "spec": spec}
            await cluster.apply(NAMESPACE_QUEUES, body, manager="tenant")
        elif action == "delete":
            await cluster.delete(NAMESPACE_QUEUES, name, namespace)
        else:
            await cluster.delete(POD_GROUPS, "waiting", namespace)
            if action == "submit":
                await create_group(cluster, namespace, "waiting", f"namespace/{name}", "Pending")

    async def _flap(self):
        for phase in itertools.cycle(["Inqueue", "Pending"]):
            try:
                change = {"status": {"phase": phase}}
                await self._cluster.patch(POD_GROUPS, "flapping", change, namespace=NOISY)
                self.flaps += 1
            except CLUSTER_ERRORS as error:
                await asyncio.sleep(_CALM_FLAP_SECONDS)
                if isinstance(error, ApiError) and error.status == HTTPStatus.NOT_FOUND:
                    with suppress(*CLUSTER_ERRORS):
                        await create_group(
                            self._cluster, NOISY, "flapping", minResources={GPU: "1"}
                        )
            await asyncio.sleep(0 if self.flat_out else _CALM_FLAP_SECONDS)
