"""What the benchmarks of the pipeline share."""

import argparse
import asyncio
import os
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory(prefix="queueledger-benchmark-") as folder:
        yield Path(folder)


def percentile(values, fraction):
    return sorted(values)[min(int(len(values) * fraction), len(values) - 1)]


def cpu_seconds(pid):
    times = psutil.Process(pid).cpu_times()
    return times.user + times.system


def megabytes(pid):
    return psutil.Process(pid).memory_info().rss / 1e6


def peak_megabytes(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e6


def family(pid):
    return [parent := psutil.Process(pid), *parent.children(recursive=True)]


def peak_of(service):
    return sum(peak_megabytes(each.pid) for each in family(service.process.pid))


def checkout(text):
    """Python would pass over a wrong path, and this code would be compared with itself."""
    if not (Path(text) / "service/queueledger").is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a checkout of queueledger")
    return Path(text).resolve()


async def run_in(checkout, program, *arguments):
    """Run a Python program on that checkout's code, with this environment's libraries."""
    env = os.environ | {"PYTHONPATH": f"{checkout / 'service'}:{checkout}"}
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-c", program, *map(str, arguments), env=env, cwd=checkout
    )
    assert await child.wait() == 0


async def timed(repeats, call, *arguments, **options):
    """The median time after one run to warm up, and the last result."""
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        result = await call(*arguments, **options)
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:]), result


async def each(action, items, workers=8):
    """Run `action` on every item, a few at a time."""
    items = iter(items)

    async def work():
        for item in items:
            await action(item)

    await asyncio.gather(*(work() for _ in range(workers)))
