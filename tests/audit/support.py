"""A seeded, unruly log, and a way to record it at chosen times."""

import random

from queueledger.domain.events import Entry, Gap, Heartbeat, Message
from queueledger.domain.facts import Grant, NamespaceQueueFact, QueueFact
from queueledger.ledger.digest import ledger_digest
from queueledger.ledger.partitions import lock_position
from queueledger.log.contract import by_partition
from queueledger.projector.batches import project
from tests.support.objects import GPU
from tests.support.story import Story, at


def unruly(seed, count):
    """Two clusters with the same UIDs: repeats, relists, deposed collectors, changes of tenant."""
    chance = random.Random(seed)
    stories = [Story("test"), Story("edge")]
    messages = []
    for step in range(count):
        story, now = chance.choice(stories), at(0) + 700 * step
        space, job = chance.choice("abc"), f"job-{chance.randrange(3)}"
        life, gone = step // 40, chance.random() < 0.15
        pod = f"pod-{life}-{chance.randrange(5)}"
        match chance.randrange(14):
            case 0:
                tenant = chance.choice(["vision", "speech"])
                story.namespace(now, space, tenant, uid=f"{space}-{step // 150}", removed=gone)
            case 1 | 2:
                queue, gpus = chance.choice(["q", f"{space}/x"]), chance.randrange(3)
                uid = f"{space}-{job}-{life}"
                story.group(now, space, job, queue, gpus=gpus, uid=uid, removed=gone)
            case 3:
                name, parent = chance.choice([("x", "q"), ("y", f"{space}/x")])
                grant = Grant(parent, {GPU: str(chance.randrange(8))})
                story.see(now, space, name, NamespaceQueueFact(granted=grant), removed=gone)
            case 4:
                story.heartbeat(now - chance.choice([0, 0, 0, 50_000]))
            case 5:
                story.listing += 1
                alive = [f"Pod-{s}-pod-{life}-{n}" for s in "ab" for n in range(3)]
                story.relisted(now, chance.choice(["Pod", "Pod", "PodGroup"]), alive, now - 9000)
            case 6:
                story.epoch = max(story.epoch + chance.choice([2, 2, -1]), 1)
                story.put(Heartbeat(now, retired=gone), now, partition=chance.randrange(4))
            case 7:
                story.put(Gap("Pod", now - 60, now), now)
                story.see(now, "", "q", QueueFact(weight=step))
                story.messages += [*messages[-3:], Message(step % 4, b"", b"\xff not an event")]
            case 8:
                story.ran(now - 4000, now, space, pod, 2, group=job)
            case _:
                story.pod(now, space, pod, chance.choice([1, 4, "-1"]), group=job, removed=gone)
        messages += story.take()
    return messages


async def record(ledger, messages, second):
    """Append the messages as recorded in that second."""
    async with ledger.database.writing() as driver:
        for partition, batch in by_partition(messages).items():
            position = await lock_position(driver, partition)
            numbered = enumerate(batch, position.next_offset)
            entries = [Entry(offset, second * 1000 + 999, m.payload) for offset, m in numbered]
            await project(driver, partition, position, entries)


async def digest_of(database):
    async with database.snapshot() as connection:
        return await ledger_digest(connection)


async def execute(database, statements):
    async with database.writing() as driver:
        await driver.execute(statements)
