"""What the database takes for each finished pod, and for a day of an idle cluster.

Each is the growth of the whole database, with its indexes, after `queueledger compact`.
"""

import argparse
import asyncio
import random
from datetime import UTC, datetime

import uvloop
from tabulate import tabulate

from benchmarks.churn import churn
from benchmarks.common import scratch
from queueledger.domain.accounting.events import Entry, Heartbeat, write_event
from queueledger.domain.instants import DAY
from queueledger.embedded.postgres import Postgres
from queueledger.projector.folding import project
from queueledger.store.partition_tables import PartitionTables
from tests.support.story import MARCH, PARTITIONS, Ledger

_SIZES = """
SELECT relname, pg_total_relation_size(oid) FROM pg_class
WHERE relkind = 'r' AND relnamespace = 'public'::regnamespace
"""
_BATCH_EVENTS = 5000


async def growth(ledger, write):
    await ledger.compact()
    before = dict(await ledger.query(_SIZES))
    await write
    await ledger.compact()
    return {name: size - before[name] for name, size in await ledger.query(_SIZES)}


async def run_pods(ledger, messages):
    """Autovacuum would have had hours for this, so it is done every few batches."""
    async with ledger.database.session() as driver:
        for number, start in enumerate(range(0, len(messages), _BATCH_EVENTS)):
            await ledger.log.append(messages[start : start + _BATCH_EVENTS])
            if not number % 4:
                await driver.execute("VACUUM holdings, rollups")


async def idle(ledger, days):
    """Heartbeats as the collector writes them, about every ten seconds, in small batches."""
    chance, epoch, now = random.Random(1), f"{MARCH}000", MARCH
    for batch in range(days * DAY // 1000):
        times = [now := now + 10 + chance.random() / 20 for _ in range(100)]
        async with ledger.database.writing() as driver:
            for partition in range(PARTITIONS):
                store, entries = PartitionTables(driver, partition), []
                position = await store.lock()
                for number, at in enumerate(times):
                    id = f"{epoch}-{PARTITIONS * (100 * batch + number) + partition}"
                    beat, time = (
                        Heartbeat(int(at - chance.random())),
                        datetime.fromtimestamp(at, UTC),
                    )
                    payload = write_event(beat, id=id, cluster="idle", time=time, epoch=epoch)
                    recorded = int(1000 * at) + chance.randrange(10)
                    entries.append(Entry(position.next_offset + 2 * number, recorded, payload))
                await project(store, position, entries)


async def main(pods, days, slower):
    messages, pods = await asyncio.to_thread(churn, pods, slower=slower)
    with scratch() as folder:
        async with Postgres(folder, durable=False) as postgres, Ledger.open(postgres.url) as ledger:
            busy = await growth(ledger, run_pods(ledger, messages))
            quiet = await growth(ledger, idle(ledger, days))
    rows = [(name, size / pods) for name, size in sorted(busy.items()) if size > pods]
    rows.append(("all", sum(busy.values()) / pods))
    print(tabulate(rows, ["table", f"bytes for each of {pods:,} pods"], floatfmt=",.0f"))
    print(f"an idle day, of {days}: {sum(quiet.values()) / days / 1e6:.2f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pods", type=int, default=80_000)
    parser.add_argument("--idle-days", type=int, default=3)
    parser.add_argument("--slower", type=int, default=1, help="8 gives 100,000 pods a day")
    options = parser.parse_args()
    uvloop.run(main(options.pods, options.idle_days, options.slower))
