"""Odd values, and events of every kind with some of their fields replaced by them."""

import copy
import json
import random

from hypothesis import HealthCheck, settings

from queueledger.domain.accounting.events import Gap, Message, Unreadable
from queueledger.domain.accounting.facts import (
    BudgetFact,
    Condition,
    GrantFact,
    ImportFact,
    NamespaceQueueFact,
    NodeFact,
    QueueFact,
)
from queueledger.domain.instants import FOREVER
from tests.support.money import adjustment, card, rate
from tests.support.objects import GPU
from tests.support.story import Story, at

ODD_TEXT = "\u202e\u200b\U0001f4a5e\u0301\ufeff<b>'\"%_\\u0000"
_random = random.Random(0)
WIDEST = "".join(chr(_random.randrange(0x10000, 0x10FFFF)) for _ in range(317))
"""Four bytes a character and incompressible: the worst for an index key."""

TEXTS = [
    *(
        "",
        " ",
        "\0",
        "\ud800",
        ODD_TEXT,
        WIDEST,
        WIDEST[:63],
        "x" * 3000,
        "ns",
        "ns/top",
        "ns/leaf",
    ),
    *("0", "-1", "1/0", "NaN", "1e30", "1e999999999", "9" * 40, "1\n", "\u0663", "0000-00"),
    *("0001-01-01T00:00:00+23:00", "9999-12-31T23:59:59-23:00", "1970-01", "8999-12", "Running"),
]
NUMBERS = [0, 1, -1, at(-9000), at(3), FOREVER - 1, FOREVER, 2**63 - 1, 2**63, 10**40, 0.5]
OTHERS = [None, True, [], {}, [[]], {"": {}}]


def seeded(examples):
    quiet = list(HealthCheck)
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=quiet,
    )


def every_kind(cluster="test"):
    story = Story(cluster)
    story.namespace(at(0), "ns", "vision")
    story.see(at(0), "", "node-1", NodeFact("h100"))
    story.see(at(0), "", "q", QueueFact("root", {GPU: "8"}, {GPU: "8"}, {GPU: "4"}, state="Open"))
    for name, parent in ("top", "q"), ("leaf", "ns/top"):
        limits, ready = {GPU: "2"}, [Condition("Ready", "True", "Ready", "fine")]
        grant = GrantFact(parent, limits)
        fact = NamespaceQueueFact(parent, limits, limits, limits, conditions=ready, granted=grant)
        story.see(at(0), "ns", name, fact)
    story.group(at(1), "ns", "job", "ns/leaf", gpus=2)
    story.group(at(1), "ns", "waits", "ns/leaf", "Pending", gpus=2)
    story.ran(at(1), at(2), "ns", "done", group="job", node_class="h100", labels={"team": "a"})
    story.pod(at(2), "ns", "runs", group="job", deletion_at=at(4), grace_seconds=7200, since=at(1))
    story.see(at(2), "ns", "row", ImportFact("q", at(-9), at(-8), {GPU: "1"}, "vision", "h100"))
    card(story, "card", rate(per_hour="2", unit="1"))
    adjustment(story, "credit", "vision", "2026-03", "-1")
    story.see(at(0), "", "budget", BudgetFact({"tenant": "vision", "limits": {"cost": "9"}}))
    story.put(Gap("Pod", at(2), at(3)), at(3))
    story.put(Unreadable("why"), at(3))
    story.listing += 1
    story.relisted(at(5), "Pod", ["Pod-ns-done"], at(4))
    story.heartbeat(at(2000))
    return story.take()


def places(value):
    """Each container within a JSON value, with each of its keys."""
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def spoil(document, chance):
    """A copy with a value or two replaced, mostly by others of their type."""
    document = copy.deepcopy(document)
    for _ in range(chance.choice([1, 1, 2])):
        holder, key = chance.choice(list(places(document)))
        alike = {str: TEXTS, int: NUMBERS}.get(type(holder[key]), OTHERS)
        if isinstance(holder, dict) and chance.random() < 0.1:
            holder[chance.choice(TEXTS)] = holder.pop(key)
        else:
            odd = chance.choice(alike if chance.random() < 0.9 else TEXTS + NUMBERS + OTHERS)
            holder[key] = copy.deepcopy(odd)
    return document


def spoiled(message, chance):
    payload = json.dumps(spoil(json.loads(message.payload), chance)).encode()
    return Message(message.partition, message.key, payload)
