"""Each command that asks the ledger, as a user runs it, at one size and at ten times that.

The ledgers are those of `benchmarks.usage`, by default over three years, with skewed tenants and
year-long pods. Times include starting the command. A small `usage` is then timed with each common
kind of kubeconfig.
"""

import argparse
import asyncio
import shlex
from contextlib import AsyncExitStack
from pathlib import Path

from tabulate import tabulate

from benchmarks import kubeconfigs
from benchmarks.common import timed
from benchmarks.large_ledger import Shape
from benchmarks.serving import client_of, servers

LAST = "--month 2026-10"
SMALL = f"usage {LAST} --tenant team-100"
SMALL_LEDGER = 2000, 3, 10
"""The holdings, months and Nodes with which kinds of kubeconfig are compared."""
COMMANDS = [
    "--help",
    SMALL,
    f"usage {LAST}",
    f"usage {LAST} --by queue --subtree",
    f"usage {LAST} --step day --tz Asia/Kathmandu -o csv",
    "usage --from 2023-01-01 --to 2026-11-01 --step month -o csv",
    f"usage {LAST} --by label:project",
    "usage --month 2025-06 --by label:project",
    f"usage {LAST} --queue team-100/queue-500 --by job",
    f"usage {LAST} --queue team-000/queue-0 --by job",
    f"usage {LAST} --queue team-100/queue-500 --intervals",
    f"usage {LAST} --by user",
    f"usage {LAST} --by end-reason",
    f"usage {LAST} --by workload --sort cost --tenant team-100",
    f"usage {LAST} --queue team-100/queue-500 --pods",
    f"usage {LAST} --waits",
    f"capacity {LAST} --by node-class",
    "shares",
    "state --at 2026-10-15T12:00:00Z",
    "history namespacequeue/team-000/queue-0",
    "close 2026-10 --dry-run",
    "statement 2026-09",
    "statement 2026-09 -o focus",
    "statement 2026-09 -o csv",
    "statement 2026-10 --draft",
    "imports",
    "clusters",
    "budgets",
    "audit keys",
    "audit quarantine",
]
CALLS = [
    "status",
    "months",
    "closes",
    "prices",
    "search?text=job-12",
    "job?namespace=team-000&job={job}",
    "statements/2026-09/amendments",
    "statements/2026-09/signature",
]
"""Those of the API that no command above makes."""
CLOSED = [f"2026-{month:02}" for month in range(1, 10)]
"""Closed first, since a close checks each earlier one for corrections."""


async def measure(service):
    closed = {close["month"] for close in (await service.get("closes"))["closes"]}
    for month in (month for month in CLOSED if month not in closed):
        await service.cli("close", month, "--allow-skip", "--yes")
    seconds = {line: (await timed(3, service.cli, *shlex.split(line)))[0] for line in COMMANDS}
    async with client_of(service) as http:
        # The first row is that of the pods which have no job.
        [_, row] = (
            await service.get("usage", by="job", namespace="team-000", limit=2, month="2026-10")
        )["rows"]
        for call in CALLS:
            path = f"/api/v1/{call.format(job=row['job'])}"
            seconds[f"GET {call}"], response = await timed(3, http.get, path)
            response.raise_for_status()
    return seconds


async def at_two_sizes(serve, holdings, months):
    small, large = [await measure(await serve(n, months)) for n in (holdings // 10, holdings)]
    rows = [(line, small[line], large[line], large[line] / small[line]) for line in small]
    header = ["", f"seconds at {holdings // 10:,}", f"at {holdings:,}", "ratio"]
    return tabulate(rows, header, floatfmt=".2f")


async def main(holdings, months, keep, only_kubeconfigs, repeats):
    async with AsyncExitStack() as stack:
        serve = await servers(stack, keep)
        if not only_kubeconfigs:
            print(await at_two_sizes(serve, holdings, months), end="\n\n")
        print(await kubeconfigs.compare(await serve(*SMALL_LEDGER), shlex.split(SMALL), repeats))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--holdings", type=int, default=Shape.holdings)
    parser.add_argument("--months", type=int, default=36, help="12 or more")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep and reuse the ledgers")
    parser.add_argument(
        "--only-kubeconfigs", action="store_true", help="only compare kinds of kubeconfig"
    )
    parser.add_argument("--repeats", type=int, default=9, help="for each kind of kubeconfig")
    asyncio.run(main(**vars(parser.parse_args())))
