"""A real pod's life as the API server tells it, and a server that replays it for many pods.

The local API server writes a few hundred pods a second, far fewer than a collector can read.
"""

import asyncio
import json
import multiprocessing
import time
import uuid
from contextlib import asynccontextmanager
from functools import cache

import yaml
from aiohttp import web

from queueledger.cluster.client import ApiError, Cluster
from queueledger.cluster.credentials import load_credentials
from queueledger.cluster.resources import PODS
from queueledger.embedded.process import LOOPBACK, free_port, is_listening
from tests.support.objects import GPU, create_namespace, pod, pod_status, set_pod_status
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


def _serve(port, lines, listed, watched, namespaces, real):
    changes = b"".join(
        stamped(line, listed + number, 2 + number * len(lines) + step, namespaces)
        for number in range(watched)
        for step, line in enumerate(lines)
    )
    running = json.dumps(json.loads(lines[RUNNING])["object"], separators=(",", ":")).encode()
    template = b'{"object":%s}' % running

    def node(number):
        metadata = {"name": f"node-{number}", "uid": f"node-{number}", "resourceVersion": "1"}
        more = {"creationTimestamp": "2026-01-01T00:00:00Z", "labels": {f"{GPU}.product": "H100"}}
        return json.dumps({"metadata": metadata | more}).encode()

    async def forward(request):
        if "cluster" not in clients:
            clients["cluster"] = Cluster(await load_credentials(real))
        options = {"headers": {"Accept": request.headers["Accept"]}, "seconds": 120}
        body = await request.json() if request.can_read_body else None
        try:
            given = await clients["cluster"].open(request.method, request.path_qs, body, **options)
        except ApiError as error:
            return web.Response(status=error.status)
        async with given:
            response = web.StreamResponse()
            await response.prepare(request)
            async for chunk in given.content.iter_any():
                await response.write(chunk)
        return response

    async def answer(request):
        plural, query = request.path.rpartition("/")[2], request.query
        if real and not request.path.startswith(("/api/v1/pods", "/api/v1/nodes")):
            return await forward(request)
        if plural == "kube-system":
            return web.Response(status=404)
        if plural.startswith("node-"):
            return web.Response(body=node(plural.removeprefix("node-")))
        if query.get("watch", "").lower() != "true":
            count = {"pods": listed, "nodes": 5000}.get(plural, 0)
            start = int(query.get("continue", 0))
            end = min(start + int(query.get("limit", count)), count)
            items = [
                node(n) if plural == "nodes" else stamped(template, n, 1, namespaces)[10:-1]
                for n in range(start, end)
            ]
            metadata = {"resourceVersion": "1", **({"continue": str(end)} if end < count else {})}
            body = b'{"metadata":%s,"items":[%s]}'
            return web.Response(body=body % (json.dumps(metadata).encode(), b",".join(items)))
        response = web.StreamResponse()
        await response.prepare(request)
        if plural == "pods" and query.get("resourceVersion") == "1":
            for start in range(0, len(changes), 2**16):
                await response.write(changes[start : start + 2**16])
        await asyncio.sleep(int(query["timeoutSeconds"]))
        return response

    app, clients = web.Application(), {}
    app.router.add_route("*", "/{path:.*}", answer)
    web.run_app(app, host=LOOPBACK, port=port, print=None, handler_cancellation=True)


@asynccontextmanager
async def replaying(folder, lines, *, listed=0, watched=0, namespaces=500, real=None):
    """A kubeconfig for a cluster that has `listed` running pods and sees `watched` come and go.

    All but its pods and nodes are those of the `real` kubeconfig, if one is given.
    """
    port = free_port()
    arguments = port, lines, listed, watched, namespaces, real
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
