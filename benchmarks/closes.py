"""A draft, a close and its proof with many closed months, against the same with few.

Each month has a pod in every queue, an Adjustment and a new RateCard, and each tenant has a pod
that never ends. A close is timed with its checks, review, signature and publishing, but without
the command's start-up and the API's authorization, which would only bring the ratio closer to 1.
The proof is `audit export --month` and `audit replay`, without the start of a new PostgreSQL.
"""

import argparse
import shutil
import statistics
import time
from collections import defaultdict
from contextlib import asynccontextmanager
from functools import partial

import uvloop
from tabulate import tabulate

from benchmarks.common import scratch
from queueledger.audit.archive import Archive, verify_archive, write_archive
from queueledger.audit.extents import of_month
from queueledger.audit.logged_closes import LoggedCloses
from queueledger.audit.replay import replay
from queueledger.audit.verdict import Evidence, judge_replay
from queueledger.billing.close_computation import DEFAULT_TERMS
from queueledger.billing.close_publisher import checked_draft, close_month
from queueledger.billing.close_review import close_warnings, review
from queueledger.compaction.steps import compact
from queueledger.domain.instants import DAY, HOUR, zone_named
from queueledger.domain.periods import month_after, month_window
from queueledger.sandbox.sandbox import Sandbox
from queueledger.signing.key_stores import FolderKeyStore
from queueledger.store.database import Database
from tests.support.money import adjustment, card, rate
from tests.support.objects import GPU
from tests.support.story import Ledger, Story

UTC = zone_named("UTC")
FIRST = "2019-01"
REQUESTS = {GPU: "1", "cpu": "8", "memory": str(2**35)}


def live_through(story, month, tenants, queues):
    """The events of one month, up to its end."""
    start, end = month_window(month, UTC)
    rates = rate(per_hour="2.5"), rate("cpu", "0.04"), rate("memory", "0.005", unit="1Gi")
    card(story, month, *rates, time=start, valid_from=start)
    adjustment(story, month, "team-0", month, "-10.00")
    for tenant in range(tenants if month == FIRST else 0):
        story.namespace(start, f"team-{tenant}")
        story.pod(start, f"team-{tenant}", "service", scheduled_at=start)
    for queue in range(queues):
        namespace, name = f"team-{queue % tenants}", f"job-{month}-{queue}"
        began = start + queue * 25 * DAY // queues
        ended = began + HOUR + queue
        story.group(began, namespace, name, f"{namespace}/queue-{queue}")
        pod = {"group": name, "requests": REQUESTS, "scheduled_at": began}
        story.pod(began, namespace, name, **pod)
        story.pod(ended, namespace, name, **pod, phase="Succeeded", finished_at=ended, removed=True)
        story.group(ended, namespace, name, f"{namespace}/queue-{queue}", removed=True)
    story.heartbeat(end + HOUR)


async def close(ledger, month, keys):
    closing = await close_month(ledger.database, ledger.log, month, "UTC", "sam", keys=keys)
    async with ledger.database.snapshot() as connection:
        await close_warnings(connection, closing)


async def draft(ledger, month, keys):
    keyring = await keys.load_or_create()
    async with ledger.database.snapshot() as connection:
        found, _ = await checked_draft(connection, keyring, month, "UTC", DEFAULT_TERMS)
        await review(connection, found)


async def prove(ledger, month, keys, empty, path):
    keyring, extent = await keys.load(), await of_month(ledger.database, month)
    with path.open("wb") as file:
        async for chunk in write_archive(ledger.database, keyring=keyring, extent=extent):
            file.write(chunk)
    verify_archive(path)
    async with Database.open(empty) as database:
        with Archive.open(path) as archive, LoggedCloses.open() as logged:
            logged.begin_at(archive.header.starts, archive.header.base)
            replayed = await replay(archive, database, on_page=logged.add)
            verdict = judge_replay(archive.header, logged, Evidence(keyring.public), replayed)
    assert not verdict.problems, verdict.problems
    assert [proof.stated.close.month for proof in replayed.proofs] == [month]


STEPS = {"draft": draft, "close": close}
"""In this order, on a copy of the ledger in which the month is still open."""


class Ledgers:
    """Each has a database and a keyring, and can be copied while it is not open."""

    def __init__(self, postgres, folder):
        self.postgres, self.folder = postgres, folder

    async def create(self, name, original=None):
        async with Ledger.open(self.postgres.url) as admin:
            driver = await admin.database.connect()
            await driver.execute(f"CREATE DATABASE {name} TEMPLATE {original or 'template1'}")
            await driver.close()
        if original:
            shutil.copytree(self.folder / original, self.folder / name)

    @asynccontextmanager
    async def open(self, name):
        async with Ledger.open(self.postgres.url_of(name)) as ledger:
            yield ledger, FolderKeyStore(self.folder / name)


async def build(ledgers, sizes, tenants, queues):
    """The ledger `closed_N` has N closed months, and all events of the next."""
    story = Story()
    await ledgers.create("growing")
    for closed in range(max(sizes) + 1):
        async with ledgers.open("growing") as (ledger, keys):
            if closed:
                await close(ledger, month_after(FIRST, UTC, closed - 1), keys)
            live_through(story, month_after(FIRST, UTC, closed), tenants, queues)
            await ledger.tell(story)
            if closed in sizes:
                async with ledger.database.session() as holder:
                    await compact(ledger.database, holder, whole=True)
            await ledger.query("ANALYZE")
        if closed in sizes:
            await ledgers.create(f"closed_{closed}", "growing")


async def measure(ledgers, sizes, repeats):
    """By step and size, the seconds of each run. The sizes take turns."""
    seconds = defaultdict(list)
    for repeat in range(repeats):
        for closed in sizes:
            await ledgers.create(copy := f"copy_{closed}_{repeat}", f"closed_{closed}")
            month = month_after(FIRST, UTC, closed)
            await ledgers.create(empty := f"empty_{closed}_{repeat}")
            proof = partial(
                prove, empty=ledgers.postgres.url_of(empty), path=ledgers.folder / empty
            )
            async with ledgers.open(copy) as (ledger, keys):
                await draft(ledger, month, keys)  # To warm up.
                for name, step in (STEPS | {"proof": proof}).items():
                    began = time.perf_counter()
                    await step(ledger, month, keys)
                    seconds[name, closed].append(time.perf_counter() - began)
    return seconds


async def main(few, many, tenants, queues, repeats):
    with scratch() as folder:
        async with Sandbox(folder) as sandbox:
            ledgers = Ledgers(sandbox.postgres, folder)
            await build(ledgers, (few, many), tenants, queues)
            seconds = await measure(ledgers, (few, many), repeats)
    rows = []
    for name in (*STEPS, "proof"):
        short, long = (statistics.median(seconds[name, closed]) for closed in (few, many))
        rows.append((name, short, long, long / short))
    print(f"{tenants:,} tenants and {queues:,} queues; medians of {repeats} runs, in seconds")
    print(tabulate(rows, ["", f"{few} closed", f"{many} closed", "ratio"], floatfmt=".2f"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--few", type=int, default=3, help="closed months; 1 or more")
    parser.add_argument("--many", type=int, default=36, help="closed months")
    parser.add_argument("--tenants", type=int, default=200)
    parser.add_argument("--queues", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=5)
    uvloop.run(main(**vars(parser.parse_args())))
