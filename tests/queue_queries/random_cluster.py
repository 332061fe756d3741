"""Random changes to a small cluster, including trees that Volcano would refuse."""

from queueledger.domain.accounting.facts import (
    GrantFact,
    NamespaceQueueFact,
    PodFact,
    PodGroupFact,
    QueueFact,
)
from queueledger.domain.accounting.holdings import TenantScope
from queueledger.domain.queues.references import MIRROR_OF, mirror_name
from tests.queue_queries.scene import limits
from tests.support.objects import GPU
from tests.support.story import Story, at

NAMESPACES = ["vision", "speech"]
QUEUES = ["root", "a", "b", "c"]
NAMESPACE_QUEUES = [f"{namespace}/{name}" for namespace in NAMESPACES for name in "xyz"]
MIRRORS = {
    mirror_name(*name.split("/"), parent=name.endswith("x")): name for name in NAMESPACE_QUEUES
}
GROUPS = [f"job-{number}" for number in range(5)]


class RandomCluster:
    def __init__(self, name, random):
        self.story, self.random, self.now = Story(name), random, at(0)
        self.alive = {}
        """The UID and fact of each object, by kind, namespace and name."""
        self.scopes = {}
        for namespace in NAMESPACES:
            self.change_tenant(namespace)

    def change(self):
        self.now += self.random.choice([0, 1, 60])
        weights = {
            self.queue: 4,
            self.namespace_queue: 4,
            self.mirror: 3,
            self.group: 10,
            self.pod: 9,
            self.remove: 4,
            self.relist: 1,
            self.change_tenant: 0.3,
        }
        self.random.choices(list(weights), list(weights.values()))[0]()

    def see(self, namespace, name, fact):
        key = fact.kind, namespace, name
        uid = self.alive[key][0] if key in self.alive else self.random.randbytes(8).hex()
        self.alive[key] = uid, fact
        self.story.see(self.now, namespace, name, fact, uid=uid)

    def spec(self):
        pick = self.random.choice
        amounts = limits(pick([None, 4, 16]), pick([None, 1, 3]))
        return {"priority": pick([0, 0, 5]), "state": pick(["Open", "Open", "Closed"]), **amounts}

    def queue(self):
        pick = self.random.choice
        name = pick(QUEUES)
        parent = pick(["root", "root", "", pick(QUEUES), pick([*MIRRORS])])
        path = pick(["", f"root/sci/{name}", f"root/sci/bio/{name}"])
        hierarchy = {"volcano.sh/hierarchy": path}
        self.see("", name, QueueFact(parent, annotations=hierarchy, **self.spec()))

    def namespace_queue(self):
        pick = self.random.choice
        namespace, name = pick(NAMESPACE_QUEUES).split("/")
        parent = pick([*QUEUES, f"{namespace}/x", f"{namespace}/y"])
        granted = pick([None, GrantFact(parent), GrantFact(parent)])
        self.see(namespace, name, NamespaceQueueFact(parent, granted=granted, **self.spec()))

    def mirror(self):
        pick = self.random.choice
        name = pick([*MIRRORS])
        annotations = pick([{MIRROR_OF: MIRRORS[name]}] * 5 + [{}])
        parent = pick([*QUEUES, pick([*MIRRORS])])
        self.see("", name, QueueFact(parent, annotations=annotations, **self.spec()))

    def group(self):
        pick = self.random.choice
        namespace = pick(NAMESPACES)
        own = [name for name in NAMESPACE_QUEUES if name.startswith(namespace)]
        fact = PodGroupFact(
            pick([*QUEUES, *own, *own, pick(NAMESPACE_QUEUES), pick([*MIRRORS])]),
            pick(["", "Pending", "Pending", "Inqueue", "Inqueue", "Running", "Unknown"]),
            min_resources={GPU: pick("126")},
            priority_class=pick(["", "", "urgent"]),
        )
        self.see(namespace, pick(GROUPS), fact)

    def pod(self):
        pick = self.random.choice
        job, phase = pick(GROUPS), pick(["Pending", "Running", "Running", "Succeeded"])
        node = "" if phase == "Pending" else pick(["node-0", "node-1"])
        fact = PodFact({GPU: pick("12")}, pick([job, job, job, "", pick(GROUPS)]), phase, node)
        key = pick(NAMESPACES), f"{job}-{pick('012')}"
        # A pod never leaves its Node, but it can always name another PodGroup.
        if known := self.alive.get((fact.kind, *key)):
            fact.node = known[1].node or node
        self.see(*key, fact)

    def remove(self):
        if self.alive:
            key = self.random.choice([*self.alive])
            uid, fact = self.alive.pop(key)
            self.story.see(self.now, *key[1:], fact, uid=uid, removed=True)

    def relist(self):
        """Some objects of one kind disappear without an event of their own."""
        kind = self.random.choice(["Pod", "PodGroup", "Queue", "NamespaceQueue"])
        for key in [*self.alive]:
            if key[0] == kind and self.random.random() < 0.3:
                del self.alive[key]
        self.story.listing += 1
        alive = [uid for key, (uid, _) in self.alive.items() if key[0] == kind]
        self.story.relisted(self.now, kind, alive, self.now - 1)

    def change_tenant(self, namespace=None):
        namespace = namespace or self.random.choice(NAMESPACES)
        tenant = self.random.choice(["one", "two"])
        self.story.namespace(self.now, namespace, tenant, uid=namespace)
        self.scopes[namespace] = TenantScope(self.story.cluster, namespace, tenant)
