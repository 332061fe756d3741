"""Importing a file and one ten times its size: the service's memory, and how freely it answers.

Each size has a service of its own, since a process's peak memory never falls.
"""

import argparse
import asyncio
import random
import time

import httpx
import uvloop
from tabulate import tabulate

from benchmarks.common import cpu_seconds, peak_megabytes, percentile, race, scratch
from benchmarks.projector import database
from queueledger.domain.instants import DAY, instant_text
from queueledger.sandbox.sandbox import Sandbox
from tests.support.objects import GPU
from tests.support.service import Service

START = 1_704_067_200


def write_jobs(path, rows):
    """Returns their GPU-seconds."""
    draw, total = random.Random(rows), 0
    with path.open("w") as file:
        print(f"name,namespace,queue,start,end,cpu,memory,{GPU}", file=file)
        for number in range(rows):
            start, seconds = START + number * 300 * DAY // rows, draw.randint(60, DAY)
            gpus, team = draw.choice((1, 2, 8)), f"team-{draw.randrange(200)}"
            times = instant_text(start), instant_text(start + seconds)
            held = 8 * gpus, f"{64 * gpus}Gi", gpus
            print(f"job-{number}", team, "default", *times, *held, sep=",", file=file)
            total += gpus * seconds
    return total


async def probe(service, waits):
    async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
        while True:
            started = time.perf_counter()
            await http.get(f"{service.url}/healthz")
            waits.append(time.perf_counter() - started)
            await asyncio.sleep(0.02)


async def timed_import(service, path, waits):
    started = time.perf_counter()
    result = await race(service.cli_json("import", path), probe(service, waits))
    return result, time.perf_counter() - started


async def measure(sandbox, folder, rows, kafka):
    path, waits = folder / f"{rows}.csv", []
    expected = write_jobs(path, rows)
    stores = {"database_url": await database(sandbox, f"import_{rows}")}
    if kafka:
        stores |= {"kafka_bootstrap": sandbox.kafka.bootstrap, "kafka_topic": f"import-{rows}"}
    roles = ["collector", "projector", "api"]
    async with Service(sandbox.api_server, folder, roles=roles, **stores) as service:
        await service.caught_up()
        idle = peak_megabytes(service.process.pid)
        cpu = cpu_seconds(service.process.pid)
        _, first = await timed_import(service, path, waits)
        cpu = cpu_seconds(service.process.pid) - cpu
        again, second = await timed_import(service, path, waits)
        peak = peak_megabytes(service.process.pid)
        usage = await service.get("usage", from_="2024-01-01", to="2025-01-01", by="cluster")
    assert (again["present"], usage["total"]["usage"][GPU]) == (rows, str(expected))
    answers = 1000 * percentile(waits, 0.99), 1000 * max(waits)
    rates = rows / first, rows / cpu, rows / second
    return rows, path.stat().st_size / 1e6, *rates, idle, peak, *answers


async def main(rows, kafka):
    with scratch() as folder:
        async with Sandbox(folder / "sandbox", kafka=kafka) as sandbox:
            small, large = [await measure(sandbox, folder, n, kafka) for n in (rows // 10, rows)]
    ratios = [f"{b / a:.2f}x" for a, b in zip(small, large, strict=True)]
    header = ["rows", "file MB", "rows/s", "rows/CPU-s", "again, rows/s", "idle MB", "peak MB"]
    table = [[f"{value:,.0f}" for value in each] for each in (small, large)]
    print(tabulate([*table, ratios], [*header, "/healthz p99 ms", "worst ms"], stralign="right"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--kafka", action="store_true")
    uvloop.run(main(**vars(parser.parse_args())))
