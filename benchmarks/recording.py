"""A real pod's life as the API server tells it, and a server that replays it for many pods.

The local API server writes a few hundred pods a second, far fewer than a collector can read.
"""

import asyncio
import itertools
import json
import multiprocessing
import time
import uuid
from collections import defaultdict
from contextlib import asynccontextmanager
from functools import cache

import yaml
from aiohttp import web

from queueledger.embedded.process import LOOPBACK, free_port, is_listening
from queueledger.kube.client import ApiError, Cluster
from queueledger.kube.credentials import load_credentials
from queueledger.kube.resources import JOBS, PODS
from queueledger.supervision import wait_at_most
from tests.support.objects import GPU, create_namespace, owned_by, pod, pod_status, set_pod_status
from tests.support.waiting import eventually

NAMESPACE, NAME, GROUP, NODE = "recorded-ns", "recorded-pod", "recorded-job", "recorded-node"
RUNNING = 2
"""The index of the line in which the pod runs."""


async def record_life(cluster):
    """The watch's lines for one training pod: created, bound, running, succeeded, deleted."""
    await create_namespace(cluster, NAMESPACE)
    requests = {"cpu": "8", "memory": "64Gi", GPU: "1"}
    body = pod(NAMESPACE, NAME, requests, group=GROUP, node="", restartPolicy="Never")
    body["metadata"]["labels"] = {"volcano.sh/job-name": GROUP, "team": "vision"}
    body["metadata"] |= owned_by(_job(GROUP))
    body["spec"]["volumes"] = [{"name": name, "emptyDir": {}} for name in ("data", "shm")]
    body["spec"]["containers"][0] |= {
        "args": ["python", "train.py", "--epochs=90"],
        "env": [{"name": f"SETTING_{number}", "value": "value"} for number in range(8)],
        "volumeMounts": [{"name": name, "mountPath": f"/{name}"} for name in ("data", "shm")],
    }
    watch = {"watch": "true", "timeoutSeconds": "30"}
    async with await cluster.open("GET", PODS.path(NAMESPACE), params=watch) as response:
        await cluster.create(PODS, body)
        binding = {"kind": "Binding", "metadata": {"name": NAME}, "target": {"name": NODE}}
        await cluster.request("POST", PODS.path(NAMESPACE, NAME, "binding"), binding)
        start = int(time.time()) - 3600
        for status in (pod_status(start), pod_status(start, start + 1800)):
            await set_pod_status(cluster, NAMESPACE, NAME, status)
        await cluster.delete(PODS, NAME, NAMESPACE)
        lines = [await response.content.readline() for _ in range(6)]
    return [*lines[:4], lines[5]]


def _job(name):
    metadata = {"name": name, "uid": f"uid-{name}", "resourceVersion": "1"}
    more = {"creationTimestamp": "2026-01-01T00:00:00Z"}
    return {"apiVersion": JOBS.api_version, "kind": JOBS.kind, "metadata": metadata | more}


def stamped(line, number, version, namespaces):
    """One line of the recording, for the pod with this number."""
    metadata = _metadata(line)
    for old, new in (
        (metadata["uid"], str(uuid.UUID(int=number * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128))),
        (f'"resourceVersion":"{metadata["resourceVersion"]}"', f'"resourceVersion":"{version}"'),
        (NAMESPACE, f"team-{number // 10 % namespaces}"),
        (NAME, f"pod-{number}"),
        (GROUP, f"job-{number // 10}"),
        (NODE, f"node-{number % 5000}"),
    ):
        line = line.replace(old.encode(), new.encode())
    return line


@cache
def _metadata(line):
    return json.loads(line)["object"]["metadata"]


def lives(lines, numbers, namespaces):
    """The lines of these pods' whole lives. The first has version 2, as a list has 1."""
    for index, (number, line) in enumerate(itertools.product(numbers, lines)):
        yield stamped(line, number, 2 + index, namespaces)


def _node(number):
    metadata = {"name": f"node-{number}", "uid": f"node-{number}", "resourceVersion": "1"}
    more = {"creationTimestamp": "2026-01-01T00:00:00Z", "labels": {f"{GPU}.product": "H100"}}
    size = {"cpu": "256", "memory": "2Ti", "ephemeral-storage": "3Ti", "pods": "110", GPU: "32"}
    ready = {"type": "Ready", "status": "True", "lastTransitionTime": more["creationTimestamp"]}
    status = {"capacity": size, "allocatable": size, "conditions": [ready]}
    spec = {"unschedulable": not number % 50}
    return json.dumps({"metadata": metadata | more, "spec": spec, "status": status}).encode()


