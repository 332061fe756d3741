"""Any duplication, batching, restart and order across kinds gives what a naive model gives.

The model knows the whole history in advance and adds up every tick. It shares no code with the
fold.
"""

import json
import random
from collections import Counter, defaultdict

import pytest

from queueledger.domain.quantities import NANO
from queueledger.store.digest import ledger_digest
from tests.support.objects import GPU
from tests.support.story import Ledger, Story

TICKS = 120
NEW_YEAR = 1_798_761_600


class World:
    """Namespaces, PodGroups and pods that come and go, reusing their names."""

    def __init__(self, rng):
        self.rng = rng
        self.tick = rng.choice([1, 7, 1801, 50_000])
        self.start = NEW_YEAR - self.tick * TICKS // 2
        self.story = Story()
        self.namespaces, self.groups, self.pods = {}, {}, {}
        self.held = {"allocated": [], "reserved": []}
        self.count = 0
        for number in range(TICKS):
            self.now = self.start + number * self.tick
            self.step(rng.choice("ab"))
            self.add_up()

    def new(self, **fields):
        self.count += 1
        return {"uid": f"uid-{self.count}", **fields}

    def step(self, ns):
        rng, name = self.rng, self.rng.choice("xy")
        roll = rng.random()
        if ns not in self.namespaces:
            self.namespaces[ns] = self.new(tenant=rng.choice("PQR"))
            self.story.namespace(self.now, ns, **self.namespaces[ns])
        elif roll < 0.03:
            self.remove_namespace(ns)
        elif roll < 0.10:
            self.namespaces[ns]["tenant"] = rng.choice("PQR")
            self.story.namespace(self.now, ns, **self.namespaces[ns])
        elif roll < 0.40 or (ns, name) not in self.groups:
            self.change_group(ns, name)
        else:
            self.change_pod(ns, f"pod-{rng.randrange(3)}", name)

    def remove_namespace(self, ns):
        for key in [key for key in self.pods if key[0] == ns]:
            self.tell_pod(key, self.pods.pop(key), removed=True)
        for key in [key for key in self.groups if key[0] == ns]:
            self.story.group(self.now, *key, **self.groups.pop(key), removed=True)
        self.story.namespace(self.now, ns, **self.namespaces.pop(ns), removed=True)

    def change_group(self, *key):
        rng = self.rng
        if key in self.groups and rng.random() < 0.3:
            return self.story.group(self.now, *key, **self.groups.pop(key), removed=True)
        self.groups.setdefault(key, self.new()).update(
            queue=rng.choice(["q1", "q2"]),
            phase=rng.choice(["Pending", "Inqueue", "Running", "Completed"]),
            gpus=rng.randrange(3),
        )
        for (ns, _), pod in self.pods.items():
            if not pod["bound"] and (ns, pod["group"]) == key:
                pod["owner"] = self.groups[key]
        return self.story.group(self.now, *key, **self.groups[key])

    def change_pod(self, ns, name, group):
        rng, key = self.rng, (ns, name)
        pod = self.pods.get(key)
        if pod is None:
            pod = self.pods[key] = self.new(gpus=rng.randint(1, 4), owner=self.groups[ns, group])
            pod |= {"group": group, "bound": rng.choice([None, self.now]), "finished": None}
        elif pod["finished"] or rng.random() < 0.2:
            return self.tell_pod(key, self.pods.pop(key), removed=True)
        elif pod["bound"] is None:
            pod["bound"] = self.now
        elif rng.random() < 0.5:
            pod["finished"] = self.now
        else:
            pod |= {"gpus": rng.randint(1, 4), "group": group}
        return self.tell_pod(key, pod)

    def tell_pod(self, key, pod, removed=False):
        self.story.pod(
            self.now,
            *key,
            pod["gpus"],
            uid=pod["uid"],
            group=pod["group"],
            node="node" if pod["bound"] else "",
            phase="Succeeded" if pod["finished"] else "Running",
            scheduled_at=pod["bound"],
            finished_at=pod["finished"],
            removed=removed,
        )

    def add_up(self):
        for (ns, name), pod in self.pods.items():
            if pod["bound"] and not pod["finished"]:
                place = self.namespaces[ns]["tenant"], pod["owner"]["queue"], name
                self.held["allocated"].append((self.now, place, pod["gpus"]))
        for (ns, name), group in self.groups.items():
            if group["phase"] in ("Inqueue", "Running"):
                place = self.namespaces[ns]["tenant"], group["queue"], name
                self.held["reserved"].append((self.now, place, group["gpus"]))

    def usage(self, basis, start, end, depth):
        total = Counter()
        for now, place, gpus in self.held[basis]:
            total[place[:depth]] += gpus * max(min(now + self.tick, end) - max(now, start), 0)
        return +total


def disordered(messages, rng):
    """Each kind stays in order, but runs ahead of the others and now and then goes back."""
    kinds = defaultdict(list)
    for message in messages:
        kinds[json.loads(message.payload)["data"]["fact"]["kind"]].append(message)
    positions = dict.fromkeys(kinds, 0)
    while positions:
        kind = rng.choice(list(positions))
        start = max(positions[kind] - rng.choice([0, 0, 0, 4]), 0)
        positions[kind] += rng.choice([1, 1, 3, 40])
        yield from kinds[kind][start : positions[kind]]
        if positions[kind] >= len(kinds[kind]):
            del positions[kind]


async def project(url, messages, rng, sizes):
    """Into an emptied ledger, on a new pool, so that nothing survives but the database."""
    async with Ledger.open(url) as ledger:
        await ledger.query(
            "TRUNCATE events, event_blocks,"
            " records, holdings, rollups, accounts, marks, gaps, quarantine,"
            " landmarks, partitions"
        )
    while messages:
        async with Ledger.open(url) as ledger:
            for _ in range(15):
                size = rng.choice(sizes)
                await ledger.log.append(messages[:size])
                messages = messages[size:]


@pytest.mark.parametrize("seed", range(15))
async def test_the_ledger_equals_the_naive_model(ledger, database_url, seed):
    rng = random.Random(seed)
    world = World(rng)
    messages = list(disordered(world.story.messages, rng))
    end = world.start + TICKS * world.tick
    windows = [(world.start - 1, end), sorted(rng.sample(range(world.start, end), 2))]
    digests = set()
    for sizes in ([len(messages)], [1, 2, 5, 20]):
        await project(database_url, messages, rng, sizes)
        for basis in world.held:
            for by in (["tenant", "queue"], ["tenant", "queue", "pod"]):
                for window in windows:
                    measured = await ledger.measure(window, by, basis)
                    seconds = {key: used[GPU][0] / NANO for key, used in measured.items()}
                    assert seconds == world.usage(basis, *window, len(by))
        async with ledger.database.snapshot() as connection:
            digests.add(await ledger_digest(connection))
    assert world.usage("allocated", world.start, end, 0)
    assert len(digests) == 1
