"""What a finished pod's record takes on disk once it is packed, and what looking for one costs."""

import argparse
import time
import uuid
from itertools import batched

import uvloop

from benchmarks.churn import churn
from benchmarks.common import scratch
from queueledger.domain.instants import FOREVER
from queueledger.embedded.postgres import Postgres
from queueledger.store.finished_records import pack_finished
from queueledger.store.record_loading import load_encoded
from tests.support.story import Ledger


async def report(ledger, pods, title):
    async with ledger.database.session() as driver:
        await driver.execute("VACUUM (FULL) records")
        await driver.execute("VACUUM record_blocks")
        rows, blocks, indexes = await driver.fetchrow(
            "SELECT pg_total_relation_size('records'), pg_table_size('record_blocks'),"
            " pg_indexes_size('record_blocks')"
        )
    keys = [("test", str(uuid.uuid4())) for _ in range(5000)]
    async with ledger.database.writing() as driver:
        began = time.perf_counter()
        for part in batched(keys, 1000, strict=True):
            await load_encoded(driver, part)
        each = (time.perf_counter() - began) / len(keys)
    print(
        f"{title}: {(rows + blocks + indexes) / pods:,.0f} bytes a pod (rows {rows / pods:,.0f}, "
        f"blocks {blocks / pods:,.0f}, their indexes {indexes / pods:,.0f}); "
        f"{each * 1e6:.1f} µs to find that a UID is new"
    )


async def main(count):
    messages, pods = churn(count)
    with scratch() as folder:
        async with Postgres(folder) as server, Ledger.open(server.url) as ledger:
            for part in batched(messages, 10_000, strict=False):
                await ledger.log.append(part)
            await report(ledger, pods, "in rows")
            began = time.perf_counter()
            while await pack_finished(ledger.database, FOREVER):
                pass
            print(f"packing: {(time.perf_counter() - began) / pods * 1e6:.0f} µs a pod")
            await report(ledger, pods, "packed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pods", type=int, default=100_000)
    uvloop.run(main(parser.parse_args().pods))
