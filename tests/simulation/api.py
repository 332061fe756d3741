"""An API server and the wire to it: paged lists, watches, and the ways in which they fail."""

from collections import defaultdict, deque

import aiohttp
from msgspec import Raw
from msgspec.json import encode

from queueledger.kube.client import ApiError, Cluster
from tests.simulation.loop import refuse_the_dead, settle


class Response:
    def __init__(self, body):
        self._body = body

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        pass

    async def read(self):
        return self._body

    @property
    def content(self):
        return self

    async def readany(self):
        body, self._body = self._body, b""
        return body


class Watch(Response):
    """Both ends of one stream. The reader's side behaves as aiohttp's does."""

    def __init__(self, api, plural, wanted, after, deadline):
        self.plural, self.wanted, self.after = plural, wanted, after
        self.backlog = deque()
        self._api, self._loop, self._deadline = api, api.loop, deadline
        self._buffer, self._ended, self._error, self._waiter = b"", False, None, None
        self._arrival = 0

    @property
    def content(self):
        return self

    async def __aexit__(self, *_):
        self._close()

    def read_nowait(self):
        if self._error:
            raise self._error
        chunk, self._buffer = self._buffer, b""
        return chunk

    def at_eof(self):
        return self._ended and not self._buffer

    async def readany(self):
        if not (self._buffer or self._ended or self._error):
            self._waiter = self._loop.create_future()
            await self._waiter
        return self.read_nowait()

    def send(self, data):
        """Bytes, None for a clean end, or an error."""
        now = self._loop.now
        self._arrival = max(self._arrival, now + self._api.delays[self.plural])
        if self._arrival <= now:
            return self._arrive(data)
        self._api.delayed.append((now, self._arrival))
        if self._arrival > self._deadline:
            return self._loop.at(self._deadline, self._arrive, TimeoutError())
        if isinstance(data, bytes):
            self._loop.at(self._arrival, self._arrive, data[:40])
            data = data[40:]
        return self._loop.at(self._arrival, self._arrive, data)

    def trickle(self, pace):
        """Send a long backlog slowly. The watch's timeout does not wait for it."""
        if self.backlog and self in self._api.watches:
            self.send(self.backlog.popleft())
            self._api.delayed.append((self._loop.now, self._loop.now + pace))
            self._loop.at(self._loop.now + pace, self.trickle, pace)

    def end(self, *last):
        if self._close():
            for data in last:
                self.send(data)

    def go_silent(self):
        if self._close():
            self._loop.at(self._deadline, self._arrive, TimeoutError())

    def _close(self):
        return self._api.watches.pop(self, False)

    def _arrive(self, data):
        if isinstance(data, bytes):
            self._buffer += data
        elif data is None:
            self._ended = True
        else:
            self._error = data
        if self._waiter:
            settle(self._waiter, None)


