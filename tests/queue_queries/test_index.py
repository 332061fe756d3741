"""An index that is kept up to date must answer exactly like one that was just loaded."""

import asyncio
import random

import pytest

from queueledger.domain.errors import InputError, NotFoundError
from queueledger.domain.quantities import NANO
from queueledger.domain.queues.node_room import NodeState
from queueledger.domain.queues.pending_order import Priorities
from queueledger.domain.queues.scheduler_plugins import SchedulerPlugins
from queueledger.queue_queries import index_loader
from queueledger.queue_queries.index_loader import IndexLoader
from queueledger.queue_queries.queries import QueueQueries
from queueledger.queue_queries.scheduler_config import Scheduling
from queueledger.store.shadow_schema import DERIVED, LOG
from tests.queue_queries.random_cluster import (
    GROUPS,
    NAMESPACE_QUEUES,
    NAMESPACES,
    QUEUES,
    RandomCluster,
)
from tests.queue_queries.scene import two_tenants, waiting
from tests.support.objects import GPU
from tests.support.story import Story

PLUGINS = [
    SchedulerPlugins(),
    SchedulerPlugins(job_order=("sla", "gang", "drf", "priority"), overcommit_factor=1.2),
    SchedulerPlugins(hierarchical=False),
    SchedulerPlugins("proportion", hierarchical=False),
]


async def answer(queries, question, options):
    try:
        report = await getattr(queries, question)(**options)
    except (InputError, NotFoundError) as error:
        return str(error)
    clock = {"waited_seconds"}
    return report.model_dump(exclude={"podgroup": clock, "rows": {"__all__": clock}})


async def index_of(loader, scheduling):
    async with loader.snapshot(scheduling, {}) as snapshot:
        return snapshot.queue_index


@pytest.mark.parametrize("seed", range(4))
async def test_random_changes(ledger, seed):
    chance = random.Random(seed)
    cluster, other = RandomCluster("test", chance), RandomCluster("other", chance)
    kept = IndexLoader(ledger.database, "test")
    first = await index_of(kept, Scheduling())
    plugins, nodes = PLUGINS[seed], {}
    for _ in range(50):
        for _ in range(chance.choice([1, 2, 12])):
            cluster.change()
        other.change()
        await ledger.tell(cluster.story)
        await ledger.tell(other.story)
        fresh = IndexLoader(ledger.database, "test")
        priorities = Priorities({"urgent": chance.choice([9, 9, 9, -9])})
        if chance.random() < 0.2:
            plugins = chance.choice(PLUGINS)
        if chance.random() < 0.2:
            size = {GPU: chance.choice([2, 8]) * NANO, "pods": 99 * NANO}
            nodes = {f"node-{number}": NodeState(size) for number in range(chance.randrange(4))}
        scheduling = Scheduling(priorities, plugins)
        namespace, queue = chance.choice(NAMESPACES), chance.choice(QUEUES + NAMESPACE_QUEUES)
        for scopes in (None, {namespace: cluster.scopes[namespace]}):
            part = chance.choice([{"queue": queue}, {"namespace": namespace}])
            for question in (
                *((name, options) for name in ("queues", "pending") for options in ({}, part)),
                ("why", {"name": chance.choice(GROUPS), "namespace": namespace}),
            ):
                expected = await answer(QueueQueries(fresh, scheduling, scopes, nodes), *question)
                found = await answer(QueueQueries(kept, scheduling, scopes, nodes), *question)
                assert found == expected
    assert await index_of(kept, Scheduling()) is first


@pytest.fixture
async def loader(ledger):
    """It has seen one waiting PodGroup, `old`."""
    await ledger.tell(story_with("old"))
    loader = IndexLoader(ledger.database, "test")
    assert await pending(loader) == ["old"]
    return loader


def story_with(*names):
    story = Story()
    two_tenants(story)
    for name in names:
        waiting(story, f"vision/{name}", "vision/train")
    return story


async def pending(loader):
    return [row.name for row in (await QueueQueries(loader, Scheduling()).pending()).rows]


@pytest.mark.parametrize("names", [[], ["a"], ["a", "b"]], ids=["shorter", "as long", "longer"])
async def test_a_restored_database_with_another_log(ledger, loader, names):
    for table in {*DERIVED, *LOG} - {"partitions"}:
        await ledger.query(f"DELETE FROM {table}")
    await ledger.query("UPDATE partitions SET next_offset = 0, sequence = 0")
    await ledger.tell(story_with(*names))
    assert await pending(loader) == names


async def test_a_rebuild_that_corrects_a_record(ledger, loader):
    await ledger.query("ALTER TABLE records RENAME TO former")
    await ledger.query("CREATE TABLE records AS SELECT * FROM former WHERE link <> 'old'")
    assert await pending(loader) == []


async def test_far_behind_it_loads_everything_again(ledger, loader, monkeypatch):
    monkeypatch.setattr(index_loader, "MAX_EVENTS_BEHIND", 3)
    before = await index_of(loader, Scheduling())
    await ledger.tell(story_with("old", "young"))
    assert await pending(loader) == ["old", "young"]
    assert await index_of(loader, Scheduling()) is not before


async def test_queries_that_overlap_writes_or_are_cancelled(ledger, loader):
    story, names = story_with("old"), ["old"]
    for number in range(20):
        names.append(f"young-{number:02}")
        waiting(story, f"vision/{names[-1]}", "vision/train", 1, phase="Inqueue")
        await asyncio.gather(pending(loader), ledger.tell(story), pending(loader))
        waiting(story, f"vision/{names[-1]}", "vision/train", 1)
        await ledger.tell(story)
        query = asyncio.create_task(pending(loader))
        await asyncio.sleep(number / 2000)
        query.cancel()
        await asyncio.wait([query])
        assert await pending(loader) == names
