"""Two tenants under one cluster Queue, as the events that a collector would write."""

from queueledger.domain.accounting.facts import (
    Condition,
    GrantFact,
    NamespaceQueueFact,
    PodGroupFact,
    QueueFact,
)
from queueledger.domain.queues.references import mirror_name
from tests.support.objects import GPU
from tests.support.story import at

READY = [Condition("Ready", "True", "Ready")]


def limits(capability=None, guarantee=None):
    given = {"capability": capability, "guarantee": guarantee, "deserved": guarantee}
    return {kind: {GPU: str(gpus)} for kind, gpus in given.items() if gpus is not None}


def queue(story, name, parent="root", state="Open", annotations=None, priority=0, **gpus):
    fact = QueueFact(
        parent, state=state, annotations=annotations or {}, priority=priority, **limits(**gpus)
    )
    story.see(at(0), "", name, fact, uid=name)


def namespace_queue(story, name, parent, *, leaf=True, state="Open", priority=0, **gpus):
    """With its mirror. Names are the ledger's."""
    namespace, own = name.split("/")
    fact = NamespaceQueueFact(
        parent, state=state, conditions=READY, granted=GrantFact(parent), **limits(**gpus)
    )
    story.see(at(0), namespace, own, fact, uid=f"NamespaceQueue-{namespace}-{own}"[:63])
    above = mirror_name(*parent.split("/"), parent=True) if "/" in parent else parent
    mirror = mirror_name(namespace, own, parent=not leaf)
    queue(story, mirror, above, state, {"queueledger.io/mirror-of": name}, priority, **gpus)


def running(story, name, queue, gpus, hour=1):
    namespace, own = name.split("/")
    story.group(at(hour), namespace, own, queue, gpus=gpus)
    story.pod(at(hour), namespace, f"{own}-0", gpus, group=own, scheduled_at=at(hour))


def waiting(story, name, queue, gpus=0, hour=2, phase="Pending", **fields):
    minimum = {GPU: str(gpus), f"requests.{GPU}": str(gpus), "count/pods": "1"} if gpus else {}
    fact = PodGroupFact(queue, phase, min_resources=minimum, **fields)
    story.see(at(hour), *name.split("/"), fact)


def two_tenants(story, vision="vision", speech="speech", uids=None):
    """research holds 16 GPUs. speech is guaranteed 4 and uses 6; vision uses 7."""
    for name in (vision, speech):
        story.namespace(at(0), name, uid=(uids or {}).get(name, name))
    queue(story, "root", "")
    queue(story, "research", capability=16, guarantee=8)
    queue(story, "finance", capability=2)
    namespace_queue(story, f"{vision}/all", "research", leaf=False, capability=14, guarantee=2)
    namespace_queue(story, f"{vision}/train", f"{vision}/all")
    namespace_queue(story, f"{vision}/dev", f"{vision}/all", capability=2, guarantee=1)
    namespace_queue(story, f"{speech}/secret", "research", guarantee=4)
    running(story, f"{vision}/big", f"{vision}/train", 5)
    running(story, f"{vision}/notebook", f"{vision}/dev", 2)
    running(story, f"{speech}/whisper", f"{speech}/secret", 6)
    story.heartbeat(at(9))
