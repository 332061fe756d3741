"""Projection, export, verification and replay at two sizes of log, and questions about the past.

Each step is the real command in a process of its own, timed without its start-up. Live projection
is one projector reading Kafka into a durable PostgreSQL.
"""

import argparse
import asyncio
import subprocess
import time
from contextlib import suppress

import uvloop
from tabulate import tabulate

from benchmarks.churn import churn
from benchmarks.common import peak_megabytes, scratch
from benchmarks.projector import database
from queueledger.domain.accounting.events import read_event, write_event
from queueledger.domain.accounting.facts import PodFact, QueueFact
from queueledger.domain.instants import instant_of, instant_text, moment_of
from queueledger.eventlog.kafka_writer import KafkaLog
from queueledger.eventlog.topic import Topic
from queueledger.sandbox.sandbox import Sandbox
from queueledger.store.events import page_after
from queueledger.store.partitions import Feed
from tests.support.service import PROGRAM, Service
from tests.support.story import MARCH, PARTITIONS, Ledger, Story
from tests.support.waiting import eventually

ROUND_PODS = 8000
ROUND_SECONDS = 6 * 3600
LATER_EVENTS = 1000


def rounds(events):
    """One stretch of churn after another, so that making the log takes little memory too."""
    story, number = Story(), 0
    while events > 0:
        shift, messages = number * ROUND_SECONDS, []
        for message in churn(ROUND_PODS, seed=number)[0][200 * bool(number) :][:events]:
            event = read_event(message.payload)
            seen = event.data
            seen.created += shift
            if isinstance(fact := seen.fact, PodFact):
                fact.scheduled_at = fact.scheduled_at and fact.scheduled_at + shift
                fact.finished_at = fact.finished_at and fact.finished_at + shift
            moment = moment_of(instant_of(event.time) + shift)
            payload = write_event(seen, id=event.id, cluster=event.source, time=moment, epoch="1")
            messages.append(message._replace(payload=payload))
        for queue in range(50):
            story.see(MARCH + shift, "", f"queue-{queue}", QueueFact(weight=number + 1))
        story.heartbeat(MARCH + shift + ROUND_SECONDS)
        events, number = events - len(messages), number + 1
        yield messages + story.take()


async def command(service, *arguments):
    """Seconds, and the peak memory of the command's own process in megabytes."""
    started = time.perf_counter()
    child = await asyncio.create_subprocess_exec(
        PROGRAM, *arguments, env=service.env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    ended, peak = asyncio.ensure_future(child.communicate()), 0
    while not (await asyncio.wait([ended], timeout=0.1))[0]:
        with suppress(OSError, StopIteration):
            peak = peak_megabytes(child.pid)
    assert child.returncode == 0, ended.result()[1].decode()
    return time.perf_counter() - started, peak


async def project(service, ledger, events):
    """Held at a lock until the projector has joined its group."""
    async with ledger.database.writing() as gate:
        await gate.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
        await gate.execute("LOCK events, event_blocks")
        await service.start("/healthz")
        await eventually(lambda: ledger.query("SELECT FROM pg_locks WHERE NOT granted"))
    started = time.perf_counter()
    await projected(ledger, events)
    return time.perf_counter() - started, peak_megabytes(service.process.pid)


async def projected(ledger, events):
    while await ledger.query("SELECT sum(sequence) FROM partitions") != [(events,)]:
        await asyncio.sleep(0.1)


async def questions(service, ledger, log, events):
    """Median seconds through the API, once autovacuum's work has been done."""
    driver = await ledger.database.connect()
    await driver.execute("VACUUM ANALYZE", timeout=3600)
    await driver.close()
    async with ledger.database.writing() as driver:
        pod = max(
            row.subject for row in await page_after(driver, 0, 0, 5000) if row.subject < "Pod0"
        )
    then = instant_text(int(time.time()))
    await asyncio.sleep(1)
    later = churn(LATER_EVENTS // 5, seed=-12345)[0][200:][:LATER_EVENTS]
    await log.append(later)
    await projected(ledger, events + len(later))
    busy = instant_text(MARCH + 900)
    asked = {
        "history of a pod": ("history", {"object": pod}),
        "history of a queue": ("history", {"object": "queue/queue-1"}),
        "state --at": ("state", {"at": busy}),
        f"usage --known-at, {len(later):,} events ago": (
            "usage",
            {"month": "2026-03", "known-at": then},
        ),
    }
    medians = {}
    for name, (path, params) in asked.items():
        times = []
        for _ in range(5):
            started = time.perf_counter()
            await service.get(path, **params)
            times.append(time.perf_counter() - started)
        medians[name] = sorted(times)[2]
    return medians


async def measure(sandbox, size, everything):
    log = KafkaLog(Topic(sandbox.kafka.bootstrap, f"audit{size}", PARTITIONS))
    events = 0
    for messages in rounds(size):
        await log.append(messages)
        events += len(messages)
    url, archive = await database(sandbox, f"audit{size}"), sandbox.directory / f"{size}.jsonl.gz"
    stores = {
        "database_url": url,
        "kafka_bootstrap": log.topic.bootstrap,
        "kafka_topic": log.topic.name,
    }
    service = Service(sandbox.api_server, sandbox.directory, roles=["projector", "api"], **stores)
    async with Ledger.open(url, Feed.KAFKA) as ledger:
        steps = {"live projection": await project(service, ledger, events)}
        answers = await questions(service, ledger, log, events)
        await service.stop()
    commands = {
        "export, with its check": ["audit", "export", archive],
        "verify FILE": ["audit", "verify", archive],
        "replay": ["audit", "replay", archive],
        "verify --no-ledger": ["audit", "verify", "--no-ledger"],
        "digest": ["audit", "digest"],
        "compact": ["compact"],
        **({"verify": ["audit", "verify"], "rebuild": ["rebuild"]} if everything else {}),
    }
    for name, arguments in commands.items():
        start_up, _ = await command(service, *arguments, "--help")
        seconds, peak = await command(service, *arguments)
        steps[name] = seconds - start_up, peak
    live = steps["live projection"][0]
    rows = [(name, s, events / s, live / s, peak) for name, (s, peak) in steps.items()]
    print(f"\n{events:,} events; the archive has {archive.stat().st_size / events:.0f} bytes each")
    header = ["", "seconds", "events per second", "against live", "peak MB"]
    print(tabulate(rows, header, floatfmt=("", ".1f", ",.0f", ".1f", ".0f")))
    print(tabulate(answers.items(), ["", "seconds"], floatfmt=".3f"), flush=True)


async def main(sizes, everything):
    with scratch() as folder:
        async with Sandbox(folder, kafka=True) as sandbox:
            for size in sizes:
                await measure(sandbox, size, everything)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, nargs="+", default=[500_000, 5_000_000])
    parser.add_argument("--all", action="store_true", help="also a full verify and a rebuild")
    given = parser.parse_args()
    uvloop.run(main(given.events, given.all))
