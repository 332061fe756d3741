"""Tenants at work, and the true record of what each of their objects held and when.

Nothing here comes from the product. Times are seconds since the start of the run.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cache
from typing import NamedTuple

from tests.simulation.loop import START

GPU = "nvidia.com/gpu"
DEVICE = "deviceclass/gpu.nvidia.com"
NODE_CLASSES = {"node-1": "H100", "node-2": "L4", "late": "A10", "hami": "T4", "slow": "V100"}
"""`late` gets its label during the run, `hami` shares its cards, and `slow` has a wrong clock."""
CARD_MIB = 16384
QUEUES = ("q1", "q2", "q3")
MISSING_QUEUE = "no-such-queue"
CUSTOM = ("podgroups", "namespacequeues")
# Go adds a grace period as int64 nanoseconds: the first lands in 1759, the second a second on.
OVERFLOWING = (10**10, 18_446_744_075)


class Change(NamedTuple):
    at: float
    value: object
    write: int
    """The number of the write that made it."""
    dated: bool = False
    """Whether the object itself says when this happened."""


@dataclass(frozen=True)
class Thing:
    plural: str
    uid: str
    namespace: str
    name: str
    created: int
    gpus: int = 0
    owner: str = ""
    """A Namespace's tenant, a PodGroup's queue, a pod's PodGroup, a NamespaceQueue's parent."""
    phase: str = "Pending"
    node: str = ""
    scheduled: int | None = None
    finished: int | None = None
    deleted: int | None = None
    grace: int = 0
    deadline: int | None = None
    """The first honest one."""
    scheduler: str = "volcano"
    claim: str = ""
    """The name of a pod's ResourceClaim."""
    users: tuple = ()
    """The pods that a ResourceClaim is reserved for."""
    granted: int = CARD_MIB // 4
    """The memory of each card that a pod's annotation claims. On `hami` it gets a quarter."""


@dataclass
class Life:
    """The truth about one object."""

    first: Thing
    home: str
    """The UID of its Namespace."""
    node: str = ""
    stamped: int = 0
    """The latest time that a pod's PodScheduled condition has given."""
    removals: list = field(default_factory=list)
    holds: list = field(default_factory=list)
    gpus: list = field(default_factory=list)
    owner: list = field(default_factory=list)
    claims: list = field(default_factory=list)
    """The devices that were reserved for a pod. Only a restore gives it a second reservation."""


class NodeState(NamedTuple):
    gpus: int = 8
    cordoned: bool = False
    ready: bool = True
    ready_since: int = -99


