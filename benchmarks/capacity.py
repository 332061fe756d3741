"""A priced month's capacity by node class against the same month's usage by tenant, through HTTP.

It checks that both have the same allocated time, and shares its ledger with `benchmarks.usage`.
"""

import argparse
import asyncio
from contextlib import AsyncExitStack
from fractions import Fraction
from pathlib import Path

from tabulate import tabulate

from benchmarks.common import peak_megabytes, timed
from benchmarks.large_ledger import Shape
from benchmarks.serving import client_of, servers
from benchmarks.usage import CASES
from queueledger.domain.capacity_table import FIGURES

GOAL = 2


def check(capacity, usage):
    assert capacity["total"]["allocated"] == usage["total"]["usage"]
    for row in capacity["rows"]:
        for resource in row["capacity"]:
            size, *parts, over = (Fraction(row[name][resource]) for name in FIGURES)
            assert size > 0 and size + over == sum(parts)


async def main(holdings, months, nodes, keep):
    async with AsyncExitStack() as stack:
        serve = await servers(stack, keep)
        service = await serve(holdings, months, nodes)
        client, rows = await stack.enter_async_context(client_of(service)), []
        for month, zone in CASES:
            times, pages = [], []
            for path, by in (("capacity", "node-class"), ("usage", "tenant")):
                params = {"by": by, "month": month, "tz": zone}
                seconds, response = await timed(11, client.get, f"/api/v1/{path}", params=params)
                times.append(seconds * 1000)
                pages.append(response.raise_for_status().json())
            check(*pages)
            rows.append([month, zone, *times, times[0] / times[1]])
        peak = peak_megabytes(service.process.pid)
    print(f"{holdings:,} holdings and {nodes:,} Nodes over {months} months.")
    header = ["month", "zone", "capacity ms", "usage ms", "ratio"]
    print(tabulate(rows, header, floatfmt=("", "", ".0f", ".0f", ".2f")))
    print(f"The highest ratio is {max(row[-1] for row in rows):.2f}; the goal is at most {GOAL}.")
    print(f"The API's peak memory was {peak:.0f} MB.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--holdings", type=int, default=Shape.holdings)
    parser.add_argument("--months", type=int, default=Shape.months, help="10 or more")
    parser.add_argument("--nodes", type=int, default=Shape.nodes)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep and reuse the ledgers")
    asyncio.run(main(**vars(parser.parse_args())))
