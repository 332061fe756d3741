"""Every state of the queues, read from etcd itself, so that no outage above it hides one."""

import asyncio
import base64
import json
import time

import aiohttp

from queueledger.embedded.process import Service
from tests.faults.truth import Change, Held, Holder
from tests.support.objects import GPU
from tests.support.queue_checker import faults_in

_PREFIX = "/registry/scheduling.volcano.sh/"
_RANGE = {
    "key": base64.b64encode(_PREFIX.encode()).decode(),
    "range_end": base64.b64encode(_PREFIX[:-1].encode() + b"0").decode(),
}
# The collector may hear of a change before this process does.
LAG_SECONDS = 3


class History(Service):
    """Checks each state of the tree, and adds each tenant's guarantee to `truth`."""

    def __init__(self, etcd, truth):
        self.invalid = {}
        """Each fault of the tree, with the first revision that had it."""
        self.states = 0
        self._url = etcd.url
        self._truth = truth
        self._guarantees = {}

    async def start(self, since=None):
        """What is there now may have been so ever `since`."""
        self._http = aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(total=None), read_bufsize=2**22
        )
        self._objects = {"queues": {}, "podgroups": {}, "namespacequeues": {}}
        self._tree = None
        listed = await self._call("kv/range", _RANGE)
        self._take([{"kv": pair} for pair in listed.get("kvs", ())], listed["header"], since)
        self._task = asyncio.create_task(self._follow(int(listed["header"]["revision"]) + 1))

    async def stop(self):
        self._task.cancel()
        await self._http.close()

    def require_whole(self):
        assert not self._task.done(), f"the tree's history broke off: {self._task.exception()!r}"

    async def compact(self):
        revision = (await self._call("kv/range", {"key": _RANGE["key"]}))["header"]["revision"]
        await self._call("kv/compaction", {"revision": revision})

    async def _call(self, method, body):
        async with self._http.post(f"{self._url}/v3/{method}", json=body) as response:
            return await response.json()

    async def _follow(self, revision):
        request = {"create_request": {**_RANGE, "start_revision": revision}}
        async with self._http.post(f"{self._url}/v3/watch", json=request) as response:
            async for line in response.content:
                result = json.loads(line)["result"]
                assert not result.get("canceled"), result
                for event in result.get("events", ()):
                    self._take([event], {"revision": event["kv"]["mod_revision"]})

    def _take(self, events, header, since=None):
        for event in events:
            path = base64.b64decode(event["kv"]["key"]).decode().removeprefix(_PREFIX)
            kind, _, name = path.partition("/")
            if event.get("type") == "DELETE":
                self._objects[kind].pop(name, None)
            else:
                self._objects[kind][name] = json.loads(base64.b64decode(event["kv"]["value"]))
        specs = {name: queue.get("spec", {}) for name, queue in self._objects["queues"].items()}
        occupied = {group["spec"]["queue"] for group in self._objects["podgroups"].values()}
        if (specs, occupied) != self._tree:
            self._tree = specs, occupied
            self.states += 1
            for fault in faults_in(specs, occupied):
                self.invalid.setdefault(fault, header["revision"])
        self._note_guarantees(since)

    def _note_guarantees(self, since):
        """A child's guarantee is part of its parent's, so only the topmost count.

        A child whose parent has been deleted is topmost until its own grant is taken back.
        """
        totals = dict.fromkeys(self._guarantees, 0)
        grants = {
            path: granted
            for path, queue in self._objects["namespacequeues"].items()
            if (granted := queue.get("status", {}).get("granted"))
        }
        for path, granted in grants.items():
            namespace = path.partition("/")[0]
            if f"{namespace}/{granted['parent']}" not in grants:
                gpus = int(granted.get("guarantee", {}).get(GPU, 0))
                totals[namespace] = totals.get(namespace, 0) + gpus
        now = time.time()
        for namespace, gpus in totals.items():
            if since or gpus != self._guarantees.get(namespace):
                change = Change(Held("", gpus) if gpus else None, since or now - LAG_SECONDS, now)
                key = "guaranteed", namespace, ""
                self._truth.setdefault(key, Holder()).changes.append(change)
        self._guarantees = totals
