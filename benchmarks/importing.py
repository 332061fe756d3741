"""Importing a file and one ten times its size: the service's memory, and how freely it answers.

Each size has a service of its own, since a process's peak memory never falls. With --baseline,
the larger file is also imported by the code of another checkout, on this environment's libraries.
"""

import argparse
import asyncio
import random
import time

import httpx
import uvloop
from tabulate import tabulate

from benchmarks.common import checkout, family, peak_of, percentile, scratch
from benchmarks.projector import database
from queueledger.domain.instants import DAY, instant_text
from queueledger.sandbox.sandbox import Sandbox
from queueledger.supervision import first_of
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
    result = await first_of(service.cli_json("import", path), probe(service, waits))
    return result, time.perf_counter() - started


def cpu_of_all(sandbox, service):
    """The CPU seconds of the service's processes, and of PostgreSQL's."""
    parents = service.process.pid, sandbox.postgres.process.pid
    return [sum(sum(each.cpu_times()[:4]) for each in family(pid)) for pid in parents]


async def measure(sandbox, folder, rows, kafka, checkout=None):
    path, waits = folder / f"{rows}.csv", []
    expected = write_jobs(path, rows)
    name = f"{'baseline' if checkout else 'import'}_{rows}"
    stores = {"database_url": await database(sandbox, name)}
    if kafka:
        stores |= {"kafka_bootstrap": sandbox.kafka.bootstrap, "kafka_topic": name}
    service = Service(sandbox.api_server, folder, roles=["collector", "projector", "api"], **stores)
    if checkout:
        service.env["PYTHONPATH"] = str(checkout / "service")
    async with service:
        await service.caught_up()
        idle, before = peak_of(service), cpu_of_all(sandbox, service)
        _, first = await timed_import(service, path, waits)
        after = cpu_of_all(sandbox, service)
        again, second = await timed_import(service, path, waits)
        peak = peak_of(service)
        usage = await service.get("usage", from_="2024-01-01", to="2025-01-01", by="cluster")
    assert (again["present"], usage["total"]["usage"][GPU]) == (rows, str(expected))
    cpu = [1e6 * (end - start) / rows for start, end in zip(before, after, strict=True)]
    answers = 1000 * percentile(waits, 0.99), 1000 * max(waits)
    return rows, path.stat().st_size / 1e6, rows / first, *cpu, rows / second, idle, peak, *answers


def table(names, first, second):
    lines = [[f"{value:,.0f}" for value in each] for each in (first, second)]
    lines.append([f"{b / a:.2f}x" for a, b in zip(first, second, strict=True)])
    header = ["rows", "file MB", "rows/s", "service, CPU µs/row", "database", "again, rows/s"]
    header += ["idle MB", "peak MB", "/healthz p99 ms", "worst ms"]
    return tabulate(lines, header, showindex=[*names, "ratio"], stralign="right")


async def main(rows, kafka, baseline):
    with scratch() as folder:
        async with Sandbox(folder / "sandbox", kafka=kafka) as sandbox:
            small, large = [await measure(sandbox, folder, n, kafka) for n in (rows // 10, rows)]
            print(table(["small", "large"], small, large), flush=True)
            if baseline:
                old = await measure(sandbox, folder, rows, kafka, baseline)
                print("", table(["baseline", "this"], old, large), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--kafka", action="store_true")
    parser.add_argument("--baseline", type=checkout, help="a checkout of another commit")
    uvloop.run(main(**vars(parser.parse_args())))
