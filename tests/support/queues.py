"""A cluster with queueledger installed, and what administrators and tenants do on it."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from queueledger.admission import run_admission
from queueledger.domain.conditions import condition_of
from queueledger.embedded.process import free_port
from queueledger.installation.install import install
from queueledger.installation.manifest_files import bindings
from queueledger.kube.cache import ClusterCache
from queueledger.kube.client import ApiError, Cluster
from queueledger.kube.resources import (
    NAMESPACE_QUEUES,
    NAMESPACES,
    POD_GROUPS,
    QUEUE_TREES,
    QUEUES,
    Resource,
)
from queueledger.reconciler.status.figures import LedgerFigures
from queueledger.reconciler.tree.controller import run_queues
from queueledger.settings import Settings
from tests.support.objects import GPU, ROLE_BINDINGS, token_of, unique
from tests.support.service import Service
from tests.support.waiting import eventually

ALLOWED = "queueledger.io/allowed-namespaces"
QUEUE_ANNOTATION = "scheduling.volcano.sh/queue-name"
CLUSTER_BINDINGS = Resource(ROLE_BINDINGS.api_version, "ClusterRoleBinding", "clusterrolebindings")


def gpus(capability=None, deserved=None, guarantee=None):
    """The limits of a queue's spec."""
    given = {"capability": capability, "deserved": deserved, "guarantee": guarantee}
    spec = {kind: {GPU: str(count)} for kind, count in given.items() if count is not None}
    if guarantee is not None:
        spec["guarantee"] = {"resource": spec["guarantee"]}
    return spec


def random_limits(rng, resources):
    """Limits that are consistent in themselves, and small enough to fit now and then."""
    capability, deserved, guarantee = {}, {}, {}
    for resource in resources:
        low, middle, high = sorted(rng.randint(1, most) for most in (3, 6, 14))
        if rng.random() < 0.4:
            capability[resource] = str(high)
        if rng.random() < 0.5:
            deserved[resource] = str(middle)
            if rng.random() < 0.4:
                guarantee[resource] = str(low)
    return {"capability": capability, "deserved": deserved, "guarantee": {"resource": guarantee}}


def job(namespace, name, queue, replicas=1, *, each=1, **spec):
    limits = {"limits": {GPU: str(each)}}
    container = {"name": "main", "image": "none", "resources": limits}
    template = {"spec": {"containers": [container], "restartPolicy": "Never"}}
    task = {"name": "worker", "replicas": replicas, "template": template}
    return {
        "metadata": {"namespace": namespace, "name": name},
        "spec": {"tasks": [task], **({"queue": queue} if queue else {}), **spec},
    }


def group_of(admitted):
    """The PodGroup that Volcano's controller makes for a Job."""
    name, uid = admitted["metadata"]["name"], admitted["metadata"]["uid"]
    owner = {"apiVersion": admitted["apiVersion"], "kind": "Job", "name": name, "uid": uid}
    metadata = {
        "namespace": admitted["metadata"]["namespace"],
        "name": f"{name}-{uid}",
        "ownerReferences": [{**owner, "controller": True}],
    }
    return {"metadata": metadata, "spec": {"minMember": 1, "queue": admitted["spec"]["queue"]}}


async def refusal(request):
    """The message with which the API server refuses a request; empty if it does not."""
    try:
        await request
    except ApiError as error:
        return error.message
    return ""


async def reconcile_queues(cluster, settings, on_working=lambda: None):
    """The reconciler's part that needs no ledger, with a cache of its own as in a new process."""
    async with ClusterCache.open(cluster, settings) as cache:
        await run_queues(cache, LedgerFigures(), on_working)


class Part:
    """A role, run in this process. Stopping it cancels it wherever it is, as a crash would."""

    def __init__(self, run):
        self._run = run
        self._task = None

    async def start(self):
        working = asyncio.Event()
        self._task = asyncio.create_task(self._run(working.set))
        await eventually(lambda: working.is_set() or self._task.done())
        if self._task.done():
            self._task.result()

    async def stop(self):
        self._task.cancel()
        await asyncio.wait([self._task], timeout=10)
        survivors = [task for task in asyncio.all_tasks() if task.cancelling()]
        assert self._task.done(), f"these ignored their cancellation: {survivors}"
        if not self._task.cancelled():
            self._task.result()

    @asynccontextmanager
    async def stopped(self):
        await self.stop()
        try:
            yield
        finally:
            await self.start()


