"""`queues`, `pending` and `why` at one size and at ten times that.

Each is timed from the ledger's rows to the response's JSON, on a cluster at rest and on one that
changes before every query. Half the PodGroups wait, a tenth of those Inqueue. Each has one pod, or
two if it runs, and there is one Node for each queue.
"""

import argparse
import asyncio
import itertools
import random
import statistics
import time
import tracemalloc

from tabulate import tabulate

from benchmarks.common import scratch
from queueledger.domain.accounting.holdings import TenantScope
from queueledger.domain.quantities import NANO
from queueledger.domain.queues.node_room import NodeState
from queueledger.embedded.postgres import Postgres
from queueledger.queue_queries.index_loader import IndexLoader
from queueledger.queue_queries.queries import QueueQueries
from queueledger.queue_queries.scheduler_config import Scheduling
from tests.queue_queries.scene import namespace_queue, queue, running, waiting
from tests.support.objects import GPU
from tests.support.story import Ledger, Story, at

DEPARTMENTS = 5
LEAVES = 4
REPEATS = 20

TENANT = {"team-0": TenantScope("test", "team-0", "team-0")}
QUERIES = {
    "why": ("why", {"name": "job-1", "namespace": "team-0"}, None),
    "why, tenant": ("why", {"name": "job-1"}, TENANT),
    "queues, tenant": ("queues", {}, TENANT),
    "pending, tenant": ("pending", {}, TENANT),
    "queues, first 40": ("queues", {"limit": 40}, None),
    "queues, all": ("queues", {}, None),
    "pending, first 1,000": ("pending", {"limit": 1000}, None),
}


class Workload:
    def __init__(self, ledger, queues, groups):
        self.ledger, self.queues, self.groups = ledger, queues, groups
        self.teams = queues // (LEAVES + 1)
        self.story, self.random, self.rounds = Story(), random.Random(0), itertools.count()
        node = NodeState({GPU: 24 * NANO, "pods": 110 * NANO})
        self.nodes = {f"node-{number}": node for number in range(queues)}

    async def fill(self):
        story = self.story
        queue(story, "root", "")
        for number in range(DEPARTMENTS):
            queue(story, f"department-{number}", capability=self.groups, guarantee=self.queues)
        for number in range(self.teams):
            team, parent = f"team-{number}", f"department-{number % DEPARTMENTS}"
            story.namespace(at(0), team, uid=team)
            namespace_queue(story, f"{team}/all", parent, leaf=False, capability=64, guarantee=4)
            for leaf in range(LEAVES):
                namespace_queue(story, f"{team}/q{leaf}", f"{team}/all", capability=20, guarantee=1)
            for job in range(self.groups // self.teams):
                name, leaf = f"{team}/job-{job}", f"{team}/q{job // 2 % LEAVES}"
                if job % 2:
                    phase = "Inqueue" if job % 20 == 19 else "Pending"
                    waiting(story, name, leaf, 8, hour=2 + job / 100, phase=phase)
                    self.pod(name, 0, 8, phase="Pending", node="")
                else:
                    story.group(at(1), *name.split("/"), leaf, gpus=1)
                    for index in range(2):
                        self.pod(name, index, 1, node=f"node-{self.random.randrange(self.queues)}")
            if number % 10 == 9:
                await self.ledger.tell(story)
        await self.ledger.tell(story)
        await self.ledger.query("ANALYZE")

    def pod(self, job, index, gpus, **fields):
        namespace, group = job.split("/")
        self.story.pod(at(2), namespace, f"{group}-{index}", gpus, group=group, **fields)

    async def change(self):
        """In three other namespaces a job arrives and one starts; every fourth time, queues too."""
        story, number = self.story, next(self.rounds)
        for team in (f"team-{each}" for each in self.random.sample(range(1, self.teams), 3)):
            waiting(story, f"{team}/new-{number}", f"{team}/q0", 8, hour=4)
            running(story, f"{team}/job-{self.random.choice([1, 3, 5])}", f"{team}/q1", 1, hour=4)
        if number % 4 == 0:
            namespace_queue(story, f"{team}/q0", f"{team}/all", capability=21, priority=number)
            namespace_queue(story, f"{team}/new-{number}", f"{team}/all", guarantee=1)
        await self.ledger.tell(story)


async def timed(loader, nodes, name, options, scopes):
    """Milliseconds elapsed, and of this process's CPU."""
    began, cpu = time.perf_counter(), time.process_time()
    (
        await getattr(QueueQueries(loader, Scheduling(), scopes, nodes), name)(**options)
    ).model_dump_json()
    return (time.perf_counter() - began) * 1e3, (time.process_time() - cpu) * 1e3


async def index_megabytes(ledger, nodes):
    tracemalloc.start()
    loader = IndexLoader(ledger.database, "test")
    await timed(loader, nodes, *QUERIES["why"])
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return kept / 1e6, peak / 1e6


async def measure(workload):
    loader = IndexLoader(workload.ledger.database, "test")
    results = {("first query", "cold"): await timed(loader, workload.nodes, *QUERIES["why"])}
    for state, (title, query) in itertools.product(("at rest", "changing"), QUERIES.items()):
        times = []
        for _ in range(REPEATS):
            if state == "changing":
                await workload.change()
            times.append(await timed(loader, workload.nodes, *query))
        # The mean, since a median would hide the queries that follow a change of queues.
        results[title, state] = tuple(map(statistics.mean, zip(*times, strict=True)))
    return results


async def main(queues, groups):
    columns = []
    for size in ((queues // 10, groups // 10), (queues, groups)):
        with scratch() as folder:
            server = Postgres(folder, durable=False)
            async with server, Ledger.open(server.url) as ledger:
                workload = Workload(ledger, *size)
                await workload.fill()
                columns.append(await measure(workload))
                kept, peak = await index_megabytes(ledger, workload.nodes)
        print(f"{size[0]:,} queues, {size[1]:,} PodGroups: index {kept:.0f} MB, peak {peak:.0f} MB")
    small, big = columns
    rows = [
        [*key, *(x for a, b in zip(small[key], big[key], strict=True) for x in (a, b, b / a))]
        for key in big
    ]
    header = ["query", "cluster", "ms, tenth", "ms, full", "ratio"]
    print(tabulate(rows, [*header, "CPU ms, tenth", "CPU ms, full", "ratio"], floatfmt=".1f"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queues", type=int, default=5000)
    parser.add_argument("--groups", type=int, default=100_000)
    asyncio.run(main(**vars(parser.parse_args())))
