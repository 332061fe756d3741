"""A cluster with everything in it that the queues, history and jobs can show."""

import time
import uuid

from queueledger.domain.accounting.facts import (
    Condition,
    GrantFact,
    ImportFact,
    NamespaceQueueFact,
    PodGroupFact,
    QueueFact,
)
from queueledger.domain.instants import HOUR
from queueledger.domain.queues.references import MIRROR_OF, mirror_name
from queueledger.kube.resources import NAMESPACES
from tests.support.money import card, rate
from tests.support.objects import GPU, create_namespace, unique
from tests.support.story import Story

OWN, OTHER = unique("optics"), unique("hush")
LONG = "a-queue-whose-name-goes-on-and-on-for-far-longer-than-a-phone-is-wide"
ODD = "../a b?c#d%2F<i>"
UID = "0b7e6a52-55c1-4f0e-9a51-3c1d2e4f5a6b"
SAID = (
    f"queue <{mirror_name(OWN, 'train')}> lost to <{mirror_name(OTHER, 'train')}>, "
    f"{OTHER}/gone and queue/{mirror_name(OTHER, 'gone')}: 0/8 nodes have {GPU}"
)
REFUSAL = "guarantee is more than the parent has left. Its last granted spec stays in force"


_START = (int(time.time()) // HOUR - 101) * HOUR


def at(hours):
    """The story takes 100 hours and ends a little while ago, so that pages' defaults show it."""
    return _START + round(hours * HOUR)


def see(story, time, namespace, name, fact, **fields):
    """A UID made of a long name would be too long."""
    uid = uuid.uuid5(uuid.NAMESPACE_URL, f"{fact.kind}/{namespace}/{name}")
    story.see(time, namespace, name, fact, uid=str(uid), **fields)


def queue(story, namespace, name, gpus, ready=None, **fields):
    limits, mirror = {GPU: str(gpus)}, mirror_name(namespace, name)
    spec = {"parent": "shared", "capability": limits, "state": "Open"}
    conditions = [ready or Condition("Ready", "True", "Ready", "it takes work")]
    own = NamespaceQueueFact(
        **spec, granted=GrantFact("shared"), mirror=mirror, conditions=conditions
    )
    owner = {MIRROR_OF: f"{namespace}/{name}"}
    time = at(9 if fields else 0)
    see(story, time, namespace, name, own, **fields)
    see(story, time, "", mirror, QueueFact(**spec, annotations=owner), **fields)


def group(story, hours, namespace, name, job, phase="Running", queue="train", said="", **fields):
    conditions = [Condition("Unschedulable", "True", "NotEnoughResources", said)] if said else []
    fact = PodGroupFact(f"{namespace}/{queue}", phase, job, conditions=conditions)
    see(story, at(hours), namespace, name, fact, **fields)


def running(story, hours, namespace, name, gpus, group):
    story.pod(at(hours), namespace, name, gpus, group=group, scheduled_at=at(hours))


async def story_in(cluster):
    story = Story()
    story.heartbeat(at(0))
    card(story, "standard", rate(per_hour="2"), time=at(0))
    story.see(at(0), "", "root", QueueFact(state="Open"))
    story.see(at(0), "", "shared", QueueFact("root", {GPU: "64"}, state="Open"))
    story.see(at(0), "", "unused", QueueFact("root", {GPU: "5"}, state="Open"))
    for namespace in OWN, OTHER:
        await create_namespace(cluster, namespace)
        uid = (await cluster.get(NAMESPACES, namespace))["metadata"]["uid"]
        story.namespace(at(0), namespace, uid=uid)
    queue(story, OWN, "train", 4)
    queue(story, OWN, "dev", 2, Condition("Ready", "False", "ParentConstraintViolation", REFUSAL))
    queue(story, OWN, LONG, 1)
    queue(story, OTHER, "train", 20)
    queue(story, OTHER, "gone", 1)
    queue(story, OTHER, "gone", 1, removed=True)
    for number in range(20):
        queue(story, OTHER, f"spare-{number}", 1)

    # A Volcano Job that ran twice, and another tenant's of the same name.
    first, second = f"fit-{UID}", f"fit-{UID[::-1]}"
    group(story, 1, OWN, first, "fit")
    earlier = {"group": first, "scheduled_at": at(3), "uid": "earlier"}
    story.pod(at(3), OWN, "fit-worker-0", 2, **earlier)
    story.pod(at(5), OWN, "fit-worker-0", 2, **earlier, end_reason="reclaimed", removed=True)
    group(story, 6, OWN, first, "fit", removed=True)
    group(story, 10, OWN, second, "fit")
    for number in range(2):
        running(story, 10.5, OWN, f"fit-worker-{number}", 4, second)
    group(story, 10, OTHER, first, "fit")
    running(story, 10, OTHER, "fit-worker-0", 15, first)

    group(story, 20, OWN, f"stuck-{UID}", "stuck", "Pending", "dev", SAID)
    group(story, 20, OWN, f"podgroup-{UID}", "web-5d9c", "Pending", "dev")
    group(story, 20, OWN, "ray-tune-pg", "tune")
    story.ran(at(21), at(22), OWN, "tune-head", group="ray-tune-pg")
    group(story, 23, OWN, "ray-tune-pg", "tune", removed=True)
    story.ran(at(21), at(23), OWN, "bare")
    story.see(at(30), OWN, ODD, ImportFact("retired", at(21), at(22), {GPU: "3"}))
    story.heartbeat(at(100))
    return story
