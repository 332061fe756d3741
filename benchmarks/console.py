"""How long each page of the console takes to load in Chromium, on the large ledger.

`--keep` shares the generated ledger with `benchmarks.usage`.
"""

import argparse
import asyncio
import statistics
import sys
from contextlib import AsyncExitStack
from pathlib import Path

from tabulate import tabulate

from benchmarks.large_ledger import Shape
from benchmarks.serving import client_of, servers
from tests.console.browser import ABSENT, CHROMIUM, chromium, follow_link

GOAL_MS = 1000
MONTH = "2026-10"
"""The last whole month of the ledger."""

_TIMES = """() => {
    const [load] = performance.getEntriesByType('navigation');
    return [load.responseStart, load.loadEventStart];
}"""


async def pages(http):
    """The drill-down is into the largest tenant and its largest queue, a tenth of all work."""
    params = {"month": MONTH, "by": "job", "queue": "team-000/queue-0", "limit": 1}
    job = (await http.get("/api/v1/usage", params=params)).json()["rows"][0]["job"]
    tenant = f"usage?month={MONTH}&tenant=team-000"
    return {
        "Overview": f"?month={MONTH}",
        "  charting all 200 tenants": f"?month={MONTH}&chart=all",
        "Queues": "queues",
        "  filtered": "queues?search=queue-1",
        "  the fullest first": "queues?sort=fullness",
        "Usage by tenant": f"usage?month={MONTH}",
        "  in another zone": f"usage?month={MONTH}&tz=Asia/Kathmandu",
        "  of a year": "usage?from=2025-11-01&to=2026-11-01",
        "  a tenant's queues": f"{tenant}&by=queue",
        "  a middling queue's jobs": f"usage?month={MONTH}&queue=team-100/queue-500&by=job",
        "  the largest queue's jobs": f"{tenant}&queue=team-000/queue-0&by=job",
        "  a job's pods": f"{tenant}&queue=team-000/queue-0&job={job}&by=pod",
        "Capacity": f"capacity?month={MONTH}",
        "  afterwards, the use of GPUs": f"capacity/use?month={MONTH}",
        "  afterwards, wasteful jobs": f"capacity/waste?month={MONTH}",
        "  afterwards, lost work": f"capacity/lost?month={MONTH}",
        "  afterwards, shares": "capacity/shares",
        "Statements, closed": f"statements?month={MONTH}",
        "  one tenant's": f"statements?month={MONTH}&tenant=team-000",
        "  a draft": "statements?month=2026-11",
        "  one tenant's draft": "statements?month=2026-11&tenant=team-000",
        "  corrections and adjustments": f"statements/amendments?month={MONTH}",
        "Prices": f"statements/prices?month={MONTH}",
        "Imports": "statements/imports",
        "History": f"history?at={MONTH}-15T12:00:00Z",
        "  of one namespace": f"history?at={MONTH}-15T12:00:00Z&namespace=team-000",
        "  an object's changes": "changes?object=namespacequeue/team-000/queue-0",
        "A job": f"jobs/team-000/{job}",
        "Search for a job": f"search?text={job}",
        "  for what every job begins with": "search?text=job",
        "  for what every queue has": "search?text=team",
    }


async def load(page, url, repeats):
    """Medians of the first byte and of the load event, after one load to warm up."""
    times = []
    for _ in range(repeats + 1):
        response = await page.goto(url, timeout=120_000)
        assert response.ok, await page.inner_text("main")
        times.append(await page.evaluate(_TIMES))
        # The parts that a page asks for afterwards would compete with the next load.
        await page.wait_for_load_state("networkidle", timeout=120_000)
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]


async def main(holdings, months, keep, repeats):
    async with AsyncExitStack() as stack:
        serve, enter = await servers(stack, keep), stack.enter_async_context
        http = await enter(client_of(await serve(holdings, months)))
        if not (await http.get("/api/v1/closes")).json()["closes"]:
            (
                await http.post("/api/v1/closes", params={"month": MONTH, "allow-skip": True})
            ).raise_for_status()
        page = await (await enter(chromium())).new_page()
        link = (await http.post("/api/v1/console/links")).json()["path"]
        await follow_link(page, str(http.base_url.join(link)))
        rows = []
        for name, path in (await pages(http)).items():
            first, loaded = await load(page, str(http.base_url.join(f"/console/{path}")), repeats)
            rows.append([name, first, loaded, loaded / GOAL_MS])
    print(f"{holdings:,} holdings over {months} months, as a cluster-wide reader in {CHROMIUM}.")
    header = ["page", "first byte ms", "loaded ms", "share of 1 s"]
    print(tabulate(rows, header, floatfmt=("", ".0f", ".0f", ".2f"), preserve_whitespace=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--holdings", type=int, default=Shape.holdings)
    parser.add_argument("--months", type=int, default=Shape.months, help="2 or more")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep and reuse the ledger")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = vars(parser.parse_args())
    if not CHROMIUM:
        sys.exit(ABSENT)
    asyncio.run(main(**arguments))
