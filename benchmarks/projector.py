"""Events per second from Kafka into the ledger, against one transaction per event.

The peer does the least that is exactly-once: it stores the event, the object and the offset. It
keeps no holdings, rollups or chain. PostgreSQL is durable for both. The sides take turns, and each
figure is a median.
"""

import argparse
import asyncio
import sys
import time
from collections import defaultdict
from statistics import median

import msgspec
import uvloop
from tabulate import tabulate

from benchmarks.churn import churn
from benchmarks.common import scratch
from queueledger.eventlog.kafka_writer import KafkaLog
from queueledger.eventlog.topic import Topic
from queueledger.sandbox.sandbox import Sandbox
from queueledger.store.partitions import Feed
from tests.support.service import Service
from tests.support.story import PARTITIONS, Ledger

PEER = "one transaction per event"
PEER_TABLES = """
CREATE TABLE peer_events (position bigint PRIMARY KEY, payload bytea);
CREATE TABLE peer_objects (uid text PRIMARY KEY, payload bytea);
CREATE TABLE peer_offsets AS SELECT 0::bigint AS position;
"""
SIZES = """
SELECT sum(pg_total_relation_size(oid)) FILTER (WHERE relname = 'events'),
    sum(pg_total_relation_size(oid)) FILTER (WHERE relname <> 'events')
FROM pg_class WHERE relkind = 'r' AND relnamespace = 'public'::regnamespace
"""


async def database(sandbox, name):
    async with Ledger.open(sandbox.postgres.url) as admin:
        driver = await admin.database.connect()
        await driver.execute(f"CREATE DATABASE {name}")
        await driver.close()
    return sandbox.postgres.url_of(name)


async def transaction_per_event(url, messages):
    async with Ledger.open(url) as ledger:
        driver = await ledger.database.connect()
        await driver.execute(PEER_TABLES)
        started = time.perf_counter()
        for position, (_, _, payload) in enumerate(messages):
            async with driver.transaction():
                await driver.execute("INSERT INTO peer_events VALUES ($1, $2)", position, payload)
                await driver.execute(
                    "INSERT INTO peer_objects VALUES ($1, $2)"
                    " ON CONFLICT (uid) DO UPDATE SET payload = $2",
                    *(msgspec.json.decode(payload)["data"]["uid"], payload),
                )
                await driver.execute("UPDATE peer_offsets SET position = $1", position)
        seconds = time.perf_counter() - started
        await driver.close()
        return len(messages) / seconds


async def unbatched(url, messages):
    async with Ledger.open(url) as ledger:
        started = time.perf_counter()
        for message in messages:
            await ledger.log.append([message])
        return len(messages) / (time.perf_counter() - started)


async def projectors(sandbox, topic, url, events, replicas):
    """Real processes, which can read nothing from Kafka until all have joined the group."""
    settings = {"database_url": url, "kafka_bootstrap": topic.bootstrap, "kafka_topic": topic.name}
    services = [
        Service(sandbox.api_server, sandbox.directory, roles=["projector"], **settings)
        for _ in range(replicas)
    ]
    async with Ledger.open(url, Feed.KAFKA) as ledger:
        async with ledger.database.writing() as gate:
            await gate.execute("LOCK events, event_blocks")
            await asyncio.gather(*(service.start("/healthz") for service in services))
            await asyncio.sleep(6)
        started = time.perf_counter()
        while await ledger.query("SELECT sum(sequence) FROM partitions") != [(events,)]:
            await asyncio.sleep(0.05)
        seconds = time.perf_counter() - started
        await asyncio.gather(*(service.stop() for service in services))
        [sizes] = await ledger.query(SIZES)
    return events / seconds, sizes


async def main(pods, runs):
    messages, pods = churn(pods)
    with scratch() as folder:
        async with Sandbox(folder, kafka=True) as sandbox:
            topic = Topic(sandbox.kafka.bootstrap, "benchmark", PARTITIONS)
            for start in range(0, len(messages), 50_000):
                await KafkaLog(topic).append(messages[start : start + 50_000])
            rates = defaultdict(list)
            for run in range(runs):
                url = await database(sandbox, f"peer{run}")
                rates[PEER].append(await transaction_per_event(url, messages[:15_000]))
                url = await database(sandbox, f"single{run}")
                rates["projector, in batches of one"].append(await unbatched(url, messages[:500]))
                for replicas in (1, 2):
                    url = await database(sandbox, f"replicas{replicas}_{run}")
                    rate, sizes = await projectors(sandbox, topic, url, len(messages), replicas)
                    rates[f"projector, {replicas} process(es)"].append(rate)
                print(*(f"{each[-1]:,.0f}" for each in rates.values()), file=sys.stderr)
            in_kafka = sum(f.stat().st_size for f in (folder / "kafka").rglob("benchmark-*/*.log"))
    print(f"{len(messages):,} events of {pods:,} pods and their PodGroups")
    table = [(name, median(own), median(own) / median(rates[PEER])) for name, own in rates.items()]
    print(tabulate(table, ["", "events per second", "ratio"], floatfmt=("", ",.0f", ".1f")))
    kafka, events, derived = (int(size) // pods for size in (in_kafka, *sizes))
    print(f"bytes a pod: Kafka {kafka:,}, event table {events:,}, the rest {derived:,}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pods", type=int, default=80_000)
    parser.add_argument("--runs", type=int, default=5)
    uvloop.run(main(**vars(parser.parse_args())))