class Api:
    def __init__(self, loop, chance):
        self.loop, self.chance = loop, chance
        self.objects = defaultdict(dict)
        """By plural, then by namespace and name."""
        self.version = self.oldest = 100
        self.compacted = 0
        """etcd has no earlier version to list, though the watch cache may still replay it."""
        self.watches = {}
        self.absent = set()
        self.down_until = 0
        self.delays = defaultdict(float)
        self.stalled = set()
        """The kinds whose watches end on time without having sent anything."""
        self.delayed = []
        """Each stretch in which something was held up on the wire."""
        self.page_size = chance.choice([2, 5, 500])
        self.pace = chance.choice([0, 0, 0.7])
        self.bookmarks = chance.random() < 0.5
        self._history = defaultdict(list)
        self._lists = []

    def put(self, plural, obj, *, remove=False):
        self.version += 1
        obj = {**obj, "metadata": {**obj["metadata"], "resourceVersion": str(self.version)}}
        key = obj["metadata"].get("namespace", ""), obj["metadata"]["name"]
        former = self.objects[plural].pop(key, None)
        change = "MODIFIED" if former else "ADDED"
        if not remove:
            self.objects[plural][key] = obj
        line = encode({"type": "DELETED" if remove else change, "object": obj}) + b"\n"
        self._history[plural].append((self.version, self.loop.now, key, line, former))
        for watch in self.watches:
            if watch.plural == plural and watch.wanted(key) and self.version > watch.after:
                (watch.backlog.append if watch.backlog else watch.send)(line)
        return obj

    def compact(self):
        self.oldest = self.version = self.version + 1
        self._history.clear()

    def compact_etcd(self):
        self.compacted = self.version

    def break_watches(self, how, plural=None):
        for watch in [each for each in self.watches if plural in (None, each.plural)]:
            match how:
                case "early":
                    watch.end(None)
                case "cut":
                    watch.end(b'{"type":"MODIFIED","object":{"metad', None)
                case "reset":
                    watch.end(aiohttp.ClientPayloadError())
                case "silent":
                    watch.go_silent()

    def receive(self, answer, deadline, method, path, body, params):
        parts = path.split("/")[3 if path.startswith("/api/") else 4 :]
        namespace = ""
        if parts[0] == "namespaces" and len(parts) > 2:
            _, namespace, *parts = parts
        plural, name = parts[0], "".join(parts[1:2])
        try:
            if self.loop.now < self.down_until:
                raise ConnectionRefusedError
            if plural in self.absent:
                raise ApiError(404, "the server could not find the requested resource")
            if method != "GET":
                outcome = Response(
                    encode(self.write(method, plural, namespace, name, body, params))
                )
            elif name:
                outcome = Response(encode(self.find(plural, namespace, name)))
            else:
                only = params.get("fieldSelector", "").partition("metadata.name=")[2]

                def wanted(key):
                    return namespace in ("", key[0]) and only in ("", key[1])

                if "watch" in params:
                    return settle(answer, self._watch(plural, wanted, params, deadline))
                outcome = Response(self._page(plural, wanted, params))
        except (ApiError, OSError) as error:
            outcome = error
        if not (delay := self.delays[plural]):
            return settle(answer, outcome)
        self.delayed.append((self.loop.now, self.loop.now + delay))
        return self.loop.at(self.loop.now + delay, settle, answer, outcome)

    def latency(self, method):
        return 0.002 + self.chance.random() * 0.008

    def write(self, method, plural, namespace, name, body, params):
        assert plural == "leases", f"the collector sent a {method} for {plural}"
        old = self.objects[plural].get((namespace, body["metadata"]["name"]))
        if (old and old["metadata"]["resourceVersion"]) != body["metadata"].get("resourceVersion"):
            raise ApiError(409 if old else 404, "conflict")
        return self.put(plural, body)

    def find(self, plural, namespace, name):
        if (namespace, name) not in self.objects[plural]:
            raise ApiError(404, f"{plural} {name} not found")
        return self.objects[plural][namespace, name]

    def _page(self, plural, wanted, params):
        if token := params.get("continue"):
            if "resourceVersionMatch" in params:
                raise ApiError(422, "resourceVersionMatch is forbidden when continue is provided")
            version, oldest, items = self._lists[int(token)]
            if oldest != self.oldest:
                raise ApiError(410, "the provided continue parameter is too old")
        else:
            is_exact = params.get("resourceVersionMatch") == "Exact"
            version = int(params["resourceVersion"]) if is_exact else self.version
            if params.get("resourceVersion") == "0":  # The watch cache may be behind.
                is_exact = True
                version = max(version - self.chance.randrange(30), self.oldest, self.compacted)
            found = self._objects_at(plural, version) if is_exact else self.objects[plural]
            items = [found[key] for key in sorted(found) if wanted(key)]
        size = min(self.page_size, int(params["limit"]))
        metadata = {"resourceVersion": str(version)}
        if items[size:]:
            metadata["continue"] = str(len(self._lists))
            self._lists.append((version, self.oldest, items[size:]))
        return encode({"metadata": metadata, "items": items[:size]})

    def _objects_at(self, plural, version):
        if version > self.version:
            raise ApiError(504, f"Timeout: Too large resource version: {version}")
        if version < max(self.oldest, self.compacted):
            raise ApiError(410, "The resourceVersion for the provided list is too old.")
        found = dict(self.objects[plural])
        for written, _, key, _, former in reversed(self._history[plural]):
            if written > version:
                found[key] = former
        return {key: obj for key, obj in found.items() if obj}

    def _watch(self, plural, wanted, params, deadline):
        """One from a version that is yet to come waits in silence."""
        after, now = int(params["resourceVersion"]), self.loop.now
        watch = Watch(self, plural, wanted, after, deadline)
        history = self._history[plural]
        if plural in self.stalled:
            self.loop.at(now + int(params["timeoutSeconds"]), watch.send, None)
            return watch
        self.watches[watch] = True
        if after < self.oldest:
            status = Raw(b'{"code":410,"message":"too old resource version"}')
            watch.end(encode({"type": "ERROR", "object": status}) + b"\n", None)
        elif history and history[-1][0] > after:
            missed = [(at, line) for v, at, key, line, _ in history if v > after and wanted(key)]
            if missed and self.pace and missed[0][0] < now - 8:
                watch.backlog.extend(line for _, line in missed)
                watch.trickle(self.pace)
            elif missed:
                watch.send(b"".join(line for _, line in missed))
        self.loop.at(now + int(params["timeoutSeconds"]), self._time_out, watch)
        return watch

    def _time_out(self, watch):
        if self.bookmarks and not watch.backlog and self.version > watch.after:
            mark = b'{"type":"BOOKMARK","object":{"metadata":{"resourceVersion":"%d"}}}\n'
            watch.end(mark % self.version, None)
        watch.end(None)


class Client(Cluster):
    """The production client, down to where it would touch a socket."""

    def __init__(self, api):
        self._api = api

    async def open(self, method, path, body=None, *, params=None, headers=None, seconds=30):
        refuse_the_dead()
        api, loop = self._api, self._api.loop
        answer = loop.create_future()
        request = answer, loop.now + seconds, method, path, body, dict(params or {})
        loop.at(loop.now + api.latency(method), api.receive, *request)
        return await answer
