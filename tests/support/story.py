"""Events written by hand, at any time in the past, and a real ledger to project them into."""

import itertools
from contextlib import asynccontextmanager

from queueledger.collector.nodes import capacity_start, copy_of
from queueledger.compaction.steps import compact
from queueledger.domain.accounting.events import (
    RULES,
    Heartbeat,
    Listing,
    Message,
    Observation,
    route,
    write_event,
)
from queueledger.domain.accounting.facts import (
    NamespaceFact,
    NodeCapacity,
    NodeFact,
    PodFact,
    PodGroupFact,
    ResourceClaimFact,
    ResourceSliceFact,
)
from queueledger.domain.instants import HOUR, moment_of
from queueledger.domain.quantities import NANO
from queueledger.projector.embedded_log import DirectLog
from queueledger.store.database import Database
from queueledger.store.events import pages, positions
from queueledger.store.migration import migrate
from queueledger.store.partitions import Feed, prepare_partitions
from queueledger.store.usage_figures import figures
from queueledger.store.usage_queries import UsageQuery
from tests.support.objects import DEVICE, GPU

PARTITIONS = 4
MARCH = 1_772_323_200
"""2026-03-01T00:00:00Z."""


def at(hours):
    return MARCH + round(hours * HOUR)


class Story:
    """What a collector would have put out. `uid` defaults to one made from the name."""

    def __init__(self, cluster="test"):
        self.cluster = cluster
        self.messages = []
        self.epoch = self.listing = 1
        self.rules = RULES
        self._versions = itertools.count(1)
        self._created = {}

    def take(self):
        taken, self.messages = self.messages, []
        return taken

    def put(self, data, time, namespace="", partition=None):
        home, key = route(self.cluster, namespace, PARTITIONS)
        payload = write_event(
            data,
            id=str(next(self._versions)),
            cluster=self.cluster,
            time=moment_of(time),
            epoch=str(self.epoch),
        )
        self.messages.append(Message(home if partition is None else partition, key, payload))

    def see(self, time, namespace, name, fact, *, uid=None, created=None, **fields):
        uid = uid or f"{fact.kind}-{namespace}-{name}"
        observation = Observation(
            uid=uid,
            name=name,
            created=self._created.setdefault(uid, time if created is None else created),
            fact=fact,
            namespace=namespace,
            listing=self.listing,
            resource_version=str(next(self._versions)),
            **{"rules": self.rules, **fields},
        )
        if not isinstance(fact, ResourceSliceFact):
            self.put(observation, time, namespace)
        if isinstance(fact, ResourceSliceFact) or (isinstance(fact, NodeFact) and fact.capacity):
            for partition in range(PARTITIONS):
                self.put(copy_of(observation, partition), time, partition=partition)

    def node(self, time, name, gpus=8, node_class="", **fields):
        """`fields` go to its `NodeCapacity`, or else to `see`."""
        capacity = {"allocatable": {GPU: str(gpus)}}
        capacity |= {
            key: fields.pop(key) for key in NodeCapacity.__struct_fields__ if key in fields
        }
        self.see(time, "", name, NodeFact(node_class, capacity=NodeCapacity(**capacity)), **fields)

    def capacity_known(self, time):
        """The end of the first list of Nodes."""
        for partition in range(PARTITIONS):
            self.put(capacity_start(time, partition), time, partition=partition)

    def namespace(self, time, name, tenant=None, **fields):
        self.see(time, name, name, NamespaceFact(tenant or name), **fields)

    def group(self, time, namespace, name, queue="default", phase="Running", gpus=0, **fields):
        fact = PodGroupFact(queue, phase, name, min_resources={GPU: str(gpus)} if gpus else {})
        self.see(time, namespace, name, fact, **fields)

    def pod(self, time, namespace, name, gpus=1, **fields):
        """`fields` go to the fact, or to `see` if they are not a fact's."""
        fact = {"requests": {GPU: str(gpus)}, "node": "node-1", "phase": "Running"}
        fact |= {key: fields.pop(key) for key in PodFact.__struct_fields__ if key in fields}
        self.see(time, namespace, name, PodFact(**fact), **fields)

    def ran(self, start, end, namespace, name, gpus=1, **fields):
        """A pod that is bound at `start` and succeeds at `end`."""
        self.pod(start, namespace, name, gpus, scheduled_at=start, **fields)
        over = {"phase": "Succeeded", "scheduled_at": start, "finished_at": end}
        self.pod(end, namespace, name, gpus, **{**over, **fields})

    def claim(self, time, namespace, name, devices, pods, **fields):
        """A ResourceClaim that is reserved for the pods of these names."""
        users = [f"Pod-{namespace}-{pod}" for pod in pods]
        fact = ResourceClaimFact({}, {DEVICE: str(devices)} if devices else {}, users)
        self.see(time, namespace, name, fact, **fields)

    def relisted(self, time, kind, alive, since):
        for partition in range(PARTITIONS):
            self.put(
                Listing(kind, self.listing, alive, since, rules=self.rules),
                time,
                partition=partition,
            )

    def heartbeat(self, through):
        for partition in range(PARTITIONS):
            self.put(Heartbeat(through), through, partition=partition)


async def measure(connection, query, horizon):
    """By the values of `by`, then resource: nano-unit-seconds in each period."""
    usage, periods = {}, len(query.boundaries) - 1
    async for batch in figures(connection, query, horizon):
        for names, resource, period, amount in batch:
            usage.setdefault(names, {}).setdefault(resource, [0] * periods)[period] = amount
    return usage


class Ledger:
    def __init__(self, database):
        self.database = database
        self.log = DirectLog(database, PARTITIONS)

    @classmethod
    @asynccontextmanager
    async def open(cls, url, feed=Feed.DIRECT):
        async with Database.open(url) as database:
            await migrate(database)
            await prepare_partitions(database, PARTITIONS, feed)
            yield cls(database)

    async def tell(self, story):
        await self.log.append(story.take())

    async def query(self, statement, *arguments):
        async with self.database.writing() as driver:
            return [tuple(row) for row in await driver.fetch(statement, *arguments)]

    async def events(self, prefix=""):
        """Those whose subject begins with `prefix`, whether in rows or in blocks."""
        async with self.database.writing() as driver:
            return [
                event
                for partition, end in (await positions(driver)).items()
                async for page in pages(driver, partition, 0, end.sequence)
                for event in page
                if (event.subject or "").startswith(prefix)
            ]

    async def compact(self):
        async with self.database.session() as holder:
            await compact(self.database, holder, whole=True)

    async def measure(self, boundaries, by=(), basis="allocated", **filters):
        filters = {name: [value] for name, value in {"basis": basis, **filters}.items()}
        async with self.database.snapshot() as connection:
            return await measure(connection, UsageQuery(boundaries, by, filters), boundaries[-1])

    async def gpu_hours(self, by="tenant", start=MARCH, end=MARCH + 9000 * HOUR, **filters):
        usage = await self.measure([start, end], [by], **filters)
        return {key: each[GPU][0] / NANO / HOUR for (key,), each in usage.items() if GPU in each}
