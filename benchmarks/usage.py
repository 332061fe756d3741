"""A priced month by tenant, through HTTP, against a plain SQL sum over the holdings.

It builds two ledgers, one with a tenth of the holdings, and checks that the answers are equal.
"""

import argparse
import asyncio
import statistics
from contextlib import AsyncExitStack
from fractions import Fraction
from pathlib import Path

import asyncpg
from tabulate import tabulate

from benchmarks.common import timed
from benchmarks.large_ledger import Shape
from benchmarks.serving import NOW, client_of, servers
from queueledger.domain.instants import zone_named
from queueledger.domain.periods import month_window
from queueledger.domain.quantities import NANO
from tests.support.objects import GPU

CASES = [
    (month, zone)
    for month in ("2026-07", "2026-10", "2026-11")
    for zone in ("UTC", "America/New_York", "Asia/Kathmandu")
]
RESOURCES = ("cpu", "memory", GPU)
ROUNDS = 11
"""The machine's speed drifts, so each round times both sides and has a ratio of its own."""

_SECONDS = "(least(end_at, $2) - greatest(start_at, $1))"
_SUMS = ", ".join(f"sum((resources -> '{name}')::numeric * {_SECONDS})" for name in RESOURCES)
_PLAIN = f"""
SELECT tenant, node_class = 'H100', {_SUMS}
FROM holdings JOIN accounts ON accounts.id = account
    JOIN resource_sets ON resource_sets.id = resource_set
WHERE start_at < $2 AND end_at > $1 AND basis = 'allocated' GROUP BY 1, 2
"""


def check(page, sums):
    """The same usage, and the same cost by the generator's second card, worked out apart."""
    usage, costs = {}, {}
    for tenant, is_h100, *amounts in sums:
        prices = Fraction("0.03"), Fraction("0.004") / 2**30, Fraction("3.8" if is_h100 else "2")
        for name, amount, price in zip(RESOURCES, amounts, prices, strict=True):
            seconds = Fraction(amount) / NANO
            usage[tenant, name] = usage.get((tenant, name), 0) + seconds
            costs[tenant] = costs.get(tenant, 0) + seconds * price / 3600
    rows = page["rows"]
    assert usage == {(r["tenant"], k): Fraction(v) for r in rows for k, v in r["usage"].items()}
    cents = {tenant: int(cost * 100 + Fraction(1, 2)) for tenant, cost in costs.items()}
    assert cents == {row["tenant"]: Fraction(row["cost"]) * 100 for row in rows}


async def main(holdings, months, keep):
    async with AsyncExitStack() as stack:
        serve, enter = await servers(stack, keep), stack.enter_async_context
        small = await enter(client_of(await serve(holdings // 10, months)))
        large = await enter(client_of(service := await serve(holdings, months)))
        direct = await asyncpg.connect(
            service.env["QUEUELEDGER_DATABASE_URL"],
            server_settings={"plan_cache_mode": "force_custom_plan"},
        )
        stack.push_async_callback(direct.close)
        rows = []
        for month, zone in CASES:
            start, end = month_window(month, zone_named(zone))
            params = {"by": "tenant", "month": month, "tz": zone}
            rounds = []
            for _ in range(ROUNDS):
                plain, sums = await timed(1, direct.fetch, _PLAIN, start, min(end, NOW))
                ours, response = await timed(7, large.get, "/api/v1/usage", params=params)
                tenth, _ = await timed(7, small.get, "/api/v1/usage", params=params)
                rounds.append((plain * 1000, ours * 1000, plain / ours, ours / tenth))
            check(response.json(), sums)
            rows.append([month, zone, *map(statistics.median, zip(*rounds, strict=True))])
    print(f"{holdings:,} holdings over {months} months; 2026-11 is the current month.")
    header = ["month", "zone", "plain SQL ms", "API ms", "times faster", "time vs a tenth"]
    print(tabulate(rows, header, floatfmt=("", "", ".0f", ".0f", ".1f", ".2f")))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--holdings", type=int, default=Shape.holdings)
    parser.add_argument("--months", type=int, default=Shape.months, help="10 or more")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep and reuse the ledgers")
    asyncio.run(main(**vars(parser.parse_args())))