class World:
    def __init__(self, api, chance):
        self.lives = {}
        self.things = {}
        self.restored = False
        self._api, self._loop, self._chance = api, api.loop, chance
        self._numbers = itertools.count(1)
        self._backup = None
        self._spared = set()
        self.nodes = {name: [Change(-99, NodeState(), 0)] for name in NODE_CLASSES}
        for name in NODE_CLASSES:
            self.put_node(name, labelled=name != "late")
        for name in QUEUES:
            queue = self._metadata(Thing("queues", name, "", name, -99), 0)
            api.put("queues", {"metadata": queue})
        self._reusable = [self.create("namespaces", "", name, owner=name) for name in "abe"]
        self._acts = [
            *[self._new_pod, self._advance_pod, self._advance_pod] * 3,
            *[self._change_group, self._change_group, self._change_queue] * 2,
            *[self._delete_pod, self._delete_pod, self._trick, self._trick, self._change_namespace],
        ]

    def act(self):
        if self._loop.now >= self._api.down_until:
            self._chance.choice(self._acts)(self._chance.choice("aabe"))
            self._release_claims()

    def put_node(self, name, *, labelled=True):
        node = self._metadata(Thing("nodes", name, "", name, -99), 0)
        node["labels"] = {f"{GPU}.product": NODE_CLASSES[name]} if labelled else {}
        if name == "hami":
            node["annotations"] = {
                "hami.io/node-nvidia-register": f"a,10,{CARD_MIB},100,T4,0,true:"
            }
        state = self.nodes[name][-1].value
        ready = {"type": "Ready", "status": str(state.ready), "lastHeartbeatTime": stamp(self._now)}
        ready["lastTransitionTime"] = stamp(state.ready_since)
        status = {"allocatable": {GPU: str(state.gpus)}, "conditions": [ready]}
        spec = {"unschedulable": state.cordoned}
        self._api.put("nodes", {"metadata": node, "spec": spec, "status": status})

    def change_node(self, chance):
        """Cordon a Node or lift that, let it fail or recover, or resize it."""
        if self._loop.now >= self._api.down_until:
            name = chance.choice(["node-1", "node-2"])
            old = self.nodes[name][-1].value
            edits = [
                {"cordoned": not old.cordoned},
                {"ready": not old.ready, "ready_since": self._now},
                {"gpus": chance.choice([4, 7, 8])},
            ]
            self.nodes[name].append(Change(self._loop.now, old._replace(**chance.choice(edits)), 0))
            self.put_node(name)

    def drop_crd(self, plural):
        for thing in self._all(plural):
            self.write(thing, remove=True)
        self._api.absent.add(plural)
        self._api.objects["customresourcedefinitions"].pop(("", f"{plural}.scheduling.volcano.sh"))
        self._api.break_watches("early", plural)

    def add_crd(self, plural):
        self._api.absent.discard(plural)
        name = f"{plural}.scheduling.volcano.sh"
        self._api.put("customresourcedefinitions", {"metadata": {"name": name}})

    def back_up(self):
        self._backup = dict(self.things), self._api.version, dict(self._api.objects["leases"])
        self._reusable = []
        # So that versions are behind after a restore, unless it is a hidden one.
        self._api.version += 5000

    def restore(self, *, bump, hidden=False):
        """Put the cluster back as it was. The kubelets follow suit.

        `hidden`: versions exceed their earlier values before any watch can reconnect.
        """
        things, version, self._api.objects["leases"] = self._backup
        height = self._api.version
        self._spared = {uid for uid, thing in self.things.items() if thing.deleted is not None}
        for thing in [each for uid, each in self.things.items() if uid not in things]:
            self.write(thing, remove=True)
        self._api.version = self._api.version + 5000 if bump else version
        for thing in things.values():
            if thing.plural not in self._api.absent:
                self.write(thing, dated=False)
        # No object of a restored etcd is newer than it. The kubelets report their Nodes again.
        for node in list(self._api.objects["nodes"].values()):
            self._api.put("nodes", node)
        self._api.compact()
        if hidden:
            self._api.version = max(self._api.version, height) + 1
        self.restored = True

    @property
    def witnessed_in_backup(self):
        return sum(int(lease["spec"]["holderIdentity"]) for lease in self._backup[2].values())

    @property
    def _now(self):
        return int(self._loop.now)

    def _all(self, plural, namespace=None):
        things = self.things.values()
        return [t for t in things if t.plural == plural and namespace in (None, t.namespace)]

    def _pick(self, things):
        return self._chance.choice(things) if things else None

    def namespace(self, name):
        return next((t for t in self._all("namespaces") if t.name == name), None)

    def create(self, plural, namespace, name, **fields):
        home = self.namespace(namespace)
        if plural in self._api.absent or (namespace and not home):
            return None
        uid = f"{self._chance.getrandbits(16):04x}-{plural}-{next(self._numbers)}"
        thing = Thing(plural, uid, namespace, name, self._now, **fields)
        self.lives[uid] = Life(thing, home.uid if home else uid)
        return self.write(thing)

    def _new_pod(self, namespace):
        pick = self._chance.choice
        node = pick(["", "", "", *NODE_CLASSES])
        fields = {"gpus": pick([1, 2, 4]), "owner": pick(["j1", "j1", "j2", ""]), "node": node}
        fields["scheduler"] = pick(["volcano", "volcano", "default-scheduler"])
        name = f"pod-{next(self._numbers)}"
        if not node:  # Only a scheduler allocates a claim.
            fields["claim"] = pick(["", "shared", "shared", f"{name}-gpus"])
        self.create("pods", namespace, name, **fields)

    def bind(self, pod, node, devices=0):
        if pod.claim:
            self._allocate(pod, devices)
        self.write(replace(pod, node=node, scheduled=self._now))

    def _allocate(self, pod, devices):
        claim = self._claim_named(pod.namespace, pod.claim)
        if claim is None:
            claim = self.create("resourceclaims", pod.namespace, pod.claim)
        # With alternatives, each allocation can differ from the last.
        gpus = claim.gpus or devices or self._chance.choice([1, 2, 2])
        self.write(replace(claim, gpus=gpus, users=(*claim.users, pod.uid)))
        self.lives[pod.uid].claims.append(Change(self._loop.now, gpus, self._last_write))

    def _release_claims(self):
        """As the controller does when a pod has ended."""
        running = {t.uid for t in self._all("pods") if t.phase in ("Pending", "Running")}
        for claim in self._all("resourceclaims"):
            users = tuple(uid for uid in claim.users if uid in running)
            if users != claim.users:
                claim = self.write(replace(claim, users=users, gpus=claim.gpus if users else 0))
                if not users and (claim.name != "shared" or self._chance.random() < 0.3):
                    self.write(claim, remove=True)

    def _claim_named(self, namespace, name):
        return next((t for t in self._all("resourceclaims", namespace) if t.name == name), None)

    def _advance_pod(self, _):
        if (pod := self._pick(self._all("pods"))) is None:
            return
        now, luck = self._now, self._chance.random()
        if not pod.node:
            node = self.lives[pod.uid].node or self._chance.choice(list(NODE_CLASSES))
            self.bind(pod, node)
        elif pod.phase == "Pending":
            # The kubelet adds PodScheduled to a pod that was created with its node.
            self.write(replace(pod, phase="Running", scheduled=pod.scheduled or now))
        elif pod.phase != "Running":
            self.write(pod, remove=True)
        elif pod.deadline is not None and now >= pod.deadline:
            # A node that has rebooted gives the time of the reboot as the pod's end.
            self.write(replace(pod, phase="Succeeded", finished=now), remove=luck < 0.5)
        elif luck < 0.4:
            self.write(replace(pod, phase="Succeeded", finished=now))
        elif luck < 0.6:
            self.write(replace(pod, phase="Failed"))

    def _delete_pod(self, _):
        pod = self._pick([t for t in self._all("pods") if t.uid not in self._spared])
        if pod is None:
            return
        now, grace = self._now, self._chance.choice([0, 4, 30, *OVERFLOWING])
        if pod.deleted is not None or not grace or not pod.node:
            # A shorter grace period counts from the first request.
            self.write(replace(pod, deleted=pod.deleted or now, grace=0), remove=True)
        else:
            self.terminate(pod, grace)

    def terminate(self, pod, grace):
        now = self._now
        deadline = None if grace in OVERFLOWING else now + grace
        self.write(replace(pod, deleted=now, grace=grace, deadline=deadline))
        if deadline:
            self._loop.at(deadline, self._expire, pod.uid, self._last_write)

    def _expire(self, uid, deletion):
        if thing := self.things.get(uid):
            self._note(thing, deletion, present=True, dated=True)

    def _trick(self, _):
        pod = self._pick([t for t in self._all("pods") if t.phase in ("Pending", "Running")])
        if pod and pod.node == "hami":
            self.write(replace(pod, granted=1))
        elif pod and pod.node and self._chance.random() < 0.7:
            self.write(replace(pod, gpus=self._chance.choice([1, 2, 3, 4])))
        elif pod and pod.owner:
            self.write(replace(pod, owner=self._chance.choice(["j1", "j2", "free"])))

    def _change_group(self, namespace):
        pick = self._chance.choice
        name = pick(["j1", "j1", "j2"])
        group = self._pick([t for t in self._all("podgroups", namespace) if t.name == name])
        edit = pick(
            [
                *({"phase": pick(["Pending", "Inqueue", "Running", "Completed"])},) * 2,
                {"gpus": pick([1, 2, 4])},
                {"owner": pick([*QUEUES, MISSING_QUEUE])},
                None,
            ]
        )
        if group is None:
            fields = {"gpus": 3, "owner": pick(["q1", "q2"]), "phase": pick(["Pending", "Inqueue"])}
            self.create("podgroups", namespace, name, **fields)
        else:
            self.write(replace(group, **edit or {}), remove=edit is None)

    def _change_queue(self, namespace):
        queues = {t.name: t for t in self._all("namespacequeues", namespace)}
        name = self._chance.choice(["team", "x", "y"]) if queues else "team"
        gpus = self._chance.choice([4, 6, 8] if name == "team" else [0, 1, 2])
        if name not in queues:
            parent = "cluster/research" if name == "team" else "team"
            self.create("namespacequeues", namespace, name, gpus=gpus, owner=parent)
        elif self._chance.random() < 0.3 and (name != "team" or len(queues) == 1):
            self.write(queues[name], remove=True)
        else:
            self.write(replace(queues[name], gpus=gpus))

    def _change_namespace(self, name):
        tenant = self._chance.choice(["vision", "speech", "search"])
        if (home := self.namespace(name)) is None:
            return
        if self._chance.random() < 0.6 or home.uid not in {t.uid for t in self._reusable}:
            self.write(replace(home, owner=tenant))
        else:
            for thing in [t for t in reversed(self.things.values()) if t.namespace == name]:
                self.write(thing, remove=True)
            self.write(home, remove=True)
            again = self._loop.now + self._chance.choice([1, 5])
            self._loop.at(again, lambda: self.create("namespaces", "", name, owner=tenant))

    def write(self, thing, *, remove=False, dated=True):
        number = self._last_write = next(self._numbers)
        self.things[thing.uid] = thing
        if remove:
            del self.things[thing.uid]
            self.lives[thing.uid].removals.append(self._loop.now)
        dated = dated and not (remove or self.restored) and thing.phase != "Failed"
        dated = dated and not (thing.node == "slow" and thing.phase == "Succeeded")
        self._note(thing, number, present=not remove, dated=dated and thing.plural == "pods")
        body = _BODIES[thing.plural](thing)
        metadata = self._metadata(thing, number) | body.get("metadata", {})
        self._api.put(thing.plural, {**body, "metadata": metadata}, remove=remove)
        return thing

    def _note(self, thing, number, *, present, dated):
        life, now = self.lives[thing.uid], self._loop.now
        life.node = life.node or thing.node
        life.stamped = max(life.stamped, thing.scheduled or 0)
        match thing.plural:
            case "pods":
                holds = bool(thing.node) and thing.phase in ("Pending", "Running")
                holds = holds and (thing.deadline is None or now < thing.deadline)
            case "podgroups":
                holds = thing.phase in ("Inqueue", "Running")
            case _:
                holds = True
        for timeline, value, own_time in (
            (life.holds, int(holds and present), dated),
            (life.gpus, thing.gpus, False),
            (life.owner, thing.owner, False),
        ):
            if not timeline or timeline[-1].value != value:
                timeline.append(Change(now, value, number, own_time))

    def _metadata(self, thing, number):
        return {
            "name": thing.name,
            "namespace": thing.namespace,
            "uid": thing.uid,
            "creationTimestamp": stamp(thing.created),
            # It reaches the log but no fact, and so tells the checker which writes were ever seen.
            "managedFields": [{"manager": str(number)}],
        }

    def by_name(self, plural):
        found = defaultdict(list)
        for life in self.lives.values():
            if life.first.plural == plural:
                found[life.first.namespace, life.first.name].append(life)
        return found