class Site:
    """The roles have only the shipped ClusterRoles, and tenants only `queueledger-edit`."""

    def __init__(self, server, folder, **settings):
        self.server = server
        self.folder = folder
        self.settings = Settings(
            **{"data_dir": folder, "admission_port": free_port(), "seal_seconds": 0, **settings}
        )
        self.url = f"https://127.0.0.1:{self.settings.admission_port}"
        self.gates = []
        self.held = AsyncExitStack()

    async def __aenter__(self):
        try:
            self.admin = await self.held.enter_async_context(
                Cluster.connect(self.server.kubeconfig)
            )
            self.mode = await install(self.admin, self.settings, url=self.url)
        except BaseException:
            await self.held.aclose()
            raise
        return self

    async def __aexit__(self, *_):
        await self.held.aclose()

    async def start_roles(self):
        reader = await self._client(bindings()["admission"])
        self.writer = await self._client(["queueledger-queue-reader", "queueledger-queue-writer"])
        self.reconciler = self.new_reconciler()
        self.admission = Part(partial(self._admit, reader))
        for part in (self.reconciler, self.admission):
            await part.start()
            self.held.push_async_callback(part.stop)

    def service(self, **settings):
        """`queueledger run` as a process, in place of `start_roles`."""
        shared = ("namespace", "data_dir", "admission_port", "seal_seconds")
        ours = {name: getattr(self.settings, name) for name in shared}
        return Service(self.server, self.folder, **ours, **settings)

    def new_reconciler(self):
        return Part(partial(reconcile_queues, self.writer, self.settings))

    async def _admit(self, cluster, on_working):
        async with ClusterCache.open(cluster, self.settings) as cache:
            await run_admission(cache, on_working, gates=self.gates)

    async def _client(self, roles, namespace=""):
        account = unique("user")
        token = await token_of(self.admin, account)
        for role in roles:
            binding = {
                "metadata": {"name": f"{account}-{role}", "namespace": namespace},
                "roleRef": {"apiGroup": ROLE_BINDINGS.group, "kind": "ClusterRole", "name": role},
                "subjects": [{"kind": "ServiceAccount", "namespace": "default", "name": account}],
            }
            await self.admin.create(ROLE_BINDINGS if namespace else CLUSTER_BINDINGS, binding)
        kubeconfig = self.server.write_kubeconfig(self.folder / account, token)
        client = await self.held.enter_async_context(Cluster.connect(kubeconfig))

        async def authorized():
            return not await refusal(client.list(NAMESPACE_QUEUES, namespace))

        await eventually(authorized)
        return client

    async def tenant(self, name=None, *, labels=None, roles=()):
        name = name or unique("team")
        await self.admin.create(NAMESPACES, {"metadata": {"name": name, "labels": labels or {}}})
        return Tenant(self, name, await self._client([*roles, "queueledger-edit"], name))

    async def queue(self, name=None, annotations=None, **spec):
        """An ordinary Queue, once it is Open."""
        name = name or unique("queue")
        metadata = {"name": name, "annotations": annotations or {}}
        await self.admin.create(QUEUES, {"metadata": metadata, "spec": {"parent": "root", **spec}})

        async def state():
            return (await self.admin.get(QUEUES, name)).get("status", {}).get("state")

        await eventually(state, "Open")
        return name

    async def parent(self, allowed="*", **spec):
        """An opted-in Queue, as a NamespaceQueue names it, once it takes children."""
        name = await self.queue(unique("parent"), {ALLOWED: allowed}, **spec)

        async def is_open():
            return (await self.admin.get(QUEUE_TREES, name) or {}).get("status", {}).get("open")

        await eventually(is_open)
        return f"cluster/{name}"

    async def allow(self, parent, allowed):
        change = {"metadata": {"annotations": {ALLOWED: allowed}}}
        await self.admin.patch(QUEUES, parent.removeprefix("cluster/"), change)


class Tenant:
    def __init__(self, site, name, client):
        self.site = site
        self.name = name
        self.client = client

    async def create(self, name, parent, **spec):
        metadata = {"namespace": self.name, "name": name}
        body = {"metadata": metadata, "spec": {"parent": parent, **spec}}
        return await self.client.create(NAMESPACE_QUEUES, body)

    async def ready(self, name, parent, **spec):
        await self.create(name, parent, **spec)
        return await self.reaches(name, "Ready")

    async def edit(self, name, **spec):
        await self.client.patch(NAMESPACE_QUEUES, name, {"spec": spec}, namespace=self.name)

    async def delete(self, name):
        await self.client.delete(NAMESPACE_QUEUES, name, self.name)

    async def get(self, name):
        return await self.site.admin.get(NAMESPACE_QUEUES, name, self.name)

    async def condition(self, name, kind="Ready"):
        """Empty until it is about the present spec."""
        queue = await self.get(name)
        condition = condition_of(queue.get("status", {}), kind)
        current = condition.get("observedGeneration") == queue["metadata"]["generation"]
        return condition if current else {}

    async def reaches(self, name, reason):
        """The status, once Ready has this reason."""

        async def current():
            return (await self.condition(name)).get("reason")

        await eventually(current, reason, seconds=30)
        return (await self.get(name))["status"]

    async def vanishes(self, name):
        await eventually(lambda: self.get(name), None, seconds=30)

    async def mirrors(self):
        """The spec of each of this namespace's mirrors, by name."""
        return {
            queue["metadata"]["name"]: queue["spec"]
            for queue in await self.site.admin.list(QUEUES)
            if f".{self.name}." in queue["metadata"]["name"]
        }

    async def submit(self, queue, name=None, **spec):
        metadata = {"namespace": self.name, "name": name or unique("group")}
        body = {"metadata": metadata, "spec": {"minMember": 1, "queue": queue, **spec}}
        return await self.client.create(POD_GROUPS, body)

    async def withdraw(self, group):
        await self.client.delete(POD_GROUPS, group["metadata"]["name"], self.name)
