"""One seed of the queue tree: real reconcilers, several at once, against tenants' random edits.

Every state that the Queues and PodGroups pass through is held to the scheduler's demands.
"""

import asyncio
import itertools
import random
from collections import Counter
from contextlib import ExitStack
from functools import cache, partial
from unittest.mock import patch

from msgspec.json import decode, encode

from queueledger.installation.seal_policy import SEAL_MARK, SEAL_POLICY, sealed_in
from queueledger.kube import list_watch
from queueledger.kube.client import ApiError
from queueledger.reconciler.tree import namespace_reconciler, parent_sealer
from queueledger.reconciler.tree.creation_fence import PLANNED_FROM
from queueledger.settings import Settings
from tests.simulation.api import Api, Client
from tests.simulation.checker import require
from tests.simulation.loop import Clock, Loop, Process
from tests.simulation.world import GPU, stamp
from tests.support.queue_checker import faults_in
from tests.support.queues import reconcile_queues

ANCHORS = ("research", "batch")
NAMESPACES = ("a", "b", "c")
NAMES = ("p", "q", "r", "s")
LAST_ACT = 40
_ALLOWED = "queueledger.io/allowed-namespaces"
_WATCHED = ("queues", "namespacequeues", "queuetrees", "queuegrants", "podgroups")
_SCHEDULER = "tiers: [{plugins: [{name: capacity, enableHierarchy: true}]}]"
_seal_policy = cache(lambda sealed, make=parent_sealer.seal_policy: encode(make(sealed)))


@cache
def _settings():
    return Settings(seal_seconds=2)


class WritableApi(Api):
    """Adds writes with their preconditions, finalizers, two policies and Volcano's opening."""

    def __init__(self, loop, chance, say):
        super().__init__(loop, chance)
        self.slow_until = 0
        self.after_write = lambda: None
        self.writes = Counter()
        self.fence = {}
        """The version of each QueueGrant in the cache of the policy `queueledger-fence`."""
        self.fence_lag = 0
        self._say = say
        self._uids = itertools.count()

    def latency(self, method):
        """A slow write can land long after its sender has died."""
        is_slow = method != "GET" and self.loop.now < self.slow_until and self.chance.random() < 0.3
        return self.chance.uniform(0, 6) if is_slow else super().latency(method)

    def write(self, method, plural, namespace, name, body, params):
        if plural == "events":
            return {}
        if plural == "podgroups":
            if self.is_sealed(body["spec"]["queue"]):
                raise ApiError(422, SEAL_MARK)
            return body
        if plural == "queues" and method == "POST":
            self.check_fence(body["metadata"]["annotations"][PLANNED_FROM], params)
            if "dryRun" in params:
                return body
        name = name or body["metadata"]["name"]
        old = self.objects[plural].get((namespace, name))
        if old is None and method != "POST" and "policies" not in plural:
            raise ApiError(404, "not found")
        asked = body.get("preconditions") or body["metadata"]
        if old and (method == "POST" or self.conflicts(old["metadata"], asked)):
            self.writes["lost races"] += 1
            raise ApiError(409, "conflict")
        require(plural != "queues" or name.startswith(("nq.", "nqp.")), f"{name} was written")
        if plural == "queues" and method == "POST":
            owner = body["metadata"]["annotations"]["queueledger.io/mirror-of"]
            if tuple(owner.split("/")) not in self.objects["namespacequeues"]:
                self._fail(f"{name} was created for a NamespaceQueue that is gone")
        self.writes["mirror writes" if plural == "queues" else "other writes"] += 1
        self.after_write()
        if method == "DELETE":
            return self.store(plural, old, remove=True)
        is_status = plural == "namespacequeues" and "spec" not in body
        if (method == "PATCH" or is_status) and old:
            body = {**old, **body, "metadata": old["metadata"] | body["metadata"]}
        return self.store(plural, body)

    def conflicts(self, metadata, asked):
        return any(
            asked.get(key, metadata[key]) != metadata[key] for key in ("uid", "resourceVersion")
        )

    def check_fence(self, planned_from, params):
        namespace, version = planned_from.split("/")
        if int(version) < (current := self.fence.get(namespace, 0)):
            self.writes["late creations refused"] += "dryRun" not in params
            raise ApiError(403, f"its QueueGrant is now at version {current}")

    def specs(self):
        return {name: queue["spec"] for (_, name), queue in self.objects["queues"].items()}

    def is_sealed(self, queue):
        policy = self.objects["validatingadmissionpolicies"].get(("", SEAL_POLICY))
        return queue.startswith("nqp.") or (policy and queue in sealed_in(policy))

    def store(self, plural, obj, *, remove=False):
        now = stamp(int(self.loop.now))
        fresh = {"uid": str(next(self._uids)), "creationTimestamp": now, "generation": 1}
        metadata = fresh | obj["metadata"]
        remove = remove or ("deletionTimestamp" in metadata and not metadata.get("finalizers"))
        obj = self.put(plural, {**obj, "metadata": metadata}, remove=remove)
        if plural in _WATCHED:
            self._say(f"{self.loop.now:7.3f} {'removed' if remove else 'wrote'} {plural}", obj)
        if plural == "queuegrants":
            lag = self.delays[plural] + self.fence_lag
            self.loop.at(self.loop.now + lag, self._tell_fence, obj["metadata"])
        if plural in ("queues", "podgroups"):
            self.check()
        if plural == "queues" and not (remove or obj.get("status")):
            self.loop.at(self.loop.now + 0.02, self._open, metadata["name"])
        return obj

    def check(self):
        occupied = {group["spec"]["queue"] for group in self.objects["podgroups"].values()}
        if faults := faults_in(self.specs(), occupied):
            self._fail(faults)

    def _fail(self, complaint):
        """Raise outside the request, where the reconciler would take it for its own failure."""
        self.loop.at(0, require, False, f"at {self.loop.now:.3f}: {complaint}")

    def _tell_fence(self, grant):
        name = grant["name"]
        self.fence[name] = max(self.fence.get(name, 0), int(grant["resourceVersion"]))

    def _open(self, name):
        if queue := self.objects["queues"].get(("", name)):
            self.put("queues", {**queue, "status": {"state": "Open"}})


