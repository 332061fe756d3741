"""`queues`, `pending` and `why` at one size and at ten times that.

Each is timed from the ledger's rows to the response's JSON. Half the PodGroups wait, a tenth of
those Inqueue; the others run one pod each.
"""

import asyncio
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

from queueledger.domain.accounting.holdings import TenantScope
from queueledger.embedded.postgres import Postgres
from queueledger.queue_queries.queries import QueueQueries
from queueledger.queue_queries.scheduler_config import Scheduling
from tests.queue_queries.scene import namespace_queue, queue, running, waiting
from tests.support.story import Ledger, Story, at

SIZES = ((500, 10_000), (5_000, 100_000))
DEPARTMENTS = 5
LEAVES = 4

TENANT = {"team-0": TenantScope("test", "team-0", "team-0")}
QUESTIONS = [
    ("queues", (), None),
    ("queues", (), TENANT),
    ("pending", (), None),
    ("pending", (), TENANT),
    ("why", ("job-1", "team-0"), None),
]


async def fill(ledger: Ledger, queues: int, groups: int) -> None:
    story = Story()
    queue(story, "root", "")
    for number in range(DEPARTMENTS):
        queue(story, f"department-{number}", capability=groups, guarantee=queues)
    teams = queues // (LEAVES + 1)
    for number in range(teams):
        team, department = f"team-{number}", f"department-{number % DEPARTMENTS}"
        story.namespace(at(0), team, uid=team)
        namespace_queue(story, f"{team}/all", department, leaf=False, capability=64, guarantee=4)
        for leaf in range(LEAVES):
            namespace_queue(story, f"{team}/q{leaf}", f"{team}/all", capability=20, guarantee=1)
        for job in range(groups // teams):
            name, leaf = f"{team}/job-{job}", f"{team}/q{job // 2 % LEAVES}"
            if job % 2:
                phase = "Inqueue" if job % 20 == 19 else "Pending"
                waiting(story, name, leaf, 8, hour=2 + job / 100, phase=phase)
            else:
                running(story, name, leaf, 1)
        if number % 10 == 9:
            await ledger.tell(story)
    await ledger.tell(story)
    await ledger.query("ANALYZE")


async def seconds(ledger: Ledger, question: str, arguments: tuple[str, ...], tenures) -> float:
    options = {"limit": 1000} if question == "pending" else {}
    times = []
    for _ in range(3):
        began = time.perf_counter()
        async with ledger.database.snapshot() as connection:
            outlook = await QueueQueries.open(connection, "test", Scheduling(), tenures)
            (await getattr(outlook, question)(*arguments, **options)).model_dump_json()
        times.append(time.perf_counter() - began)
    return min(times)


async def main() -> None:
    columns = []
    for size in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            server = Postgres(Path(folder), durable=False)
            async with server, Ledger.open(server.url) as ledger:
                await fill(ledger, *size)
                columns.append([await seconds(ledger, *each) for each in QUESTIONS])
    rows = [
        [question, "tenant" if tenures else "administrator", small * 1e3, big * 1e3, big / small]
        for (question, _, tenures), small, big in zip(QUESTIONS, *columns, strict=True)
    ]
    sizes = [f"ms at {queues:,} / {groups:,}" for queues, groups in SIZES]
    print(tabulate(rows, ["question", "caller", *sizes, "ratio"], floatfmt=".1f"))


if __name__ == "__main__":
    asyncio.run(main())
