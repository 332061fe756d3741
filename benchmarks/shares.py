"""`shares` for 1,000 queues through HTTP, at several half-lives.

It shares its ledger with `benchmarks.usage`. That ledger has no PodGroups, so no wait is found.
"""

import argparse
import asyncio
from contextlib import AsyncExitStack
from pathlib import Path

from tabulate import tabulate

from benchmarks.common import timed
from benchmarks.large_ledger import Shape
from benchmarks.serving import client_of, servers


async def main(holdings, months, keep):
    async with AsyncExitStack() as stack:
        serve = await servers(stack, keep)
        http = await stack.enter_async_context(client_of(await serve(holdings, months)))
        rows = []
        for half_life in ("1d", "7d", "30d"):
            params = {"half-life": half_life}
            seconds, response = await timed(5, http.get, "/api/v1/shares", params=params)
            rows.append([half_life, response.raise_for_status().json()["total"], seconds * 1000])
    print(f"{holdings:,} holdings over {months} months.")
    print(tabulate(rows, ["half-life", "queues", "ms"], floatfmt=".0f"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--holdings", type=int, default=Shape.holdings)
    parser.add_argument("--months", type=int, default=Shape.months)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep and reuse the ledgers")
    asyncio.run(main(**vars(parser.parse_args())))