class Run:
    def __init__(self, seed, say=lambda *_: None, *, api=WritableApi):
        """`api` lets a test take a safeguard away."""
        self.loop, self.chance, self.say = Loop(), random.Random(seed), say
        self.api = api(self.loop, self.chance, say)
        self.faults = 0
        self._leaders = []

    def play(self):
        with ExitStack() as stack:
            for module in (list_watch, parent_sealer, namespace_reconciler):
                stack.enter_context(patch.object(module, "time", Clock))
            # Parsing its manifest anew would be most of a run's cost.
            stack.enter_context(
                patch.object(
                    parent_sealer, "seal_policy", lambda s: decode(_seal_policy(frozenset(s)))
                )
            )
            self.loop.play(self._main())
        return self.api.writes + Counter(faults=self.faults)

    async def _main(self):
        loop, chance = self.loop, self.chance
        self._install()
        self._lead()
        for _ in range(14):
            at = chance.uniform(0, LAST_ACT)
            # In bursts, so that edits race with the passes that they cause.
            for _ in range(chance.randint(1, 6)):
                loop.at(at + chance.choice([0, 0.01, 0.03, 0.5]) * chance.random(), self._act)
        for _ in range(chance.choice([0, 2, 4, 7])):
            loop.at(chance.uniform(0, LAST_ACT), self._strike)
        try:
            await asyncio.sleep(LAST_ACT + 15)
            self.api.after_write = lambda: None
            await asyncio.sleep(15)
            for leader in self._leaders[:-1]:
                leader.kill()
            await asyncio.sleep(45)
            version = self.api.version
            await asyncio.sleep(11)
            require(self.api.version == version, "it never stops writing")
            self._check_settled()
        finally:
            for leader in self._leaders:
                leader.kill()

    def _install(self):
        store = self.api.store
        for plural, part, field in (
            ("namespacequeues", "status", "mirror"),
            ("queues", "spec", "dequeueStrategy"),
        ):
            schema = {"openAPIV3Schema": {"properties": {part: {"properties": {field: {}}}}}}
            crd = {"metadata": {"name": f"{plural}.scheduling.volcano.sh"}}
            store("customresourcedefinitions", crd | {"spec": {"versions": [{"schema": schema}]}})
        place = {"namespace": "volcano-system", "name": "volcano-scheduler-configmap"}
        store("configmaps", {"metadata": place, "data": {"conf": _SCHEDULER}})
        store("queues", {"metadata": {"name": "root"}, "spec": {}})
        for name in ANCHORS:
            metadata = {"name": name, "annotations": {_ALLOWED: "*"}}
            store("queues", {"metadata": metadata, "spec": _limits(12, 8, 4)})

    def _lead(self):
        work = partial(reconcile_queues, Client(self.api), _settings())
        self._leaders.append(Process(self.loop, work))

    def _act(self):
        chance, objects = self.chance, self.api.objects
        namespace, name, luck = chance.choice(NAMESPACES), chance.choice(NAMES), chance.random()
        metadata = {"namespace": namespace, "name": name}
        queue = objects["namespacequeues"].get((namespace, name))
        if luck < 0.7:
            self._edit(queue or {"metadata": metadata, "spec": {}})
        elif luck < 0.8 and queue:
            metadata = queue["metadata"] | {"deletionTimestamp": stamp(int(self.loop.now))}
            self.api.store("namespacequeues", {**queue, "metadata": metadata})
        elif luck < 0.83:
            anchor = objects["queues"]["", chance.choice(ANCHORS)]
            allowed = {"annotations": {_ALLOWED: chance.choice(["", "a,b", "*", "*"])}}
            self.api.store("queues", {**anchor, "metadata": anchor["metadata"] | allowed})
        elif groups := [g for g in objects["podgroups"].values() if chance.random() < 0.4]:
            self.api.store("podgroups", groups[0], remove=True)
        else:
            # Only the policies stand in a workload's way: the webhook may be down.
            target = chance.choice([f"nq.{namespace}.{name}"] * 8 + [*ANCHORS])
            if not self.api.is_sealed(target):
                self.api.store("podgroups", {"metadata": metadata, "spec": {"queue": target}})

    def _edit(self, queue):
        chance, metadata = self.chance, queue["metadata"]
        tops = [f"cluster/{anchor}" for anchor in ANCHORS]
        siblings = [n for s, n in self.api.objects["namespacequeues"] if s == metadata["namespace"]]
        parent = queue["spec"].get("parent")
        if parent is None or chance.random() < 0.25:
            parent = chance.choice([*tops, *siblings, *siblings])
        deserved = chance.choice([2, 4, 5, 8] if parent in tops else [0, 1, 2, 3])
        capability = chance.choice([None, deserved, deserved + 2, 13])
        spec = _limits(capability, deserved, chance.randint(0, deserved // 2 + 1))
        self.api.store("namespacequeues", {**queue, "spec": spec | {"parent": parent}})

    def _strike(self):
        chance, api, now = self.chance, self.api, self.loop.now
        self.faults += 1
        fault = chance.choice(["crash", "depose"] * 2 + ["rival", "delay", "slow", "compact"])
        seconds = chance.choice([0.05, 1, 4, 10])
        self.say(f"{now:7.3f} {fault} {seconds}")
        match fault:
            case "crash" | "depose":
                self._after_writes(chance.randrange(6), partial(self._replace, fault, seconds))
            case "rival":
                self._lead()
            case "delay":
                plural = chance.choice(_WATCHED)
                api.delays[plural] = chance.choice([0.1, 1, 3])
                self.loop.at(now + seconds, api.delays.pop, plural, None)
            case "slow":
                api.slow_until = now + seconds
            case "compact":
                api.compact()
                api.break_watches(chance.choice(["early", "reset", "silent"]))

    def _after_writes(self, count, action):
        writes = itertools.count()
        self.api.after_write = lambda: next(writes) == count and action()

    def _replace(self, fault, seconds):
        leader = self._leaders[-1]
        stop = leader.kill if fault == "crash" else partial(leader.pause, seconds)
        leader.after_steps(self.chance.randrange(4), stop)
        self._lead()

    def _check_settled(self):
        """Each queue is answered, and what its status says is granted is what its mirror has."""
        objects = self.api.objects
        mirrors = {name: q["spec"] for (_, name), q in objects["queues"].items() if "." in name}
        for key, queue in objects["namespacequeues"].items():
            status = queue.get("status", {})
            reasons = {each["type"]: each["reason"] for each in status.get("conditions", ())}
            require(reasons.get("Ready", "MirrorPending") != "MirrorPending", f"{key} still waits")
            if status.get("mirror", "").startswith("nq."):
                own = [g for (s, _), g in objects["podgroups"].items() if s == key[0]]
                count = [g["spec"]["queue"] for g in own].count(status["mirror"])
                require(status["unknown"] >= count, f"{key} does not count its {count} PodGroups")
            mirror, granted = mirrors.pop(status.get("mirror"), {}), status.get("granted", {})
            require(bool(mirror) == bool(granted), f"{key} has {mirror} but is granted {granted}")
            wanted = [granted, queue["spec"]] if reasons["Ready"] == "Ready" else [granted]
            for each, kind in itertools.product(wanted, ("capability", "deserved")):
                require(each.get(kind, {}) == mirror.get(kind, {}), f"{key}: {kind} differs")
        require(not mirrors, f"mirrors of nothing: {sorted(mirrors)}")


def _limits(capability, deserved, guarantee):
    spec = {} if capability is None else {"capability": {GPU: str(capability)}}
    spec |= {"deserved": {GPU: str(deserved)}} if deserved else {}
    return spec | ({"guarantee": {"resource": {GPU: str(guarantee)}}} if guarantee else {})