class _Replay:
    def __init__(self, lines, listed, watched, namespaces, real, kinds):
        self._listed, self._namespaces, self._real, self._kinds = listed, namespaces, real, kinds
        running = json.dumps(json.loads(lines[RUNNING])["object"], separators=(",", ":")).encode()
        self._template = b'{"object":%s}' % running
        self._history = defaultdict(list)
        self._history["pods"] += lives(lines, range(listed, listed + watched), namespaces)
        self._grown = asyncio.Event()
        self._cluster = None

    async def answer(self, request):
        plural = request.path.rpartition("/")[2]
        if request.path.startswith("/tell/"):
            self._history[plural] += (await request.content.read()).splitlines(keepends=True)
            self._grown.set()
            self._grown = asyncio.Event()
            return web.Response()
        if plural.startswith("node-"):
            return web.Response(body=_node(int(plural.removeprefix("node-"))))
        if plural.startswith("job-"):
            return web.json_response(_job(plural))
        if self._real and plural not in self._kinds:
            return await self._forward(request)
        if plural == "kube-system":
            return web.Response(status=404)
        if request.query.get("watch", "").lower() == "true":
            return await self._watch(request, self._history[plural])
        return web.Response(body=self._page(plural, request.query))

    def _page(self, plural, query):
        count = {"pods": self._listed, "nodes": 5000}.get(plural, 0)
        start = int(query.get("continue", 0))
        end = min(start + int(query.get("limit", count)), count)
        items = [
            _node(n)
            if plural == "nodes"
            else stamped(self._template, n, 1, self._namespaces)[10:-1]
            for n in range(start, end)
        ]
        # A request for one item asks only how far the history goes.
        version = 1 + (len(self._history[plural]) if query.get("limit") == "1" else 0)
        metadata = {"resourceVersion": str(version), "continue": str(end) if end < count else ""}
        return b'{"metadata":%s,"items":[%s]}' % (json.dumps(metadata).encode(), b",".join(items))

    async def _watch(self, request, history):
        response = web.StreamResponse()
        await response.prepare(request)
        sent = int(request.query["resourceVersion"]) - 1
        due = time.time() + int(request.query["timeoutSeconds"])
        while (left := due - time.time()) > 0:
            if some := history[sent : sent + 18]:
                await response.write(b"".join(some))
                sent += len(some)
            else:
                await wait_at_most(self._grown, left)
        return response

    async def _forward(self, request):
        self._cluster = self._cluster or Cluster(await load_credentials(self._real))
        options = {"headers": {"Accept": request.headers["Accept"]}, "seconds": 120}
        body = await request.json() if request.can_read_body else None
        try:
            given = await self._cluster.open(request.method, request.path_qs, body, **options)
        except ApiError as error:
            return web.Response(status=error.status)
        async with given:
            response = web.StreamResponse()
            await response.prepare(request)
            async for chunk in given.content.iter_any():
                await response.write(chunk)
        return response


def _serve(port, *arguments):
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", _Replay(*arguments).answer)
    web.run_app(app, host=LOOPBACK, port=port, print=None, handler_cancellation=True)


@asynccontextmanager
async def replaying(
    folder, lines, *, listed=0, watched=0, namespaces=500, real=None, kinds=("pods", "nodes")
):
    """A kubeconfig for a cluster that has `listed` running pods and sees `watched` come and go.

    All but these `kinds` are those of the `real` kubeconfig, if one is given. Lines posted to
    /tell/PLURAL are added to that kind's history, in which versions count up from 2.
    """
    port = free_port()
    arguments = port, lines, listed, watched, namespaces, real, kinds
    server = multiprocessing.get_context("spawn").Process(target=_serve, args=arguments)
    server.start()
    config = {
        "current-context": "replay",
        "clusters": [{"name": "replay", "cluster": {"server": f"http://{LOOPBACK}:{port}"}}],
        "contexts": [{"name": "replay", "context": {"cluster": "replay"}}],
        "users": [],
    }
    path = folder / "replay.kubeconfig"
    path.write_text(yaml.safe_dump(config))
    try:
        await eventually(lambda: is_listening(port))
        yield path
    finally:
        server.kill()
        server.join()
