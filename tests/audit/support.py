"""Logs to audit, and the means to tamper with them."""

import gzip
import json
import random
from base64 import b64decode
from contextlib import asynccontextmanager

import asyncpg

from queueledger.audit.archive import write_archive
from queueledger.billing.close_publisher import close_month
from queueledger.domain.accounting.events import Entry, Gap, Heartbeat, Message, Observation
from queueledger.domain.accounting.facts import (
    GrantFact,
    ImportFact,
    NamespaceQueueFact,
    NodeClassFact,
    QueueFact,
)
from queueledger.domain.accounting.hash_chain import GENESIS, link
from queueledger.eventlog.interface import by_partition
from queueledger.projector.folding import project
from queueledger.store.database import Database
from queueledger.store.digest import ledger_digest
from queueledger.store.partition_tables import PartitionTables
from tests.support.money import adjustment, card, rate
from tests.support.objects import GPU, unique
from tests.support.story import MARCH, Story, at


def unruly(seed, count, start=MARCH):
    """Two clusters with the same UIDs: repeats, relists, deposed collectors, changes of tenant."""
    chance = random.Random(seed)
    stories = [Story("test"), Story("edge")]
    messages = []
    for step in range(count):
        story, now = chance.choice(stories), start + 700 * step
        space, job = chance.choice("abc"), f"job-{chance.randrange(3)}"
        life, gone = step // 40, chance.random() < 0.15
        pod = f"pod-{life}-{chance.randrange(5)}"
        match chance.randrange(17):
            case 0:
                tenant = chance.choice(["vision", "speech"])
                story.namespace(now, space, tenant, uid=f"{space}-{step // 150}", removed=gone)
            case 1 | 2:
                queue, gpus = chance.choice(["q", f"{space}/x"]), chance.randrange(3)
                uid = f"{space}-{job}-{life}"
                story.group(now, space, job, queue, gpus=gpus, uid=uid, removed=gone)
            case 3:
                name, parent = chance.choice([("x", "q"), ("y", f"{space}/x")])
                grant = GrantFact(parent, {GPU: str(chance.randrange(8))})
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
                story.ran(now - 4000, now, space, pod, 2, group=job, claims=["shared"])
            case 9 | 10:
                users = [f"pod-{life}-{n}" for n in chance.sample(range(5), 3)]
                story.claim(now, space, "shared", chance.randrange(3), users, removed=gone)
            case 11:
                fact, partition = NodeClassFact(chance.choice(["", "H100", "L4"])), step % 4
                seen = Observation(f"node/{partition}", "node-1", at(0), fact, "", 1, str(step))
                story.put(seen, now, partition=partition)
            case _:
                own = {"group": job, "claims": ["shared"], "labels": {"team": chance.choice("xy")}}
                story.pod(now, space, pod, chance.choice([1, 4, "-1"]), **own, removed=gone)
        messages += story.take()
    return messages


async def record(ledger, messages, second):
    """Append the messages as recorded in that second."""
    async with ledger.database.writing() as driver:
        for partition, batch in by_partition(messages).items():
            store = PartitionTables(driver, partition)
            position = await store.lock()
            numbered = enumerate(batch, position.next_offset)
            entries = [Entry(offset, second * 1000 + 999, m.payload) for offset, m in numbered]
            await project(store, position, entries)


async def digest_of(database):
    async with database.snapshot() as connection:
        return await ledger_digest(connection)


async def execute(database, statements):
    async with database.writing() as driver:
        await driver.execute(statements)


async def march_story(ledger):
    """Two tenants, a rate card, an import, an adjustment, a gap and a bad event."""
    story = Story()
    card(story, "standard", rate(per_hour="2"))
    adjustment(story, "goodwill", "vision", "2026-03", "-1.50")
    story.see(at(0), "", "research", QueueFact(capability={GPU: "8"}), manager="kubectl")
    for namespace, tenant in (("ns", "vision"), ("other", "speech")):
        story.namespace(at(0), namespace, tenant)
        story.group(at(0), namespace, "train", "research")
    story.ran(at(1), at(4), "ns", "worker", 2, group="train", labels={"team": "eyes"})
    story.pod(at(2), "other", "vanished", group="train")
    story.heartbeat(at(3))
    story.listing = 2
    story.relisted(at(5), "Pod", [], since=at(3))
    row = ImportFact("research", at(10), at(15), {GPU: "1"}, author="pat")
    story.see(at(20), "other", "old-job", row)
    story.messages.append(Message(1, b"", b"\xff not an event"))
    story.heartbeat(at(745))
    await ledger.tell(story)
    return story


async def billed_march(ledger):
    """With an unsigned close."""
    story = await march_story(ledger)
    await close_month(ledger.database, ledger.log, "2026-03", "UTC", "pat")
    return story


async def export(database, path, keyring=None):
    path.write_bytes(b"".join([chunk async for chunk in write_archive(database, keyring=keyring)]))
    return path


def lines_of(path):
    return [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]


def recompute_chain(lines):
    for end in lines[0]["cut"]:
        head, own = GENESIS, [e for e in lines[1:] if e["partition"] == end["partition"]]
        for sequence, line in enumerate(own, 1):
            payload = line["event"].encode() if "event" in line else b64decode(line["base64"])
            head = link(head, line["recordedMs"], payload)
            line.update(sequence=sequence, chain=head.hex())
        end.update(sequence=len(own), head=head.hex())


def rewrite(path, lines, *, rechain=False):
    """With `rechain`, as a forger would who also puts the chain and the header right."""
    if rechain:
        recompute_chain(lines)
    path.write_bytes(gzip.compress("".join(json.dumps(line) + "\n" for line in lines).encode()))
    return path


@asynccontextmanager
async def new_database(postgres):
    name = unique("audit").replace("-", "")
    connection = await asyncpg.connect(postgres.url)
    await connection.execute(f"CREATE DATABASE {name}")
    await connection.close()
    async with Database.open(postgres.url_of(name)) as database:
        yield database