@cache
def stamp(second):
    return datetime.fromtimestamp(START + second, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _pod(pod):
    metadata = {"annotations": {"scheduling.k8s.io/group-name": pod.owner} if pod.owner else {}}
    container = {"name": "main", "resources": {"requests": {GPU: str(pod.gpus)}}}
    status = {"phase": pod.phase}
    if pod.node == "hami":
        container["resources"]["requests"] |= {f"{GPU}mem": str(CARD_MIB // 4)}
        metadata["annotations"]["hami.io/vgpu-devices-allocated"] = f"a,NVIDIA,{pod.granted},0:;"
    if pod.deleted is not None:
        nanoseconds = (pod.grace * 10**9 + 2**63) % 2**64 - 2**63
        metadata["deletionTimestamp"] = stamp(pod.deleted + nanoseconds // 10**9)
        metadata["deletionGracePeriodSeconds"] = pod.grace
    if pod.scheduled is not None:
        bound = {"type": "PodScheduled", "status": "True"}
        status["conditions"] = [bound | {"lastTransitionTime": stamp(pod.scheduled)}]
    if pod.finished is not None:
        state = {"terminated": {"finishedAt": stamp(pod.finished - 3600 * (pod.node == "slow"))}}
        status["containerStatuses"] = [{"name": "main", "state": state}]
    spec = {"containers": [container], "nodeName": pod.node, "schedulerName": pod.scheduler}
    if pod.claim:
        spec["resourceClaims"] = [{"name": "gpus", "resourceClaimName": pod.claim}]
    return {"metadata": metadata, "spec": spec, "status": status}


def _claim(claim):
    options = [{"name": name, "deviceClassName": DEVICE.partition("/")[2]} for name in "12"]
    results = [{"request": f"gpus/{claim.gpus}"}] * claim.gpus
    users = [{"resource": "pods", "uid": uid} for uid in claim.users]
    return {
        "spec": {"devices": {"requests": [{"name": "gpus", "firstAvailable": options}]}},
        "status": {"allocation": {"devices": {"results": results}}, "reservedFor": users}
        if results
        else {},
    }


_BODIES = {
    "pods": _pod,
    "resourceclaims": _claim,
    "namespaces": lambda t: {"metadata": {"labels": {"queueledger.io/tenant": t.owner}}},
    "podgroups": lambda t: {
        "spec": {"queue": t.owner, "minResources": {GPU: str(t.gpus)}},
        "status": {"phase": t.phase},
    },
    "namespacequeues": lambda t: {
        "spec": {"parent": t.owner},
        "status": {"granted": {"parent": t.owner, "guarantee": {GPU: str(t.gpus)}}},
    },
}
