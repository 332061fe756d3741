"""The events of a busy cluster: skewed tenants, gangs of mixed size, and jobs that overlap."""

import random
import uuid

from queueledger.domain.accounting.facts import PodFact, PodGroupFact
from tests.support.objects import GPU
from tests.support.story import MARCH, Story

SHAPES = [
    {"cpu": str(8 * gpus), "memory": str(gpus * 2**36), GPU: str(gpus)} for gpus in (1, 2, 4, 8)
]


def churn(pods, *, namespaces=200, queues_each=5, seed=1, slower=1):
    """Messages in order of time, for two jobs a second that run for ten minutes on average.

    With `slower`, jobs come so many times less often.
    """
    rng, sightings, now, made = random.Random(seed), [], MARCH, 0

    def see(namespace, name, created, *states):
        uid = str(uuid.UUID(int=rng.getrandbits(128)))
        for step, (time, fact) in enumerate(states, 1):
            fields = {"uid": uid, "created": created, "removed": step == len(states)}
            sightings.append((time, len(sightings), namespace, name, fact, fields))

    while made < pods:
        now += slower * (rng.random() < 0.5)
        namespace = f"ns-{int(namespaces * rng.random() ** 3)}"
        queue, job = f"{namespace}/queue-{rng.randrange(queues_each)}", f"job-{made}"
        start = now + rng.randrange(1, 60)
        end = start + 1 + int(rng.expovariate(1 / 600))
        requests, size = rng.choice(SHAPES), rng.choice([1, 1, 1, 2, 4, 8, 16])
        phases = (now, "Pending"), (start, "Inqueue"), (start + 1, "Running"), (end, "Running")
        states = [(at, PodGroupFact(queue, phase, job, size, {}, requests)) for at, phase in phases]
        see(namespace, job, now, *states)
        node = "node", rng.choice(["NVIDIA-A100", "NVIDIA-H100"])
        over = PodFact(requests, job, "Succeeded", *node, start, end)
        for number in range(size):
            see(
                *(namespace, f"{job}-worker-{number}", now),
                (now, PodFact(requests, job)),
                (start, PodFact(requests, job, "Pending", *node, start)),
                (start + 1, PodFact(requests, job, "Running", *node, start)),
                (end, over),
                (end + 30, over),
            )
        made += size

    story = Story()
    for number in range(namespaces):
        story.namespace(MARCH - 1, f"ns-{number}")
    for time, _, namespace, name, fact, fields in sorted(sightings, key=lambda each: each[:2]):
        story.see(time, namespace, name, fact, **fields)
    return story.take(), made
