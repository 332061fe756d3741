"""Admission and memory while three callers send 24 large queries and a tenant pads its pods."""

import uvloop
from tabulate import tabulate

from benchmarks.common import percentile, scratch
from queueledger.sandbox.sandbox import Sandbox
from tests.faults.overload import overload
from tests.support.queues import Site


async def main():
    with scratch() as folder:
        async with (
            Sandbox(folder / "sandbox") as sandbox,
            Site(sandbox.api_server, folder) as site,
        ):
            report = await overload(site)
    rows = []
    for name in ("idle", "loaded"):
        times, allowed = zip(*report.pop(name), strict=True)
        delays = (1000 * percentile(times, share) for share in (0.5, 0.99, 1))
        rows.append((name, len(times), sum(allowed), *delays))
    titles = ["", "reviews", "blocked work admitted", "p50, ms", "p99, ms", "most, ms"]
    print(tabulate(rows, titles, floatfmt=".1f"))
    print(tabulate(report.items()))


if __name__ == "__main__":
    uvloop.run(main())
