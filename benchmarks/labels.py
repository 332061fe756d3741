"""A month's usage by a label, on the command line, against the code of another checkout.

Each side makes the ledger of `benchmarks.commands` with its own generator, and both run on this
environment's libraries. The sides take turns, and their totals by label must be equal.
"""

import argparse
import asyncio
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median

from tabulate import tabulate

from benchmarks.common import checkout, timed
from benchmarks.large_ledger import Shape
from benchmarks.serving import servers

COMMAND = "usage", "--month", "2026-10", "--by", "label:project"


async def main(baseline, holdings, months, keep, repeats):
    async with AsyncExitStack() as stack:
        serve = await servers(stack, keep)
        sides = [await serve(holdings, months, baseline=each) for each in (baseline, None)]
        turns = [[await timed(1, s.cli_json, *COMMAND) for s in sides] for _ in range(repeats)]
    old, new = ({r["label:project"]: r["usage"] for r in page["rows"]} for _, page in turns[0])
    del new[""]  # The pods on cordoned Nodes, which version 0.1's ledger lacks.
    assert old == new
    old, new = (median(seconds for seconds, _ in side) for side in zip(*turns, strict=True))
    header = ["holdings", "baseline, s", "this, s", "times faster"]
    print(tabulate([[f"{holdings:,}", old, new, old / new]], header, floatfmt=".2f"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", type=checkout, help="a checkout of version 0.1")
    parser.add_argument("--holdings", type=int, default=Shape.holdings)
    parser.add_argument("--months", type=int, default=36)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep and reuse the ledgers")
    parser.add_argument("--repeats", type=int, default=5)
    asyncio.run(main(**vars(parser.parse_args())))
